"""Take the words that `masking` hides out of what a server prints."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from pytest_specdec import masking
from pytest_specdec.known import fits
from pytest_specdec.shell import without_home

_SHORTEST_WORD, _SHORTEST_PART = 4, 8  # shorter ones would match ordinary words of a log
_BETWEEN_PARTS = re.compile(r"""[\s,:=/?&@"']+""")
_TRACED_COMMAND = re.compile(r"^(\++ )(.*)", re.MULTILINE)  # as `sh -x` prints it
_VARIABLE = re.compile(r"""(?<![^\s"'])([A-Z][A-Z\d_]+)=("[^"\n]*"|'[^'\n]*'|\S+)""")


class Secrets:
    """The values that a server was given, to ask it with and to take out of what it prints."""

    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        typed: Mapping[str, str] | None = None,
        folder: Path = Path(),
        key_variable: str = masking.API_KEY,
    ) -> None:
        found: list[tuple[str, str]] = []

        def collect(variable: str, value: str) -> str:
            found.append((variable, value))
            return masking.HIDDEN

        typed = typed or {}
        inherited: set[str] = set()  # any value in the user's environment may be a secret
        for name, value in {**environment, **typed}.items():
            if name in typed or masking.is_credential(name) or masking.matters(name):
                masking.shown_value(name, value, collect)
            elif len(value) >= _SHORTEST_PART and not os.path.exists(value):  # noqa: PTH110
                inherited.add(value)
        shown = " ".join(masking.masked(words, collect))
        for name, path in [*environment.items(), *pairwise(words)]:
            if any(fits(known.key_files, name) for known in masking.servers()):
                found += [(masking.API_KEY, key) for key in _keys_in(folder / path)]
        api_keys = [value for name, value in found if name == key_variable]
        self.api_key = api_keys[-1] if api_keys else None  # a flag comes after its variable
        if self.api_key and key_variable == masking.API_KEY:  # which may list several
            self.api_key = self.api_key.split(",")[0].strip()

        values = {own for _, value in found for own in _with_its_parts(value)}
        values |= {value for value in inherited if value not in shown}
        values |= {f"****{key[-4:]}" for key in api_keys}  # as a server logs the end of its key
        self._patterns = [_pattern(value) for value in sorted(values, key=len, reverse=True)]

    def scrubbed(self, text: str) -> str:
        """For a log, in which a script may also print commands and variables of its own."""
        text = _TRACED_COMMAND.sub(lambda line: line[1] + masking.shown_script(line[2]), text)
        text = _VARIABLE.sub(lambda own: f"{own[1]}={masking.shown_value(own[1], own[2])}", text)
        return self.without_values(text)

    def without_values(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub(masking.HIDDEN, text)
        return without_home(masking.shown_urls(text))


def _with_its_parts(value: str) -> list[str]:
    """A script may print only the key of a header or a URL."""
    listed = [own for own in (value, *value.split(",")) if len(own) >= _SHORTEST_WORD]
    return listed + [part for part in _BETWEEN_PARTS.split(value) if len(part) >= _SHORTEST_PART]


def _pattern(value: str) -> re.Pattern[str]:
    """A short value counts only as a whole word."""
    text = re.escape(value)
    return re.compile(text if len(value) >= _SHORTEST_PART else rf"(?<!\w){text}(?!\w)")


def _keys_in(path: Path) -> list[str]:
    with suppress(OSError, ValueError):  # the server says so when it starts
        return [line for line in path.read_text("utf-8").splitlines() if line and line[0] != "#"]
    return []
