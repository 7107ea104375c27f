"""Each turn of a session in tokens, and a cost by the depth of the context.

Counts have no noise, so recorded ones are taken as they are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import Floats, Noise
from pytest_specdec.records import Record
from pytest_specdec.records.index import CHARS_PER_TOKEN, LONGEST_REPLY, ServerCounts, Turn

SHALLOW = 512  # tokens, below which depth makes no difference
_USUAL_NEW_TOKENS = 1024  # of an agent's turn, such as one file that it has read


class Curve:
    """A ratio of sums for each doubling of the depth, joined by lines.

    With `rises`, it goes on rising past the deepest, as the cost of a token does.
    """

    def __init__(self, depth: Floats, amount: Floats, per: Floats, rises: bool = False) -> None:
        band = bands(depth)
        totals = np.bincount(band, per)
        self._depths = np.bincount(band, depth * per) / totals
        self._values = np.bincount(band, amount) / totals
        self._slope = 0.0
        if rises and self._depths[-1] > 1.5 * abs(self._depths[0]):
            self._slope = max(0.0, float(np.polyfit(depth, amount / per, 1, w=np.sqrt(per))[0]))

    def at(self, depth: Floats) -> Floats:
        beyond = np.maximum(0, depth - self._depths[-1])
        return np.asarray(np.interp(depth, self._depths, self._values) + self._slope * beyond)


def bands(depth: Floats) -> NDArray[Any]:
    """Each depth's band. Bands are a doubling wide, and are numbered from the shallowest."""
    halvings = np.round(np.log2(max(depth.max(), 1) / np.maximum(depth, SHALLOW)))
    return np.unique(-np.maximum(halvings, 0), return_inverse=True)[1]


def nearest_band(depth: Floats, timed_depth: Floats) -> NDArray[Any]:
    """For each depth, the band of the timed request that is nearest to it."""
    order = np.argsort(timed_depth)
    places = np.interp(depth, timed_depth[order], np.arange(len(order)))
    return np.asarray(bands(timed_depth)[order[places.round().astype(int)]])


@dataclass(frozen=True, kw_only=True)
class GuessedLengths:
    """The replies that nothing tells of, which are taken to be as long as the others."""

    turns: NDArray[Any]  # true for each of them
    noise: Noise  # of their mean, as a share of it
    are_floors: bool  # a limit of ours cut all the others


@dataclass(frozen=True, kw_only=True)
class Counts:
    """An array with an item for each turn."""

    depth: Floats  # of the context, when the reply begins
    new: Floats  # of the prompt's tokens, those that a sound cache doesn't have
    reply: Floats
    users: Floats
    domain: NDArray[Any]
    # As the server counted them when the session was recorded, or NaN.
    read: Floats
    rounds: Floats
    drafted: Floats
    guess: GuessedLengths | None = None

    @property
    def written(self) -> Floats:
        """The first token comes from the prefill."""
        return np.maximum(0, self.reply - 1)

    @property
    def has_drafts(self) -> bool:
        """Whether nearly all of it was recorded, from a server that drafted."""
        is_recorded = ~np.isnan(self.rounds)
        is_whole = self.written[is_recorded].sum() > 0.9 * self.written.sum()
        return bool(is_whole and np.nansum(self.drafted))


def counts_of(turns: Sequence[Turn], ran: Mapping[str, Record]) -> Counts:
    """`ran` has the baseline's record of each turn that ran, by its prompt."""
    depth, tokens_per_char = _depths(turns, ran)
    reply, guess = _reply_lengths(turns, ran)

    def recorded(count: Callable[[Turn, ServerCounts], float]) -> Floats:
        return np.array([count(t, t.recorded) if t.recorded else np.nan for t in turns], float)

    new = [_new_tokens(turn, ran.get(turn.prompt), tokens_per_char) for turn in turns]
    return Counts(
        depth=depth,
        new=np.clip(new, 1, depth),
        reply=reply,
        users=np.array([turn.users for turn in turns], float),
        domain=np.array([turn.domain for turn in turns]),
        read=recorded(lambda _, own: own.prompt_n),
        rounds=recorded(lambda _, own: max(1, own.predicted_n - 1 - own.draft_n_accepted)),
        drafted=recorded(lambda _, own: own.draft_n),
        guess=guess,
    )


