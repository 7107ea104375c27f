"""The stop rule of a budget: one walk through the session, and then several users at once."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle, islice

from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND
from pytest_specdec.deadline import Countdown, countdown, minus
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import Block, WayOfTiming, Work, on_one_core, side_by_side
from pytest_specdec.measure.one_core import why_not_on_one_core
from pytest_specdec.measure.sequence.hunt import Hunt
from pytest_specdec.measure.stop_rules.walk import Walk, WalkLimits
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records.index import CHARS_PER_TOKEN

_USERS_SHARE, _DEEPER_SHARE = 0.25, 0.4  # of the time, where there is more to do than the turns
_SEQUENCE_SHARE = 0.05  # for each server
_FEW_CPUS = 4  # with more, one thread says too little of how the user's server runs
_WAVES = 3  # for each number of users
_SHORT_CHARS = 4000  # of a request in a wave, so that no slot has a long context to read


def through_the_session(
    group: Group,
    limits: WalkLimits,
    seconds: float,
    seed: int = 0,
    forks: bool = True,
    hunts: Sequence[Hunt] = (),
) -> Iterator[Work]:
    budget_left, arms = countdown(seconds), group.cells or group.arms
    has_waves = _lacks_waves(arms, limits)
    if not (has_waves or any(arm.lacking() for arm in arms)):
        return

    def play_sequences(arm: Arm) -> None:
        for hunt in hunts:
            hunt.play_on(arm, _SEQUENCE_SHARE * seconds / len(hunts))

    def launch(timing: WayOfTiming, share: float, turns: bool, users: bool) -> Work:
        def blocks(launch_left: Countdown) -> Iterator[Block]:
            owed = min(sum(hunt.seconds_owed for hunt in hunts), _USERS_SHARE * seconds)
            left = minus(launch_left, owed)
            if turns:
                for_waves = _USERS_SHARE * left() if users else 0
                yield from _turns(Walk(group, limits, seed), limits, minus(left, for_waves))
            if users:
                yield from in_time(waves(group.prompts, limits.users), left)

        work = Work.for_all(arms, [], share * budget_left(), timing)
        return replace(work, choose=blocks, forks=forks, first=play_sequences)

    if can_share_a_core(group):
        yield launch(on_one_core, 1 - _USERS_SHARE if has_waves else 1, turns=True, users=False)
        if not group.why_not_on_one_core:
            if has_waves:  # users share a server's threads, so this needs them all
                yield launch(side_by_side, 1, turns=False, users=True)
            return
    yield launch(side_by_side, 1, turns=True, users=has_waves)


def _turns(walk: Walk, limits: WalkLimits, left: Countdown) -> Iterator[Block]:
    if limits.is_ours:
        yield from walk.deepening(left)
        return
    longest = max(turn.size for turn in limits.turns) / CHARS_PER_TOKEN
    for_deeper = _DEEPER_SHARE * left() * ((limits.depth or 0) > EXTRAPOLATED_BEYOND * longest)
    yield from walk.through_the_traffic(minus(left, for_deeper))
    yield from walk.beyond_the_traffic(short_requests(walk.prompts), left)


def can_share_a_core(group: Group) -> bool:
    """That is where timing is noisiest, and where one thread is most like the user's few."""
    if group.why_not_on_one_core or why_not_on_one_core(group.arms) or not group.cells:
        return False
    has_one_thread = all(arm.launcher.description.one_thread for arm in group.arms)
    return (has_one_thread or len(group.arms[0].device.cpus) <= _FEW_CPUS) and group.together


def _lacks_waves(arms: Sequence[Arm], limits: WalkLimits) -> bool:
    most = (max((record.users for record, _ in arm.pairs()), default=1) for arm in arms)
    return min(most) < limits.users and any(arm.reference for arm in arms)


def in_time(blocks: Iterable[Block], left: Countdown) -> Iterator[Block]:
    """A wave takes no longer than its requests would, one after another."""
    each_s = 0.0
    for block in blocks:
        if each_s * len(block) < left():
            began = time.monotonic()
            yield block
            each_s = (time.monotonic() - began) / len(block)


def waves(prompts: Sequence[Prompt], most: int) -> Iterator[Block]:
    """Requests that are sent at once, at numbers of users that double."""
    counts = [1, *sorted({2**power for power in range(1, most.bit_length())} | {most})]
    short, numbers = short_requests(prompts), count(1)
    for wave in range(_WAVES if most > 1 else 0):
        for users in counts:
            chosen = islice(cycle(short), wave * most, wave * most + users)
            yield [prompt.as_extra("users", next(numbers)) for prompt in chosen]


def short_requests(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Of a long request, the end of its last message stands for it."""
    return [
        prompt
        if prompt.size <= _SHORT_CHARS and not (prompt.follows or prompt.has_media)
        else Prompt(id=prompt.id, messages=(("user", prompt.messages[-1][1][-_SHORT_CHARS:]),))
        for prompt in random.Random(0).sample(prompts, min(64, len(prompts)))
    ]
