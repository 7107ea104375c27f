"""The report that ends a run, in 100 columns."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from pytest_specdec.analysis.result import CellResult
from pytest_specdec.analysis.summary import GateResult, Summary
from pytest_specdec.report.formats import WIDTH, as_terminal, printable
from pytest_specdec.report.gate_report import gate_notes, gate_sentence, gate_table, headline
from pytest_specdec.report.sentences import case_sentence, cell_sentence
from pytest_specdec.report.study_tables import STUDY, break_even_overview, overview
from pytest_specdec.report.table import Table
from pytest_specdec.report.warnings import notes_for, warnings_for
from pytest_specdec.report.workload_tables import workload_tables
from pytest_specdec.shell import short_path

_NARROW_GATE = (
    "launches",
    "tokens per round",
    "round time",
    "TTFT",
    "old tok/s",
    "new tok/s",
    "output",
)


def wrapped(text: str, first: str = "") -> str:
    lines = printable(text).split("\n")
    indents = [first, *["  "] * (len(lines) - 1)]
    return "\n".join(
        textwrap.fill(
            line, WIDTH, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False
        )
        for line, indent in zip(lines, indents, strict=True)
    )


def shown(table: Table) -> str:
    return "\n".join(filter(None, [table.title, as_terminal(table), wrapped(table.note)]))


def terminal_report(summary: Summary, cells: list[CellResult], folder: Path) -> str:
    """`cells` are those of the summary that this run selected."""
    chosen = Summary(suite=summary.suite, cells=cells, generated_tokens=summary.generated_tokens)
    blocks = [block for campaign in STUDY for block in _campaign(chosen, campaign)]
    if workloads := chosen.of("workload", ok=False):
        blocks += [shown(table.without("over seeds")) for table in workload_tables(chosen)]
        troubled = [c for c in workloads if c.status == "failed" or c.lossless == "lossy"]
        blocks.append("\n".join(map(_sentences, troubled)))
        absent = dict.fromkeys(str(cell.reason) for cell in workloads if cell.status == "absent")
        blocks.append("\n".join(wrapped(f"{reason.rstrip('.')}.", "Absent: ") for reason in absent))
    if summary.gate and chosen.of("regression", ok=False):
        blocks += _gate(summary.gate)
    remarks = [wrapped(text, "Warning: ") for text in warnings_for(cells)]
    remarks += [wrapped(text, "Note: ") for text in notes_for(cells)]
    saved = f", about {summary.tokens_saved:,} saved by stopping early" * bool(summary.tokens_saved)
    place = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    page = short_path(str(place / "report.html"))
    remarks.append(f"{summary.generated_tokens:,} tokens generated{saved}.\nReport: {page}")
    return "\n\n".join(filter(None, [*blocks, "\n".join(remarks)]))


def _campaign(summary: Summary, campaign: str) -> Iterator[str]:
    if cells := summary.of(campaign, ok=False):
        yield shown(overview(campaign, cells))
        drafters = summary.drafters(campaign)
        if drafters and campaign == "curves":
            curves = [
                wrapped(
                    " ".join(f"{share:.2f}" for share in c.acceptance_by_position or ()) or "-",
                    f"{c.id}: ",
                )
                for c in drafters
            ]
            yield "\n".join(["Acceptance by draft position", *curves])
        elif drafters:
            yield shown(break_even_overview(campaign, drafters))
        yield "\n".join(_sentences(c) for c in cells if not c.is_baseline or c.status != "ok")


def _sentences(cell: CellResult) -> str:
    lines = [wrapped(cell_sentence(cell))]
    if cell.losslessness and cell.losslessness.cases:
        lines.append(wrapped(f"{case_sentence(cell.losslessness.cases[0])}.", "  Worst case: "))
    return "\n".join(lines)


def _gate(gate: GateResult) -> Iterator[str]:
    yield shown(gate_table(gate).without(*_NARROW_GATE))
    flagged = [cell for cell in gate.cells if cell.verdict != "unchanged" or cell.notes]
    yield "\n".join(map(wrapped, [*map(gate_sentence, flagged), *gate_notes(gate)]))
    yield wrapped(headline(gate))
