"""An engine with only the core runs, and says what it couldn't know."""

import json
import sys

import pytest

from tests.support import toy_engine

TOY = [sys.executable, "-S", toy_engine.__file__, "toy-serve"]


@pytest.fixture(autouse=True)
def toy(register_engine):
    register_engine("toy", toy_engine.__name__)


def test_check_gives_the_time_and_says_that_acceptance_is_unknown(lab):
    status, output = lab.check("--", *TOY, "--guess")
    cell = lab.own()
    assert status == 0
    assert cell["n"] == 12
    assert cell["time_saved_ci"] is not None
    assert cell["lossless"] == "identical"
    assert cell["tokens_per_round"] is None
    assert "This engine counts no drafts" in output


def test_text_that_differs_early_in_every_reply_is_lossy(lab):
    status, output = lab.check("--", *TOY, "--guess", "--sloppy")
    assert (status, lab.own()["lossless"]) == (1, "lossy")
    assert "too often for rounding" in output


def test_a_suite_runs_under_pytest(lab):
    lab.suite(drafters="", target=f"command = {json.dumps([*TOY, '--guess'])}")
    assert lab.pytest("-m", "final")[0] == 0
    assert lab.own()["lossless"] == "identical"


def test_what_needs_an_ability_says_so(lab):
    status, output = lab.check("--", *TOY, "--guess", command="tune")
    assert status == 4
    assert "This engine can't suggest settings to try" in output


def test_the_sequence_runs_on_an_engine_that_takes_only_text(lab):
    assert lab.check("--health", "--", *TOY, "--guess")[0] == 0
    assert lab.own()["health"]["verdict"] == "sound"
