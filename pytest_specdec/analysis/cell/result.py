"""All that is known of one cell."""

from dataclasses import dataclass, field, fields, replace
from typing import Literal

from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.analysis.cell.scope import Scope
from pytest_specdec.analysis.cell.telemetry import Telemetry
from pytest_specdec.analysis.cell.versus import Versus
from pytest_specdec.analysis.faults.findings import Soundness, soundness
from pytest_specdec.analysis.output.lossless import Losslessness
from pytest_specdec.analysis.session.saving import AtDepth, AtUsers, Saving
from pytest_specdec.analysis.speed.cost_model import BestK
from pytest_specdec.analysis.speed.figures import (
    AgainstBound,
    Check,
    Figures,
    pays,
    with_time_saved,
)
from pytest_specdec.analysis.speed.workloads import Gap, Serving
from pytest_specdec.records import Entry, Finding, Launch, Record, RunConfig


@dataclass(frozen=True, kw_only=True)
class Status:
    """Which cell it is, and whether it has figures."""

    entry: Entry
    status: Literal["ok", "absent", "failed"]
    reason: str | None = None
    findings: list[Finding] = field(default_factory=list)
    config: RunConfig | None = None
    launch: Launch = field(default_factory=Launch)  # the last
    name: str = ""  # for a reader, where that isn't its id
    excluded: dict[str, int] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)  # its engine's missing abilities

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def is_baseline(self) -> bool:
        return self.entry.drafter is None

    @property
    def is_incomplete(self) -> bool:
        return any(finding.kind == "incomplete" for finding in self.findings)

    def is_to_blame(self, other: "Status") -> bool:
        """When a server breaks, the one that ran beside it may be left with nothing to time."""
        was_left = self.entry.state == "done" and other.entry.state == "failed"
        return self.status == "failed" and not was_left

    @property
    def health(self) -> Soundness:
        return soundness(self.entry.coverage, self.findings)

    @property
    def broke_down(self) -> bool:
        """Its server crashed, hung or gave errors."""
        return any(fault.kind == "errors" for fault in self.faults)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]


@dataclass(frozen=True, kw_only=True)
class PublishedFigures(Figures):
    """What is taken of an entry's `settled`."""

    by_domain: dict[str, Figures]
    without_loops: Figures | None
    predicted: bool
    probes: int
    timing: str
    disagreement: float | None
    session: Saving | None = None


@dataclass(frozen=True, kw_only=True)
class CellResult(Status, Figures):
    by_domain: dict[str, Figures] = field(default_factory=dict)
    domains_without_loops: dict[str, Figures] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    telemetry: Telemetry = field(default_factory=Telemetry)
    # What the figures rest on.
    k_effective: int | None = None
    predicted: bool = False
    probes: int = 0
    timing: str = "replies"  # or "core"; earlier releases also had "slices"
    disagreement: float | None = None  # of those slices with whole replies
    sampled: bool = False
    cached_share: float | None = None  # of the prompt tokens
    loops: int = 0
    without_loops: Figures | None = None
    seconds_per_token: list[float] = field(default_factory=list)
    prompt_tokens: float | None = None
    tokens_saved: int | None = None
    # The output.
    losslessness: Losslessness | None = None
    scope: Scope = field(default_factory=Scope)
    repeat_ids: list[int] = field(default_factory=list)  # the ids before the worst divergence
    shown: list[Record] = field(default_factory=list)  # a few replies that can be coloured
    # Only in some campaigns.
    synthetic: list[Gap] = field(default_factory=list)
    subsets: dict[str, Figures] = field(default_factory=dict)
    serving: Serving | None = None
    modelled: list[BestK] = field(default_factory=list)
    versus: Versus | None = None
    session: Saving | None = None

    @property
    def lossless(self) -> str | None:
        if self.losslessness:
            return self.losslessness.verdict
        return None if self.is_baseline else "unknown"

    @property
    def is_at_fault(self) -> bool:
        return self.status != "ok" or self.lossless == "lossy" or bool(self.faults)

    @property
    def is_sound(self) -> bool:
        """A cell whose output is unknown is neither sound nor at fault."""
        return not self.is_at_fault and self.lossless != "unknown"

    @property
    def precision_reached(self) -> float | None:
        return self.speedup_ci[1] / self.speedup - 1 if self.speedup and self.speedup_ci else None

    @property
    def pays(self) -> AgainstBound:
        """By the time saved. A mean of rates gives one fast reply too much weight."""
        return pays(self.advised)

    @property
    def advised(self) -> Figures:
        """What advice goes by: no loops, and the time of the whole traffic."""
        whole = Figures(**{f.name: getattr(self, f.name) for f in fields(Figures)})
        if not (session := self.session):
            return self.without_loops or whole
        return replace(
            with_time_saved(
                self.without_loops if self.without_loops and self.without_loops.n else whole,
                session,
            ),
            prefill_share=session.prefill_share,
            prefill_time_saved=session.prefill_time_saved,
            decode_time_saved=session.decode_time_saved,
        )

    @property
    def figures(self) -> Figures:
        """Those to show. Replies that loop count only if there are no others."""
        return self.advised if self.advised.n else self

    @property
    def speeds(self) -> Saving | Figures:
        """Where to read tok/s from: the whole session, if that has it."""
        return self.session if self.session and self.session.tok_per_s else self.figures

    @property
    def traffic_time_saved(self) -> float | None:
        return self.advised.time_saved if self.session else None

    @property
    def traffic_time_saved_ci(self) -> Interval | None:
        return self.advised.time_saved_ci if self.session else None

    @property
    def by_depth(self) -> list[AtDepth]:
        return self.session.by_depth if self.session else []

    @property
    def by_users(self) -> list[AtUsers]:
        return self.session.by_users if self.session else []

    @property
    def advised_by_domain(self) -> dict[str, Figures]:
        ran = self.domains_without_loops if self.loops else self.by_domain
        if not (self.session and self.session.by_domain):
            return ran
        parts = self.session.by_domain.items()
        return {name: with_time_saved(ran.get(name) or self.advised, part) for name, part in parts}
