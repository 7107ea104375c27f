"""The verdict of the long sequence on one cell."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.records import Coverage, Finding


@dataclass(frozen=True)
class Soundness:
    verdict: Literal["sound", "fault", "unproven"]
    evidence: list[Evidence] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.verdict == "sound":
            require_evidence(self.verdict, self.evidence)


def soundness(coverage: Coverage | None, findings: Sequence[Finding]) -> Soundness:
    if any(finding.fails for finding in findings):
        return Soundness("fault")
    if not (coverage and coverage.probes):
        return Soundness("unproven")
    fault = "a fault in a context of up to {}"
    evidence = [
        Evidence(
            count=coverage.probes,
            of="requests",
            fault=fault,
            smallest=coverage.depth,
            unit="tokens",
        )
    ]
    is_partial = any(finding.kind in ("unprobed", "unconfirmed") for finding in findings)
    return Soundness("unproven" if is_partial else "sound", evidence)
