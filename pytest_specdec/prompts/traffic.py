"""What a log says of the real work: each request's size, its reply, and its neighbours."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Turn

_WORDS = (  # noqa: SIM905
    "account batch cache cursor device entry field folder graph header index item job key layer "
    "limit node offset order packet page queue record region route score session signal slot "
    "source state stream table task token user value vertex window worker"
).split()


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
