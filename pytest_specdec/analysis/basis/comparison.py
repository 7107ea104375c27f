"""The one comparison of two sides: paired times, and the speedup that they show.

It is a ratio of sums. Users pay the sum of all times, so no slow piece is weighed down.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import (
    MIN_LAUNCHES,
    WORST_LAUNCH_SHIFT,
    Floats,
    Interval,
    Noise,
)
from pytest_specdec.analysis.basis.sample import Sample, conversation_of

Row = tuple[int, int, float, float]  # launch, turn, time before, time after


@dataclass(frozen=True, kw_only=True)
class TimeSaved:
    """A speedup as it is stored and shown: a share of the time before."""

    time_saved: float
    time_saved_ci: Interval | None

    @property
    def speedup(self) -> float:
        return _speedup_of(self.time_saved)

    @property
    def speedup_ci(self) -> Interval | None:
        ends = self.time_saved_ci
        return ends and (_speedup_of(ends[0]), _speedup_of(ends[1]))


def _speedup_of(time_saved: float) -> float:
    return 1 / max(1e-9, 1 - time_saved)


@dataclass(frozen=True)
class Speedup:
    """The time before over the time after, as its log. Below 0 is slower."""

    log: float = 0.0
    noise: Noise = field(default_factory=Noise)

    def __add__(self, other: "Speedup") -> "Speedup":
        return Speedup(self.log + other.log, self.noise + other.noise)

    def with_more(self, noise: Noise) -> "Speedup":
        return Speedup(self.log, self.noise + noise)

    @property
    def factor(self) -> float:
        return math.exp(self.log)

    @property
    def factor_ci(self) -> Interval | None:
        half = self.noise.half_width()
        return (math.exp(self.log - half), math.exp(self.log + half)) if half < 100 else None

    @property
    def change(self) -> float:
        """In speed, as a share."""
        return math.expm1(self.log)

    @property
    def change_ci(self) -> Interval | None:
        ends = self.factor_ci
        return ends and (ends[0] - 1, ends[1] - 1)

    @property
    def reversed(self) -> "Speedup":
        """With the two sides swapped, so that its `change` is this one's change in time."""
        return Speedup(-self.log, self.noise)

    @property
    def saved(self) -> TimeSaved:
        ends = self.factor_ci
        return TimeSaved(
            time_saved=1 - 1 / self.factor,
            time_saved_ci=ends and (1 - 1 / ends[0], 1 - 1 / ends[1]),
        )

    @property
    def chance_if_no_loss(self) -> float:
        """The one-sided p-value."""
        return self.noise.chance_below(self.log)

    def rules_out(self, loss: float) -> bool:
        return math.expm1(self.log - self.noise.half_width()) > -loss

    def shows(self, loss: float) -> bool:
        """Whether the whole interval lies beyond that loss."""
        return self.log + self.noise.half_width() < math.log1p(-loss)


@dataclass(frozen=True)
class PairedTimes:
    """Pieces of equal work that two sides timed. The pieces of one turn share their noise.

    A count may stand for a time, as tokens do for the rounds that they take without a drafter.
    """

    launch: NDArray[Any]  # as numbers
    turn: NDArray[Any]  # as numbers, within a launch
    before: Floats
    after: Floats

    @classmethod
    def of(cls, rows: Iterable[Row] = ()) -> "PairedTimes":
        return cls(*np.array(list(rows), float).reshape(-1, 4).T)

    @classmethod
    def independent(cls, before: Floats, after: Floats) -> "PairedTimes":
        """Each piece is a turn of its own."""
        return _by_request(np.zeros(len(before)), before, after)

    def __len__(self) -> int:
        return len(self.launch)

    def where(self, rows: Any) -> "PairedTimes":
        return PairedTimes(self.launch[rows], self.turn[rows], self.before[rows], self.after[rows])

    def until(self, look: int) -> "PairedTimes":
        return self.where(self.launch < look)

    @property
    def launches(self) -> int:
        return len(np.unique(self.launch))

    @property
    def factor(self) -> float:
        return float(self.before.sum() / self.after.sum())

    def over_turns(self) -> Speedup:
        """Clustered by turn, which leaves out the launch variance."""
        if not (self.before.any() and self.after.any()):
            return Speedup(0.0, Noise(math.inf, 1))
        turns = self.launch * (self.turn.max() + 1) + self.turn
        return Speedup(math.log(self.factor), Noise.of_sum(self._influence, turns))

    def over_launches(self) -> Speedup:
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

    def against(self, other: "PairedTimes") -> Speedup:
        """How far its ratio exceeds that of `other`, which has the same pieces."""
        noise = Noise.of_sum(self._influence - other._influence, np.arange(len(self)))
        return Speedup(math.log(self.factor / other.factor), noise)

    @property
    def _influence(self) -> Floats:
        """Each piece's share of the error in the log ratio, by the delta method."""
        return self.before / float(self.before.sum()) - self.after / float(self.after.sum())


@dataclass(frozen=True)
class Comparison:
    """What two sides took for the same requests, with replies of the first side's length."""

    sample: Sample

    @property
    def rounds(self) -> PairedTimes:
        own = self.sample
        tokens_per_round = own.tokens / own.rounds
        return _by_request(own.launch, own.base_rounds, own.base_tokens / tokens_per_round)

    @property
    def decoding(self) -> PairedTimes:
        own = self.sample
        before_ms = 1000 * own.base_tokens / own.base_speed
        return _by_request(own.launch, before_ms, 1000 * own.base_tokens / own.speed)

    @property
    def prefill(self) -> PairedTimes:
        """The replies that are too short to have a speed follow the others."""
        own = self.sample
        return _by_request(
            np.append(own.launch, [own.launch_ids.index(after.launch) for after, _ in own.short]),
            np.append(own.base_ttft_ms, [before.prompt_ms for _, before in own.short]),
            np.append(own.ttft_ms, [after.prompt_ms for after, _ in own.short]),
        )

    @property
    def whole(self) -> PairedTimes:
        """Prefill and decoding together. A conversation is one turn, whatever its launches."""
        own, prefill, decoding = self.sample, self.prefill, self.decoding
        conversations = [*own.conversation, *(conversation_of(after) for after, _ in own.short)]
        of_the_short = np.zeros(len(own.short))
        return PairedTimes(
            launch=np.zeros(len(prefill)),
            turn=np.unique(conversations, return_inverse=True)[1],
            before=prefill.before + np.append(decoding.before, of_the_short),
            after=prefill.after + np.append(decoding.after, of_the_short),
        )

    @property
    def wall_speedup(self) -> Speedup:
        return self.whole.over_turns().with_more(self.sample.shared_noise)


def _by_request(launch: NDArray[Any], before: Floats, after: Floats) -> PairedTimes:
    return PairedTimes(launch, np.arange(len(launch)), before, after)
