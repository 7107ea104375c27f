"""NVIDIA cards through NVML. Whatever a card or a driver can't tell is None."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml


def reading(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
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


def visible_cards() -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at its first bad entry."""
    cards, setting = all_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return cards
    visible = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdigit():
            found = cards[int(entry) : int(entry) + 1]
        else:
            found = [card for card in cards if entry and card_uuid(card).startswith(entry)]
        if len(found) != 1:
            break
        visible += found
    return visible


def card_uuid(card: Any) -> str:
    return str(reading(pynvml.nvmlDeviceGetUUID, card) or "")


def card_names() -> list[str]:
    return [reading(pynvml.nvmlDeviceGetName, card) or "NVIDIA GPU" for card in visible_cards()]


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    version = reading(pynvml.nvmlSystemGetCudaDriverVersion) if visible_cards() else None
    return (version // 1000, version % 1000 // 10) if version else None
