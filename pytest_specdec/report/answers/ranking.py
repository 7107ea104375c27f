"""The first screens that a run's cells call for."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_specdec.analysis.outcomes import Outcome, worst_of
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.masking import HIDDEN
from pytest_specdec.report.answer import Answer, NextStep
from pytest_specdec.report.answers.check import check_answer, models_answer
from pytest_specdec.report.answers.gate import gate_answer
from pytest_specdec.report.answers.health import health_answer
from pytest_specdec.report.answers.study import study_answer, workload_answer
from pytest_specdec.report.answers.tune import tune_answer
from pytest_specdec.report.answers.versus import versus_answer
from pytest_specdec.report.answers.warnings import warnings_for
from pytest_specdec.report.tables.study import main_campaign


def answers(summary: Summary) -> list[Answer]:
    """The worst first. That one also has what holds for the whole run."""
    found = [answer for _, answer in sorted(_answers(summary), key=lambda own: own[0].rank)]
    found = [replace(answer, step=_told_to_fill_in(answer.step)) for answer in found]
    for first in found[:1]:
        found[0] = replace(first, cautions=[*first.cautions, *warnings_for(summary.cells)])
    return found


def _answers(summary: Summary) -> Iterator[tuple[Outcome, Answer]]:
    asked = summary.asked_for
    if both := summary.versus:
        yield summary.outcome, versus_answer(both, asked(both.second))
        return
    gated = summary.of("regression", ok=False)
    if summary.gate and gated:
        yield summary.gate.outcome, gate_answer(summary.gate, asked(gated[0]))
    for decision in summary.decisions:
        yield worst_of(decision.judged), tune_answer(decision, asked(decision.baseline))
    cells = summary.of(main_campaign(summary), ok=False) if not summary.decisions else []
    by_id = {cell.id: cell for cell in cells}
    own = [c for c in cells if c.entry.as_typed and c.entry.baseline_id in by_id]
    if len(own) == 1 and len(cells) == 2:
        yield worst_of(cells), check_answer(by_id[own[0].entry.baseline_id], own[0], asked(own[0]))
    elif own and len(cells) == 2 * len(own):
        pairs = [(by_id[cell.entry.baseline_id], cell) for cell in own]
        yield worst_of(cells), models_answer(pairs, asked(own[0]))
    elif cells:
        yield worst_of(cells), study_answer(summary, cells)
    if probed := summary.of("health", ok=False):
        health = health_answer(probed, asked(probed[-1]))
        is_news = worst_of(probed).is_failure or not cells  # or the check's step is the one
        yield worst_of(probed), health if is_news else replace(health, step=None)
    worked = summary.of("workload", ok=False)
    is_alone = not (gated or cells or probed or summary.decisions)
    if worked and (is_alone or worst_of(worked).is_failure):
        yield worst_of(worked), workload_answer(worked)


def _told_to_fill_in(step: NextStep | None) -> NextStep | None:
    if step and HIDDEN in (step.command or ""):
        return replace(step, text=f"{step.text} Put your own words back for {HIDDEN}.")
    return step
