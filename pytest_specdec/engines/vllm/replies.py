"""vLLM's stream as a reply. Its rounds come from its own metrics, or from the server's totals."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from pytest_specdec.engines.shared.openai_stream import Stream
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.errors import InvalidReplyError, RequestError, ServerError
from pytest_specdec.records import Reply

GENERATED, CACHED = "generation_tokens", "prompt_tokens_cached"
STEPS, DRAFTED = "spec_decode_num_drafts", "spec_decode_num_draft_tokens"
_ACCEPTED = "spec_decode_num_accepted_tokens"
_BY_POSITION = f"{_ACCEPTED}_per_pos/"
_SAMPLE = re.compile(r"^vllm:(\w+)_total(\{.*\})? ([\d.e+]+)$", re.MULTILINE)
_POSITION = re.compile(r'[{,]position="(\d+)"')
_MOST_STEPS = 10**6

Round = tuple[int, int]  # tokens drafted, and accepted
Totals = Counter[str]
Decode = Callable[[Sequence[int]], str]


def totals_in(text: str) -> Totals:
    """Summed over the server's engines. A draft position follows its counter's name."""
    totals = Totals()
    for name, labels, value in _SAMPLE.findall(text):
        position = _POSITION.search(labels)
        totals[f"{name}/{position[1]}" if position else name] += round(float(value))
    return totals


def rounds_of_metrics(told: Any, sizes: Sequence[int]) -> list[Round] | None:
    """From `metrics.speculative_decoding`. None if that is missing, or has another form."""
    with suppress(TypeError, LookupError, ValueError, AttributeError):
        if told.get("per_step_drafted"):
            pairs = zip(told["per_step_drafted"], told["per_step_accepted"], strict=True)
            return _if_possible([(int(drafted), int(kept)) for drafted, kept in pairs])
        return _rounds(
            list(map(int, told["acceptance_histogram"])), told["num_draft_tokens"], sizes
        )
    return None


def longest_draft(totals: Totals) -> int:
    return sum(name.startswith(_BY_POSITION) for name in totals)


def rounds_of_totals(rise: Totals, sizes: Sequence[int]) -> list[Round] | None:
    if not rise.keys() >= {STEPS, DRAFTED, _ACCEPTED}:
        return None
    # How many rounds accepted at least 0 tokens, at least 1, and so on.
    at_least = [rise[STEPS], *(rise[f"{_BY_POSITION}{at}"] for at in range(longest_draft(rise)))]
    if sum(at_least[1:]) != rise[_ACCEPTED]:
        return None
    histogram = [more - fewer for more, fewer in pairwise([*at_least, 0])]
    return _rounds(histogram, rise[DRAFTED], sizes)


def _rounds(histogram: list[int], drafted: int, sizes: Sequence[int]) -> list[Round] | None:
    """`histogram` counts the rounds by their accepted tokens. The chunks' sizes order them."""
    if min(histogram) < 0 or (steps := sum(histogram)) > _MOST_STEPS:
        return None
    left, accepted = Counter(dict(enumerate(histogram))), []
    for size in sizes[1:]:
        if left[size - 1]:
            left[size - 1] -= 1
            accepted.append(size - 1)
    accepted += left.elements()
    # Only the sum of the drafts is told, so what wasn't accepted is spread evenly.
    lengths = list(accepted)
    for _ in range(min(drafted, steps * len(histogram)) - sum(accepted)):
        lengths[lengths.index(min(lengths))] += 1
    return list(zip(lengths, accepted, strict=True)) if sum(lengths) == drafted else None


def _if_possible(rounds: list[Round]) -> list[Round] | None:
    return rounds if all(0 <= kept <= drafted < _MOST_STEPS for drafted, kept in rounds) else None


def covering(rounds: list[Round], count: int) -> list[Round]:
    """Those that gave a reply of `count` tokens. vLLM doesn't list the passes without a draft."""
    kept, produced = [], 1
    for drafted, accepted in rounds:
        if produced < count:
            kept.append((drafted, accepted))
            produced += accepted + 1
    return kept + [(0, 0)] * (count - produced)


@dataclass
class Watch:
    rise: Totals | None = None  # once the request has ended, if no other of ours ran beside it


