"""Which turns of a session to run. All of them if they fit in the time, and else a sample.

The walk only goes forward through a conversation, so each server reads each token once.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, zip_longest
from typing import Any

import numpy as np

from pytest_specdec.analysis.basis.intervals import Floats
from pytest_specdec.analysis.session.counts import Counts, Curve, counts_of
from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND
from pytest_specdec.deadline import Countdown
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import Block
from pytest_specdec.measure.requests import (
    GREEDY_REPEATS,
    GREEDY_TOKENS,
    SHALLOWEST,
    doubling_depths,
    usual_limit,
)
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Record
from pytest_specdec.records.index import CHARS_PER_TOKEN, LONGEST_REPLY, Turn

_READING_SHARE = 0.85  # of the time, at the most, so that there is some left to write in
_LONGEST_STEP = 2.5  # times the depth so far, so that costs are known at a few depths
_LEAST_TURNS = 3  # for an interval
_LEAST_REPLY = 16  # tokens
_OPENING_TURNS = 3  # of our own session, which have nothing in front of them
_FIRST_TURN_SHARE = 1 / 8  # of the time, since nothing is known of the pace yet
_DEEPEST_SHARE, _LATER_SHARE = 0.5, 0.25  # of the time left, at the least, for one conversation
_OVERRUN = 1.5  # of a reply's even share of the time, since most replies end sooner
_GREEDY_SHARE = 0.05  # of the time that is left, for one repeat


@dataclass(frozen=True, kw_only=True)
class WalkLimits:
    """How far to go."""

    turns: list[Turn]
    longest_reply: int | None = None  # that is timed, where the user has set one
    depth: int | None = None  # by default, the traffic's own
    users: int = 1

    @property
    def is_ours(self) -> bool:
        return any(turn.is_ours for turn in self.turns)


class Walk:
    def __init__(self, group: Group, limits: WalkLimits, seed: int) -> None:
        self._group, self._limits, self.prompts = group, limits, group.prompts
        self._rng = random.Random(seed)
        self._usual_limit = group.arms[0].cell.setup.decoding.max_tokens
        self._sent: list[Prompt] = []
        self._read: dict[tuple[bool, str], float] = {}  # tokens, of each conversation
        self._reading, self._writing = _Seconds(), _Seconds()
        self._greedy_repeats = 0
        self._counts = self._count()

    def through_the_traffic(self, left: Countdown) -> Iterator[Block]:
        conversations: dict[tuple[bool, str], list[int]] = {}
        lacking = self._lacking()
        for turn, prompt in enumerate(self.prompts):
            if prompt.id in lacking:
                conversations.setdefault(_conversation(prompt), []).append(turn)
        ahead = list(conversations.values())
        while ahead := self._still_ahead(ahead):
            if self._sent and sum(map(self._replay_s, ahead)) > left():
                yield from self._sample(ahead, left)
                return
            turn = min(ahead, key=min).pop(0)
            yield from self._run(turn, left() if self._sent else _FIRST_TURN_SHARE * left(), left)

    def _still_ahead(self, conversations: list[list[int]]) -> list[list[int]]:
        """The first turn runs whatever the depth is, or there would be no answer."""
        deepest = (self._sent and self._limits.depth) or math.inf
        found = ([t for t in own if self._counts.depth[t] <= deepest] for own in conversations)
        return [own for own in found if own and not self._group.all_will_fail]

    def _sample(self, conversations: list[list[int]], left: Countdown) -> Iterator[Block]:
        """The deepest conversation first, and then others by chance, while the time lasts."""
        deepest = max(conversations, key=lambda own: self._counts.depth[own].max())
        others = [own for own in conversations if own is not deepest]
        self._rng.shuffle(others)
        order = (
            [deepest, *others]
            if len(deepest) > 1
            else self._rng.sample(conversations, len(conversations))
        )
        whole_s = [*map(self._replay_s, order)]
        for number, ahead in enumerate(order):
            least = _LATER_SHARE if number else _DEEPEST_SHARE
            share = max(whole_s[number] / max(1e-9, sum(whole_s[number:])), least)
            for_the_rest = (1 - share) * left()
            while ahead and (step := self._next_step(ahead, left() - for_the_rest)):
                turn, seconds = step
                ahead = ahead[ahead.index(turn) + 1 :]
                yield from self._run(turn, seconds, left)
            if self._group.all_will_fail or left() <= 0:
                return

    def _next_step(self, ahead: list[int], seconds: float) -> tuple[int, float] | None:
        """A turn of one conversation, and the seconds for its reply."""
        counts, reading_s = self._counts, self._reading_s(ahead)
        writing_s = self._writing.at(counts.depth[ahead]) * self._lengths[ahead]
        if reading_s[-1] + writing_s.sum() <= seconds:
            return ahead[0], seconds - reading_s[-1]
        if not (reached := int((reading_s <= _READING_SHARE * seconds).sum())):
            return None
        if self.prompts[ahead[-1]].follows:  # each turn needs the reply to the one before
            return ahead[0], seconds - reading_s[0]
        spare_s, read = seconds - reading_s[reached - 1], self._read_of(ahead[0])
        depths = counts.depth[ahead[:reached]]
        steps = math.log(max(1, depths[-1] / max(read, SHALLOWEST / 2)), _LONGEST_STEP)
        affordable = spare_s / writing_s[:reached].mean()
        count = min(
            reached, max(1, round(affordable), math.ceil(steps), _LEAST_TURNS - len(self._sent))
        )
        if count == 1:
            return ahead[reached - 1], spare_s
        # By chance, since a fixed stride could meet only one kind of turn.
        near = int((depths <= _LONGEST_STEP * max(read, SHALLOWEST / 2)).sum())
        window = ahead[: max(1, min(2 * reached // count - 1, reached - count + 1, near))]
        weights = counts.reply[window] + np.nan_to_num(counts.drafted[window])
        # Where the counts are recorded, a part of a reply gives its costs.
        sharers = count if counts.has_drafts else 2
        return self._rng.choices(window, weights.tolist())[0], _OVERRUN * spare_s / sharers

    def _run(self, turn: int, seconds: float, left: Countdown) -> Iterator[Block]:
        prompt, depth = self.prompts[turn], self._counts.depth[turn]
        if prompt.follows and prompt.follows.id not in self._ran():
            return
        usual, known = usual_limit(prompt, self._usual_limit), self._limits.turns[turn]
        whole = (
            max(usual, known.reply_tokens) if known.reply_tokens else known.limit or LONGEST_REPLY
        )
        limit = self._affordable(min(whole, self._limits.longest_reply or whole), depth, seconds)
        needed = min(usual, known.reply_tokens or usual)
        if limit >= _LEAST_REPLY or limit >= needed or not self._sent:
            limit = usual if needed <= limit < usual else max(limit, min(needed, _LEAST_REPLY))
            yield from self._send(replace(prompt, limit=None if limit == usual else limit), left)

    def _affordable(self, tokens: int, depth: float, seconds: float) -> int:
        if self._writing.curve:
            return int(min(tokens, seconds / max(1e-9, self._writing.at(depth))))
        launches = (arm.run.launches[-1] for arm in self._group.running if arm.run.launches)
        token_s = sum(launch.token_ms or 0 for launch in launches) / 1000
        # Before any reply, only the warm-up tells the pace, and only roughly.
        return int(
            min(tokens, max(self._usual_limit, seconds / token_s) if token_s else self._usual_limit)
        )

    def deepening(self, left: Countdown) -> Iterator[Block]:
        """Our own requests, behind a context that grows as far as the server and the time allow."""
        lacking = self._lacking()
        prompts = [prompt for prompt in self.prompts if prompt.id in lacking]
        for prompt in prompts[:_OPENING_TURNS]:
            if not self._sent or self._fits(prompt, left()):
                yield from self._send(prompt, left)
        prompts = prompts[_OPENING_TURNS:]
        reached = None
        for prompt, depth in zip_longest(prompts, self._depths(len(prompts), SHALLOWEST)):
            for_the_next = 2 * self._reply_s(prompt, depth or 0)
            if depth and self._fits(_padded(prompt, depth), left() - for_the_next):
                reached = depth
            if self._fits(padded := _padded(prompt, reached) if reached else prompt, left()):
                yield from self._send(padded, left)

    def beyond_the_traffic(self, short: list[Prompt], left: Countdown) -> Iterator[Block]:
        """Two short requests at each doubling, where a greater depth was asked for."""
        start, deepest = EXTRAPOLATED_BEYOND * self._counts.depth.max(), self._limits.depth or 0
        done = {record.depth for record in self._group.arms[0].run.records}
        most = max(self._depths(1, 0), default=0) if deepest else 0
        depths = [depth for depth in doubling_depths(most) if depth > start and depth not in done]
        for number, (depth, prompt) in enumerate(zip(sorted(2 * depths), cycle(short)), 1):
            if self._fits(padded := _padded(prompt.as_extra("depth", number), depth), left()):
                yield from self._send(padded, left)

    def _depths(self, count: int, start: int) -> list[int]:
        """So many, in equal ratios up to the deepest that is wanted and has room for a reply."""
        running = [arm.run for arm in self._group.running if arm.run.launches]
        contexts = (run.launches[-1].ctx or math.inf for run in running)
        room = min(contexts, default=math.inf) - self._usual_limit - _LEAST_REPLY
        deepest = min(room, self._limits.depth or room)
        if not start < deepest < math.inf or any("tokens" in run.lacks for run in running):
            return []
        return [round(depth) for depth in np.geomspace(deepest, max(1, start), count)[::-1]]

    def _fits(self, prompt: Prompt, seconds: float) -> bool:
        if self._group.all_will_fail:
            return False
        read, depth = self._read.get(_conversation(prompt), 0), prompt.padded_to or SHALLOWEST / 2
        token_s = self._reading.at((read + depth) / 2)
        # The request itself is new each time, whatever is in front of it.
        new = max(0, depth - read) + prompt.size / CHARS_PER_TOKEN
        return bool(new * token_s + self._reply_s(prompt, depth) <= seconds)

    def _reply_s(self, prompt: Prompt, depth: float) -> float:
        return float(usual_limit(prompt, self._usual_limit) * self._writing.at(depth))

    def _send(self, prompt: Prompt, left: Countdown) -> Iterator[Block]:
        began, read = time.monotonic(), self._read.get(_conversation(prompt), 0)
        yield [replace(prompt, previous=None)]
        self._sent.append(prompt)
        latest = (record for arm in self._group.running for record in arm.run.records[-1:])
        if not (records := [record for record in latest if record.prompt == prompt.id]):
            return
        self._learn(records, read, time.monotonic() - began)
        self._read[_conversation(prompt)] = records[0].depth
        self._counts = self._count()
        if self._is_worth_repeating(prompt, records[0], left()):
            self._greedy_repeats += 1
            yield [prompt.greedy_twin()]

    def _learn(self, records: Sequence[Record], read: float, took: float) -> None:
        """The clock's time is shared out as the servers' own is, so it has the audits in it too."""
        reading = sum(record.prompt_ms for record in records)
        share = reading / max(1e-9, reading + sum(record.predicted_ms for record in records))
        record = max(records, key=lambda own: own.token_count)
        new = max(1, record.prompt_n, record.depth - read - record.cache_n)
        self._reading.add(record.depth - new / 2, share * took, new)
        self._writing.add(record.depth, (1 - share) * took, max(1, record.token_count))

    def _is_worth_repeating(self, prompt: Prompt, record: Record, seconds: float) -> bool:
        """At temperature 0 a wrong token is plainest, and a stream shows each round."""
        wanted = GREEDY_REPEATS if record.sampling else int(not record.drafted)
        is_due = self._greedy_repeats < min(wanted, (len(self._sent) + 1) // 2)
        repeat_s = GREEDY_TOKENS * self._writing.at(record.depth)
        is_fit = self._group.cells and not (prompt.has_media or prompt.extra)
        return bool(is_due and is_fit and repeat_s < _GREEDY_SHARE * seconds)

    def _count(self) -> Counts:
        return counts_of(self._limits.turns, self._ran())

    def _ran(self) -> dict[str, Record]:
        run = max((arm.run for arm in self._group.arms), key=lambda own: len(own.records))
        return {record.prompt: record for record in run.records}

    def _lacking(self) -> set[str]:
        return {name for arm in self._group.cells or self._group.arms for name in arm.lacking()}

    @property
    def _lengths(self) -> Floats:
        return np.minimum(self._counts.reply, self._limits.longest_reply or math.inf)

    def _read_of(self, turn: int) -> float:
        return self._read.get(_conversation(self.prompts[turn]), 0)

    def _replay_s(self, turns: list[int]) -> float:
        writing_s = self._writing.at(self._counts.depth[turns]) @ self._lengths[turns]
        return float(self._reading_s(turns)[-1] + writing_s)

    def _reading_s(self, turns: list[int]) -> Floats:
        """Up to each of one conversation's turns."""
        depths = self._counts.depth[turns]
        new = np.maximum(np.diff(depths, prepend=self._read_of(turns[0])), 0)
        return np.cumsum(new * self._reading.at(depths - new / 2))


class _Seconds:
    """What a token has taken so far, on all servers together."""

    def __init__(self) -> None:
        self._seen: list[tuple[float, float, float]] = []
        self.curve: Curve | None = None

    def add(self, depth: float, seconds: float, tokens: float) -> None:
        self._seen.append((depth, seconds, tokens))
        depths, times, counts = np.array(self._seen).T
        self.curve = Curve(depths, times, counts, rises=True)

    def at(self, depth: Any) -> Any:
        return self.curve.at(depth) if self.curve else 0 * depth


def _conversation(prompt: Prompt) -> tuple[bool, str]:
    """What a server can keep cached for it. All that we pad share their made-up context."""
    return (True, "") if prompt.padded_to else (False, prompt.conversation or prompt.id)


def _padded(prompt: Prompt, depth: int) -> Prompt:
    return replace(prompt, padded_to=depth)
