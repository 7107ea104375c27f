"""Give a drafted token a rival, and see whether the server favours the draft.

Where samplers make it a coin toss, a sound server takes the draft half the time, as its baseline
does. Where a bias puts the rival ahead at temperature 0, a sound server drops the draft.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_specdec.abilities import GivesLogprobs, Tokenizes
from pytest_specdec.analysis.output.statistics import PLACES, may_convict
from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.records import Fork, Reply

SEEDS = 96  # half are lost to the toss for the first token, which is never drafted
# Any drafter guesses how this goes on, even one that looks up 24 tokens and drafts 48.
_VERSE = (
    "The red fox ran to the mill, the blue owl flew to the barn, the green frog swam to the "
    "bridge, the grey cat crept to the gate, the brown dog walked to the well, the white goat "
    "climbed to the roof, and the black hen went home. "
)
_TEXT = _VERSE * 3
_PLACES_TRIED = 8  # tried for one where the drafter is right
_LONGEST_FORK = 18  # tokens
LEADS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6)  # nats
_ANY_TEXT = r"[^\x01]"

Tosses = list[bool | None]


@dataclass(frozen=True)
class ForkPoint:
    request: Request  # greedy
    seeds: range
    has_draft: bool

    @property
    def constrained(self) -> bool:
        return self.request.pattern is not None


def find_fork_point(
    endpoint: Tokenizes, k: int, constrained: bool, number: int
) -> ForkPoint | None:
    """Where the second token is an accepted draft. With `k` of 0, any place will do.

    Each `number` gives another place, and other seeds.
    """
    ids, seeds = endpoint.encode(_TEXT), range(number * SEEDS + 1, (number + 1) * SEEDS + 1)
    cuts = [
        len(ids) - 2 * _PLACES_TRIED + (tried + 3 * number) % _PLACES_TRIED
        for tried in range(_PLACES_TRIED)
    ]
    for request, _ in _places(endpoint, [ids[:cut] for cut in cuts], k, constrained):
        return ForkPoint(request, seeds, has_draft=bool(k))
    return None


def _places(
    endpoint: Endpoint, prompts: list[list[int]], k: int, constrained: bool = False
) -> Iterator[tuple[Request, Reply]]:
    # A drafter may refuse a draft of one token, and need room for a whole one.
    for length in dict.fromkeys((3, min(max(k, 1) + 2, _LONGEST_FORK))):
        found = False
        for tried, ids in enumerate(prompts):
            if tried == _PLACES_TRIED and not found:
                break
            request = Request(
                ids=ids,
                max_tokens=length,
                greedy=True,
                cached=True,
                pattern=_ANY_TEXT if constrained else None,
            )
            reply = endpoint.generate(request)
            if len(reply.tokens) > 1 and (not k or any(reply.accepted[:1])):
                found = True
                yield request, reply
        if found:
            return


def bias_against_drafts(endpoint: GivesLogprobs, k: int) -> Fork:
    """At one place after another, a bias puts an accepted draft further and further behind."""
    ids, overruled, generated = endpoint.encode(_TEXT), list[float](), 0
    prompts = [ids[:cut] for cut in range(len(ids) - 2 * PLACES, len(ids))]
    for request, greedy in _places(endpoint, prompts, k):
        first, draft = greedy.tokens[:2]
        generated += greedy.token_count + 1
        top = endpoint.top_logprobs([*request.ids, first], 2)
        if draft == first or draft not in top or greedy.lost_ids:
            continue
        ahead, kept = top.pop(draft) - max(top.values()), 0.0
        for lead in LEADS:
            bias = {"logit_bias": {str(draft): -ahead - lead}}
            reply = endpoint.generate(replace(request, sampling=bias))
            generated += reply.token_count
            is_biased = reply.sampling and "logit_bias" in reply.sampling.penalties
            if not (is_biased and _outcome(reply, greedy.tokens, needs_draft=True)):
                break
            kept = lead
        overruled.append(kept)
        if not may_convict(overruled):
            break
    return Fork(overruled=overruled, generated=generated)


def toss(endpoint: Endpoint, place: ForkPoint, needs_draft: bool) -> tuple[Tosses, int]:
    """For each seed, whether the second token was the greedy one. Also the tokens generated."""
    greedy = endpoint.generate(place.request).tokens
    replies = [
        endpoint.generate(replace(place.request, coin_seed=seed, greedy=False))
        for seed in place.seeds
    ]
    tosses = [_outcome(reply, greedy, needs_draft) for reply in replies]
    return tosses, len(greedy) + sum(reply.token_count for reply in replies)


def _outcome(reply: Reply, greedy: list[int], needs_draft: bool) -> bool | None:
    if reply.tokens[:1] != greedy[:1] or len(reply.tokens) < 2 or reply.lost_ids:
        return None
    if needs_draft and not any(reply.drafted[:1]):
        return None
    return reply.tokens[1:2] == greedy[1:2]
