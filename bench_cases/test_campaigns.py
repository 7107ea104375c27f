"""Each class is a campaign, which `-m` selects. Its tests run for each cell of the suite."""

import pytest


class Speedup:
    def test_speed(self, cell, measurement, specdec_benchmark):
        specdec_benchmark(measurement)
        assert_timed(measurement)

    def test_lossless(self, cell, comparison):
        comparison.assert_lossless()

    def test_break_even(self, cell, comparison):
        comparison.assert_break_even()


@pytest.mark.final
class TestFinal(Speedup):
    """Does each drafter pay, and does it leave the output alone?"""


@pytest.mark.ksweep
class TestKsweep(Speedup):
    """Break-even at each draft length."""


@pytest.mark.curves
class TestCurves:
    """Acceptance by draft position and domain."""

    def test_acceptance_by_position(self, cell, comparison):
        shares = comparison.acceptance_by_position
        if not comparison.draft_n:
            pytest.skip("it found nothing to draft in these prompts")
        if not shares:
            pytest.skip("the chat route gives no counts for each round")
        accepted = sum(shares) * comparison.drafting_rounds
        assert accepted == pytest.approx(comparison.draft_n_accepted), "the server counts otherwise"

    def test_lossless(self, cell, comparison):
        comparison.assert_lossless()


@pytest.mark.health
class TestHealth:
    """Does a reply depend on what the server did before it, or beside it?"""

    def test_no_fault_of_state(self, cell, comparison):
        comparison.assert_sound()


@pytest.mark.regression
class TestRegression:
    """The gate: is any cell worse on this build than on the one in --specdec-against?"""

    def test_no_regression(self, cell, gate_verdict):
        gate_verdict.assert_no_regression()


@pytest.mark.workload
class TestWorkload:
    """Does the speedup survive other prompts, concurrent users and long inputs?"""

    def test_speed(self, cell, measurement):
        assert_timed(measurement)

    def test_lossless(self, cell, comparison):
        comparison.assert_lossless()


def assert_timed(measurement):
    assert measurement.excluded.get("sentinel", 0) <= measurement.n, "most were too short to time"
