"""The estimator for paired timings: a ratio of sums, with cluster-robust noise.

Users pay the sum of all times, so no slow piece is left out or weighed down.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import Floats, Noise

MIN_LAUNCHES = 3  # to estimate the variance between them

# A server's speed shifts each time that it starts, which a single launch can't show.
LAUNCH_SHIFT = Noise(0.02**2)  # as it usually is
WORST_LAUNCH_SHIFT = Noise(0.1**2)  # now and then, a launch is a fifth slower than the rest

Row = tuple[int, int, float, float]  # launch, turn, time before, time after


@dataclass(frozen=True)
class LogRatio:
    """The log of the time before over the time after. Below 0 is slower."""

    value: float = 0.0
    noise: Noise = field(default_factory=Noise)

    def __add__(self, other: "LogRatio") -> "LogRatio":
        return LogRatio(self.value + other.value, self.noise + other.noise)

    @property
    def change(self) -> float:
        """In speed, as a share."""
        return math.expm1(self.value)


@dataclass(frozen=True)
class PairedTimes:
    """Pieces of equal work that two sides timed. The pieces of one turn share their noise."""

    launch: NDArray[Any]  # as numbers
    turn: NDArray[Any]  # as numbers, within a launch
    before: Floats
    after: Floats

    @classmethod
    def of(cls, rows: Iterable[Row] = ()) -> "PairedTimes":
        return cls(*np.array(list(rows), float).reshape(-1, 4).T)

    def __len__(self) -> int:
        return len(self.launch)

    def where(self, rows: Any) -> "PairedTimes":
        return PairedTimes(self.launch[rows], self.turn[rows], self.before[rows], self.after[rows])

    def until(self, look: int) -> "PairedTimes":
        return self.where(self.launch < look)

    @property
    def launches(self) -> int:
        return len(np.unique(self.launch))

    def over_turns(self) -> LogRatio:
        """Clustered by turn, which leaves out the luck of launches."""
        if not (self.before.any() and self.after.any()):
            return LogRatio(0.0, Noise(math.inf, 1))
        turns = self.launch * (self.turn.max() + 1) + self.turn
        value = math.log(self.before.sum() / self.after.sum())
        return LogRatio(value, Noise.of_sum(self._influence, turns))

    def over_launches(self) -> LogRatio:
        """Clustered by launch, and floored at the variance between turns."""
        ratio = self.over_turns()
        if not math.isfinite(ratio.noise.variance):
            return ratio
        at_worst = ratio.noise + WORST_LAUNCH_SHIFT.times(self.launches**-0.5)
        if self.launches == 1:
            return replace(ratio, noise=at_worst)
        between = Noise.of_sum(self._influence, self.launch)
        noise = Noise(max(ratio.noise.variance, between.variance), between.df)
        if self.launches < MIN_LAUNCHES and noise.variance < at_worst.variance:
            noise = min(noise, at_worst, key=Noise.half_width)  # two hardly show their luck
        return replace(ratio, noise=noise)

    @property
    def _influence(self) -> Floats:
        """Each piece's share of the error in the log ratio, by the delta method."""
        return self.before / float(self.before.sum()) - self.after / float(self.after.sum())
