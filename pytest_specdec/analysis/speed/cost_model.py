"""The one model of a round: what it yields and costs, and the acceptance that breaks even."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from pytest_specdec.analysis.basis.intervals import Interval, Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.records import Costs

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_K = 10
Latency = Callable[[int], float]  # tokens in one pass -> ms
_LEAST_DISTINCT_ALPHAS = 4


@dataclass(frozen=True)
class BestK:
    source: str  # "latencies" or "roofline"
    batch: int
    k: int  # 0 is no drafter
    speedup: float


def expected_accepted(alpha: float, k: int) -> float:
    return sum(alpha**position for position in range(1, k + 1))


def alpha_from_accepted(accepted: float, k: int) -> float:
    """The per-token acceptance that gives so many accepted tokens in a round of k."""
    grid = np.linspace(0, 1, 1001)
    return float(np.interp(accepted, [expected_accepted(alpha, k) for alpha in grid], grid))


def speedups(alpha: float, cost: Callable[[int], float], ks: Iterable[int]) -> dict[int, float]:
    """At each k, for a drafter that is right with chance `alpha`. `cost` is in plain tokens."""
    return {k: (1 + expected_accepted(alpha, k)) / cost(k) for k in ks}


def fastest(speedup_by_k: dict[int, float]) -> tuple[int, float]:
    """Of equals, the first."""
    return max(speedup_by_k.items(), key=lambda item: round(item[1], 9))


def best_k(alpha: float, batch: int, target: Latency, draft: Latency) -> tuple[int, float]:
    def cost(k: int) -> float:
        return (k * draft(batch) + target(batch * (k + 1))) / target(batch)

    return fastest(speedups(alpha, cost, range(MAX_K + 1)))


def measured_latency(ms_by_tokens: dict[int, float]) -> Latency:
    """Between the measured sizes a straight line; beyond them, the last cost for each token."""
    sizes = sorted(ms_by_tokens)
    times = [ms_by_tokens[size] for size in sizes]
    return lambda tokens: float(np.interp(tokens, sizes, times)) * max(1, tokens / sizes[-1])


def roofline(file_bytes: int, weights: int, bandwidth_gb_s: float, tflops: float) -> Latency:
    """A pass reads the weights once, and spends two operations on each for every token."""
    return lambda tokens: max(
        file_bytes / bandwidth_gb_s / 1e6, 2 * weights * tokens / tflops / 1e9
    )


def modelled_k(costs: Costs, alpha: float, k: int, round_ms: float) -> list[BestK]:
    target = measured_latency(costs.target_ms)
    # A drafter that can't run alone costs what is left of a measured round.
    share = max(0.0, round_ms - target(k + 1)) / k / target(1)
    draft = measured_latency(costs.draft_ms) if costs.draft_ms else lambda n: share * target(n)
    models = {"latencies": (target, draft)}
    if costs.bandwidth_gb_s and costs.compute_tflops:
        device = costs.bandwidth_gb_s, costs.compute_tflops
        ideal = roofline(costs.target_bytes, costs.target_weights, *device)
        own = roofline(costs.draft_bytes, costs.draft_weights, *device)
        models["roofline"] = ideal, own if costs.draft_bytes else lambda n: share * ideal(n)
    return [
        BestK(source, batch, *best_k(alpha, batch, *latencies))
        for source, latencies in models.items()
        for batch in BATCHES
    ]


@dataclass(frozen=True, kw_only=True)
class BreakEven:
    alpha_be: float | None = None
    alpha_be_ci: Interval | None = None
    alpha_be_ci_study: Interval | None = None
    alpha_be_extrapolated: bool | None = None
    alpha_be_reason: str | None = None
    beta: float | None = None
    r2: float | None = None
    alpha_be_cost: float | None = None
    alpha_be_cost_ci: Interval | None = None


def break_even(sample: Sample) -> BreakEven:
    cost, interval = cost_model(sample)
    return replace(fit_line(sample), alpha_be_cost=cost, alpha_be_cost_ci=interval)


def fit_line(whole: Sample) -> BreakEven:
    """The study's fit, tok/s = a + beta * alpha."""
    sample = whole.where(whole.drafted > 0)
    alpha, n = sample.accepted / sample.drafted, len(sample)
    if len(np.unique(alpha.round(9))) < _LEAST_DISTINCT_ALPHAS:
        return BreakEven(alpha_be_reason="too few distinct alphas" if n else "nothing was drafted")
    from statsmodels.regression.linear_model import OLS  # it takes a second to load

    fit = OLS(sample.speed, np.column_stack([np.ones(n), alpha])).fit()
    beta, residual, scatter = float(fit.params[1]), fit.resid, float(fit.scale)
    r2 = float(fit.rsquared) if np.ptp(sample.speed) else None
    slope_noise = Noise(float(fit.bse[1]) ** 2, n - 2)
    if beta <= max(slope_noise.half_width(), 1e-9):
        return BreakEven(beta=beta, r2=r2, alpha_be_reason="the slope isn't clearly positive")
    base = float(sample.base_speed.mean())
    reach = (base - float(sample.speed.mean())) / beta
    alpha_be = float(alpha.mean()) + reach
    from_slope = slope_noise.variance * reach**2
    # Paired, so drift that the baseline and the cell share cancels.
    gap = sample.base_speed - base - residual
    noise = Noise(float(gap @ gap) / (n - 2) / n + from_slope, n - 2)
    if sample.conversations < n:
        noise = sample.noise_of(gap) + Noise(from_slope, max(1, sample.conversations - 2))
    return BreakEven(
        alpha_be=alpha_be,
        alpha_be_ci=(noise + sample.shared_noise.times(base)).times(1 / beta).around(alpha_be),
        alpha_be_ci_study=Noise(scatter / n + from_slope).times(1 / beta).around(alpha_be),
        beta=beta,
        r2=r2,
        alpha_be_extrapolated=not alpha.min() <= alpha_be <= alpha.max(),
    )


def cost_model(sample: Sample) -> tuple[float | None, Interval | None]:
    """tok/s = (1 + d * alpha) / round time, solved for the baseline's speed."""
    if not sample.drafted.any():
        return None, None
    seconds, base, rounds = sample.tokens / sample.speed, sample.base_speed, sample.rounds
    cost = float(base.mean() * seconds.sum() / rounds.sum())
    depth = float(sample.drafted.sum() / rounds.sum())
    alpha_be = (cost - 1) / depth
    per_round = rounds / rounds.mean()
    influence = cost / depth * (base / base.mean() + seconds / seconds.mean() - per_round)
    influence -= alpha_be * (sample.drafted / sample.drafted.mean() - per_round)
    noise = sample.noise_of(influence) + sample.shared_noise.times(cost / depth)
    return alpha_be, noise.around(alpha_be)
