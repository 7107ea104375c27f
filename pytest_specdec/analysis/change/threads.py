"""How two builds compare with all of their threads, which a shared core doesn't show.

Threads wait for each other, so other work on the machine can slow one round many times over.
That is why this is the median round. The shared core gives the sum of all times.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_specdec.analysis.basis.comparison import Comparison, Speedup
from pytest_specdec.analysis.basis.intervals import LAUNCH_SHIFT, WORST_LAUNCH_SHIFT, Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.records.pairs import Pair

_LEAST_ROUNDS = 8
_Z = 1.96


@dataclass(frozen=True)
class Threads:
    speed: Speedup
    prefill: Speedup
    rounds: int
    by_launch: list[float]  # the log of the gain in speed

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Threads":
        """From pairs of the new build's record and the old one's."""
        rounds = [found for pair in pairs for found in _equal_rounds(pair)]
        # A lookup drafter has many plain rounds, which would hide those that draft.
        drafting = [own for own in rounds if own.drafts]
        rounds = drafting if len(drafting) >= _LEAST_ROUNDS else rounds
        gains = defaultdict(list)
        for own in rounds:
            gains[own.launch].append(own.gain)
        speed = _median([own.gain for own in rounds], len(gains))
        prefill = Comparison(Sample.of(pairs)).prefill.over_turns().with_more(WORST_LAUNCH_SHIFT)
        return cls(speed, prefill, len(rounds), [float(np.median(own)) for own in gains.values()])


class _Round(NamedTuple):
    launch: str
    drafts: bool
    gain: float


def _equal_rounds(pair: Pair) -> Iterator[_Round]:
    """Those before the drafts first differ in length."""
    new, old = pair
    for size, old_size, ms, old_ms in zip(
        new.drafted, old.drafted, new.round_ms, old.round_ms, strict=False
    ):
        if size != old_size:
            return
        yield _Round(new.launch, size > 0, math.log(old_ms / ms))


def _median(gains: list[float], launches: int) -> Speedup:
    """With McKean and Schrader's standard error, from the order statistics around it."""
    count = len(gains)
    if count < _LEAST_ROUNDS:
        return Speedup(0.0, Noise(math.inf, 1))
    ordered = np.sort(gains)
    outer = max(1, round((count + 1) / 2 - _Z * math.sqrt(count) / 2))
    se = float(ordered[-outer] - ordered[outer - 1]) / (2 * _Z)
    noise = Noise(se**2, count - 1) + LAUNCH_SHIFT.times(launches**-0.5)
    return Speedup(float(np.median(ordered)), noise)
