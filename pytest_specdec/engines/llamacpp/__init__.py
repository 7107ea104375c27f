"""llama.cpp's llama-server: its builds, flags, routes, log and quirks.

A suite is read through `meaning_of` while tests are collected, so the rest is imported on use.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_specdec.engines.llamacpp.arguments import ROUTER_FLAGS, Arguments, meaning_of
from pytest_specdec.engines.llamacpp.known import KNOWN
from pytest_specdec.engines.llamacpp.log import cpu_features
from pytest_specdec.engines.llamacpp.logged_requests import is_log, read_log
from pytest_specdec.engines.llamacpp.repeat import (
    script_of,
    what_to_compare,
    without_pins,
)

if TYPE_CHECKING:
    from pytest_specdec.engine import Engine, Place
    from pytest_specdec.suite import Suite
    from pytest_specdec.suite.cells import Source

__all__ = [
    "KNOWN",
    "answers_at",
    "builds_between",
    "cpu_features",
    "is_log",
    "kind_of_model",
    "meaning_of",
    "model_in_file",
    "open_engine",
    "read_log",
    "recognises",
    "script_of",
    "starts_a_router",
    "what_to_compare",
    "without_pins",
]


def recognises(command: Sequence[str]) -> bool:
    name = Path(command[0]).stem
    return name == "llama" or name.startswith("llama-server")


def answers_at(source: Source) -> bool:
    from pytest_specdec.engines.llamacpp.own.remote import is_llama_server

    return is_llama_server(source)


def open_engine(server: str | None, suite: Suite, place: Place) -> Engine:
    from pytest_specdec.engines.llamacpp.engine import LlamaCpp

    return LlamaCpp(server, suite, place)


def kind_of_model(model: str, folder: Path) -> str:
    from pytest_specdec.engines.llamacpp.models.header import kind_of_file
    from pytest_specdec.engines.llamacpp.models.source import ModelSource
    from pytest_specdec.suite.cells import ModelRef

    return kind_of_file(ModelSource(ModelRef(model, None), folder, None).fetch(Path).header)


def model_in_file(key: str, path: Path, name: str | None) -> str:
    from pytest_specdec.engines.llamacpp.own.preset import Preset
    from pytest_specdec.engines.llamacpp.own.swap import Swap

    return (Preset if key == "preset" else Swap)(path, name).name


def starts_a_router(command: Sequence[str]) -> bool:
    return Arguments(command).has(*ROUTER_FLAGS)


def builds_between(good: str, bad: str) -> list[str]:
    from pytest_specdec.engines.llamacpp.locate import numbered_builds

    return numbered_builds(good, bad)
