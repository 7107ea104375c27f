"""Acceptance by draft position and domain."""

import pytest

pytestmark = pytest.mark.curves


def test_acceptance_by_position(cell, comparison):
    shares = comparison.acceptance_by_position
    if not comparison.draft_n:
        pytest.skip("it found nothing to draft in these prompts")
    if not shares:
        pytest.skip("the chat route gives no counts for each round")
    accepted = sum(shares) * comparison.drafting_rounds
    assert accepted == pytest.approx(comparison.draft_n_accepted), "the server counts otherwise"


def test_lossless(cell, comparison):
    comparison.assert_lossless()
