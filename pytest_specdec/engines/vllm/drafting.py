"""vLLM's speculation: what a checkpoint and a config say, and the settings worth trying."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_specdec.cache import hub_file
from pytest_specdec.engines.vllm.arguments import K
from pytest_specdec.errors import ModelError
from pytest_specdec.kinds import UNKNOWN, Kind, kind_named
from pytest_specdec.records import Finding
from pytest_specdec.suite.cells import Speculation
from pytest_specdec.suite.schema import OWN

_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_METHODS = {"dflash2": "dflash", "dspine": "dflash"}  # forms that another method runs
SCHEDULE = "num_speculative_tokens_per_batch_size"
_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_LOSSY = {
    "synthetic": "accepts drafts at a set rate, whatever they say",
    "fly": "accepts some drafts that the target rejects",
}
_KS = [1, 2, 3, 4, 6]


@dataclass(frozen=True)
class Checkpoint:
    has_mtp: bool = False
    # Of a drafter in the speculators format, which vLLM serves together with its target.
    target: str | None = None
    method: str | None = None
    k: int | None = None

    @classmethod
    def at(cls, model: str | None, folder: Path) -> "Checkpoint":
        """Empty if it can't be read. The server then says what is wrong with it."""
        with suppress(ModelError, OSError, ValueError, LookupError, TypeError, AttributeError):
            if model:
                return cls._of(json.loads(_config_file(model, folder).read_bytes()))
        return cls()

    @classmethod
    def _of(cls, config: dict[str, Any]) -> "Checkpoint":
        if drafter := config.get("speculators_config"):
            return cls(
                target=drafter["verifier"]["name_or_path"],
                method=_METHODS.get(form := config["speculators_model_type"], form),
                k=drafter["proposal_methods"][0]["speculative_tokens"],
            )
        language = config.get("text_config") or config
        return cls(has_mtp=any(language.get(key) for key in _MTP_LAYERS))

    def speculation(self, model: str | None, given: dict[str, Any]) -> dict[str, Any]:
        """That of a command which serves this checkpoint, with `given` among its flags."""
        if not self.target:
            return given
        return {K: self.k} | given | {"method": self.method, "model": model}


def _config_file(model: str, folder: Path) -> Path:
    is_repository = model.count("/") == 1 and model[0] not in "./~"
    if is_repository and not (folder / model).exists():
        return hub_file(model, "config.json")
    return folder / model / "config.json"


def kind_of(config: dict[str, Any]) -> Kind | None:
    if not config:
        return None
    method = str(config.get("method") or "")
    if method in _NGRAM_METHODS or (not method and config.get("model") in _NGRAM_METHODS):
        return kind_named("ngram-simple")
    if not method:  # vLLM tells it from the checkpoint
        return UNKNOWN
    return kind_named("mtp" if method.endswith("_mtp") else method)


def k_of(config: dict[str, Any]) -> int | None:
    return k if isinstance(k := config.get(K), int) else None


def why_unsupported(spec: Speculation) -> str | None:
    if spec.kind.is_chain:
        return "vLLM runs one drafter, and no chain"
    if spec.kind.is_ngram and spec.kind.name not in ("ngram-simple", "suffix"):
        return (
            f"vLLM has no {spec.kind.name}. Its kinds without a model are ngram-simple and suffix"
        )
    return "vLLM has no p-min" if spec.p_min not in (0, "server") else None


def config_of(spec: Speculation, typed: dict[str, Any]) -> dict[str, Any]:
    """A drafter of the command's own kind keeps the command's other keys."""
    if spec.as_typed:
        return typed
    model = spec.model and spec.model.model
    running = kind_of(typed)
    is_own = model == OWN or (not model and running and running.name == spec.kind.name)
    config = dict(typed) if is_own else _fresh_config(spec)
    if spec.k != "server":
        config = {key: value for key, value in config.items() if key != SCHEDULE} | {K: spec.k}
    if spec.lookup:
        config |= {"prompt_lookup_min": spec.lookup, "prompt_lookup_max": spec.lookup}
    return config


def _fresh_config(spec: Speculation) -> dict[str, Any]:
    methods = {"ngram-simple": "ngram", "draft-model": "draft_model"}
    config = {"method": methods.get(spec.kind.name, spec.kind.name)}
    if spec.model:
        config["model"] = model_name(spec.model.model, spec.model.quant)
    return config


def model_name(model: str, quant: str | None) -> str:
    return model.removeprefix("hf:").replace("{quant}", quant or "")


def draft_lengths(by_users: Mapping[int, int]) -> dict[str, Any]:
    """Each k holds from the number of users before it, up to its own: [first, last, k]."""
    ranges: list[list[int]] = []
    for users, k in sorted(by_users.items()):
        if ranges and ranges[-1][2] == k:
            ranges[-1][1] = users
        else:
            ranges.append([ranges[-1][1] + 1 if ranges else 1, users, k])
    return {K: max(by_users.values()), SCHEDULE: ranges if len(ranges) > 1 else None}


def lossy_by_design(config: dict[str, Any]) -> Iterator[Finding]:
    method = str(config.get("rejection_sample_method"))
    if method in _LOSSY:
        yield Finding(
            "lossy-by-design",
            f"rejection_sample_method is {method}, which {_LOSSY[method]}. So the output isn't "
            "the target's. Take that key out.",
            fails=True,
        )


def suggestions(typed: dict[str, Any], target: Checkpoint) -> Iterator[str]:
    running = kind_of(typed)
    if target.has_mtp and (not running or running.is_ngram):
        yield f"Set -sc.method mtp -sc.{K} 2: the model has an MTP head."
    if not running:
        why = "it needs no model, and pays when replies repeat text, as code edits do"
        yield f"Add -sc.method ngram -sc.{K} 4: {why}."


def drafters_to_try(typed: dict[str, Any], target: Checkpoint) -> Iterator[dict[str, Any]]:
    running = kind_of(typed)
    if running and not running.is_ngram:
        own = {"model": OWN} if "model" in typed or "subfolder" in typed else {}
        name = "draft-model" if running == UNKNOWN else running.name
        yield {"name": name, "kind": name, "k": _KS, **own}
    if target.has_mtp and not (running and running.name == "mtp"):
        yield {"name": "mtp", "kind": "mtp", "k": _KS[:3]}
    yield {"name": "ngram", "kind": "ngram-simple", "lookup": 3, "k": [2, 4, 8]}
    yield {"name": "suffix", "kind": "suffix", "k": [4, 8]}
