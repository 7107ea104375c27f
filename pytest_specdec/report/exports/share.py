"""share.md: a result to paste into a forum or a bug report, with nothing of the machine's files."""

import re
import textwrap
from collections.abc import Iterator
from importlib.metadata import version
from itertools import pairwise

from pytest_specdec.analysis.summary import Summary
from pytest_specdec.records import RunConfig
from pytest_specdec.report.answers.opening import Opening
from pytest_specdec.report.tables.formats import markdown_code, markdown_list, markdown_prose
from pytest_specdec.report.words.warnings import warnings_for
from pytest_specdec.shell import command_line, printable, split_words

MOST_LINES = 30
_LONGEST_LINE = 400  # characters
_MOST_COMMANDS, _MOST_BARS = 2, 8
_FOLDERS_IN_TEXT = re.compile(
    r"""(?<![^\s"'(\[=,:])(?:\w+://|[A-Za-z]:[/\\]|(?:~|\.\.?)?/|\.?\\\\?(?=\w))(?:[^\s"']*[/\\])?"""
)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{0,11}$")
_WINDOWS_PATH = re.compile(r"(?:[A-Za-z]:|\.{0,2})\\[\w\\]")


def as_share(summary: Summary, opening: Opening) -> str:
    configs = _configs(summary)
    names = _names_of_paths(summary)

    def public(text: str) -> str:
        for path, name in names.items():
            text = text.replace(path, name)
        text = _FOLDERS_IN_TEXT.sub("", text)
        return textwrap.shorten(text, _LONGEST_LINE, placeholder=" …")

    head = [f"**{markdown_prose(public(opening.headline))}**"]
    if opening.safety:
        head += ["", markdown_prose(public(opening.safety.text))]
    foot = [markdown_list(map(public, _set_up(configs, summary)))]
    if commands := _commands(configs):
        foot += ["", markdown_code("\n".join(commands))]
    foot += ["", f"{opening.job} by pytest-specdec {version('pytest-specdec')}. Ranges are 95%."]
    room = MOST_LINES - len("\n".join([*head, "", *foot]).split("\n"))
    details = [*map(public, _details(summary, opening))]
    if len(details) > room:
        details[room - 1 :] = [f"{len(details) - room + 1} more lines are in the full report."]
    body = [markdown_list(details)] if details else []
    return "\n".join([*head, "", *body, *foot]) + "\n"


def _details(summary: Summary, opening: Opening) -> Iterator[str]:
    """The most telling first, since the rest may be cut."""
    for chart in opening.charts:
        rows = [f"{bar.label} {chart.figures(bar)}, {bar.word}" for bar in chart.bars[:_MOST_BARS]]
        yield f"{chart.title}: {'; '.join(rows)}."
    yield from (f"Warning: {text}" for text in warnings_for(summary.cells))
    yield from (f"Finding: {text}" for text in [*opening.findings.values()][:3])
    yield from (f"{label}: {text}" if label else text for label, text in opening.facts)


def _configs(summary: Summary) -> list[RunConfig]:
    """Of the servers that the answer is about."""
    if summary.versus:
        cells = [summary.versus.first, summary.versus.second]
    elif summary.decisions:
        cells = [summary.decisions[0].present, summary.decisions[0].choice]
    else:
        ran = [cell for cell in summary.cells if cell.config]
        cells = [cell for cell in ran if not cell.is_baseline] or ran
    return [cell.config for cell in cells if cell.config]


def _set_up(configs: list[RunConfig], summary: Summary) -> Iterator[str]:
    if summary.gate and (old := summary.gate.old):
        yield f"Old build: {_without_folders(old.build)} ({old.build_id})."
    builds = (f"{_without_folders(own.build)} ({own.build_id})" for own in configs)
    machines = (
        ", ".join([own.hardware.system, own.hardware.cpu, *own.hardware.gpus]) for own in configs
    )
    files = (file.name for own in configs for file in (*own.target, *own.draft))
    for label, values in (("Build", builds), ("Machine", machines), ("Models", files)):
        yield f"{label}: {'; '.join(dict.fromkeys(values)) or 'not known'}."


def _commands(configs: list[RunConfig]) -> list[str]:
    def line(typed: str) -> str:
        pairs = pairwise(["", *split_words(typed)])
        words = command_line(_public_word(before, word) for before, word in pairs)
        return printable(words).replace("\n", " ")

    typed = dict.fromkeys(config.to_paste for config in configs if config.to_paste)
    return [*map(line, typed)][:_MOST_COMMANDS]


def _names_of_paths(summary: Summary) -> dict[str, str]:
    """The paths that we know of, which may be relative or hold spaces. The longest come first."""
    configs = [cell.config for cell in summary.cells if cell.config]
    if summary.gate:
        configs += filter(None, [summary.gate.old, summary.gate.new])
    names = {}
    for config in configs:
        typed = split_words(config.to_paste or "")
        for before, word in pairwise(["", config.build, *config.command, *typed]):
            names[word] = _public_word(before, word)
        for value in config.environment.values():
            names[value] = _without_folders(value)
        if config.folder and len(config.folder) > 1:
            names[f"{config.folder}/"] = ""
    paths = sorted((word for word, name in names.items() if word != name), key=len, reverse=True)
    return {path: names[path] for path in paths if len(path) > 1}


def _public_word(before: str, word: str) -> str:
    if word.startswith("{"):  # JSON
        return _JSON_STRING.sub(lambda found: f'"{_public_word(before, found[1])}"', word)
    if re.search(r" --?\w", word):  # a script
        return " ".join(_public_word(*pair) for pair in pairwise(["", *word.split()]))
    names_a_place = re.search("path|dir|file|cache|lora|proj", before) and "hf" not in before
    is_program = not before
    is_path = is_program or names_a_place or _FILE_ENDING.search(word)
    if _HUB_NAME.fullmatch(word) and not is_path:  # owner/model looks like a relative path
        return word
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"[\w-]+", name):
        return f"{name}={_without_folders(value)}"
    return _without_folders(word)


def _without_folders(paths: str) -> str:
    """A backslash parts folders only in a Windows path, and not in a pattern."""
    is_windows = _WINDOWS_PATH.match(paths) or ("\\" in paths and paths.endswith((".gguf", ".exe")))
    return re.split(r"[/\\]" if is_windows else "/", paths.rstrip("/\\"))[-1] or paths