def _new_tokens(turn: Turn, record: Record | None, tokens_per_char: float) -> float:
    """A replay's own reply isn't the one in the history, so it reads more than the session did."""
    if record and record.depth and turn.is_ours:  # it also stands for the turns that led to it
        return min(record.prompt_n, _USUAL_NEW_TOKENS)
    if record and record.depth and not turn.is_later:
        return record.prompt_n
    return tokens_per_char * (turn.size - turn.shared) if turn.shared else np.inf


def _depths(turns: Sequence[Turn], ran: Mapping[str, Record]) -> tuple[Floats, float]:
    """Where no server has counted, by a line whose intercept is the template and the tools."""

    def counted(turn: Turn) -> int:
        if record := ran.get(turn.prompt):
            return record.depth
        return turn.recorded.prompt_n + turn.recorded.cache_n if turn.recorded else 0

    depth = np.array([*map(counted, turns)], float)
    size, known = np.array([turn.size for turn in turns], float), depth > 0
    slope, intercept = 1 / CHARS_PER_TOKEN, 0.0
    if known.any():
        slope = depth[known].sum() / max(1, size[known].sum())
    if known.any() and np.ptp(size[known]) > 0.2 * size[known].max():
        line = np.polyfit(size[known], depth[known], 1)
        slope, intercept = line if line[0] > 0 else (slope, 0.0)
    return np.where(known, depth, np.maximum(1, intercept + slope * size)), float(slope)


def _reply_lengths(
    turns: Sequence[Turn], ran: Mapping[str, Record]
) -> tuple[Floats, GuessedLengths]:
    """As recorded, or as the next turn's history shows, or as it ran, or else like the others."""
    shown, known, cut_short = _shown_lengths(turns, ran), {}, {}
    for turn in turns:
        record = ran.get(turn.prompt)
        if told := turn.reply_tokens or shown.get(turn.prompt):
            known[turn.prompt] = told
        elif (
            record and record.stop == "limit" and (record.max_tokens or 0) < (turn.limit or np.inf)
        ):
            cut_short[turn.prompt] = record.token_count
        elif record:
            known[turn.prompt] = record.token_count
    others = np.array([*(known or cut_short).values()] or [LONGEST_REPLY], float)
    usual = others.mean()
    lengths = [
        known.get(t.prompt) or min(t.limit or np.inf, max(usual, cut_short.get(t.prompt, 0)))
        for t in turns
    ]
    guess = GuessedLengths(
        turns=np.array([turn.prompt not in known for turn in turns]),
        noise=Noise.of_mean(others / usual) if len(others) > 1 else Noise(),
        are_floors=bool(cut_short and not known),
    )
    return np.array(lengths, float), guess


def _shown_lengths(turns: Sequence[Turn], ran: Mapping[str, Record]) -> dict[str, float]:
    """From the history, unless most replies outgrow it, as when an agent drops the thinking."""
    chars, tokens = sum(len(r.text) for r in ran.values()), sum(r.token_count for r in ran.values())
    per_char = tokens / chars if chars else 1 / CHARS_PER_TOKEN
    shown = {t.prompt: max(1, t.reply_size * per_char) for t in turns if t.reply_size}
    outgrown = [_outgrows(ran[name], length) for name, length in shown.items() if name in ran]
    return {} if 2 * sum(outgrown) > len(outgrown) else shown


def _outgrows(record: Record, shown: float) -> bool:
    """One that a limit cut short would have gone further."""
    return record.token_count > (1.25 if record.stop == "limit" else 2) * shown
