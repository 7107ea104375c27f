"""The one ranking of what a run can find. The worst is the first line, and sets the exit status."""

from collections.abc import Iterable
from enum import StrEnum

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.gate_rule import PASSES, GateCell
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.errors import FAILED, NOTHING_MEASURED, UNDECIDED_STATUS


class Outcome(StrEnum):
    """The worst first."""

    BROKEN = "broken"  # a crash, a hang or a server error, or speculation that doesn't run
    LOSSY = "lossy"
    FAULT = "fault"  # any other finding that fails a cell
    REGRESSED = "regressed"
    INCOMPLETE = "incomplete"  # stored records are missing
    NOT_MEASURED = "not-measured"
    UNTESTED = "untested"  # a gate in which nothing was drafted
    UNDECIDED = "undecided"  # a gate that can neither ship nor hold
    DIFFERS = "differs"  # the output of two commands, which may well be meant
    ANSWERED = "answered"  # even if it is that speculation doesn't pay. For a gate, Ship

    @property
    def rank(self) -> int:
        return list(Outcome).index(self)

    @property
    def is_failure(self) -> bool:
        return self.rank <= Outcome.INCOMPLETE.rank

    @property
    def is_undecided(self) -> bool:
        return self in (Outcome.UNTESTED, Outcome.UNDECIDED)

    def exit_status(self, if_undecided: int = UNDECIDED_STATUS) -> int:
        if self.is_failure:
            return FAILED
        if self is Outcome.NOT_MEASURED:
            return NOTHING_MEASURED
        return if_undecided if self.is_undecided else 0


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: outcome.rank, default=Outcome.NOT_MEASURED)


def outcome_of(cell: CellResult, baseline: CellResult | None = None) -> Outcome:
    """Of a cell outside a gate. With `baseline`, a cell isn't blamed for that one's failure."""
    is_orphan = baseline is not None and baseline.is_to_blame(cell)
    if cell.is_incomplete:
        return Outcome.INCOMPLETE
    if cell.status == "failed" and (cell.is_baseline or is_orphan):
        return Outcome.NOT_MEASURED
    if cell.status == "failed" and cell.entry.campaign == VERSUS:
        return Outcome.NOT_MEASURED
    if cell.status == "failed" or cell.broke_down:
        return Outcome.BROKEN
    if cell.lossless == "lossy" and cell.entry.campaign != VERSUS:
        return Outcome.LOSSY
    if cell.faults:
        return Outcome.FAULT
    return Outcome.DIFFERS if cell.lossless == "lossy" else Outcome.ANSWERED


def ranked(cells: Iterable[CellResult]) -> list[tuple[Outcome, CellResult]]:
    """The worst first, and of equals those that speculate."""
    cells = list(cells)
    baselines = {(cell.entry.campaign, cell.id): cell for cell in cells if cell.is_baseline}
    found = [
        (outcome_of(cell, baselines.get((cell.entry.campaign, cell.entry.baseline_id))), cell)
        for cell in cells
    ]
    return sorted(found, key=lambda item: (item[0].rank, item[1].is_baseline))


def worst_of(cells: Iterable[CellResult]) -> Outcome:
    return worst(outcome for outcome, _ in ranked(cells))


def gate_outcome(cell: GateCell) -> Outcome:
    if cell.verdict == "regressed":
        by_cause = {"broken": Outcome.BROKEN, "output": Outcome.LOSSY}
        return by_cause.get(str(cell.cause), Outcome.REGRESSED)
    if cell.verdict == "incomplete":
        return Outcome.INCOMPLETE
    if cell.lossy_on_both:
        return Outcome.LOSSY
    if cell.verdict in PASSES:
        return Outcome.ANSWERED
    by_doubt = {"not-run": Outcome.NOT_MEASURED, "no-drafts": Outcome.UNTESTED}
    return by_doubt.get(str(cell.doubt), Outcome.UNDECIDED)
