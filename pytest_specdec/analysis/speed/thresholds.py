"""Hold a cell's intervals against its thresholds."""

from dataclasses import dataclass
from typing import Literal

from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.records import Thresholds

AgainstBound = Literal["pass", "fail", "inconclusive"]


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
    """With nothing drafted, a gain can only be luck."""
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
