"""The ways to time one launch. Each returns the blocks that it got through."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group, Outcomes, refuse_slow_loading
from pytest_specdec.measure.one_core import UnfitError
from pytest_specdec.prompts.prompt import Prompt

Block = Sequence[Prompt]
# From the seconds that are left for blocks: the blocks to run. It is asked for one at a time.
Chooser = Callable[[Callable[[], float]], Iterable[Block]]
WayOfTiming = Callable[[Group, Chooser, float], list[Block]]  # the float is a deadline
_MOST_OWED = 0.3  # of a launch's time, that is kept back to check the output
_AUDIT_TURNS = 0.3  # what following the replies that differ takes, in turns of one server


def side_by_side(group: Group, choose: Chooser, deadline: float) -> list[Block]:
    """All servers stay loaded, and each block goes through every one before the next starts."""
    done = _blocks(group, choose, deadline, group.time_in_turn)
    _check_output(group, done)
    return done


def on_one_core(group: Group, choose: Chooser, deadline: float) -> list[Block]:
    """The servers share a core, with one thread each. See `one_core.py`."""
    try:
        done = _blocks(group, choose, deadline, group.time_on_one_core)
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
    group: Group, choose: Chooser, deadline: float, run: Callable[[Block, int], Outcomes]
) -> list[Block]:
    left, done = _seconds_for_blocks(group, deadline), list[Block]()
    for block in choose(left):
        began = time.monotonic()
        group.settle(run(block, len(done)))
        done.append(block)
        # In a gate, only the old build is asked, so its cache would differ from the new one's.
        if group.in_one_pass or not group.is_cached:
            group.audit()
        next_s = 0 if group.in_one_pass else time.monotonic() - began  # a walk plans for itself
        if next_s > left() or group.is_hopeless:
            break
    return done


def _seconds_for_blocks(group: Group, deadline: float) -> Callable[[], float]:
    most_owed = _MOST_OWED * (deadline - time.monotonic())
    return lambda: (
        deadline - time.monotonic() - min(most_owed, group.audits.seconds_owed(group.running))
    )


def one_at_a_time(
    group: Group, choose: Chooser, deadline: float, first: Callable[[Arm], None]
) -> list[Block]:
    """One server is loaded at a time. The first sets the pace, and the rest run what it ran."""
    order, done = _loading_order(group), list[tuple[Block, float]]()  # each with its seconds
    outcomes: dict[int, Outcomes] = defaultdict(dict)  # by block
    for arm in order:
        group.stop_servers()
        if not group.start(arm):
            continue
        to_come = len(order) - 1 - order.index(arm)
        refuse_slow_loading(arm, to_come)
        first(arm)
        end = time.monotonic() + _turn_s(deadline, arm.load_s, 1 + to_come)
        left = _seconds_for_blocks(group, end if to_come else deadline)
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
    done: list[tuple[Block, float]], blocks: Iterable[Block], left: Callable[[], float]
) -> Iterator[tuple[int, Block]]:
    for block in blocks:
        began = time.monotonic()
        yield len(done), block
        done.append((block, time.monotonic() - began))
        if left() < 0:
            return


def _keeping_up(
    done: list[tuple[Block, float]], left: Callable[[], float]
) -> Iterator[tuple[int, Block]]:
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


def _turn_s(deadline: float, load_s: float, turns: int) -> float:
    """For each of the servers that are still to run. The first of them is loaded."""
    return (deadline - time.monotonic() - (turns - 1) * load_s) / (turns + _AUDIT_TURNS)
