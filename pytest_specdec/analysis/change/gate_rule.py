"""The gate's sequential test: a look after each launch, and a cell's first clear answer stands."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from statsmodels.stats.multitest import multipletests

from pytest_specdec.analysis.basis.comparison import Speedup
from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.analysis.basis.intervals import WORST_LAUNCH_SHIFT, Interval
from pytest_specdec.analysis.cell.scope import Scope
from pytest_specdec.analysis.change.changes import Changes, Look
from pytest_specdec.analysis.change.threads import Threads
from pytest_specdec.records import Finding, GateRule

# The chance of any false `regressed` in a run, shared out between the three tests.
_LEVELS = {"speed": 0.02, "prefill": 0.004, "acceptance": 0.001}
_THREADS_LEVEL = 0.001  # on top of those, for a shared core
_POWER_Z = 0.84  # for 80% power
_LAST_PREFILL_MARGIN = 2  # tolerances; prefill is timed less often than rounds
THREADS_MARGIN = 0.15  # the loss that a pass must rule out there, where timing is noisy
_ENOUGH_ROUNDS = 300  # for a pass before the last launch, so that stalls have had their chance
_MISSED_STALLS = 1.6  # with so many expected, none comes in one run of five

_LEAST_STORED_PROMPTS = 3  # in common with a stored baseline, for a pass
PASSES = ("unchanged", "improved")
Verdict = Literal["regressed", "improved", "unchanged", "inconclusive", "incomplete"]
Cause = Literal[
    "acceptance",
    "round-cost",
    "decode",
    "prefill",
    "waiting",
    "threads",
    "counts",
    "output",
    "broken",
]


class Change(NamedTuple):
    """Below 0 is worse."""

    name: str
    size: float | None
    interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class GateCell:
    id: str
    name: str = ""  # for a reader, where that isn't its id
    verdict: Verdict
    cause: Cause | None = None
    # Why it is inconclusive, where more time wouldn't help.
    doubt: Literal["not-run", "not-comparable", "no-drafts"] | None = None
    metric: str = "tok/s"  # what `change` is of
    change: float | None = None
    change_ci: Interval | None = None
    tokens_per_round_change: float | None = None
    tokens_per_round_change_ci: Interval | None = None
    round_time_change: float | None = None
    ttft_change: float | None = None
    ttft_change_ci: Interval | None = None
    waiting_change: float | None = None  # in a request's time, from waiting alone
    threads_change: float | None = None  # in a typical round's speed, with all threads
    threads_change_ci: Interval | None = None
    detectable: float | None = None
    more_prompts: int | None = None
    timing: str = "replies"
    disagreement: float | None = None  # only in results of the second release
    launches: int = 0
    prompts: int = 0
    se: float | None = None
    df: float | None = None
    old_tok_per_s: float | None = None
    new_tok_per_s: float | None = None
    old_alpha: float | None = None
    new_alpha: float | None = None
    output: str | None = None
    scope: Scope = field(default_factory=Scope)
    steps: int = 0  # of the seeded sequence, that both builds answered
    drafting_stopped: bool = False
    features_gained: list[str] = field(default_factory=list)  # CPU features of the new build alone
    features_lost: list[str] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    open: bool = False  # another launch could decide it
    wants_threads: bool = False  # a loss with all threads is neither shown nor ruled out
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.verdict in PASSES:
            require_evidence(self.verdict, self.evidence)
            if self.output == "unchecked":
                raise ValueError(
                    f"{self.id} can't be {self.verdict}, since its output is unchecked"
                )

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def lossy_on_both(self) -> bool:
        return self.output == "lossy" and self.cause != "output" and not self.doubt

    @property
    def prefill_change(self) -> float:
        """In its speed, so that below 0 is worse."""
        return 1 / (1 + (self.ttft_change or 0)) - 1

    @property
    def prefill_change_ci(self) -> Interval | None:
        longer = self.ttft_change_ci
        return longer and (1 / (1 + longer[1]) - 1, 1 / max(1e-9, 1 + longer[0]) - 1)

    def change_for(self, cause: Cause | None) -> Change:
        """The one that such a cause shows in."""
        if cause == "acceptance":
            per_round = self.tokens_per_round_change, self.tokens_per_round_change_ci
            return Change("tokens per round", *per_round)
        if cause == "threads":
            return Change("speed with all threads", self.threads_change, self.threads_change_ci)
        if cause == "prefill":
            size = None if self.ttft_change is None else self.prefill_change
            return Change("prefill speed", size, self.prefill_change_ci)
        name = "decoding speed" if self.metric == "tok/s" else self.metric
        return Change(name, self.change, self.change_ci)


def judge_group(
    cells: dict[str, Changes], baseline: str, rule: GateRule, finished: bool
) -> dict[str, GateCell]:
    """Verdicts for one group's cells. `finished` says that no launch will follow."""
    decided: dict[str, GateCell] = {}
    latest: dict[str, GateCell] = {}
    last = max((changes.launches for changes in cells.values()), default=0)
    for launches in range(1, last + 1):
        final = launches == last and (finished or launches >= rule.max_launches)
        share = _alpha_spent(launches, rule.max_launches, final) * len(cells) / rule.cells
        looks = {name: c.after(launches) for name, c in cells.items() if launches <= c.launches}
        worse, better = (_significant(looks, min(share, 1), rule, sign) for sign in (1, -1))
        for name in looks.keys() - decided.keys():
            look, drafts = looks[name], name != baseline
            cell = replace(_figures(name, look), evidence=_evidence(look, drafts, rule.tolerance))
            cell = _with_power(cell, look.speed, share / len(cells), rule.tolerance)
            lost = worse[name] | (_wholly_lost(look, rule.tolerance) if final else set())
            cause = _cause(lost, look, drafts, looks.get(baseline), rule.tolerance)
            if not cause and ("threads" in lost or _scales_worse(look, rule)):
                cause = "threads"
            verdict = "regressed" if cause else _pass(look, better[name], rule.tolerance, final)
            wants_threads = not _threads_hold(look.threads, rule.tolerance)
            is_open = not final or (wants_threads and not finished)
            latest[name] = replace(cell, open=is_open, wants_threads=wants_threads)
            if verdict and rule.sequential:
                decided[name] = replace(cell, verdict=verdict, cause=cause)
            elif cell.se is not None and launches > 1:
                more, notes = _more_prompts(look, rule.tolerance), _doubts(look, rule.tolerance)
                latest[name] = replace(latest[name], more_prompts=more, notes=notes)
    return latest | decided


