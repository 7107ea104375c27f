"""Each turn's time for its reply, on two servers: its rounds, at the cost that was measured.

Work is counted in the baseline's tokens, so that the machine's drift between turns cancels.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from scipy.stats import linregress

from pytest_specdec.analysis.basis.comparison import PairedTimes
from pytest_specdec.analysis.basis.intervals import LAUNCH_SHIFT, Floats, Noise
from pytest_specdec.analysis.session.counts import Counts, Curve, bands, nearest_band

EXTRAPOLATED_BEYOND = 1.25  # times the deepest request
_WHOLE = 0.9  # of a reply's length, from which the request that ran stands for it
_PLAIN_ROUND_WEIGHT = 0.1  # of one request, for the guess that a round with no draft is a token
_FEW_REQUESTS, _ENOUGH_FOR_A_TREND = 8, 3
_UNKNOWN = Noise(math.inf, 1)


@dataclass(frozen=True, kw_only=True)
class TimedReplies:
    """An array with an item for each turn that ran on both servers."""

    turn: NDArray[Any]  # its place in the session
    depth: Floats  # halfway through the reply
    tokens: Floats
    rounds: Floats
    drafted: Floats
    ms: Floats
    baseline_token_ms: Floats
    loops: NDArray[Any]
    is_sampled: NDArray[Any]

    def where(self, rows: Any) -> "TimedReplies":
        return TimedReplies(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def cost(self) -> Floats:
        """In the baseline's tokens."""
        return self.ms / self.baseline_token_ms


