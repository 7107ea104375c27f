"""Run two builds side by side, or one against a stored baseline, until each cell is decided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_specdec.analysis.cell.from_runs import audited
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.change.gate_verdicts import gate_group
from pytest_specdec.deadline import countdown, within
from pytest_specdec.errors import BrokenBuildError, SuiteError, remedy
from pytest_specdec.jobs.baselines import AGAINST, holds_results, read_baseline
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import measure
from pytest_specdec.measure.sequence.moves import Length
from pytest_specdec.measure.stop_rules.decided import UntilDecided
from pytest_specdec.plan.entries import concluded
from pytest_specdec.plan.planner import Planner
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Entry, GateRule, Run, StoredBaseline
from pytest_specdec.records.pairs import paired, usable
from pytest_specdec.suite import Cell, cells_of

_SEQUENCE_SHARE, _FOLLOW_UP_SHARE = 0.45, 0.35  # of the budget, at the most


@dataclass(frozen=True)
class Side:
    name: Literal["new", "old"]
    planner: Planner | BrokenBuildError


def new_side(job: Job) -> Side:
    """A new build that doesn't run is a finding, not a mistake in the options."""
    try:
        job.planner.prepares.locate()
    except BrokenBuildError as error:
        return Side("new", error)
    return Side("new", replace(job.planner, args=job.suite.gate.new_args))


def old_side(job: Job) -> Side | StoredBaseline:
    against = job.options.against
    if not against:
        raise SuiteError(
            f"The gate needs {remedy('--against')}: the old build (a path, conda:8646 or "
            "github:b8646), or a stored results folder."
        )
    if not holds_results(place := job.options.root / Path(against).expanduser()):
        planner = job.planner_for(against, job.suite.gate.old_args)
        planner.prepares.locate()
        return Side("old", planner)
    stored = read_baseline(place)
    current = {cell.id for cell in cells_of(job.suite, "regression")}
    return replace(stored, dropped=[cell.id for cell in stored.cells if cell.id not in current])


