"""Slow drift: losses that no single bump shows, added up along the history."""

import math
from dataclasses import dataclass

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


def levels(points: list[GatePoint]) -> list[tuple[float, Noise]]:
    """Each run's log speed against the first build of its lineage."""
    return [_total(lineage(points[: index + 1])) for index in range(len(points))]


def _total(steps: list[GatePoint]) -> tuple[float, Noise]:
    noise = sum((Noise(step.se**2, step.df) for step in steps), Noise())
    return sum(step.change for step in steps), noise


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
        steps = min(windows, key=lambda window: _total(window)[1].chance_below(_total(window)[0]))
        change, noise = _total(steps)
        clear = noise.chance_below(change) < _FALSE_ALARM / len(windows) / len(cells)
        if clear and math.expm1(change) < -tolerance:
            interval = noise.around_ratio(math.exp(change))
            found.append(
                Drift(
                    cell=name,
                    since=steps[0].date,
                    bumps=len(steps),
                    change=math.expm1(change),
                    change_ci=interval and (interval[0] - 1, interval[1] - 1),
                )
            )
    return found
