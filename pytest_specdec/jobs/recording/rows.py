"""The recorder's file: one row for each request, which is filled in as its reply goes by."""

import json
import math
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.recording.known_fields import known_part
from pytest_specdec.prompts.files import MAX_FILE_BYTES, form_of
from pytest_specdec.prompts.recorded import COLUMN, COMPLETIONS, Recorded, reply_tokens_in
from pytest_specdec.prompts.rows import prompt_of

_LAST_EVENTS = ("message_delta", "message_stop", "response.completed", "response.incomplete")
_COLUMN_BYTES = 640  # padded to this, so that it can be written again in place
# llama-server's own, for which there is room. A fork may tell more.
_TIMINGS = {"cache_n", "draft_n", "draft_n_accepted"} | {
    f"{phase}_{figure}"
    for phase in ("prompt", "predicted")
    for figure in ("n", "ms", "per_token_ms", "per_second")
}
_ROW_END = b"}\n"


class PassingReply:
    def __init__(self) -> None:
        self.tokens: int | None = None
        self.timings: dict[str, int | float] = {}
        self.has_ended = self.has_failed = False  # by its own word
        self._usage: dict[str, int | float] = {}
        self._unread, self._first_byte = bytearray(), b""

    def see(self, part: bytes) -> None:
        """Each byte is parsed once: a stream's by the line, and a whole reply's at its end."""
        self._unread += part
        self._first_byte = self._first_byte or part.lstrip()[:1]
        if self._first_byte != b"{" and b"\n" in part:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self.has_failed |= line.startswith(b"error:")
                if line.startswith(b"data:"):
                    self._read(line.removeprefix(b"data:"))

    def end(self) -> None:
        self._read(self._unread.removeprefix(b"data:"))
        self._unread, self.has_ended = bytearray(), True

    def _read(self, document: bytearray) -> None:
        self.has_ended |= document.strip() == b"[DONE]"
        with suppress(ValueError, RecursionError, AttributeError, TypeError):  # it is no event
            event = json.loads(document)
            if (count := reply_tokens_in(event)) is not None:
                self.tokens = count
            self.timings = _numbers(event.get("timings")) or self.timings
            self.has_failed |= bool(event.get("error"))
            self.has_ended |= event.get("type") in _LAST_EVENTS
            self.has_ended |= any(one.get("finish_reason") for one in event.get("choices") or ())
            usage = (event.get("response") or event.get("message") or event).get("usage") or {}
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            self._usage |= _numbers(usage) | _numbers(details)

    def summary(self) -> str:
        """Only what the server told."""
        timings, (depth, cached) = self.timings, self._prompt_tokens()
        parts = [f"depth {depth:,.0f}"] if depth is not None else []
        if cached is not None:
            parts.append(f"{cached:,.0f} cached")
        if self.tokens is not None:
            speed = timings.get("predicted_per_second")
            parts.append(f"{self.tokens:,} tokens" + (f" at {speed:.1f} tok/s" if speed else ""))
        if drafted := timings.get("draft_n"):
            accepted = timings.get("draft_n_accepted", 0)
            parts.append(f"{accepted / drafted:.0%} of {drafted:,} drafted tokens accepted")
        elif timings:
            parts.append("nothing drafted")
        return ", ".join(parts) or "the server gave no counts"

    def _prompt_tokens(self) -> tuple[float | None, float | None]:
        """All of them, and those that were cached."""
        timings, usage = self.timings, self._usage
        if "prompt_n" in timings:
            return timings["prompt_n"] + timings.get("cache_n", 0), timings.get("cache_n")
        if (cached := usage.get("cache_read_input_tokens")) is not None:  # Anthropic's are apart
            return usage.get("input_tokens", 0) + cached, cached
        return usage.get("prompt_tokens", usage.get("input_tokens")), usage.get("cached_tokens")


def _numbers(fields: Any) -> dict[str, int | float]:
    return {
        name: value
        for name, value in (fields.items() if isinstance(fields, dict) else ())
        if type(value) is int or (type(value) is float and math.isfinite(value))
    }


class Row:
    """A request in the log. Raises ValueError for one that couldn't be read back."""

    def __init__(self, file: FileIO, body: bytes, route: str, arrived: float) -> None:
        self._file, self.reply = file, PassingReply()
        self._request = Recorded(route=route, arrived=round(arrived, 3))
        self._written = _column(self._request)
        request, self.left_out = known_part(json.loads(body))
        line = _answer(request, route) + self._written + _ROW_END
        prompt_of(json.loads(line), "request", "log")
        _append(file, line)
        self._offset = file.tell() - len(self._written + _ROW_END)

    @property
    def is_finished(self) -> bool:
        return self.reply.has_ended and not self.reply.has_failed

    def see(self, part: bytes) -> None:
        """A part of the reply, before the client gets it."""
        self.reply.see(part)
        self._fill_in()

    def end(self) -> None:
        """The server has sent all of the reply."""
        self.reply.end()
        self._fill_in()

    def _fill_in(self) -> None:
        if not self.is_finished:
            return
        timings = {name: own for name, own in self.reply.timings.items() if name in _TIMINGS}
        told = {"ended": round(time.time(), 3), "reply_tokens": self.reply.tokens}
        column = _column(self._request.model_copy(update=told | {"timings": timings or None}))
        with suppress(OSError, ValueError):  # a full disk or Ctrl-C must not cut the reply short
            # Unless the file was edited meanwhile, or the column has outgrown its room.
            self._file.seek(self._offset)
            if self._file.read(len(column)) == self._written:
                self._file.seek(self._offset)
                self._file.write(column)
                self._written = column


def _column(recorded: Recorded) -> bytes:
    return recorded.model_dump_json(exclude_defaults=True).encode().ljust(_COLUMN_BYTES)


def _answer(request: dict[str, Any], route: str) -> bytes:
    """The row, up to the value of its last column."""
    # On other routes a server ignores `prompt`, and a reader would take it for the text.
    kept = {k: v for k, v in request.items() if k != "prompt" or route == COMPLETIONS}
    # The model comes first, which is how a log is known under any name.
    row = {"model": str(kept.pop("model", None) or "any")} | kept | {COLUMN: None}
    return json.dumps(row, ensure_ascii=False).encode(errors="replace").removesuffix(b"null}")


def _append(file: FileIO, line: bytes) -> None:
    """All of the line, or none of it."""
    size = file.seek(0, os.SEEK_END)
    if size + len(line) > MAX_FILE_BYTES:
        raise ValueError("a prompt file may have 512 MiB. Go on with another --out")
    if file.write(line) != len(line):
        file.truncate(size)
        raise OSError("the disk is full. Free some space")


def open_log(out: Path, say: Callable[[str], None]) -> FileIO:
    if out.exists() and not (out.is_file() and (not out.stat().st_size or form_of(out) == "json")):
        raise SpecdecError(f"{out} is there already, and is not a log. Choose another --out.")
    out.touch(0o600)
    out.chmod(0o600)
    file = FileIO(out, "r+")  # in append mode, a row couldn't be filled in
    if size := file.seek(0, os.SEEK_END):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            last_line = data[data.rfind(b"\n") + 1 :]
        if _is_torn(last_line):
            file.truncate(size - len(last_line))
            say(f"specdec: warning: the last line of {out} was cut short, and is taken out.")
        elif last_line:
            file.seek(size)  # on Windows, mmap has moved to the start
            file.write(b"\n")
    return file


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(b"{")  # and is not the end of an indented document
    return False
