"""A server's command as its owner wrote it, and the files that it reads and would write."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_specdec.errors import SuiteError
from pytest_specdec.known import Known, flag_in

MAX_FILE_BYTES = 2**20
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELL_ONLY = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")


def words_and_variables(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Variables in front of the program are set, as a shell or `env` would."""
    words, env = list(command), {}
    if len(words) > 1 and Path(words[0]).name == "env" and "=" in words[1]:
        del words[0]
    while words and (match := ASSIGNMENT.fullmatch(words[0])):
        env[match[1]] = match[2]
        del words[0]
    if not words or words[0].startswith("-"):
        raise SuiteError("The command has no program. Start it with the server's name or path.")
    if word := next(filter(_SHELL_ONLY.fullmatch, words), None):
        raise SuiteError(
            f"The command has {word!r} in it, and never goes through a shell. Leave that part "
            "out, or put it in a script that takes the server's arguments."
        )
    homes = ("~/", f"~{os.sep}")
    return [str(Path(w).expanduser()) if w[:2] in homes else w for w in words], env


def text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SuiteError(f"{path} is over the limit of 1 MiB. Check that it is the right file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SuiteError(f"Can't read {path}: {error.strerror}. Check its path.") from error
    except UnicodeDecodeError as error:
        raise SuiteError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class Outputs:
    """No measurement needs them, so a server that we launch goes without."""

    flags: tuple[str, ...]  # each takes one value
    variables: tuple[str, ...]

    @classmethod
    def of(cls, *servers: Known) -> "Outputs":
        return cls(
            tuple(flag for server in servers for flag in server.writing_flags),
            tuple(name for server in servers for name in server.writing_variables),
        )

    def out_of_command(self, command: Sequence[str]) -> list[str]:
        """Each time that it comes, since a log is emptied as soon as its flag is read."""
        kept, words = [], iter(without_variables(command, set(self.variables)))
        for word in words:
            if flag_in(word) in self.flags:
                if "=" not in word:
                    next(words, None)
            elif word.partition("=")[0] not in self.variables:
                kept.append(word)
        return kept

    def out_of_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environment.items() if name not in self.variables}


def without_variables(words: Sequence[str], names: set[str]) -> list[str]:
    kept: list[str] = []
    for word in words:
        attached = re.match(r"(?:--env=|-e=?)(\w+)", word)
        if kept[-1:] in (["-e"], ["--env"]) and word.partition("=")[0] in names:
            kept.pop()
        elif not (attached and attached[1] in names):
            kept.append(word)
    return kept
