"""The report that ends a run: the answer in 80 columns, and the detail on request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.two_folders import TwoFolders
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.report.answer import Answer
from pytest_specdec.report.answers.cells import case_sentence, cell_sentence
from pytest_specdec.report.answers.compare import compare_answer, compare_table
from pytest_specdec.report.answers.gate import gate_table
from pytest_specdec.report.answers.ranking import answers
from pytest_specdec.report.answers.warnings import notes_for
from pytest_specdec.report.render.terminal import as_text, shown, wrapped
from pytest_specdec.report.tables.study import break_even_overview, overview
from pytest_specdec.report.tables.table import SCREEN
from pytest_specdec.report.tables.workloads import workload_tables
from pytest_specdec.shell import inert, short_path

_GATE_COLUMNS = {"cell", "verdict", "change", "prefill speed", "tokens per round", "new acceptance"}
_ALWAYS_SHOWN = ("positions", "workloads")  # the other sections need -v


def terminal_report(
    summary: Summary,
    cells: list[CellResult],
    folder: Path,
    detail: bool = False,
    more: Sequence[Answer] = (),
) -> str:
    """`cells` are those of the summary that this run selected. `more` follow their answers."""
    chosen = replace(summary, cells=cells)
    blocks = [
        block
        for campaign in CAMPAIGNS.values()
        if chosen.of(campaign.name, ok=False)
        for section in campaign.sections
        if detail or section in _ALWAYS_SHOWN
        for block in _section(section, chosen, campaign.name)
    ]
    remarks = [wrapped(text, "Note: ") for text in notes_for(cells, detail)]
    cost = f"{summary.generated_tokens:,} tokens generated"
    if summary.tokens_saved:
        cost += f", about {summary.tokens_saved:,} saved by stopping early"
    if detail or summary.tokens_saved:
        remarks.append(wrapped(f"{cost}.", "Cost: "))
    place = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    remarks.append(
        inert(f"Report: {short_path(str(place / 'report.html'))}, and share.md to paste")
    )
    said = "\n\n".join(as_text(answer, detail) for answer in [*answers(chosen), *more])
    return "\n".join(["\n\n".join(filter(None, [*blocks, said])), *remarks])


def _section(name: str, summary: Summary, campaign: str) -> Iterator[str]:
    cells, drafters = summary.of(campaign, ok=False), summary.drafters(campaign)
    if name == "overview":
        yield shown(overview(campaign, cells))
    elif name == "break-even" and drafters:
        yield shown(break_even_overview(campaign, drafters))
    elif name == "positions" and drafters:
        yield "\n".join(["Acceptance by draft position", *map(_positions, drafters)])
    elif name == "verdicts":
        yield "\n".join(_sentences(c) for c in cells if not c.is_baseline or c.status != "ok")
    elif name == "workloads":
        yield from _workloads(summary, cells)
    elif name == "gate" and summary.gate:
        whole = gate_table(summary.gate)
        yield shown(whole.without(*set(whole.headers) - _GATE_COLUMNS))


def _positions(cell: CellResult) -> str:
    shares = " ".join(f"{share:.2f}" for share in cell.acceptance_by_position or ())
    return wrapped(shares or "-", f"{cell.label}: ")


def _workloads(summary: Summary, cells: list[CellResult]) -> Iterator[str]:
    yield from (shown(own.without("over seeds"), SCREEN) for own in workload_tables(summary))
    yield "\n".join(_sentences(c) for c in cells if c.status == "failed" or c.lossless == "lossy")
    absent = dict.fromkeys(str(cell.reason) for cell in cells if cell.status == "absent")
    yield "\n".join(wrapped(f"{reason.rstrip('.')}.", "Absent: ") for reason in absent)


def _sentences(cell: CellResult) -> str:
    lines = [wrapped(cell_sentence(cell))]
    if cell.losslessness and cell.losslessness.cases:
        lines.append(wrapped(f"{case_sentence(cell.losslessness.cases[0])}.", "  Worst case: "))
    return "\n".join(lines)


def comparison_text(comparison: TwoFolders, detail: bool) -> str:
    answer = compare_answer(comparison)
    rows = compare_table(comparison).without("campaign")
    return "\n\n".join(
        [as_text(answer, in_full=True), *([shown(rows)] if detail and rows.rows else [])]
    )
