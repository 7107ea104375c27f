"""A command as its owner keeps it, with what its proxy does to a request, and small edits to it."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.shared.commands import (
    words_and_variables,
)
from pytest_specdec.errors import WhichModelError, remedy
from pytest_specdec.machine.process import PORT
from pytest_specdec.records import Finding
from pytest_specdec.shell import command_line

# In order. None takes a key out, a.b is a key in another, and a? is set only if it is missing.
Filters = dict[str, Any]
Changes = Mapping[str, str | None]  # a flag, and its new value or None to take it out
ASK_IT = "Start the server as you always do, and take it from there: `specdec check --running`."
UNNAMED = "server"  # a target's name when the user gave none


def filters_of(stripped: Iterable[str], *stages: Mapping[str, Any]) -> Filters:
    """A later stage overrides an earlier one."""
    filters: Filters = dict.fromkeys(stripped)
    for stage in stages:
        for key, value in stage.items():
            if key not in filters or not key.endswith("?"):
                filters.pop(key, None)
                filters[key] = value
    return {key: value for key, value in filters.items() if key.rstrip("?") != "model"}


def filtered(body: Mapping[str, Any], filters: Filters) -> dict[str, Any]:
    result = {key: value for key, value in body.items() if value is not None}
    for key, value in filters.items():
        result = _with(result, key.rstrip("?").split("."), value, forced=not key.endswith("?"))
    return result


def _with(table: dict[str, Any], path: list[str], value: Any, forced: bool) -> dict[str, Any]:
    key, *deeper = path
    if deeper:
        inner = table[key] if isinstance(table.get(key), dict) else {}
        value = _with(inner, deeper, value, forced) or None
    elif key in table and not forced:
        return table
    if value is None:
        return {other: kept for other, kept in table.items() if other != key}
    return table | {key: value}


@dataclass(frozen=True, kw_only=True)
class Typed:
    words: list[str] = field(repr=False)  # the program first
    env: dict[str, str] = field(default_factory=dict, repr=False)  # that it sets itself
    findings: list[Finding] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    filters: Filters = field(default_factory=dict)
    diff: Callable[[Changes], str] | None = None  # where it is kept in a file
    found_in: str | None = None  # the script or other file that `words` were taken from
    folder: Path | None = None  # that it runs in, if it sets one

    @property
    def has_port(self) -> bool:
        return any(PORT in word for word in [*self.words, *self.env.values()])

    def filtered(self, body: dict[str, Any]) -> dict[str, Any]:
        return filtered(body, self.filters)


def typed_command(command: Sequence[str]) -> Typed:
    words, env = words_and_variables(command)
    return Typed(words=words, env=env)


def edited(given: Arguments, changes: Changes) -> list[str]:
    """Each flag keeps its place and its spelling. New ones come last."""
    replaced, added = dict[int, tuple[str, ...]](), []
    for flag, value in changes.items():
        found = given.named(flag)
        replaced |= {id(item): () for item in found}
        if found and value is not None:
            replaced[id(found[0])] = (found[0].words[0], value)
        elif value is not None:
            added += [flag, value]
    return [*(w for item in given.items for w in replaced.get(id(item), item.words)), *added]


def diff_of(before: Iterable[str], after: Iterable[str], name: str, section: str) -> str:
    """The changed lines alone, since any other may hold a key."""
    lines = difflib.unified_diff(list(before), list(after), name, name, n=0, lineterm="")
    return "\n".join(f"{line} {section}" if line.startswith("@@") else line for line in lines)


def diff_of_flags(given: Arguments, place: str, changes: Changes) -> str:
    """For a file whose form we don't write: the settings to take out, and those to put in."""
    before, after = [], []
    for flag, value in changes.items():
        option, found = given.help.options.get(flag), given.named(flag)
        variable = option.variable if option else None
        before += [command_line(item.words) for item in found]
        if variable and variable in given.env:
            before.append(f"{variable}={given.env[variable]}")
        if value is not None and variable in given.env and not found:
            after.append(f"{variable}={value}")
        elif value is not None:
            after.append(command_line([found[0].words[0] if found else flag, value]))
    lines = [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    return "\n".join([f"--- {place}", f"+++ {place}", *lines])


def chosen_name(wanted: str | None, known: Mapping[str, str], path: Path) -> str:
    """`known` maps each name and alias to its model."""
    alike = {model for name, model in known.items() if name.lower() == (wanted or name).lower()}
    if wanted == UNNAMED and wanted not in known:
        wanted, alike = None, set(known.values())
    if wanted in known or len(alike) == 1:
        return known[str(wanted)] if wanted in known else alike.pop()
    problem = f"has no model {wanted!r}" if wanted else remedy("needs --model", "needs `model`")
    message = f"{path} {problem}. It has: {', '.join(known) or 'no models'}."
    raise WhichModelError(message, list(dict.fromkeys(known.values())))
