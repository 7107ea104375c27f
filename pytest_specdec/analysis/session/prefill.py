"""Each turn's time for its prompt. Both servers read the same, unless one loses its cache."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_specdec.analysis.basis.comparison import PairedTimes
from pytest_specdec.analysis.basis.intervals import WORST_LAUNCH_SHIFT, Floats, Noise
from pytest_specdec.analysis.basis.sample import LEAST_CACHE_LOSS
from pytest_specdec.analysis.session.counts import Counts, Curve
from pytest_specdec.records import Record
from pytest_specdec.records.pairs import Pair

_CLEAR_LOSS = 0.75  # of what the session says could be cached, which is only an estimate
_ALIKE = 0.7  # two numbers of tokens, so that the cost of a request weighs the same in both


@dataclass(frozen=True)
class Prefill:
    before: Floats
    after: Floats
    noise: Noise  # of the log of their ratio


def prefill_of(
    counts: Counts, pairs: Sequence[Pair], places: Sequence[int], stepped: Container[str] = ()
) -> Prefill:
    """`places` are the turns that `pairs` are of. Only in `stepped` ones do the caches compare."""

    def column(value: Callable[[Record], float]) -> Floats:
        """A row for the cell, and one for its baseline."""
        return np.array([[*map(value, pair)] for pair in pairs], float).T

    read, ms = column(lambda record: record.prompt_n), column(lambda record: record.prompt_ms)
    read = np.where(read > 0, read, counts.new[places])  # not every server counts them
    middle, fewer = counts.depth[places] - read[1] / 2, read.min(axis=0)
    is_alike = fewer >= _ALIKE * read.max(axis=0)
    rows = is_alike if is_alike.any() else ~is_alike
    after_ms, before_ms = np.maximum(ms / read * fewer, 1e-6)[:, rows]
    token_ms = Curve(middle, ms[1], read[1], rises=True)
    ratio = Curve(middle[rows], after_ms, before_ms)

    # Straight after the same turn, a far shorter read shows a recording that lost its cache.
    is_next = np.diff(places, prepend=places[0]) == 1
    by_recording = fewer @ is_next >= _CLEAR_LOSS * counts.read[places] @ is_next
    could = _could_be_cached(counts, pairs, places, stepped)
    new_after, new_before = _tokens_read(counts, pairs, could, by_recording)
    after_depth, before_depth = counts.depth - new_after / 2, counts.depth - new_before / 2
    timed = PairedTimes.independent(before_ms, after_ms)
    return Prefill(
        before=new_before * token_ms.at(before_depth),
        after=new_after * token_ms.at(after_depth) * ratio.at(after_depth),
        noise=timed.over_turns().noise if len(timed) > 1 else WORST_LAUNCH_SHIFT,
    )


def _tokens_read(
    counts: Counts, pairs: Sequence[Pair], could: Floats, by_recording: bool
) -> list[Floats]:
    """By the cell and by its baseline, in each turn."""
    kept = np.array([[record.cache_n for record in pair] for pair in pairs], float).T
    lost = np.where(could - kept >= LEAST_CACHE_LOSS, could - kept, 0)
    if by_recording and not np.isnan(counts.read).any() and (lost[0] == lost[1]).all():
        return [np.maximum(1, counts.read)] * 2  # which has what both lose
    if not (tried := could > 0).any():
        return [counts.new] * 2
    cached = counts.depth - counts.new
    shares = (Curve(could[tried], own[tried], could[tried]).at(cached) for own in lost)
    return [counts.new + share * cached for share in shares]


def _could_be_cached(
    counts: Counts, pairs: Sequence[Pair], places: Sequence[int], stepped: Container[str]
) -> Floats:
    """For each pair, the tokens that a sound server would have had in its cache."""
    cached, found = counts.depth - counts.new, list[float]()
    for at, (record, base) in enumerate(pairs):
        least, most = sorted((record.cache_n, base.cache_n))
        earlier, earlier_base = pairs[at - 1]
        turns_between = cached[places[at - 1] + 1 : places[at] + 1] if at else cached[:0]
        is_same_walk = (earlier.conversation, earlier.launch) == (
            record.conversation,
            record.launch,
        )
        goes_on = record.conversation and is_same_walk and len(turns_between)
        prompt = min(earlier.depth, turns_between.min()) if goes_on else 0
        if most < _CLEAR_LOSS * prompt:  # both lost it
            found.append(prompt)
        elif record.prompt not in stepped:
            found.append(least)
        elif record.conversation and earlier.text != earlier_base.text:
            found.append(max(least, min(most, prompt)))  # one may have written the history's reply
        else:
            found.append(most)
    return np.array(found)
