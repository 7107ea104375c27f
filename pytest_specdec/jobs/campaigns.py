"""Measure one group's cells of the final, curves, ksweep and workload campaigns."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.jobs.workloads import add_workload_inputs
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.schedules import run_every_prompt, run_to_precision
from pytest_specdec.records import Entry
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Setup, Speculation

_FIXED_SETS = ("synthetic", "diversity", "concurrency")  # experiments that can't stop early


def shared_setups(bench: Workbench, cells: Sequence[Cell]) -> dict[Cell, Setup]:
    """Each cell's group. Under a precision, curves are read from the same cells' final runs."""

    def contents(setup: Setup) -> set[str]:
        return {prompt.content for prompt in bench.inputs.prompts(setup).prompts}

    setups = {cell: cell.setup for cell in cells}
    finals = {cell.id: cell.setup for cell in cells if cell.campaign == "final"}
    for baseline in (cell for cell in cells if cell.campaign == "curves" and cell.is_baseline):
        own = [cell for cell in cells if cell.baseline == baseline]
        has_twins = bench.options.precision and all(cell.id in finals for cell in own)
        if has_twins and contents(baseline.setup) <= contents(finals[baseline.id]):
            setups |= dict.fromkeys(own, finals[baseline.id])
    return setups


def measure_group(bench: Workbench, setup: Setup, cells: Sequence[Cell]) -> list[Entry]:
    """`cells` start with a baseline, and may be of several campaigns. Equal ones share a run."""
    build, entries = bench.inputs.build, {cell: bench.entry(cell) for cell in cells}
    runnable = {}
    for cell, entry in entries.items():
        if reason := bench.why_absent(cell, build):
            entry.state, entry.reason = "absent", reason
            bench.store.save_entry(entry)
        else:
            runnable[cell] = entry
    if runnable:
        with bench.reserved(cells[0], build):
            _measure(bench, setup, runnable)
    return list(entries.values())


def _measure(bench: Workbench, setup: Setup, entries: dict[Cell, Entry]) -> None:
    found, build = bench.inputs.prompts(setup), bench.inputs.build
    fixed = any(cell.experiment in _FIXED_SETS for cell in entries)
    precision = None if fixed else bench.options.precision
    arms: dict[Speculation | None, Arm] = {}
    for cell, entry in entries.items():
        if cell.speculation not in arms:
            shared = replace(cell, setup=setup)
            arms[cell.speculation] = bench.arm(
                shared, build, found.prompts, reference=arms.get(None)
            )
        entry.run, entry.precision = arms[cell.speculation].run.name, precision
        entry.notes += found.notes
        if cell.setup != setup:
            entry.ctx = setup.decoding.ctx
            entry.notes.append("The curves are read from the final runs, at no cost.")
        bench.store.save_entry(entry)
    group = bench.group(list(arms.values()), found.prompts)
    lines_before = {arm: len(arm.run.records) + len(arm.run.failures) for arm in group.arms}
    left_after = max(0, bench.progress.remaining - len(arms) * len(found.prompts))
    bench.progress.remaining = left_after + sum(len(arm.lacking()) for arm in group.arms)
    group.finish_audits()
    replayed = {}
    if precision:
        replayed = run_to_precision(group, precision)
    else:
        run_every_prompt(group)
    bench.progress.remaining = left_after
    add_workload_inputs(bench, arms, entries)
    for cell, entry in entries.items():
        arm = arms[cell.speculation]
        untouched = lines_before[arm] == len(arm.run.records) + len(arm.run.failures)
        entry.reused = untouched and arm.run.config.session != entry.session and not arm.failure
        if arm in replayed:
            entry.replayed_from = replayed[arm].run.name
        bench.conclude(entry, arm)
