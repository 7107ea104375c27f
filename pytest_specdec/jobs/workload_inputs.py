"""What the workload campaign stores besides its replies: chosen prompts, and a pass's cost."""

from dataclasses import replace

from pytest_specdec.errors import RequestError
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.pass_costs import pass_costs
from pytest_specdec.prompts.diversity import study_diversity
from pytest_specdec.records import Costs, Entry, Latencies
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef

_PASS_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


def with_workload_inputs(
    job: Job,
    arms: dict[Cell, Arm],
    entries: dict[Cell, Entry],
) -> dict[Cell, Entry]:
    setup = next(iter(arms.values())).cell.setup
    settings, prompts, found = job.suite.workload, job.prompts, dict(entries)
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
            found[cell] = replace(found[cell], costs=_costs(job, cell))
    return found


def _costs(job: Job, cell: Cell) -> Costs | None:
    assert cell.speculation
    draft_ref, of_draft = cell.speculation.model, Latencies({}, 0)
    of_target = _latencies(job, cell, cell.setup.model)
    if draft_ref and cell.speculation.kind.name == "draft-model":  # the one kind that runs alone
        of_draft = _latencies(job, cell, draft_ref)
    if not of_target.ms:
        return None
    launcher, settings = job.planner.launcher(cell), job.suite.workload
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


def _latencies(job: Job, cell: Cell, model: ModelRef) -> Latencies:
    solo = replace(cell.baseline, setup=replace(cell.setup, model=model, concurrency=None))
    arm, store = job.planner.arm(solo, []), job.store
    name = store.path_beside(arm.run.name, "latencies.json")
    if stored := store.load(name, Latencies):
        return stored
    try:
        latencies = pass_costs(job.rig.pool, arm, _PASS_SIZES)
    except RequestError:
        return Latencies({}, 0)
    if latencies.ms:
        store.save(name, latencies)
    return latencies