def _alpha_spent(look: int, looks: int, final: bool) -> float:
    """This look's share of the error rate. The last takes what a short budget left unspent."""
    weights = [0, 0, *(number**2 for number in range(2, max(looks, look) + 1))]
    return (sum(weights[look:]) if final and look > 1 else weights[look]) / sum(weights)


def _significant(
    looks: dict[str, Look], share: float, rule: GateRule, sign: int
) -> dict[str, set[str]]:
    """For each cell, the tests that clearly moved beyond the tolerance: down, for sign 1."""
    moved: dict[str, set[str]] = {name: set() for name in looks}
    for test, level in _LEVELS.items() if share else ():
        ratios = {name: ratio for name, look in looks.items() if (ratio := getattr(look, test))}
        p_values = [ratio.noise.chance_below(sign * ratio.log) for ratio in ratios.values()]
        # Acceptance has no timing noise, so it needs no alpha spending.
        alpha = level * (len(looks) / rule.cells if test == "acceptance" else share)
        for name, rejected in zip(ratios, _rejected(p_values, alpha), strict=True):
            if rejected and sign * ratios[name].change < -rule.tolerance:
                moved[name].add(test)
    return moved


def _wholly_lost(look: Look, tolerance: float) -> set[str]:
    """The tests whose whole 95% interval is past the tolerance.

    Only the last look goes by this, so it can only turn an undecided gate into a Hold.
    """
    ratios = {test: getattr(look, test) for test in _LEVELS}
    if look.threads:
        ratios["threaded prefill"] = look.threads.prefill
        ratios["threads"] = look.threads.speed.with_more(WORST_LAUNCH_SHIFT)
    return {test for test, ratio in ratios.items() if ratio and ratio.shows(tolerance)}


