"""Break-even at each draft length."""

import pytest

pytestmark = pytest.mark.ksweep


def test_speed(cell, measurement, specdec_benchmark):
    specdec_benchmark(measurement)
    assert measurement.excluded.get("sentinel", 0) <= measurement.n, "most were too short to time"


def test_lossless(cell, comparison):
    comparison.assert_lossless()


def test_break_even(cell, comparison):
    comparison.assert_break_even()
