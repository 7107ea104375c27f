"""Race drafter settings on wall speedup, then confirm the winner on prompts held back."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from pytest_specdec.analysis.cell.result import CellResult, cell_result
from pytest_specdec.analysis.choice import race
from pytest_specdec.analysis.choice.by_users import Schedule
from pytest_specdec.analysis.choice.decision import Decision, decide
from pytest_specdec.errors import SuiteError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.loop import measure
from pytest_specdec.measure.rig import Rig
from pytest_specdec.measure.stop_rules.race import Course, Race, Standing, confirmation
from pytest_specdec.measure.stop_rules.walk import Reach
from pytest_specdec.plan.entries import Entries
from pytest_specdec.plan.planner import Planner
from pytest_specdec.plan.reach import reach_of
from pytest_specdec.prompts.conversations import conversations_in
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Entry
from pytest_specdec.suite import Cell

_CONFIRM_SHARE = 0.25  # of the budget
_SLICE_SHARE = 0.25  # of a launch
_LEAST_PROMPTS = 4
_UNEVEN = 4  # times the smallest conversation


@dataclass(kw_only=True)
class Tuning:
    baseline: CellResult
    decision: Decision
    winner: CellResult | None = None  # of the race, as confirmed
    standings: list[Standing] = field(default_factory=list)
    schedule: Schedule | None = None  # of k, by the number of users

    @property
    def choice(self) -> CellResult:
        return self.decision.choice


class Tuner:
    def __init__(
        self,
        planner: Planner,
        entries: Entries,
        rig: Rig,
        cells: Sequence[Cell],
        seconds: float,
        memory_limit: float | None,
    ) -> None:
        """`cells` are one baseline, then its settings."""
        self._planner, self._entries, self._rig = planner, entries, rig
        self._seconds, self._memory_limit = seconds, memory_limit
        self._baseline, *others = cells
        typed = [cell for cell in others if cell.as_typed]
        self._settings = [cell for cell in others if cell not in typed]
        self._present = [cell for cell in typed if not planner.why_absent(cell)]
        self._standings: dict[str, Standing] = {}
        self._deadline, self._reach = 0.0, Reach(turns=[])

    def run(self, conversations: list[Prompt]) -> Tuning:
        requests = [conversation.turns()[0] for conversation in conversations]
        held, searched = _split(requests, 2 if self._present else 3)
        setup, launcher = self._baseline.setup, self._planner.launcher(self._baseline)
        if setup.sending.budgeted:
            reach = reach_of(setup, requests, launcher)
            recorded_users = max(turn.users for turn in reach.turns)
            self._reach = replace(reach, to_the_context=False, users=recorded_users)
        device = self._planner.launcher(self._baseline).placement.device
        with self._rig.reserved(device, self._baseline.setup, self._planner.session):
            self._deadline = self._rig.progress.deadline = time.monotonic() + self._seconds
            finalists = self._search(self._eligible(), searched)
            tuning = self._confirm(finalists[:1], held)
            for runner_up in finalists[1:2]:
                if tuning.winner and tuning.winner.lossless == "lossy":
                    tuning = self._confirm([runner_up], held)
        return replace(tuning, standings=self.standings)

    @property
    def standings(self) -> list[Standing]:
        """So far. Those that got furthest come first."""
        return sorted(self._standings.values(), key=lambda s: (-s.prompts, -(s.wall_speedup or 0)))

    def _eligible(self) -> list[Cell]:
        limit, kept = self._memory_limit, []
        for cell in [self._baseline, *self._settings]:
            why = self._planner.why_absent(cell)
            needs = None if why else self._planner.launcher(cell).placement.memory
            if limit and needs and needs.device > limit:
                why = f"needs {needs.device / 1e9:.1f} GB, over the limit"
            if why and cell.is_baseline:
                raise SuiteError(f"The target alone {why}. Raise --memory, or use a smaller quant.")
            if why:
                self._standings[cell.id] = Standing(cell.id, 0, None, why)
            elif not (cell.is_baseline or self._is_present(cell)):
                kept.append(cell)
        return _likeliest_first(kept)

    def _is_present(self, cell: Cell) -> bool:
        command = self._planner.launcher(cell).command
        return any(self._planner.launcher(own).command == command for own in self._present)

    def _arms(self, cells: list[Cell], prompts: list[Prompt], campaign: str) -> list[Arm]:
        arms: list[Arm] = []
        for cell in [self._baseline, *cells]:
            reference = arms[0] if arms else None
            renamed = replace(cell, campaign=campaign)
            arms.append(self._planner.arm(renamed, prompts, reference=reference, purpose=campaign))
        return arms

    def _course(self, arms: list[Arm], prompts: list[Prompt]) -> Course:
        share = 0 if self._reach.is_deep else _SLICE_SHARE
        return Course(self._rig.group(arms, prompts, share), self._reach)

    def _conclude(self, arm: Arm) -> Entry:
        entry = replace(self._entries.of(arm.cell), traffic=self._reach.turns)
        return self._entries.conclude(entry, arm)

    def _search(self, cells: list[Cell], prompts: list[Prompt]) -> list[Cell]:
        """The best two, best first."""
        if len(cells) < 2:
            return cells
        arms = self._arms(cells, prompts, "search")
        course = self._course(arms, prompts)
        end = self._deadline - _CONFIRM_SHARE * self._seconds * (1 + 0.6 * bool(self._present))
        # "No drafter" is fair advice only once the shortest drafts have run.
        short = [at for at, cell in enumerate(cells, 1) if _is_short_draft(cell, cells[0])]
        search = Race(course, end, self._standings, least=max(short, default=0))
        measure(course.group, search)
        for arm in arms:
            if arm.run.launches or arm.failure:
                self._conclude(arm)
        return [arm.cell for arm in search.runners[:2]]

    def _confirm(self, cells: list[Cell], prompts: list[Prompt]) -> Tuning:
        arms = self._arms([*self._present, *cells], prompts, "tune")
        course = self._course(arms, prompts)
        measure(course.group, confirmation(course, self._deadline))
        results = []
        for arm in arms:
            entry = self._conclude(arm)
            results.append(cell_result(entry, self._planner.store.run))
        winner = results[-1] if cells else None
        if winner:
            seen = self._standings.get(winner.id, Standing(winner.id, 0, None, ""))
            outcome = "lossy" if winner.lossless == "lossy" else "won the race"
            self._standings[winner.id] = replace(seen, outcome=outcome)
        return Tuning(
            baseline=results[0], winner=winner, decision=decide(results, self._planner.store.run)
        )


def _split(requests: list[Prompt], part: int) -> tuple[list[Prompt], list[Prompt]]:
    """Those held back from the search, and the rest. One conversation in `part` is held back."""
    conversations = conversations_in(requests)
    if len(requests) == len(conversations) < _LEAST_PROMPTS:
        raise SuiteError(
            f"tune needs at least {_LEAST_PROMPTS} prompts or one conversation, to hold some "
            f"back, and has {len(requests)}. Add more."
        )
    shared = _needed_on_both_sides(conversations)
    others = [own for own in conversations if own[0].id not in shared]
    count = min(max(2, len(others) // part), race.CONFIRM_LAUNCHES * race.PROMPTS_PER_LAUNCH)
    held = {prompt.id for prompt in chain(*others[:count])}
    held |= {prompt.id for prompt in [p for p in requests if p.id in shared][::-2]}
    return [p for p in requests if p.id in held], [p for p in requests if p.id not in held]


def _needed_on_both_sides(conversations: list[list[Prompt]]) -> set[str]:
    """The turns of conversations that no other could stand for, which are dealt out in turn."""
    sizes = [max(prompt.size for prompt in own) for own in conversations]
    if len(conversations) >= _LEAST_PROMPTS:
        largest = max(sizes)
        if largest <= _UNEVEN * min(sizes):
            return set()
        sized = zip(conversations, sizes, strict=True)
        conversations = [own for own, size in sized if 2 * size > largest and len(own) > 1]
    return {prompt.id for prompt in chain(*conversations)}


def _likeliest_first(cells: list[Cell]) -> list[Cell]:
    """Short drafts of the first drafter, and then each drafter in turn, from its usual k."""
    by_promise = sorted(cells, key=lambda cell: (bool(cell.axes.p_min), _k_rank(cell)))
    seen, turns = Counter[str | None](), {}
    for cell in by_promise:
        is_urgent = _is_short_draft(cell, cells[0]) or (cell.drafter, cell.k) == (
            cells[0].drafter,
            3,
        )
        turns[cell] = -1 if is_urgent and not cell.axes.p_min else seen[cell.drafter]
        seen[cell.drafter] += turns[cell] >= 0
    return sorted(by_promise, key=turns.__getitem__)


def _k_rank(cell: Cell) -> float:
    return abs(cell.k - 2.4) if isinstance(cell.k, int) else 0


def _is_short_draft(cell: Cell, like: Cell) -> bool:
    return cell.drafter == like.drafter and cell.k in (1, 2) and not cell.axes.p_min
