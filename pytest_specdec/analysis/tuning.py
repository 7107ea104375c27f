"""What `tune` works out: the time at any draft length, k by users, and whether to change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from pytest_specdec.analysis.basis.comparison import Speedup
from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.analysis.basis.intervals import Interval
from pytest_specdec.analysis.basis.sample import without_loops
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.cell.versus import saved_against
from pytest_specdec.analysis.session.saving import AtUsers, wave_times
from pytest_specdec.analysis.speed.cost_model import alpha_from_accepted, expected_accepted
from pytest_specdec.kinds import is_ngram
from pytest_specdec.records import Run
from pytest_specdec.records.pairs import LoadRun, paired, usable

Gains = dict[int, Speedup]  # in the time of a token, by the number of users
WORTH_A_CHANGE = 0.05
_FULL_DRAFTS = 0.8  # of k, on average
Advice = Literal["change", "keep", "undecided"]


@dataclass(frozen=True, kw_only=True)
class MeasuredLength:
    """What a run showed of one draft length."""

    k: int
    alpha: float  # for each token
    round_cost: float  # in the baseline's tokens
    prefill: float  # its time, as a share of the baseline's whole time
    decoding_share: float  # of the baseline's time

    @classmethod
    def of(cls, cell: CellResult, scale: float = 1) -> "MeasuredLength | None":
        """None where something besides k decides the drafts' length.

        `scale` puts this run's speed on the scale of the runs that it is to stand beside.
        """
        own, k = cell.advised, cell.k_effective
        if not (k and own.tokens_per_round and own.alpha_pooled) or is_ngram(cell.entry.kind):
            return None
        accepted, prefill_share = own.tokens_per_round - 1, own.prefill_share or 0
        drafted = accepted / own.alpha_pooled
        if not _FULL_DRAFTS * k <= drafted <= k + 0.5:
            return None
        return cls(
            k=k,
            alpha=alpha_from_accepted(accepted, k),
            round_cost=own.tokens_per_round * (1 - (own.decode_time_saved or 0)) / scale,
            prefill=prefill_share * (1 - (own.prefill_time_saved or 0)),
            decoding_share=1 - prefill_share,
        )


def predicted_speedup(k: int, measured: Sequence[MeasuredLength]) -> float:
    """A round's cost is close to a line in k, and a draft is right as often as its neighbours'."""
    measured = sorted(measured, key=lambda own: own.k)
    alpha = np.interp(k, [own.k for own in measured], [own.alpha for own in measured])
    # With one length measured, a round without a draft is the other end.
    points = {own.k: own.round_cost for own in measured}
    ends, costs = zip(*(points if len(points) > 1 else {0: 1.0} | points).items(), strict=True)
    slope = max(0, (costs[-1] - costs[0]) / (ends[-1] - ends[0]))
    beyond = k - np.clip(k, ends[0], ends[-1])
    cost = max(1, np.interp(k, ends, costs) + slope * beyond)
    decoding = cost / (1 + expected_accepted(float(alpha), k))
    nearest = min(measured, key=lambda own: abs(own.k - k))
    return float(1 / (nearest.prefill + nearest.decoding_share * decoding))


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
        values = {0: 0.0} | {k: own[users].log for k, own in gains.items() if k <= longest}
        found[users] = longest = max(values, key=values.__getitem__)
    return found


def at_each(gains: Gains) -> list[AtUsers]:
    return [AtUsers(users=users, **vars(own.saved)) for users, own in gains.items()]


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
        # One that drafted nothing is the baseline under another name, with its output untested.
        is_idle = not cell.is_baseline and cell.draft_n == 0 and "drafts" not in cell.lacks
        if rival.status == "ok" and not is_idle and (gain := _gain(cell, rival, load)):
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
    saved = saved_against(cell.entry, ours, theirs)
    return (saved.speedup, saved.speedup_ci) if saved else None


@dataclass(frozen=True)
class Standing:
    id: str
    prompts: int
    wall_speedup: float | None  # over no drafter
    outcome: str
