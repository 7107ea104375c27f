"""Synthetic against real prompts, and serving several users at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pytest_specdec.analysis.basis.comparison import PairedTimes
from pytest_specdec.analysis.basis.intervals import Floats, Interval, Noise
from pytest_specdec.records import Record
from pytest_specdec.records.index import grouped
from pytest_specdec.records.pairs import Pair

Bias = Literal["overestimates", "underestimates", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Gap:
    """One metric on one kind of synthetic prompt, against the real prompts that it mimics."""

    kind: str
    metric: str
    prompts: int
    real: float
    synthetic: float
    over_seeds: Interval  # the least and the most
    difference_ci: Interval | None
    verdict: Bias


_METRICS: dict[str, Callable[[Record], tuple[float, float]]] = {
    "accepted per round": lambda record: (record.draft_n_accepted, record.rounds),
    "tok/s": lambda record: (record.tok_per_s, 1),
}


def synthetic_gaps(pairs: Sequence[Pair]) -> list[Gap]:
    real = {record.prompt: record for record, _ in pairs if record.variant == "real"}
    twins: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record, _ in pairs:
        if record.variant != "real" and record.origin in real:
            twins[record.variant.partition(":")[0]][record.origin].append(record)
    return [
        _gap(kind, metric, [[real[origin]] for origin in made], list(made.values()))
        for kind, made in twins.items()
        for metric in _METRICS
    ]


def _gap(kind: str, metric: str, real: list[list[Record]], made: list[list[Record]]) -> Gap:
    def estimate(groups: Sequence[Sequence[Record]]) -> tuple[float, Floats]:
        top, bottom = np.array([np.sum([_METRICS[metric](r) for r in g], axis=0) for g in groups]).T
        ratio = float(top.sum() / bottom.sum())
        return ratio, (top - ratio * bottom) / bottom.mean()

    (on_real, real_part), (on_made, made_part) = estimate(real), estimate(made)
    # Every twin is a draw of its own, so the spread over prompts holds the seeds' too.
    interval = Noise.of_mean(made_part - real_part).around(on_made - on_real)
    by_seed = grouped((record for group in made for record in group), lambda own: own.variant)
    seeds = [estimate([records])[0] for records in by_seed.values()]
    verdict: Bias = "inconclusive"
    if interval and not interval[0] <= 0 <= interval[1]:
        verdict = "overestimates" if interval[0] > 0 else "underestimates"
    return Gap(
        kind=kind,
        metric=metric,
        prompts=len(real),
        real=on_real,
        synthetic=on_made,
        over_seeds=(min(seeds), max(seeds)),
        difference_ci=interval,
        verdict=verdict,
    )


@dataclass(frozen=True, kw_only=True)
class Serving:
    """As the users see it: by the clock, prefill and queueing included."""

    users: int
    total_tok_per_s: float
    user_tok_per_s: float
    latency_p50_ms: float
    latency_p90_ms: float
    latency_p99_ms: float
    total_speedup: float
    total_speedup_ci: Interval | None


def serving(pairs: Sequence[Pair], users: int) -> Serving:
    blocks = grouped(pairs, lambda pair: pair[0].block)

    def throughput(side: int) -> PairedTimes:
        """Each wave's tokens, over its seconds."""
        waves = [[pair[side] for pair in block] for block in blocks.values()]
        tokens = np.array([sum(r.token_count for r in wave) for wave in waves], float)
        ends = np.array([max(r.started_ms + r.wall_ms for r in wave) for wave in waves])
        seconds = (ends - [min(r.started_ms for r in wave) for wave in waves]) / 1000
        return PairedTimes.independent(tokens, seconds)

    total = throughput(0)
    gain = total.against(throughput(1))
    latencies = np.array([record.wall_ms for record, _ in pairs])
    p50, p90, p99 = map(float, np.percentile(latencies, (50, 90, 99)))
    return Serving(
        users=users,
        total_tok_per_s=total.factor,
        user_tok_per_s=float(1000 * sum(r.token_count for r, _ in pairs) / latencies.sum()),
        latency_p50_ms=p50,
        latency_p90_ms=p90,
        latency_p99_ms=p99,
        total_speedup=gain.factor,
        total_speedup_ci=gain.factor_ci,
    )
