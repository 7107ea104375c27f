"""A run: one server configuration, and all that was recorded of it."""

from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any

from pytest_specdec.cache import digest
from pytest_specdec.records.audits import Audit, Calibration, Fork
from pytest_specdec.records.findings import Coverage, Finding
from pytest_specdec.records.replies import Failure, Record
from pytest_specdec.registry import DEFAULT_ENGINE

UNIDENTIFIED = "unidentified"  # the fingerprint of a server that can change unseen
KEY_VERSION = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    launch: str = ""
    date: str = ""
    load_s: float = 0.0
    generated: int = 0
    token_ms: float | None = None  # roughly, as it warmed up
    system_info: str = ""
    cpu_features: list[str] | None = None  # that the build uses, where it tells
    k_limit: int | None = None  # the draft length that the server said it would use
    ctx: int | None = None  # of one slot, as the server told it
    slots: int | None = None  # requests that it serves at once
    shares_context: bool = False  # its slots draw on one cache
    media: list[str] = field(default_factory=list)  # what it takes besides text: "vision", "audio"
    sleeps_after_s: float | None = None  # without a request
    gpu_layers: int | None = None
    gpu_weights_mib: int | None = None  # of the target
    drafts: bool = False  # it did while it warmed up
    # As the server reports them, where it does.
    build: str | None = None
    model: str | None = None  # the name of its file
    quant: str | None = None
    drafter: str | None = None  # likewise
    kinds: list[str] = field(default_factory=list)  # of speculation
    config_file: str | None = None  # that it has read besides its command
    lacks: list[str] = field(default_factory=list)  # abilities, as `abilities.lacking` names them
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    name: str
    sha256: str
    bytes: int
    title: str | None = field(default=None, compare=False)  # the model's own name, and its quant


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
    decoding: dict[str, Any]  # as the suite asks
    prompts_digest: str
    prompt_count: int
    hardware: Hardware
    baseline_run: str | None = None
    edition: int = 0  # of the method
    engine: str = DEFAULT_ENGINE
    overrides: dict[str, Any] = field(default_factory=dict)  # settings that arguments changed
    environment: dict[str, str] = field(default_factory=dict)
    to_paste: str | None = None  # the command without the settings that only a measurement needs
    as_typed: bool = False  # the user's own server, with nothing pinned
    one_thread: bool = False  # is all that the command uses
    k_flag: str | None = None
    diff: str | None = None  # from the user's own set-up to this one, in their form

    @property
    def chosen_words(self) -> list[str]:
        """The arguments that the user chose, as against our pins."""
        return self.command[1:] if self.as_typed else self.extra_args

    fingerprint: str | None = None  # of what the key leaves out; earlier releases have none
    hidden_digest: str | None = None  # of the command's words that aren't shown
    folder: str | None = None  # where the command's relative paths start


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    config: RunConfig
    records: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    calibrations: list[Calibration] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    coverages: list[Coverage] = field(default_factory=list)
    damaged: dict[str, int] = field(default_factory=dict)  # file -> lines that can't be read

    @property
    def lacks(self) -> list[str]:
        told = self.launches[-1].lacks if self.launches else []
        has_gaps = any(own.uncounted and own.variant == "real" for own in self.records)
        return list(dict.fromkeys([*told, "drafts"])) if has_gaps else told

    def source_of(self, prompt: str) -> str:
        """The id that the user knows a request by."""
        lines: list[Record | Failure] = [*self.records, *self.failures]
        return next((own.origin for own in lines if own.prompt == prompt and own.origin), prompt)

    @property
    def line_counts(self) -> dict[str, int]:
        return {file: len(getattr(self, name)) for file, name in LINE_FILES.values()}

    @property
    def generated_tokens(self) -> int:
        timed = sum(record.token_count + record.untimed_tokens for record in self.records)
        probes: list[Audit | Calibration | Fork] = [*self.audits, *self.calibrations, *self.forks]
        warm_ups = sum(launch.generated for launch in self.launches)
        return timed + warm_ups + sum(probe.generated for probe in probes)


Line = Record | Failure | Audit | Calibration | Fork | Launch | Finding | Coverage
# The type of a line -> its file, and its list in a Run.
LINE_FILES: dict[type, tuple[str, str]] = {
    Record: ("results.jsonl", "records"),
    Failure: ("errors.jsonl", "failures"),
    Audit: ("audits.jsonl", "audits"),
    Calibration: ("calibrations.jsonl", "calibrations"),
    Fork: ("forks.jsonl", "forks"),
    Launch: ("launches.jsonl", "launches"),
    Finding: ("findings.jsonl", "findings"),
    Coverage: ("coverage.jsonl", "coverages"),
}


@dataclass(frozen=True, kw_only=True)
class RunKey:
    """A field at its default is left out of the digest, so adding one orphans no run."""

    target: str
    build: str
    models: list[list[str]]  # the hashes of the target's files, then the drafter's
    arguments: list[str]
    prompts: str
    hardware: Hardware
    decoding: dict[str, Any] = field(default_factory=dict)  # where it isn't the default
    insists_on: list[str] = field(default_factory=list)  # over the requests' or server's own
    drafter: str | None = None
    purpose: str | None = None
    raw: bool = False
    concurrency: int | None = None
    named_files: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def digest(self) -> str:
        return digest([KEY_VERSION, canonical(self)])


def canonical(value: Any) -> Any:
    """As JSON values, without the fields that are at their defaults."""
    if is_dataclass(value):
        defaults = {
            f.name: f.default if f.default_factory is MISSING else f.default_factory()
            for f in fields(value)
            if not f.metadata.get("derived")
        }
        own = {name: getattr(value, name) for name in defaults}
        return {name: canonical(v) for name, v in own.items() if v != defaults[name]}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_defaults=True)
    return [canonical(item) for item in value] if isinstance(value, list | tuple) else value
