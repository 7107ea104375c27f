"""Run two builds side by side, or one against a stored baseline, until each cell is decided."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_specdec.analysis.gate import gate_group
from pytest_specdec.analysis.gate_rule import GateCell
from pytest_specdec.analysis.result import audited
from pytest_specdec.analysis.sample import paired, usable
from pytest_specdec.errors import BrokenBuildError, SuiteError
from pytest_specdec.jobs.baselines import AGAINST, holds_results, read_baseline
from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.prompts.prompt import Prompt, cycle_from
from pytest_specdec.records import Entry, GateRule, Run, StoredBaseline
from pytest_specdec.server.build import Build
from pytest_specdec.server.locate import find_build
from pytest_specdec.suite import Cell, cells_of

_LEAST_LAUNCHES = 5


@dataclass(frozen=True)
class Side:
    name: Literal["new", "old"]
    build: Build | BrokenBuildError
    args: tuple[str, ...]


def new_side(bench: Workbench) -> Side:
    """A new build that doesn't run is a finding, not a mistake in the options."""
    try:
        return Side("new", bench.inputs.build, bench.suite.gate.new_args)
    except BrokenBuildError as error:
        return Side("new", error, ())


def old_side(bench: Workbench) -> Side | StoredBaseline:
    against, root = bench.options.against, bench.options.root
    if not against:
        raise SuiteError(
            "-m regression needs --specdec-against: the old build (a path, conda:8646 or "
            "github:b8646), or a stored results folder."
        )
    if not holds_results(place := root / Path(against).expanduser()):
        return Side("old", find_build(against, root), bench.suite.gate.old_args)
    stored = read_baseline(place)
    current = {cell.id for cell in cells_of(bench.suite, "regression")}
    return replace(stored, dropped=[cell.id for cell in stored.cells if cell.id not in current])


class GroupGate:
    """One baseline and its cells, on each side."""

    def __init__(
        self,
        bench: Workbench,
        cells: Sequence[Cell],
        old: Side | StoredBaseline,
        new: Side,
        cells_in_gate: int,
        sequential: bool = True,
    ) -> None:
        self._bench, self._cells = bench, cells
        self._stored = old if isinstance(old, StoredBaseline) else None
        self._sides = [old, new] if isinstance(old, Side) else [new]
        settings = bench.suite.gate
        self._rule = GateRule(
            tolerance=settings.tolerance,
            max_launches=settings.launches,
            cells=cells_in_gate,
            sequential=sequential,
        )
        self._prompts = bench.inputs.prompts(cells[0].setup).prompts
        self._arms: list[tuple[Entry, Arm]] = []
        self.entries: list[Entry] = []
        self.seconds_spent = 0.0
        self._group: Group | None = None

    def run(
        self, seconds: float, is_open: Callable[[GateCell], bool] = lambda cell: cell.open
    ) -> list[GateCell]:
        self._set_up()
        if self._arms:
            with self._bench.reserved(self._cells[0], self._arms[0][1].build):
                started = time.monotonic()
                self._launch_until_decided(seconds, is_open)
                self.seconds_spent = time.monotonic() - started
        for entry, arm in self._arms:
            self._bench.conclude(entry, arm)
        return self._judge(finished=True)

    def _set_up(self) -> None:
        bench, old_baseline = self._bench, None
        if self._stored:
            bench.store.save(AGAINST, self._stored)
        for side in self._sides:
            baseline = None
            for cell in self._cells:
                entry = replace(bench.entry(cell), side=side.name, gate=self._rule)
                self.entries.append(entry)
                if isinstance(side.build, BrokenBuildError):
                    entry.state, entry.reason = "failed", str(side.build)
                elif reason := bench.why_absent(cell, side.build):
                    entry.state, entry.reason = "absent", reason
                else:
                    arm = bench.arm(
                        cell,
                        side.build,
                        self._prompts,
                        reference=baseline or old_baseline,
                        purpose=f"gate-{side.name}",
                        args=side.args,
                    )
                    baseline, entry.run = baseline or arm, arm.run.name
                    self._arms.append((entry, arm))
                bench.store.save_entry(entry)
            old_baseline = baseline

    def _comparable_prompts(self) -> list[Prompt]:
        ids = {cell.id for cell in self._cells}
        stored = [cell for cell in self._stored.cells if cell.id in ids] if self._stored else []
        known = {content for cell in stored for content in cell.prompts}
        return [prompt for prompt in self._prompts if prompt.content in known] or self._prompts

    def _launch_until_decided(self, seconds: float, is_open: Callable[[GateCell], bool]) -> None:
        settings, prompts = self._bench.suite.gate, self._comparable_prompts()
        group = self._group = self._bench.group([arm for _, arm in self._arms], self._prompts)
        deadline, position = time.monotonic() + seconds, 0
        # The interval is over launches, so a short budget buys short ones, not few.
        slot = seconds / settings.launches
        wanted = {cell.id for cell in self._cells}
        for _ in range(settings.launches):
            began = time.monotonic()
            # The baseline stays to the end: it tells a slower round from a slower decode.
            arms = [arm for entry, arm in self._arms if entry.id in wanted or arm.cell.is_baseline]
            batch = cycle_from(prompts, position, settings.prompts_per_launch)
            work = dict.fromkeys(arms, frozenset(prompt.id for prompt in batch))
            done = group.launch(batch, work, min(slot, deadline - began))
            position += done
            for entry, arm in self._arms:
                if arm.failure:
                    self._bench.conclude(entry, arm)
            wanted = {cell.id for cell in self._judge(finished=False) if is_open(cell)}
            loading = sum(arm.run.launches[-1].load_s for arm in arms if arm.run.launches)
            slot = max(slot, min(3 * loading, seconds / _LEAST_LAUNCHES))
            shortest = loading + max(0, time.monotonic() - began - loading) / done
            if not wanted or time.monotonic() + shortest > deadline:
                return

    def plainest_prompt(self, cell: Cell) -> list[int]:
        """The token ids of the prompt on which the new side did worst."""
        arms = {entry.side: arm for entry, arm in self._arms if entry.id == cell.id}
        if len(arms) < 2:
            return []
        new = arms["new"]
        if new.reference:
            found, prefix = audited(new.run, new.reference.run)
            if found.verdict == "lossy":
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
