"""Whether speculation makes the server read again what the baseline had cached."""

from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

from pytest_specdec.analysis.basis.sample import LEAST_CACHE_LOSS, Pair, shared_length
from pytest_specdec.analysis.faults.splits import Case, only, splits, telling
from pytest_specdec.records import Finding

_ENOUGH_HITS = 3  # of the baseline's cache, to say that the other one is off


def cache_lost(pairs: Sequence[Pair], stepped: Container[str] | None = None) -> Iterator[Finding]:
    """`pairs` are in the order sent. With `stepped`, only those prompts' turns are judged."""
    hits = [pair for pair in pairs if _is_hit(pair)]
    if len(hits) >= _ENOUGH_HITS and not any(record.cache_n for record, _ in pairs):
        yield _finding("the prompt cache is off", hits)
        return
    turns = [(before, pair) for before, pair in pairwise(pairs) if _is_next_turn(before, pair)]
    turns = [turn for turn in turns if stepped is None or turn[1][0].prompt in stepped]
    if lost := [pair for _, pair in turns if _is_lost(pair)]:
        cases = [Case(pair[0], _is_lost(pair), before[0].stop == "word") for before, pair in turns]
        yield _finding(
            f"{len(lost)} of {len(turns)} turns read again what the baseline had cached"
            f"{only(telling(splits(cases)))}",
            lost,
        )


def _is_hit(pair: Pair) -> bool:
    return pair[1].cache_n >= LEAST_CACHE_LOSS and pair[0].users == 1


def _is_lost(pair: Pair) -> bool:
    return pair[1].cache_n - pair[0].cache_n >= LEAST_CACHE_LOSS


def _is_next_turn(before: Pair, pair: Pair) -> bool:
    """After anything else, what is cached depends on our audits, which only the baseline gets."""
    (earlier, earlier_base), (record, base) = before, pair
    follows = (earlier.launch, earlier.conversation) == (record.launch, record.conversation)
    is_alike = record.depth == base.depth and earlier.variant == record.variant == "real"
    # A turn that quotes the baseline's reply isn't cached on a server that wrote another.
    in_common = earlier_base.depth + shared_length(earlier.tokens, earlier_base.tokens)
    quotes_another = base.cache_n > in_common and earlier.text != earlier_base.text
    is_comparable = follows and is_alike and not quotes_another
    return bool(record.conversation) and _is_hit(pair) and is_comparable


def _finding(what: str, lost: Sequence[Pair]) -> Finding:
    worst, base = max(lost, key=lambda pair: pair[1].cache_n - pair[0].cache_n)
    return Finding(
        "cache-lost",
        f"With speculation, {what}. For {worst.prompt} it read {worst.prompt_n:,} tokens, against "
        f"{base.prompt_n:,}. Try another build or drafter.",
    )
