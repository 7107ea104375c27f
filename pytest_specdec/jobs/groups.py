"""Measure one group's cells of the campaigns that go through a set of prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_specdec.campaigns import CAMPAIGNS, VERSUS
from pytest_specdec.deadline import seconds_left, within
from pytest_specdec.jobs.job import Job
from pytest_specdec.jobs.workload_inputs import with_workload_inputs
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.loop import measure
from pytest_specdec.measure.sequence.hunt import Hunt
from pytest_specdec.measure.sequence.moves import Length
from pytest_specdec.measure.stop_rules.session import through_the_session
from pytest_specdec.measure.stop_rules.walk import WalkLimits
from pytest_specdec.measure.stop_rules.whole_set import every_prompt, to_precision
from pytest_specdec.plan.planner import Planner
from pytest_specdec.plan.prompts import PromptSource, limits_of
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Entry
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Setup, Speculation

_FIXED_SETS = ("synthetic", "diversity", "concurrency")  # experiments that can't stop early
_SEQUENCE_SHARE = 0.75  # of a health run. The rest is for following a suspect up
_ALONE_S = 15  # for a server with nothing to compare, of which only the speed can be told
HEALTH_S = 170  # for a cell


def shared_setups(prompts: PromptSource, cells: Sequence[Cell], precise: bool) -> dict[Cell, Setup]:
    """Each cell's group. Under a precision, a campaign may be read from another's runs."""

    def contents(setup: Setup) -> set[str]:
        return {prompt.content for prompt in prompts.of(setup).prompts}

    setups = {cell: cell.setup for cell in cells}
    known = {(cell.campaign, cell.id): cell.setup for cell in cells}
    for baseline in (cell for cell in cells if cell.is_baseline and precise):
        if source := CAMPAIGNS[baseline.campaign].reads_from:
            own = [cell for cell in cells if cell.baseline == baseline]
            has_twins = all((source, cell.id) in known for cell in own)
            if has_twins and contents(baseline.setup) <= contents(known[source, baseline.id]):
                setups |= dict.fromkeys(own, known[source, baseline.id])
    return setups


@dataclass(frozen=True)
class GroupRun:
    job: Job
    planner: Planner
    budget: float | None  # seconds

    def measure(self, setups: Mapping[Cell, Setup], precision: float | None) -> list[Entry]:
        """Each cell, after its baseline, with the setup that it runs in."""
        done, runnable = {}, {}
        for cell, setup in setups.items():
            if reason := self.planner.why_absent(cell):
                absent = replace(self.job.entries.of(cell), state="absent", reason=reason)
                done[cell] = self.job.entries.save(absent)
            else:
                runnable[cell] = setup
        for first, setup in list(runnable.items())[:1]:
            is_fixed = setup.probed or any(cell.experiment in _FIXED_SETS for cell in runnable)
            device = self.planner.launcher(first).placement.device
            with self.job.rig.reserved(device, setup):
                done |= self._measure(runnable, None if is_fixed else precision)
        return [done[cell] for cell in setups]

    def _measure(self, setups: dict[Cell, Setup], precision: float | None) -> dict[Cell, Entry]:
        first, setup = next(iter(setups.items()))
        is_budgeted = setup.sending.budgeted and not (setup.probed or first.experiment)
        budget, found = self.budget if is_budgeted else None, self.job.prompts.of(setup)
        arms = self._arms(setups, found.prompts)
        limits = WalkLimits(turns=[])
        if is_budgeted:
            depth, users = self.job.options.depth, self.job.options.users
            limits = limits_of(setup, found.prompts, arms[first].launcher, depth, users)
        asked = {"precision": precision, "budget": budget, "traffic": limits.turns}
        asked |= {"depth": limits.depth, "users": limits.users}
        entries = {cell: self._begin(cell, arm, found.notes, asked) for cell, arm in arms.items()}
        before = {arm: _requests_made(arm) for arm in arms.values()}
        probed = [cell for cell in arms if setup.probed and not cell.is_baseline]
        deadline = (self.budget or HEALTH_S * len(probed)) if probed else budget
        try:
            with within(deadline):
                self._run(list(before), found.prompts, limits, precision, budget)
                for done, cell in enumerate(probed):
                    seconds = seconds_left() / (len(probed) - done)
                    self._check_health(arms[cell], seconds)
        except KeyboardInterrupt:  # under a budget, what is known so far is an answer
            for cell, arm in arms.items():
                if (budget or probed) and (arm.pairs() or arm.run.failures):
                    self.job.entries.conclude(entries[cell], arm)
            raise
        entries = with_workload_inputs(self.job, arms, entries)
        for cell, arm in arms.items():
            is_untouched = before[arm] == _requests_made(arm) and not arm.failure
            is_reused = is_untouched and arm.run.config.session != self.planner.session
            entry = replace(entries[cell], reused=is_reused)
            entries[cell] = self.job.entries.conclude(_with_limits(entry, limits, arm), arm)
        return entries

    def _arms(self, setups: dict[Cell, Setup], prompts: list[Prompt]) -> dict[Cell, Arm]:
        """Equal cells of several campaigns share an arm."""
        campaign = CAMPAIGNS[next(iter(setups)).campaign]
        purpose = None if campaign.is_kept else campaign.name
        arms: dict[tuple[Setup, Speculation | None], Arm] = {}
        first_values: dict[Speculation | None, Arm] = {}
        for cell, setup in setups.items():
            spec = cell.speculation
            if (setup, spec) not in arms:
                unvaried = spec and replace(spec, varied=())
                versus = first_values.get(unvaried)
                reference = arms.get((setup, None)) if spec else versus
                arm = self.planner.arm(
                    replace(cell, setup=setup), prompts, reference=reference, purpose=purpose
                )
                arm.versus, arms[setup, spec] = versus, arm
                first_values.setdefault(unvaried, arm)
        return {cell: arms[setup, cell.speculation] for cell, setup in setups.items()}

    def _begin(self, cell: Cell, arm: Arm, notes: list[str], asked: dict[str, Any]) -> Entry:
        entry, setup = self.job.entries.of(cell), arm.cell.setup
        if cell.setup != setup:
            notes = [*notes, "The curves are read from the final runs, at no cost."]
        return self.job.entries.save(
            replace(
                entry,
                run=arm.run.name,
                **asked,
                ctx=setup.decoding.ctx,
                notes=entry.notes + notes,
            )
        )

    def _check_health(self, arm: Arm, seconds: float) -> None:
        if arm.reference and not arm.failure:
            asked = self.job.prompts.in_order(arm.cell.setup)
            hunt = self.job.rig.hunt(arm, arm.baseline, Length.LONG, asked, self.job.options.depth)
            hunt.run(_SEQUENCE_SHARE * seconds, (1 - _SEQUENCE_SHARE) * seconds)

    def _run(
        self,
        arms: list[Arm],
        prompts: list[Prompt],
        limits: WalkLimits,
        precision: float | None,
        budget: float | None,
    ) -> None:
        every = dict.fromkeys(own for arm in arms for own in (arm.baseline, arm))
        group, progress = self.job.rig.group(list(every), prompts), self.job.rig.progress
        left_after = max(0, progress.remaining - len(arms) * len(prompts))
        progress.remaining = left_after + sum(len(arm.lacking()) for arm in group.arms)
        if precision:
            measure(group, to_precision(group, precision))
        elif budget:
            seconds = budget if group.cells else min(budget, _ALONE_S)
            # It quotes nothing of the user's, which a drafter that remembers would learn from.
            compared = (arm for arm in group.cells if arm.reference and arm.cell.campaign != VERSUS)
            hunts = [self.job.rig.hunt(arm, arm.baseline, Length.SHORT) for arm in compared]
            try:
                measure(group, through_the_session(group, limits, seconds, hunts=hunts))
            except KeyboardInterrupt:
                with within(0):
                    _conclude(hunts)
                raise
            _conclude(hunts)
        else:
            measure(group, every_prompt(group))
        progress.remaining = left_after


def _conclude(hunts: Sequence[Hunt]) -> None:
    for hunt in hunts:
        hunt.conclude(seconds_left())


def _with_limits(entry: Entry, limits: WalkLimits, arm: Arm) -> Entry:
    """The context and the slots are known only once a server has started."""
    for launch in arm.run.launches[-1:]:
        if limits.is_ours and not limits.depth:
            entry = replace(entry, depth=launch.ctx)
        if launch.slots and launch.slots < limits.users:
            note = (
                f"The server has {launch.slots} of {limits.users} slots, so other requests waited."
            )
            entry = replace(entry, notes=[*entry.notes, note])
    return entry


def _requests_made(arm: Arm) -> int:
    return len(arm.run.records) + len(arm.run.failures)
