"""The one loop: launch a group's servers and time them, for as long as a stop rule asks."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from pytest_specdec.deadline import OutOfTime
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.progress import duration
from pytest_specdec.measure.timings import (
    Chooser,
    WayOfTiming,
    on_one_core,
    one_at_a_time,
    side_by_side,
)
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.remedies import remedy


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
    choose, deadline = work.choose or (lambda _: blocks), time.monotonic() + work.seconds
    wanted = _with_references(group, work.wanted)
    with group.launch(
        wanted, work.forks, one_thread=work.timing is on_one_core, in_one_pass=bool(work.choose)
    ):
        if not group.start_together():
            return sum(map(len, one_at_a_time(group, choose, deadline, work.first)))
        for arm in sorted(group.running, key=lambda arm: arm.cell.is_baseline):
            work.first(arm)
        return sum(map(len, work.timing(group, choose, deadline)))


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
