"""The one loop: launch a group's servers and time them, for as long as a stop rule asks.

There are three ways to time a launch. Each returns the blocks that it got through.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain

from pytest_specdec.deadline import Countdown, OutOfTime, countdown
from pytest_specdec.errors import remedy
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group, Replies, refuse_slow_loading
from pytest_specdec.measure.one_core import UnfitError
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.screen import duration

Block = Sequence[Prompt]
# From the seconds that are left for blocks: the blocks to run. It is asked for one at a time.
Chooser = Callable[[Countdown], Iterable[Block]]
WayOfTiming = Callable[[Group, Chooser, Countdown], list[Block]]
_MOST_OWED = 0.3  # of a launch's time, that is kept back to check the output
_AUDIT_TURNS = 0.3  # what following the replies that differ takes, in turns of one server


def side_by_side(group: Group, choose: Chooser, launch_left: Countdown) -> list[Block]:
    """All servers stay loaded, and each block goes through every one before the next starts."""
    done = _blocks(group, choose, launch_left, group.time_in_turn)
    _check_output(group, done)
    return done


def on_one_core(group: Group, choose: Chooser, launch_left: Countdown) -> list[Block]:
    """The servers share a core, with one thread each. See `one_core.py`."""
    try:
        done = _blocks(group, choose, launch_left, group.time_on_one_core)
    except UnfitError as error:
        group.why_not_on_one_core = str(error)
        return []
    _check_output(group, done)
    return done


def _check_output(group: Group, done: list[Block]) -> None:
    # Before the audits, which would cut the baseline's cache back to a shallower turn.
    group.settle({arm: group.repeat_greedily(arm, [*chain(*done)]) for arm in group.running})
    group.audit()
    for arm in group.running:
        group.fork(arm)
    group.audit()


def _blocks(
    group: Group, choose: Chooser, launch_left: Countdown, run: Callable[[Block, int], Replies]
) -> list[Block]:
    left, done = _seconds_for_blocks(group, launch_left), list[Block]()
    for block in choose(left):
        began = time.monotonic()
        group.settle(run(block, len(done)))
        done.append(block)
        # In a gate, only the old build is asked, so its cache would differ from the new one's.
        if group.in_one_pass or not group.is_cached:
            group.audit()
        next_s = 0 if group.in_one_pass else time.monotonic() - began  # a walk plans for itself
        if next_s > left() or group.all_will_fail:
            break
    return done


def _seconds_for_blocks(group: Group, left: Countdown) -> Countdown:
    most_owed = _MOST_OWED * left()
    return lambda: left() - min(most_owed, group.audits.seconds_owed(group.running))


def one_at_a_time(
    group: Group, choose: Chooser, launch_left: Countdown, first: Callable[[Arm], None]
) -> list[Block]:
    """One server is loaded at a time. The first sets the pace, and the rest run what it ran."""
    order, done = _loading_order(group), list[tuple[Block, float]]()  # each with its seconds
    outcomes: dict[int, Replies] = defaultdict(dict)  # by block
    for arm in order:
        group.stop_servers()
        if not group.start(arm):
            continue
        to_come = len(order) - 1 - order.index(arm)
        refuse_slow_loading(arm, to_come)
        first(arm)
        turn_s = (launch_left() - to_come * arm.load_s) / (1 + to_come + _AUDIT_TURNS)
        left = _seconds_for_blocks(group, countdown(turn_s) if to_come else launch_left)
        blocks = _keeping_up(done, left) if done else _setting_the_pace(done, choose(left), left)
        for index, block in blocks:
            outcomes[index][arm] = group.time_block(arm, block, index)
            if arm.failure:
                break
            if not to_come:
                group.settle(outcomes.pop(index))
                if group.in_one_pass and group.audits.references == [arm]:
                    group.audit()
        outcomes[-1][arm] = group.repeat_greedily(arm, [p for block, _ in done for p in block])
        group.fork(arm)
    for own in outcomes.values():
        group.settle(own)
    group.audit(alone=True)
    return [block for block, _ in done]


def _setting_the_pace(
    done: list[tuple[Block, float]], blocks: Iterable[Block], left: Countdown
) -> Iterator[tuple[int, Block]]:
    for block in blocks:
        began = time.monotonic()
        yield len(done), block
        done.append((block, time.monotonic() - began))
        if left() < 0:
            return


def _keeping_up(done: list[tuple[Block, float]], left: Countdown) -> Iterator[tuple[int, Block]]:
    """A slower server leaves out every other block while it is behind, and so gets as deep."""
    began, to_go_s, first_s, skipped = time.monotonic(), sum(s for _, s in done), 0.0, True
    for index, (block, seconds) in enumerate(done):
        is_behind = first_s and to_go_s * (time.monotonic() - began) / first_s > left()
        is_needed = index == len(done) - 1 or any(prompt.follows for prompt in done[-1][0])
        skipped = bool(is_behind) and not (skipped or is_needed)
        to_go_s -= seconds
        if not skipped:
            first_s += seconds
            yield index, block


def _loading_order(group: Group) -> list[Arm]:
    order = group.rotated(group.running)
    needs_replies = any(prompt.follows for prompt in group.prompts)
    if group.is_cached and not needs_replies:
        # A baseline that comes last is audited with the context that it has just read.
        return sorted(order, key=lambda arm: arm.cell.is_baseline)
    if needs_replies or not group.arms[0].run.launches:
        return sorted(order, key=lambda arm: not arm.cell.is_baseline)
    return order


@dataclass(kw_only=True)
class Work:
    """What one launch is to do."""

    prompts: Sequence[Prompt]
    wanted: Mapping[Arm, Set[str]]  # the ids that each arm runs; with none for any, all
    seconds: float = math.inf  # it stops early so as to take about that long
    timing: WayOfTiming = side_by_side  # where the servers fit together
    forks: bool = True
    first: Callable[[Arm], None] = lambda arm: None  # for each server, before its blocks
    choose: Chooser | None = None  # which of the prompts run, and in what order; else all in theirs
    # The loop fills these in.
    done: int = 0  # of the prompts
    took: float = 0.0

    @classmethod
    def for_all(
        cls,
        arms: Iterable[Arm],
        prompts: Sequence[Prompt],
        seconds: float = math.inf,
        timing: WayOfTiming = side_by_side,
    ) -> "Work":
        ids = {prompt.id for prompt in prompts}
        return cls(prompts=prompts, wanted=dict.fromkeys(arms, ids), seconds=seconds, timing=timing)


# A generator, which looks at the group's records after each launch. It ends when it has enough.
StopRule = Iterable[Work]


def measure(group: Group, rule: StopRule) -> None:
    """Until the rule has enough, or the deadline comes."""
    try:
        group.finish_audits()
        for work in rule:
            began = time.monotonic()
            work.done = _launch(group, work)
            work.took = time.monotonic() - began
            _fail_orphans(group)
    except OutOfTime:
        _blame_the_budget(group)
    finally:
        group.audits.add_unfinished(group.arms)  # those that need no server


def _launch(group: Group, work: Work) -> int:
    """Starts the servers afresh. Returns how many of the prompts it got through."""
    size = group.block_size
    blocks = [work.prompts[start : start + size] for start in range(0, len(work.prompts), size)]
    choose, launch_left = work.choose or (lambda _: blocks), countdown(work.seconds)
    wanted = _with_references(group, work.wanted)
    with group.launch(
        wanted, work.forks, one_thread=work.timing is on_one_core, in_one_pass=bool(work.choose)
    ):
        if not group.start_together():
            return sum(map(len, one_at_a_time(group, choose, launch_left, work.first)))
        for arm in sorted(group.running, key=lambda arm: arm.cell.is_baseline):
            work.first(arm)
        return sum(map(len, work.timing(group, choose, launch_left)))


def _with_references(group: Group, wanted: Mapping[Arm, Set[str]]) -> dict[Arm, set[str]]:
    """What an arm is compared with runs beside it. That comes earlier in the group."""
    found = {arm: set(ids) for arm, ids in wanted.items()}
    for arm in reversed(group.arms):
        for other in arm.compared_with if arm in found else ():
            found[other] = found.get(other, set()) | found[arm]
    is_open = not any(found.values())
    return {arm: found[arm] for arm in group.arms if arm in found and (is_open or found[arm])}


def _fail_orphans(group: Group) -> None:
    for arm in group.cells:
        if arm.baseline.failure and not arm.failure and arm.lacking():
            arm.failure = f"its baseline can't run: {arm.baseline.failure}"
            arm.absent = arm.baseline.absent


def _blame_the_budget(group: Group) -> None:
    """Where a server never answered, nothing can be compared, and no server is at fault."""
    arms = [arm for arm in group.arms if not arm.failure]
    if all(arm.run.records or arm.run.failures for arm in arms):
        return
    load_s = max(arm.load_s for arm in arms)
    why = f"loading one takes {duration(load_s)}" if load_s else "the first was still loading"
    if all(arm.run.launches for arm in arms):
        why = "the first request takes longer"
    for arm in arms:
        arm.failure = (
            f"the budget doesn't fit one launch of its {len(arms)} servers, since {why}. "
            f"Raise {remedy('--budget', 'the budget')}, or use a smaller model or prompt"
        )
