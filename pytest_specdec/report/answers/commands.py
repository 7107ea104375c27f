"""The command to run next, made from the one that was run."""

import math
from collections.abc import Sequence
from itertools import pairwise

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.records import Asked
from pytest_specdec.shell import command_line, split_words

_SOURCES = ("--running", "--preset", "--llama-swap", "--url")
_OF_THE_SERVER = (
    *_SOURCES,
    "--model",
    "--baseline-url",
    "--baseline-command",
    "--server",
)
_OF_THE_TRAFFIC = ("--prompts", "--max-tokens")
_USUAL_PORT = "8080"
_USUAL_BUDGET_S = 180
_LONGER = 3  # times the budget


def _line(verb: str, options: list[list[str]], commands: Sequence[str]) -> str:
    # A key is hidden, and the server's variable serves as well.
    kept = (option for option in options if option[:1] != ["--api-key"])
    words = ["specdec", verb, *(word for option in kept for word in option)]
    return " -- ".join([command_line(words), *commands])


def again(asked: Asked, *changed: str, verb: str | None = None) -> str | None:
    """The same run, with one option and its value changed. `verb` stands in for pytest."""
    if not (verb := asked.verb or verb) or not (asked.options or asked.commands or asked.verb):
        return None
    kept = [option for option in asked.options if option[0] not in changed[:1]]
    return _line(verb, [*kept, list(changed)], [*map(command_line, asked.commands)])


def for_longer(asked: Asked, verb: str | None = None) -> str | None:
    minutes = math.ceil(_LONGER * (asked.budget or _USUAL_BUDGET_S) / 60)
    return again(asked, "--budget", f"{minutes}m", verb=verb)


def on_the_same_server(verb: str, asked: Asked, command: str | None, *added: str) -> str | None:
    """Another subcommand. The server's `command` is for a run that didn't name its own."""
    if (asked.value("--url") or asked.value("--baseline-command")) and verb == "tune":
        return None
    commands = [*map(command_line, asked.commands)]
    if not (commands or any(map(asked.value, _SOURCES))):
        return _line(verb, [list(added)], [command]) if command else None
    kept = [option for option in asked.options if option[0] in _OF_THE_SERVER + _OF_THE_TRAFFIC]
    return _line(verb, [*kept, list(added)], commands)


def bisecting(asked: Asked, cell: str) -> str | None:
    """Only a suite can be bisected, between two builds that are named as conda:9222 is."""
    old, new = asked.value("--against") or "", asked.value("--server") or ""
    is_own = asked.commands or any(map(asked.value, _SOURCES))
    (source, _, number), (other, _, _) = old.partition(":"), new.partition(":")
    ends_are_numbered = number[-1:].isdigit() and new[-1:].isdigit()
    if is_own or source != other or len(source) < 2 or not ends_are_numbered:
        return None
    kept = [option for option in asked.options if option[0] in ("--suite", "--data")]
    return _line("bisect", [*kept, ["-k", cell, old, new]], [])


def saving_a_baseline(asked: Asked) -> str:
    return _line("baseline", [[asked.folder or "."]], [])


def in_the_folder(asked: Asked, command: str) -> str:
    return f"(cd {command_line([asked.folder])} && {command})" if asked.folder else command


def command_to_paste(cell: CellResult) -> str | None:
    return (cell.config.to_paste or None) if cell.config else None


def diff_of_file(cell: CellResult) -> str | None:
    """The change that gives this cell, where the user keeps their command in a file."""
    diff = cell.config.diff if cell.config else None
    return diff if diff and diff.startswith("---") else None


def recording(cell: CellResult) -> str:
    words = split_words(command_to_paste(cell) or "")
    port = dict(pairwise(words)).get("--port", "")
    return f"specdec record --upstream http://127.0.0.1:{port if port.isdigit() else _USUAL_PORT}"
