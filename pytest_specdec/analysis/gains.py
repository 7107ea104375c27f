"""How much faster one build is than another, from pieces of equal work that both timed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_specdec.analysis.intervals import Floats, Noise
from pytest_specdec.analysis.sample import Pair
from pytest_specdec.analysis.slices import LEAST_PREFILL, LONGEST_DRAFT, SlicePair
from pytest_specdec.analysis.speedup import MIN_LAUNCHES

Estimate = tuple[float, Noise]
Launch = tuple[list[SlicePair], list[Pair]]  # the new build's first, in each pair
_Row = tuple[int, int, int, float, float]
_LEAST_LUCK = 0.25  # between launches, as a share of the variance within one
_SCALE = 1.5  # of the loss, in median deviations


@dataclass(frozen=True)
class Gains:
    """A row for each piece: launch, turn, kind, the log of old over new, and the kind's weight."""

    rows: Floats = field(default_factory=lambda: np.zeros((0, 5)))

    @classmethod
    def of_rounds(cls, launches: Sequence[Launch]) -> "Gains":
        rows = [row for number, own in enumerate(launches) for row in _rounds(number, *own)]
        return cls(np.reshape(rows, (-1, 5)))

    @classmethod
    def of_prefill(cls, launches: Sequence[Launch]) -> "Gains":
        rows = [row for number, own in enumerate(launches) for row in _prefills(number, *own)]
        return cls(np.reshape(rows, (-1, 5)))

    def launches(self, look: int) -> list[int]:
        """Those of the first `look` in which slices could tell."""
        return [int(number) for number in np.unique(self.rows[:, 0]) if number < look]

    def estimate(self, look: int) -> Estimate:
        launch, turn, kind, gain, weight = self.rows[self.rows[:, 0] < look].T
        kinds = [kind == own for own in np.unique(kind)]
        shares = np.array([weight[own].mean() for own in kinds])
        value, influence = 0.0, np.zeros(len(gain))
        for own, share in zip(kinds, shares / shares.sum(), strict=True):
            centre, pulls = steady_centre(gain[own])
            value, influence[own] = value + share * centre, share * pulls
        within = Noise.of_sum(influence, launch * (turn.max() + 1) + turn)
        between = Noise.of_sum(influence, launch)
        if len(np.unique(launch)) < MIN_LAUNCHES:
            return value, Noise(max(within.variance, between.variance), between.df)
        # A few launches say little of their own spread, and their turns say most of it.
        luck = max(between.variance - within.variance, _LEAST_LUCK * within.variance)
        return value, within + Noise(luck, between.df)


def steady_centre(values: Floats) -> tuple[float, Floats]:
    """A Cauchy M-estimate, and each value's pull on it.

    Most pairs agree closely. The rest met a burst of noise on one side, and count for little.
    """
    centre = float(np.median(values))
    scale = _SCALE * float(np.median(abs(values - centre))) + 1e-9
    for _ in range(15):
        weights = 1 / (1 + ((values - centre) / scale) ** 2)
        centre = float(weights @ values / weights.sum())
    slope = max(float(weights @ (2 * weights - 1)), float(weights.sum()) / 3)
    return centre, weights * (values - centre) / slope


def _rounds(launch: int, slices: list[SlicePair], replies: list[Pair]) -> Iterator[_Row]:
    """Nothing if the two builds draft so differently that their rounds are unlike work."""
    timed = [(new, old) for new, old in slices if new.round_ms and old.round_ms]
    alike = sum(new.drafted[0] == old.drafted[0] for new, old in timed)
    longest = [max(max(pair[side].drafted, default=0) for pair in replies) for side in (0, 1)]
    depths = [
        sum(p[side].draft_n for p in replies) / sum(p[side].rounds for p in replies)
        for side in (0, 1)
    ]
    other_mix = abs(depths[0] - depths[1]) > 0.15 * max(1, *depths)
    if len(timed) < 2 or alike < 0.7 * len(timed) or max(longest) > LONGEST_DRAFT or other_mix:
        return
    # A slice ends on short drafts, so the two kinds of round are weighed as in whole replies.
    drafting = min(1.0, depths[1] / (longest[1] or max(max(old.drafted) for _, old in timed) or 1))
    shares = 1 - drafting + 1e-6, drafting + 1e-6
    for new, old in timed:
        for ours, theirs, ms, before in zip(
            new.drafted, old.drafted, new.round_ms, old.round_ms, strict=False
        ):
            if ours != theirs:
                break
            yield launch, new.turn, ours > 0, math.log(before / ms), shares[ours > 0] * before


def _prefills(launch: int, slices: list[SlicePair], replies: list[Pair]) -> Iterator[_Row]:
    """Nothing for cached traffic, whose prefill depends on what was kept."""
    times = [
        (new.prefill_ms, old.prefill_ms)
        for new, old in slices
        if new.prefill_n == old.prefill_n >= LEAST_PREFILL
    ]
    if times and not any(record.cache_n for pair in replies for record in pair):
        times += [(new.prompt_ms, old.prompt_ms) for new, old in replies]
        for turn, (ms, before) in enumerate(times):
            yield launch, turn, 0, math.log(max(before, 1e-3) / max(ms, 1e-3)), 1