def _cause(
    worse: set[str], look: Look, drafts: bool, baseline: Look | None, tolerance: float
) -> Cause | None:
    """A part is the cause of a loss in speed if it explains over half of it."""
    if look.across_runs and "acceptance" in worse:
        return "acceptance"
    half = look.speed.log / 2
    is_slower = "speed" in worse or ("acceptance" in worse and look.speed.change < -tolerance)
    if is_slower and look.acceptance.log < half:
        return "acceptance"
    if "speed" not in worse:
        if "prefill" in worse:
            return "prefill"
        return "threads" if "threaded prefill" in worse else None
    if look.waiting and look.waiting.log < half:
        return "waiting"
    if not drafts or (baseline and _slowed_too(baseline.speed, look, tolerance)):
        return "decode"
    return "round-cost"


def _scales_worse(look: Look, rule: GateRule) -> bool:
    """A clear loss with all threads, of which one thread shows less than half.

    Now and then one launch is a fifth slower by chance, so two must each show the loss.
    """
    if look.threads is None or look.round_speed is None:
        return False
    speed = look.threads.speed
    slower = [gain for gain in look.threads.by_launch if gain < speed.log / 2]
    is_repeated = len(slower) == len(look.threads.by_launch) > 1
    is_clear = is_repeated and speed.chance_if_no_loss < _THREADS_LEVEL / rule.cells
    on_one_thread = look.round_speed + (look.waiting.log if look.waiting else 0)
    return is_clear and speed.change < -rule.tolerance and on_one_thread > speed.log / 2


def _threads_hold(threads: Threads | None, tolerance: float) -> bool:
    if threads is None:
        return True
    margin = max(THREADS_MARGIN, tolerance)
    return threads.speed.rules_out(margin) and threads.prefill.change > -2 * margin


def _slowed_too(baseline: Speedup, look: Look, tolerance: float) -> bool:
    return baseline.shows(tolerance) or baseline.log < (look.speed.log - look.acceptance.log) / 2


def _pass(look: Look, better: set[str], tolerance: float, final: bool) -> Verdict | None:
    needs_times = not (look.across_runs and final)  # they have had every chance to fail it
    if needs_times and not _prefill_holds(look.prefill, tolerance, final):
        return None
    if not _threads_hold(look.threads, tolerance):
        return None
    if 0 < look.rounds < _ENOUGH_ROUNDS and not final:
        return None
    counts_hold = look.prompts >= _LEAST_STORED_PROMPTS and look.acceptance.rules_out(tolerance)
    if look.across_runs and not counts_hold:
        return None
    if "speed" in better:
        return "improved"
    if not needs_times:
        return "unchanged"
    may_yet_improve = look.speed.change > tolerance and not final
    return "unchanged" if look.speed.rules_out(tolerance) and not may_yet_improve else None


def _prefill_holds(prefill: Speedup | None, tolerance: float, final: bool) -> bool:
    if prefill is None:
        return True
    margin = _LAST_PREFILL_MARGIN * tolerance if final else tolerance
    return prefill.change >= -tolerance and prefill.rules_out(margin)


def _doubts(look: Look, tolerance: float) -> list[str]:
    """What stands in the way of a pass, where the interval of the change doesn't show it."""
    doubts = []
    if not _threads_hold(look.threads, tolerance):
        doubts.append("A loss that comes only with several threads isn't ruled out.")
    if not _prefill_holds(look.prefill, tolerance, final=True):
        doubts.append("A longer time to the first token isn't ruled out.")
    return doubts


