"""What may be shown of a command and its variables: a word, only if we know what it is."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Literal

from pytest_specdec.cache import digest
from pytest_specdec.known import SYSTEM, WRAPPERS, Known, fits, flag_in, program_name, spelled
from pytest_specdec.registry import engine_module, installed_engines
from pytest_specdec.shell import without_home

HIDDEN = "***"
API_KEY = "LLAMA_API_KEY"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_FLAG_NAME = r"--[a-z][a-z\d_.-]*|-[A-Za-z]"
# As in 0.5, 0-3,8 or 127.0.0.1:8080. More digits than a setting needs may be a key.
_NUMBERS = r"(?!(\D*\d){16})-?\d{1,7}((\.|[,:-]-?)\d{1,7})*"
_JSON_OBJECT = re.compile(r"""\s*\{\s*["'\w]""")  # also a malformed one, but no Jinja template
_SWITCH_VALUE = r"(?i:on|off|auto|all|none|true|false)"
# These hold nothing of the user's: a blank or dashes, our {port}, or a variable's name.
_PLACEHOLDER = r"-{0,2}|[\d.:]*\{port\}(:\d+)?|\$([A-Z_]+|[@*\d]|\{[\w.@-]+\})"
_PROGRAM_PATH = r"(\.{0,2}|~)/[\w./-]+|[\w./\\:-]+\.(sh|py|bat|cmd|ps1|exe)"
# What tells either from a path, which has spaces only in the names of its folders.
_URL_OR_LINE = re.compile(r"://|(^|\s)\w+=|\s-\S|[;|\n]|\.sh\s|\s[^/\\]*$")
_URL = re.compile(r"""(\w+://)(?:([^\s"']*)@)?([\w.:\[\]-]*)([^\s"']*)""")
_API_ROUTE = r"(/v1(/chat/completions)?)?/?"
_SHELL_TOKEN = re.compile(
    r"""(?P<operator>[;&|\n]+)|\\\n|(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;&|])+"""
)

# mask(variable, value) is written in place of a hidden value. `variable` is the one that can
# carry the value, such as LLAMA_API_KEY for that of --api-key, or "" if there is none.
Mask = Callable[[str, str], str]
_FlagKind = Literal["switches", "settings", "own_settings", "assigners", "scripts"]  # of `Known`


@cache
def servers() -> tuple[Known, ...]:
    """What each installed engine knows of its server."""
    modules = map(engine_module, installed_engines())
    return tuple(module.KNOWN for module in modules if hasattr(module, "KNOWN"))


def model_named_in(command: Sequence[str]) -> str | None:
    named = [
        after
        for flag, after in pairwise(hidden(command))
        if any(fits(server.model_flags, flag) for server in servers())
        and not after.startswith(("-", HIDDEN))
    ]
    return named[-1] if named else None


def is_credential(variable: str) -> bool:
    return any(variable in known.credentials.values() for known in servers())


def matters(variable: str) -> bool:
    """Whether it is known to change a measurement."""
    is_listed = any(fits(known.variables, variable) for known in (SYSTEM, *servers()))
    return is_listed and not is_credential(variable)


def without_credentials(words: Sequence[str]) -> list[str]:
    """For a run's key, and never to be shown. Any other word may change a measurement."""
    flags = {flag for known in servers() for flag in known.credentials}

    def kept(before: str, word: str) -> str:
        flag, equals, _ = word.partition("=")
        if equals and flag in flags:
            return f"{flag}={HIDDEN}"
        return HIDDEN if before in flags else word

    return [kept(before, word) for before, word in pairwise(["", *words])]


def hidden_digest(words: Sequence[str]) -> str | None:
    """Tells apart commands that look the same. None if their words are hidden already."""
    values: list[str] = []

    def collect(variable: str, value: str) -> str:
        if not variable:  # credentials and variables don't tell commands apart
            values.append(value)
        return HIDDEN

    masked(words, collect)
    return None if any(HIDDEN in value for value in values) else digest(values)[:6]


def _stars(variable: str, value: str) -> str:
    return HIDDEN


def hidden(words: Sequence[str]) -> list[str]:
    """Of a command, or of a server's arguments alone."""
    return masked(words, _stars)


def masked(words: Sequence[str], mask: Mask) -> list[str]:
    return list(map(_Reader(mask, is_typed=True).shown, words))


def shown_variables(environment: Mapping[str, str], typed: Mapping[str, str]) -> dict[str, str]:
    """Those that matter, and the names of the others that the command sets."""
    return {
        name: without_home(shown_value(name, value))
        for name, value in sorted(environment.items())
        if matters(name) or name in typed
    }


def shown_value(variable: str, value: str, mask: Mask = _stars) -> str:
    is_text = any(fits(known.text_variables, variable) for known in (SYSTEM, *servers()))
    is_known = matters(variable) and _may_show(value, is_text)
    return (
        shown_urls(value, mask) if is_known or fits(_PLACEHOLDER, value) else mask(variable, value)
    )


def shown_urls(text: str, mask: Mask = _stars) -> str:
    """Of each URL in it, the scheme and the host."""

    def shown(url: re.Match[str]) -> str:
        scheme, user, host, rest = url.groups()
        front = f"{scheme}{mask('', user)}@" if user else scheme
        if fits(_API_ROUTE, rest.rstrip(".,;)")):  # a sentence may go on after it
            return front + host + rest
        separator, path = rest[0], rest[1:]
        return front + host + separator + mask("", path)

    return _URL.sub(shown, text)


def shown_option(option: Sequence[str]) -> list[str]:
    """One of specdec's own, with its value. A URL may be typed without its scheme."""
    name, *values = option
    if name.endswith("-command") or any("{port}" in value for value in values):
        return [name, *map(shown_script, values)]
    if name.endswith("-url"):
        values = [url if "://" in url else f"http://{url}" for url in values]
    return [name, *map(shown_urls, values)]


def shown_script(text: str, mask: Mask = _stars) -> str:
    reader = _Reader(mask)

    def shown(token: re.Match[str]) -> str:
        nonlocal reader
        if token["operator"]:
            reader = _Reader(mask)
        if token["operator"] or token[0] == "\\\n":
            return token[0]
        word = token[0]
        with suppress(ValueError):  # a quote without a partner
            word = " ".join(shlex.split(word))
        new = reader.shown(word)
        if new == word:
            return token[0]  # with the user's own quotes
        return shlex.quote(new) if " " in new else new

    return _SHELL_TOKEN.sub(shown, text)


def _may_show(value: str, is_trusted: bool) -> bool:
    """Unless we trust its place, it must plainly be no secret."""
    if _JSON_OBJECT.match(value):
        names: list[str] = []
        with suppress(ValueError, RecursionError):
            json.loads(value, object_pairs_hook=lambda pairs: names.extend(dict(pairs)))
            return all(map(_is_known_field, names))
        return False
    patterns = (_NUMBERS, _SWITCH_VALUE, *(known.values for known in servers()))
    return is_trusted or any(fits(pattern, value) for pattern in patterns)


def _is_known_field(name: str) -> bool:
    return any(fits(known.json_fields, name.replace("-", "_")) for known in servers())


def _program_named(word: str) -> Known | None:
    if _URL_OR_LINE.search(word):
        return None
    name = re.sub(r"\.(bat|cmd)$", "", program_name(word))
    programs = (*servers(), *WRAPPERS)
    return next((own for own in programs if fits(f"{own.program}|{own.image}", name)), None)


class _Reader:
    """Reads one command, a word at a time."""

    def __init__(self, mask: Mask, is_typed: bool = False) -> None:
        self._mask = mask
        self._is_first = is_typed  # the first word that a user types is a program, by any name
        self._program: Known | None = None  # None is a script, or any other that we don't know
        self._awaits_program = True  # at the start, and after a wrapper
        self._awaits_operand = False  # such as ssh's host or docker's image
        self._flag = ""  # the one whose value comes next
        self._credential = ""  # the variable of the last flag, which may take a list of keys

    def shown(self, word: str) -> str:
        flag, self._flag = self._flag, ""
        is_flag = fits(r"--?[A-Za-z](?s:.*)", word)
        if flag and (not is_flag or self._credential):
            return self._value(flag, word)
        if is_flag:
            return self._flag_word(word)
        if self._awaits_program and _ASSIGNMENT.fullmatch(word):
            return self._assignment(word)
        return self._bare_word(word)

    def _vocabularies(self) -> Sequence[Known]:
        """A script may pass its arguments on to any server."""
        return [self._program] if self._program else servers()

    def _is_among(self, kind: _FlagKind, flag: str) -> bool:
        name = spelled(flag) if kind == "switches" else flag_in(flag)
        return any(fits(getattr(known, kind), name) for known in self._vocabularies())

    def _is_setting(self, flag: str) -> bool:
        fields = flag.split(".")[1:]  # as in -sc.method
        return self._is_among("settings", flag) and all(map(_is_known_field, fields))

    def _variable_for(self, flag: str) -> str:
        found = (known.credentials.get(spelled(flag)) for known in self._vocabularies())
        return next(filter(None, found), "")

    def _flag_word(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        self._credential = self._variable_for(flag)
        if self._is_among("switches", word):
            return word
        if self._is_among("assigners", word[:2]) and flag != word[:2]:  # as in -eNAME=VALUE
            return word[:2] + self._assignment(word[2:])
        is_known = self._is_setting(flag) or self._is_among("scripts", flag)
        # A program that we know refuses a flag that isn't its own. A script may take any word.
        is_a_name = (self._program or self._is_first) and fits(_FLAG_NAME, flag)
        if not (is_known or is_a_name or self._credential):
            self._flag = HIDDEN  # the next word may be its value
            return self._mask("", word)
        if equals:
            return f"{flag}={self._value(flag, value)}"
        self._flag = flag
        return word

    def _value(self, flag: str, value: str) -> str:
        if self._is_among("scripts", flag):
            self._program, self._awaits_program = None, False
            return shown_script(value, self._mask)
        if self._is_among("assigners", flag):
            return self._assignment(value)
        # After a script, -t may as well be a token as the threads.
        is_trusted = bool(self._program) or self._is_first or self._is_among("own_settings", flag)
        if fits(_PLACEHOLDER, value) or (self._is_setting(flag) and _may_show(value, is_trusted)):
            return shown_urls(value, self._mask)
        # The flag may have been a switch, so that we no longer know what comes next.
        self._awaits_operand = self._awaits_program = False
        if self._program not in servers() and _program_named(value):
            return self._bare_word(value)
        return self._mask(self._credential, value)

    def _assignment(self, word: str) -> str:
        if match := _ASSIGNMENT.fullmatch(word):
            return f"{match[1]}={shown_value(match[1], match[2], self._mask)}"
        return word if fits(r"[A-Za-z_]\w*", word) else self._mask("", word)

    def _bare_word(self, word: str) -> str:
        """One that belongs to no flag: a subcommand, a program or an operand."""
        program, is_first = self._program, self._is_first and self._awaits_program
        if fits(_PLACEHOLDER, word):
            return word
        if program and fits(program.subcommands, word):
            self._awaits_operand = True
            return word
        in_server, awaited_operand = program in servers(), self._awaits_operand
        self._awaits_operand = self._is_first = False
        if not in_server and (named := _program_named(word)):
            self._awaits_operand = self._awaits_program or awaited_operand
            self._program, self._awaits_program = named, named.is_wrapper
            return word
        if program and awaited_operand and word != HIDDEN and fits(program.operand, word):
            if not (in_server or program.is_wrapper):  # an unknown image may run anything
                self._program = None
            return shown_urls(word, self._mask)
        is_program = self._awaits_program and (is_first or fits(_PROGRAM_PATH, word))
        self._awaits_program = False
        if not in_server:  # the flags that follow are no longer the wrapper's
            self._program = None
        if not is_program:
            return self._mask(self._credential if in_server else "", word)
        is_a_line = " " in word and _URL_OR_LINE.search(word)
        return shown_script(word, self._mask) if is_a_line else shown_urls(word, self._mask)
