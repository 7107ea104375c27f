"""An opening in 80 columns. It imports no analysis, so that a quick answer stays quick."""

import textwrap

from pytest_specdec.report.answers.chart import Chart
from pytest_specdec.report.answers.opening import Opening
from pytest_specdec.report.tables.formats import SCREEN, as_terminal
from pytest_specdec.report.tables.table import Column, Table
from pytest_specdec.shell import inert, printable

_LABEL = 12


def wrapped(text: str, first: str = "", indent: str = "  ") -> str:
    lines = []
    for line in printable(text).split("\n"):
        wrapper = textwrap.TextWrapper(SCREEN, first, indent, break_on_hyphens=False)
        lines.append(wrapper.fill(line))
        first = indent
    return inert("\n".join(lines))


def labelled(label: str, text: str) -> str:
    if not label:
        return wrapped(text)
    return wrapped(text, f"{printable(label)} ".ljust(_LABEL), " " * _LABEL)


def opening_text(opening: Opening) -> str:
    lines = [labelled(*fact) for fact in opening.all_facts]
    lines += [labelled("Finding", text + own.to_see) for own, text in opening.findings.items()]
    if step := opening.step:
        lines += [labelled("Try", step.text), inert(step.command or "")]
        lines += [f"\nThe change:\n{inert(step.diff)}"] if step.diff else []
    top = [opening.headline, *([opening.safety.text] if opening.safety else [])]
    charts = map(_chart_text, opening.charts)
    blocks = ["\n".join(map(wrapped, top)), *charts, "\n".join(filter(None, lines))]
    return "\n\n".join(filter(None, blocks))


def _chart_text(chart: Chart) -> str:
    columns = [Column(""), Column(chart.title.lower()[:24], "s"), Column("")]
    rows = [[bar.label, chart.figures(bar) or None, bar.word] for bar in chart.bars]
    lines = as_terminal(Table("", "", columns, rows), SCREEN).split("\n")
    return "\n".join(line.rstrip() for line in lines if line.strip("- "))
