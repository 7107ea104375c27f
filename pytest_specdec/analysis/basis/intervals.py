"""Sources of error, their 95% t intervals, and the estimator for paired timings.

That is a ratio of sums. Users pay the sum of all times, so no slow piece is weighed down.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Floats = NDArray[np.float64]
Interval = tuple[float, float]
MIN_LAUNCHES = 3  # to estimate the variance between them


@dataclass(frozen=True)
class Noise:
    """The variance of an estimate, and the degrees of freedom that it was estimated with."""

    variance: float = 0.0
    df: float = math.inf

    @classmethod
    def of_mean(cls, values: Floats) -> "Noise":
        n = len(values)
        return cls(float(values.var(ddof=1)) / n, n - 1) if n > 1 else cls(math.inf, 1)

    @classmethod
    def of_sum(cls, parts: Floats, groups: NDArray[Any]) -> "Noise":
        """The parts of one group are alike, so each group counts once."""
        sums = np.bincount(np.unique(groups, return_inverse=True)[1], parts).astype(float)
        return cls.of_mean(sums * len(sums))

    def __add__(self, other: "Noise") -> "Noise":
        """Welch and Satterthwaite's rule."""
        if not self.variance:
            return other
        total = self.variance + other.variance
        spread = self.variance**2 / self.df + other.variance**2 / other.df
        return Noise(total, total**2 / spread if 0 < spread < math.inf else self.df)

    def times(self, factor: float) -> "Noise":
        return Noise(self.variance * factor**2, self.df)

    @property
    def se(self) -> float:
        return math.sqrt(self.variance)

    @property
    def _usable_df(self) -> float:
        """A launch variance near zero has almost none, which would make any interval endless."""
        return max(self.df, 1)

    def half_width(self, tail: float = 0.025) -> float:
        return float(stdtrit(self._usable_df, 1 - tail)) * self.se

    def around(self, value: float) -> Interval | None:
        half = self.half_width()
        return (value - half, value + half) if math.isfinite(half) else None

    def around_ratio(self, ratio: float) -> Interval | None:
        """For the noise of a logarithm."""
        half = self.half_width()
        return (ratio * math.exp(-half), ratio * math.exp(half)) if half < 100 else None

    def chance_below(self, estimate: float) -> float:
        """The one-sided p-value of an estimate this low, when the truth is 0."""
        return float(stdtr(self._usable_df, estimate / max(self.se, 1e-9)))


def ratio_of_sums(top: Floats, bottom: Floats) -> tuple[float, Noise]:
    ratio = float(top.sum() / bottom.sum())
    return ratio, Noise.of_mean((top - ratio * bottom) / bottom.mean())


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
        """Clustered by turn, which leaves out the launch variance."""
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
            noise = min(noise, at_worst, key=Noise.half_width)  # two hardly show that variance
        return replace(ratio, noise=noise)

    @property
    def _influence(self) -> Floats:
        """Each piece's share of the error in the log ratio, by the delta method."""
        return self.before / float(self.before.sum()) - self.after / float(self.after.sum())
