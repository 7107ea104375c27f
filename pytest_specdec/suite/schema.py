"""The keys of a suite file. docs/suites.md describes each."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_validator,
)

from pytest_specdec.kinds import kind_named
from pytest_specdec.registry import ANY_SERVER, DEFAULT_ENGINE, engine_of
from pytest_specdec.shell import split_words

SERVER_DEFAULT = "server"
OWN = "own"  # the drafter of the user's own command, and as a `model`, the file that it names
MAX_K = 256
_ALIASES = {"server_args": "args", "extra_args": "args"}
_T = TypeVar("_T")


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _as_words(value: Any) -> Any:
    if isinstance(value, str):
        return split_words(value)
    words = [str(word) for word in _as_tuple(value)]
    # "-fa on" as one item is two words; a value with spaces never starts with a dash.
    return [part for w in words for part in (split_words(w) if w.startswith("-") else [w])]


def _as_command(value: Any) -> Any:
    return split_words(value) if isinstance(value, str) else [str(w) for w in _as_tuple(value)]


def server_url(url: str) -> str:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a URL is like http://127.0.0.1:8080")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL can't hold a key or a query. Set LLAMA_API_KEY for the key")
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


def _as_chain(value: Any) -> Any:
    is_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return ",".join(value) if is_list else value


def _as_values(table: Any) -> Any:
    """A switch varies between true, which gives the flag alone, and false, which leaves it out."""
    if not isinstance(table, dict):
        return table
    for flag, values in table.items():
        if not re.fullmatch(r"--?[A-Za-z][\w.-]*", flag):
            raise ValueError(f'{flag!r} is not a flag. Write it as the server does: "-ctk"')
        _keep_on_loopback((flag,))
        if not all(isinstance(value, str | int | float) for value in _as_tuple(values)):
            raise ValueError(f"the values of {flag} are text, numbers, or true and false")
    return {
        flag: [str(v).lower() if isinstance(v, bool) else str(v) for v in _as_tuple(values)]
        for flag, values in table.items()
    }


def _keep_on_loopback(words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        if word.split("=")[0] in ("--host", "--port"):
            raise ValueError(f"{word} can't be set: servers listen on a free loopback port")
    return words


def _check_k(value: Any) -> Any:
    if value != SERVER_DEFAULT and not (type(value) is int and 1 <= value <= MAX_K):
        raise ValueError(f'k is a whole number from 1 to {MAX_K}, or "server", not {value!r}')
    return value


def _check_p_min(value: Any) -> Any:
    if value != SERVER_DEFAULT and not (type(value) in (int, float) and 0 <= value <= 1):
        raise ValueError(f'p_min is a number from 0 to 1, or "server", not {value!r}')
    return value


def _check_name(name: str) -> str:
    if not name.strip() or not name.isprintable() or len(name) > 80:
        raise ValueError("a name is 1 to 80 printable characters")
    return name


def _as_tokens(value: Any) -> Any:
    match = re.fullmatch(r"(\d+)k", value.lower()) if isinstance(value, str) else None
    return int(match[1]) * 1024 if match else value


def seconds(value: Any) -> Any:
    """Read 90, "90s", "10m" or "1.5h"."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|)", value.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{value!r} is not a time: write 90s, 10m or 1.5h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


Many = Annotated[tuple[_T, ...], BeforeValidator(_as_tuple)]
Some = Annotated[tuple[_T, ...], BeforeValidator(_as_tuple), Field(min_length=1)]
Args = Annotated[tuple[str, ...], BeforeValidator(_as_words), AfterValidator(_keep_on_loopback)]
Command = Annotated[tuple[str, ...], BeforeValidator(_as_command), Field(min_length=1)]
Url = Annotated[str, AfterValidator(server_url)]
K = Annotated[int | Literal["server"], BeforeValidator(_check_k)]
PMin = Annotated[float | Literal["server"], BeforeValidator(_check_p_min)]
Vary = Annotated[dict[str, Some[str]], BeforeValidator(_as_values)]
Name = Annotated[str, AfterValidator(_check_name)]
Quant = Annotated[str, Field(pattern=r"^[\w.+-]+$")]
Count = Annotated[int, Field(gt=0, strict=True)]
Tokens = Annotated[int, Field(ge=16), BeforeValidator(_as_tokens)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[Positive, BeforeValidator(seconds)]
Experiment = Literal["synthetic", "diversity", "concurrency", "length"]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        table = {}
        for written, value in data.items():
            key = written.lower().replace("-", "_")
            key = _ALIASES.get(key, key)
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key, cls.model_fields, 1, cutoff=0)[0]
                raise ValueError(
                    f"unknown key {written!r}. Did you mean {nearest!r}? "
                    f"(known here: {', '.join(cls.model_fields)})"
                )
            if key in table:
                raise ValueError(f"{key!r} is given twice, once as {written!r}")
            table[key] = value
        return table


