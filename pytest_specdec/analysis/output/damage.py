"""Faults of a reply that no rounding excuses: a wrong end, or text that its tokens don't spell."""

import re
from collections import Counter
from dataclasses import replace

from pytest_specdec.records import Audit, Divergence, DivergenceKind, Record, Reply
from pytest_specdec.records.pairs import shared_length

_USUAL_K = 16
_SHOWN_CHARS = 24


def wrong_ending(reply: Reply, base: Reply, k: int) -> tuple[int, DivergenceKind] | None:
    """The position and the kind of the fault. `k` is the longest draft, or 0 if unknown."""
    ours, theirs = len(reply.tokens), len(base.tokens)
    agrees = reply.tokens[:theirs] == base.tokens[:ours]
    if agrees and ours > theirs and base.stop in ("eos", "word"):
        return theirs, "past-end"
    if agrees and ours < theirs and reply.stop in ("eos", "word"):
        return ours, "early-end"
    if base.stop == "eos" and base.tokens[-1] in reply.tokens[:-1]:
        return reply.tokens.index(base.tokens[-1]) + 1, "past-end"
    if _holds_a_stop_word(reply, base) and not _holds_a_stop_word(base, base):
        return ours - 1, "past-end"
    limit = base.max_tokens or reply.max_tokens
    slack = _one_draft(reply, k)
    if limit and ours > max(limit, theirs) + slack:
        return limit, "past-end"
    # Where the two agree, or a limit that we can't see applies, the baseline shows what is owed.
    owed = theirs if agrees or reply.truncated or base.stop == "limit" else limit or 0
    if ours < owed - slack and reply.stop not in ("eos", "word"):
        return ours, "early-end"
    return None


def _holds_a_stop_word(reply: Reply, base: Reply) -> bool:
    return any(word and word in reply.text for word in base.stop_words)


def _one_draft(reply: Reply, k: int) -> int:
    """At the token limit, some builds count a last round whose tokens they don't send."""
    return 1 + max(reply.drafted, default=min(k or _USUAL_K, reply.draft_n))


def differing_part(reply: Reply, base: Reply) -> Divergence | None:
    """Of two replies with the same tokens."""
    ours, theirs = reply.parts, base.parts
    names = (name for name in ours if ours[name] != theirs.get(name, ours[name]))
    return next((damage(name, ours[name], theirs[name]) for name in names), None)


def damaged_part(reply: Reply, base: Reply, spelt: str, body: str) -> Divergence | None:
    """Of a reply that has left the baseline's, so that only its own tokens can tell.

    `spelt` is what they spell, and `body` that without its end of text or its stop word.
    """
    if not _is_spelt_by(reply.text, spelt) or _lost_letters(reply.text, body):
        return damage("raw text", reply.text, spelt)
    if not (reply.received and base.received):
        return None
    for name in ("text", "reasoning"):
        if not _is_spelt_by(reply.received[name], spelt):
            return damage(name, reply.received[name], spelt)
    names = re.findall(r"^([^(\n]*)\(", reply.received["tool calls"], re.MULTILINE)
    if any(name not in spelt for name in names):
        return damage("tool calls", reply.received["tool calls"], base.received["tool calls"])
    if (place := _opening_part(reply)) != _opening_part(base) and _open_alike(reply, base):
        return damage(place, reply.received[place], base.received[place])
    said = reply.received["reasoning"] + reply.received["text"]
    if not reply.received["tool calls"] and _lost_letters(said, body):
        return damage("text", said, body)
    ours, theirs = (own.received["finish reason"] for own in (reply, base))
    has_calls = reply.received["tool calls"] or base.received["tool calls"]
    if reply.stop == base.stop and ours != theirs and not has_calls:
        return damage("finish reason", ours, theirs)
    return None


def _opening_part(reply: Reply) -> str:
    return "reasoning" if reply.received["reasoning"] else "text"


def _open_alike(reply: Reply, base: Reply) -> bool:
    """Their first words come from the same tokens, so those belong in the same part."""
    shared = reply.text[: shared_length(reply.text, base.text)].rstrip()
    ours, theirs = (own.received[_opening_part(own)] for own in (reply, base))
    words = ours[: shared_length(ours, theirs)].rstrip()
    return bool(words) and shared.endswith(words)


def damage(part: str, ours: str, theirs: str) -> Divergence:
    at = 0 if part == "finish reason" else shared_length(ours, theirs)
    return Divergence(
        position=0,
        kind="text",
        part=part,
        expected_text=theirs[at : at + _SHOWN_CHARS],
        actual_text=ours[at : at + _SHOWN_CHARS],
        before=ours[max(0, at - _SHOWN_CHARS) : at],
    )


def _is_spelt_by(text: str, spelt: str) -> bool:
    """A server leaves control tokens and stop words out of its text, and adds nothing."""
    letters = iter(spelt)
    return all(letter in letters for letter in text if letter != "\ufffd" and not letter.isspace())


def _lost_letters(text: str, spelt: str) -> bool:
    """What a server rightly leaves out is at the end, or has markup such as < or { in it."""
    told, owed = ("".join(own.replace("\ufffd", "").split()) for own in (text, spelt))
    left_out = "".join(Counter(owed) - Counter(told))
    return left_out.isalnum() and not owed.startswith(told)


def parting(record: Record, base: Record) -> Audit:
    """Texts tell no token's place, so that is estimated from the characters."""
    at = shared_length(record.text, base.text)
    longer = max(record, base, key=lambda reply: len(reply.text))
    position = longer.token_count * at // max(1, len(longer.text))
    where = damage("raw text", record.text, base.text)
    divergence = replace(where, position=position, kind="parted")
    return Audit(
        prompt=record.prompt,
        block=record.block,
        checked=position + 1,
        total=max(record.token_count, position + 1),
        divergences=[divergence],
    )
