"""One walk through the traffic, which stops as often as the time allows.

It goes forward through each conversation, so that every token is read once and nothing of ours
comes between two turns. On the way back it goes on from inside the real replies.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from pytest_specdec.analysis.pricing.lengths import long_replies, unknown_lengths
from pytest_specdec.analysis.pricing.traffic import EXTRAPOLATED_BEYOND
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import Work
from pytest_specdec.measure.stop_rules.pace import Pace
from pytest_specdec.measure.stop_rules.stops import Block, Tier, doubling_depths, tiers
from pytest_specdec.prompts.prompt import Prompt, Stop
from pytest_specdec.records import Turn

_WHOLE_REPLIES = 2
_WHOLE_SHARE = 0.08  # of the time, for each
_REPLAN_SHARE = 0.05  # of the time, between two plans
_CHEAP_RESTART = 0.1  # of the time that is left
_DEEP = 16_000  # characters
_REPLY_ROOM = 16  # tokens that the context must hold besides
_OPENINGS, _TURNS, _WAY_BACK, _WAVES, _FILLER = range(5)  # the stages of a walk, in order


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How far to go."""

    turns: list[Turn]
    depth: int | None = None  # by default, the traffic's own
    to_the_context: bool = False  # for traffic that isn't the user's
    users: int = 1

    @property
    def is_deep(self) -> bool:
        return any(turn.size > _DEEP for turn in self.turns)


