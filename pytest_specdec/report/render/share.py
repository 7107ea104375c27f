"""share.md: a result to paste into a forum or a bug report, with nothing of the machine's files."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from importlib.metadata import version
from itertools import pairwise

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.known import SHELL, fits
from pytest_specdec.report.answer import DIFFERS, Answer
from pytest_specdec.report.tables.table import (
    as_markdown,
    markdown_prose,
)
from pytest_specdec.shell import command_line, printable, split_words

MOST_LINES = 20
_LONGEST_LINE = 400  # characters
_MOST_ROWS = 4
_FOLDERS_IN_TEXT = re.compile(
    r"""(?<![^\s"'(\[=,:])(?:\w+://|[A-Za-z]:[/\\]|(?:~|\.\.?)?/|\.?\\\\?(?=\w))(?:[^\s"']*[/\\])?"""
)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_NO_PATH = re.compile(r"[\d./,]*\d|</[\w|]+>")  # a split such as 3/1/1, or a closing tag
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{0,11}$")
_WINDOWS_PATH = re.compile(r"(?:[A-Za-z]:|\.{0,2})\\[\w\\]")


def as_share(summary: Summary, answer: Answer) -> str:
    names = _names_of_paths(summary)

    def public(text: str) -> str:
        for path, name in names.items():
            text = text.replace(path, name)
        text = _FOLDERS_IN_TEXT.sub("", text)
        return textwrap.shorten(text, _LONGEST_LINE, placeholder=" …")

    blocks = [f"**{markdown_prose(public(answer.headline))}**"]
    if answer.figures:
        blocks.append(as_markdown(replace(answer.figures, rows=answer.figures.rows[:_MOST_ROWS])))
    cells = _subjects(summary)
    items = [markdown_prose(public(answer.safety.text))] if answer.safety else []
    items += [markdown_prose(public(text)) for text in _set_up(cells, summary)]
    items += [f"{label}: {_inline_code(line)}" for label, line in _commands(cells, summary)]
    is_cut = answer.figures and len(answer.figures.rows) > _MOST_ROWS
    foot = f"{answer.job} by pytest-specdec {version('pytest-specdec')}. Ranges are 95%."
    foot += " The full report has more rows." if is_cut else ""
    room = MOST_LINES - len(
        "\n\n".join([*map(str.strip, blocks), "\n".join(items), foot]).split("\n")
    )
    remarks = [f"Finding: {text}" for text in answer.findings.values()]
    remarks += [text for label, text in answer.facts if label == DIFFERS] + answer.cautions
    if len(remarks) > room:
        remarks[max(0, room - 1) :] = [
            f"The full report has {len(remarks) - room + 1} more remarks."
        ]
    items += [markdown_prose(public(text)) for text in remarks[:room]]
    listed = "\n".join(f"- {item}" for item in items)
    return "\n\n".join([*map(str.strip, blocks), listed, foot]) + "\n"


def _inline_code(text: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _subjects(summary: Summary) -> list[CellResult]:
    """The servers that the answer is about."""
    if summary.versus:
        cells = [summary.versus.first, summary.versus.second]
    elif summary.decisions:
        cells = [summary.decisions[0].present, summary.decisions[0].choice]
    else:
        cells = [cell for cell in summary.cells if cell.config and not cell.is_baseline]
    return [cell for cell in cells or summary.cells if cell.config]


def _set_up(cells: list[CellResult], summary: Summary) -> Iterator[str]:
    facts: dict[str, list[str]] = defaultdict(list)
    if (gate := summary.gate) and gate.old:
        facts["Build"].append(f"old, {gate.builds.get('old') or _without_folders(gate.old.build)}")
    deepest = max((cell.session.depth for cell in cells if cell.session), default=0)
    for cell in cells:
        # A server that didn't start has told nothing of itself, but its baseline may have.
        baseline = next((c for c in summary.cells if c.id == cell.entry.baseline_id), cell)
        config, launch = cell.config, cell.launch if cell.launch.build else baseline.launch
        assert config
        machine = config.hardware
        build = launch.build or _without_folders(config.build)
        facts["Build"].append(f"new, {build}" if gate else build)
        models = [own[0].title or own[0].name for own in (config.target, config.draft) if own]
        told = " ".join(filter(None, [launch.model, launch.quant]))
        facts["Model"].append(", drafted by ".join(models) or told or cell.entry.target)
        threads = ", timed on one thread" if cell.timing == "core" else ""
        facts["Device"].append(
            f"{', '.join(machine.gpus) or machine.cpu} ({machine.system}){threads}"
        )
        ctx = cell.entry.ctx or baseline.entry.ctx
        sizes = [f"{ctx:,} tokens"] if ctx else []
        sizes += [f"prompts of up to {deepest:,}"] if deepest else []
        facts["Context"].append(", with ".join(sizes) or "not known")
    return (f"{label}: {'; '.join(dict.fromkeys(values))}." for label, values in facts.items())


def _commands(cells: list[CellResult], summary: Summary) -> list[tuple[str, str]]:
    """Two at the most. A single one comes after its speculation flags."""

    def words_of(cell: CellResult | None) -> list[str]:
        typed = split_words(cell.config.to_paste or "") if cell and cell.config else []
        return [_public_word(*pair) for pair in pairwise(["", *typed])]

    def line(words: list[str]) -> str:
        return printable(command_line(words)).replace("\n", " ")

    found = [("Command", own) for own in dict.fromkeys(line(words_of(c)) for c in cells) if own]
    if len(found) == 2 and summary.versus:
        found = [("First", found[0][1]), ("Second", found[1][1])]
    elif len(found) == 1 and not summary.versus:
        own, baselines = (
            words_of(cells[-1]),
            (c for c in summary.cells if c.id == cells[-1].entry.baseline_id),
        )
        changes = SequenceMatcher(None, words_of(next(baselines, None)) or own, own).get_opcodes()
        if flags := [
            word for how, _, _, start, end in changes if how != "equal" for word in own[start:end]
        ]:
            found.insert(0, ("Speculation", line(flags)))
    return found[:2]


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
    if " " in word and fits(SHELL.scripts, before):
        return " ".join(_public_word(*pair) for pair in pairwise(["", *word.split()]))
    if _NO_PATH.fullmatch(word):
        return word
    if "," in word and all("/" in part for part in word.split(",")):
        return ",".join(_public_word(before, part) for part in word.split(","))
    may_name_a_model = re.search("hf|model$|serve$|tokenizer$|config$|-sc", before)
    if may_name_a_model and _HUB_NAME.fullmatch(word) and not _FILE_ENDING.search(word):
        return word  # owner/model looks like a relative path
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"[\w-]+", name):
        return f"{name}={_without_folders(value)}"
    return _without_folders(word)


def _without_folders(paths: str) -> str:
    """A backslash parts folders only in a Windows path, and not in a pattern."""
    is_windows = _WINDOWS_PATH.match(paths) or ("\\" in paths and paths.endswith((".gguf", ".exe")))
    return re.split(r"[/\\]" if is_windows else "/", paths.rstrip("/\\"))[-1] or paths
