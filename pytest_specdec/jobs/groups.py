"""Measure one group's cells of the campaigns that go through a set of prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_specdec.campaigns import CAMPAIGNS, VERSUS
from pytest_specdec.deadline import seconds_left, within
from pytest_specdec.errors import RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.loop import measure
from pytest_specdec.measure.pass_costs import pass_costs
from pytest_specdec.measure.rig import Rig
from pytest_specdec.measure.sequence.hunt import Hunt
from pytest_specdec.measure.sequence.moves import Length
from pytest_specdec.measure.servers import ServerPool
from pytest_specdec.measure.stop_rules.session import through_the_session
from pytest_specdec.measure.stop_rules.walk import WalkLimits
from pytest_specdec.measure.stop_rules.whole_set import every_prompt, to_precision
from pytest_specdec.plan.entries import Entries
from pytest_specdec.plan.planner import Planner
from pytest_specdec.plan.prompts import PromptSource, limits_of
from pytest_specdec.prompts.diversity import study_diversity
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Costs, Entry, Latencies
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef, Setup, Speculation
from pytest_specdec.suite.schema import Workload

_FIXED_SETS = ("synthetic", "diversity", "concurrency")  # experiments that can't stop early
_SEQUENCE_SHARE = 0.75  # of a health run. The rest is for following a suspect up
_ALONE_S = 15  # for a server with nothing to compare, of which only the speed can be told
HEALTH_S = 170  # for a cell
_PASS_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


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
    planner: Planner
    prompts: PromptSource
    entries: Entries
    rig: Rig
    budget: float | None = None  # seconds
    depth: int | None = None
    users: int | None = None

    def measure(self, setups: Mapping[Cell, Setup], precision: float | None) -> list[Entry]:
        """Each cell, after its baseline, with the setup that it runs in."""
        done, runnable = {}, {}
        for cell, setup in setups.items():
            if reason := self.planner.why_absent(cell):
                absent = replace(self.entries.of(cell), state="absent", reason=reason)
                done[cell] = self.entries.save(absent)
            else:
                runnable[cell] = setup
        for first, setup in list(runnable.items())[:1]:
            is_fixed = setup.probed or any(cell.experiment in _FIXED_SETS for cell in runnable)
            device = self.planner.launcher(first).placement.device
            with self.rig.reserved(device, setup, self.planner.session):
                done |= self._measure(runnable, None if is_fixed else precision)
        return [done[cell] for cell in setups]

    def _measure(self, setups: dict[Cell, Setup], precision: float | None) -> dict[Cell, Entry]:
        first, setup = next(iter(setups.items()))
        is_budgeted = setup.sending.budgeted and not (setup.probed or first.experiment)
        budget, found = self.budget if is_budgeted else None, self.prompts.of(setup)
        arms = self._arms(setups, found.prompts)
        limits = WalkLimits(turns=[])
        if is_budgeted:
            limits = limits_of(setup, found.prompts, arms[first].launcher, self.depth, self.users)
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
                    self.entries.conclude(entries[cell], arm)
            raise
        entries = with_workload_inputs(self.planner, self.prompts, self.rig.pool, arms, entries)
        for cell, arm in arms.items():
            is_untouched = before[arm] == _requests_made(arm) and not arm.failure
            is_reused = is_untouched and arm.run.config.session != self.planner.session
            entry = replace(entries[cell], reused=is_reused)
            entries[cell] = self.entries.conclude(_with_limits(entry, limits, arm), arm)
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
        entry, setup = self.entries.of(cell), arm.cell.setup
        if cell.setup != setup:
            notes = [*notes, "The curves are read from the final runs, at no cost."]
        return self.entries.save(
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
            asked = self.prompts.in_order(arm.cell.setup)
            hunt = self.rig.hunt(arm, arm.baseline, Length.LONG, asked, self.depth)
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
        group, progress = self.rig.group(list(every), prompts), self.rig.progress
        left_after = max(0, progress.remaining - len(arms) * len(prompts))
        progress.remaining = left_after + sum(len(arm.lacking()) for arm in group.arms)
        if precision:
            measure(group, to_precision(group, precision))
        elif budget:
            seconds = budget if group.cells else min(budget, _ALONE_S)
            # It quotes nothing of the user's, which a drafter that remembers would learn from.
            compared = (arm for arm in group.cells if arm.reference and arm.cell.campaign != VERSUS)
            hunts = [self.rig.hunt(arm, arm.baseline, Length.SHORT) for arm in compared]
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


def with_workload_inputs(
    planner: Planner,
    prompts: PromptSource,
    pool: ServerPool,
    arms: dict[Cell, Arm],
    entries: dict[Cell, Entry],
) -> dict[Cell, Entry]:
    setup = next(iter(arms.values())).cell.setup
    settings, found = prompts.suite.workload, dict(entries)
    if diverse := [cell for cell in entries if cell.experiment == "diversity"]:
        whole, measured = prompts.pool(setup.prompts), prompts.conversations(setup.prompts)
        selection = study_diversity(whole.prompts, measured, settings.subset)
        found |= {cell: replace(found[cell], selection=selection) for cell in diverse}
    if setup.concurrency == min(settings.concurrency) and not setup.probed:
        # One model for each drafter, from its longest draft. N-grams don't draft every round.
        longest = {
            (cell.setup, replace(spec, k=0)): cell
            for cell in sorted(entries, key=lambda cell: arms[cell].k)
            if (spec := cell.speculation) and not spec.kind.is_ngram and not arms[cell].failure
            if cell.setup.model.model  # a file that can run alone
        }
        for cell in longest.values():
            found[cell] = replace(found[cell], costs=_costs(planner, pool, cell, settings))
    return found


def _costs(planner: Planner, pool: ServerPool, cell: Cell, settings: Workload) -> Costs | None:
    assert cell.speculation
    draft_ref, of_draft = cell.speculation.model, Latencies({}, 0)
    of_target = _latencies(planner, pool, cell, cell.setup.model)
    if draft_ref and cell.speculation.kind.name == "draft-model":  # the one kind that runs alone
        of_draft = _latencies(planner, pool, cell, draft_ref)
    if not of_target.ms:
        return None
    launcher = planner.launcher(cell)
    return Costs(
        target_ms=of_target.ms,
        draft_ms=of_draft.ms,
        target_bytes=launcher.target.bytes,
        target_weights=launcher.target.count,
        draft_bytes=launcher.draft.bytes,
        draft_weights=launcher.draft.count,
        bandwidth_gb_s=settings.bandwidth_gb_s,
        compute_tflops=settings.compute_tflops,
        generated=of_target.generated + of_draft.generated,
    )


def _latencies(planner: Planner, pool: ServerPool, cell: Cell, model: ModelRef) -> Latencies:
    solo = replace(cell.baseline, setup=replace(cell.setup, model=model, concurrency=None))
    arm, store = planner.arm(solo, []), planner.store
    name = store.path_beside(arm.run.name, "latencies.json")
    if stored := store.load(name, Latencies):
        return stored
    try:
        latencies = pass_costs(pool, arm, _PASS_SIZES)
    except RequestError:
        return Latencies({}, 0)
    if latencies.ms:
        store.save(name, latencies)
    return latencies
