"""Name the best setting from a few short walks, then confirm it against the user's own."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_specdec.analysis.cell.from_runs import cell_result
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.tuning import (
    Decision,
    MeasuredLength,
    Schedule,
    Standing,
    decide,
    predicted_speedup,
)
from pytest_specdec.deadline import seconds_left, within
from pytest_specdec.errors import SuiteError
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.loop import measure
from pytest_specdec.measure.stop_rules.session import through_the_session
from pytest_specdec.plan.prompts import limits_of
from pytest_specdec.suite import Cell

_FIRST_SHARE, _CONFIRM_SHARE = 0.2, 0.4  # of the budget
_MOST_AT_ONCE = 5  # new settings in one walk


@dataclass(kw_only=True)
class Tuning:
    decision: Decision
    winner: CellResult | None = None  # of the search, as confirmed
    standings: list[Standing] = field(default_factory=list)
    schedule: Schedule | None = None  # of k, by the number of users


class Tuner:
    def __init__(
        self, job: Job, cells: Sequence[Cell], seconds: float, memory_limit: float | None
    ) -> None:
        """`cells` are one baseline, then its settings."""
        self._planner, self._entries, self._rig = job.planner, job.entries, job.rig
        self._seconds, self._memory_limit = seconds, memory_limit
        self._baseline, *others = cells
        self._present = [c for c in others if c.as_typed and not job.planner.why_absent(c)]
        self._standings: dict[str, Standing] = {}
        self._settings = self._eligible([cell for cell in others if not cell.as_typed])
        self._speedups: dict[Cell, float] = {}  # of those that ran and are sound
        self._lengths: dict[object, list[MeasuredLength]] = defaultdict(list)  # by drafter
        setup = self._baseline.setup
        self._prompts = [conversation.turns()[0] for conversation in job.prompts.in_order(setup)]
        limits = limits_of(setup, self._prompts, job.planner.launcher(self._baseline))
        # The recording's counts are of one setting, so all are run and judged without them.
        turns = [replace(turn, recorded=None) for turn in limits.turns]
        self._limits = replace(limits, turns=turns, users=max(turn.users for turn in turns))

    def run(self) -> Tuning:
        device = self._planner.launcher(self._baseline).placement.device
        with self._rig.reserved(device, self._baseline.setup), within(self._seconds):
            self._search()
            ranked = self._best_first()
            tuning = self._confirm(ranked[:1])
            if ranked[1:] and tuning.winner and tuning.winner.is_at_fault and seconds_left() > 0:
                tuning = self._confirm(ranked[1:2])
        return replace(tuning, standings=self.standings)

    @property
    def standings(self) -> list[Standing]:
        """So far, the fastest first."""
        found = {
            cell.id: Standing(cell.id, 0, None, "no time")
            for cell in (*self._present, *self._settings)
        }
        for cell, speedup in self._predicted().items():
            found[cell.id] = Standing(cell.id, 0, speedup, "predicted from other lengths")
        return sorted((found | self._standings).values(), key=lambda own: -(own.wall_speedup or 0))

    def _eligible(self, settings: list[Cell]) -> list[Cell]:
        limit, kept = self._memory_limit, []
        present = [self._planner.launcher(own).identity for own in self._present]
        for cell in [self._baseline, *settings]:
            why = self._planner.why_absent(cell)
            needs = None if why else self._planner.launcher(cell).placement.memory
            if limit and needs and needs.device > limit:
                why = f"needs {needs.device / 1e9:.1f} GB, over the limit"
            if why and cell.is_baseline:
                raise SuiteError(f"The target alone {why}. Raise --memory, or use a smaller quant.")
            if why:
                self._standings[cell.id] = Standing(cell.id, 0, None, why)
            elif not (cell.is_baseline or self._planner.launcher(cell).identity in present):
                kept.append(cell)
        return kept

    def _search(self) -> None:
        """The first walk shows what a server costs in time. That says how many more can run."""
        began, reserved_s = time.monotonic(), _CONFIRM_SHARE * self._seconds
        if len(self._settings) < 2 or not (first := self._present or self._to_try()[:1]):
            return
        arms = self._try(first, _FIRST_SHARE * self._seconds)
        load_s = max(arm.load_s for arm in arms)
        each_s = max(2 * load_s, (time.monotonic() - began) / len(arms) / 2)
        while self._to_try() and not arms[0].failure:
            leader = sorted(self._speedups, key=self._speedups.__getitem__)[-1:]
            seconds = seconds_left() - reserved_s
            count = min(_MOST_AT_ONCE, int(seconds / max(1e-3, each_s)) - 1 - len(leader))
            if count < 1:
                return
            cells = [*leader, *self._to_try()[:count]]
            arms = self._try(cells, min(seconds, 2 * each_s * (1 + len(cells))))

    def _to_try(self) -> list[Cell]:
        """The lengths that would tell most, and then one setting of each other drafter."""
        untried = [cell for cell in self._settings if cell.id not in self._standings]
        predicted, lengths, others = self._predicted(), [], dict[object, Cell]()
        for cell in sorted(untried, key=lambda cell: abs(self._k(cell) - _usual_k(cell))):
            if cell not in predicted:
                others.setdefault(self._drafter(cell) or cell, cell)
        for drafter, measured in self._lengths.items():
            own = [cell for cell in predicted if self._drafter(cell) == drafter]
            best = max(own, key=predicted.__getitem__, default=None)
            if best and len(measured) == 1:  # the cost of a longer draft is only a guess so far
                longer = min(own, key=lambda cell: abs(self._k(cell) - 2 * measured[0].k - 1))
                lengths += [best, longer]
            elif best and len(measured) < 4 and predicted[best] > max(self._speedups.values()):
                lengths.append(best)
        in_order = sorted(others.values(), key=self._settings.index)
        return list(dict.fromkeys([*lengths, *in_order]))

    def _k(self, cell: Cell) -> int:
        return self._planner.launcher(cell).k_limit or 0

    def _drafter(self, cell: Cell) -> object:
        """What the settings have in common that differ only in k. None where k says too little."""
        launcher = self._planner.launcher(cell)
        if not (launcher.kind and launcher.k_limit) or launcher.kind.is_ngram:
            return None
        p_min = cell.axes.p_min if isinstance(cell.axes.p_min, float) else 0
        return launcher.kind.name, tuple(launcher.draft.files), p_min

    def _predicted(self) -> dict[Cell, float]:
        """Over no drafter, for the lengths that didn't run."""
        return {
            cell: predicted_speedup(self._k(cell), measured)
            for cell in self._settings
            if cell.id not in self._standings
            and (measured := self._lengths.get(self._drafter(cell)))
            and self._k(cell) not in (own.k for own in measured)
        }

    def _best_first(self) -> list[Cell]:
        untried = dict.fromkeys(self._to_try()[:1], 0.0)
        speedups = untried | self._predicted() | self._speedups
        others = (cell for cell in speedups if cell not in self._present)
        return sorted(others, key=speedups.__getitem__, reverse=True)

    def _walk(
        self, cells: Sequence[Cell], campaign: str, seconds: float
    ) -> list[tuple[Arm, CellResult]]:
        """The baseline comes first."""
        renamed = [replace(cell, campaign=campaign) for cell in (self._baseline, *cells)]
        arms = self._planner.arms(renamed, self._prompts, purpose=campaign)
        group = self._rig.group(arms, self._prompts)
        # Forks are left to the confirmation, which also meets other turns than the search did.
        is_final = campaign == "tune"
        walk = through_the_session(group, self._limits, seconds, seed=is_final, forks=is_final)
        measure(group, walk)
        told: dict[str, Any] = {"traffic": self._limits.turns, "settings": len(self._settings)}
        entries = (replace(self._entries.of(arm.cell), **told) for arm in arms)
        ended = [self._entries.conclude(*own) for own in zip(entries, arms, strict=True)]
        return [
            (arm, cell_result(entry, self._planner.store.run))
            for arm, entry in zip(arms, ended, strict=True)
        ]

    def _try(self, cells: list[Cell], seconds: float) -> list[Arm]:
        """A setting that ran before comes first, and puts this walk on the scale of the others."""
        found, scale = self._walk(cells, "search", seconds), 1.0
        for cell, (_, result) in zip(cells, found[1:], strict=True):
            saving = None if result.is_at_fault else result.session
            if saving and cell in self._speedups:
                scale = self._speedups[cell] / saving.speedup
            elif saving:
                self._speedups[cell] = scale * saving.speedup
                if (drafter := self._drafter(cell)) and (
                    measured := MeasuredLength.of(result, scale)
                ):
                    self._lengths[drafter].append(measured)
            elif result.is_at_fault:
                self._speedups.pop(cell, None)
            self._standings[cell.id] = Standing(
                cell.id, result.n, self._speedups.get(cell), _outcome(result)
            )
        return [arm for arm, _ in found]

    def _confirm(self, cells: list[Cell]) -> Tuning:
        seconds = seconds_left() if self._present or cells else 0
        results = [result for _, result in self._walk([*self._present, *cells], "tune", seconds)]
        for result in results[1:]:
            outcome = "confirmed" if result.is_sound else _outcome(result)
            outcome = (
                "your setting" if result.entry.as_typed and not result.is_at_fault else outcome
            )
            self._standings[result.id] = Standing(
                result.id, result.n, result.advised.wall_speedup, outcome
            )
        winner = results[-1] if cells else None
        return Tuning(winner=winner, decision=decide(results, self._planner.store.run))


def _usual_k(cell: Cell) -> int:
    """Where p-min cuts drafts short, a long one costs little."""
    return 8 if isinstance(cell.axes.p_min, float) and cell.axes.p_min else 3


def _outcome(result: CellResult) -> str:
    if result.lossless == "lossy":
        return "lossy"
    if result.is_at_fault:
        return str(result.reason or result.faults[0].message).partition("\n")[0]
    if not result.session:
        return "its replies loop, or are too short"
    return "your setting" if result.entry.as_typed else "measured"
