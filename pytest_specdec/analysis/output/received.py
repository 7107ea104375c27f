"""Does the client receive what the tokens say? A server can damage a reply after drawing it."""

import re
from collections import Counter

from pytest_specdec.analysis.basis.sample import shared_length
from pytest_specdec.records import Divergence, Reply

_SHOWN_CHARS = 24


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
