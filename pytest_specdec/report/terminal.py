"""The report that ends a run, in 100 columns."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.result import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.report.formats import WIDTH, as_terminal
from pytest_specdec.report.gate_report import gate_lines, gate_table, headline
from pytest_specdec.report.sentences import case_sentence, cell_sentence, finding_sentences
from pytest_specdec.report.study_tables import break_even_overview, overview
from pytest_specdec.report.table import Table
from pytest_specdec.report.warnings import notes_for, warnings_for
from pytest_specdec.report.workload_tables import workload_tables
from pytest_specdec.shell import inert, printable, short_path

_NARROW_GATE = (
    "launches",
    "tokens per round",
    "round time",
    "TTFT",
    "old α",
    "new α",
    "old tok/s",
    "new tok/s",
    "output",
)


def wrapped(text: str, first: str = "") -> str:
    lines = printable(text).split("\n")
    indents = [first, *["  "] * (len(lines) - 1)]
    filled = (
        textwrap.fill(
            line, WIDTH, initial_indent=indent, subsequent_indent="  ", break_on_hyphens=False
        )
        for line, indent in zip(lines, indents, strict=True)
    )
    return inert("\n".join(filled))


def shown(table: Table) -> str:
    return "\n".join(filter(None, [table.title, as_terminal(table), wrapped(table.note)]))


def terminal_report(summary: Summary, cells: list[CellResult], folder: Path) -> str:
    """`cells` are those of the summary that this run selected."""
    chosen = replace(summary, cells=cells)
    blocks = [
        block
        for campaign in CAMPAIGNS.values()
        if chosen.of(campaign.name, ok=False)
        for section in campaign.sections
        for block in _SECTIONS[section](chosen, campaign.name)
    ]
    findings = finding_sentences([cell for cell in cells if not cell.entry.gate])
    remarks = [wrapped(text, "Finding: ") for text in findings]
    remarks += [wrapped(text, "Warning: ") for text in warnings_for(cells)]
    remarks += [wrapped(text, "Note: ") for text in notes_for(cells)]
    saved = f", about {summary.tokens_saved:,} saved by stopping early" * bool(summary.tokens_saved)
    place = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    page = short_path(str(place / "report.html"))
    remarks.append(f"{summary.generated_tokens:,} tokens generated{saved}.\nReport: {page}")
    return "\n\n".join(filter(None, [*blocks, "\n".join(remarks)]))


def _overview(summary: Summary, campaign: str) -> Iterator[str]:
    yield shown(overview(campaign, summary.of(campaign, ok=False)))


def _break_even(summary: Summary, campaign: str) -> Iterator[str]:
    if drafters := summary.drafters(campaign):
        yield shown(break_even_overview(campaign, drafters))


def _positions(summary: Summary, campaign: str) -> Iterator[str]:
    curves = [
        wrapped(" ".join(f"{p:.2f}" for p in c.acceptance_by_position or ()) or "-", f"{c.id}: ")
        for c in summary.drafters(campaign)
    ]
    yield "\n".join(["Acceptance by draft position", *curves] if curves else [])


def _verdicts(summary: Summary, campaign: str) -> Iterator[str]:
    cells = summary.of(campaign, ok=False)
    yield "\n".join(_sentences(c) for c in cells if not c.is_baseline or c.status != "ok")


def _workloads(summary: Summary, campaign: str) -> Iterator[str]:
    cells = summary.of(campaign, ok=False)
    yield from (shown(table.without("over seeds")) for table in workload_tables(summary))
    yield "\n".join(_sentences(c) for c in cells if c.status == "failed" or c.lossless == "lossy")
    absent = dict.fromkeys(str(cell.reason) for cell in cells if cell.status == "absent")
    yield "\n".join(wrapped(f"{reason.rstrip('.')}.", "Absent: ") for reason in absent)


def _sentences(cell: CellResult) -> str:
    lines = [wrapped(cell_sentence(cell))]
    if cell.losslessness and cell.losslessness.cases:
        lines.append(wrapped(f"{case_sentence(cell.losslessness.cases[0])}.", "  Worst case: "))
    return "\n".join(lines)


def _gate(summary: Summary, _: str) -> Iterator[str]:
    if gate := summary.gate:
        yield shown(gate_table(gate).without(*_NARROW_GATE))
        yield "\n".join(map(wrapped, gate_lines(gate)))
        yield wrapped(headline(gate))


_SECTIONS = {
    "overview": _overview,
    "break-even": _break_even,
    "positions": _positions,
    "verdicts": _verdicts,
    "workloads": _workloads,
    "gate": _gate,
}
