"""Measure two commands as a check does, with the first in the baseline's place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_specdec.campaigns import VERSUS
from pytest_specdec.engine import Engine, Launcher
from pytest_specdec.jobs.groups import GroupRun
from pytest_specdec.jobs.job import Job
from pytest_specdec.jobs.selected_cells import prepare
from pytest_specdec.measure.arm import Arm
from pytest_specdec.plan.planner import Planner
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.suite import Cell, Suite, cells_of
from pytest_specdec.suite.cells import Setup


@dataclass(frozen=True)
class _AsTyped:
    """An engine that runs one command untouched, whether or not it speculates."""

    engine: Engine
    typed: Cell

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        return self.engine.launcher(self.typed, args)


@dataclass(frozen=True, kw_only=True)
class _VersusRun(GroupRun):
    """Each command has a planner of its own, since their engines may differ."""

    second_planner: Planner

    def _arms(self, setups: dict[Cell, Setup], prompts: list[Prompt]) -> dict[Cell, Arm]:
        first, second = setups
        reference = self.planner.arm(first, prompts, purpose=VERSUS)
        arm = self.second_planner.arm(second, prompts, reference=reference, purpose=VERSUS)
        return {first: reference, second: arm}


def measure_versus(second_suite: Suite, job: Job) -> None:
    """The job's suite has the first command as its one target, and `second_suite` the other."""
    first_planner, first = _prepared(job)
    second_planner, second = _prepared(replace(job, suite=second_suite))
    run = _VersusRun(job, first_planner, job.options.budget, second_planner=second_planner)
    run.measure({cell: cell.setup for cell in (first.baseline, second)}, precision=None)


def _prepared(job: Job) -> tuple[Planner, Cell]:
    _, typed = cells_of(job.suite, "final")
    prepare(job, [typed])
    planner = replace(job.planner, engine=_AsTyped(job.planner.engine, typed))
    return planner, replace(typed, campaign=VERSUS)
