"""Predict a cell from counts that were worked out, and a few timed probes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.records import Reply
from pytest_specdec.records.pairs import Pair, usable

MIN_PROBES = 4
_SMALL_SAMPLE_INFLATION = 3  # of the variance, over the number of probes
_TOLERANCE = 0.03  # in tokens per round


@dataclass(frozen=True)
class Replayed:
    """Expected counts for one prompt."""

    rounds: float
    drafted: float
    drafting_rounds: float
    by_position: tuple[float, ...]


def late_agreement(replies: Sequence[Reply]) -> float:
    """How often a drafter that has been right for half a draft is right once more."""
    depth = max(max(reply.drafted, default=0) for reply in replies) // 2
    right = wrong = 0
    for reply in replies:
        for drafted, accepted in zip(reply.drafted, reply.accepted, strict=True):
            if accepted >= depth:
                right += accepted - depth
                wrong += accepted < drafted
    return round(right / max(1, right + wrong), 2)


def replay(reply: Reply, k: int, unseen: float) -> Replayed:
    """`unseen` is the chance of agreeing where the recorded run drafted nothing."""
    trace = tuple(reply.drafted), tuple(reply.accepted)
    return _replay(*trace, reply.token_count, reply.stop == "limit", k, unseen)


@lru_cache(maxsize=20_000)
def _replay(
    drafted: tuple[int, ...],
    accepted: tuple[int, ...],
    length: int,
    at_limit: bool,
    k: int,
    unseen: float,
) -> Replayed:
    agrees = [0.0]
    for size, kept in zip(drafted, accepted, strict=True):
        agrees += [1.0] * kept + [0.0 if kept < size else unseen]
    agrees += [unseen] * (length + k - len(agrees))
    starts = [0.0] * (length + k + 2)  # the chance that a round starts at each output position
    starts[1] = 1.0
    by_position, rounds, total, drafting = [0.0] * k, 0.0, 0.0, 0.0
    for position in range(1, length):
        if not (alive := starts[position]):
            continue
        size = min(k, length - position - 1) if at_limit else k
        rounds, total, drafting = (
            rounds + alive,
            total + alive * size,
            drafting + alive * (size > 0),
        )
        for step in range(size):
            starts[position + step + 1] += alive * (1 - agrees[position + step])
            alive *= agrees[position + step]
            by_position[step] += alive
        starts[position + size + 1] += alive
    return Replayed(rounds, total, drafting, tuple(by_position))


def replayed_counts(source: Sequence[Pair], k: int) -> Sample:
    """The source's sample with the counts that k would give. Its speeds are not yet k's."""
    replies = [record for record, _ in usable(source)]
    unseen = late_agreement(replies)
    rows = [replay(reply, k, unseen) for reply in replies]
    by_position = np.array([row.by_position for row in rows])
    return replace(
        Sample.of(source),
        rounds=np.array([row.rounds for row in rows]),
        drafted=np.array([row.drafted for row in rows]),
        accepted=by_position.sum(axis=1),
        drafting_rounds=np.array([row.drafting_rounds for row in rows]),
        by_position=by_position,
    )


@dataclass(frozen=True)
class Prediction:
    sample: Sample
    probes: int
    holds: bool


def predict(counts: Sample, probes: Sample) -> Prediction | None:
    """Scale replayed counts by what the probes, real runs of a few of those prompts, reached.

    The scale is measured speedup over predicted tokens per round, so its spread holds the
    timing noise and the replay's own error alike. None until there are probes to go by.
    """
    row_of = {prompt: row for row, prompt in enumerate(counts.prompt)}
    probes = probes.where(np.array([prompt in row_of for prompt in probes.prompt], bool))
    if len(probes) < 2:
        return None
    rows = [row_of[prompt] for prompt in probes.prompt]
    per_round = counts.tokens / counts.rounds
    scales = np.log(probes.speed / probes.base_speed / per_round[rows])
    misses = np.log(probes.tokens / probes.rounds / per_round[rows])
    # Optional stopping biases the variance low, and most with few probes.
    allowance = math.sqrt(1 + _SMALL_SAMPLE_INFLATION / len(probes))
    noise = Noise.of_mean(scales).times(allowance) + probes.with_launch_noise().shared_noise
    sample = replace(
        counts,
        speed=counts.base_speed * per_round * math.exp(scales.mean()),
        launch_noise=Noise(),
        prediction_noise=noise,
    )
    holds = abs(misses.mean()) - Noise.of_mean(misses).half_width() <= _TOLERANCE
    return Prediction(sample, len(probes), bool(holds))