class GroupGate:
    """One baseline and its cells, on each side."""

    def __init__(
        self, job: Job, cells: Sequence[Cell], old: Side | StoredBaseline, new: Side, rule: GateRule
    ) -> None:
        self._job, self._cells, self._settings = job, cells, job.suite.gate
        self._prompts = job.prompts.of(cells[0].setup).prompts
        self.rule = replace(
            rule, tolerance=self._settings.tolerance, max_launches=self._settings.launches
        )
        self._stored = old if isinstance(old, StoredBaseline) else None
        self._sides = [old, new] if isinstance(old, Side) else [new]
        self._arms: list[tuple[Entry, Arm]] = []
        self._begun: list[tuple[Entry, Arm | None]] = []
        self.seconds_spent = 0.0
        self._group: Group | None = None

    @property
    def entries(self) -> list[Entry]:
        """As they would be if the gate ended now."""
        return [concluded(entry, arm) if arm else entry for entry, arm in self._begun]

    def run(
        self,
        seconds: float,
        is_open: Callable[[GateCell], bool] = lambda cell: cell.open,
        checks_threads: bool = True,
        deadline_s: float | None = None,
        hunts: bool = True,
    ) -> list[GateCell]:
        """It plans for `seconds`. Where other groups follow, it may overrun up to `deadline_s`."""
        self._set_up()
        if self._arms:
            arm = self._arms[0][1]
            reserved = self._job.rig.reserved(arm.device, arm.cell.setup)
            with reserved, within(seconds if deadline_s is None else deadline_s):
                left = countdown(seconds)
                if hunts:
                    self._hunt(seconds)
                self._launch_until_decided(left(), is_open, checks_threads)
                self.seconds_spent = seconds - left()
        for entry, arm in self._arms:
            self._job.entries.conclude(entry, arm)
        return self._judge(finished=True)

    def _hunt(self, seconds: float) -> None:
        """Counts come first, since they are cheap. A baseline's faults show in its cells too."""
        new = [arm for entry, arm in self._arms if entry.side == "new"]
        others = {arm.cell.id: arm for entry, arm in self._arms if entry.side == "old"}
        if self._stored and self._settings.health:
            others = {arm.cell.id: arm.baseline for arm in new if arm.baseline is not arm}
        compared = [arm for arm in new if arm.cell.id in others]
        hunted = [arm for arm in compared if arm.cell.speculation] or compared
        length = Length.LONG if self._settings.health else Length.USUAL
        for arm in hunted:
            hunt = self._job.rig.hunt(arm, others[arm.cell.id], length, self._prompts)
            hunt.run(
                _SEQUENCE_SHARE * seconds / len(hunted), _FOLLOW_UP_SHARE * seconds / len(hunted)
            )

    def _set_up(self) -> None:
        old_baseline = None
        if self._stored:
            self._job.store.save(AGAINST, self._stored)
        for side in self._sides:
            baseline, planner = None, side.planner
            for cell in self._cells:
                entry = replace(self._job.entries.of(cell), side=side.name, gate=self.rule)
                arm = None
                if isinstance(planner, BrokenBuildError):
                    entry = replace(entry, state="failed", reason=str(planner))
                elif reason := planner.why_absent(cell):
                    entry = replace(entry, state="absent", reason=reason)
                else:
                    reference, purpose = baseline or old_baseline, f"gate-{side.name}"
                    arm = planner.arm(cell, self._prompts, reference=reference, purpose=purpose)
                    if then := self._stored and self._stored.cell(cell.id):
                        arm.stored_replies = then.replies
                    baseline, entry = baseline or arm, replace(entry, run=arm.run.name)
                    self._arms.append((entry, arm))
                self._begun.append((self._job.entries.save(entry), arm))
            old_baseline = baseline

    def _comparable_prompts(self) -> list[Prompt]:
        ids = {cell.id for cell in self._cells}
        stored = [cell for cell in self._stored.cells if cell.id in ids] if self._stored else []
        known = {content for cell in stored for content in (*cell.prompts, *cell.replies)}
        return [prompt for prompt in self._prompts if prompt.content in known] or self._prompts

    def _launch_until_decided(
        self, seconds: float, is_open: Callable[[GateCell], bool], checks_threads: bool
    ) -> None:
        def undecided() -> list[GateCell]:
            for entry, arm in self._arms:
                if arm.failure:
                    self._job.entries.conclude(entry, arm)
            cells = self._judge(finished=False)
            # The user's own command has one answer, which no more timing can take back.
            is_held = self._cells[-1].as_typed and cells[-1].verdict == "regressed"
            return [] if is_held else list(filter(is_open, cells))

        group = self._group = self._job.rig.group([arm for _, arm in self._arms], self._prompts)
        prompts = self._comparable_prompts()
        rule = UntilDecided(group, prompts, self._settings, seconds, undecided, checks_threads)
        measure(group, rule)
        if why := group.why_not_on_one_core:
            note = f"Whole replies were timed, and not a shared core, since {why}."
            self._arms = [(replace(e, notes=[*e.notes, note]), arm) for e, arm in self._arms]

    def plainest_prompt(self, cell: Cell) -> list[int]:
        """The token ids of the prompt on which the new side did worst."""
        arms = {entry.side: arm for entry, arm in self._arms if entry.id == cell.id}
        if len(arms) < 2:
            return []
        new = arms["new"]
        if new.reference:
            found, prefix = audited(new.run, new.reference.run)
            if found.culprit:
                return prefix[: len(prefix) - found.cases[0].divergence.position]
        pairs = usable(paired(new.run, arms["old"].run))
        pairs.sort(
            key=lambda p: (
                p[0].tokens_per_round / p[1].tokens_per_round,
                p[0].tok_per_s / p[1].tok_per_s,
            )
        )
        return self._group.sent_ids(pairs[0][0].content) if pairs and self._group else []

    def _judge(self, finished: bool) -> list[GateCell]:
        runs: dict[str | None, Run] = {arm.run.name: arm.run for _, arm in self._arms}
        return gate_group(self.entries, runs.get, self._stored, finished)
