"""What a measurement leaves behind. `measure` makes these, `store` keeps, `analysis` reads."""

from dataclasses import dataclass, field
from typing import Any, Literal

SENTINEL_TOK_PER_S = 1e5
DivergenceKind = Literal["token", "past-end", "early-end"]


@dataclass(slots=True, kw_only=True)
class Reply:
    """One generation, with the server's own counters under the server's names."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0
    stop: str = "limit"
    truncated: bool = False
    token_count: int  # predicted_n, less what old builds count past the end of text
    drafted: list[int] = field(default_factory=list)  # for each round; 0 for a plain pass
    accepted: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    lost_ids: bool = False  # `tokens` has gaps that couldn't be filled
    text: str = ""
    wall_ms: float = 0.0
    untimed_tokens: int = 0  # generated besides: resets, and a repeat to recover ids

    @property
    def rounds(self) -> int:
        return len(self.drafted) or self.predicted_n - 1 - self.draft_n_accepted

    @property
    def tokens_per_round(self) -> float:
        return (self.token_count - 1) / self.rounds

    @property
    def tok_per_s(self) -> float:
        """The first token comes from the prefill, so it is outside `predicted_ms`."""
        return 1000 * (self.token_count - 1) / self.predicted_ms

    @property
    def is_sentinel(self) -> bool:
        if self.predicted_ms <= 0 or self.token_count < 2 or self.rounds < 1:
            return True
        return max(self.tok_per_s, self.predicted_per_second or 0) >= SENTINEL_TOK_PER_S


@dataclass(frozen=True, slots=True)
class Usage:
    """What the machine did during a request. None is a reading that wasn't available."""

    ram_mib: float | None = None
    vram_mib: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    busy: bool = False
    throttled: bool = False


@dataclass(slots=True, kw_only=True)
class Record(Reply):
    """A timed reply. It is compared only with the baseline's of the same block and prompt."""

    prompt: str
    content: str = ""  # a digest of what was asked
    domain: str = "general"
    stratum: str = ""
    variant: str = "real"
    block: str
    launch: str  # shared by the servers that were started together
    started_ms: float = 0.0  # since the block's first request to this server
    usage: Usage = Usage()


@dataclass(frozen=True, slots=True)
class Failure:
    prompt: str
    cause: Literal["over_context", "error", "baseline_error"]
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Divergence:
    position: int
    kind: DivergenceKind = "token"
    margin: float | None = None  # nats; None for the two kinds that no margin excuses
    expected: int | None = None
    actual: int | None = None
    expected_text: str = ""
    actual_text: str = ""
    before: str = ""
    after: str = ""


@dataclass(slots=True, kw_only=True)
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    launch: str
    date: str
    load_s: float
    generated: int
    system_info: str = ""
    k_limit: int | None = None  # the draft length that the server said it would use


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    name: str
    sha256: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Hardware:
    system: str
    cpu: str
    threads: int
    cpu_features: list[str]
    gpus: list[str]  # in use
    idle_gpus: list[str] = field(default_factory=list)  # present, and unknown to the build


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that one server configuration's records depend on."""

    key: str
    cell: str
    session: str
    date: str
    build: str
    build_id: str
    defaults: dict[str, str]
    command: list[str]
    extra_args: list[str]
    target: list[ModelFile]
    draft: list[ModelFile]
    decoding: dict[str, Any]
    prompts_digest: str
    prompt_count: int
    hardware: Hardware
    baseline_run: str | None = None


@dataclass(kw_only=True)
class Run:
    name: str
    config: RunConfig
    records: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    calibrations: list[Calibration] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    damaged_lines: int = 0

    @property
    def generated_tokens(self) -> int:
        timed = sum(record.token_count + record.untimed_tokens for record in self.records)
        probes: list[Audit | Calibration | Launch] = [*self.audits, *self.calibrations]
        return timed + sum(probe.generated for probe in [*probes, *self.launches])


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    min_speedup: float | None = None
    min_alpha: float | None = None
    max_alpha_be: float | None = None


@dataclass(frozen=True, kw_only=True)
class GateRule:
    tolerance: float = 0.05
    max_launches: int = 10
    sequential: bool = True  # False gives figures over all launches, and no verdict from them
    cells: int = 1  # in the whole gate, which the error rate is shared between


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


@dataclass(kw_only=True)
class Entry:
    """A cell of the suite, and the runs that answer it."""

    id: str
    campaign: str
    suite: str
    order: int
    definition: str  # a digest of the cell as the suite writes it
    session: str
    target: str
    quant: str | None
    baseline_id: str
    drafter: str | None = None
    kind: str | None = None
    draft_quant: str | None = None
    k: int | Literal["server"] | None = None
    p_min: float | Literal["server"] | None = None
    ctx: int
    thresholds: Thresholds = Thresholds()
    published: dict[str, float] = field(default_factory=dict)
    state: Literal["unfinished", "done", "absent", "failed"] = "unfinished"
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    run: str | None = None
    reused: bool = False
    precision: float | None = None
    replayed_from: str | None = None  # the run at a larger k; `run` then holds the probes
    side: Literal["new", "old"] = "new"
    gate: GateRule | None = None
    experiment: str | None = None
    concurrency: int = 1
    input_length: int | None = None
    selection: Selection | None = None
    costs: Costs | None = None


@dataclass(frozen=True, kw_only=True)
class StoredCell:
    """The little that a later gate needs of a cell."""

    id: str
    config: RunConfig
    lossless: str | None
    tok_per_s: float | None
    # Prompt content digest -> tokens per round, speedup.
    prompts: dict[str, tuple[float, float]]
    variance: float  # of the mean log speedup, from timing alone
    launches: int


@dataclass(frozen=True)
class StoredBaseline:
    cells: list[StoredCell]
    dropped: list[str] = field(default_factory=list)  # ids that the gated suite lacks


@dataclass(frozen=True, kw_only=True)
class GatePoint:
    """One cell of one gate run, in the history. `change` and `se` are in log speed."""

    session: str
    date: str
    cell: str
    old: str
    new: str
    build: str
    verdict: str
    change: float
    se: float
    df: float
