"""Round times from slices: a few tokens on each server in turn, which share the machine's noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.intervals import Floats, Noise
from pytest_specdec.analysis.sample import Pair, Sample
from pytest_specdec.analysis.speedup import MIN_LAUNCHES
from pytest_specdec.records import Record, Run, Slice

LONGEST_DRAFT = 16  # a slice with room for more would be too long to share the noise
LEAST_PREFILL = 16  # tokens
_LEAST_ROUNDS = 3  # of one draft length
_STALL = math.log(3)  # a round so far from its like is left to the whole replies
_METHOD_ERROR = Noise(0.01**2)  # of a slice against the same rounds in a whole reply
_ALLOWED_GAP = 0.02

SlicePair = tuple[Slice, Slice]


@dataclass(frozen=True)
class Timing:
    method: Literal["slices", "replies"] = "replies"
    disagreement: float | None = None  # whole replies' speed over the slices', less 1


def paired_slices(run: Run, other: Run) -> list[SlicePair]:
    beside = {(piece.launch, piece.turn): piece for piece in other.slices}
    return [(own, beside[key]) for own in run.slices if (key := (own.launch, own.turn)) in beside]


def disagrees(gap: float, noise: Noise) -> bool:
    return abs(gap) - noise.half_width(0.005) > _ALLOWED_GAP


def timed_sample(pairs: Sequence[Pair], run: Run, baseline: Run) -> tuple[Sample, Timing]:
    """Each reply's own rounds at the slices' cost, unless the whole replies speak against that."""
    sample = Sample.of(pairs)
    found = _round_costs(paired_slices(run, baseline)) if pairs and run is not baseline else None
    if found is None:
        return sample, Timing()
    (sizes, costs, noise), longest = found, run.launches[-1].k_limit if run.launches else None
    drafts = [_draft_sizes(record, longest) for record, _ in pairs]
    untimed = sum(size for own in drafts for size in own if size > sizes[-1])
    if not all(drafts) or untimed > 0.05 * sample.drafted.sum():
        return sample, Timing()
    plain_tokens = np.array([np.interp(own, sizes, costs).sum() for own in drafts])
    speed = sample.base_speed * sample.tokens / plain_tokens
    gaps = np.log(sample.speed / speed)
    if disagrees(float(gaps.mean()), Noise.of_mean(gaps) + noise):
        return sample, Timing(disagreement=math.expm1(gaps.mean()))
    shift, noise = with_whole_replies(gaps, sample.launch, noise)
    speed *= math.exp(shift)
    sliced = replace(sample, speed=speed, launch_noise=Noise(), prediction_noise=noise)
    return sliced, Timing("slices")


def with_whole_replies(gaps: Floats, launch: NDArray[Any], noise: Noise) -> tuple[float, Noise]:
    """How far whole replies move the slices' speed, and the error then. The surer weighs more.

    `gaps` are the logs of their speeds over the slices'. No number of slices removes the
    method's own error, so a long run would never get precise without this.
    """
    sliced = noise + _METHOD_ERROR
    if len(np.unique(launch)) < MIN_LAUNCHES:
        return 0.0, sliced
    by_launch = Noise.of_sum((gaps - gaps.mean()) / len(gaps), launch)
    whole = max(Noise.of_mean(gaps), by_launch, key=lambda own: own.variance)
    weight = sliced.half_width() ** 2 / (sliced.half_width() ** 2 + whole.half_width() ** 2)
    # A launch's luck is in both.
    shared = Noise(2 * weight * (1 - weight) * min(noise.variance, whole.variance), whole.df)
    return weight * float(gaps.mean()), sliced.times(1 - weight) + whole.times(weight) + shared


def _draft_sizes(record: Record, longest: int | None) -> list[int]:
    """The chat route gives totals, which are taken as full drafts and plain passes."""
    if record.drafted or not longest:
        return record.drafted
    full, rest = divmod(min(record.draft_n, longest * record.rounds), longest)
    return ([longest] * full + [rest] + [0] * record.rounds)[: record.rounds]


def _round_costs(pairs: Sequence[SlicePair]) -> tuple[Floats, Floats, Noise] | None:
    """Draft lengths, a round's cost at each in plain tokens, and the noise of their logs."""
    launches: dict[str, int] = {}
    rows = [
        (size, ms, np.mean(base.round_ms), launches.setdefault(own.launch, len(launches)), turn)
        for turn, (own, base) in enumerate(pairs)
        if base.round_ms
        for size, ms in zip(own.drafted, own.round_ms, strict=True)
    ]
    size, ms, token_ms, launch, turn = np.array(rows, float).reshape(-1, 5).T
    costs, expected = {}, np.zeros(len(ms))
    for value in np.unique(size):
        logs, alike = np.log(ms / token_ms), size == value
        alike &= abs(logs - np.median(logs[alike])) < _STALL
        if alike.sum() >= _LEAST_ROUNDS:
            costs[value] = ms[alike].sum() / token_ms[alike].sum()
            expected[alike] = costs[value] * token_ms[alike]
    if not costs:
        return None
    costs.setdefault(0.0, 1.0)
    used = expected > 0
    misses = (ms - expected)[used] / expected.sum()
    noise = Noise.of_sum(misses, turn[used])
    if len(launches) >= MIN_LAUNCHES:
        noise = max(noise, Noise.of_sum(misses, launch[used]), key=lambda own: own.variance)
    sizes = sorted(costs)
    return np.array(sizes), np.array([costs[value] for value in sizes]), noise
