"""The study's protocol: every prompt, or enough of them for a precision."""

import math
from collections.abc import Iterator, Sequence, Set

from pytest_specdec.analysis.basis.intervals import MIN_LAUNCHES
from pytest_specdec.analysis.speed.speedup import MIN_PROMPTS
from pytest_specdec.analysis.speed.stopping import LAUNCH_SIZE, Stopping
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import Work
from pytest_specdec.measure.stop_rules.launch_size import launch_size, loading_in_prompts
from pytest_specdec.records.index import grouped

_ONE_LAUNCH_UP_TO = 24  # prompts
_LAUNCHES = 10


def every_prompt(group: Group, first: int | None = None) -> Iterator[Work]:
    """With `first`, only so many."""
    if first is None and len(group.prompts) > _prompts_per_launch(group):
        yield from one_pass_for_those_that_remember(group)
    tried = {prompt.id for prompt in group.prompts[first:]} if first else set()
    while (work := still_lacking(group, group.arms, tried, _prompts_per_launch(group))).prompts:
        yield work
        tried |= {prompt.id for prompt in work.prompts}


def one_pass_for_those_that_remember(group: Group) -> Iterator[Work]:
    """A drafter that learns from earlier requests needs all of them on one launch, in order."""
    work = still_lacking(group, [arm for arm in group.cells if arm.remembers])
    if work.prompts:
        yield work


def still_lacking(
    group: Group, arms: Sequence[Arm], tried: Set[str] = frozenset(), most: int | None = None
) -> Work:
    """The first prompts that any of `arms` has yet to run."""
    lacking = {arm: set(arm.lacking()) - tried for arm in arms}
    anywhere = set().union(*lacking.values())
    prompts = [prompt for prompt in group.prompts if prompt.id in anywhere][:most]
    ids = {prompt.id for prompt in prompts}
    return Work(prompts=prompts, wanted={arm: own & ids for arm, own in lacking.items()})


def _prompts_per_launch(group: Group) -> int:
    total = len(group.prompts)
    if group.together and total <= _ONE_LAUNCH_UP_TO:
        return total
    # Swapped servers run minutes apart, and only several launches show the noise between them.
    most = math.ceil(total / MIN_LAUNCHES)
    wanted = min(max(LAUNCH_SIZE, total / _LAUNCHES), most)
    size = launch_size(wanted, 0 if group.together else loading_in_prompts(group.arms), most)
    return math.ceil(size / group.block_size) * group.block_size


def to_precision(group: Group, precision: float) -> Iterator[Work]:
    """A cell that was predicted from another's rounds ends with that as its `replayed_from`."""
    if not group.cells:
        yield from every_prompt(group, first=MIN_PROMPTS)
        return
    yield from one_pass_for_those_that_remember(group)
    order = [prompt.id for prompt in group.prompts]
    stopping = Stopping(group.cells, _replay_sources(group), order, precision)
    most = LAUNCH_SIZE if group.together else len(order) // _LAUNCHES

    def sized(wanted: int) -> float:
        return launch_size(wanted, loading_in_prompts(group.arms), most)

    while planned := stopping.next_launch(sized):
        ids = set().union(*planned.values())
        yield Work(
            prompts=[prompt for prompt in group.prompts if prompt.id in ids],
            wanted={arm: set(own) for arm, own in planned.items()},
        )
    for arm, source in stopping.replayed.items():
        arm.replayed_from = source


def _replay_sources(group: Group) -> dict[Arm, Arm]:
    """Replay needs greedy streamed replies, and a drafter that proposes the same at any k."""
    if any(prompt.chat for prompt in group.prompts):
        return {}
    sweeps = grouped(filter(_can_be_replayed, group.cells), lambda arm: (arm.baseline, arm.family))
    longest = {arm: max(sweep, key=lambda a: a.k) for sweep in sweeps.values() for arm in sweep}
    return {arm: source for arm, source in longest.items() if arm is not source}


def _can_be_replayed(arm: Arm) -> bool:
    spec, setup = arm.cell.speculation, arm.cell.setup
    decoding = setup.decoding
    if decoding.temperature or decoding.prompt_cache or setup.sending.as_chat:
        return False
    fills_drafts = spec and spec.kind.token_by_token and spec.p_min == 0 and spec.k != "server"
    return bool(fills_drafts) and not arm.cell.experiment
