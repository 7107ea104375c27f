"""A model's entry in llama-swap's configuration."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import yaml

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.own.typed import (
    Changes,
    Filters,
    Typed,
    chosen_name,
    diff_of,
    diff_of_flags,
    filters_of,
    typed_command,
)
from pytest_specdec.engines.shared.commands import (
    MAX_FILE_BYTES,
    text_of,
)
from pytest_specdec.errors import SuiteError
from pytest_specdec.shell import WINDOWS, command_line

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_DEEPEST = 20
_VALUE = r"""(?:[ \t]+("[^"]*"|'[^']*'|[^\s\\-]\S*))?"""


@dataclass
class _File:
    models: dict[str, dict[str, Any]]
    macros: dict[str, Any]
    known: dict[str, str] | None = None  # each name and alias, with its model


class Swap:
    def __init__(self, path: Path, name: str | None) -> None:
        self._path = path
        try:
            file = _read(path, text_of(path), frozenset(os.environ.items()))
            self._shared_macros = file.macros
            known = file.known or self._names_in(file)
            chosen = known[name] if name in known else chosen_name(name, known, path)
            self._enter(chosen, file.models[chosen])
            # Its filters depend on the name that it is asked by.
            alike = (own for own in known if own.lower() == str(name).lower())
            self._asked = str(name) if name in known else next(alike, chosen)
            self._cmd = _without_comments(self._entry["cmd"]).rstrip()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            _refuse_no_break_spaces(path)
            raise SuiteError(
                f"{path} isn't a llama-swap file: it needs `models`, each with a `cmd` of text. "
                "A compose file is given as a command: -- docker compose -f FILE up."
            ) from error

    def _names_in(self, file: _File) -> dict[str, str]:
        known = {key: key for key in file.models}
        for key, entry in file.models.items():
            self._enter(key, entry)
            known |= dict.fromkeys(self._aliases(), key)
        file.known = known
        return known

    def _enter(self, name: str, entry: dict[str, Any]) -> None:
        """Macros are read as that model has them."""
        self.name, self._entry = name, entry
        self._macros = self._shared_macros | (entry.get("macros") or {})
        self._macros |= {"MODEL_ID": name, "PORT": "{port}", "PID": "{pid}"}

    def _aliases(self) -> list[str]:
        by_id = (self._entry.get("filters") or {}).get("setParamsByID") or {}
        found = []
        for alias in (*(self._entry.get("aliases") or ()), *by_id):
            with suppress(SuiteError):  # another model's mistake doesn't stop this one
                found.append(self._expanded(str(alias)))
        return [alias for alias in found if alias != self.name]

    def typed(self, flags: Help | None = None) -> Typed:
        try:
            command = typed_command(tuple(self._words(self._cmd)))
            pairs = (self._expanded(line).partition("=") for line in self._entry.get("env") or ())
            stop = self._words(self._entry.get("cmdStop", ""))
            return replace(
                command,
                env={name: value for name, _, value in pairs} | command.env,
                # One that names no port and no process would stop the user's real server.
                stop=stop if any("{port}" in word or "{pid}" in word for word in stop) else [],
                filters=self._filters(),
                diff=partial(self._diff, flags or Help()),
            )
        except (TypeError, AttributeError, ValueError) as error:
            raise SuiteError(f"{self._path}, model {self.name}: {error}. Mend it.") from error

    def _filters(self) -> Filters:
        filters = self._entry.get("filters") or {}
        stripped = self._expanded(filters.get("stripParams", filters.get("strip_params", "")))
        by_id = {self._expanded(str(k)): v for k, v in (filters.get("setParamsByID") or {}).items()}
        stages = (filters.get("setParams"), by_id.get(self._asked))
        return filters_of(
            map(str.strip, stripped.split(",")), *(self._value(own or {}) for own in stages)
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): self._value(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner) for inner in value]
        if not isinstance(value, str):
            return value
        text = self._expanded(value)  # which refuses a macro that uses itself
        while isinstance(value, str) and (whole := _MACRO.fullmatch(value)):
            value = self._macros.get(whole[1], text)  # a macro alone keeps its type
        return text if isinstance(value, str) else value

    def _words(self, text: str) -> list[str]:
        lines = self._expanded(_without_comments(text)).split("\n")
        joined = " ".join(line.strip().removesuffix("\\") for line in lines)
        if WINDOWS:  # a backslash stays, except before a quote
            joined = re.sub(r'\\(?!")', r"\\\\", joined)
        lexer = shlex.shlex(joined, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a web page may have it
        lexer.quotes = '"' if WINDOWS else lexer.quotes
        return list(lexer)

    def _expanded(self, text: str, keep: tuple[str, ...] = ()) -> str:
        """A level at a time, so that its size is known before it is built."""

        def value(match: re.Match[str]) -> str:
            is_kept = match[1] in keep or (keep and match[1].startswith("env."))
            return match[0] if is_kept else self._macro(match[1])

        for _ in range(_DEEPEST):
            if sum(len(value(match)) for match in _MACRO.finditer(text)) > MAX_FILE_BYTES // 4:
                raise SuiteError(
                    f"{self._path}: its macros expand to over the limit of 256 kB. Nest fewer."
                )
            before, text = text, _MACRO.sub(value, text)
            if text == before and (keep or not _MACRO.search(text)):
                return text
        raise SuiteError(f"{self._path}: a macro uses itself. Check `macros`.")

    def _macro(self, name: str) -> str:
        if name.startswith("env.") and name[4:] in os.environ:
            return os.environ[name[4:]]
        if name not in self._macros:
            remedy = "Set that variable" if name.startswith("env.") else "Add it to `macros`"
            raise SuiteError(f"{self._path}: ${{{name}}} has no value. {remedy}.")
        return _as_text(self._macros[name])

    def _diff(self, flags: Help, changes: Changes) -> str:
        """Of the file's own lines, so that `patch` takes it."""

        def pattern(flag: str) -> re.Pattern[str]:
            names = "|".join(map(re.escape, flags.aliases(flag)))
            return re.compile(rf"(?<!\S)({names})(?!\S){_VALUE} ?")

        # A comment may hold a key.
        before = [_without_comments(line).rstrip() for line in text_of(self._path).split("\n")]
        lines, left = [[line] for line in before], dict(changes)
        cmd, env = (_node_at(self._path, "models", self.name, key) for key in ("cmd", "env"))
        span = (
            range(cmd.start_mark.line, cmd.end_mark.line + bool(cmd.end_mark.column)) if cmd else ()
        )
        rows = [at for at in span if before[at]]
        variables = {flags.options[flag].variable for flag in changes if flag in flags.options}
        unset = [
            own for own in (env.value if env else ()) if str(own.value).split("=")[0] in variables
        ]
        is_quoted = getattr(cmd, "style", "'") in ("'", '"')
        if is_quoted or (unset and getattr(env, "flow_style", False)):  # we don't write those
            given = Arguments(self._words(self._cmd), flags, self.typed().env)
            return diff_of_flags(given, f"{self._path.name}, {self.name}", changes)
        for at in rows:
            # A flag that comes from a macro can be changed for this model only by writing it out.
            written_out = re.sub(
                r"\s*\n\s*", " ", self._expanded(before[at], keep=("PORT", "MODEL_ID"))
            )
            there = [flag for flag in changes if pattern(flag).search(written_out)]
            if not all(pattern(flag).search(before[at]) for flag in there):
                lines[at] = [written_out]
            for flag in there:
                value = left.pop(flag, None)
                if not pattern(flag).search(lines[at][0]):  # it went under another of its names
                    continue
                start, name, _, rest = pattern(flag).split(lines[at][0], 1)
                new = "" if value is None else f"{command_line([name, value])} "
                lines[at] = [(start + new + pattern(flag).sub("", rest)).rstrip()]
        if added := [word for pair in left.items() if pair[1] is not None for word in pair]:
            indent = re.split(r"\S", before[rows[-1]])[0] + "  " * (len(rows) == 1)
            lines[rows[-1]].append(indent + command_line(map(str, added)))
        for item in unset:
            lines[item.start_mark.line] = []
        after = (line for own in lines for line in own)
        return diff_of(before, after, self._path.name, f"{self.name}:")


@lru_cache(maxsize=4)
def _read(path: Path, text: str, variables: frozenset[tuple[str, str]]) -> _File:
    """Once for all its models, until its text changes, or the variables that an alias may use."""
    whole = _loaded(path, text)
    models = {str(key): dict(entry) for key, entry in whole["models"].items()}
    return _File(models, dict(whole.get("macros") or {}))


def _node_at(path: Path, *keys: str) -> yaml.Node | None:
    node: yaml.Node | None = yaml.compose(text_of(path), yaml.SafeLoader)
    for key in keys:
        node = next((own for name, own in node.value if name.value == key), None) if node else None
    return node


def _loaded(path: Path, text: str) -> Any:
    @cache
    def size(node: yaml.Node | None) -> int:
        """In characters, with each alias written out."""
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(key) + size(value) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return 1 + sum(map(size, node.value))
        return 1 + len(node.value) if node else 0

    try:
        if size(yaml.compose(text, yaml.SafeLoader)) > 4 * MAX_FILE_BYTES:
            raise SuiteError(f"{path}: its aliases expand to over the limit of 4 MiB. Nest fewer.")
        return yaml.safe_load(text)
    except RecursionError:
        raise SuiteError(f"{path} nests too deeply, or an alias holds itself. Mend it.") from None
    except yaml.YAMLError as error:
        _refuse_no_break_spaces(path)
        # The parser's own words quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise SuiteError(f"{path} is not valid YAML{place}. Mend it there.") from None


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else _without_comments(str(value))


@lru_cache
def _without_comments(text: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", text)


def _refuse_no_break_spaces(path: Path) -> None:
    for number, line in enumerate(text_of(path).split("\n"), 1):
        if re.match("(\\s*|[^:]*:)\N{NO-BREAK SPACE}", line):
            raise SuiteError(
                f"{path}, line {number} has a no-break space, as text from a web page may. "
                "Type a plain space in its place."
            )
