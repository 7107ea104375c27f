"""The features of llama-server that carry state from one request to another."""

from collections.abc import Mapping
from typing import Any

from pytest_specdec.engines.llamacpp.arguments import Arguments

# Each with its flags, and the values that leave it off.
_UNPROBED = {
    "saved slots": (("--slot-save-path",), ()),
    "cache reuse": (("--cache-reuse",), ("0",)),
    "context shift": (("--context-shift",), ()),
    "adapters": (("--lora", "--lora-scaled"), ()),
    "a lookup cache on disk": (("--lookup-cache-dynamic", "-lcd"), ()),
}


def unprobed_features(given: Arguments) -> list[str]:
    return [
        f"{name} ({flags[0]})"
        for name, (flags, off) in _UNPROBED.items()
        if given.has(*flags) and given.value(*flags) not in off
    ]


def sleeps_after(given: Arguments) -> float | None:
    seconds = given.number("--sleep-idle-seconds") or 0
    return seconds if seconds > 0 else None


def media_of(properties: Mapping[str, Any]) -> list[str]:
    """The server tells, since it may fetch a projector along with the model."""
    taken = properties.get("modalities")
    if not isinstance(taken, dict):
        return []
    return [name for name in ("vision", "audio") if taken.get(name)]


def shares_context(given: Arguments, slots: int | None) -> bool:
    """A server that chooses the number of slots itself also gives them one cache."""
    if (slots or 1) < 2:
        return False
    if (given.number("-np", "--parallel") or -1) < 0:
        return True
    switches = given.named("--kv-unified", "--no-kv-unified")  # one option, of which the last wins
    return bool(switches) and switches[-1].flag in ("--kv-unified", "-kvu")
