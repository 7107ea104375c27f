"""Paths and commands as users see them. Reports get shared, so they say ~ for the home folder."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path


def without_home(text: str) -> str:
    home = Path.home()
    return text.replace(f"{home}/", "~/") if home != home.parent else text


def short_path(word: str) -> str:
    return without_home(word) if word.startswith(f"{Path.home()}/") else word


def command_line(words: Iterable[str]) -> str:
    quoted = (
        f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)
        for word in map(short_path, words)
    )
    return " ".join(quoted)


def slug(name: str) -> str:
    """A user's name as part of a file name."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip(".")[:80] or "_"
