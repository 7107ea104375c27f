"""What each route's answer holds, streamed or whole, as a reply with its rounds.

Only recent builds give token ids on the routes that take a whole request. Even there,
/v1/responses and /v1/messages give none, so the chat route stands in for them.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

from pydantic import TypeAdapter

from pytest_specdec.engines.llamacpp.samplers import sampling_of
from pytest_specdec.engines.shared.transport import events
from pytest_specdec.errors import InvalidReplyError, RequestError
from pytest_specdec.prompts.recorded import COMPLETIONS, MESSAGES, RESPONSES
from pytest_specdec.records import Finding, Reply
from pytest_specdec.records.replies import received_parts

CHAT = "/v1/chat/completions"
COUNTS_TOKENS = {MESSAGES: f"{MESSAGES}/count_tokens", RESPONSES: f"{RESPONSES}/input_tokens"}
_WITH_IDS = {"stream": False, "verbose": True, "return_tokens": True}
_LIMITS = ("n_predict", "max_completion_tokens", "max_output_tokens")  # these beat max_tokens
_REPLY = TypeAdapter(Reply)
_MOST_TOKENS = 10**6  # a counter beyond it is nonsense, and would fill the memory


def with_ids(body: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """Not streamed, since only then do these routes give token ids."""
    kept = {key: value for key, value in body.items() if key not in _LIMITS}
    return kept | _WITH_IDS | {"max_tokens": max_tokens}


def in_full(answer: dict[str, Any], needs_ids: bool) -> dict[str, Any]:
    """An answer as /completion would give it. An older build's chat route has only the text."""
    if needs_ids or "__verbose" in answer:
        return dict(answer["__verbose"])
    text = answer["choices"][0]["message"].get("content") or ""
    return {"timings": answer["timings"], "tokens": [], "content": text}


def hello(route: str) -> dict[str, Any]:
    """The smallest request, to see what a route gives back."""
    bodies: dict[str, dict[str, Any]] = {COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
    return with_ids(bodies.get(route, {"messages": [{"role": "user", "content": "Hi"}]}), 1)


def detour(route: str) -> Finding:
    return Finding(
        "other-route",
        f"This build's {route} gives no token ids, so the same prompts went by another route. "
        "A fault in that route alone would not show.",
    )


def received_in(answer: dict[str, Any]) -> dict[str, str]:
    """Empty for a route that has no choices."""
    for choice in answer.get("choices") or ():
        message = choice.get("message") or {"content": choice.get("text")}
        functions = (call.get("function") or {} for call in message.get("tool_calls") or ())
        return received_parts(
            message.get("content") or "",
            message.get("reasoning_content") or "",
            [(own.get("name") or "", str(own.get("arguments") or "")) for own in functions],
            choice.get("finish_reason") or "",
        )
    return {}


@dataclass(slots=True)
class _Chunk:
    tokens: list[int]
    text: str
    predicted: int
    drafted: int
    accepted: int


def read_stream(body: bytes, k_limit: int | None, asked: dict[str, Any] | None = None) -> Reply:
    chunks, final = [], None
    for event in events(body):
        timings = event.get("timings") or {}
        counters = [timings.get(key, 0) for key in ("predicted_n", "draft_n", "draft_n_accepted")]
        if not all(0 <= count <= _MOST_TOKENS for count in counters):
            raise InvalidReplyError(f"its counters can't be true: {counters}")
        chunks.append(_Chunk(event.get("tokens", []), event.get("content", ""), *counters))
        if event.get("stop"):
            final = event
    if final is None or not final.get("timings"):
        raise RequestError("the reply broke off before its end")
    tokens = [token for chunk in chunks for token in chunk.tokens]
    drafted, accepted = _rounds(chunks, k_limit)
    ends = zip(accumulate(len(chunk.text) for chunk in chunks), chunks, strict=True)
    return reply_of(
        final | {"tokens": tokens, "content": "".join(chunk.text for chunk in chunks)},
        asked or {},
        token_ends=[end for end, chunk in ends for _ in chunk.tokens],
        lost_ids=_lost_ids(chunks),
        drafted=drafted,
        accepted=accepted,
    )


def round_times(body: bytes, reply: Reply) -> list[float]:
    """Each token's chunk has the time so far. Empty where there is a gap among them."""
    clock: list[Any] = [
        (e.get("timings") or {}).get("predicted_ms") for e in events(body) if e.get("tokens")
    ]
    ends = accumulate((kept + 1 for kept in reply.accepted), initial=0)
    times = [] if reply.lost_ids or None in clock else [clock[at] for at in ends if at < len(clock)]
    round_ms = [round(float(end - start), 4) for start, end in pairwise(times)]
    return round_ms if all(0 < ms < 1e9 for ms in round_ms) else []


def reply_of(
    final: dict[str, Any], asked: dict[str, Any], lost_ids: bool = False, **rounds: list[int]
) -> Reply:
    timings, tokens, stop = final["timings"], final["tokens"], final.get("stop_type", "limit")
    needed = ("prompt_n", "prompt_ms", "predicted_n", "predicted_ms")
    told = ("predicted_per_second", "draft_n", "draft_n_accepted", "cache_n")
    if None in (timings["prompt_ms"], timings["predicted_ms"]):  # how the server writes NaN
        raise InvalidReplyError("its times are not numbers")
    settings = asked | final.get("generation_settings", {})
    words = settings.get("stop") or []
    reply = _REPLY.validate_python(
        {key: timings[key] for key in (*needed, *filter(timings.__contains__, told))}
        | {
            "stop": stop,
            "slot": None if final.get("id_slot") == -1 else final.get("id_slot"),
            "sampling": sampling_of(settings, asked),
            "max_tokens": _token_limit(asked, settings),
            "stop_words": [words] if isinstance(words, str) else words,
            "truncated": final.get("truncated", False),
            "token_count": len(tokens)
            if stop == "eos" and not lost_ids
            else timings["predicted_n"],
            "lost_ids": lost_ids,
            "tokens": tokens,
            "text": final["content"].encode(errors="replace").decode(),
            **rounds,
        }
    )
    if reply.is_impossible:
        raise InvalidReplyError(
            f"its figures can't be true: {reply.draft_n_accepted} of {reply.draft_n} drafted "
            f"tokens accepted, in {reply.prompt_ms} and {reply.predicted_ms} ms"
        )
    return reply


def _token_limit(asked: dict[str, Any], settings: dict[str, Any]) -> int | None:
    """The server's own -n can be lower than the request's."""
    limits = [own.get(key, -1) for own in (asked, settings) for key in ("n_predict", "max_tokens")]
    return min((limit for limit in limits if limit > 0), default=None)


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
