"""The digests and keys of the first release, by which its runs and cells are found and checked."""

from typing import Any

from pytest_specdec.cache import digest
from pytest_specdec.records import RunKey
from pytest_specdec.records.key import canonical

_DECODING = {
    "max_tokens": 256,
    "ctx": 2048,
    "temperature": 0.0,
    "top_k": 40,
    "top_p": 0.95,
    "seed": 42,
    "reasoning": False,
}
# Each type's fields as they were then. They hashed its repr.
_FIELDS = {
    "Cell": "campaign setup speculation experiment absent min_speedup min_alpha max_alpha_be",
    "Setup": "target model raw args decoding prompts synthetic_seeds concurrency input_length "
    "absent",
    "Speculation": "name kind model k p_min lookup args",
    "Kind": "name spec_type needs_model token_by_token remembers",
    "ModelRef": "model quant",
    "Decoding": " ".join(_DECODING),
    "Prompts": "sets per_domain limit select turns max_chars",
    "Hardware": "system cpu threads cpu_features gpus idle_gpus",
}


# Those that it always wrote, and that have a default.
_KEYS = {
    "Entry": "drafter kind draft_quant k p_min thresholds state reason run precision replayed_from "
    "side gate experiment concurrency input_length",
    "RunConfig": "baseline_run",
}
_INNER_KEYS = {
    "gate": "tolerance max_launches sequential cells",
    "thresholds": "min_speedup min_alpha max_alpha_be",
}


def is_whole(kind: type, document: dict[str, Any]) -> bool:
    parts = [(document, _KEYS.get(kind.__name__, ""))]
    parts += [(document[name], keys) for name, keys in _INNER_KEYS.items() if document.get(name)]
    return all(key in part for part, keys in parts for key in keys.split())


def run_digest(key: RunKey) -> str:
    return digest(
        [
            [key.target, key.drafter, key.purpose, key.raw, key.concurrency],
            key.build,
            key.models,
            [key.arguments, key.named_files, sorted(key.environment.items())],
            _DECODING | key.decoding,
            key.prompts,
            _repr(key.hardware),
        ]
    )


def cell_digest(cell: object, prompt_files: list[str]) -> str:
    return digest([_repr(cell), prompt_files])


def _repr(value: Any) -> str:
    """A later field shows only when it is set, and then nothing of format 1 matches."""
    name = type(value).__name__
    if name not in _FIELDS:
        return repr(value)
    fields = dict.fromkeys([*_FIELDS[name].split(), *canonical(value)])
    return f"{name}({', '.join(f'{field}={_repr(getattr(value, field))}' for field in fields)})"
