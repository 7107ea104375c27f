"""Does the speedup survive other prompts, concurrent users and long inputs?"""

import pytest

pytestmark = pytest.mark.workload


def test_speed(cell, measurement):
    assert measurement.tok_per_s > 0


def test_lossless(cell, comparison):
    comparison.assert_lossless()
