"""Every estimate that one sample gives, and the thresholds that it is held to.

The names are summary.json's.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from pytest_specdec.analysis.basis.comparison import Comparison, TimeSaved
from pytest_specdec.analysis.basis.intervals import Interval, Noise, ratio_of_sums
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.speed.cost_model import BreakEven, break_even
from pytest_specdec.analysis.speed.speedup import speedup
from pytest_specdec.records import Thresholds

AgainstBound = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Speed:
    n: int = 0
    launches: int = 0
    tok_per_s: float | None = None
    ttft_ms: float | None = None
    tokens_per_round: float | None = None
    round_ms: float | None = None
    baseline_tok_per_s: float | None = None
    baseline_ttft_ms: float | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    speedup_mean: float | None = None
    speedup_median: float | None = None
    wall_speedup: float | None = None
    wall_speedup_ci: Interval | None = None
    time_saved: float | None = None
    time_saved_ci: Interval | None = None
    conversations: int = 0
    prefill_share: float | None = None  # of the baseline's time
    prefill_time_saved: float | None = None
    decode_time_saved: float | None = None


_S = TypeVar("_S", bound=Speed)


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    alpha: float | None = None
    alpha_ci: Interval | None = None
    alpha_pooled: float | None = None
    tau: float | None = None
    draft_n: float | None = None
    draft_n_accepted: float | None = None
    drafting_rounds: float | None = None
    acceptance_by_position: list[float] | None = None
    acceptance_by_position_ci: list[Interval | None] | None = None


@dataclass(frozen=True, kw_only=True)
class Figures(BreakEven, Acceptance, Speed):
    """The three side by side."""


def baseline_figures(sample: Sample) -> Figures:
    return Figures(**vars(_own_speed(sample))) if len(sample) else Figures()


def lone_figures(sample: Sample) -> Figures:
    """Of a server that drafts, and has no baseline."""
    if not len(sample):
        return Figures()
    return Figures(**vars(_own_speed(sample)), **vars(_acceptance(sample)))


def cell_figures(sample: Sample, population: int | None = None) -> Figures:
    if not len(sample):
        return Figures()
    parts = _speed(sample, population), _acceptance(sample), break_even(sample)
    return Figures(**{name: value for part in parts for name, value in vars(part).items()})


def without_draft_counts(figures: Figures) -> Figures:
    """For an engine that counts no drafts, whose zeros mean nothing."""
    unknown = vars(Acceptance()) | vars(BreakEven())
    return replace(figures, **unknown, tokens_per_round=None, round_ms=None)


def _own_speed(sample: Sample) -> Speed:
    return Speed(
        n=len(sample),
        conversations=sample.conversations,
        launches=sample.launches,
        tok_per_s=float(sample.speed.mean()),
        ttft_ms=float(sample.ttft_ms.mean()),
        tokens_per_round=float(sample.tokens.sum() / sample.rounds.sum()),
        round_ms=float(1000 * (sample.tokens / sample.speed).sum() / sample.rounds.sum()),
    )


def _speed(sample: Sample, population: int | None) -> Speed:
    of_means, ratios = speedup(sample, population), sample.speed / sample.base_speed
    both = Comparison(sample)
    base_prefill, prefill = float(both.prefill.before.sum()), float(both.prefill.after.sum())
    return replace(
        with_time_saved(_own_speed(sample), both.wall_speedup.saved),
        prefill_share=base_prefill / float(both.whole.before.sum()),
        prefill_time_saved=1 - prefill / base_prefill if base_prefill > 0 else None,
        decode_time_saved=1 - 1 / both.decoding.factor,
        baseline_tok_per_s=float(sample.base_speed.mean()),
        baseline_ttft_ms=float(sample.base_ttft_ms.mean()),
        speedup=of_means.factor,
        speedup_ci=of_means.factor_ci,
        speedup_mean=float(ratios.mean()),
        speedup_median=float(np.median(ratios)),
    )


def with_time_saved(figures: _S, saved: TimeSaved) -> _S:
    return replace(
        figures,
        wall_speedup=saved.speedup,
        wall_speedup_ci=saved.speedup_ci,
        time_saved=saved.time_saved,
        time_saved_ci=saved.time_saved_ci,
    )


def _acceptance(sample: Sample) -> Acceptance:
    totals = Acceptance(
        tau=float(sample.accepted.mean()),
        draft_n=float(sample.drafted.sum()),
        draft_n_accepted=float(sample.accepted.sum()),
        drafting_rounds=float(sample.drafting_rounds.sum()),
    )
    if not len(drafting := sample.where(sample.drafted > 0)):
        return totals
    alphas = drafting.accepted / drafting.drafted
    # Rounds of one prompt are alike, so the band is over prompts.
    curve = [ratio_of_sums(kept, drafting.drafting_rounds) for kept in drafting.by_position.T]
    return replace(
        totals,
        alpha=float(alphas.mean()),
        alpha_ci=_share_interval(float(alphas.mean()), drafting.noise_of(alphas)),
        alpha_pooled=float(drafting.accepted.sum() / drafting.drafted.sum()),
        acceptance_by_position=[share for share, _ in curve] or None,
        acceptance_by_position_ci=[_share_interval(*point) for point in curve] or None,
    )


def _share_interval(share: float, noise: Noise) -> Interval | None:
    interval = noise.around(share)
    return interval and (max(0.0, interval[0]), min(1.0, interval[1]))


@dataclass(frozen=True)
class Check:
    outcome: AgainstBound
    text: str


def against(interval: Interval | None, bound: float, at_least: bool = True) -> AgainstBound:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if low >= bound if at_least else high <= bound:
        return "pass"
    return "fail" if (high < bound if at_least else low > bound) else "inconclusive"


def pays(figures: Figures) -> AgainstBound:
    """With nothing drafted, a gain can only be noise."""
    outcome = against(figures.wall_speedup_ci, 1)
    return "inconclusive" if outcome == "pass" and figures.draft_n == 0 else outcome


def check_thresholds(figures: Figures, thresholds: Thresholds) -> list[Check]:
    measured = {
        "min_speedup": ("speedup", figures.speedup, figures.speedup_ci),
        "min_alpha": ("α", figures.alpha, figures.alpha_ci),
        "max_alpha_be": ("α_be", figures.alpha_be_cost, figures.alpha_be_cost_ci),
    }
    words = {"pass": "meets", "fail": "misses", "inconclusive": "can't be told from"}
    checks = []
    for key, (name, value, interval) in measured.items():
        if (bound := getattr(thresholds, key)) is not None:
            outcome = against(interval, bound, at_least=key.startswith("min"))
            shown = "unknown" if value is None else f"{value:.3f}"
            shown += f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else ""
            checks.append(Check(outcome, f"{name} {shown} {words[outcome]} {key} = {bound:g}"))
    return checks
