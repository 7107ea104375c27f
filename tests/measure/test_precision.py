"""Stopping early, replay and tune, on the stand-in."""

import pytest

from tests.support.lab import CELL, DRAFTER, NGRAM
from tests.support.standin import WRONG

LONG = "max_tokens = 128"


@pytest.mark.slow
def test_a_cell_stops_early_and_a_tighter_run_goes_on(lab):
    lab.prompts(300)
    lab.suite(decoding=LONG)
    steps = []
    for precision in (0.06, 0.03, None):
        steps.append(lab.run(precision=precision)[CELL])
        assert (
            len(lab.journal("timed"))
            == 2 * steps[-1]["n"]
            == 2 * steps[-1]["losslessness"]["prompts"]
        )
    loose, tight, full = steps
    assert 36 <= loose["n"] < tight["n"] < full["n"] == 300
    assert tight["speedup_ci"][1] / tight["speedup"] <= 1.03
    assert tight["speedup_ci"][0] < full["speedup"] < tight["speedup_ci"][1]
    assert (loose["tokens_saved"], full["tokens_saved"]) == (128 * (300 - loose["n"]), None)


def sweep(lab, drafter=DRAFTER, **truth):
    lab.build(ms_per_k=3.0, **truth)
    lab.prompts(60)
    lab.suite(drafter, "[ksweep]\nk = [2, 3, 8]", decoding=LONG)
    return lab.run("ksweep", precision=0.03)


@pytest.mark.slow
def test_smaller_k_is_predicted_from_the_largest(lab):
    predicted = sweep(lab)
    assert [cell["predicted"] for cell in predicted.values()] == [False, True, True, False]
    assert len(lab.journal("timed")) <= 2 * 60 + 2 * 8
    assert "†" in lab.printed
    assert predicted["t-small-k8"]["speedup_ci"]  # though every prompt ran, without timing noise
    measured = lab.run("ksweep")[CELL]
    low, high = predicted[CELL]["speedup_ci"]
    assert low < measured["speedup"] < high
    assert not measured["predicted"]
    for key in ("tokens_per_round", "alpha", "alpha_be_cost", "acceptance_by_position"):
        assert predicted[CELL][key] == pytest.approx(measured[key], rel=0.03)


@pytest.mark.parametrize(
    ("drafter", "truth"),
    [
        (NGRAM, {}),
        (DRAFTER + "p_min = 0.5", {}),
        (DRAFTER + 'kind = "dflash"', {}),
        (DRAFTER, {"plain_pass_between": True}),
    ],
    ids=["n-gram", "p-min", "block", "its probes disagree"],
)
@pytest.mark.slow
def test_a_drafter_for_which_replay_doesnt_hold_is_measured(lab, drafter, truth):
    cells = sweep(lab, drafter, **truth).values()
    assert all(not cell["predicted"] and cell["n"] >= 36 for cell in cells)


def test_curves_come_free_with_the_final_runs(lab):
    lab.prompts(120)
    lab.suite(tables="[curves]\nctx = 512\nprompts = { per_domain = 10 }")
    cells = lab.run("final", "curves", precision=0.1)
    assert (cells[CELL]["campaign"], len(cells[CELL]["acceptance_by_position"])) == ("curves", 3)
    assert len(lab.journal("timed")) == 2 * cells[CELL]["n"]


def tune(lab, *arguments):
    lab.prompts(60)
    status, output = lab.specdec("tune", "--out", lab.out, *arguments)
    assert status == 0
    return lab.read("tune.json")["targets"][0], output


@pytest.mark.slow
def test_tune_finds_the_best_k_and_confirms_it_on_a_walk_of_its_own(lab):
    lab.build(round_ms=14.0, ms_per_k=6.0, p_min_costs=0.3, spread=0.05)
    files = ["--target", "target.gguf", "--draft", "draft.gguf", "--prompts", "prompts.jsonl"]
    found, output = tune(lab, *files, "--server", "build", "--k", "2,6,12", "-k", "draft")
    assert found["choice"] == "target-draft-k2"
    assert "--spec-draft-n-max 2" in found["command"]
    assert found["command"] in output
    assert found["wall_speedup_ci"][0] > 1
    assert found["lossless"] == "identical"
    assert lab.cells()["target-draft-k2"]["campaign"] == "tune"


@pytest.mark.parametrize(
    ("truth", "arguments", "outcome"),
    [
        ({"round_ms": 90.0}, [], "confirmed"),
        ({"swaps": {"3": WRONG}}, [], "lossy"),
        ({}, ["--memory", "400.008MB"], "over the limit"),
    ],
)
@pytest.mark.slow
def test_no_drafter_is_a_possible_answer(lab, truth, arguments, outcome):
    lab.build(**truth)
    found, output = tune(lab, "--k", "2,3", "--p-min", "0", *arguments)
    assert found["drafter"] is None
    assert "Use no drafter." in output
    assert "-md" not in found["command"]
    assert outcome in found["standings"][0]["outcome"]


def test_a_short_budget_says_what_it_left_out(lab):
    found, _ = tune(lab, "--budget", "0.01s")
    outcomes = {own["id"]: own["outcome"] for own in found["standings"]}
    assert outcomes["t-small-k16"] in ("no time", "predicted from other lengths")
    assert "no time" in outcomes.values()