class Decoding(Table):
    max_tokens: Annotated[int, Field(ge=2)] = 256
    ctx: Tokens = 2048
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    top_k: Annotated[int, Field(ge=0)] = 40
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.95
    seed: Annotated[int, Field(ge=0, lt=2**32 - 1)] = 42
    reasoning: bool = False
    prompt_cache: bool = False


class Prompts(Table):
    sets: Some[str] = ("starter",)
    per_domain: Count | None = None
    limit: Count | None = None
    select: Literal["random", "diverse"] = "random"
    turns: Literal["all", "first"] | None = None
    max_chars: Count | None = None
    order: Literal["shuffled", "file"] | None = None


class Measure(Table):
    servers: Literal["auto", "together", "swap"] = "auto"
    threads: Count | None = None
    timeout: Seconds | None = None
    resync_every: Count = 8
    seed: int = 0  # of the sequence that looks for faults of state
    timing: Literal["auto", "slices", "replies"] = "auto"  # "slices" is the same as "auto"


class Drafter(Table):
    name: Name
    kind: Annotated[str, Field(pattern=r"^\w[\w,. -]*$"), BeforeValidator(_as_chain)] = (
        "draft-model"
    )
    model: str | None = None
    quants: Many[Quant] = ()
    k: Some[K] = (3,)
    p_min: Some[PMin] = (0.0,)
    lookup: Count | None = None
    ngram_k: K | None = None
    args: Args = ()
    vary: Vary = {}
    target_quants: Many[Quant] = ()
    absent: str | None = None
    min_speedup: Positive | None = None
    min_alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    max_alpha_be: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        kind = kind_named(self.kind)
        if any(member.spec_type == "none" for member in kind.members):
            raise ValueError("the baseline is measured anyway: remove this drafter")
        if kind.needs_model and not (self.model or self.absent):
            raise ValueError(f"a drafter of kind {kind.name} needs a `model`")
        if kind.is_ngram and (self.model or self.p_min not in ((0,), (SERVER_DEFAULT,))):
            raise ValueError(f"{kind.name} takes neither `model` nor `p_min`: remove it")
        if self.ngram_k and (kind.is_ngram or not any(m.is_ngram for m in kind.members)):
            raise ValueError("`ngram_k` is for a chain of a model and an n-gram kind: use `k`")
        if self.quants and not (self.model or self.absent):
            raise ValueError("`quants` needs a `model`")
        _check_quants(self.model, self.quants)
        return self


