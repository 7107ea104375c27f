"""Find the conversations in a log.

A request goes on from an earlier one if it starts with all of that one's messages. An agent may
have rewritten those, so it is also enough to hold that one's question, with a reply after it.
Shared examples link nothing, since no request ends on them.
"""

import random
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, takewhile

from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Turn

_Message = tuple[str, str]
_CANDIDATES = 32  # the latest so many under each key, which keeps the time linear
_TELLING_CHARS = 20  # a shorter question, such as "go on", turns up in any conversation
_WORDS = (  # noqa: SIM905
    "account batch cache cursor device entry field folder graph header index item job key layer "
    "limit node offset order packet page queue record region route score session signal slot "
    "source state stream table task token user value vertex window worker"
).split()


def threaded(prompts: list[Prompt]) -> list[Prompt]:
    """Each with its conversation and the request before it. A row may also name its own."""
    chats, texts = _Chats(), _Texts()
    latest: dict[str, Prompt] = {}
    found = []
    for prompt in prompts:
        earlier = texts if prompt.is_raw else chats
        given = prompt.conversation and f"{prompt.benchmark}/{prompt.conversation}"
        name = given or earlier.conversation_of(prompt) or prompt.id
        earlier.add(prompt, name)
        latest[name] = replace(prompt, conversation=name, previous=latest.get(name))
        found.append(latest[name])
    return [p if latest[p.conversation].previous else replace(p, conversation="") for p in found]


def conversations_in(prompts: list[Prompt]) -> list[list[Prompt]]:
    found: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        found.setdefault(prompt.conversation or prompt.id, []).append(prompt)
    return list(found.values())


@dataclass(frozen=True)
class _Question:
    """A message that a request ended on: one of those after its last reply."""

    text: str
    conversation: str
    request: list[_Message]
    last_reply: _Message | None

    @cached_property
    def exchanges(self) -> set[tuple[_Message, _Message]]:
        return set(pairwise(self.request))

    def is_answered_by(self, exchange: tuple[_Message, _Message], held: set[_Message]) -> bool:
        """`held` are all the messages of the request that has the exchange."""
        text = exchange[0][1]
        same_lead_in = self.last_reply is None or self.last_reply in held
        return (
            (same_lead_in or len(text) >= _TELLING_CHARS)
            and _is_left_of(text, self.text)
            and exchange not in self.exchanges  # or it is an example that both have
        )


class _Chats:
    """The chat requests so far."""

    def __init__(self) -> None:
        self._by_history: dict[int, str] = {}
        self._by_ends: dict[int, deque[_Question]] = defaultdict(lambda: deque(maxlen=_CANDIDATES))

    def add(self, prompt: Prompt, conversation: str) -> None:
        messages = _dialogue(prompt)
        self._by_history[_histories(messages)[-1]] = conversation
        unanswered = list(takewhile(lambda message: message[0] != "assistant", reversed(messages)))
        last_reply = next((m for m in reversed(messages) if m[0] == "assistant"), None)
        for _, text in unanswered:
            question = _Question(text, conversation, messages, last_reply)
            for key in {key for size in _sizes(text) for key in _ends(text, size)}:
                self._by_ends[key].appendleft(question)

    def conversation_of(self, prompt: Prompt) -> str | None:
        """The latest message that links it to an earlier request decides."""
        messages = _dialogue(prompt)
        held = set(messages)
        steps = zip(_histories(messages)[1:], pairwise(messages), strict=False)
        for history, exchange in reversed(list(steps)):
            if history in self._by_history:
                return self._by_history[history]
            if questions := list(self._answered_by(exchange, held)):
                return min(questions, key=lambda asked: _distance(asked, held)).conversation
        return None

    def _answered_by(
        self, exchange: tuple[_Message, _Message], held: set[_Message]
    ) -> Iterator[_Question]:
        (_, text), (next_role, _) = exchange
        if text and next_role == "assistant":
            for key in dict.fromkeys(_ends(text, _sizes(text)[-1])):
                yield from (
                    q for q in self._by_ends.get(key, ()) if q.is_answered_by(exchange, held)
                )


class _Texts:
    """The raw prompts so far. One goes on from the longest that it starts with."""

    def __init__(self) -> None:
        self._by_start: dict[int, deque[tuple[str, str]]] = defaultdict(
            lambda: deque(maxlen=_CANDIDATES)
        )

    def add(self, prompt: Prompt, conversation: str) -> None:
        text = prompt.text
        self._by_start[hash(text[: _sizes(text)[-1]])].appendleft((text, conversation))

    def conversation_of(self, prompt: Prompt) -> str | None:
        text = prompt.text
        for size in reversed(_sizes(text)):
            for earlier, conversation in self._by_start.get(hash(text[:size]), ()):
                if len(earlier) < len(text) and text.startswith(earlier):
                    return conversation
        return None


