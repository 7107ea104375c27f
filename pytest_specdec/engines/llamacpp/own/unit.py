"""The command of a systemd service."""

import re
from dataclasses import replace
from pathlib import Path

from pytest_specdec.engines.llamacpp.own.typed import ASK_IT, Typed, typed_command
from pytest_specdec.engines.shared.commands import ASSIGNMENT, text_of
from pytest_specdec.errors import SuiteError

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", re.MULTILINE)
_QUOTED = r"""\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_ESCAPES = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))
_COMMENT = re.compile(r"^[ \t]*[#;].*\n?", re.MULTILINE)


def unit_command(path: Path) -> Typed:
    whole = "\n".join(map(text_of, [path, *_drop_ins(path)]))
    text = re.sub(r"\\[ \t]*\n", " ", _COMMENT.sub("", whole))
    variables: dict[str, str] = {}
    from_files: dict[str, str] = {}
    start, folder = "", None
    try:
        for key, value in _SETTING.findall(text):
            if key == "Environment":
                added = _assigned(_words(_specified(value, path)))
                variables = variables | added if value else {}
            elif key == "EnvironmentFile":
                from_files = from_files | _variables_in(_specified(value, path)) if value else {}
            elif key == "WorkingDirectory":
                folder = Path(_specified(value, path).lstrip("-")).expanduser()
            elif key == "ExecStart":
                start = _specified(value, path).lstrip("-+!")
        variables |= from_files
        words = [part for word in _words(start) for part in _expanded(word, variables)]
    except ValueError as error:
        raise SuiteError(f"{path}: a quote is never closed. Close it.") from error
    if not words:
        raise SuiteError(f"{path} has no ExecStart. Give the service that starts llama-server.")
    if words[0][0] in "@:|" or ";" in words:
        raise SuiteError(f"{path}: only systemd can follow that ExecStart. {ASK_IT}")
    typed = typed_command(words)
    return replace(typed, env=variables | typed.env, folder=folder, found_in=path.name)


def _drop_ins(path: Path) -> list[Path]:
    """In the order of their names. Of two with one name, that of the later folder counts."""
    folders = [path.parent]
    if path.parent.parent.name == "systemd":  # `systemctl edit` writes to one of these
        own = [Path.home() / ".config"] if path.parent.name == "user" else []
        roots = [Path("/usr/lib"), Path("/run"), Path("/etc"), *own]
        folders += [root / "systemd" / path.parent.name for root in roots]
    found = {file.name: file for own in folders for file in own.glob(f"{path.name}.d/*.conf")}
    return [found[name] for name in sorted(found)]


def _words(text: str) -> list[str]:
    """As systemd splits them: an escape that it doesn't know keeps its backslash."""

    def unquoted(part: re.Match[str]) -> str:
        if part[0][0] == "\\":
            return _ESCAPES.get(part[0][1], part[0])
        return re.sub(r"\\.", unquoted, part[0][1:-1])

    if re.search(r"""["']""", re.sub(_QUOTED, "", text)):
        raise ValueError(text)
    if re.search(r"\\([0-7]{3}|x[\da-fA-F]{2}|[uU][\da-fA-F]{4})", text):
        raise SuiteError(f"Only systemd reads a character that is written as a number. {ASK_IT}")
    words = re.findall(rf"(?:{_QUOTED}|\S)+", text)
    return [re.sub(_QUOTED, unquoted, word) for word in words]


def _specified(value: str, path: Path) -> str:
    known = {"h": str(Path.home()), "n": path.name, "N": path.stem, "%": "%"}

    def meaning(match: re.Match[str]) -> str:
        if match[1] not in known:
            raise SuiteError(f"{path}: only systemd knows {match[0]}. {ASK_IT}")
        return known[match[1]]

    return re.sub(r"%([A-Za-z%])", meaning, value)


def _assigned(lines: list[str]) -> dict[str, str]:
    return {match[1]: match[2] for match in map(ASSIGNMENT.fullmatch, lines) if match}


def _variables_in(name: str) -> dict[str, str]:
    path = Path(name.removeprefix("-"))
    if name.startswith("-") and not path.exists():
        return {}
    lines = text_of(path).replace("\\\n", "").splitlines()
    found = _assigned([line.strip() for line in lines])
    return {key: re.sub(r"""^(["'])(.*)\1$""", r"\2", value) for key, value in found.items()}


def _expanded(word: str, variables: dict[str, str]) -> list[str]:
    """$NAME alone is split into words, and ${NAME} never is."""
    if alone := re.fullmatch(r"\$(\w+)", word):
        return _words(variables.get(alone[1], ""))
    return [re.sub(r"\$\{(\w+)\}|\$(\$)", lambda own: own[2] or variables.get(own[1], ""), word)]
