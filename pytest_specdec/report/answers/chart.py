"""Estimates with their intervals, one to a row."""

from dataclasses import dataclass
from typing import Literal

from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.report.tables.table import estimate

MOST_BARS = 24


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
            return _less_or_more(bar.value, bar.interval)
        return estimate(bar.value, bar.interval, "+.1%" if self.tolerance else "+.0%")

    def place(self, value: float) -> float:
        """From 0 to 100. An interval that dwarfs the rest runs off the edge."""
        values = [bar.value for bar in self.bars if bar.value is not None]
        reach = max([0.1, 2 * (self.tolerance or 0), *(2.5 * abs(own) for own in values)])
        ends = [end for bar in self.bars for end in bar.interval or () if abs(end) <= reach]
        shown = [*values, *ends, -(self.tolerance or 0.02), self.tolerance or 0.02]
        low, high = min(shown), max(shown)
        return round(min(100, max(0, 6 + 88 * (value - low) / (high - low))), 2)

    @property
    def is_cut(self) -> bool:
        return any(self.place(end) in (0, 100) for bar in self.bars for end in bar.interval or ())


def share_words(saved: float) -> str:
    return f"{abs(saved):.0%} {'less' if saved >= 0 else 'more'}"


def _less_or_more(saved: float, interval: Interval | None) -> str:
    if not interval:
        return share_words(saved)
    low, high = interval
    if low < 0 <= high:
        return f"{share_words(saved)} [{share_words(high)}, {share_words(low)}]"
    near, far = sorted(map(abs, interval))
    return f"{share_words(saved)} [{near:.0%}, {far:.0%}]"
