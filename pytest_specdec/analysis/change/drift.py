"""Slow drift: losses that no single bump shows, added up along the history."""

from dataclasses import dataclass

from pytest_specdec.analysis.basis.comparison import Speedup
from pytest_specdec.analysis.basis.intervals import Interval, Noise
from pytest_specdec.records import GatePoint
from pytest_specdec.records.index import grouped

_FALSE_ALARM = 0.01


@dataclass(frozen=True, kw_only=True)
class Drift:
    cell: str
    since: str
    bumps: int
    change: float
    change_ci: Interval | None


def lineage(points: list[GatePoint]) -> list[GatePoint]:
    """The bumps that lead to the last point, oldest first, each old build the last one's new."""
    chain = points[-1:]
    for point in reversed(points[:-1]):
        if point.new == chain[0].old and point.old != point.new:
            chain.insert(0, point)
    return chain


def levels(points: list[GatePoint]) -> list[Speedup]:
    """Each run's speed against the first build of its lineage."""
    return [_total(lineage(points[: index + 1])) for index in range(len(points))]


def _total(steps: list[GatePoint]) -> Speedup:
    return sum((Speedup(step.change, Noise(step.se**2, step.df)) for step in steps), Speedup())


def drifts(history: list[GatePoint], tolerance: float) -> list[Drift]:
    found = []
    cells = grouped(history, lambda point: point.cell)
    for name, points in cells.items():
        chain = lineage(points)
        # A bump that was already called regressed needs no second alert.
        start = max((i + 1 for i, p in enumerate(chain) if p.verdict == "regressed"), default=0)
        windows = [chain[first:] for first in range(start, len(chain) - 1)]
        if not windows or points[-1].session != history[-1].session:
            continue
        steps = min(windows, key=lambda window: _total(window).chance_if_no_loss)
        total = _total(steps)
        clear = total.chance_if_no_loss < _FALSE_ALARM / len(windows) / len(cells)
        if clear and total.change < -tolerance:
            found.append(
                Drift(
                    cell=name,
                    since=steps[0].date,
                    bumps=len(steps),
                    change=total.change,
                    change_ci=total.change_ci,
                )
            )
    return found
