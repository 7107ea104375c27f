"""Read a prompt file: JSON Lines, JSON, CSV, Parquet or plain text."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.prompt import Prompt

MAX_FILE_BYTES = 512 * 2**20
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
_TEXT_KEYS = ("prompt", "turns", "messages")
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
            prompt = _prompt(row, f"{name}-{index:05d}", name)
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
    return PromptFile(prompts, placeholders)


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
            if set(header) & set(_TEXT_KEYS):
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


def _prompt(row: Any, default_id: str, benchmark: str) -> Prompt:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ValueError("a row is text, or an object with `prompt`, `turns` or `messages`")
    fields = {key.strip().lower(): v for key, v in row.items() if v not in (None, "", [])}
    later_turns: list[str] = []
    if "prompt" in fields:
        messages = [("user", _text(fields["prompt"]))]
    elif "turns" in fields:
        first, *later_turns = (_text(turn) for turn in _as_list(fields["turns"]))
        messages = [("user", first)]
    elif "messages" in fields:
        messages = _messages(_as_list(fields["messages"]))
    else:
        found = ", ".join(fields)
        raise ValueError(f"it needs a `prompt`, `turns` or `messages` (it has {found})")
    return Prompt(
        id=_text(str(fields.get("id", fields.get("question_id", default_id)))).strip(),
        messages=tuple(messages),
        later_turns=tuple(later_turns),
        domain=_text(
            str(fields.get("domain", fields.get("category", ""))).strip() or "general"
        ).lower(),
        benchmark=benchmark,
    )


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "[{")):  # a list in a CSV field
        value = json.loads(value)
    return value if isinstance(value, list) else [value]


def _messages(items: list[Any]) -> list[tuple[str, str]]:
    if not all(isinstance(item, dict) for item in items):
        raise ValueError("each of `messages` is an object with `role` and `content`")
    items = [{key.lower(): value for key, value in item.items()} for item in items]
    messages = [(_text(item.get("role")).lower(), _text(item.get("content"))) for item in items]
    # A logged chat ends on the reply, which is what we are here to generate.
    while messages and messages[-1][0] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("`messages` needs a message from the user")
    return messages


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        value = "".join(str(part["text"]) for part in value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected text, found {value!r:.40}")
    value.encode()  # a lone surrogate can't be sent
    return value
