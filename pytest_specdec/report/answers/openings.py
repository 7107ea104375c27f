"""The first screens that a run's cells call for."""

from collections.abc import Iterator

from pytest_specdec.analysis.outcomes import Outcome, worst_of
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.answers.check import own_opening
from pytest_specdec.report.answers.gate import gate_opening
from pytest_specdec.report.answers.health import health_opening
from pytest_specdec.report.answers.opening import Opening
from pytest_specdec.report.answers.study import study_opening, workload_opening
from pytest_specdec.report.answers.tune import tune_opening
from pytest_specdec.report.answers.versus import versus_opening
from pytest_specdec.report.tables.study import main_campaign


def openings(summary: Summary) -> list[Opening]:
    """The worst first."""
    return [opening for _, opening in sorted(_openings(summary), key=lambda own: own[0].rank)]


def _openings(summary: Summary) -> Iterator[tuple[Outcome, Opening]]:
    asked = summary.asked_for
    if both := summary.versus:
        yield summary.outcome, versus_opening(both, asked(both.second))
        return
    gated = summary.of("regression", ok=False)
    if summary.gate and gated:
        yield summary.gate.outcome, gate_opening(summary.gate, asked(gated[0]))
    for decision in summary.decisions:
        yield worst_of(decision.judged), tune_opening(decision, asked(decision.baseline))
    cells = summary.of(main_campaign(summary), ok=False) if not summary.decisions else []
    by_id = {cell.id: cell for cell in cells}
    own = [c for c in cells if c.entry.as_typed and c.entry.baseline_id in by_id]
    if len(own) == 1 and len(cells) == 2:
        yield worst_of(cells), own_opening(by_id[own[0].entry.baseline_id], own[0], asked(own[0]))
    elif cells:
        yield worst_of(cells), study_opening(summary, cells)
    if probed := summary.of("health", ok=False):
        yield worst_of(probed), health_opening(probed, asked(probed[-1]))
    worked = summary.of("workload", ok=False)
    is_alone = not (gated or cells or probed or summary.decisions)
    if worked and (is_alone or worst_of(worked).is_failure):
        yield worst_of(worked), workload_opening(worked)
