"""Paired changes between two builds, and their estimates after so many launches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.gains import Estimate, Gains
from pytest_specdec.analysis.intervals import Floats, Noise
from pytest_specdec.analysis.sample import Pair
from pytest_specdec.analysis.slices import SlicePair, Timing, disagrees
from pytest_specdec.records import StoredCell

_ENOUGH_LAUNCHES = 4


@dataclass(frozen=True, kw_only=True)
class Changes:
    """Logs of new over old, a row for each request. Below 0 is worse, in all three."""

    launch: NDArray[Any]  # 0, 1, ... in the order they ran
    prompt: NDArray[Any]  # equal for repeats of one prompt
    per_round: Floats
    speed: Floats | None  # None where timings can't be compared
    prefill: Floats | None
    stored_noise: Noise = field(default_factory=Noise)
    # Of a stored run with too few to know their luck, which is then taken to be like ours.
    stored_launches: float = math.inf
    sliced_rounds: Gains = field(default_factory=Gains)
    sliced_prefill: Gains = field(default_factory=Gains)

    @classmethod
    def between(cls, pairs: Sequence[Pair], slices: Sequence[SlicePair] = ()) -> "Changes":
        """From pairs of the new build's record and the old one's."""
        launches = [
            ([s for s in slices if s[0].launch == name], [p for p in pairs if p[0].launch == name])
            for name in dict.fromkeys(new.launch for new, _ in pairs)
        ]
        return cls(
            sliced_rounds=Gains.of_rounds(launches),
            sliced_prefill=Gains.of_prefill(launches),
            launch=_in_order([new.launch for new, _ in pairs]),
            prompt=_in_order([new.content for new, _ in pairs]),
            per_round=np.log([n.tokens_per_round / o.tokens_per_round for n, o in pairs]),
            speed=np.log([new.tok_per_s / old.tok_per_s for new, old in pairs]),
            prefill=np.log([max(o.prompt_ms, 1e-3) / max(n.prompt_ms, 1e-3) for n, o in pairs]),
        )

    @classmethod
    def since(cls, stored: StoredCell, pairs: Sequence[Pair], timed: bool) -> "Changes":
        """From pairs of a cell's record and its baseline's. Speed is then the speedup."""
        pairs = [pair for pair in pairs if pair[0].content in stored.prompts]
        then = np.array([stored.prompts[record.content] for record, _ in pairs]).reshape(-1, 2)
        speedups = [record.tok_per_s / base.tok_per_s for record, base in pairs]
        return cls(
            launch=_in_order([record.launch for record, _ in pairs]),
            prompt=_in_order([record.content for record, _ in pairs]),
            per_round=np.log([record.tokens_per_round for record, _ in pairs] / then[:, 0]),
            speed=np.log(speedups / then[:, 1]) if timed else None,
            prefill=None,
            stored_noise=Noise(stored.variance),
            stored_launches=stored.launches if stored.launches < _ENOUGH_LAUNCHES else math.inf,
        )

    @cached_property
    def launches(self) -> int:
        return int(self.launch.max(initial=-1)) + 1

    def over_launches(self, values: Floats, look: int) -> Estimate:
        means = (np.bincount(self.launch, values) / np.bincount(self.launch))[:look]
        noise = Noise.of_mean(means).times(math.sqrt(1 + len(means) / self.stored_launches))
        return float(means.mean()), noise + self.stored_noise

    def acceptance(self, look: int) -> Estimate:
        """Counts have no timing noise, so this is over prompts, each taken once."""
        seen = self.launch < look
        first = np.unique(self.prompt[seen], return_index=True)[1]
        values = self.per_round[seen][first]
        return float(values.mean()), Noise.of_mean(values)

    def headline(self, look: int) -> Estimate:
        counts, noise = self.acceptance(look)
        if self.speed is None:
            return counts, noise
        if self.timing(look).method == "replies":
            return self.over_launches(self.speed, look)
        rounds, timing_noise = self.sliced_rounds.estimate(look)
        return counts + rounds, noise + timing_noise

    def first_token(self, look: int) -> Estimate:
        assert self.prefill is not None
        if self._timing(self.sliced_prefill, self.prefill, look).method == "replies":
            return self.over_launches(self.prefill, look)
        return self.sliced_prefill.estimate(look)

    def timing(self, look: int) -> Timing:
        if self.speed is None:
            return Timing()
        return self._timing(self.sliced_rounds, self.speed - self.per_round, look)

    def _timing(self, sliced: Gains, whole: Floats, look: int) -> Timing:
        known = sliced.launches(look)
        if len(known) < 0.7 * look:
            return Timing()
        value, noise = sliced.estimate(look)
        gaps = (np.bincount(self.launch, whole) / np.bincount(self.launch))[known] - value
        if disagrees(float(gaps.mean()), Noise.of_mean(gaps) + noise):
            return Timing(disagreement=math.expm1(gaps.mean()))
        return Timing("slices")


def _in_order(names: list[str]) -> NDArray[Any]:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], int)
