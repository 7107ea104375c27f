"""Turn a streamed completion into a reply, with each round's counts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pytest_specdec.errors import OverContextError, RequestError
from pytest_specdec.records import Reply


@dataclass(slots=True)
class _Chunk:
    tokens: list[int]
    text: str
    predicted: int
    drafted: int
    accepted: int


def refusal(error: Any, status: int | None = None) -> RequestError:
    error = error if isinstance(error, dict) else {"message": str(error)[:300]}
    message = f"HTTP {status or error.get('code')}: {error.get('message')}"
    over = error.get("type") == "exceed_context_size_error"
    return OverContextError(message) if over else RequestError(message)


def read_stream(body: bytes, k_limit: int | None) -> Reply:
    chunks, final = [], None
    for event in _events(body):
        timings = event.get("timings", {})
        counters = (timings.get(key, 0) for key in ("predicted_n", "draft_n", "draft_n_accepted"))
        chunks.append(_Chunk(event.get("tokens", []), event.get("content", ""), *counters))
        if event.get("stop"):
            final = event
    if final is None or "timings" not in final:
        raise RequestError("the reply broke off before its end")
    timings, last = final["timings"], chunks[-1]
    tokens = [token for chunk in chunks for token in chunk.tokens]
    drafted, accepted = _rounds(chunks, k_limit)
    stop = final.get("stop_type", "limit")
    lost_ids = _lost_ids(chunks)
    return Reply(
        prompt_n=timings["prompt_n"],
        prompt_ms=float(timings["prompt_ms"]),
        predicted_n=timings["predicted_n"],
        predicted_ms=float(timings["predicted_ms"]),
        predicted_per_second=timings.get("predicted_per_second"),
        draft_n=last.drafted,
        draft_n_accepted=last.accepted,
        stop=stop,
        truncated=final.get("truncated", False),
        token_count=len(tokens) if stop == "eos" and not lost_ids else last.predicted,
        lost_ids=lost_ids,
        drafted=drafted,
        accepted=accepted,
        tokens=tokens,
        text="".join(chunk.text for chunk in chunks),
    )


def _events(body: bytes) -> Iterator[dict[str, Any]]:
    for line in body.split(b"\n"):
        field, _, value = line.partition(b":")
        if field in (b"data", b"error") and value.strip() not in (b"[DONE]", b"null"):
            event = json.loads(value.decode(errors="replace"))
            if field == b"error" or "error" in event:
                raise refusal(event.get("error", event))
            yield event


def _rounds(chunks: list[_Chunk], k_limit: int | None) -> tuple[list[int], list[int]]:
    """A rise in the draft counter starts a round. Tokens that no round explains were plain passes.

    Builds differ in what `predicted_n` says within a round, and agree at its last chunk.
    """
    drafted: list[int] = []
    accepted: list[int] = []
    produced, drafted_so_far, accepted_so_far = 1, 0, 0
    for (drafted_now, accepted_now), group in groupby(chunks, lambda c: (c.drafted, c.accepted)):
        members = list(group)
        if drafted_now > drafted_so_far:
            # Only a character that was held back can hide a whole round.
            limit = None if members[0].text.isascii() else k_limit
            for size, kept in _split(
                drafted_now - drafted_so_far, accepted_now - accepted_so_far, limit
            ):
                drafted.append(size)
                accepted.append(kept)
                produced += kept + 1
            drafted_so_far, accepted_so_far = drafted_now, accepted_now
        plain = max(0, members[-1].predicted - produced)
        drafted += [0] * plain
        accepted += [0] * plain
        produced += plain
    return drafted, accepted


def _split(drafted: int, accepted: int, limit: int | None) -> list[tuple[int, int]]:
    """Part merged rounds. A hidden one was shorter than a character, so the last gets most."""
    limit = limit or drafted
    rounds = []
    for start in reversed(range(0, drafted, limit)):
        size = min(limit, drafted - start)
        rounds.append((size, min(size, accepted)))
        accepted -= rounds[-1][1]
    return rounds[::-1]


def _lost_ids(chunks: list[_Chunk]) -> bool:
    """Old builds also count tokens that they never send, but only in the last round."""
    ids = missing = 0
    for predicted, group in groupby(chunks, lambda chunk: chunk.predicted):
        members = list(group)
        ids += sum(len(chunk.tokens) for chunk in members)
        if missing:
            return predicted > ids and any(not chunk.text.isascii() for chunk in chunks)
        missing = max(0, predicted - ids)
        if missing and any(not chunk.text.isascii() for chunk in members):
            return True
    return False
