"""The index of a results folder: each cell, what was asked of it, and the runs that answer it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pytest_specdec.records.baselines import GateRule
from pytest_specdec.records.findings import Coverage, Finding

CHARS_PER_TOKEN = 3.5  # where no server has counted
LONGEST_REPLY = 4096  # tokens, where nothing else limits one
# The variants of requests that are no turn of the traffic. Only earlier releases sent the last two.
EXTRAS = ("depth", "users", "threads", "inside", "whole")
_T = TypeVar("_T")
_K = TypeVar("_K")
EDITION = 4  # of the method. A cell from an earlier one is migrated as it is read.
SIDES = NO_SPECULATION, YOUR_SETTING = "without speculation", "your setting"


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerCounts:
    """Of a recorded request, under llama-server's names."""

    prompt_n: int
    predicted_n: int
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One request. Sizes are in characters, since planning asks no server."""

    prompt: str
    size: int
    domain: str = "general"
    is_later: bool = False  # than the first of its conversation
    is_ours: bool = False  # and not the user's, so it counts only if it ran
    shared: int = 0  # with the request before it and its reply, which a server has cached
    reply_size: int | None = None  # as the next turn's history shows it
    reply_tokens: int | None = None  # as recorded
    recorded: ServerCounts | None = None
    limit: int | None = None  # of its reply, in tokens
    users: int = 1  # whose requests were open at the same time


@dataclass(frozen=True, kw_only=True)
class Diversity:
    """Mean pairwise similarity of one category's chosen prompts, and of random draws."""

    category: str
    pool: int
    chosen: int
    diverse: float
    random: float
    random_sd: float


@dataclass(frozen=True, kw_only=True)
class Selection:
    categories: list[Diversity]
    subsets: dict[str, list[str]]  # "diverse" and "look-alike" -> prompt ids
    similarity: dict[str, float]  # of those, and of "whole"


@dataclass(frozen=True)
class Latencies:
    ms: dict[int, float]  # for one pass over so many tokens
    generated: int


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What the batch-size model needs."""

    target_ms: dict[int, float]
    draft_ms: dict[int, float]
    target_bytes: int
    target_weights: int
    draft_bytes: int
    draft_weights: int
    bandwidth_gb_s: float | None
    compute_tflops: float | None
    generated: int


@dataclass(frozen=True, kw_only=True)
class Asked:
    verb: str = ""  # specdec's subcommand; none under pytest
    options: list[list[str]] = field(default_factory=list)  # each with its value; keys are hidden
    commands: list[list[str]] = field(default_factory=list)  # the servers', after --
    budget: float | None = None  # seconds
    folder: str | None = None  # of the results, from where it was typed
    session: str = ""

    def value(self, name: str) -> str | None:
        return next((option[-1] for option in reversed(self.options) if option[0] == name), None)


@dataclass(frozen=True, kw_only=True)
class Axes:
    """Where a cell stands in its suite. Every label is made from these, and none is parsed."""

    target: str
    quant: str | None
    drafter: str | None = None
    draft_quant: str | None = None
    k: int | Literal["server"] | None = None
    p_min: float | Literal["server"] | None = None
    target_flags: dict[str, str] = field(default_factory=dict)  # varied, with a baseline each
    drafter_flags: dict[str, str] = field(default_factory=dict)
    experiment: str | None = None
    concurrency: int = 1
    input_length: int | None = None

    @property
    def as_typed(self) -> bool:
        """Whether it is the speculation that the target's own command turns on."""
        return self.drafter is not None and self.k is None

    @property
    def flags(self) -> dict[str, str]:
        return self.target_flags | self.drafter_flags

    @property
    def target_label(self) -> str:
        return joined(self.target, self.quant, *flag_labels(self.target_flags))

    def drafter_label(self, with_k: bool = True) -> str:
        if self.drafter is None:
            return "solo"
        k = f"k{self.k}" if with_k and self.k else None
        p_min = self.p_min and ("pserver" if self.p_min == "server" else f"p{self.p_min:g}")
        flags = flag_labels(self.drafter_flags)
        return joined(self.drafter, self.draft_quant, k, p_min or None, *flags)

    def label(self, with_k: bool = True) -> str:
        """Without the workload."""
        return joined(self.target_label, self.drafter_label(with_k))

    def plain_name(self, among_models: bool = False, may_draft: bool = False) -> str:
        """What the user calls a cell of their own server. A whole command `may_draft` unseen."""
        side = self.drafter_label(with_k=self.k != "server") if self.drafter else NO_SPECULATION
        if self.as_typed or (may_draft and not self.drafter):
            side = YOUR_SETTING
        return f"{self.target_label}, {side}" if among_models else side

    @property
    def workload_label(self) -> str | None:
        if length := self.input_length:
            return f"len{length}" if length % 1024 else f"len{length // 1024}k"
        return f"c{self.concurrency}" if self.experiment == "concurrency" else self.experiment


def joined(*parts: str | None) -> str:
    return "-".join(filter(None, parts))


def flag_labels(flags: dict[str, str]) -> list[str]:
    """In the characters that pytest's -k takes."""
    words = (f"{flag.lstrip('-')} {value}".strip() for flag, value in flags.items())
    return [re.sub(r"[^\w.+-]+", "_", word) for word in words]


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    min_speedup: float | None = None
    min_alpha: float | None = None
    max_alpha_be: float | None = None


@dataclass(frozen=True)
class Rival:
    """The cell that another is held against, as the first value of `vary` is."""

    id: str
    run: str


@dataclass(frozen=True, kw_only=True)
class Entry(Axes):
    """A cell of the suite, and the runs that answer it."""

    # What the suite asks of it.
    id: str
    campaign: str
    suite: str
    order: int
    definition: str  # a digest of the cell as the suite writes it
    baseline_id: str
    kind: str | None = None
    ctx: int
    thresholds: Thresholds = Thresholds()
    published: dict[str, float] = field(default_factory=dict)
    precision: float | None = None
    budget: float | None = None  # seconds, after which it stops with what it has
    side: Literal["new", "old"] = "new"
    gate: GateRule | None = None

    # How far its measurement got, and where the records are.
    session: str
    state: Literal["unfinished", "done", "absent", "failed"] = "unfinished"
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)  # what the user's command could turn on
    turns_on: list[str] = field(default_factory=list)  # features that no request of ours tries
    run: str | None = None
    reused: bool = False
    replayed_from: str | None = None  # a larger k's run; `run` then has the probes
    controlled_by: str | None = None  # only ever read
    versus: Rival | None = None
    edition: int = 0
    lost: str | None = None  # what its runs are known to lack
    # Figures that can't be worked out again, by their names in summary.json and gate.json.
    settled: dict[str, Any] = field(default_factory=dict)
    settled_gate: dict[str, Any] = field(default_factory=dict)
    # Run -> file -> its lines when the cell was concluded. Files only grow, so fewer is damage.
    evidence: dict[str, dict[str, int]] = field(default_factory=dict)
    selection: Selection | None = None
    costs: Costs | None = None
    coverage: Coverage | None = None
    traffic: list[Turn] = field(default_factory=list)
    depth: int | None = None  # that was to be reached, where it isn't the traffic's own
    users: int = 1
    settings: int = 0  # that `tune` could have tried


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
