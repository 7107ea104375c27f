"""The first line of any answer in which a cell failed."""

from collections.abc import Sequence

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.outcomes import Outcome, ranked
from pytest_specdec.records import Finding
from pytest_specdec.report.answers.opening import brief


def failure_headline(cells: Sequence[CellResult], names_cell: bool = False) -> str | None:
    """Of the worst cell. None if none is worse than an answer."""
    outcome, cell = ranked(cells)[0]
    text = _headline(outcome, cell)
    if text and names_cell:
        return f"{cell.id}: {text}"
    if outcome is Outcome.BROKEN and cell.is_baseline:
        return f"{text} That was without speculation."
    return text


def fault_headline(fault: Finding) -> str:
    return fault.headline or f"Your speculation has a fault. {brief(fault.message)}"


def _headline(outcome: Outcome, cell: CellResult) -> str | None:
    match outcome:
        case Outcome.BROKEN if cell.broke_down:
            return fault_headline(next(own for own in cell.faults if own.kind == "errors"))
        case Outcome.BROKEN:
            return f"Your speculation doesn't run: {brief(cell.reason)}"
        case Outcome.LOSSY:
            return "Speculation changes your output."
        case Outcome.FAULT | Outcome.INCOMPLETE:
            return fault_headline(cell.faults[0])
        case Outcome.NOT_MEASURED:
            return f"Your server can't be measured: {brief(cell.reason)}"
        case Outcome.DIFFERS:
            return "Their output differs."
    return None
