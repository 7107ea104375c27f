"""Do the target's own rounding errors explain where a cell's output left the baseline's?"""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Literal

from scipy.special import bdtrc

from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.analysis.output import statistics
from pytest_specdec.analysis.output.statistics import LEVEL, TestResult
from pytest_specdec.records import Audit, Calibration, Divergence, Fork

_LEAST_NOISE = 0.05  # nats; a short calibration can miss the noise of a nearly exact target
# Margins over so many nats and so many times the noise are at most this share of a correct cell's.
_TIERS = ((0.3, 4, 0.2), (1.0, 10, 0.01))
_EXAMPLES = 200
_RULE_OF_THREE = 3  # a fault that comes so often in expectation shows 19 times in 20
_PLAIN_FAULTS = {
    "past-end": "it ran on past the end of its reply",
    "early-end": "it stopped before the end of its reply",
    "text": "the {part} that the client receives isn't what its tokens spell",
}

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
    evidence: list[Evidence] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.verdict in ("identical", "near-tie"):
            require_evidence(self.verdict, self.evidence)

    @property
    def culprit(self) -> Case | None:
        """The token that makes it lossy. A fault that shows only in many draws has none."""
        margin = self.cases[0].divergence.margin if self.cases else 0
        is_plain = margin is None or margin > _TIERS[0][0]
        return self.cases[0] if self.verdict == "lossy" and is_plain else None


def margin_limit(noise: float, largest_shift: float, divergences: int, prompts: int) -> float:
    """The largest margin that rounding explains. More near-ties reach further into its tail."""
    tail = 2 * noise * math.log(divergences / LEVEL)
    tail *= max(1.0, divergences / 20) ** 0.15  # it is heavier than an exponential one
    ceiling = 1.6 + 0.65 * math.log(max(1.0, prompts / 12))
    return max(min(tail, ceiling), 1.5 * largest_shift)


def judge(
    audits: Sequence[Audit],
    calibrations: Sequence[Calibration],
    pairs: int,
    forks: Sequence[Fork] = (),
) -> Losslessness:
    """`audits` has at most one audit for each of the cell's `pairs` of replies."""
    shifts = [shift for calibration in calibrations for shift in calibration.shifts]
    found = _counted(audits, shifts)
    outcomes = list(_tests(found, audits, forks))
    if fault := next((outcome.fault for outcome in outcomes if outcome.fault), None):
        return replace(found, verdict="lossy", reason=fault)
    if doubt := _doubt(found, audits, pairs, forks):
        return replace(found, reason=doubt)
    checked = sum(audit.checked for audit in audits)
    tokens = Evidence(
        count=checked,
        of="tokens",
        fault=f"{'impossible' if _odds(audits) else 'wrong'} tokens at a rate of {{}}",
        smallest=min(1, _RULE_OF_THREE / checked),
    )
    evidence = [tokens, *(outcome.evidence for outcome in outcomes if outcome.evidence)]
    if not found.divergences:
        reason = f"all {pairs} replies match"
        return replace(found, verdict="identical", reason=reason, evidence=evidence)
    reason = _near_tie_words(found, audits, forks)
    return replace(found, verdict="near-tie", reason=reason, evidence=evidence)


def _counted(audits: Sequence[Audit], shifts: list[float]) -> Losslessness:
    cases = [Case(audit.origin or audit.prompt, d) for audit in audits for d in audit.divergences]
    cases.sort(key=lambda case: -math.inf if (m := case.divergence.margin) is None else -m)
    total, margins = sum(audit.total for audit in audits), _margins(audits)
    noise = limit = None
    if margins and shifts:
        noise = max(_LEAST_NOISE, sum(shifts) / len(shifts))
        limit = margin_limit(noise, max(shifts), len(margins), len(audits))
    return Losslessness(
        verdict="unknown",
        reason="",
        prompts=len(audits),
        diverged=sum(bool(audit.divergences) for audit in audits),
        divergences=len(cases),
        checked_share=sum(audit.checked for audit in audits) / total if total else None,
        noise=noise,
        limit=limit,
        cases=cases[:_EXAMPLES],
    )


def _margins(audits: Sequence[Audit]) -> list[float]:
    return [d.margin for audit in audits for d in audit.divergences if d.margin is not None]


