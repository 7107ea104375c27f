"""The first screen of any report: the finding, whether the output is safe, and what to do."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from pytest_specdec.records import Finding
from pytest_specdec.report.answers.chart import Chart

_LONGEST_CAUSE = 140  # characters, in a headline
Fact = tuple[str, str]  # a term, and a sentence


@dataclass(frozen=True)
class Safety:
    verdict: Literal["safe", "unsafe", "unknown"]
    text: str


@dataclass(frozen=True)
class Step:
    text: str
    command: str | None = None
    diff: str | None = None  # the same change, in the user's own command or file


@dataclass(frozen=True, kw_only=True)
class Opening:
    headline: str
    job: str = ""  # for the title
    safety: Safety | None = None
    step: Step | None = None
    chart: Chart | None = None
    more_charts: list[Chart] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    worst_cases: list[str] = field(default_factory=list)  # they quote replies
    findings: dict[Finding, str] = field(default_factory=dict)  # told without their scripts

    @property
    def all_facts(self) -> list[Fact]:
        return [*self.facts, *(("Worst case", text) for text in self.worst_cases)]

    @property
    def charts(self) -> list[Chart]:
        return [chart for chart in (self.chart, *self.more_charts) if chart and chart.bars]


def brief(text: str | None) -> str:
    """Its first sentence, for a headline."""
    first = str(text).partition("\n")[0].partition(". ")[0].rstrip(".")
    return textwrap.shorten(f"{first}.", _LONGEST_CAUSE, placeholder=" …", break_on_hyphens=False)


def cause_in_full(reason: str | None) -> list[Fact]:
    """Unless the headline has all of it."""
    return [] if brief(reason).rstrip(".") == str(reason).rstrip(".") else [("Cause", str(reason))]
