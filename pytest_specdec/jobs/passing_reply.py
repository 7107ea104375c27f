"""What a reply tells of itself as it goes by the recorder. Its text is not kept."""

import json
import math
from contextlib import suppress
from typing import Any

from pytest_specdec.prompts.recorded import reply_tokens_in

_LAST_EVENTS = ("message_delta", "message_stop", "response.completed", "response.incomplete")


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
