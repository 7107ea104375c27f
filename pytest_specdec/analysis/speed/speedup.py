"""The study's speedup, which is a ratio of mean speeds, and when it is known well enough."""

import math

import numpy as np

from pytest_specdec.analysis.basis.comparison import Speedup
from pytest_specdec.analysis.basis.intervals import MIN_LAUNCHES, Noise
from pytest_specdec.analysis.basis.sample import Sample, squares_within

MIN_PROMPTS = 36  # with fewer, a run often stops on an underestimated variance
_STOPPING_INFLATION = 1.15  # optional stopping biases the variance low


def speedup(sample: Sample, population: int | None = None) -> Speedup:
    """With `population`, the interval is for the value over a prompt set of that size.

    The sample is a stratified part of that set. Timing noise stays, however much of it was run.
    """
    mean, base_mean = sample.speed.mean(), sample.base_speed.mean()
    log = math.log(mean / base_mean)
    influence = sample.speed / mean - sample.base_speed / base_mean
    n, strata = len(sample), int(np.count_nonzero(np.bincount(sample.stratum)))
    if population is None or n < 2 * strata or n < 3 or sample.conversations < n:
        return Speedup(log, sample.noise_of(influence) + sample.shared_noise)
    spread = squares_within(influence, sample.stratum) / (n - strata)
    from_prompts = max(0.0, spread - float(sample.log_round_cost.var(ddof=1)))
    variance = (spread - from_prompts * min(1, n / population)) / n
    variance *= _STOPPING_INFLATION if n < population else 1
    return Speedup(log, Noise(variance, n - strata) + sample.shared_noise)


def is_precise(sample: Sample, population: int, precision: float) -> bool:
    if len(sample) < min(MIN_PROMPTS, population) or not len(sample):
        return False
    if sample.launches < MIN_LAUNCHES and len(sample) < population:
        return False
    return speedup(sample, population).noise.half_width() <= math.log1p(precision)
