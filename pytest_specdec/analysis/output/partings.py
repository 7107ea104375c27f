"""Texts from servers that give no probabilities. Only how soon they part can show a fault."""

from collections.abc import Sequence

from scipy.special import bdtrc

from pytest_specdec.analysis.output.sampled import TestResult
from pytest_specdec.records import Audit

_ROUNDING_RATE = (
    0.05  # assumed: the most tokens that rounding changes, as in a small bfloat16 model
)
_FAULTY_RATE = 0.15  # so that many long replies don't convict a server that is a little over
_LEVEL = 0.01
_EARLY_TOKENS, _NEARLY_ALL = 16, 0.8
_EARLY_BY_ROUNDING = 0.5  # of replies; a sound mlx-lm with a bfloat16 model had two of five
_EARLY_LEVEL = 0.02  # which six replies of six reach
_MOST_UNSTEADY = 0.25  # of the differing replies; beyond it, the others repeated by chance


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
    return count >= _FAULTY_RATE * tokens and bdtrc(count - 1, tokens, _ROUNDING_RATE) < _LEVEL


def _early_in_nearly_every_reply(audits: Sequence[Audit]) -> bool:
    judged = [audit for audit in audits if not audit.error]
    early = sum(bool(audit.divergences) and audit.checked <= _EARLY_TOKENS for audit in judged)
    chance = bdtrc(early - 1, len(judged), _EARLY_BY_ROUNDING)
    return early >= _NEARLY_ALL * len(judged) and chance < _EARLY_LEVEL
