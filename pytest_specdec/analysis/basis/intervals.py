"""Sources of error, and their 95% t intervals."""

import math
from dataclasses import dataclass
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

    def chance_below(self, estimate: float) -> float:
        """The one-sided p-value of an estimate this low, when the truth is 0."""
        return float(stdtr(self._usable_df, estimate / max(self.se, 1e-9)))


def ratio_of_sums(top: Floats, bottom: Floats) -> tuple[float, Noise]:
    ratio = float(top.sum() / bottom.sum())
    return ratio, Noise.of_mean((top - ratio * bottom) / bottom.mean())


# A server's speed shifts each time that it starts, which a single launch can't show.
LAUNCH_SHIFT = Noise(0.02**2)  # as it usually is
WORST_LAUNCH_SHIFT = Noise(0.1**2)  # now and then, a launch is a fifth slower than the rest
