"""The statistical tests of a cell's output as a whole. Each sees what another is blind to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import bdtr, bdtrc
from scipy.stats import fisher_exact

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.records import Audit, Draws, Fork

LEVEL = 0.001  # of each test
_Z_LEVEL, _Z_POWER = 3.3, 0.84
_LIKELIHOOD_Z = 4.0  # above the level's, since a sum of few tokens is skewed
_LIKELIHOOD_ALLOWANCE = 0.5  # for each token, in units of the target's noise
_PARTINGS_PER_NAT = 3  # of noise, for each token of a sound server
_SHARED_TOSSES = 0.9
PLACES = 24
_ROUNDING_RATE = (
    0.05  # assumed: the most tokens that rounding changes, as in a small bfloat16 model
)
_FAULTY_RATE = 0.15  # so that many long replies don't convict a server that is a little over
_PARTING_LEVEL = 0.01
_EARLY_TOKENS, _NEARLY_ALL = 16, 0.8
_EARLY_BY_ROUNDING = 0.5  # of replies; a sound mlx-lm with a bfloat16 model had two of five
_EARLY_LEVEL = 0.02  # which six replies of six reach
_MOST_UNSTEADY = 0.25  # of the differing replies; beyond it, the others repeated by chance


@dataclass(frozen=True)
class TestResult:
    """Of one test: a fault, or what would have shown one, or neither."""

    fault: str | None = None
    evidence: Evidence | None = None


def sign_test(odds: Sequence[float]) -> TestResult:
    """Two sound servers draw from one distribution, so either's token is as often the likelier."""
    worse, better = sum(value > 0 for value in odds), sum(value < 0 for value in odds)
    if worse + better and 2 * bdtr(min(worse, better), worse + better, 0.5) < LEVEL:
        return TestResult(
            f"it took the less likely token in {worse} of {len(odds)} differing draws, not half"
        )
    return TestResult()


def likelihood_test(draws: Sequence[Draws], noise: float) -> TestResult:
    """Sees a wrong temperature or a lost sampler, and is blind to lenient acceptance."""
    if not (scored := sum(own.scored for own in draws)):
        return TestResult()
    excess = sum(own.excess for own in draws) / scored
    se = math.sqrt(sum(own.variance for own in draws)) / scored
    # One unlikely draw among a few tokens is no pattern.
    largest = max(abs(own.excess) for own in draws) / scored if excess < 0 else 0
    limit = _LIKELIHOOD_Z * se + _LIKELIHOOD_ALLOWANCE * noise
    if abs(excess) > limit and (excess > 0 or abs(excess) - largest > limit / 2):
        side = "likelier" if excess > 0 else "less likely"
        return TestResult(
            f"its {scored} draws were {abs(excess):.2f} nats {side} than the samplers make them, "
            f"and chance explains {limit:.2f}"
        )
    return TestResult(
        evidence=Evidence(
            count=scored,
            of="draws",
            fault="draws that lean by {}",
            smallest=limit + _Z_POWER * se,
            unit="nats",
        )
    )


def fork_test(forks: Sequence[Fork]) -> TestResult:
    """Sees a drafted token that is accepted more often than the target would draw it."""
    ours = [toss for fork in forks for toss in fork.tosses if toss is not None]
    theirs = [toss for fork in forks for toss in fork.baseline_tosses if toss is not None]
    if not (ours and theirs):
        return TestResult()
    if fisher_exact([[sum(own), len(own) - sum(own)] for own in (ours, theirs)]).pvalue < LEVEL:
        return TestResult(
            f"where two tokens were equally likely, it took the drafted one in {sum(ours)} of "
            f"{len(ours)} draws, and the baseline in {sum(theirs)} of {len(theirs)}"
        )
    smallest = _smallest_leniency(len(ours), len(theirs))
    if smallest > 1:
        return TestResult()
    fault = "lenient acceptance in {} of draws"
    return TestResult(
        evidence=Evidence(count=len(ours), of="forks", fault=fault, smallest=smallest)
    )


