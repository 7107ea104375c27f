"""Break-even at each draft length."""

import pytest

pytestmark = pytest.mark.ksweep


def test_speed(cell, measurement, specdec_benchmark):
    specdec_benchmark(measurement)
    assert measurement.tok_per_s > 0


def test_lossless(cell, comparison):
    comparison.assert_lossless()


def test_break_even(cell, comparison):
    comparison.assert_break_even()
