"""Each turn of the traffic in tokens: its depth, what is new in it, and its reply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_specdec.analysis.basis.intervals import Floats
from pytest_specdec.analysis.speed.loops import loops
from pytest_specdec.records import Record, Turn
from pytest_specdec.records.traffic import CHARS_PER_TOKEN


@dataclass(frozen=True, kw_only=True)
class Lengths:
    depth: Floats
    cached: Floats
    reply: Floats
    users: Floats
    guessed: Floats  # 1 where nothing shows the reply's length
    examples: int  # of whole replies, which the guess is the mean of
    is_floor: bool  # none of those ended, so the guess is too low

    def share_beyond(self, start: int) -> float:
        """Of the replies' tokens, those that come after a reply's first `start`."""
        return float(np.maximum(0, self.reply - start).sum() / self.reply.sum())


def lengths_of(turns: Sequence[Turn], records: Sequence[Record]) -> Lengths:
    """`records` are the baseline's."""
    ran = {record.prompt: record for record in records if record.variant == "real"}
    intercept, slope = _tokens_by_size([(t.size, ran[t.prompt]) for t in turns if t.prompt in ran])
    depth = np.array([_depth(ran.get(t.prompt), intercept + slope * t.size) for t in turns])
    new = np.array([slope * (t.size - t.shared) if t.shared else np.inf for t in turns])
    known = _known_lengths(turns, records)
    told = _known_lengths(turns, list(ran.values()))  # a whole reply to these only tests the speed
    wholes = [r for r in records if r.variant == "whole" and not (loops(r) or _turn_of(r) in told)]
    # Where whole replies were needed, those that ended early are no fair sample of the rest.
    examples = [float(record.token_count) for record in wholes] or list(known.values())
    usual = float(np.mean(examples or [r.token_count for r in ran.values()]))
    reply = [
        known.get(t.prompt) or min(t.limit or np.inf, max(usual, _at_least(ran.get(t.prompt))))
        for t in turns
    ]
    return Lengths(
        depth=depth,
        cached=depth - np.clip(new, 1, depth),
        reply=np.array(reply, float),
        users=np.array([turn.users for turn in turns], float),
        guessed=np.array(
            [t.prompt not in known and usual < (t.limit or np.inf) for t in turns], float
        ),
        examples=len(examples),
        is_floor=not examples or (bool(wholes) and all(r.stop == "limit" for r in wholes)),
    )


def unknown_lengths(turns: Sequence[Turn], records: Sequence[Record]) -> set[str]:
    """Turns that only a whole reply can tell the length of. Empty if most lengths are known."""
    known = _known_lengths(turns, records)
    ran = [record.prompt for record in records if record.variant == "real"]
    unknown = set(ran) - known.keys()
    return unknown if 2 * len(unknown) > len(known) else set()


def long_replies(turns: Sequence[Turn], records: Sequence[Record], cap: int) -> set[str]:
    """Turns whose replies are far longer than `cap`, if those have most of the tokens."""
    known = _known_lengths(turns, records)
    long = {name: length for name, length in known.items() if length > 2 * cap}
    return set(long) if 2 * sum(long.values()) > sum(known.values()) else set()


def _known_lengths(turns: Sequence[Turn], records: Sequence[Record]) -> dict[str, float]:
    ran = {_turn_of(r): r for r in records if r.variant in ("real", "whole")}
    shown = _shown_lengths(turns, ran)
    found = {}
    for turn in turns:
        record = ran.get(turn.prompt)
        length = turn.reply_tokens or shown.get(turn.prompt)
        if not length and record and (record.stop != "limit" or _is_at_its_limit(record, turn)):
            length = record.token_count
        if length:
            found[turn.prompt] = float(length)
    return found


def _is_at_its_limit(record: Record, turn: Turn) -> bool:
    return bool(turn.limit) and (record.max_tokens or record.token_count) >= (turn.limit or 0)


def _shown_lengths(turns: Sequence[Turn], ran: dict[str, Record]) -> dict[str, float]:
    """From the history, unless most replies outgrow it, as when an agent drops the thinking."""
    chars, tokens = sum(len(r.text) for r in ran.values()), sum(r.token_count for r in ran.values())
    per_char = tokens / chars if chars else 1 / CHARS_PER_TOKEN
    shown = {t.prompt: max(1, t.reply_size * per_char) for t in turns if t.reply_size}
    outgrown = [_outgrows(ran[name], length) for name, length in shown.items() if name in ran]
    return {} if 2 * sum(outgrown) > len(outgrown) else shown


def _outgrows(record: Record, shown: float) -> bool:
    """One that our limit cut short would have gone further."""
    return record.token_count > (1.25 if record.stop == "limit" else 2) * shown


def _turn_of(record: Record) -> str:
    return record.source


def _at_least(record: Record | None) -> float:
    return record.token_count if record else 0


def _depth(record: Record | None, estimate: float) -> float:
    return record.depth if record and record.depth else max(1, estimate)


def _tokens_by_size(seen: list[tuple[int, Record]]) -> tuple[float, float]:
    """A line, whose intercept is the template and the tools."""
    sizes, depths = np.array([(size, record.depth) for size, record in seen], float).T
    if not depths.all():
        return 0, 1 / CHARS_PER_TOKEN
    if np.ptp(sizes) > 0.2 * sizes.max():
        slope, intercept = np.polyfit(sizes, depths, 1)
        if slope > 0:
            return float(intercept), float(slope)
    return 0, float(depths.sum() / max(1, sizes.sum()))
