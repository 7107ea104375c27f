"""A server's reply to one request, or its failure to give one, live or in its log."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

SENTINEL_TOK_PER_S = 1e5
GREEDY = "greedy"  # the variant of a request that is repeated at temperature 0, for its output


@dataclass(frozen=True, slots=True, kw_only=True)
class Grammar:
    """What held a reply to a form, such as a tool call's."""

    rules: str
    opening: str = ""  # the end of the prompt, which the rules take in too
    triggers: tuple[str, ...] = ()  # regular expressions; with any, the rules start at a match

    def texts_held(self, written: str) -> list[str]:
        """The ends of `written` that the rules may have started on. Empty before any trigger."""
        if not self.triggers:
            return [self.opening + written]
        matches = (match for own in self.triggers for match in re.finditer(own, written))
        return [written[start:] for start in sorted(set(map(_first_group_start, matches)))]


def _first_group_start(match: re.Match[str]) -> int:
    filled = (number for number, text in enumerate(match.groups(), 1) if text)
    return match.start(next(filled, 0))


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How a reply's tokens were chosen, when that wasn't plainly the likeliest each time."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    heated_first: bool = False  # the temperature applies before the cuts
    reshaped: bool = False  # by a sampler that we can't follow, such as XTC
    constrained: bool = False  # by a grammar
    penalties: dict[str, Any] = field(default_factory=dict)  # in the server's own words
    unknown: str | None = None  # why no probe can show what a token was drawn from
    grammar: Annotated[Grammar | None, Field(exclude=True)] = None  # too long to store each time


def received_parts(
    text: str, reasoning: str, calls: Iterable[tuple[str, str]], finish_reason: str
) -> dict[str, str]:
    """`calls` are names with their arguments. A call's id is random, so it is left out."""
    parts = {
        "text": text,
        "reasoning": reasoning,
        "tool calls": "\n".join(f"{name}({_as_values(arguments)})" for name, arguments in calls),
        "finish reason": finish_reason,
    }
    return {name: own.encode(errors="replace").decode().strip() for name, own in parts.items()}


def _as_values(arguments: str) -> str:
    """Builds space their JSON differently, which no client sees."""
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(arguments), ensure_ascii=False, sort_keys=True)
    return arguments


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """One generation, with the server's own counters under the server's names."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float | None = None
    cache_n: int = 0
    slot: int | None = None  # where the server tells it
    draft_n: int = 0
    draft_n_accepted: int = 0
    uncounted: bool = False  # its drafts couldn't be counted, so those zeros mean nothing
    among_others: bool = False  # the server was also answering somebody else
    stop: str = "limit"
    truncated: bool = False  # by the end of the context
    max_tokens: int | None = None  # as asked
    budget_message: str | None = None  # forced, with the closing tag, if thinking has a budget
    stop_words: list[str] = field(default_factory=list)
    token_count: int  # predicted_n, less what old builds count past the end of text
    drafted: list[int] = field(default_factory=list)  # for each round; 0 for a plain pass
    accepted: list[int] = field(default_factory=list)
    round_ms: list[float] = field(default_factory=list)  # where the request asked for them
    tokens: list[int] = field(default_factory=list)
    lost_ids: bool = False  # `tokens` has gaps that couldn't be filled
    text: str = ""
    # What a chat route makes of `text` for its client: see `received_parts`.
    received: dict[str, str] = field(default_factory=dict)
    token_ends: list[int] = field(default_factory=list)  # in `text`, for a few streamed replies
    sampling: Sampling | None = None
    wall_ms: float = 0.0
    untimed_tokens: int = 0  # generated besides: resets, and a repeat to recover ids

    @classmethod
    def of_text(cls, text: str, count: int, stop: str, first_ms: float, wall_ms: float) -> "Reply":
        """From the client's clock alone. `stop` is "eos", "word" or "limit"."""
        return cls(
            prompt_n=0,
            prompt_ms=first_ms,
            predicted_n=count,
            predicted_ms=wall_ms - first_ms,
            token_count=count,
            stop=stop,
            text=text,
            wall_ms=wall_ms,
        )

    @property
    def parts(self) -> dict[str, str]:
        """All that two replies with the same tokens must agree in, by name.

        A reply may end inside a character, which servers write in several ways.
        """
        every = {"raw text": self.text, **self.received}
        return {name: text.replace("\ufffd", "") for name, text in every.items()}

    @property
    def rounds(self) -> int:
        return len(self.drafted) or self.predicted_n - 1 - self.draft_n_accepted

    @property
    def depth(self) -> int:
        """The context's length when the reply began."""
        return self.prompt_n + self.cache_n

    @property
    def is_sampled(self) -> bool:
        return bool(self.sampling and self.sampling.temperature)

    @property
    def tokens_per_round(self) -> float:
        return (self.token_count - 1) / self.rounds

    @property
    def tok_per_s(self) -> float:
        """The first token comes from the prefill, so it is outside `predicted_ms`."""
        return 1000 * (self.token_count - 1) / self.predicted_ms

    @property
    def is_impossible(self) -> bool:
        times = 0 <= self.prompt_ms < math.inf and math.isfinite(self.predicted_ms)
        return not (times and 0 <= self.draft_n_accepted <= self.draft_n)

    @property
    def is_sentinel(self) -> bool:
        if self.predicted_ms <= 0 or self.token_count < 2 or self.rounds < 1 or self.is_impossible:
            return True
        return max(self.tok_per_s, self.predicted_per_second or 0) >= SENTINEL_TOK_PER_S


@dataclass(frozen=True, slots=True)
class Usage:
    """What the machine did during a request. None is a reading that wasn't available."""

    ram_mib: float | None = None
    vram_mib: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    busy: bool = False
    throttled: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(Reply):
    """A timed reply. It is compared only with the baseline's of the same block and prompt."""

    prompt: str
    origin: str = ""  # where we made the request from another, that one's id
    follows_our_reply: bool = False  # its prompt holds the baseline's reply to the turn before
    content: str = ""  # a digest of what was asked
    conversation: str = ""  # shared by its turns
    domain: str = "general"
    stratum: str = ""
    variant: str = "real"
    media: bool = False  # the request had an image or a sound
    users: int = 1  # requests that were sent at once, with this one
    one_core: bool = False  # its times are one thread's CPU time, beside the other build's
    block: str
    audited: bool = True  # of a large wave, only a few replies are held against the baseline's
    launch: str  # shared by the servers that were started together
    started_ms: float = 0.0  # since the block's first request to this server
    usage: Usage = Usage()

    @property
    def source(self) -> str:
        """The id that the user knows its request by."""
        return self.origin or self.prompt


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a request has no record. An incident is kept even if a second try gave one."""

    prompt: str  # empty for a request of our own, such as an audit's
    cause: Literal[
        "over_context",
        "error",
        "baseline_error",
        "invalid",
        "crash",
        "hang",
        "retried",  # a server error that a second try got past
    ]
    message: str
    origin: str = ""  # as a record's

    @property
    def is_incident(self) -> bool:
        return self.is_breakdown or self.cause == "retried"

    @property
    def is_breakdown(self) -> bool:
        return self.cause in ("crash", "hang")


class LoggedRequest(NamedTuple):
    record: Record
    model: str  # empty if the log doesn't go back to its loading
    has_drafter: bool  # a model, which unlike a lookup drafts for any text


class Crash(NamedTuple):
    line: int
    text: str


class Silence(NamedTuple):
    """Why the log would have no requests. It comes last."""

    cause: str  # ends with the remedy
