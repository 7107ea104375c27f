"""A table of raw values, and its Markdown, CSV, LaTeX and terminal text.

Users' text stays text in each.
"""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tabulate import tabulate

from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.shell import inert, printable

MISSING = "-"
_T = TypeVar("_T")
WIDTH = 100  # of the detailed tables
SCREEN = 80
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
_LATEX |= {"α": r"$\alpha$", "β": r"$\beta$", "τ": r"$\tau$", "×": r"$\times$", "²": "$^2$"}
_LATEX |= {"±": r"$\pm$", "†": r"$\dagger$", "*": "{*}"}
# An underscore inside a word, and a bracket that opens no link, are plain text already.
_MARKDOWN = re.compile(r"[\\`*|~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")

# A command or a key between backticks, as our own messages have them.
CODE = re.compile(r"(?<![`'])`([a-z-][\w =.-]{0,60})`(?![`'])")


@dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: Interval | None = None
    mark: str = ""  # explained in the table's note


@dataclass(frozen=True)
class Named:
    """A reader sees its label, and a program its id."""

    id: str
    label: str


@dataclass(frozen=True)
class Column:
    header: str
    format: str = ""  # a format spec for numbers; empty for text

    def show(self, value: Any) -> str:
        if isinstance(value, Estimate):
            return estimate(value.value, value.interval, self.format) + value.mark
        if isinstance(value, Named):
            return value.label
        if value is None:
            return MISSING
        return value if isinstance(value, str) else format(value, self.format)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: list[Column]
    rows: Sequence[Sequence[Any]]
    note: str = ""

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    @property
    def shown(self) -> list[list[str]]:
        return [
            [c.show(value) for c, value in zip(self.columns, row, strict=True)] for row in self.rows
        ]

    def without(self, *headers: str) -> "Table":
        kept = [index for index, header in enumerate(self.headers) if header not in headers]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)


def table(
    name: str,
    title: str,
    items: Iterable[_T],
    columns: Sequence[tuple[str, str, Callable[[_T], Any]]],
    note: str = "",
) -> Table:
    """A row for each item. A column is its header, its format and how to get its value."""
    rows = [[value(item) for _, _, value in columns] for item in items]
    return Table(name, title, [Column(header, spec) for header, spec, _ in columns], rows, note)


def estimate(value: float | None, interval: Interval | None, spec: str = ".2f") -> str:
    if value is None:
        return MISSING
    if not interval:
        return f"{value:{spec}}"
    return f"{value:{spec}} [{interval[0]:{spec}}, {interval[1]:{spec}}]"


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", " ".join(printable(text).split("\n")))
    # The word joiner keeps a name from pinging someone in a pull request.
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8288;")


def markdown_prose(text: str) -> str:
    pieces = enumerate(CODE.split(text))
    return "".join(f"`{piece}`" if at % 2 else markdown_text(piece) for at, piece in pieces)


def markdown_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_prose(line)}" for line in lines)


def markdown_code(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def as_markdown(table: Table) -> str:
    rule = ["---:" if column.format else "---" for column in table.columns]
    rows = [[markdown_text(text) for text in row] for row in [table.headers, *table.shown]]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
    return f"{lines}\n\n{markdown_text(table.note)}".strip() + "\n"


def as_csv(table: Table) -> str:
    """Full precision, with an interval's ends in columns of their own."""
    wide = [
        any(isinstance(row[i], Estimate) for row in table.rows) for i in range(len(table.columns))
    ]

    def fields(value: Any, is_wide: bool) -> list[Any]:
        if isinstance(value, Estimate):
            return [value.value, *(value.interval or (None, None))]
        value = value.id if isinstance(value, Named) else value
        if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
            value = f"'{value}"  # or a spreadsheet runs it as a formula
        return [value, None, None] if is_wide else [value]

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(
        fields(header + end, False)[0]
        for header, is_wide in zip(table.headers, wide, strict=True)
        for end in (("", " low", " high") if is_wide else ("",))
    )
    for row in table.rows:
        writer.writerow(f for pair in zip(row, wide, strict=True) for f in fields(*pair))
    return output.getvalue()


def as_latex(table: Table) -> str:
    """Needs the booktabs package."""

    def text(words: str) -> str:
        return "".join(_LATEX.get(c, c) for c in " ".join(printable(words).split()))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in [table.headers, *table.shown])
    alignment = "".join("r" if column.format else "l" for column in table.columns)
    lines = [
        r"\begin{table}",
        rf"\caption{{{text(f'{table.title}. {table.note}')}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_terminal(table: Table, width: int = WIDTH) -> str:
    """The first column wraps if it has to."""
    rows = [[printable(text) for text in row] for row in table.shown]
    widths = [
        max(len(header) + 2, *(len(row[index]) for row in rows))
        for index, header in enumerate(table.headers)
    ]
    room = max(12, width - sum(own + 2 for own in widths[1:]))
    for row in rows:
        row[0] = textwrap.fill(row[0], room, break_on_hyphens=False)
    alignment = ["right" if column.format else "left" for column in table.columns]
    return inert(tabulate(rows, table.headers, disable_numparse=True, colalign=alignment))