class ReplyTimes:
    def __init__(self, counts: Counts, timed: TimedReplies, by_recording: bool) -> None:
        """With `by_recording`, a turn that didn't run has the counts that were recorded."""
        self._counts, self._timed, self.by_recording = counts, timed, by_recording
        self._depth = counts.depth + counts.reply / 2
        self._round, self._drafted_token = _round_costs(timed)
        self._work = self._round * timed.rounds + self._drafted_token * timed.drafted
        self._is_whole = timed.tokens >= _WHOLE * counts.written[timed.turn]
        self._has_run = self._turns_of(self._is_whole)
        self._count_spread, self._count_gap = Noise(), Noise()

        token_ms = Curve(timed.depth, timed.baseline_token_ms * timed.tokens, timed.tokens, True)
        # Each server's time is a line in the depth, so their ratio is not.
        sides = (timed.ms, timed.baseline_token_ms * self._work)
        ours, theirs = (Curve(timed.depth, ms, self._work).at(self._depth) for ms in sides)
        work = self._recorded_work() if by_recording else self._sampled_work()
        self.before = counts.written * self._own(token_ms.at(self._depth), timed.baseline_token_ms)
        self.after = self.before * work * self._own(ours / theirs, timed.cost / self._work)

    def _turns_of(self, requests: NDArray[Any]) -> NDArray[Any]:
        return np.isin(np.arange(len(self._depth)), self._timed.turn[requests])

    def _own(self, estimated: Floats, measured: Floats, requests: Any = None) -> Floats:
        """A turn that ran whole keeps what was measured of it."""
        requests = self._is_whole if requests is None else requests
        found = estimated.copy()
        found[self._timed.turn[requests]] = measured[requests]
        return found

    def _recorded_work(self) -> Floats:
        """For a token of each turn. The replay checks that the recording was of this setting."""
        counts, timed = self._counts, self._timed
        work = self._round * counts.rounds + self._drafted_token * counts.drafted
        is_known = ~np.isnan(work) & (counts.written > 0)
        usual = work[is_known].sum() / counts.written[is_known].sum()
        recorded = np.where(is_known, work / np.maximum(1, counts.written), usual)

        is_repeated = (timed.rounds == counts.rounds[timed.turn]) & (timed.drafted > 0)
        if (is_repeated & (timed.drafted == counts.drafted[timed.turn])).any():
            # It is of this setting. A reply that rounding took elsewhere is not the session's.
            self._is_counted = is_known
            return recorded
        # The start of a reply is harder to guess than its body, so whole ones tell best.
        checks = self._is_whole if self._is_whole.any() else np.ones_like(self._is_whole)
        expected = (recorded[timed.turn] * timed.tokens)[checks]
        gap = PairedTimes(np.zeros(checks.sum()), timed.turn[checks], self._work[checks], expected)
        mismatch = gap.over_turns()
        if self._is_whole.any() and abs(mismatch.log) > mismatch.noise.half_width():
            recorded, self._count_gap = recorded * math.exp(mismatch.log), mismatch.noise
        else:
            by_chance = mismatch.noise.variance if len(gap) > 1 else 0
            self._count_gap = Noise(max(0, mismatch.log**2 - by_chance))
        # A sampled reply is another draw than the session's, which the recording has.
        repeats = self._is_whole & ~timed.loops & ~timed.is_sampled
        self._is_counted = self._turns_of(repeats)
        return self._own(recorded, self._work / timed.tokens, repeats)

    def _sampled_work(self) -> Floats:
        """For a token of each turn, from the turns that ran, by their kind and their depth."""
        counts, timed = self._counts, self._timed
        kinds, kind = np.unique(counts.domain[timed.turn], return_inverse=True)
        usual = np.full(len(self._depth), self._work.sum() / timed.tokens.sum())
        means = len(kinds) if len(kind) >= 2 * len(kinds) else 1
        for number, name in enumerate(kinds if means > 1 else ()):
            own = kind == number
            usual[counts.domain == name] = self._work[own].sum() / timed.tokens[own].sum()
        expected = usual[timed.turn] * timed.tokens
        df = len(kind) - means
        squares = np.average(np.square(self._work / expected - 1), weights=timed.tokens)
        self._count_spread = Noise(squares * len(kind) / df, df) if df else _UNKNOWN
        self._is_counted = self._has_run
        usual *= Curve(timed.depth, self._work, expected).at(self._depth)
        return self._own(usual, self._work / timed.tokens)

    @property
    def doubts_its_counts(self) -> bool:
        """The replay doesn't bear the recording out, which may have been of another setting."""
        return self._drafts_otherwise or self._count_gap.se > LAUNCH_SHIFT.se

    @cached_property
    def _drafts_otherwise(self) -> bool:
        """No request's drafts were about as long as those of any recorded turn."""
        ours = self._timed.drafted / np.maximum(1, self._timed.rounds)
        recorded = self._counts.drafted / self._counts.rounds
        gap = max(ours.min() - np.nanmax(recorded), np.nanmin(recorded) - ours.max())
        return bool(not ours.any() or round(gap) > 0)

    @property
    def saw_only_starts(self) -> bool:
        """A third of the tokens lie further into a reply than any request went, uncounted."""
        beyond = np.maximum(0, self._counts.written - self._timed.tokens.max() / _WHOLE)
        return not self.by_recording and bool(3 * beyond.sum() > self._counts.written.sum())

    def noise(self, ms: Floats) -> Noise:
        """Of a sum of `ms`, which is each turn's time with speculation, or 0."""
        timed, uncounted = self._timed, ms * ~self._is_counted
        if self.saw_only_starts or (self.by_recording and self._drafts_otherwise):
            return _UNKNOWN
        timing = self._timing_spread().times(self._error_per_spread(ms, ms * ~self._has_run))
        # Another draw of a sampled reply would have other counts.
        in_doubt = ms if timed.is_sampled.any() else uncounted
        noise = timing + self._count_gap.times(uncounted.sum()) + self._beyond_the_deepest(ms)
        if in_doubt.any():
            noise += self._count_spread.times(self._error_per_spread(in_doubt, uncounted))
        return noise

    @cached_property
    def _levels(self) -> Floats:
        """The log of each request's cost over its work. Few requests would hide their own error
        in the two costs that are fitted to them, so each is then held against the others' fit.
        """
        timed, work = self._timed, self._work.copy()
        for left_out in range(len(work)) if 1 < len(work) <= _FEW_REQUESTS else ():
            others = timed.where(np.arange(len(work)) != left_out)
            own = timed.rounds[left_out], timed.drafted[left_out]
            # Requests that drafted nothing can't say what a draft costs.
            work[left_out] = (
                np.dot(_round_costs(others), own) if others.drafted.any() else work[left_out]
            )
        return np.log(timed.cost / work)

    def _timing_spread(self) -> Noise:
        """Of one request's cost. Neighbours in depth are compared, so that a trend is no noise."""
        order = np.argsort(self._timed.depth, kind="stable")
        if len(order) < 2:
            return _UNKNOWN
        levels, costs = self._levels[order], self._timed.cost[order]
        weights, df = np.minimum(costs[1:], costs[:-1]), len(order) - 1
        depth = self._timed.depth[order]
        if df >= _ENOUGH_FOR_A_TREND and np.ptp(depth) > depth[0]:
            levels, df = levels - linregress(depth, levels).slope * depth, df - 1
        return Noise(float(np.average(np.diff(levels) ** 2, weights=weights)) / 2, df)

    def _error_per_spread(self, ms: Floats, inferred_ms: Floats) -> float:
        """A request's error counts for its own turn, and for those that are inferred from it."""
        timed = self._timed
        band = bands(timed.depth)
        inferred = np.bincount(nearest_band(self._depth, timed.depth), inferred_ms, band.max() + 1)
        shares = timed.tokens / np.bincount(band, timed.tokens)[band]
        weights = (ms - inferred_ms)[timed.turn] + inferred[band] * shares
        return math.sqrt(weights @ weights + inferred_ms @ inferred_ms)

    def _beyond_the_deepest(self, ms: Floats) -> Noise:
        """The gain is taken to hold there. Any trend in it, and that trend's error, are doubt."""
        timed = self._timed
        distance = np.maximum(0, self._depth - EXTRAPOLATED_BEYOND * timed.depth.max()) @ ms
        if not distance:
            return Noise()
        if len(np.unique(timed.depth)) < 3:
            return _UNKNOWN
        trend = linregress(timed.depth, np.log(timed.cost / self._work))
        return Noise(trend.slope**2 + trend.stderr**2, len(timed.depth) - 2).times(distance)


def _round_costs(timed: TimedReplies) -> tuple[float, float]:
    """Of a round and of each token drafted in it, in the baseline's tokens."""
    scale = np.sqrt(timed.cost)  # noise grows with the time, so long replies don't decide alone
    plain = math.sqrt(_PLAIN_ROUND_WEIGHT * timed.cost.mean())
    terms = np.vstack([np.column_stack([timed.rounds, timed.drafted]) / scale[:, None], [plain, 0]])
    for_a_round, for_a_token = nnls(terms, np.append(scale, plain))[0]
    return max(float(for_a_round), 1e-3), float(for_a_token)
