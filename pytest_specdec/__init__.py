"""Measure speculative decoding in llama.cpp, as pytest tests or from Python."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_specdec.api import Results, load, run
    from pytest_specdec.errors import SpecdecError

__all__ = ["Results", "SpecdecError", "load", "run"]


def __getattr__(name: str) -> object:
    """The package is imported in every pytest run, and pandas shouldn't be."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_specdec import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
