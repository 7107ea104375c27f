"""The gate's sequential test: a look after each launch, and a cell's first clear answer stands."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_specdec.analysis.changes import Changes
from pytest_specdec.analysis.gains import Estimate
from pytest_specdec.analysis.intervals import Interval, holm
from pytest_specdec.records import Finding, GateRule

# The chance of any false `regressed` in a run, shared out between the three tests.
_LEVELS = {"speed": 0.02, "prefill": 0.004, "acceptance": 0.001}
_POWER_Z = 0.84  # for an 80% chance of seeing a change

Verdict = Literal["regressed", "improved", "unchanged", "inconclusive", "incomplete"]
Cause = Literal["acceptance", "round-cost", "decode", "prefill", "output", "broken"]


@dataclass(frozen=True, kw_only=True)
class GateCell:
    id: str
    verdict: Verdict
    cause: Cause | None = None
    metric: str = "tok/s"  # what `change` is of
    change: float | None = None
    change_ci: Interval | None = None
    tokens_per_round_change: float | None = None
    tokens_per_round_change_ci: Interval | None = None
    round_time_change: float | None = None
    ttft_change: float | None = None
    ttft_change_ci: Interval | None = None
    detectable: float | None = None
    more_prompts: int | None = None
    timing: str = "replies"
    disagreement: float | None = None
    launches: int = 0
    prompts: int = 0
    se: float | None = None
    df: float | None = None
    old_tok_per_s: float | None = None
    new_tok_per_s: float | None = None
    old_alpha: float | None = None
    new_alpha: float | None = None
    output: str | None = None
    open: bool = False  # another launch could decide it
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def judge_group(
    cells: dict[str, Changes], baseline: str, rule: GateRule, finished: bool
) -> dict[str, GateCell]:
    """Verdicts for one group's cells. `finished` says that no launch will follow."""
    decided: dict[str, GateCell] = {}
    latest: dict[str, GateCell] = {}
    last = max((changes.launches for changes in cells.values()), default=0)
    for look in range(1, last + 1):
        final = look == last and (finished or look >= rule.max_launches)
        share = _share_of_error(look, rule.max_launches, final) * len(cells) / rule.cells
        tests = {name: _tests(c, look) for name, c in cells.items() if look <= c.launches}
        worse, better = (_clear(tests, min(share, 1), rule, sign) for sign in (1, -1))
        for name in tests.keys() - decided.keys():
            cell = _describe(name, cells[name], tests[name], look, share / len(cells), rule)
            cause = _cause(worse[name], tests[name], name, tests.get(baseline), baseline, rule)
            verdict = "regressed" if cause else _all_clear(tests[name], better[name], rule, final)
            latest[name] = replace(cell, open=not final)
            if verdict and rule.sequential:
                decided[name] = replace(cell, verdict=verdict, cause=cause, more_prompts=None)
    return latest | decided


def _share_of_error(look: int, looks: int, final: bool) -> float:
    """Early looks spend little. The last takes whatever a short budget left unspent."""
    weights = [0, 0, *(number**2 for number in range(2, max(looks, look) + 1))]
    return (sum(weights[look:]) if final and look > 1 else weights[look]) / sum(weights)


def _tests(changes: Changes, look: int) -> dict[str, Estimate]:
    tests = {"speed": changes.headline(look), "acceptance": changes.acceptance(look)}
    if changes.prefill is not None:
        tests["prefill"] = changes.first_token(look)
    return tests


def _clear(
    tests: dict[str, dict[str, Estimate]], share: float, rule: GateRule, sign: int
) -> dict[str, set[str]]:
    """For each cell, the tests that clearly moved beyond the tolerance: down, for sign 1."""
    clear: dict[str, set[str]] = {name: set() for name in tests}
    for test, level in _LEVELS.items():
        found = {name: own[test] for name, own in tests.items() if test in own}
        p_values = [noise.chance_below(sign * value) for value, noise in found.values()]
        # Counts don't change from look to look by luck, so they needn't save for later looks.
        spent = level / rule.cells * len(tests) if test == "acceptance" and share else level * share
        for name, fell in zip(found, holm(p_values, spent), strict=True):
            if fell and share and sign * math.expm1(found[name][0]) < -rule.tolerance:
                clear[name].add(test)
    return clear


def _cause(
    worse: set[str],
    tests: dict[str, Estimate],
    name: str,
    baseline_tests: dict[str, Estimate] | None,
    baseline: str,
    rule: GateRule,
) -> Cause | None:
    speed, acceptance = tests["speed"][0], tests["acceptance"][0]
    if "acceptance" in worse and math.expm1(speed) < -rule.tolerance and acceptance < speed / 2:
        return "acceptance"
    if "speed" not in worse:
        return "prefill" if "prefill" in worse else None
    if acceptance < speed / 2:
        return "acceptance"
    if name == baseline:
        return "decode"
    if baseline_tests:
        slowed, noise = baseline_tests["speed"]
        clearly = math.expm1(slowed + noise.half_width()) < -rule.tolerance
        if clearly or slowed < (speed - acceptance) / 2:
            return "decode"
    return "round-cost"


def _all_clear(
    tests: dict[str, Estimate], better: set[str], rule: GateRule, final: bool
) -> Verdict | None:
    def rules_out_loss(test: str) -> bool:
        value, noise = tests[test]
        return value - noise.half_width() > math.log1p(-rule.tolerance)

    if "prefill" in tests and not rules_out_loss("prefill"):
        looks_worse = math.expm1(tests["prefill"][0]) < -rule.tolerance
        if looks_worse or not final:
            return None
    if "speed" in better:
        return "improved"
    may_yet_improve = math.expm1(tests["speed"][0]) > rule.tolerance and not final
    return "unchanged" if rules_out_loss("speed") and not may_yet_improve else None


def _describe(
    name: str, changes: Changes, tests: dict[str, Estimate], look: int, share: float, rule: GateRule
) -> GateCell:
    (speed, noise), acceptance = tests["speed"], tests["acceptance"][0]
    prompts = int((changes.launch < look).sum())
    cell = GateCell(
        id=name,
        verdict="inconclusive",
        change=math.expm1(speed),
        change_ci=_as_change(noise.around_ratio(math.exp(speed))),
        tokens_per_round_change=math.expm1(acceptance),
        tokens_per_round_change_ci=_as_change(
            tests["acceptance"][1].around_ratio(math.exp(acceptance))
        ),
        round_time_change=None if changes.speed is None else math.expm1(acceptance - speed),
        timing=changes.timing(look).method,
        disagreement=changes.timing(look).disagreement,
        launches=look,
        prompts=prompts,
    )
    if "prefill" in tests:
        longer, prefill_noise = math.exp(-tests["prefill"][0]), tests["prefill"][1]
        interval = _as_change(prefill_noise.around_ratio(longer))
        cell = replace(cell, ttft_change=longer - 1, ttft_change_ci=interval)
    if not math.isfinite(noise.se) or not share:
        return cell
    reach = noise.half_width(_LEVELS["speed"] * share) + _POWER_Z * noise.se
    distance = max(abs(speed - math.log1p(-rule.tolerance)), rule.tolerance / 2)
    growth = (3 * noise.se / distance) ** 2
    return replace(
        cell,
        se=noise.se,
        df=min(noise.df, 1e6),
        detectable=max(rule.tolerance, -math.expm1(-reach)),
        more_prompts=max(2 * prompts // look, math.ceil(prompts * (growth - 1))),
    )


def _as_change(interval: Interval | None) -> Interval | None:
    return interval and (interval[0] - 1, interval[1] - 1)
