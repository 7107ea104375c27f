"""vLLM: its command, routes and counters. What is assumed here is what 0.36.0 does.

Every command is offered to `recognises`, so the rest is imported on use.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_specdec.engines.vllm.arguments import KNOWN as KNOWN
from pytest_specdec.engines.vllm.arguments import Arguments, program_length

if TYPE_CHECKING:
    from pytest_specdec.engine import Engine, Place
    from pytest_specdec.suite import Suite
    from pytest_specdec.suite.cells import Source
    from pytest_specdec.suite.grid import Meaning


def recognises(command: Sequence[str]) -> bool:
    return program_length(command) > 0


def answers_at(source: Source) -> bool:
    from pytest_specdec.engines.vllm.remote import is_vllm

    return is_vllm(source)


def open_engine(server: str | None, suite: Suite, place: Place) -> Engine:
    from pytest_specdec.engines.vllm.engine import Vllm

    return Vllm(server, suite, place)


def meaning_of(args: Sequence[str]) -> Meaning:
    from pytest_specdec.suite.grid import Meaning

    return Meaning(of_target=tuple(Arguments.of(args).plain().words), rest=tuple(args))


def kind_of_model(model: str, folder: Path) -> str:
    from pytest_specdec.engines.vllm.drafting import Checkpoint

    return Checkpoint.at(model.removeprefix("hf:"), folder).method or "draft-model"
