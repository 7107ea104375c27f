"""Faults that no margin shows: acceptance by a threshold, and a reply that a retry replaced."""

import numpy as np
import pytest

from pytest_specdec.analysis.output.statistics import PLACES, lead_test, may_convict
from pytest_specdec.measure.forks import LEADS
from tests.support.faulty import FAULTS
from tests.support.lab import DRAFTING


def convicted(threshold, rounding, lean=0.0, runs=2000):
    """The share of runs. `lean` is rounding that always helps the draft."""
    rng, count = np.random.default_rng(5), 0
    for _ in range(runs):
        noise = max(0.05, np.abs(rng.laplace(lean, rounding, 30)).mean())
        overruled = []
        for shift in rng.laplace(lean, rounding, PLACES).tolist():
            overruled.append(max((own for own in LEADS if own < threshold + shift), default=0))
            if not may_convict(overruled):
                break
        count += bool(lead_test(overruled, noise).fault)
    return count / runs


@pytest.mark.parametrize(("rounding", "lean"), [(0, 0), (0.05, 0), (0.5, 0), (0.1, 0.1)])
def test_rounding_is_not_taken_for_a_threshold(rounding, lean):
    assert convicted(0, rounding, lean) <= 0.001


@pytest.mark.parametrize(("threshold", "rounding"), [(0.1, 0.01), (0.2, 0.05), (0.5, 0.1)])
def test_a_threshold_well_above_the_noise_is_convicted(threshold, rounding):
    assert convicted(threshold, rounding, runs=200) >= 0.9


@pytest.mark.parametrize("servers", ["together", "swap"])
@pytest.mark.parametrize("fault", ["none", "accepts within 0.2 nats", "accepts within 0.5 nats"])
@pytest.mark.slow
def test_small_margins_pass_only_if_the_server_drops_a_draft_that_is_behind(lab, fault, servers):
    lab.build(module="faulty", journal=False, fault=fault)
    lab.check("--servers", servers, "--", *DRAFTING)
    expected = "near-tie" if FAULTS[fault].kind == "sound" else "lossy"
    assert lab.own()["lossless"] == expected


def test_a_reply_that_was_lost_to_an_error_is_not_cleared_by_its_retry(lab):
    lab.faults(cell={"on": "<2>", "do": "error", "once": True, "chat": True})
    lab.check("--", *DRAFTING)
    found = lab.own()["losslessness"]
    assert found["verdict"] == "unknown"
    assert "a first try was lost (HTTP 500: it went wrong)" in found["reason"]
