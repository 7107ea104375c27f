"""The evidence behind a verdict on the output."""

from dataclasses import dataclass, field
from typing import Literal

DivergenceKind = Literal["token", "past-end", "early-end"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergence:
    position: int
    kind: DivergenceKind = "token"
    margin: float | None = None  # nats; None for the two kinds that no margin excuses
    odds: float | None = None  # of sampled tokens: the log of the baseline's over this one's
    expected: int | None = None
    actual: int | None = None
    expected_text: str = ""
    actual_text: str = ""
    before: str = ""
    after: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """One speculative reply held against the baseline."""

    prompt: str
    block: str
    checked: int
    total: int
    divergences: list[Divergence] = field(default_factory=list)
    error: str | None = None
    generated: int = 0
    prefix: list[int] = field(default_factory=list)  # the ids before its worst divergence


@dataclass(frozen=True, slots=True)
class Calibration:
    """How far the target's own margins moved between decode and prefill, in nats."""

    prompt: str
    shifts: list[float]
    generated: int
