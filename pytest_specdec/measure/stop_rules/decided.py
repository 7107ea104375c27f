"""Many short launches, until each cell of a gate is decided."""

import math
from collections.abc import Callable, Iterator

from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.deadline import countdown
from pytest_specdec.measure import one_core
from pytest_specdec.measure.arm import on_both_builds
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import WayOfTiming, Work, on_one_core, side_by_side
from pytest_specdec.measure.stop_rules.launch_size import launch_size, loading_in_seconds
from pytest_specdec.measure.stop_rules.session import short_requests
from pytest_specdec.prompts.prompt import Prompt, cycle_from
from pytest_specdec.screen import duration
from pytest_specdec.suite.schema import Gate

_LEAST_LAUNCHES, _LEAST_LAUNCHES_ON_ONE_CORE = 5, 4
_THREADS_SHARE = 0.3  # of the budget, at most
_THREADS_S = 12  # for each cell, in one launch
_MOST_THREADS_LAUNCHES = 3
_LAUNCHES_BEFORE_THREADS = 3  # by then, a plain regression has mostly shown


class UntilDecided:
    """On a shared core where that is valid, and otherwise by whole replies."""

    def __init__(
        self,
        group: Group,
        prompts: list[Prompt],
        settings: Gate,
        seconds: float,
        undecided: Callable[[], list[GateCell]],
        checks_threads: bool = True,
    ) -> None:
        self._group, self._prompts, self._settings = group, prompts, settings
        self._seconds, self._undecided, self._checks_threads = seconds, undecided, checks_threads
        self._left = countdown(seconds)
        self._arms, self._position = group.arms, 0
        # The interval is over launches, so a short budget buys short ones, not few.
        self._launch_s = seconds / settings.launches
        self._shortest_s = math.inf  # of a launch with one prompt
        self._timings: list[WayOfTiming] = []  # of the launches so far

    def __iter__(self) -> Iterator[Work]:
        group = self._group
        if on_both_builds(group.arms):
            group.why_not_on_one_core = group.why_not_on_one_core or self._why_not_on_one_core()
            if not group.why_not_on_one_core:
                yield from self._on_one_core()
            if not group.why_not_on_one_core:
                return
        yield from self._replies(side_by_side)
        while self._open_cells() and self._can_launch(side_by_side):
            yield from self._replies(side_by_side)

    def _why_not_on_one_core(self) -> str | None:
        if why := one_core.why_not_on_one_core(self._arms):
            return why
        if not self._group.together:
            return "the servers don't stay loaded together"
        needed_s = _LEAST_LAUNCHES_ON_ONE_CORE * one_core.seconds_per_launch(
            self._arms, self._prompts
        )
        if needed_s > self._seconds:
            return f"one thread would need a budget of {duration(needed_s)}"
        return None

    def _on_one_core(self) -> Iterator[Work]:
        yield from self._replies(on_one_core)
        while not self._group.why_not_on_one_core and (cells := self._open_cells()):
            threads_s = min(_THREADS_SHARE * self._seconds, _THREADS_S * len(cells))
            is_wanted = self._checks_threads and any(cell.wants_threads for cell in cells)
            if is_wanted and self._threads_are_due(threads_s) and self._wait_for_idle_cpus():
                yield from self._threads(min(threads_s, self._left()))
            elif self._can_launch(on_one_core):
                yield from self._replies(on_one_core)
            else:
                return

    def _can_launch(self, timing: WayOfTiming) -> bool:
        is_allowed = self._timings.count(timing) < self._settings.launches
        return is_allowed and self._left() > self._shortest_s

    def _threads_are_due(self, seconds: float) -> bool:
        tries = self._timings.count(side_by_side)
        if tries >= _MOST_THREADS_LAUNCHES:
            return False
        if not self._can_launch(on_one_core):
            return True
        if tries:
            return self._timings[-1] is on_one_core  # the two kinds take turns
        is_last_chance = self._left() < seconds + self._shortest_s
        return len(self._timings) >= _LAUNCHES_BEFORE_THREADS or is_last_chance

    def _open_cells(self) -> list[GateCell]:
        """The baseline stays to the end: it tells a slower round from a slower decode."""
        cells = self._undecided()
        ids = {cell.id for cell in cells}
        self._arms = [arm for arm in self._group.arms if arm.cell.id in ids or arm.cell.is_baseline]
        return cells

    def _wait_for_idle_cpus(self) -> bool:
        """Threads spin while they wait for each other, so on busy CPUs they all but stand still."""
        wait_left = countdown(self._shortest_s / 2)
        while wait_left() > 0 and self._left() > self._shortest_s:
            if self._arms[0].device.has_idle_cpus():
                return True
        return False

    def _threads(self, seconds: float) -> Iterator[Work]:
        """With all threads, and each round's time."""
        batch = self._batch(self._settings.prompts_per_launch)
        number = len(self._timings)
        clocked = [own.as_extra("threads", number) for own in short_requests(batch)]
        return self._launch(Work.for_all(self._arms, clocked, seconds, side_by_side))

    def _replies(self, timing: WayOfTiming) -> Iterator[Work]:
        batch = self._batch(self._settings.prompts_per_launch)
        work = Work.for_all(self._arms, batch, min(self._launch_s, self._left()), timing)
        yield from self._launch(work)
        loading_s = min(work.took, loading_in_seconds(self._arms))
        self._shortest_s = loading_s + (work.took - loading_s) / max(1, work.done)
        if timing is not on_one_core:  # which has little noise, and gains most from more launches
            most = self._seconds / _LEAST_LAUNCHES
            wanted = max(self._launch_s, min(self._shortest_s, most))
            self._launch_s = launch_size(wanted, loading_s, most)

    def _launch(self, work: Work) -> Iterator[Work]:
        yield work
        self._timings.append(work.timing)
        self._position += work.done

    def _batch(self, size: int) -> list[Prompt]:
        if any(arm.remembers for arm in self._arms) and not on_both_builds(self._arms):
            return self._prompts  # its counts repeat only after the stored run's own history
        if self._group.is_cached or any(arm.remembers for arm in self._arms):
            size = min(size, len(self._prompts))  # so that no prompt comes twice
        return cycle_from(self._prompts, self._position, size)
