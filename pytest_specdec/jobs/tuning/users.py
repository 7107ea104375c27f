"""Find the chosen drafter's k for each number of users, then run that schedule to confirm it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_specdec.abilities import SchedulesDrafts
from pytest_specdec.analysis.cell.from_runs import audited
from pytest_specdec.analysis.tuning import Schedule, at_each, best_lengths, gains_of
from pytest_specdec.deadline import within
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.loop import Work, measure
from pytest_specdec.measure.stop_rules.session import in_time, waves
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.suite import Cell

_SEARCH_SHARE = 0.55  # of the time


@dataclass(frozen=True)
class UsersTuner:
    job: Job
    engine: SchedulesDrafts
    prompts: Sequence[Prompt]
    users: int

    def run(self, chosen: Cell, k: int, seconds: float) -> Schedule:
        device = self.job.planner.launcher(chosen).placement.device
        with self.job.rig.reserved(device, chosen.setup), within(seconds):
            lengths = self._search(chosen, k, _SEARCH_SHARE * seconds)
            if set(lengths.values()) <= {k} or not any(lengths.values()):
                return Schedule(users=self.users, k_by_users=lengths, by_users=[])
            return self._confirm(chosen, lengths, (1 - _SEARCH_SHARE) * seconds)

    def _search(self, chosen: Cell, k: int, seconds: float) -> dict[int, int]:
        """A longer draft than the one that is best for one user won't pay with more."""
        lengths = sorted({1, (k + 1) // 2, k})
        cells = [self._cell(chosen, {1: length}) for length in lengths]
        baseline, *arms = self._time(cells, seconds)
        measured = {
            length: gains
            for length, arm in zip(lengths, arms, strict=True)
            if (gains := gains_of(arm.run, baseline.run))
        }
        return best_lengths(measured) if k in measured else {}

    def _confirm(self, chosen: Cell, lengths: dict[int, int], seconds: float) -> Schedule:
        baseline, fixed, scheduled = self._time([chosen, self._cell(chosen, lengths)], seconds)
        schedule = Schedule(
            users=self.users,
            k_by_users=lengths,
            by_users=at_each(gains_of(scheduled.run, fixed.run)),
            lossless=audited(scheduled.run, baseline.run)[0].verdict,
        )
        if schedule.pays and schedule.lossless != "lossy" and not scheduled.run.failures:
            return replace(schedule, command=scheduled.launcher.description.to_paste)
        return schedule

    def _cell(self, chosen: Cell, lengths: Mapping[int, int]) -> Cell:
        spec = chosen.speculation
        assert spec
        args = (*spec.args, *self.engine.args_for_draft_lengths(lengths))
        name = f"{spec.name}-by-users" if len(lengths) > 1 else f"{spec.name}-at{lengths[1]}"
        return replace(chosen, speculation=replace(spec, name=name, args=args))

    def _time(self, cells: Sequence[Cell], seconds: float) -> list[Arm]:
        """The baseline's arm comes first."""
        arms = self.job.planner.arms([cells[0].baseline, *cells], self.prompts, purpose="users")
        blocks = list(waves(self.prompts, self.users))
        work = replace(Work.for_all(arms, [], seconds), choose=lambda left: in_time(blocks, left))
        measure(self.job.rig.group(arms, self.prompts), [work])
        return arms