class Meter:
    """Reads /metrics before and after a request."""

    def __init__(self, http: Transport) -> None:
        self._http, self._lock = http, threading.Lock()
        self._begun = self.in_flight = 0

    def read(self) -> Totals:
        with suppress(RequestError, ServerError, ValueError, OverflowError):
            return totals_in(self._http.send("/metrics", None, 30).decode(errors="replace"))
        return Totals()

    @contextmanager
    def watching(self, is_wanted: bool) -> Iterator[Watch]:
        with self._lock:
            self._begun += 1
            self.in_flight += 1
            number, is_alone = self._begun, self.in_flight == 1
        watch = Watch()
        try:
            before = self.read() if is_wanted and is_alone else Totals()
            yield watch
            after = self.read() if GENERATED in before and self._begun == number else Totals()
            if GENERATED in after and self._begun == number:
                after.subtract(before)
                watch.rise = after
        finally:
            with self._lock:
                self.in_flight -= 1


def reply_of(stream: Stream, by_own_clock: bool, decode: Decode) -> Reply:
    """Its text leaves tool calls out, since a parser rewrites what their tokens spell."""
    text = "".join(chunk.text for chunk in stream.chunks)
    reply = stream.reply(text)
    tokens = [token for chunk in stream.chunks for token in chunk.ids]
    reply = replace(reply, tokens=tokens, lost_ids=len(tokens) != reply.token_count)
    if isinstance(word := stream.ending.get("stop_reason"), str) and not reply.lost_ids:
        tokens = _up_to(word, tokens, len(stream.chunks[-1].ids), decode)
        reply = replace(reply, stop="word", tokens=tokens, token_count=len(tokens))
    return _by_own_clock(reply, stream.totals.get("metrics") or {}) if by_own_clock else reply


def _up_to(word: str, tokens: list[int], last_round: int, decode: Decode) -> list[int]:
    """Drop ids that the last round has after the stop word, or the reply seems to run past it."""
    ends = range(len(tokens) - last_round + 1, len(tokens))
    return tokens[: next((end for end in ends if word in decode(tokens[:end])), len(tokens))]


def _by_own_clock(reply: Reply, metrics: dict[str, Any]) -> Reply:
    first_ms, rest_ms = metrics.get("time_to_first_token_ms"), metrics.get("generation_time_ms")
    if first_ms is None or rest_ms is None:
        return reply
    waited_ms = metrics.get("queue_time_ms") or 0
    reply = replace(reply, prompt_ms=float(waited_ms + first_ms), predicted_ms=float(rest_ms))
    if reply.is_impossible:
        raise InvalidReplyError(f"its times can't be true: {first_ms} and {rest_ms} ms")
    return reply


def spec_metrics(stream: Stream) -> dict[str, Any]:
    return dict((stream.totals.get("metrics") or {}).get("speculative_decoding") or {})


def with_counts(reply: Reply, stream: Stream, rise: Totals | None, may_draft: bool) -> Reply:
    """`rise` is that of the server's totals. It counts only if this reply explains all of it."""
    sizes = [len(chunk.ids) for chunk in stream.chunks]
    rounds = rounds_of_metrics(spec_metrics(stream), sizes) if may_draft else []
    unexplained = rise[GENERATED] - reply.predicted_n if rise is not None else 0
    # The totals also have the tokens of a round that a stop word cut short.
    cut = longest_draft(rise) if rise and reply.stop == "word" else 0
    if rise is not None and 0 <= unexplained <= cut:
        rounds = rounds_of_totals(rise, sizes) if rounds is None else rounds
        cached = reply.cache_n or min(max(0, rise[CACHED]), reply.depth)
        reply = replace(reply, cache_n=cached, prompt_n=reply.depth - cached)
    reply = replace(reply, among_others=unexplained > cut)
    if rounds is None:
        return replace(reply, uncounted=True)
    rounds = covering(rounds, reply.token_count)
    drafted, accepted = [size for size, _ in rounds], [kept for _, kept in rounds]
    return replace(
        reply,
        drafted=drafted,
        accepted=accepted,
        draft_n=sum(drafted),
        draft_n_accepted=sum(accepted),
    )
