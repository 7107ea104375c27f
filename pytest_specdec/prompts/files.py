"""Read a prompt file: JSON Lines, JSON, CSV, Parquet or plain text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.conversations import threaded
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.rows import TEXT_KEYS, prompt_of

MAX_FILE_BYTES = 512 * 2**20
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
MAX_ROW_CHARS = 32 * 2**20
_Rows = Iterable[tuple[str, Any]]  # where in the file, and what stands there


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    placeholders: int


def read_prompt_file(path: Path, name: str | None = None) -> PromptFile:
    """Rows without an id are called `<name>-<row from 0>`."""
    name = name or path.stem
    prompts, placeholders = [], 0
    rows = (row for row in _rows(path) if not _is_empty(row[1]))
    for index, (place, row) in enumerate(rows):
        try:
            prompt = prompt_of(row, f"{name}-{index:05d}", name)
            if len(prompt.chat or prompt.text) > MAX_ROW_CHARS:
                raise ValueError("it is over the limit of 32 MiB for a row. Take it out")
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{path}, {place}: {error}.") from error
        if any(text.startswith(PLACEHOLDER) for text in (prompt.text, *prompt.later_turns)):
            placeholders += 1
        else:
            prompts.append(prompt)
    if not prompts:
        raise PromptError(
            f"{path} holds only SPEED-Bench placeholders. Fill it in with NVIDIA's script first."
            if placeholders
            else f"{path} holds no prompts. Add some, or take it out of the suite."
        )
    return PromptFile(threaded(prompts), placeholders)


def _rows(path: Path) -> _Rows:
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PromptError(f"{path} is over the limit of 512 MiB. Take a sample of it.")
        if suffix == ".parquet":
            return _parquet_rows(path)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PromptError(f"Can't read {path}: {error.strerror}. Check its path.") from error
    except UnicodeDecodeError as error:
        raise PromptError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise PromptError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if suffix in (".csv", ".tsv"):
        return _csv_rows(path, text)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, text)
    return ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1))


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Values one after another: that reads JSON Lines and a JSON array alike."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while True:
        start = at
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise PromptError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend that line."
            ) from error
        except (RecursionError, ValueError) as error:
            problem = "it is nested too deeply, or has a number of thousands of digits"
            raise PromptError(f"{path}, line {line}: {problem}. Mend that line.") from error
        if isinstance(value, dict) and isinstance(value.get("prompts"), list):
            value = value["prompts"]
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _csv_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text).readlines()
    title_rows, delimiter, header = _csv_header(path, lines)
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(lines[title_rows + 1 :], delimiter=delimiter, strict=True)
    try:
        for fields in reader:
            place = f"line {title_rows + 1 + reader.line_num}"
            if any(field.strip() for field in fields[len(header) :]):
                raise PromptError(
                    f"{path}, {place}: more fields than columns. "
                    f"Put a prompt that holds {delimiter!r} in double quotes."
                )
            if [field.strip().lower() for field in fields] != header:
                yield place, dict(zip(header, map(str.strip, fields), strict=False))
    except csv.Error as error:
        raise PromptError(
            f"{path}, line {title_rows + 1 + reader.line_num}: {error}. Check its quotes."
        ) from error


def _csv_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header is the first row that names a prompt column, under any separator."""
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [field.strip().lower() for field in fields]
            if set(header) & set(TEXT_KEYS):
                return index, delimiter, header
    raise PromptError(f"{path} has no header with a `prompt` column. Add one as its first row.")


def _parquet_rows(path: Path) -> _Rows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise PromptError(
            f"Reading {path} needs pyarrow: install pytest-specdec's `parquet` extra."
        ) from error
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise PromptError(f"{path} is not a whole Parquet file. Fetch it again.") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _is_empty(row: Any) -> bool:
    values = row.values() if isinstance(row, dict) else [row]
    return all(value is None or not str(value).strip() for value in values)
