"""Read a prompt file: JSON Lines, JSON, CSV, Parquet or plain text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TextIO, runtime_checkable

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.anthropic import has_stamp
from pytest_specdec.prompts.conversations import threaded
from pytest_specdec.prompts.json_rows import BrokenJsonError, TornRowError, json_rows
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.rows import COLUMNS, TEXT_KEYS, column_name, prompt_of
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module

MAX_FILE_BYTES = 512 * 2**20
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
_HEAD_CHARS = 2**16
_MAX_TITLE_ROWS = 20
_FORMS = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_FORMS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
# How the recorder starts a line, or any object with a prompt in it.
_JSON_ROW = re.compile(rf'\s*\{{("model": "|\s*(".*)?"({"|".join(TEXT_KEYS)})"\s*:)')
_JSON_ARRAY = re.compile(r'\s*\[(\s*\{\s*"|\s*\n\s*"|".*"(,|\])\s*(\n|$))')
_Rows = Iterator[tuple[str, Any]]  # where in the file, and what stands there


@runtime_checkable
class RecognisesLogs(Protocol):
    """An ability of an engine's module, so that its server's log is never sent as prompts."""

    def is_log(self, head: str) -> bool: ...


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    placeholders: int
    warnings: list[str] = field(default_factory=list)


def read_prompt_file(path: Path, name: str | None = None) -> PromptFile:
    """Rows without an id are called `<name>-<row from 0>`."""
    found: list[Prompt] = []
    warnings = []
    try:
        for prompt in _prompts(path, name or path.stem):
            found.append(prompt)
    except OSError as error:
        raise PromptError(f"Can't read {path}: {error.strerror}. Check its path.") from error
    except BrokenJsonError as error:
        if not (found and isinstance(error, TornRowError)):
            raise PromptError(f"{path}, {error}. Mend that line.") from error
        warnings.append(f"{path.name}, {error}. It is the last row and is cut short, so skipped.")
    prompts = [prompt for prompt in found if not _is_placeholder(prompt)]
    if not prompts:
        raise PromptError(
            f"{path} holds only SPEED-Bench placeholders. Fill it in with NVIDIA's script first."
            if found
            else f"{path} holds no prompts. Add some, or take it out of the suite."
        )
    if any(has_stamp(prompt.messages[0][1]) for prompt in prompts):
        warnings.append(
            f"{path.name} has Claude Code's stamp in requests that name no route, so the prompt "
            "cache stops there. Record it again."
        )
    return PromptFile(threaded(prompts), len(found) - len(prompts), warnings)


def form_of(path: Path) -> str:
    """json, csv, parquet or text. A log is known by its first row, whatever its name."""
    with _open(path) as file:
        head = file.read(_HEAD_CHARS)
    is_json = _JSON_ROW.match(head) or _JSON_ARRAY.match(head)
    form = "json" if is_json else _FORMS.get(path.suffix.lower(), "text")
    if "\0" in head.partition("\n")[0] and form != "parquet":
        raise PromptError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return form


def _open(path: Path) -> TextIO:
    """Bad bytes are refused with their row, since a torn row may end inside a character."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _prompts(path: Path, name: str) -> Iterator[Prompt]:
    seen: dict[Any, Any] = {}
    rows = ((place, row) for place, row in _rows(path) if not _is_empty(row))
    for index, (place, row) in enumerate(rows):
        try:
            prompt = prompt_of(row, f"{name}-{index:05d}", name)
        except UnicodeError as error:
            raise PromptError(f"{path}, {place}: not UTF-8 text. Save it as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{path}, {place}: {error}.") from error
        # Each request of an agent repeats its history, of which one copy is enough.
        messages = tuple(seen.setdefault(message, message) for message in prompt.messages)
        chat = prompt.chat and tuple(seen.setdefault(piece, piece) for piece in prompt.chat)
        sent = tuple(seen.setdefault(piece, piece) for piece in prompt.sent)
        yield replace(prompt, messages=messages, chat=chat, sent=sent)


def _rows(path: Path) -> _Rows:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PromptError(f"{path} is over the limit of 512 MiB. Take a sample of it.")
    form = form_of(path)
    if form in ("text", "json") and _is_server_log(path):
        raise PromptError(
            f"{path} is a server's log, which holds no prompts. Read it with `specdec log FILE`, "
            "or get prompts with `specdec record --upstream URL --out FILE`."
        )
    with _open(path) as file:
        if form == "parquet":
            yield from _parquet_rows(path)
        elif form == "csv":
            yield from _csv_rows(path, file)
        elif form == "json":
            yield from json_rows(file)
        else:
            yield from ((f"line {number}", line.strip()) for number, line in enumerate(file, 1))


def _is_server_log(path: Path) -> bool:
    engine = engine_module(DEFAULT_ENGINE)
    with _open(path) as file:
        return isinstance(engine, RecognisesLogs) and engine.is_log(file.read(_HEAD_CHARS))


def _csv_rows(path: Path, file: TextIO) -> _Rows:
    header_line, delimiter, header = _csv_header(path, file)
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    try:
        for fields in reader:
            place = f"line {header_line + reader.line_num}"
            if any(text.strip() for text in fields[len(header) :]):
                raise PromptError(
                    f"{path}, {place}: more fields than columns. "
                    f"Put a prompt that holds {delimiter!r} in double quotes."
                )
            if list(map(column_name, fields)) != header:
                yield place, dict(zip(header, map(str.strip, fields), strict=False))
    except csv.Error as error:
        raise PromptError(
            f"{path}, line {header_line + reader.line_num}: {error}. Check its quotes."
        ) from error


def _csv_header(path: Path, file: TextIO) -> tuple[int, str, list[str]]:
    """The header is the first row that names a prompt column, under any separator."""
    for number, line in enumerate(islice(file, _MAX_TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(column_name, fields))
            if set(header) & set(TEXT_KEYS):
                if twice := [name for name in COLUMNS if header.count(name) > 1]:
                    raise PromptError(f"{path} has two `{twice[0]}` columns. Take one out.")
                return number, delimiter, header
    raise PromptError(f"{path} has no header with a `prompt` column. Add one as its first row.")


def _parquet_rows(path: Path) -> _Rows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise PromptError(
            f"Reading {path} needs pyarrow: install pytest-specdec's `parquet` extra."
        ) from error
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise PromptError(f"{path} is not a whole Parquet file. Fetch it again.") from error


def _is_empty(row: Any) -> bool:
    values = row.values() if isinstance(row, dict) else [row]
    return all(value is None or not str(value).strip() for value in values)


def _is_placeholder(prompt: Prompt) -> bool:
    texts = (prompt.messages[0][1], *prompt.later_turns)
    return any(text.startswith(PLACEHOLDER) for text in texts)
