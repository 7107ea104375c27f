"""Is a drafter worth downloading? It needs none to tell."""

import statistics

from pytest_specdec.errors import RequestError, SpecdecError
from pytest_specdec.jobs.session import Session
from pytest_specdec.measure.headroom import checking_costs
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.report.table import table
from pytest_specdec.report.terminal import shown, wrapped
from pytest_specdec.suite import Cell

_SECONDS = 25
_GOOD_DRAFTER = 0.75  # the chance that each of its tokens is right
_WORTH_IT = 1.15


def headroom(session: Session, baseline: Cell, share: float = 1) -> str:
    arm, rig = session.planner.arm(baseline, []), session.rig
    with rig.reserved(arm.launcher.device, baseline.setup, session.planner.session):
        try:
            samples = Supervisor(rig.pool).attempt(
                arm,
                lambda s: checking_costs(
                    s.endpoint,
                    s.endpoint.started.ctx or baseline.setup.decoding.ctx,
                    _SECONDS * share,
                ),
            )
        except RequestError as error:
            raise SpecdecError(f"{baseline.id}: {error}") from error
    if not (costs := {k: max(1, statistics.median(own)) for k, own in samples.items()}):
        raise SpecdecError(f"{baseline.id} keeps no prompt cache, which this needs. Turn it on.")

    def likely(k: int) -> float:
        return sum(_GOOD_DRAFTER**position for position in range(k + 1)) / costs[k]

    best, usual = max(costs, key=lambda k: (k + 1) / costs[k]), max(costs, key=likely)
    verdict = "may be worth it" if likely(usual) >= _WORTH_IT else "is hardly worth it"
    answer = (
        f"{baseline.setup.name}: a drafter {verdict}. One that costs nothing and is always right "
        f"would decode {(best + 1) / costs[best]:.1f} times as fast, at k = {best}. Right three "
        f"times in four, it would give {likely(usual):.1f}, at k = {usual}."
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
