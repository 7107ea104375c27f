"""Round times from slices: a few tokens on each server in turn, which share the machine's noise."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from pytest_specdec.analysis.intervals import Floats, Noise
from pytest_specdec.analysis.sample import Pair, Sample
from pytest_specdec.records import Record, Run, Slice

LONGEST_DRAFT = 16  # a slice with room for more would be too long to share the noise
LEAST_PREFILL = 16  # tokens
PARTS = 4  # of a launch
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
    sliced = replace(
        sample, speed=speed, launch_noise=Noise(), prediction_noise=noise + _METHOD_ERROR
    )
    return sliced, Timing("slices")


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

    def noise_over(groups: Floats) -> Noise:
        used = np.unique(groups[expected > 0], return_inverse=True)[1]
        misses = np.bincount(used, (ms - expected)[expected > 0])
        return Noise.of_mean(misses * len(misses) / expected.sum())

    noise = noise_over(turn)
    if len(launches) > 2:
        noise = max(noise, noise_over(launch), key=lambda own: own.variance)
    sizes = sorted(costs)
    return np.array(sizes), np.array([costs[value] for value in sizes]), noise


def round_time_gain(slices: Sequence[SlicePair], replies: Sequence[Pair]) -> float:
    """The log of old over new in one launch, on rounds of equal work. NaN if slices can't tell."""
    timed = [(new, old) for new, old in slices if new.round_ms and old.round_ms]
    gains, times = defaultdict(list), defaultdict(list)
    for new, old in timed:
        for ours, theirs, ms, before in zip(
            new.drafted, old.drafted, new.round_ms, old.round_ms, strict=False
        ):
            if ours != theirs:
                break
            gains[ours > 0].append(math.log(before / ms))
            times[ours > 0].append(before)
    alike = sum(new.drafted[0] == old.drafted[0] for new, old in timed)
    longest = [max(max(pair[side].drafted, default=0) for pair in replies) for side in (0, 1)]
    depths = [
        sum(p[side].draft_n for p in replies) / sum(p[side].rounds for p in replies)
        for side in (0, 1)
    ]
    other_mix = abs(depths[0] - depths[1]) > 0.15 * max(1, *depths)
    if len(timed) < 2 or alike < 0.7 * len(timed) or max(longest) > LONGEST_DRAFT or other_mix:
        return math.nan
    # A slice ends on short drafts, so the two kinds of round are weighed as in whole replies.
    drafting = min(1.0, depths[1] / (longest[1] or max(max(old.drafted) for _, old in timed) or 1))
    shares = {True: drafting + 1e-6, False: 1 - drafting + 1e-6}
    weights = [shares[kind] * float(np.median(times[kind])) for kind in gains]
    return float(np.average([steady_mean(own) for own in gains.values()], weights=weights))


def round_time_scatter(slices: Sequence[SlicePair], replies: Sequence[Pair]) -> float:
    """The variance of `round_time_gain`, from its launch's parts. NaN if they are too short."""
    timed = [pair for pair in slices if pair[0].round_ms and pair[1].round_ms]
    ends = np.linspace(0, len(timed), PARTS + 1).astype(int)
    gains = [round_time_gain(timed[start:end], replies) for start, end in pairwise(ends)]
    return Noise.of_mean(np.array(gains)).variance


def prefill_gain(slices: Sequence[SlicePair], replies: Sequence[Pair]) -> float:
    """NaN for cached traffic, whose prefill depends on what was kept."""
    gains = [
        math.log(max(old.prefill_ms, 1e-3) / max(new.prefill_ms, 1e-3))
        for new, old in slices
        if new.prefill_n == old.prefill_n >= LEAST_PREFILL
    ]
    cached = any(record.cache_n for pair in replies for record in pair)
    whole = [math.log(max(old.prompt_ms, 1e-3) / max(new.prompt_ms, 1e-3)) for new, old in replies]
    return steady_mean(gains + whole) if gains and not cached else math.nan


def steady_mean(values: Sequence[float]) -> float:
    """Outliers are pulled in to one and a half typical deviations."""
    middle = np.median(values)
    reach = 1.5 * 1.4826 * np.median(np.abs(np.subtract(values, middle)))
    return float(np.clip(values, middle - reach, middle + reach).mean())