def _dialogue(prompt: Prompt) -> list[_Message]:
    """Agents change their system text as they go, so it doesn't count."""
    return [message for message in prompt.messages if message[0] not in ("system", "developer")]


def _histories(messages: list[_Message]) -> list[int]:
    """A hash of the first n messages, for each n from 0."""
    return list(accumulate(messages, lambda history, message: hash((history, message)), initial=0))


def _sizes(text: str) -> list[int]:
    """The powers of two up to its length. Its start or end of any length shares one with it."""
    return [1 << power for power in range(len(text).bit_length())]


def _ends(text: str, size: int) -> tuple[int, int]:
    return hash(text[:size]), hash(text[-size:])


def _is_left_of(text: str, whole: str) -> bool:
    """Whether it is all of `whole`, or all but a reminder after or before it."""
    size = len(text)
    starts = whole.startswith(text) and not whole[size - 1 : size + 1].isalnum()
    ends = whole.endswith(text) and not whole[-size - 1 :][:2].isalnum()
    return text == whole or starts or ends


def _distance(question: _Question, held: set[_Message]) -> tuple[int, int]:
    """The nearest shares the most messages, and then has the least added to its text."""
    return -len(held.intersection(question.request)), len(question.text)


def turns_of(prompts: Sequence[Prompt], limit: int | None, are_ours: bool = False) -> list[Turn]:
    """`limit` is that of a bare prompt's reply. A client's request has its own, or none."""
    replies, users = shown_replies(prompts), _users(prompts)
    return [
        Turn(
            prompt=prompt.id,
            size=prompt.size,
            domain=prompt.domain,
            is_later=prompt.previous is not None,
            is_ours=are_ours,
            shared=_shared(prompt, prompt.previous or before, replies),
            reply_size=len(replies[prompt.id]) if prompt.id in replies else None,
            reply_tokens=prompt.counts.predicted_n if prompt.counts else prompt.reply_tokens,
            recorded=prompt.counts,
            limit=prompt.own_limit or (None if prompt.chat or prompt.id in replies else limit),
            users=users.get(prompt.id, 1),
        )
        for before, prompt in pairwise([None, *prompts])
        if prompt
    ]


def shown_replies(prompts: Sequence[Prompt]) -> dict[str, str]:
    """By prompt id, the real reply, where the next turn's history has it."""
    found = {}
    for prompt in prompts:
        texts = (text for role, text in reversed(prompt.messages) if role == "assistant")
        reply = next(texts, None)
        if prompt.previous and reply and ("assistant", reply) not in prompt.previous.messages[-3:]:
            found[prompt.previous.id] = reply
    return found


def _shared(prompt: Prompt, before: Prompt | None, replies: Mapping[str, str]) -> int:
    if prompt.follows:
        return prompt.follows.size
    total, earlier = 0, before.messages if before else ()
    for (role, text), (earlier_role, earlier_text) in zip(prompt.messages, earlier, strict=False):
        if (role, text) != (earlier_role, earlier_text):
            return total + _common_start(text, earlier_text)
        total += len(text)
    return total + (len(replies.get(before.id, "")) if before and prompt.previous else 0)


def _common_start(text: str, other: str) -> int:
    """By bisection, since texts run to megabytes."""
    return bisect_left(range(len(other)), True, key=lambda at: not text.startswith(other[: at + 1]))


def _users(prompts: Sequence[Prompt]) -> dict[str, int]:
    """How many requests were open halfway through each."""
    spans = {prompt.id: prompt.span for prompt in prompts if prompt.span}
    starts, ends = (sorted(span[side] for span in spans.values()) for side in (0, 1))
    middles = {name: sum(span) / 2 for name, span in spans.items()}
    return {
        name: max(1, bisect_right(starts, middle) - bisect_left(ends, middle))
        for name, middle in middles.items()
    }


def filler(size: int) -> str:
    """At least so many characters of made-up code, with little in it for a drafter to copy."""
    rng, lines, total = random.Random(0), list[str](), 0
    while total < size:
        name, owner, verb, argument = rng.sample(_WORDS, 4)
        lines.append(f"{name}_{len(lines)} = {owner}.{verb}({argument}, {rng.randrange(999)})\n")
        total += len(lines[-1])
    return "".join(lines)
