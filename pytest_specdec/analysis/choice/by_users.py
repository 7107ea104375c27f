"""The draft length for each number of users, and whether that beats a fixed one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_specdec.analysis.basis.paired_times import LogRatio
from pytest_specdec.analysis.basis.sample import paired, usable
from pytest_specdec.analysis.session.saving import AtUsers, wave_times
from pytest_specdec.analysis.speed.loops import without_loops
from pytest_specdec.analysis.speed.speedup import time_saved
from pytest_specdec.records import Run

Gains = dict[int, LogRatio]  # in the time of a token, by the number of users


@dataclass(frozen=True, kw_only=True)
class Schedule:
    users: int  # the most that were asked for
    k_by_users: dict[int, int]
    by_users: list[AtUsers]  # against the fixed k, on a fresh launch; empty if k never changes
    lossless: str | None = None
    command: str | None = None  # only if it is worth running

    @property
    def pays(self) -> bool:
        """Clearly at some number of users, and with no clear loss at another."""
        ends = [point.time_saved_ci for point in self.by_users if point.time_saved_ci]
        return any(low > 0 for low, _ in ends) and not any(high < 0 for _, high in ends)


def gains_of(run: Run, other: Run) -> Gains:
    times = wave_times(without_loops(usable(paired(run, other))))
    return {users: own.over_turns() for users, own in sorted(times.items())}


def best_lengths(gains: Mapping[int, Gains]) -> dict[int, int]:
    """From each k's gains over no drafter. More users leave less to spare, so k never rises."""
    longest, found = max(gains), {}
    for users in sorted(set.intersection(*map(set, gains.values()))):
        values = {0: 0.0} | {k: own[users].value for k, own in gains.items() if k <= longest}
        found[users] = longest = max(values, key=values.__getitem__)
    return found


def at_each(gains: Gains) -> list[AtUsers]:
    saved = {users: time_saved(math.exp(own.value), own.noise) for users, own in gains.items()}
    return [
        AtUsers(users=users, time_saved=share, time_saved_ci=interval)
        for users, (share, interval) in saved.items()
    ]
