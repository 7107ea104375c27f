"""An answer in 80 columns. It imports no analysis, so that a quick answer stays quick."""

import textwrap

from pytest_specdec.report.answer import Answer, first_chart_as_table
from pytest_specdec.report.tables.table import SCREEN, WIDTH, Table, as_terminal
from pytest_specdec.shell import inert, printable

_LABEL = 12
_MOST_FINDINGS = 3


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


def as_text(answer: Answer, in_full: bool = False) -> str:
    """The first screen. With `in_full`, the rest comes between its figures and its end."""
    findings = [text + own.to_see for own, text in answer.findings.items()]
    if not in_full and len(findings) > _MOST_FINDINGS:
        findings[_MOST_FINDINGS:] = [f"-v shows {len(findings) - _MOST_FINDINGS} more."]
    ending = [wrapped(answer.safety.text)] if answer.safety else []
    ending += [wrapped(text, "Finding: ") for text in findings]
    ending += [wrapped(text, "Note: ") for text in answer.cautions]
    if step := answer.step:
        ending.append(wrapped(step.text, "Next: "))
        ending += [textwrap.indent(inert(step.command), "  ")] if step.command else []
        ending += [f"The change:\n{inert(step.diff)}"] if step.diff else []
    blocks = [wrapped(answer.headline), _rows_text(answer.figures)]
    if in_full:
        charts = answer.other_charts
        blocks += [
            _rows_text(first_chart_as_table([chart], "", chart.title.lower())) for chart in charts
        ]
        blocks.append("\n".join(labelled(*fact) for fact in answer.all_facts))
    return "\n\n".join(filter(None, [*blocks, "\n".join(ending)]))


def _rows_text(own: Table | None) -> str:
    if not (own and own.rows):
        return ""
    lines = as_terminal(own, SCREEN - 2).split("\n")
    return "\n".join(f"  {line.rstrip()}" for line in lines if line.strip("- "))


def shown(own: Table, width: int = WIDTH) -> str:
    return "\n".join(filter(None, [own.title, as_terminal(own, width), wrapped(own.note)]))
