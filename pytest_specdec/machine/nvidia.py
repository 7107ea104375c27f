"""NVIDIA cards through NVML. Whatever a card or a driver can't tell is None."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml


def reading(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some drivers under WSL garble a name
        return None


@cache
def all_cards() -> list[Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    handles = (reading(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
    return [handle for handle in handles if handle is not None]


def visible_cards(setting: str | None = None) -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at its first bad entry.

    `setting` is the server's value of it, where that isn't ours.
    """
    cards = all_cards()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES") if setting is None else setting
    if setting is None or setting == "all":
        return cards
    visible = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdigit():
            found = cards[int(entry) : int(entry) + 1]
        else:
            found = [card for card in cards if entry and _is_named(card, entry)]
        if len(found) != 1:
            break
        visible += found
    return visible


def _is_named(card: Any, entry: str) -> bool:
    """A MIG instance stands for its card. Older drivers write it MIG-GPU-UUID/1/0."""
    parts = [card]
    if entry.startswith("MIG-"):
        count = reading(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0
        parts += [
            reading(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n) for n in range(count)
        ]
    wanted = entry.replace("MIG-GPU-", "GPU-").partition("/")[0]
    return any(card_uuid(part).startswith(wanted) for part in parts if part is not None)


def card_uuid(card: Any) -> str:
    return str(reading(pynvml.nvmlDeviceGetUUID, card) or "")


def card_names() -> list[str]:
    return [reading(pynvml.nvmlDeviceGetName, card) or "NVIDIA GPU" for card in visible_cards()]


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    version = reading(pynvml.nvmlSystemGetCudaDriverVersion) if visible_cards() else None
    return (version // 1000, version % 1000 // 10) if version else None


def compute_capability() -> tuple[int, int] | None:
    """Of the oldest card."""
    found = (reading(pynvml.nvmlDeviceGetCudaComputeCapability, card) for card in visible_cards())
    return min(((major, minor) for major, minor in filter(None, found)), default=None)


def cards_named(listed: list[str], setting: str | None = None) -> list[Any]:
    """CUDA lists the fastest card first, and NVML goes by the bus. They agree among equal cards.

    `listed` are the names in CUDA's order, and the result follows them.
    """
    visible = visible_cards(setting)
    pool = [*visible, *(card for card in all_cards() if card not in visible)]
    left = dict(enumerate(reading(pynvml.nvmlDeviceGetName, card) for card in pool))
    places = []
    for order, name in enumerate(listed):
        places.append(next((place for place, own in left.items() if own == name), order))
        left.pop(places[-1], None)
    return [pool[place] if place < len(pool) else None for place in places]