class Target(Table):
    name: Name
    model: str | None = None
    command: Command | None = Field(None, repr=False)
    baseline_command: Command | None = Field(None, repr=False)
    folder: str | None = None
    environment: tuple[tuple[str, str], ...] | None = Field(None, repr=False)  # from --running
    pid: int | None = None  # likewise
    preset: str | None = None
    llama_swap: str | None = None
    url: Url | None = None
    baseline_url: Url | None = None
    api_key: str | None = Field(None, repr=False)
    quants: Many[Quant] = ()
    ctx: Tokens | None = None
    ctx_by_quant: dict[Quant, Tokens] = {}
    raw: bool = False
    args: Args = ()
    vary: Vary = {}
    drafter: Many[Drafter] = ()

    @property
    def is_own(self) -> bool:
        return bool(self.command or self.preset or self.llama_swap or self.url)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [key for key in ("command", "preset", "llama_swap", "url") if getattr(self, key)]
        if given[1:] or not (given or self.model):
            raise ValueError("give one of `model`, `command`, `preset`, `llama_swap` and `url`")
        if (self.baseline_url or self.api_key) and not self.url:
            raise ValueError("`baseline_url` and `api_key` need a `url`")
        if (self.baseline_command or self.folder) and not self.command:
            raise ValueError("`baseline_command` and `folder` need a `command`")
        if self.url and self.url == self.baseline_url:
            raise ValueError("the two URLs are the same. The baseline is a server with no drafter")
        useless = ["quants", "ctx", "ctx_by_quant"] if given else []
        useless += ["args", "vary", "drafter"] if self.url else []
        for key in useless:
            if getattr(self, key):
                raise ValueError(f"`{key}` can't take effect with `{given[0]}`: remove it")
        if not given and any(drafter.model == OWN for drafter in self.drafter):
            raise ValueError(f'model = "{OWN}" needs a target with a `command` or a preset')
        return self

    @model_validator(mode="after")
    def _quants_agree(self) -> Self:
        _check_quants(self.model, self.quants)
        named = {quant for drafter in self.drafter for quant in drafter.target_quants}
        if unknown := (named | set(self.ctx_by_quant)) - set(self.quants):
            raise ValueError(f"{', '.join(sorted(unknown))} is not among this target's `quants`")
        return self


def is_safetensors_repo(model: str) -> bool:
    return model.startswith("hf:") and model.count("/") < 2 and not model.endswith(".gguf")


def _check_quants(model: str | None, quants: tuple[str, ...]) -> None:
    if model is None or is_safetensors_repo(model):
        return
    if "{quant}" in model and not quants:
        raise ValueError("`model` has {quant} in it, so it needs `quants`")
    if "{quant}" not in model and len(quants) > 1:
        raise ValueError("`model` is one file: put {quant} in its name, or leave `quants` out")


class CampaignTable(Table):
    prompts: Prompts | None = None
    ctx: Tokens | None = None
    k: Some[K] | None = None
    cells: Some[str] = ("*",)
    skip: Many[str] = ()

    @model_validator(mode="before")
    @classmethod
    def _sets_alone(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("prompts"), str | list):
            return {**data, "prompts": {"sets": data["prompts"]}}
        return data


class Workload(CampaignTable):
    experiments: Some[Experiment] = ("synthetic", "diversity", "concurrency", "length")
    seeds: Count = 4
    subset: Annotated[int, Field(ge=2)] = 4
    concurrency: Some[Annotated[int, Field(ge=1, le=256)]] = (1, 2, 4)
    concurrency_k: Some[K] | None = None
    concurrency_prompts: Count = 24
    lengths: Some[Tokens] | None = None
    length_prompts: Count = 4
    length_sets: Some[str] | None = None
    bandwidth_gb_s: Positive | None = None
    compute_tflops: Positive | None = None


class Gate(Table):
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    budget: Seconds = 540
    launches: Annotated[int, Field(ge=2)] = 10
    prompts_per_launch: Count = 12
    old_args: Args = ()
    new_args: Args = ()
    health: bool = False


class Suite(Table):
    name: Name
    note: str | None = None
    engine: str = DEFAULT_ENGINE
    server: str | None = None
    args: Args = ()
    data_dir: str | None = None
    published: str | None = None
    decoding: Decoding = Decoding()
    prompts: Prompts = Prompts()
    measure: Measure = Measure()
    target: Some[Target]
    final: CampaignTable = CampaignTable()
    curves: CampaignTable = CampaignTable()
    ksweep: CampaignTable = CampaignTable()
    workload: Workload = Workload()
    health: CampaignTable = CampaignTable()
    gate: Gate = Gate()

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="after")
    def _with_its_engine(self) -> Self:
        first = self.target[0]
        if first.command and "engine" not in self.model_fields_set:
            engine = ANY_SERVER if first.baseline_command else engine_of(first.command)
            return self.model_copy(update={"engine": engine})
        return self

    @property
    def folder(self) -> Path:
        """What relative paths in the suite start from."""
        return self._folder

    def located_in(self, folder: Path) -> Self:
        self._folder = folder
        return self
