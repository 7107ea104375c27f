"""The real builds that the tests run on."""

import os

import pytest

NEWEST = "conda:9222"
RECENT = os.environ.get("SPECDEC_TEST_SERVER")
needs_recent = pytest.mark.skipif(
    not RECENT, reason="conda-forge's builds lack this: set SPECDEC_TEST_SERVER to a recent one"
)