class Walk:
    def __init__(self, group: Group, reach: Reach, announces: bool = True) -> None:
        self._group, self._reach, self._pace = group, reach, Pace()
        self._cap = group.arms[0].cell.setup.decoding.max_tokens
        self._rank = {prompt.id: at for at, prompt in enumerate(group.prompts)}
        self._sizes = Counter[str]()
        for prompt in group.prompts:
            self._sizes[_thread(prompt)] = max(self._sizes[_thread(prompt)], prompt.size)
        self._tiers = cache(lambda depths: tiers(group.prompts, self._cap, depths, reach.users))
        self._tried: set[str] = set()
        self._arms: Sequence[Arm] = ()
        self._is_announced = not announces
        # Of the launch that is under way.
        self._read: dict[str, float] = {}  # tokens of each conversation
        self._last: dict[str, int] = {}  # the rank of its latest turn
        self._spent = Counter[int]()  # by tier, in milliseconds

    def work(
        self, arms: Sequence[Arm], seconds: float, most: float = math.inf, early: float = math.inf
    ) -> Work | None:
        """A launch of up to `most` blocks, or None if nothing is left to run.

        It ends after `early` seconds if starting again costs little.
        """
        self._arms = [arm for arm in arms if not (arm.failure or arm.is_pointless)]
        self._read, self._last, self._spent = {}, {}, Counter()
        if not any(tier.blocks for tier in self._open_tiers()):
            return None
        work = Work.for_all(self._arms, [], seconds)
        return replace(work, choose=lambda left: self._blocks(left, most, early))

    def _blocks(self, left: Callable[[], float], most: float, early: float) -> Iterator[Block]:
        began, total_s, done = time.monotonic(), left(), 0
        plan, planned = list[tuple[int, Block]](), -math.inf
        while done < most:
            if not plan or done < 3 or time.monotonic() - planned > _REPLAN_SHARE * total_s:
                plan, planned = self._plan(left(), total_s, most - done), time.monotonic()
            if not plan:
                return
            tier, block = plan.pop(0)
            started = time.monotonic()
            yield self._within(block, _WHOLE_SHARE * total_s)
            self._learn(tier, block, time.monotonic() - started)
            done += 1
            is_cheap = self._restart_s() < _CHEAP_RESTART * left()
            if time.monotonic() - began > early and is_cheap:
                return

    def _within(self, block: Block, seconds: float) -> Block:
        """A reply that is to run to its end gets what its request allows, and the time does."""
        prompt = block[0]
        if not (prompt.stop and prompt.stop.kind == "whole"):
            return block
        affordable = seconds / max(1e-9, self._pace.token_s(self._pace.depth(prompt)))
        limit = min(prompt.stop.size, prompt.own_limit or math.inf, max(affordable, 2 * self._cap))
        return (replace(prompt, stop=Stop("whole", int(limit))),)

    def _learn(self, tier: int, block: Block, took: float) -> None:
        prompt, thread = block[0], _thread(block[0])
        self._tried |= {own.id for own in block}
        self._spent[tier] += round(1000 * took)
        if prompt.variant == "users":
            self._pace.waves[len(block)] = max(took, 1e-6)
        latest = (record for arm in self._group.running for record in arm.run.records[-1:])
        if len(block) == 1 and (records := [r for r in latest if r.prompt == prompt.id]):
            self._pace.learn(prompt, self._read.get(thread, 0), records, took)
        self._read[thread] = self._pace.depth(prompt)
        if not prompt.stop:
            self._last[thread] = self._rank[prompt.id]

    def _restart_s(self) -> float:
        loading = max(arm.load_s for arm in self._group.running) * len(self._group.running)
        return loading + self._pace.reading_s(0, max(self._read.values()))

    def _plan(self, seconds: float, total_s: float, most: float) -> list[tuple[int, Block]]:
        """The most telling blocks that fit in the time, each with its tier, in the order to run."""
        read, open_tiers = dict(self._read), self._open_tiers()
        chosen: dict[str, tuple[int, Block]] = {}
        for number, tier in enumerate(open_tiers):
            allowed = min(seconds, tier.share * total_s - self._spent[number] / 1000)
            for block in tier.blocks:
                cost, prompt = self._cost(block, read, total_s), block[0]
                is_first = not (self._read or chosen)  # a launch runs something, however late
                fits = cost <= allowed and len(chosen) < most and self._pace.is_known
                can_follow = not prompt.follows or self._has_run(prompt.follows, chosen)
                if prompt.id not in chosen and can_follow and (fits or is_first):
                    chosen[prompt.id] = number, block
                    seconds -= cost
                    allowed -= cost
                    thread = _thread(prompt)
                    read[thread] = max(read.get(thread, 0), self._pace.depth(prompt))
        is_everything = all(block[0].id in chosen for block in open_tiers[-1].blocks)
        plan = sorted(
            chosen.values(), key=lambda item: self._sort_key(item[0], item[1], is_everything)
        )
        self._announce([block[0] for _, block in plan])
        return plan

    def _has_run(self, prompt: Prompt, chosen: dict[str, tuple[int, Block]]) -> bool:
        baseline = self._group.arms[0].run
        return prompt.id in chosen or any(record.prompt == prompt.id for record in baseline.records)

    def _cost(self, block: Block, read: dict[str, float], total_s: float) -> float:
        pace, prompt = self._pace, block[0]
        if prompt.stop and prompt.stop.kind == "users":
            return pace.wave_s(block)
        reading = pace.reading_s(read.get(_thread(prompt), 0), pace.depth(prompt))
        is_whole = prompt.stop and prompt.stop.kind == "whole"
        return reading + (_WHOLE_SHARE * total_s if is_whole else pace.writing_s(prompt))

    def _sort_key(self, tier: int, block: Block, in_file_order: bool) -> tuple[float, ...]:
        """Where not every turn runs, the conversations open, and are then finished one by one."""
        prompt, stop = block[0], block[0].stop
        if stop and prompt.variant in ("users", "depth"):
            return _WAVES if prompt.variant == "users" else _FILLER, stop.size
        thread = _thread(prompt)
        size = self._sizes[thread] if prompt.conversation else 0
        if tier == 0 and not in_file_order:  # the deepest last, so that it stays cached
            return _OPENINGS, size, self._rank[prompt.id]
        thread_order = (thread not in self._read, -size)  # those under way, then the deepest
        if stop:
            stage, turn = _WAY_BACK if in_file_order else _TURNS, self._rank.get(prompt.source, 0)
            return stage, *thread_order, _WAY_BACK, -turn, len(stop.written)
        if in_file_order:
            return _TURNS, self._rank[prompt.id]
        return _TURNS, *thread_order, _TURNS, self._rank[prompt.id]

    def _open_tiers(self) -> list[Tier]:
        arms = self._arms
        lacking = {name for arm in arms for name in arm.lacking()}
        paired = [{record.prompt for record, _ in arm.pairs()} for arm in arms]
        is_useful = self._useful_stops()

        def is_open(prompt: Prompt) -> bool:
            if prompt.id in self._tried or self._pace.depth(prompt) > self._deepest(prompt):
                return False
            if prompt.stop:
                return is_useful(prompt) and any(prompt.id not in own for own in paired)
            is_ahead = self._rank[prompt.id] > self._last.get(_thread(prompt), -1)
            return prompt.id in lacking and is_ahead

        return [
            replace(tier, blocks=[block for block in tier.blocks if is_open(block[0])])
            for tier in self._tiers(tuple(self._depths()))
        ]

    def _deepest(self, prompt: Prompt) -> float:
        """The first turn runs whatever `depth` is, or there would be no answer."""
        is_exempt = prompt is self._group.prompts[0] or prompt.variant in ("depth", "users")
        return math.inf if is_exempt else self._reach.depth or math.inf

    def _useful_stops(self) -> Callable[[Prompt], bool]:
        runs = [arm.run for arm in self._arms]
        if not (runs and self._group.cells and all(run.launches or self._read for run in runs)):
            return lambda _: False
        records = max((run.records for run in runs), key=len)
        wholes = sum(record.variant == "whole" for record in records)
        turns = self._reach.turns
        to_finish = unknown_lengths(turns, records) if wholes < _WHOLE_REPLIES else set()
        if not (wholes or to_finish):  # a server may slow down in the course of one request
            to_finish = long_replies(turns, records, self._cap)
        to_finish &= {record.prompt for record in records}
        has_tokens = not any("tokens" in run.lacks for run in runs)

        def is_useful(prompt: Prompt) -> bool:
            if prompt.variant == "whole":
                return prompt.source in to_finish
            return has_tokens or prompt.variant == "users"

        return is_useful

    def _depths(self) -> list[int]:
        """Those beyond the traffic's own, which filler has to reach."""
        launches = (launch for arm in self._group.arms for launch in arm.run.launches)
        ctx = min((launch.ctx for launch in launches if launch.ctx), default=0)
        room = ctx - self._cap - _REPLY_ROOM
        reach = self._reach.depth or (room if self._reach.to_the_context else 0)
        records = (r for arm in self._group.arms for r in arm.run.records if r.variant == "real")
        tokens_per_char = next(
            (r.depth / self._group.prompts[self._rank[r.prompt]].size for r in records), 0
        )
        deepest_turn = tokens_per_char * max(self._sizes.values())
        depths = doubling_depths(min(reach, room) if ctx else reach)
        return [depth for depth in depths if depth > EXTRAPOLATED_BEYOND * deepest_turn]

    def _announce(self, plan: list[Prompt]) -> None:
        if self._is_announced or not self._pace.is_known:
            return
        self._is_announced, total = True, len(self._group.prompts)
        turns = 1 + sum(not prompt.stop for prompt in plan)
        depth = max([*map(self._pace.depth, plan), *self._read.values()])
        users = max((p.stop.size for p in plan if p.stop and p.variant == "users"), default=1)
        sizes = f"about {round(depth, -2) or 100:,.0f} tokens"
        if users > 1:
            sizes += f" and {users} users"
        self._group.progress.screen.say(
            f"specdec: the budget buys about {min(turns, total)} of {total} requests, up to {sizes}"
        )


def _thread(prompt: Prompt) -> str:
    """What a server can keep cached for it."""
    return prompt.conversation or prompt.source
