"""What the report says, in order. HTML and Markdown are two renderings of it."""

from dataclasses import dataclass

from pytest_specdec.analysis.result import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.advice import Answer, answers
from pytest_specdec.report.gate_report import gate_notes, gate_sentence, gate_table, headline
from pytest_specdec.report.plots import Plot, plots
from pytest_specdec.report.provenance import exclusions, provenance
from pytest_specdec.report.sentences import cell_sentence, finding_sentences
from pytest_specdec.report.study_tables import main_campaign, study_tables
from pytest_specdec.report.table import Table
from pytest_specdec.report.warnings import notes_for, warnings_for
from pytest_specdec.report.workload_tables import workload_tables


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    gate_headline: str | None
    gate_lines: list[str]
    answers: list[Answer]
    findings: list[str]
    warnings: list[str]
    notes: list[str]
    verdicts: list[str]
    tables: list[Table]
    plots: list[Plot]
    diverged: list[CellResult]
    exclusions: Table
    provenance: Table

    @classmethod
    def of(cls, summary: Summary) -> "Page":
        gate, main = summary.gate, summary.of(main_campaign(summary), ok=False)
        lossy = [cell for cell in summary.cells if cell.lossless == "lossy" and cell not in main]
        # Campaigns can share a run, and its divergences are shown once.
        diverged = {
            c.entry.run: c for c in summary.cells[::-1] if c.losslessness and c.losslessness.cases
        }
        return cls(
            title=f"Speculative decoding: {summary.suite}",
            gate_headline=headline(gate) if gate else None,
            gate_lines=[*map(gate_sentence, gate.cells), *gate_notes(gate)] if gate else [],
            answers=answers(summary),
            findings=finding_sentences(summary.cells),
            warnings=warnings_for(summary.cells),
            notes=notes_for(summary.cells),
            verdicts=[
                cell_sentence(c) for c in lossy + main if not c.is_baseline or c.status != "ok"
            ],
            tables=[
                *([gate_table(gate)] if gate else []),
                *study_tables(summary),
                *workload_tables(summary),
            ],
            plots=plots(summary),
            diverged=sorted(
                diverged.values(), key=lambda c: (c.lossless != "lossy", c.entry.order)
            ),
            exclusions=exclusions(summary.cells),
            provenance=provenance(summary),
        )
