"""Tell what any drafter could gain, from the cost of checking a draft."""

from pytest_specdec.analysis.speed.cost_model import fastest, speedups
from pytest_specdec.errors import RequestError, SpecdecError
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.pass_costs import pass_costs
from pytest_specdec.report.render.terminal import shown, wrapped
from pytest_specdec.report.tables.table import table
from pytest_specdec.suite import Cell

_SECONDS = 25
_DRAFT_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_GOOD_DRAFTER = 0.75  # the chance that each of its tokens is right
_WORTH_IT = 1.15


def headroom(job: Job, baseline: Cell, share: float = 1) -> str:
    arm, rig = job.planner.arm(baseline, []), job.rig
    with rig.reserved(arm.device, baseline.setup):
        try:
            ms = pass_costs(rig.pool, arm, [k + 1 for k in _DRAFT_LENGTHS], _SECONDS * share).ms
        except RequestError as error:
            raise SpecdecError(f"{baseline.id}: {error}") from error
    if not (costs := {size - 1: ms[size] / ms[1] for size in ms if size > 1}):
        raise SpecdecError(f"{baseline.id} keeps no prompt cache, which this needs. Turn it on.")
    best_k, most = fastest(speedups(1, costs.__getitem__, costs))
    usual_k, likely = fastest(speedups(_GOOD_DRAFTER, costs.__getitem__, costs))
    verdict = "may be worth it" if likely >= _WORTH_IT else "is hardly worth it"
    answer = (
        f"{baseline.setup.name}: a drafter {verdict}. One that costs nothing and is always right "
        f"would decode {most:.1f} times as fast, at k = {best_k}. Right three "
        f"times in four, it would give {likely:.1f}, at k = {usual_k}."
    )
    rows = table(
        "",
        "",
        costs,
        [
            ("k", "d", lambda k: k),
            ("cost of a check", ".2f", lambda k: costs[k]),
            ("best speedup", ".2f", lambda k: (k + 1) / costs[k]),
            ("α needed", ".2f", lambda k: (costs[k] - 1) / k),
        ],
        "A cost is in plain tokens. These are bounds: a real drafter's own time comes on top.",
    )
    return f"{wrapped(answer)}\n\n{shown(rows)}"
