"""The evidence behind a verdict on the output."""

from dataclasses import dataclass, field
from typing import Literal

# "parted" is where two texts differ, from servers that give no tokens.
DivergenceKind = Literal["token", "past-end", "early-end", "text", "parted"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergence:
    position: int
    kind: DivergenceKind = "token"
    part: str = "raw text"  # of the kind "text": which of `Reply.parts` is damaged
    margin: float | None = None  # nats; None for the kinds that no margin excuses
    odds: float | None = None  # of sampled tokens: the log of the baseline's over this one's
    expected: int | None = None
    actual: int | None = None
    expected_text: str = ""
    actual_text: str = ""
    before: str = ""
    after: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Draws:
    """Of a sampled reply: how long it shared the baseline's draws, and how likely the rest was."""

    shared: int
    constrained: bool = False
    scored: int = 0  # tokens at which the samplers had a choice
    excess: float = 0.0  # the sum of their log-probabilities, less its expectation
    variance: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """One speculative reply held against the baseline."""

    prompt: str
    origin: str = ""  # its record's, which the analysis fills in
    block: str
    checked: int
    total: int
    divergences: list[Divergence] = field(default_factory=list)
    error: str | None = None
    generated: int = 0
    prefix: list[int] = field(default_factory=list)  # the ids before its worst divergence
    draws: Draws | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Fork:
    """One drafted token, drawn with many seeds by samplers that make it a coin toss.

    The tosses have an item for each seed: whether the likeliest token came, or None for no toss.
    A fork at temperature 0 has `overruled` in their place.
    """

    constrained: bool = False
    tosses: list[bool | None] = field(default_factory=list)
    baseline_tosses: list[bool | None] = field(default_factory=list)
    # For each place, the largest lead of another token at which the draft was kept, in nats.
    overruled: list[float] = field(default_factory=list)
    generated: int


@dataclass(frozen=True, slots=True)
class Calibration:
    """How far the target's own margins moved between decode and prefill, in nats."""

    prompt: str
    shifts: list[float]
    generated: int
