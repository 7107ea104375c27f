"""What the workload experiments need besides timed replies."""

from dataclasses import replace

from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.latency import pass_latencies
from pytest_specdec.measure.pool import ServerPool
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.plan.planner import Planner
from pytest_specdec.plan.prompts import PromptSource
from pytest_specdec.prompts.diversity import study_diversity
from pytest_specdec.records import Costs, Entry, Latencies
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef, Speculation
from pytest_specdec.suite.schema import Workload


def with_workload_inputs(
    planner: Planner,
    prompts: PromptSource,
    pool: ServerPool,
    arms: dict[Speculation | None, Arm],
    entries: dict[Cell, Entry],
) -> dict[Cell, Entry]:
    setup, settings, found = arms[None].cell.setup, prompts.suite.workload, dict(entries)
    if diverse := [cell for cell in entries if cell.experiment == "diversity"]:
        whole, measured = prompts.pool(setup.prompts), prompts.conversations(setup.prompts)
        selection = study_diversity(whole.prompts, measured, settings.subset)
        found |= {cell: replace(found[cell], selection=selection) for cell in diverse}
    if setup.concurrency == min(settings.concurrency) and not (setup.probed or setup.source):
        # One model for each drafter, from its longest draft. N-grams don't draft every round.
        longest = {
            replace(spec, k=0): cell
            for cell in sorted(entries, key=lambda cell: arms[cell.speculation].k)
            if (spec := cell.speculation) and not spec.kind.is_ngram and not arms[spec].failure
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
    latencies = Latencies(*pass_latencies(Supervisor(pool), arm))
    if latencies.ms:
        store.save(name, latencies)
    return latencies
