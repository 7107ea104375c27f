"""Do the target's own rounding errors explain where a cell's output left the baseline's?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from scipy.special import bdtrc

from pytest_specdec.analysis.draws import chance_of_lean
from pytest_specdec.records import Audit, Calibration, Divergence

_LEAST_NOISE = 0.05  # nats; a short calibration can miss the noise of a nearly exact target
# Margins over so many nats and so many times the noise are at most this share of a correct cell's.
_TIERS = ((0.3, 4, 0.2), (1.0, 10, 0.01))
_FALSE_ALARM = 0.001
_EXAMPLES = 200

Verdict = Literal["identical", "near-tie", "lossy", "unknown"]


@dataclass(frozen=True)
class Case:
    prompt: str
    divergence: Divergence


@dataclass(frozen=True, kw_only=True)
class Losslessness:
    verdict: Verdict
    reason: str
    prompts: int = 0
    diverged: int = 0
    divergences: int = 0
    checked_share: float | None = None
    noise: float | None = None
    limit: float | None = None
    cases: list[Case] = field(default_factory=list)  # the worst first


def margin_limit(noise: float, largest_shift: float, divergences: int, prompts: int) -> float:
    """The largest margin that rounding explains. More near-ties reach further into its tail."""
    tail = 2 * noise * math.log(divergences / _FALSE_ALARM)
    tail *= max(1.0, divergences / 20) ** 0.15  # it is heavier than an exponential one
    ceiling = 1.6 + 0.65 * math.log(max(1.0, prompts / 12))
    return max(min(tail, ceiling), 1.5 * largest_shift)


def judge(audits: Sequence[Audit], calibrations: Sequence[Calibration], pairs: int) -> Losslessness:
    """`audits` has at most one audit for each of the cell's `pairs` of replies."""
    cases = [Case(audit.prompt, d) for audit in audits for d in audit.divergences]
    cases.sort(key=lambda case: -math.inf if (m := case.divergence.margin) is None else -m)
    total = sum(audit.total for audit in audits)
    found = Losslessness(
        verdict="unknown",
        reason="no replies were compared",
        prompts=len(audits),
        diverged=sum(bool(audit.divergences) for audit in audits),
        divergences=len(cases),
        checked_share=sum(audit.checked for audit in audits) / total if total else None,
        cases=cases[:_EXAMPLES],
    )
    margins = [m for case in cases if (m := case.divergence.margin) is not None]
    shifts = [shift for calibration in calibrations for shift in calibration.shifts]
    if len(margins) < len(cases):
        ran_on = cases[0].divergence.kind == "past-end"
        how = "ran on past the end of text" if ran_on else "stopped before the end of text"
        return replace(found, verdict="lossy", reason=f"it {how}")
    odds = [case.divergence.odds for case in cases if case.divergence.odds is not None]
    if chance_of_lean(odds) < _FALSE_ALARM:
        count = sum(value > 0 for value in odds)
        reason = (
            f"it took the less likely token in {count} of {len(odds)} differing draws, not half"
        )
        return replace(found, verdict="lossy", reason=reason)
    if margins and shifts:
        found = _judge_margins(found, margins, shifts, bool(odds))
        if found.verdict == "lossy":
            return found
    errors = [audit.error for audit in audits if audit.error]
    if unchecked := len(errors) + pairs - len(audits):
        cause = errors[0] if errors else "the run stopped first"
        reason = f"{unchecked} of {pairs} replies couldn't be checked: {cause}"
        return replace(found, verdict="unknown", reason=reason)
    if margins and not shifts:
        return replace(found, reason="the target's own noise couldn't be measured")
    if audits and not margins:
        return replace(found, verdict="identical", reason=f"all {pairs} replies match")
    return found


def _judge_margins(
    found: Losslessness, margins: list[float], shifts: list[float], sampled: bool
) -> Losslessness:
    noise = max(_LEAST_NOISE, sum(shifts) / len(shifts))
    limit = margin_limit(noise, max(shifts), len(margins), found.prompts)
    found = replace(found, noise=noise, limit=limit)
    worst = max(margins)
    if worst > limit:
        beyond = "beyond what the samplers allow" if sampled else "worse than the best"
        reason = f"a token was {worst:.2f} nats {beyond}; rounding explains {limit:.2f}"
        return replace(found, verdict="lossy", reason=reason)
    for nats, multiple, share in _TIERS:
        bar = max(nats, multiple * noise)
        over = sum(margin > bar for margin in margins)
        if over and bdtrc(over - 1, len(margins), share) < _FALSE_ALARM:
            reason = f"{over} of {len(margins)} margins are over {bar:.2f} nats: too many"
            return replace(found, verdict="lossy", reason=reason)
    reason = (
        f"{found.diverged} of {found.prompts} replies differ, by {max(worst, 0):.2f} nats at most; "
        f"rounding explains {limit:.2f}"
    )
    if sampled:
        differ = f"{found.diverged} of {found.prompts} replies differ"
        reason = f"{differ}, as they do when rounding moves a random draw"
    return replace(found, verdict="near-tie", reason=reason)
