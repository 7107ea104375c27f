"""A server's command as it is typed, and without the speculation that its dialect names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from pytest_specdec.engines.openai.dialects import Dialect, dialect_of
from pytest_specdec.engines.shared.commands import words_and_variables
from pytest_specdec.engines.shared.python_server import settings_in
from pytest_specdec.errors import SuiteError
from pytest_specdec.known import fits
from pytest_specdec.machine.process import PORT
from pytest_specdec.masking import hidden
from pytest_specdec.records import Finding

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[str] = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    dialect: Dialect | None
    settings: dict[str, Any] | None = field(default=None, repr=False)  # of its YAML file

    @classmethod
    def typed(cls, command: Sequence[str], folder: Path) -> "Command":
        words, variables = words_and_variables(command)
        typed = cls(words=words, variables=variables, dialect=dialect_of(words))
        if not (typed.dialect or typed.has_port):
            raise SuiteError(
                f"We don't know how {hidden(words)[0]} is told its port. Write {PORT} in its "
                "place, in a command that you type out."
            )
        file = typed.dialect and next(iter(typed.given(typed.dialect.config).values()), None)
        return replace(typed, settings=settings_in(folder / file)) if file else typed

    @property
    def has_port(self) -> bool:
        return any(PORT in word for word in [*self.words, *self.variables.values()])

    def given(self, names: str) -> dict[str, Any]:
        """The flags and the settings that fit the pattern, with their values."""
        named = (own for own in _flags(self.words) if own[0].startswith("-"))
        flags = {_name(own[0]): _value(own) for own in named}
        settings = {_name(str(key)): value for key, value in (self.settings or {}).items()}
        return {name: own for name, own in (settings | flags).items() if fits(names, name)}

    def without(self, names: str) -> "Command":
        kept = (w for w in _flags(self.words) if not (w[0][:1] == "-" and fits(names, _name(w[0]))))
        settings = self.settings and {
            key: value for key, value in self.settings.items() if not fits(names, _name(str(key)))
        }
        return replace(self, words=[*chain(*kept)], settings=settings)

    def lossy_by_design(self) -> Iterator[Finding]:
        for name, value in self.given(self.dialect.lossy).items() if self.dialect else ():
            if not fits(r"1(\.0*)?", str(value)):
                text = f"{name} accepts drafts that the target rejects, which changes the output."
                yield Finding("lossy-by-design", f"{text} Take it out.", fails=True)

    def runnable(self, settings_file: Path) -> list[str]:
        """On a free loopback port, and with what makes it publish its counts."""
        if not (dialect := self.dialect):
            return self.words
        address = [] if self.has_port else ["--host", "127.0.0.1", "--port", PORT]
        unwanted = "|".join(
            [dialect.writers, dialect.config, *(["host", "port"] if address else [])]
        )
        command = self.without(unwanted)
        words = [*command.words, *address, *dialect.flags]
        if command.settings is not None:
            settings_file.write_text(
                yaml.safe_dump({**command.settings, **dialect.settings}), "utf-8"
            )
            flags = (own[0] for own in _flags(self.words) if fits(dialect.config, _name(own[0])))
            words += [next(flags).partition("=")[0], str(settings_file)]
        return words


def _flags(words: Sequence[str]) -> list[list[str]]:
    """Each flag with the word after it, if that is its value. Any other word stands alone."""
    found: list[list[str]] = []
    for word in words:
        last = found[-1] if found else [""]
        awaits = len(last) == 1 and _FLAG.fullmatch(last[0]) and "=" not in last[0]
        if awaits and not _FLAG.fullmatch(word):
            last.append(word)
        else:
            found.append([word])
    return found


def _name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("_", "-")


def _value(flag_and_value: list[str]) -> str:
    """A switch gives itself."""
    return flag_and_value[0].partition("=")[2] or flag_and_value[-1]
