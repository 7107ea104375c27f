"""Speedup, and when it is known well enough."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import (
    MIN_LAUNCHES,
    Floats,
    Interval,
    Noise,
    PairedTimes,
)
from pytest_specdec.analysis.basis.sample import Sample, conversation_of, squares_within

LAUNCH_SIZE = 12
MIN_PROMPTS = 36  # with fewer, a run often stops on an underestimated variance
_STOPPING_INFLATION = 1.15  # optional stopping biases the variance low


def speedup(sample: Sample, population: int | None = None) -> tuple[float, Noise]:
    """The ratio of mean speeds, and the noise of its logarithm.

    With `population`, the interval is for the value over a prompt set of that size, which the
    sample is a stratified part of. Timing noise stays, however much of the set was run.
    """
    ratio, influence = ratio_of_means(sample.speed, sample.base_speed)
    n, strata = len(sample), int(np.count_nonzero(np.bincount(sample.stratum)))
    if population is None or n < 2 * strata or n < 3 or sample.conversations < n:
        return ratio, sample.noise_of(influence) + sample.shared_noise
    spread = squares_within(influence, sample.stratum) / (n - strata)
    from_prompts = max(0.0, spread - float(sample.round_cost.var(ddof=1)))
    variance = (spread - from_prompts * min(1, n / population)) / n
    variance *= _STOPPING_INFLATION if n < population else 1
    return ratio, Noise(variance, n - strata) + sample.shared_noise


@dataclass(frozen=True)
class WallTimes:
    """Each request's ms with its prefill, for a reply of the baseline's length."""

    prompt: NDArray[Any]
    conversation: NDArray[Any]
    base_ms: Floats
    ms: Floats


def decode_times(sample: Sample) -> tuple[Floats, Floats]:
    """The baseline's and the cell's ms, for replies of the baseline's length."""
    return 1000 * sample.base_tokens / sample.base_speed, 1000 * sample.base_tokens / sample.speed


def wall_times(sample: Sample) -> WallTimes:
    """A reply too short to have a speed counts with its prefill alone."""
    base_ms, ms = decode_times(sample)
    records = [record for record, _ in sample.short]
    return WallTimes(
        prompt=np.array([*sample.prompt, *(record.prompt for record in records)]),
        conversation=np.array([*sample.conversation, *map(conversation_of, records)]),
        base_ms=np.append(sample.base_ttft_ms + base_ms, [b.prompt_ms for _, b in sample.short]),
        ms=np.append(sample.ttft_ms + ms, [record.prompt_ms for record in records]),
    )


def wall_speedup(sample: Sample) -> tuple[float, Noise]:
    times = wall_times(sample)
    ratio, noise = _ratio_over_conversations(times.base_ms, times)
    return ratio, noise + sample.shared_noise


def time_saved(speedup: float, noise: Noise) -> tuple[float, Interval | None]:
    ends = noise.around_ratio(speedup)
    return 1 - 1 / speedup, ends and (1 - 1 / ends[0], 1 - 1 / ends[1])


def _ratio_over_conversations(before: Floats, times: WallTimes) -> tuple[float, Noise]:
    conversation = np.unique(times.conversation, return_inverse=True)[1]
    ratio = PairedTimes(np.zeros(len(before)), conversation, before, times.ms).over_turns()
    return math.exp(ratio.value), ratio.noise


def ratio_of_means(top: Floats, bottom: Floats) -> tuple[float, Floats]:
    return float(top.mean() / bottom.mean()), top / top.mean() - bottom / bottom.mean()


def is_precise(sample: Sample, population: int, precision: float) -> bool:
    if len(sample) < min(MIN_PROMPTS, population) or not len(sample):
        return False
    if sample.launches < MIN_LAUNCHES and len(sample) < population:
        return False
    return speedup(sample, population)[1].half_width() <= math.log1p(precision)


def next_launch_size(done: int) -> int:
    """Launches grow slowly: loading costs less, and a stop overshoots by a fifteenth at most."""
    return max(LAUNCH_SIZE, done // 15)
