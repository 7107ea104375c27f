"""What any job tells its user: the finding, its figures, the output, and one next step.

It imports no analysis, so that a quick answer stays quick.
"""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.records import Finding
from pytest_specdec.report.tables.table import Column, Table, estimate

MOST_BARS = 24
_LONGEST_CAUSE = 140  # characters, in a headline
DIFFERS = "Differs"  # the term of a fact that tells two commands apart
Fact = tuple[str, str]  # a term, and a sentence


@dataclass(frozen=True)
class Bar:
    label: str
    value: float | None  # above 0 is better
    interval: Interval | None
    word: str  # what it amounts to, so that no colour has to say it
    fails: bool = False  # whatever its interval shows
    passes: bool = False
    extrapolated: bool = False
    heading: str = ""  # of this row and those below it

    @property
    def tone(self) -> Literal["good", "bad", ""]:
        if self.fails:
            return "bad"
        if not self.interval or self.passes:
            return ""
        if self.interval[0] > 0:
            return "good"
        return "bad" if self.interval[1] < 0 else ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    bars: list[Bar]
    of_time: bool = True  # its values are the time saved; otherwise they are changes
    ends: tuple[str, str] = ("slower", "faster")
    tolerance: float | None = None
    note: str = ""

    def figures(self, bar: Bar) -> str:
        if bar.value is None:
            return ""
        if self.of_time:
            return less_or_more(bar.value, bar.interval)
        return estimate(bar.value, bar.interval, "+.1%" if self.tolerance else "+.0%")

    def place(self, value: float) -> float:
        """From 0 to 100. Both sides of no change show, and a vast interval runs off the edge."""
        values = [bar.value for bar in self.bars if bar.value is not None]
        reach = max([0.1, 2 * (self.tolerance or 0), *(2.5 * abs(own) for own in values)])
        ends = [max(-reach, min(reach, end)) for bar in self.bars for end in bar.interval or ()]
        margin = max([self.tolerance or 0.02, *(abs(own) / 4 for own in (*values, *ends))])
        low, high = min([*values, *ends, -margin]), max([*values, *ends, margin])
        return round(min(100, max(0, 6 + 88 * (value - low) / (high - low))), 2)

    @property
    def is_cut(self) -> bool:
        return any(self.place(end) in (0, 100) for bar in self.bars for end in bar.interval or ())


def share_words(saved: float) -> str:
    return f"{abs(saved):.0%} {'less' if saved >= 0 else 'more'}"


def less_or_more(saved: float, interval: Interval | None) -> str:
    if not interval:
        return share_words(saved)
    low, high = interval
    if low < 0 <= high:
        return f"{share_words(saved)} [{share_words(high)}, {share_words(low)}]"
    near, far = sorted(map(abs, interval))
    return f"{share_words(saved)} [{near:.0%}, {far:.0%}]"


@dataclass(frozen=True)
class Safety:
    verdict: Literal["safe", "unsafe", "unknown"]
    text: str


@dataclass(frozen=True)
class NextStep:
    text: str
    command: str | None = None
    diff: str | None = None  # the same change, in the user's own command or file


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The first screen ends with `step`. The rest comes with -v, and further down a page."""

    headline: str
    job: str = ""  # for the title
    figures: Table | None = None  # a few rows, with a column for each side
    safety: Safety | None = None
    findings: dict[Finding, str] = field(default_factory=dict)  # the worst first
    cautions: list[str] = field(default_factory=list)  # without which the figures would mislead
    step: NextStep | None = None
    charts: list[Chart] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    worst_cases: list[str] = field(default_factory=list)  # they quote replies

    @property
    def all_facts(self) -> list[Fact]:
        return [*self.facts, *(("Worst case", text) for text in self.worst_cases)]

    @property
    def draws_its_figures(self) -> bool:
        """Its first chart has the same rows, so one of the two will do."""
        drawn = first_chart_as_table(self.charts, "", "")
        return bool(drawn and self.figures and drawn.rows == self.figures.rows)

    @property
    def other_charts(self) -> list[Chart]:
        return self.charts[1:] if self.draws_its_figures else self.charts


def figures_of(headers: Sequence[str], rows: Iterable[Sequence[str] | None]) -> Table:
    """A row that is None is left out, and a short one is filled up."""
    filled = [[*row, *[""] * (len(headers) - len(row))] for row in rows if row]
    return Table("figures", "", [*map(Column, headers)], filled)


def brief(text: str | None) -> str:
    """Its first sentence, for a headline."""
    first = str(text).partition("\n")[0].partition(". ")[0].rstrip(".")
    return textwrap.shorten(f"{first}.", _LONGEST_CAUSE, placeholder=" …", break_on_hyphens=False)


def sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))


def tokens_words(count: int) -> str:
    return f"{count / 1000:.0f}k" if count >= 10_000 else f"{count:,}"


def first_chart_as_table(charts: list[Chart], *headers: str) -> Table | None:
    """The first chart, for a first screen."""
    if not charts:
        return None
    rows = ([bar.label, charts[0].figures(bar), bar.word] for bar in charts[0].bars)
    return figures_of([*headers, ""], rows)
