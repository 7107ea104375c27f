"""The selected cells of one run: checked and fetched first, then measured group by group."""

import time
from collections.abc import Sequence
from functools import lru_cache

from pytest_specdec.analysis.gate_rule import GateCell
from pytest_specdec.analysis.result import CellResult, cell_result
from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.campaigns import measure_group, shared_setups
from pytest_specdec.jobs.forecast import forecast
from pytest_specdec.jobs.gate import GroupGate, Side, new_side, old_side
from pytest_specdec.jobs.inputs import model_refs, why_build_cannot
from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.measure.progress import duration
from pytest_specdec.records import Entry, StoredBaseline
from pytest_specdec.server.build import Build
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Setup, with_baselines


class Session:
    def __init__(self, bench: Workbench, selected: Sequence[Cell]) -> None:
        self.bench = bench
        self._cells = with_baselines(selected)
        self._gated = [cell for cell in self._cells if cell.campaign == "regression"]
        self._setups: dict[Cell, Setup] = {}
        self.sides: tuple[Side | StoredBaseline, Side] | None = None
        self._results: dict[Cell, CellResult] = {}
        self.gates: dict[Cell, GroupGate] = {}
        self._verdicts: dict[Cell, GateCell] = {}
        self._gate_seconds_left = bench.options.budget or bench.suite.gate.budget

    def prepare(self, announce: bool = True) -> None:
        """Everything that can be wrong with the inputs shows here, the cheap checks first."""
        bench, inputs = self.bench, self.bench.inputs
        bench.store.entries()  # refuses a newer format
        wanted = [cell for cell in self._cells if not cell.absent]
        for setup in dict.fromkeys(cell.setup for cell in wanted):
            inputs.prompts(setup)
        for ref in dict.fromkeys(ref for cell in wanted for ref in model_refs(cell)):
            inputs.on_disk(ref)
        builds = self._builds()
        runnable = [c for c in wanted if any(not why_build_cannot(c, build) for build in builds)]
        if runnable:
            self._look_ahead(runnable, builds[-1], announce)
        for ref in dict.fromkeys(ref for cell in runnable for ref in model_refs(cell)):
            _ = inputs.model(ref).files  # hashed now, never beside a timing
        bench.progress.may_stop_early = bool(bench.options.precision)
        self._setups = shared_setups(bench, [c for c in self._cells if c.campaign != "regression"])

    def _look_ahead(self, cells: list[Cell], build: Build, announce: bool) -> None:
        bench = self.bench
        plan = forecast(bench.inputs, cells, build)
        gate_only = f"{plan.download}; the gate's budget is {duration(self._gate_seconds_left)}"
        if announce and bench.options.worker == 0:
            bench.progress.screen.say(
                f"specdec: {gate_only if self._gated == self._cells else plan}"
            )
        if plan.disk_problem:
            raise SpecdecError(f"{plan.disk_problem} Free some, or pick fewer cells with -k.")
        bench.progress.remaining = plan.requests // bench.options.workers

    def _builds(self) -> list[Build]:
        if not self._gated:
            return [self.bench.inputs.build]
        self.sides = old_side(self.bench), new_side(self.bench)
        found = [side.build for side in self.sides if isinstance(side, Side)]
        return [build for build in found if isinstance(build, Build)]

    def result(self, cell: Cell) -> CellResult:
        """Measures the cell's whole group on first use."""
        if cell not in self._results and cell.campaign == "regression":
            self._run_gate(cell.setup)
        elif cell not in self._results:
            setup = self._setups[cell]
            cells = [other for other, own in self._setups.items() if own == setup]
            self._keep(cells, measure_group(self.bench, setup, cells))
        return self._results[cell]

    def verdict(self, cell: Cell) -> GateCell:
        self.result(cell)
        return self._verdicts[cell]

    def _run_gate(self, setup: Setup) -> None:
        assert self.sides
        waiting = [cell for cell in self._gated if cell not in self._verdicts]
        cells = [cell for cell in waiting if cell.setup == setup]
        # What a quick group leaves over goes to the later ones.
        seconds = max(0, self._gate_seconds_left) * len(cells) / len(waiting)
        self.bench.progress.deadline = time.monotonic() + self._gate_seconds_left
        gate = GroupGate(self.bench, cells, *self.sides, len(self._gated))
        self._verdicts |= zip(cells, gate.run(seconds), strict=True)
        self.gates |= dict.fromkeys(cells, gate)
        self._gate_seconds_left -= gate.seconds_spent
        self.bench.progress.deadline = None
        self._keep(cells, [entry for entry in gate.entries if entry.side == "new"])

    def _keep(self, cells: list[Cell], entries: list[Entry]) -> None:
        load = lru_cache(maxsize=4)(self.bench.store.run)
        self._results |= {c: cell_result(e, load) for c, e in zip(cells, entries, strict=True)}
