"""Whether the setting that led the search beats the present one, on a walk of its own."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.faults.damage import LoadRun
from pytest_specdec.analysis.session.saving import session_saving, turn_of

WORTH_A_CHANGE = 0.05
Advice = Literal["change", "keep", "undecided"]


@dataclass(frozen=True, kw_only=True)
class Decision:
    outcome: Advice
    baseline: CellResult
    present: CellResult  # the one to beat
    challenger: CellResult | None = None
    gain: float | None = None  # the challenger's wall speedup over the present setting
    gain_ci: Interval | None = None
    evidence: list[Evidence] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # the settings of the search
    broken: list[CellResult] = field(default_factory=list)  # those whose server broke down

    def __post_init__(self) -> None:
        if self.outcome == "keep":
            require_evidence(self.outcome, self.evidence)

    @property
    def judged(self) -> list[CellResult]:
        """What decides the outcome. A setting that was only tried counts if it broke down."""
        return [self.baseline, self.present, *self.broken]

    @property
    def choice(self) -> CellResult:
        return self.challenger if self.challenger and self.outcome == "change" else self.present


def decide(cells: list[CellResult], load: LoadRun) -> Decision:
    """`cells` are a baseline, then the user's own setting if there is one, and the winners."""
    baseline, *others = cells
    own = next((cell for cell in others if cell.entry.as_typed and cell.status != "absent"), None)
    must_go = own is not None and own.is_at_fault
    rival = baseline if own is None or must_go else own
    found = []
    for cell in (cell for cell in cells if cell is not rival and cell.is_sound):
        if rival.status == "ok" and (gain := _gain(cell, rival, load)):
            found.append((*gain, cell))
    present = own or baseline
    ratio, interval, best = max(
        found, key=lambda item: (bool(item[1] and item[1][0] > 1), item[0]), default=(None,) * 3
    )
    decision = Decision(
        outcome="undecided",
        baseline=baseline,
        present=present,
        challenger=best,
        gain=ratio,
        gain_ci=interval,
    )
    if interval and interval[0] > 1:
        return replace(decision, outcome="change")
    if must_go and baseline.status == "ok":
        return Decision(outcome="change", baseline=baseline, present=present, challenger=baseline)
    reach = max((ends[1] if ends else math.inf for _, ends, _ in found), default=math.inf)
    if best and reach < 1 + WORTH_A_CHANGE and present.is_sound:
        seen = Evidence(
            count=best.n, of="requests", fault="a gain of {}", smallest=max(0, reach - 1)
        )
        return replace(decision, outcome="keep", evidence=[seen])
    return decision


def _gain(
    cell: CellResult, rival: CellResult, load: LoadRun
) -> tuple[float, Interval | None] | None:
    """The cell's speedup over its rival, with the interval."""
    if cell.is_baseline:  # the rival's own figure, turned round
        own = rival.advised
        ends = own.wall_speedup_ci and (1 / own.wall_speedup_ci[1], 1 / own.wall_speedup_ci[0])
        return (1 / own.wall_speedup, ends) if own.wall_speedup else None
    ours, theirs = load(cell.entry.run), load(rival.entry.run)
    assert ours and theirs
    # The first two releases kept no traffic, so the requests that ran stand for it.
    turns = cell.entry.traffic or [
        turn_of(record) for record in ours.records if record.variant == "real"
    ]
    saving = session_saving(turns, ours, theirs)
    return (saving.speedup, saving.speedup_ci) if saving else None


@dataclass(frozen=True)
class Standing:
    id: str
    prompts: int
    wall_speedup: float | None  # over no drafter
    outcome: str
