"""A streamed reply in OpenAI's form, with the client's clock."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_specdec.engines.shared.transport import Piece, events
from pytest_specdec.errors import InvalidReplyError, RequestError
from pytest_specdec.records import Reply
from pytest_specdec.records.replies import received_parts

CHAT = "/v1/chat/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
WARM_UP = {"messages": [{"role": "user", "content": "Name three tides."}]}
_MOST_TOKENS = 10**7  # a count beyond it is nonsense
_LEAST_TOKEN_MS = 0.05
# Threads that parse at once would keep the interpreter from those that are timing a stream.
_PARSING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Chunk:
    ms: float
    thinking: str
    content: str
    functions: list[tuple[int, str, str]]  # pieces of tool calls: the index, name and arguments
    ids: list[int]

    @property
    def text(self) -> str:
        return self.thinking + self.content

    @property
    def calls(self) -> str:
        return "".join(name + arguments for _, name, arguments in self.functions)


@dataclass(frozen=True, kw_only=True)
class Stream:
    chunks: list[Chunk]  # those that hold something
    first: dict[str, Any]  # the first event
    ending: dict[str, Any]  # the choice that has the reason
    totals: dict[str, Any]  # the event that has the usage
    last_events: list[dict[str, Any]]  # from the one that has the reason
    wall_ms: float

    @property
    def stop(self) -> str:
        return "limit" if self.ending["finish_reason"] == "length" else "eos"

    def reply(self, text: str) -> Reply:
        usage, details = self.totals["usage"], self.totals["usage"].get("prompt_tokens_details")
        read, count = int(usage.get("prompt_tokens") or 0), int(usage["completion_tokens"])
        cached = int((details or {}).get("cached_tokens") or 0)
        if not (0 <= count <= _MOST_TOKENS and 0 <= cached <= read <= _MOST_TOKENS):
            raise InvalidReplyError(f"its token counts can't be true: {read}, {cached}, {count}")
        text = text.encode(errors="replace").decode()
        reply = Reply.of_text(text, count, self.stop, self._first_ms(count), self.wall_ms)
        return replace(reply, prompt_n=read - cached, cache_n=cached, received=self._received())

    def _received(self) -> dict[str, str]:
        calls: dict[int, tuple[str, str]] = {}
        for index, name, arguments in (piece for own in self.chunks for piece in own.functions):
            name_so_far, arguments_so_far = calls.get(index, ("", ""))
            calls[index] = name_so_far + name, arguments_so_far + arguments
        return received_parts(
            "".join(chunk.content for chunk in self.chunks),
            "".join(chunk.thinking for chunk in self.chunks),
            calls.values(),
            str(self.ending["finish_reason"]),
        )

    def _first_ms(self, count: int) -> float:
        """A reply that comes all at once, as through some proxies, hides its prefill."""
        first_ms = self.chunks[0].ms if self.chunks else 0
        return first_ms if self.wall_ms - first_ms >= _LEAST_TOKEN_MS * (count - 1) else 0


def read_stream(pieces: Sequence[Piece]) -> Stream:
    chunks, last_events, first, ending, totals = [], [], None, None, None
    with _PARSING:
        for ms, event in _timed_events(pieces):
            first = first or event
            totals = event if event.get("usage") else totals
            for choice in (event.get("choices") or [])[:1]:
                ending = choice if choice.get("finish_reason") else ending
                chunk = _chunk(ms, choice)
                if chunk.text or chunk.calls or chunk.ids:
                    chunks.append(chunk)
            last_events += [event] if ending else []
    if not (first and ending):
        raise RequestError("the reply isn't a stream, or broke off before its end")
    if not totals:
        raise RequestError("its stream has no `usage`, so the tokens can't be counted")
    return Stream(
        chunks=chunks,
        first=first,
        ending=ending,
        totals=totals,
        last_events=last_events,
        wall_ms=pieces[-1][0],
    )


def _timed_events(pieces: Sequence[Piece]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each with the time at which its line was complete."""
    rest = b""
    for ms, data in [*pieces, *((ms, b"\n") for ms, _ in pieces[-1:])]:
        lines, _, rest = (rest + data).rpartition(b"\n")
        for event in events(lines):
            yield ms, event


def _chunk(ms: float, choice: dict[str, Any]) -> Chunk:
    delta = choice.get("delta") or {}
    calls = (
        (own.get("index") or 0, own.get("function") or {}) for own in delta.get("tool_calls") or ()
    )
    return Chunk(
        ms,
        delta.get("reasoning") or delta.get("reasoning_content") or "",
        delta.get("content") or choice.get("text") or "",
        [(index, own.get("name") or "", own.get("arguments") or "") for index, own in calls],
        list(map(int, choice.get("token_ids") or ())),
    )


def sendable(asked: dict[str, Any], model: str | None, max_tokens: int) -> dict[str, Any]:
    """One streamed reply of that length, from that model or the server's own."""
    body = {key: value for key, value in asked.items() if value is not None}
    for key in ("model", "n", "max_completion_tokens"):
        body.pop(key, None)
    return body | STREAMED | {"max_tokens": max_tokens} | ({"model": model} if model else {})


def stop_words(body: dict[str, Any]) -> list[str]:
    words = body.get("stop") or []
    return [words] if isinstance(words, str) else list(words)
