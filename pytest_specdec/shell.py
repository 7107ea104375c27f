"""Paths and commands as users see them. Reports get shared, so they say ~ for the home folder."""

import hashlib
import io
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

WINDOWS = sys.platform == "win32"
# GitHub's runner obeys these in a job's output: the first at the start of a line.
_RUNNER_COMMAND = re.compile(r"^(\s*)(?=::)|(##)(?=\[)", re.MULTILINE)
_PLAIN_IN_POWERSHELL = re.compile(r"-[\w-]*|[\w./\\][\w./\\:=+-]*")
_SPECIAL_IN_POWERSHELL = re.compile(r'[`$"“”„]')  # between double quotes


def write_utf8() -> None:
    """Windows gives a pipe or a file a code page, which has no α."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _home_pattern() -> str:
    """Windows takes any letter case and either slash, and JSON doubles a backslash."""
    home = Path.home()
    if home == home.parent:
        return "(?!)"  # the root is in every path, and names nobody
    if not WINDOWS:
        return re.escape(str(home))
    folders = re.split(r"[\\/]", str(home))
    return "(?i:" + r"[\\/]+".join(map(re.escape, folders)) + ")"


def without_home(text: str) -> str:
    home = _home_pattern()
    return re.sub(rf"{home}(?=[\\/])|(?<![\w.]){home}(?!\.?[\w-])", "~", text)


def short_path(word: str) -> str:
    return without_home(word) if re.match(rf"{_home_pattern()}([\\/]|$)", word) else word


def program_at(path: Path) -> Path | None:
    """On Windows, a program's extension may go untyped."""
    extensions = (".exe", ".bat", ".cmd", "") if WINDOWS else ("",)
    return next(filter(os.path.isfile, (Path(f"{path}{end}") for end in extensions)), None)


def find_program(name: str, folder: Path, search: str | None = None) -> str | None:
    """As a shell in `folder` would. `search` is its PATH, where that isn't ours."""
    if not os.path.dirname(name):  # noqa: PTH120  (a Path would drop the dot of ./name)
        return shutil.which(name, path=search)
    path = program_at(folder / Path(name).expanduser())
    return shutil.which(str(path)) if path else None


def command_line(words: Iterable[str]) -> str:
    """Quoted for this system's shell, which is PowerShell on Windows and sh elsewhere."""
    return " ".join(map(_for_powershell if WINDOWS else _for_sh, map(short_path, words)))


def _for_sh(word: str) -> str:
    if word.startswith("~/"):
        return f"~/{shlex.quote(word[2:])}"
    return word if word == "~" else shlex.quote(word)


def _for_powershell(word: str) -> str:
    return word if _PLAIN_IN_POWERSHELL.fullmatch(word) else _powershell_string(word)


def _powershell_string(word: str) -> str:
    """In double quotes, which cmd reads too."""
    escaped = _SPECIAL_IN_POWERSHELL.sub(r"`\g<0>", word)
    return '"' + re.sub(r"^~(?=[\\/]|$)", "$HOME", escaped) + '"'


def runnable_line(words: Sequence[str]) -> str:
    """A whole command, which may start with `env`, its -u NAME and its NAME=VALUE."""
    if not WINDOWS:
        return command_line(words)
    rest, statements = list(words[1:] if words[0] == "env" else words), []
    while rest[0] == "-u":
        statements.append(f"$env:{rest[1]}=$null")
        del rest[:2]
    while re.match(r"\w+=", rest[0]):
        name, _, value = rest.pop(0).partition("=")
        statements.append(f"$env:{name}={_powershell_string(short_path(value))}")
    line = command_line(rest)
    # Without &, a program in quotes is only a string.
    return "; ".join([*statements, f"& {line}" if line.startswith('"') else line])


def split_words(text: str) -> list[str]:
    """As a shell would, but a backslash stays: paths and patterns need it."""
    lexer = shlex.shlex(re.sub(r"\\\r?\n", " ", text), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    only_escapes_quotes = '\\"' in text and "\\" not in re.sub(r'\\["\\]', "", text)
    lexer.escape = "\\" if only_escapes_quotes else ""
    return list(lexer)


def slug(name: str) -> str:
    """A user's name as part of a file name."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip(".")[:80] or "_"


def folder_name(name: str) -> str:
    """A slug that keeps names of any script apart."""
    if name.isascii():
        return slug(name)
    readable = re.sub(r"[^\w.-]+", "_", name).strip(".")[:48]
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def printable(text: str) -> str:
    """Control characters as escapes, so that model output can't move the cursor."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def inert(text: str) -> str:
    """For a terminal or a CI log, where it must stay text."""
    return _RUNNER_COMMAND.sub(r"\1\2\\", printable(text))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