def _odds(audits: Sequence[Audit]) -> list[float]:
    return [d.odds for audit in audits for d in audit.divergences if d.odds is not None]


def _tests(
    found: Losslessness, audits: Sequence[Audit], forks: Sequence[Fork]
) -> Iterator[TestResult]:
    """The plainest faults come first."""
    for own in (case.divergence for case in found.cases):
        if own.kind in _PLAIN_FAULTS:
            yield TestResult(_PLAIN_FAULTS[own.kind].format(part=own.part))
    if found.noise and found.limit:
        yield _margin_test(_margins(audits), found.noise, found.limit, bool(_odds(audits)))
        draws = [audit.draws for audit in audits if audit.draws]
        yield statistics.likelihood_test(draws, found.noise)
        yield from (statistics.lead_test(fork.overruled, found.noise) for fork in forks)
    yield statistics.parting_test(audits)
    yield statistics.sign_test(_odds(audits))
    for constrained in (False, True):
        yield statistics.fork_test([fork for fork in forks if fork.constrained == constrained])


def _margin_test(margins: list[float], noise: float, limit: float, is_sampled: bool) -> TestResult:
    beyond = "beyond what the samplers allow" if is_sampled else "worse than the best"
    if max(margins) > limit:
        return TestResult(
            f"a token was {max(margins):.2f} nats {beyond}; rounding explains {limit:.2f}"
        )
    for nats, multiple, share in _TIERS:
        bar = max(nats, multiple * noise)
        over = sum(margin > bar for margin in margins)
        if over and bdtrc(over - 1, len(margins), share) < LEVEL:
            return TestResult(f"{over} of {len(margins)} margins are over {bar:.2f} nats: too many")
    fault = f"a token {{}} {beyond}"
    return TestResult(
        evidence=Evidence(
            count=len(margins), of="margins", fault=fault, smallest=limit, unit="nats"
        )
    )


def _doubt(
    found: Losslessness, audits: Sequence[Audit], pairs: int, forks: Sequence[Fork]
) -> str | None:
    """Why no pass can be given, though no test found a fault."""
    errors = [audit.error for audit in audits if audit.error]
    if unchecked := len(errors) + pairs - len(audits):
        cause = errors[0] if errors else "the run stopped first. Run it again"
        return f"{unchecked} of {pairs} replies couldn't be checked: {cause}"
    if not any(audit.checked for audit in audits):
        return "no replies were compared"
    if not found.divergences:
        return None
    if statistics.parted(audits):
        return (
            f"{found.diverged} of {found.prompts} replies differ, and this server gives no "
            "log-probabilities to tell a near-tie from a fault"
        )
    if found.noise is None:
        return "the target's own noise couldn't be measured. Run it again"
    differ = f"{found.diverged} of {found.prompts} replies differ"
    kinds = {audit.draws.constrained for audit in audits if audit.draws and audit.divergences}
    if forks_lacking(kinds, forks):
        return (
            f"{differ}, and too few forks met a draft to tell lenient acceptance from rounding. "
            "Run it again, or at temperature 0"
        )
    if statistics.parts_too_soon(audits, found.noise) and statistics.shares_seeds(forks):
        return (
            f"{differ}, sooner than rounding explains, and no test found why. Give more or "
            "longer replies, and see that both servers have the same samplers"
        )
    return None


def forks_lacking(kinds: Set[bool], forks: Sequence[Fork]) -> list[bool]:
    """Of `kinds` of sampled reply, constrained or free, those that the forks say nothing of."""
    return [
        kind
        for kind in sorted(kinds)
        if statistics.fork_test([fork for fork in forks if fork.constrained == kind])
        == TestResult()
    ]


def _near_tie_words(found: Losslessness, audits: Sequence[Audit], forks: Sequence[Fork]) -> str:
    differ = f"{found.diverged} of {found.prompts} replies differ"
    if not statistics.shares_seeds(forks):
        return f"{differ}, since this server draws its own random numbers"
    if _odds(audits):
        return f"{differ}, as they do when rounding moves a random draw"
    worst = max(0, *_margins(audits))
    return f"{differ}, by {worst:.2f} nats at most; rounding explains {found.limit:.2f}"
