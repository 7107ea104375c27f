"""What the workload experiments need besides timed replies."""

from dataclasses import replace

from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.latency import pass_latencies
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.prompts.diversity import study_diversity
from pytest_specdec.records import Costs, Entry, Latencies
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef, Speculation


def add_workload_inputs(
    bench: Workbench, arms: dict[Speculation | None, Arm], entries: dict[Cell, Entry]
) -> None:
    setup, settings = arms[None].cell.setup, bench.suite.workload
    if diverse := [entry for entry in entries.values() if entry.experiment == "diversity"]:
        pool, measured = bench.inputs.pool(setup.prompts), bench.inputs.conversations(setup.prompts)
        selection = study_diversity(pool.prompts, measured, settings.subset)
        for entry in diverse:
            entry.selection = selection
    if setup.concurrency == min(settings.concurrency):
        # One model for each drafter, from its longest draft. N-grams don't draft every round.
        longest = {
            replace(spec, k=0): cell
            for cell in sorted(entries, key=lambda cell: arms[cell.speculation].k)
            if (spec := cell.speculation) and not spec.kind.is_ngram and not arms[spec].failure
        }
        for cell in longest.values():
            entries[cell].costs = _costs(bench, cell)


def _costs(bench: Workbench, cell: Cell) -> Costs | None:
    assert cell.speculation
    settings, draft_ref = bench.suite.workload, cell.speculation.model
    runs_alone = cell.speculation.kind.name == "draft-model"
    of_target = _latencies(bench, cell, cell.setup.model)
    of_draft = _latencies(bench, cell, draft_ref) if draft_ref and runs_alone else Latencies({}, 0)
    if not of_target.ms:
        return None
    target = bench.inputs.model(cell.setup.model)
    draft = bench.inputs.model(draft_ref) if draft_ref else None
    return Costs(
        target_ms=of_target.ms,
        draft_ms=of_draft.ms,
        target_bytes=target.bytes,
        target_weights=target.weights,
        draft_bytes=draft.bytes if draft else 0,
        draft_weights=draft.weights if draft else 0,
        bandwidth_gb_s=settings.bandwidth_gb_s,
        compute_tflops=settings.compute_tflops,
        generated=of_target.generated + of_draft.generated,
    )


def _latencies(bench: Workbench, cell: Cell, model: ModelRef) -> Latencies:
    solo = replace(cell.baseline, setup=replace(cell.setup, model=model, concurrency=None))
    arm = bench.arm(solo, bench.inputs.build, [])
    name = bench.store.path_beside(arm.run.name, "latencies.json")
    if stored := bench.store.load(name, Latencies):
        return stored
    latencies = Latencies(
        *pass_latencies(Supervisor(bench.pool, bench.device(solo, arm.build)), arm)
    )
    if latencies.ms:
        bench.store.save(name, latencies)
    return latencies
