"""A model's entry in llama-swap's configuration."""

import os
import re
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.own.typed import (
    MAX_FILE_BYTES,
    Changes,
    Typed,
    chosen_name,
    diff_of,
    text_of,
    typed_command,
)
from pytest_specdec.errors import SuiteError
from pytest_specdec.shell import command_line

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_DEEPEST = 20
_VALUE = r"""(?:[ \t]+("[^"]*"|'[^']*'|[^\s\\-]\S*))?"""


class Swap:
    def __init__(self, path: Path, name: str | None) -> None:
        self._path, self._text = path, text_of(path)
        try:
            whole = yaml.safe_load(self._text)
            models = {str(key): dict(entry) for key, entry in whole["models"].items()}
            known = {
                str(a): key for key, entry in models.items() for a in entry.get("aliases") or ()
            }
            self._name = chosen_name(name, {key: key for key in models} | known, path)
            self._entry = models[self._name]
            self._macros = {**(whole.get("macros") or {}), **(self._entry.get("macros") or {})}
            self._macros |= {"MODEL_ID": self._name, "PORT": "{port}", "PID": "{pid}"}
            self._cmd = self._entry["cmd"].rstrip()
        except (yaml.YAMLError, RecursionError) as error:
            problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            raise SuiteError(f"{path} is not valid YAML: {problem:.200}. Mend it there.") from error
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise SuiteError(
                f"{path} isn't a llama-swap file: it needs `models`, each with a `cmd` of text."
            ) from error

    def typed(self, flags: Help | None = None) -> Typed:
        try:
            command = typed_command(tuple(self._words(self._cmd)))
            pairs = (self._expanded(line).partition("=") for line in self._entry.get("env") or ())
            filters = self._entry.get("filters") or {}
            stripped = self._expanded(filters.get("stripParams", filters.get("strip_params", "")))
            stop = self._words(self._entry.get("cmdStop", ""))
            return replace(
                command,
                env={name: value for name, _, value in pairs} | command.env,
                # One that names no port and no process would stop the user's real server.
                stop=stop if any("{port}" in word or "{pid}" in word for word in stop) else [],
                filters=dict.fromkeys(map(str.strip, stripped.split(",")))
                | {k: self._value(v) for k, v in (filters.get("setParams") or {}).items()},
                diff=partial(self._diff, flags or Help()),
            )
        except (TypeError, AttributeError, ValueError) as error:
            raise SuiteError(f"{self._path}, model {self._name}: {error}. Mend it.") from error

    def _value(self, value: Any) -> Any:
        whole = isinstance(value, str) and _MACRO.fullmatch(value)
        return self._macros.get(whole[1], value) if whole else value

    def _words(self, text: str) -> list[str]:
        lines = (line.strip() for line in self._expanded(text).split("\n"))
        kept = (line.removesuffix("\\") for line in lines if not line.startswith("#"))
        return shlex.split(" ".join(kept), posix=os.name != "nt")

    def _expanded(self, text: str, keep: tuple[str, ...] = (), depth: int = 0) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name in keep or (keep and name.startswith("env.")):
                return match[0]
            if name.startswith("env.") and name[4:] in os.environ:
                return os.environ[name[4:]]
            if name not in self._macros:
                remedy = "Set that variable" if name.startswith("env.") else "Add it to `macros`"
                raise SuiteError(f"{self._path}: {match[0]} has no value. {remedy}.")
            own = self._macros[name]
            found = self._expanded(
                str(own).lower() if isinstance(own, bool) else str(own), keep, depth + 1
            )
            if len(found) > MAX_FILE_BYTES // 16:
                raise SuiteError(
                    f"{self._path}: {match[0]} is over the limit of 64 kB. Shorten it."
                )
            return found

        if depth > _DEEPEST:
            raise SuiteError(f"{self._path}: a macro uses itself. Check `macros`.")
        return _MACRO.sub(value, text if keep else re.sub(r"(?m)^\s*#.*$", "", text))

    def _diff(self, flags: Help, changes: Changes) -> str:
        def pattern(flag: str) -> re.Pattern[str]:
            names = "|".join(map(re.escape, flags.aliases(flag)))
            return re.compile(rf"(?m)^\s*#.*$|(?<!\S)({names})(?!\S){_VALUE} ?")

        def count(text: str) -> int:
            return sum(bool(m[1]) for flag in changes for m in pattern(flag).finditer(text))

        # A flag that comes from a macro can be changed for this model only by writing it out.
        written_out = self._expanded(self._cmd, keep=("PORT", "MODEL_ID"))
        text, added = written_out if count(written_out) > count(self._cmd) else self._cmd, []
        for flag, value in changes.items():
            found = [match for match in pattern(flag).finditer(text) if match[1]]
            for match in reversed(found):
                kept = match is found[0] and value is not None
                new = f"{command_line([match[1], str(value)])} " * kept
                text = text[: match.start()] + new + text[match.end() :]
            added += [flag, value] if value is not None and not found else []
        variables = {flags.options[f].variable for f in changes if f in flags.options}
        env = [str(line) for line in self._entry.get("env") or ()]
        after = [*text.split("\n"), command_line(added)]
        return diff_of(
            self._as_yaml(self._cmd.split("\n"), env),
            self._as_yaml(after, [line for line in env if line.partition("=")[0] not in variables]),
            self._path.name,
        )

    def _as_yaml(self, cmd: list[str], env: list[str]) -> list[str]:
        lines = [
            f"  {self._name}:",
            "    cmd: |",
            *(f"      {line.rstrip()}" for line in cmd if line.strip()),
        ]
        return [*lines, *["    env:"] * bool(env), *(f"      - {line}" for line in env)]
