"""The time that a log's requests saved, against another log or against probes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from pytest_specdec.analysis.basis.intervals import LAUNCH_SHIFT, WORST_LAUNCH_SHIFT, Floats, Noise
from pytest_specdec.analysis.logs.tally import has_speed
from pytest_specdec.analysis.session.counts import SHALLOW, Counts, Curve, bands, nearest_band
from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND, TimedReplies
from pytest_specdec.analysis.session.prefill import Prefill, prefill_of
from pytest_specdec.analysis.session.saving import AtDepth, Saving, saving_of
from pytest_specdec.records import Record
from pytest_specdec.records.pairs import Pair

_P = TypeVar("_P", Saving, AtDepth)


class _Cost:
    """What the baseline would take for some work at some depths, from what it took at its own."""

    def __init__(
        self, depth: Floats, work: Floats, seen_depth: Floats, seen_work: Floats, seen_ms: Floats
    ) -> None:
        curve, band = Curve(seen_depth, seen_ms, seen_work, rises=True), bands(seen_depth)
        self.per_token = curve.at(depth)
        self.ms = work * self.per_token
        # Where it never was, a cost is between the nearest and that in proportion to the depth.
        shallowest, deepest = np.maximum(SHALLOW, [seen_depth.min(), seen_depth.max()])
        below = np.minimum(1, EXTRAPOLATED_BEYOND * np.maximum(SHALLOW, depth) / shallowest)
        self.least = work * curve.at(np.minimum(depth, EXTRAPOLATED_BEYOND * deepest)) * below
        self.most = self.ms * np.maximum(1, depth / (EXTRAPOLATED_BEYOND * deepest))

        df = len(band) - band.max() - 1
        misses = np.square(seen_ms / (seen_work * curve.at(seen_depth)) - 1)
        variance = float(np.average(misses, weights=seen_work)) * len(band)
        self._spread = Noise(variance / df, df) if df else WORST_LAUNCH_SHIFT
        self._nearest = nearest_band(depth, seen_depth)
        self._band, self._shares = band, seen_work / np.bincount(band, seen_work)[band]

    def noise(self, rows: NDArray[Any]) -> Noise:
        """Of the sum of those rows of `ms`."""
        by_band = np.bincount(self._nearest, self.ms * rows, self._band.max() + 1)
        return self._spread.times(float(np.linalg.norm(by_band[self._band] * self._shares)))


def against_a_log(records: Sequence[Record], baseline: Sequence[Record]) -> Saving | None:
    """None if either has no reply to time."""
    records, baseline = _alone(records), _alone(baseline)
    if not (any(map(has_speed, records)) and any(map(has_speed, baseline))):
        return None
    own, seen = _counts(records), _counts(baseline)
    seen_ms = np.maximum(1e-3, _column(baseline, lambda record: record.prompt_ms))
    overhead = _overhead_in_tokens(seen, seen_ms)
    reading = _Cost(
        own.depth - own.new / 2,
        own.new + overhead,
        seen.depth - seen.new / 2,
        seen.new + overhead,
        seen_ms,
    )
    prefill = Prefill(reading.ms, _column(records, lambda record: record.prompt_ms), Noise())
    saving = _by_times(records, baseline, prefill, [reading])
    if saving and (records[0].users > 1) != (baseline[0].users > 1):
        return replace(saving, time_saved_ci=None, by_depth=[])
    return saving


def against_probes(records: Sequence[Record], pairs: Sequence[Pair]) -> Saving | None:
    """By the log's times if the probes of its own setting agree with them, else by its counts."""
    records = _alone(records)
    probes, baseline = zip(*pairs, strict=True)
    counts, logged = _counts([*records, *probes]), len(records)
    places = np.arange(logged, len(counts.depth))
    # A probe reads more at once than most turns do, so only the ratio of its two sides is used.
    probed = prefill_of(counts, pairs, list(places))
    after = _column([*records, *probes], lambda record: record.prompt_ms)
    before = after * probed.before / probed.after
    timed = _timed(probes, _column(baseline, lambda record: 1000 / record.tok_per_s))
    # As with loops, what was accepted of our made-up text says nothing of the user's.
    timed = replace(timed, turn=places, loops=np.ones(len(places), bool))

    def by_counts(slowdown: float) -> Saving | None:
        prefill = Prefill(before * slowdown, after * slowdown, probed.noise)
        return saving_of(counts, timed, prefill, turns=logged)

    if not ((first := by_counts(1)) and first.tok_per_s):
        return None
    recorded_ms = sum(record.predicted_ms for record in records)
    slowdown = 1000 * counts.written[:logged].sum() / first.tok_per_s / recorded_ms
    if abs(math.log(slowdown)) > LAUNCH_SHIFT.half_width():
        return by_counts(slowdown)
    return _by_times(records, baseline, Prefill(before[:logged], after[:logged], probed.noise), [])


