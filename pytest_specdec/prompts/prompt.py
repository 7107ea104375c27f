"""One prompt."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from pytest_specdec.cache import digest
from pytest_specdec.prompts.recorded import CHAT, COMPLETIONS
from pytest_specdec.records.index import ServerCounts
from pytest_specdec.records.replies import GREEDY

_BETWEEN_OBJECTS = b"}, {"


def in_pieces(request_json: bytes) -> tuple[bytes, ...]:
    """Cut between its messages and tools, so that a log's requests can share those."""
    return tuple(request_json.split(_BETWEEN_OBJECTS))


@dataclass(frozen=True, kw_only=True)
class Prompt:
    id: str  # unique among the requests of a run
    origin: str = ""  # where we made it from another request, that one's id
    messages: tuple[tuple[str, str], ...]  # (role, content)
    chat: tuple[bytes, ...] | None = None  # the whole request, if it has more: see `in_pieces`
    route: str = CHAT
    sent: tuple[bytes, ...] = ()  # the request in that route's own form: see `in_pieces`
    model: str = ""  # that the request names, which may be an adapter
    conversation: str = ""  # shared by the requests of one
    # The request before it in a recorded conversation, which its server would have cached.
    previous: "Prompt | None" = field(default=None, compare=False, repr=False)
    greedy: bool = False
    domain: str = "general"
    benchmark: str = ""
    later_turns: tuple[str, ...] = ()
    # A later turn: it is asked after this one and the baseline's reply to it.
    follows: "Prompt | None" = None
    # Replaced by as many made-up tokens: the kind, and its seed.
    synthetic: tuple[str, int] | None = None
    # Cut to so many tokens.
    length: int | None = None
    # What a recording tells: the real reply's length, and when the request came and ended.
    reply_tokens: int | None = None
    span: tuple[float, float] | None = None
    counts: ServerCounts | None = None
    # What a session's walk adds. With any of the first two, it goes as tokens.
    extra: Literal["depth", "users", "threads"] | None = None  # why it is no turn of the traffic
    padded_to: int | None = None  # tokens, with made-up code in front
    limit: int | None = None  # of its reply, where that isn't the usual one

    @property
    def source(self) -> str:
        """The id that the user knows it by."""
        return self.origin or self.id

    @cached_property
    def size(self) -> int:
        """In characters."""
        own = sum(len(content) for _, content in self.messages)
        return own + (self.follows.size if self.follows else 0)

    @property
    def text(self) -> str:
        return "\n\n".join(content for _, content in self.messages)

    @property
    def request(self) -> dict[str, Any]:
        plain = {"messages": [{"role": role, "content": text} for role, text in self.messages]}
        return dict(json.loads(self._chat_json)) if self.chat else plain

    @property
    def original(self) -> dict[str, Any]:
        """The request in its route's own form. Empty for the chat route."""
        return dict(json.loads(_BETWEEN_OBJECTS.join(self.sent) or "{}"))

    @property
    def is_raw(self) -> bool:
        """Its text is the whole prompt, and takes no chat template."""
        return self.route == COMPLETIONS

    @property
    def _chat_json(self) -> str:
        return _BETWEEN_OBJECTS.join(self.chat or ()).decode()

    @property
    def own_limit(self) -> int | None:
        """The longest reply that it asks for."""
        limit = int(self.request.get("max_tokens", 0)) if self.chat else 0
        return limit if limit > 0 else None

    @property
    def has_media(self) -> bool:
        contents = (message["content"] for message in self.request["messages"])
        return any("text" not in part for own in contents if isinstance(own, list) for part in own)

    @property
    def stratum(self) -> str:
        return f"{self.domain}/{self.benchmark}"

    @property
    def variant(self) -> str:
        if self.greedy:
            return GREEDY
        if self.extra:
            return self.extra
        return f"{self.synthetic[0]}:{self.synthetic[1]}" if self.synthetic else "real"

    @cached_property
    def content(self) -> str:
        """A digest of what is asked, whatever it is called."""
        earlier = self.follows.content if self.follows else None
        more = filter(None, [self._chat_json, self.greedy, self.route, self.extra, self.padded_to])
        return digest([self.messages, earlier, self.synthetic, self.length, *more])

    def greedy_twin(self) -> "Prompt":
        return replace(
            self,
            id=f"{self.id}@{GREEDY}",
            origin=self.source,
            greedy=True,
            previous=None,
            limit=None,
        )

    def as_extra(self, why: Literal["depth", "users", "threads"], number: int) -> "Prompt":
        name = f"{self.id}@{why}{number}"
        return replace(self, id=name, origin=self.source, extra=why, previous=None)

    def turns(self) -> list["Prompt"]:
        """The conversation as one prompt for each turn."""
        if not self.later_turns:
            return [self]
        turns = [replace(self, later_turns=(), conversation=self.id)]
        for number, text in enumerate(self.later_turns, 2):
            turn = replace(turns[0], id=f"{self.id}#{number}", messages=(("user", text),))
            turns.append(replace(turn, follows=turns[-1], previous=turns[-1]))
        return turns

    def repeated(self, lap: int) -> "Prompt":
        """The same prompt under another id, for a later lap through a short set."""
        if lap == 0:
            return self
        follows = self.follows.repeated(lap) if self.follows else None
        return replace(self, id=f"{self.id}~{lap + 1}", origin=self.source, follows=follows)


def cycle_from(prompts: list[Prompt], start: int, count: int) -> list[Prompt]:
    """`count` prompts from position `start`, going round as often as it takes."""
    laps = (divmod(position, len(prompts)) for position in range(start, start + count))
    return [prompts[index].repeated(lap) for lap, index in laps]
