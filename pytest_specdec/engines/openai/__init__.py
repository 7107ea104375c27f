"""Any server with OpenAI's chat route, known by its streamed text and token count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_specdec.engines.openai.dialects import KNOWN, dialect_of

if TYPE_CHECKING:
    from pytest_specdec.engine import Engine, Place
    from pytest_specdec.suite import Suite


__all__ = ["KNOWN", "open_engine", "recognises"]


def recognises(command: Sequence[str]) -> bool:
    return dialect_of(command) is not None


def open_engine(server: str | None, suite: Suite, place: Place) -> Engine:
    from pytest_specdec.engines.openai.engine import Compatible

    return Compatible(server, suite, place)