def _more_prompts(look: Look, tolerance: float) -> int:
    """Enough for the test that is furthest from a pass, and two launches' worth at least."""

    def growth(ratio: Speedup, loss: float, standard_errors: float) -> float:
        distance = max(abs(ratio.change + loss), loss / 2)
        return (standard_errors * ratio.noise.se / distance) ** 2

    growths = [growth(look.needed_for_a_pass, tolerance, 3)]
    if look.prefill:
        growths.append(growth(look.prefill, _LAST_PREFILL_MARGIN * tolerance, 3))
    needed = look.requests * max(filter(math.isfinite, growths), default=1)
    return max(2 * look.requests // look.launches, math.ceil(needed - look.requests))


def _evidence(look: Look, drafts: bool, tolerance: float) -> list[Evidence]:
    """The minimum detectable effects at 80% power. A loss within the tolerance always passes."""
    tests = []
    if look.round_speed is not None and not look.across_runs:
        tests.append((look.speed, look.requests, "requests", "in speed"))
    if look.prefill and not look.across_runs:
        tests.append((look.prefill, look.requests, "requests", "in prefill speed"))
    if drafts:
        tests.append((look.acceptance, look.prompts, "prompts", "in tokens per round"))
    if look.waiting:
        tests.append((look.waiting, look.requests, "requests", "from waiting"))
    found = [
        Evidence(
            count=count,
            of=unit,
            fault=f"a loss of {{}} {name}",
            smallest=_detectable(ratio, 0.025, tolerance),
        )
        for ratio, count, unit, name in tests
        if math.isfinite(ratio.noise.se)
    ]
    if found and look.rounds and not look.across_runs:
        share = min(1, _MISSED_STALLS / look.rounds)
        fault = "stalls in {} of rounds"
        found.append(Evidence(count=look.rounds, of="rounds", fault=fault, smallest=share))
    if look.threads and look.threads.rounds:
        smallest = max(THREADS_MARGIN, tolerance)
        count, fault = look.threads.rounds, "a loss of {} with all threads"
        found.append(Evidence(count=count, of="rounds", fault=fault, smallest=smallest))
    return found


def _detectable(ratio: Speedup, alpha: float, tolerance: float) -> float:
    reach = ratio.noise.half_width(alpha) + _POWER_Z * ratio.noise.se
    return max(tolerance, -math.expm1(-reach))


def _with_power(cell: GateCell, speed: Speedup, share: float, tolerance: float) -> GateCell:
    if not (share and math.isfinite(speed.noise.se)):
        return cell
    detectable = _detectable(speed, _LEVELS["speed"] * share, tolerance)
    return replace(cell, se=speed.noise.se, df=min(speed.noise.df, 1e6), detectable=detectable)


def _figures(name: str, look: Look) -> GateCell:
    prefill, threads = look.prefill, look.threads
    if threads and prefill and _seems_threaded(threads.prefill, prefill):
        prefill = threads.prefill
    ttft = prefill and prefill.reversed
    cell = GateCell(
        id=name,
        verdict="inconclusive",
        change=look.speed.change,
        change_ci=look.speed.change_ci,
        tokens_per_round_change=look.acceptance.change,
        tokens_per_round_change_ci=look.acceptance.change_ci,
        round_time_change=None if look.round_speed is None else math.expm1(-look.round_speed),
        ttft_change=ttft.change if ttft else None,
        ttft_change_ci=ttft.change_ci if ttft else None,
        waiting_change=look.waiting.reversed.change if look.waiting else None,
        timing="core" if look.one_core else "replies",
        launches=look.launches,
        prompts=look.requests,
    )
    if threads and (interval := threads.speed.change_ci):
        return replace(cell, threads_change=threads.speed.change, threads_change_ci=interval)
    return cell


def _seems_threaded(with_threads: Speedup, on_one: Speedup) -> bool:
    """The prefill is clearly slower with all threads than it is with one."""
    return with_threads.log + with_threads.noise.half_width() < min(0, on_one.log)


def _rejected(p_values: list[float], level: float) -> list[bool]:
    """By Holm's test. statsmodels collects garbage at each call, so it is asked only if need be."""
    if min(p_values, default=1) > level:
        return [False] * len(p_values)
    return list(multipletests(p_values, level, "holm")[0])
