"""The selected cells of one run: checked and fetched first, then measured group by group."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import psutil

from pytest_specdec.analysis.cell.from_runs import cell_result
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.errors import BrokenBuildError, SpecdecError, remedy
from pytest_specdec.jobs.gate import GroupGate, Side, new_side, old_side
from pytest_specdec.jobs.groups import GroupRun, shared_setups
from pytest_specdec.jobs.job import Job
from pytest_specdec.plan.forecast import forecast
from pytest_specdec.plan.planner import Planner
from pytest_specdec.records import Entry, GateRule, StoredBaseline
from pytest_specdec.screen import duration
from pytest_specdec.store import Index
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Setup, with_baselines


class SelectedCells:
    def __init__(self, job: Job, selected: Sequence[Cell]) -> None:
        self.job, self.cells = job, with_baselines(selected)
        self._gated = [c for c in self.cells if CAMPAIGNS[c.campaign].schedule == "gate"]
        self._setups: dict[Cell, Setup] = {}
        self.sides: tuple[Side | StoredBaseline, Side] | None = None
        self._results: dict[Cell, CellResult] = {}
        self.gates: dict[Cell, GroupGate] = {}
        self._verdicts: dict[Cell, GateCell] = {}
        self._seconds_left = job.options.budget or job.suite.gate.budget

    def prepare(self, announce: bool = True) -> None:
        """Everything that can be wrong with the inputs shows here, the cheap checks first."""
        Index(self.job.store).read()  # refuses a newer format
        try:
            self.job.screen.status("specdec: reading the prompts, the build and the models")
            self._prepare(announce)
        finally:
            self.job.screen.status("")

    def _prepare(self, announce: bool) -> None:
        wanted = [cell for cell in self.cells if not cell.absent]
        self._read_prompts(list(dict.fromkeys(cell.setup for cell in wanted)))
        for cell in wanted:
            self.job.planner.prepares.check_files(cell)
        runnable = [(p, c) for p in self._planners() for c in wanted if not p.why_not(c)]
        if runnable:
            self._look_ahead(list(dict.fromkeys(cell for _, cell in runnable)), announce)
        for done, (planner, cell) in enumerate(runnable, 1):
            self.job.screen.status(f"specdec: preparing cell {done} of {len(runnable)}")
            planner.why_absent(cell)  # fetched and hashed now, never beside a timing
        for planner, cell in runnable[-1:]:
            self._wait_for_room(planner, cell)
        self._gated = [cell for cell in self._gated if not self._is_on_neither_side(cell)]
        precision = self.job.options.precision
        self.job.rig.progress.may_stop_early = bool(precision)
        others = [cell for cell in self.cells if cell not in self._gated]
        self._setups = shared_setups(self.job.prompts, others, bool(precision))

    def _wait_for_room(self, planner: Planner, cell: Cell) -> None:
        """Where a copy won't fit beside the server that it was taken from, until that has ended."""
        pid = cell.setup.source and cell.setup.source.pid
        if not pid or planner.why_absent(cell) or planner.launcher(cell).placement.has_room():
            return
        self.job.screen.say(
            f"specdec: a second copy won't fit beside your server (process {pid}). Stop yours now, "
            "and this goes on by itself. Ctrl-C gives up."
        )
        with suppress(psutil.NoSuchProcess):
            server = psutil.Process(pid)
            self.job.screen.status("specdec: waiting for you to stop your server")
            while server.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)

    def _read_prompts(self, setups: list[Setup]) -> None:
        for setup in setups:
            self.job.prompts.of(setup)
        pools = (
            self.job.prompts.pool(s.prompts) for s in setups if not (s.probed or s.input_length)
        )
        if self.job.options.worker == 0:
            for warning in dict.fromkeys(text for pool in pools for text in pool.warnings):
                self.job.screen.say(f"specdec: warning: {warning}")

    def _look_ahead(self, cells: list[Cell], announce: bool) -> None:
        plan = forecast(self.job.planner.prepares, self.job.prompts, cells)
        options = self.job.options
        gate_only = f"{plan.download}; the gate's budget is {duration(self._seconds_left)}"
        if (
            announce
            and options.worker == 0
            and (plan.downloads or not options.budget or self._gated)
        ):
            self.job.screen.say(f"specdec: {gate_only if self._gated == self.cells else plan}")
        if plan.disk_problem:
            raise SpecdecError(
                f"{plan.disk_problem} Free some{remedy(', or pick fewer cells with -k')}."
            )
        self.job.rig.progress.remaining = plan.requests // options.workers

    def _planners(self) -> list[Planner]:
        if not self._gated:
            return [self.job.planner]
        self.sides = old_side(self.job), new_side(self.job)
        found = [side.planner for side in self.sides if isinstance(side, Side)]
        return [planner for planner in found if not isinstance(planner, BrokenBuildError)]

    def _is_on_neither_side(self, cell: Cell) -> bool:
        """A command that turns on no speculation is gated as its baseline alone."""

        def lacks_it(side: Side | StoredBaseline) -> bool:
            if isinstance(side, StoredBaseline):
                return side.cell(cell.id) is None
            return isinstance(side.planner, Planner) and bool(side.planner.why_not(cell))

        assert self.sides
        return cell.as_typed and all(map(lacks_it, self.sides))

    def is_gated(self, cell: Cell) -> bool:
        return cell in self._gated

    def result(self, cell: Cell) -> CellResult:
        """Measures the cell's whole group on first use."""
        if cell not in self._results and cell in self._gated:
            self._run_gate(cell.setup)
        elif cell not in self._results:
            self._run_group(self._setups[cell].group)
        return self._results[cell]

    def verdict(self, cell: Cell) -> GateCell:
        self.result(cell)
        return self._verdicts[cell]

    def _run_group(self, group: Setup) -> None:
        setups = {cell: setup for cell, setup in self._setups.items() if setup.group == group}
        options, groups = self.job.options, {setup.group for setup in self._setups.values()}
        budget = options.budget and options.budget / len(groups)
        run = GroupRun(self.job, self.job.planner, budget)
        self._keep(list(setups), run.measure(setups, options.precision))

    def _run_gate(self, setup: Setup) -> None:
        assert self.sides
        waiting = [cell for cell in self._gated if cell not in self._verdicts]
        cells = [cell for cell in waiting if cell.setup == setup]
        # What a quick group leaves over goes to the later ones.
        seconds = max(0, self._seconds_left) * len(cells) / len(waiting)
        gate = GroupGate(self.job, cells, *self.sides, GateRule(cells=len(self._gated)))
        try:
            self._verdicts |= zip(
                cells, gate.run(seconds, deadline_s=self._seconds_left), strict=True
            )
        except KeyboardInterrupt:
            self._save_stopped(gate, waiting)
            raise
        self.gates |= dict.fromkeys(cells, gate)
        self._seconds_left -= gate.seconds_spent
        self._keep(cells, [entry for entry in gate.entries if entry.side == "new"])

    def _save_stopped(self, gate: GroupGate, waiting: list[Cell]) -> None:
        """Cells that were not reached are listed too, so that the rest can't pass for the whole."""
        assert self.sides
        begun = {(entry.side, entry.id) for entry in gate.entries}
        for side, cell in product(self.sides, waiting):
            if isinstance(side, Side) and (side.name, cell.id) not in begun:
                self.job.entries.save(
                    replace(self.job.entries.of(cell), side=side.name, gate=gate.rule)
                )
        runs = (self.job.store.run(entry.run) for entry in gate.entries if entry.run)
        if all(run and run.launches for run in runs):
            for entry in gate.entries:
                self.job.entries.save(entry)

    def _keep(self, cells: list[Cell], entries: list[Entry]) -> None:
        load = self.job.store.run_loader()
        self._results |= {c: cell_result(e, load) for c, e in zip(cells, entries, strict=True)}


def prepare(job: Job, cells: Sequence[Cell]) -> None:
    """For a job that goes on to measure them in its own way."""
    SelectedCells(job, cells).prepare(announce=False)


def measure_all(cells: Sequence[Cell], job: Job, announce: bool = False) -> None:
    selected = SelectedCells(job, cells)
    selected.prepare(announce)
    for cell in selected.cells:
        selected.result(cell)
