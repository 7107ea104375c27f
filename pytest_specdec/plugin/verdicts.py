"""Verdicts as pytest outcomes."""

from dataclasses import dataclass
from typing import NoReturn

import pytest

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome
from pytest_specdec.report.answers.cells import case_sentence, pays_sentence, repeat_command
from pytest_specdec.report.answers.gate import gate_sentence
from pytest_specdec.shell import inert


def fail(reason: str) -> NoReturn:
    pytest.fail(inert(reason), pytrace=False)


def _inconclusive(reason: str, strict: bool) -> NoReturn:
    if strict:
        fail(f"{reason} (--specdec-strict)")
    pytest.xfail(inert(reason))


@dataclass(frozen=True, kw_only=True)
class CellVerdicts(CellResult):
    strict: bool

    def assert_lossless(self) -> None:
        found = self.losslessness
        assert found
        if self.time_saved is None or (self.sampled and not found.prompts):
            pytest.skip(f"losslessness is unknown: {found.reason}")
        if found.culprit:
            command = repeat_command(self)
            how = f"\nTo repeat it, from the results folder:\n{command}" if command else ""
            worst = case_sentence(found.culprit)
            fail(f"{self.id} is lossy: {found.reason}.\nWorst case: {worst}.{how}")
        if found.verdict == "lossy":
            fail(f"{self.id} is lossy: {found.reason}.")
        if found.verdict == "unknown":
            _inconclusive(f"{self.id}: losslessness is unknown: {found.reason}", self.strict)

    def assert_sound(self) -> None:
        """For the health campaign."""
        if self.health.verdict == "fault":
            fail(f"{self.id} has a fault of state.")
        if self.health.verdict == "unproven":
            gaps = [finding.message for finding in self.findings if finding.kind == "unprobed"]
            _inconclusive(f"{self.id} is unproven. {' '.join(gaps)}", self.strict)

    def assert_break_even(self) -> None:
        """Without thresholds, a drafter that doesn't pay is an answer and never a failure."""
        if missed := [check.text for check in self.checks if check.outcome == "fail"]:
            fail(f"{self.id}: {'; '.join(missed)}")
        if unclear := [check.text for check in self.checks if check.outcome == "inconclusive"]:
            _inconclusive(f"{self.id} is inconclusive: {'; '.join(unclear)}", self.strict)
        if not self.checks and self.pays != "pass":
            _inconclusive(pays_sentence(self), strict=False)


@dataclass(frozen=True, kw_only=True)
class GateVerdict(GateCell):
    strict: bool

    def assert_no_regression(self) -> None:
        outcome = gate_outcome(self)
        if outcome.exit_status(if_undecided=int(self.strict)):
            fail(gate_sentence(self))
        if outcome is not Outcome.ANSWERED:
            pytest.xfail(inert(gate_sentence(self)))
