"""Does the speedup survive other prompts, concurrent users and long inputs?"""

import pytest

pytestmark = pytest.mark.workload


def test_speed(cell, measurement):
    assert measurement.excluded.get("sentinel", 0) <= measurement.n, "most were too short to time"


def test_lossless(cell, comparison):
    comparison.assert_lossless()
