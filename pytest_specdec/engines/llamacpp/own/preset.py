"""llama-server's presets.ini, read by the rules of its own parser."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from pytest_specdec.engines.llamacpp.arguments import TARGET_FLAGS, Arguments
from pytest_specdec.engines.llamacpp.help_text import Help, Option
from pytest_specdec.engines.llamacpp.own.typed import Changes, Typed, chosen_name, diff_of
from pytest_specdec.engines.shared.commands import (
    text_of,
)
from pytest_specdec.errors import SuiteError
from pytest_specdec.records import Finding

_SECTION = re.compile(r"\[\s*([^\]]+?)\s*\]\s*([;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)\s*=\s*(.*?)\s*([;#].*)?")
_COMMENT = re.compile(r"\s*[;#].*")
_FOR_THE_ROUTER = ("version", "load-on-startup", "stop-timeout")
_ALIAS_KEYS = ("a", "alias", "LLAMA_ARG_ALIAS")
_NOT_PASSED_ON = re.compile(r"--(host|port|ssl-.*|(no-)?models-.*)")
_TYPO = 0.9  # how like a flag's name a key must be
_OFF = ("off", "disabled", "false", "0")


@dataclass(frozen=True)
class _Setting:
    line: int  # from 0
    key: str
    value: str


class Preset:
    def __init__(self, path: Path, name: str | None, listed: Mapping[str, list[str]] = {}) -> None:
        """`listed` are the router's other models, each with the flags that name its files."""
        self._path, self._lines = path, text_of(path).split("\n")
        self._sections: dict[str, list[_Setting]] = {}
        self._headers: dict[str, int] = {}
        self._repeated: list[str] = []
        self._read()
        models = [n for n, own in self._sections.items() if n != "*" and (own or n != "default")]
        aliases = {alias: model for model in models for alias in self._aliases(model)}
        known = {model: model for model in [*models, *listed]}
        self.name = chosen_name(
            name, known | {a: m for a, m in aliases.items() if a not in models}, path
        )
        self._files = listed.get(self.name, [])

    def _aliases(self, section: str) -> list[str]:
        named = (own.value for own in self._sections[section] if own.key in _ALIAS_KEYS)
        aliases = [alias.strip() for value in named for alias in value.split(",")]
        return [*filter(None, aliases), _as_listed(section)]

    def _read(self) -> None:
        section = "default"
        for number, line in enumerate(map(str.strip, self._lines)):
            if match := _SECTION.fullmatch(line):
                section = match[1]
                if section in self._headers:
                    self._repeated.append(section)
                self._sections[section], self._headers[section] = [], number
            elif match := _SETTING.fullmatch(line):
                if match[1].lower() not in _FOR_THE_ROUTER:
                    setting = _Setting(number, match[1], match[2])
                    self._sections.setdefault(section, []).append(setting)
            elif line and line[0] not in ";#":
                raise SuiteError(
                    f"{self._path}, line {number + 1}: llama-server takes only [name], "
                    "key = value and comments there, with no dashes before a key. Mend that line."
                )

    def typed(self, program: str, flags: Help) -> Typed:
        chosen: dict[Option, _Setting] = {}
        findings = [
            Finding("replaced-key", f"The second [{name}] replaces all of the first. Merge them.")
            for name in self._repeated
            if name in ("*", self.name)
        ]
        for section in ("*", self.name):
            own: dict[Option, _Setting] = {}
            # Its parser keeps keys sorted, which settles two spellings of one flag.
            for setting in sorted(self._sections.get(section, ()), key=lambda s: s.key):
                if not (option := _options_by_key(flags).get(setting.key)):
                    findings.append(self._unknown(setting, flags))
                    continue
                if option in own and own[option].value != setting.value:
                    findings.append(self._replaced(own[option], setting, option))
                own[option] = setting
            chosen |= own
        ordered = sorted(chosen.items(), key=lambda item: item[1].line)
        passed = [(option, setting) for option, setting in ordered if is_passed_on(option.flags)]
        words = [word for option, setting in passed for word in _words(option, setting)]
        words = [*self._model_words(Arguments(words, flags)), *words]
        return Typed(words=[program, *words], findings=findings, diff=partial(self._diff, flags))

    def _model_words(self, given: Arguments) -> list[str]:
        """A section may only add to a model that the router knows by that name."""
        if self._files:
            return Arguments(self._files, given.help).without(given.has)
        if given.has(*TARGET_FLAGS):
            return []
        if "/" in self.name:  # in llama.cpp's cache
            return ["-hf", _as_listed(self.name)]
        raise SuiteError(
            f"{self._path}: [{self.name}] has no `model`. Add one, or give your router's whole "
            f"command: llama-server --models-preset {self._path.name} --models-dir FOLDER."
        )

    def _unknown(self, setting: _Setting, flags: Help) -> Finding:
        """--help doesn't list the keys that only the router reads."""
        spelled = setting.key.lower().replace("_", "-")
        if nearest := difflib.get_close_matches(spelled, _options_by_key(flags), 1, _TYPO):
            raise SuiteError(
                f"{self._path}, line {setting.line + 1}: this build has no such option, "
                f"and would refuse the file. Did you mean {nearest[0]!r}?"
            )
        return Finding(
            "left-out",
            f"Line {setting.line + 1} of {self._path.name} is no flag of this build, and was left "
            "out. That is right for a key of the router's own. If it isn't one, use the build "
            "that you run.",
        )

    def _replaced(self, first: _Setting, second: _Setting, option: Option) -> Finding:
        place = f"In {self._path.name}, line {second.line + 1} replaces line {first.line + 1}"
        if "--spec-type" not in option.flags:
            return Finding("replaced-key", f"{place}: both set {second.key}. Keep one of them.")
        both = f"{second.key} = {first.value},{second.value}"
        text = f"{place}, so {first.value} never runs. For both, write one line: {both}."
        return Finding("replaced-key", text, fails=True)

    def _diff(self, flags: Help, changes: Changes) -> str:
        def found(section: str, flag: str) -> list[_Setting]:
            settings = self._sections.get(section, ())
            keys = {key for key, option in _options_by_key(flags).items() if flag in option.flags}
            return [own for own in settings if own.key in keys]

        before = [_COMMENT.sub("", line) for line in self._lines]
        lines = [[line] for line in before]
        if self.name in self._sections:
            own_lines = [setting.line for setting in self._sections[self.name]]
            end, added = max([self._headers.get(self.name, 0), *own_lines]), []
        else:
            end, added = len(lines) - 1, [f"[{self.name}]"]
        for flag, value in changes.items():
            own = found(self.name, flag)
            for setting in own:
                lines[setting.line] = []
            if value is None and flag == "--spec-type" and found("*", flag):
                value = "none"
            if own and value is not None:
                start, _, rest = before[own[-1].line].partition("=")
                lines[own[-1].line] = [f"{start}={rest.replace(own[-1].value, value, 1)}"]
            elif value is not None:
                added.append(f"{flag.lstrip('-')} = {value}")
        lines[end] += added
        after = (line for own in lines for line in own)
        return diff_of(before, after, self._path.name, f"[{self.name}]")


def is_passed_on(spellings: Iterable[str]) -> bool:
    """Whether a router gives that flag to its models."""
    return not any(map(_NOT_PASSED_ON.fullmatch, spellings))


def _as_listed(section: str) -> str:
    """The router shortens a quant's tag: repo:UD-Q4_K_XL is repo:Q4_K_XL."""
    repo, colon, tag = section.rpartition(":")
    return f"{repo}:{re.split('[-.]', tag)[-1].upper()}" if colon else section


@cache
def _options_by_key(flags: Help) -> dict[str, Option]:
    options = flags.options | flags.removed
    known = {flag.lstrip("-"): option for flag, option in options.items()}
    return known | {option.variable: option for option in options.values() if option.variable}


def _words(option: Option, setting: _Setting) -> list[str]:
    spelled = next((flag for flag in option.flags if flag.lstrip("-") == setting.key), None)
    plain = [flag for flag in option.flags if flag not in option.negations][-1]
    if option.takes_value:
        return [spelled or plain, setting.value]
    is_on = (setting.value not in _OFF) != (spelled in option.negations)
    return [plain] if is_on else list(option.negations[-1:])
