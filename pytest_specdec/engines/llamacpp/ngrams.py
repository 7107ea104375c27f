"""What ngram-simple would draft, worked out from the tokens alone."""

from collections.abc import Callable
from functools import partial

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.drafting import draft_limit, lookup_flags
from pytest_specdec.suite.kinds import Kind

_Rounds = tuple[list[int], list[int]]


def replay_of(
    given: Arguments, kind: Kind
) -> Callable[[list[int], list[int], int], _Rounds] | None:
    """None for any other kind."""
    if kind.name != "ngram-simple":
        return None
    values = (
        given.value(flag) or given.help.default(flag) for flag in lookup_flags(given.help, kind)
    )
    lookup, k = next((int(v) for v in values if v and v.isdigit()), 0), draft_limit(given, kind)
    return partial(simple_rounds, lookup, k) if lookup and k else None


def simple_rounds(lookup: int, k: int, prompt: list[int], reply: list[int], limit: int) -> _Rounds:
    """It finds the latest earlier place of the last `lookup` tokens, and proposes what followed."""
    tokens, latest, indexed = prompt + reply, dict[tuple[int, ...], int](), 1
    drafted, accepted, last = [], [], len(prompt)  # `last` is the token that was just sampled
    while last < len(tokens) - 1:
        for start in range(indexed, last - lookup):
            latest[tuple(tokens[start : start + lookup])] = start + lookup
        indexed = max(indexed, last - lookup)
        source = latest.get(tuple(tokens[last - lookup + 1 : last + 1]), last)
        draft = tokens[source : min(source + k, last)]
        if len(draft) < lookup or last <= lookup + k + 1:
            draft = []
        draft = draft[: limit - (last - len(prompt)) - 2]
        wrong = (
            at
            for at, pair in enumerate(zip(draft, tokens[last + 1 :], strict=False))
            if pair[0] != pair[1]
        )
        kept = next(wrong, min(len(draft), len(tokens) - last - 1))
        drafted.append(len(draft))
        accepted.append(kept)
        last += kept + 1
    return drafted, accepted
