"""The gate: is any cell worse on this build than on the one in --specdec-against?"""

import pytest

pytestmark = pytest.mark.regression


def test_no_regression(cell, gate_verdict):
    gate_verdict.assert_no_regression()