def _by_times(
    records: Sequence[Record], baseline: Sequence[Record], prefill: Prefill, costs: list[_Cost]
) -> Saving | None:
    """Each request is a turn that ran. `costs` are those that `prefill` was worked out from."""
    counts, seen = _counts(records), _timed(baseline, np.ones(len(baseline)))
    writing = _Cost(
        counts.depth + counts.written / 2, counts.written, seen.depth, seen.tokens, seen.ms
    )
    saving = saving_of(counts, _timed(records, writing.per_token), prefill, uses_recording=False)
    if not saving:
        return None
    costs, band = [*costs, writing], bands(counts.depth)

    def with_the_baselines_error(part: _P, rows: NDArray[Any]) -> _P:
        if not (part.time_saved_ci and (total := (prefill.before + writing.ms) @ rows)):
            return part
        left = 1 - part.time_saved
        noise = sum((cost.noise(rows) for cost in costs), Noise()).times(1 / total)
        own_half = math.log((1 - part.time_saved_ci[0]) / left)
        factor = math.exp(min(100, math.hypot(own_half, noise.half_width())))
        least = 1 + sum((cost.least - cost.ms) @ rows for cost in costs) / total
        most = 1 + sum((cost.most - cost.ms) @ rows for cost in costs) / total
        return replace(part, time_saved_ci=(1 - left * factor / least, 1 - left / factor / most))

    reached = max(SHALLOW, *(record.depth + record.token_count for record in baseline))
    by_depth = [
        replace(
            with_the_baselines_error(part, band == number),
            extrapolated=part.depth > EXTRAPOLATED_BEYOND * reached,
        )
        for number, part in enumerate(saving.by_depth)
    ]
    whole = with_the_baselines_error(saving, np.ones(len(band), bool))
    return replace(whole, by_depth=by_depth, depth_reached=reached, by_domain={})


def _alone(records: Sequence[Record]) -> Sequence[Record]:
    """Requests that overlap slow each other, so they count only if there are no others."""
    alone = [record for record in records if record.users == 1]
    return alone if any(map(has_speed, alone)) else [own for own in records if own.users > 1]


def _overhead_in_tokens(counts: Counts, ms: Floats) -> float:
    """Reading a few tokens costs far more for each than reading many."""
    terms = np.column_stack([np.ones(len(ms)), counts.new, counts.new * counts.depth])
    if len(np.unique(counts.new)) <= terms.shape[1]:
        return 0.0
    fixed_ms = nnls(terms / np.sqrt(ms)[:, None], np.sqrt(ms))[0][0]
    token_ms = max(1e-9, ms.mean() - fixed_ms) / counts.new.mean()
    return float(min(fixed_ms / token_ms, counts.new.max()))


def _column(records: Sequence[Record], value: Callable[[Record], float]) -> Floats:
    return np.array([*map(value, records)], float)


def _counts(records: Sequence[Record]) -> Counts:
    read = _column(records, lambda record: max(1, record.prompt_n))
    return Counts(
        depth=_column(records, lambda record: max(1, record.depth)),
        new=read,
        read=read,
        reply=_column(records, lambda record: record.token_count if has_speed(record) else 1),
        users=np.ones(len(records)),
        domain=np.array([record.domain for record in records]),
        # Accepted tokens can be counted past the end of the text.
        rounds=_column(records, lambda record: max(1, record.rounds)),
        drafted=_column(records, lambda record: record.draft_n),
    )


def _timed(records: Sequence[Record], baseline_token_ms: Floats) -> TimedReplies:
    counts, never = _counts(records), np.zeros(len(records), bool)
    return TimedReplies(
        turn=np.arange(len(records)),
        depth=counts.depth + counts.written / 2,
        tokens=counts.written,
        rounds=counts.rounds,
        drafted=counts.drafted,
        ms=_column(records, lambda record: record.predicted_ms),
        baseline_token_ms=baseline_token_ms,
        loops=never,
        is_sampled=never,
    ).where(counts.written > 0)
