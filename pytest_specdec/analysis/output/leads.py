"""Does a greedy server keep its draft when another token is ahead?"""

from collections.abc import Sequence

from scipy.special import bdtrc

from pytest_specdec.analysis.output.sampled import LEVEL, TestResult

PLACES = 24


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