def _smallest_leniency(ours: int, theirs: int) -> float:
    """The share of lost tosses that a server must keep, for an 80% chance of being seen."""
    se = math.sqrt(1 / ours + 1 / theirs)
    # The tosses that it keeps also narrow the spread, which is taken at their pooled share.
    for percent in range(1, 101):
        share = 0.5 + percent / 200
        pooled = (share * ours + 0.5 * theirs) / (ours + theirs)
        spread = math.sqrt(share * (1 - share) / ours + 0.25 / theirs)
        if share - 0.5 > _Z_LEVEL * se * math.sqrt(pooled * (1 - pooled)) + _Z_POWER * spread:
            return percent / 100
    return math.inf


def parts_too_soon(audits: Sequence[Audit], noise: float) -> bool:
    """With one seed, replies part at each token with a chance about the size of the noise."""
    sampled = [audit for audit in audits if audit.draws]
    parted = sum(bool(audit.divergences) for audit in sampled)
    tokens = parted + sum(audit.draws.shared for audit in sampled if audit.draws)
    chance = min(1.0, _PARTINGS_PER_NAT * noise)
    return bool(parted and bdtrc(parted - 1, tokens, chance) < LEVEL)


def shares_seeds(forks: Sequence[Fork]) -> bool:
    """A server that verifies by rejection sampling draws other numbers, and is sound."""
    pairs = [
        pair
        for fork in forks
        for pair in zip(fork.tosses, fork.baseline_tosses, strict=True)
        if None not in pair
    ]
    return sum(ours == theirs for ours, theirs in pairs) >= _SHARED_TOSSES * len(pairs)


def lead_test(overruled: Sequence[float], noise: float) -> TestResult:
    """Rounding helps either token, so it undoes a lead of its own size less than half the time."""
    kept = [lead for lead in overruled if lead >= noise]
    if _is_too_many(len(kept)):
        return TestResult(
            f"it kept a drafted token that was {min(kept):.2f} nats or more behind another, "
            f"at {len(kept)} of {len(overruled)} places"
        )
    return TestResult()


def may_convict(overruled: Sequence[float]) -> bool:
    """Whether more places are worth asking about. A sound server is cleared after a few."""
    return len(overruled) < PLACES and _is_too_many(PLACES - overruled.count(0))


def _is_too_many(kept: int) -> bool:
    return bool(bdtrc(kept - 1, PLACES, 0.5) < LEVEL)


def parted(audits: Sequence[Audit]) -> int:
    return sum(own.kind == "parted" for audit in audits for own in audit.divergences)


def _one_for_each_prompt(audits: Sequence[Audit]) -> list[Audit]:
    """A prompt that is sent again meets the same near-tie again."""
    by_worth = sorted(audits, key=lambda audit: (not audit.error, not audit.origin))
    return list({audit.origin or audit.prompt: audit for audit in by_worth}.values())


def parting_test(audits: Sequence[Audit]) -> TestResult:
    audits = _one_for_each_prompt(audits)
    count = parted(audits)
    tokens = sum(audit.checked for audit in audits)
    unsteady = sum(bool(audit.error and audit.checked) for audit in audits)
    if not count or unsteady > _MOST_UNSTEADY * (count + unsteady):
        return TestResult()
    if not (_at_too_many_tokens(count, tokens) or _early_in_nearly_every_reply(audits)):
        return TestResult()
    return TestResult(
        f"each server repeats its own text, and {count} of {len(audits)} requests differ between "
        f"them, once in about {tokens / count:.0f} tokens. That is too often for rounding"
    )


def _at_too_many_tokens(count: int, tokens: int) -> bool:
    return (
        count >= _FAULTY_RATE * tokens and bdtrc(count - 1, tokens, _ROUNDING_RATE) < _PARTING_LEVEL
    )


def _early_in_nearly_every_reply(audits: Sequence[Audit]) -> bool:
    judged = [audit for audit in audits if not audit.error]
    early = sum(bool(audit.divergences) and audit.checked <= _EARLY_TOKENS for audit in judged)
    chance = bdtrc(early - 1, len(judged), _EARLY_BY_ROUNDING)
    return early >= _NEARLY_ALL * len(judged) and chance < _EARLY_LEVEL
