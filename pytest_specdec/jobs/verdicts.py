"""What the fixtures give a test: a cell's results, with the assertions that judge them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NoReturn

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome
from pytest_specdec.report.answers.cells import case_sentence, pays_sentence, repeat_command
from pytest_specdec.report.answers.gate import gate_sentence

Ending = Literal["fail", "inconclusive", "xfail", "skip"]


@dataclass(frozen=True, kw_only=True)
class EndsTests(ABC):
    strict: bool  # what can't be decided fails

    @abstractmethod
    def end_test(self, how: Ending, reason: str) -> NoReturn: ...


@dataclass(frozen=True, kw_only=True)
class CellVerdicts(CellResult, EndsTests):
    def assert_lossless(self) -> None:
        found = self.losslessness
        assert found
        if self.time_saved is None or (self.sampled and not found.prompts):
            self.end_test("skip", f"losslessness is unknown: {found.reason}")
        if found.culprit:
            command = repeat_command(self)
            how = f"\nTo repeat it, from the results folder:\n{command}" if command else ""
            worst = case_sentence(found.culprit)
            self.end_test("fail", f"{self.id} is lossy: {found.reason}.\nWorst case: {worst}.{how}")
        if found.verdict == "lossy":
            self.end_test("fail", f"{self.id} is lossy: {found.reason}.")
        if found.verdict == "unknown":
            self.end_test("inconclusive", f"{self.id}: losslessness is unknown: {found.reason}")

    def assert_sound(self) -> None:
        """For the health campaign."""
        if self.health.verdict == "fault":
            self.end_test("fail", f"{self.id} has a fault of state.")
        if self.health.verdict == "unproven":
            gaps = [finding.message for finding in self.findings if finding.kind == "unprobed"]
            self.end_test("inconclusive", f"{self.id} is unproven. {' '.join(gaps)}")

    def assert_break_even(self) -> None:
        """Without thresholds, a drafter that doesn't pay is an answer and never a failure."""
        if missed := [check.text for check in self.checks if check.outcome == "fail"]:
            self.end_test("fail", f"{self.id}: {'; '.join(missed)}")
        if unclear := [check.text for check in self.checks if check.outcome == "inconclusive"]:
            self.end_test("inconclusive", f"{self.id} is inconclusive: {'; '.join(unclear)}")
        if not self.checks and self.pays != "pass":
            self.end_test("xfail", pays_sentence(self))


@dataclass(frozen=True, kw_only=True)
class GateVerdicts(GateCell, EndsTests):
    def assert_no_regression(self) -> None:
        outcome = gate_outcome(self)
        if outcome.exit_status(if_undecided=int(self.strict)):
            self.end_test("fail", gate_sentence(self))
        if outcome is not Outcome.ANSWERED:
            self.end_test("xfail", gate_sentence(self))
