"""Each statistical claim, by simulation from known truth."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import truth
from tests.support.paper_cost import paper_trial


@pytest.mark.parametrize(
    "design",
    [
        {"prompts": 12},
        {"prompts": 12, "round_cost": 1.5},
        {"prompts": 180, "launches": 10, "launch_sd": truth.LAUNCH_SD},
    ],
)
def test_intervals_cover_the_truth(design):
    for name, share in truth.coverage(**design).items():
        assert 0.92 <= share <= 0.98, name


@pytest.mark.parametrize(("prompts", "repeats"), [(12, 1000), (1474, 100)])
def test_a_correct_cell_is_rarely_called_lossy(prompts, repeats):
    assert truth.lossy_rate(prompts, repeats=repeats) <= 0.01


@pytest.mark.parametrize(("prompts", "repeats"), [(12, 500), (180, 100), (1474, 20)])
def test_a_wrong_token_in_one_prompt_of_twelve_is_lossy(prompts, repeats):
    assert truth.lossy_rate(prompts, wrong=2.0, repeats=repeats) >= 0.99


def test_the_gate_rarely_cries_wolf():
    runs = [
        any(c.verdict == "regressed" for c in cells.values()) for cells, _ in truth.gate_trials(100)
    ]
    assert np.mean(runs) <= 0.02


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"round_time": 1.1}, "round-cost"),
        ({"per_round": 0.9}, "acceptance"),
        ({"decode": 1.2}, "decode"),
    ],
)
def test_the_gate_catches_a_fault_and_names_its_cause(fault, cause):
    assert (
        np.mean([cells["a1"].cause == cause for cells, _ in truth.gate_trials(40, **fault)]) >= 0.95
    )


def test_a_shared_core_rarely_cries_wolf_and_mostly_passes():
    shares = truth.verdict_shares(truth.core_gates(100))
    assert shares["regressed"] <= 0.01
    assert shares["unchanged"] >= 0.9


@pytest.mark.parametrize(
    ("fault", "cause"), [({"loss": 0.02}, "round-cost"), ({"threaded_loss": 0.25}, "threads")]
)
def test_a_shared_core_catches_a_loss_and_names_its_cause(fault, cause):
    assert np.mean([run["a"].cause == cause for run in truth.core_gates(40, **fault)]) >= 0.95


@pytest.mark.parametrize("fault", [{"loss": 0.012}, {"threaded_loss": 0.17}])
def test_a_shared_core_passes_no_loss_beyond_its_margins(fault):
    assert truth.verdict_shares(truth.core_gates(60, **fault))["unchanged"] == 0


@pytest.mark.parametrize(("precision", "saving", "repeats"), [(0.02, 7, 6), (0.05, 15, 16)])
@pytest.mark.slow
def test_stopping_early_is_cheap_and_honest(precision, saving, repeats):
    rng = np.random.default_rng(5)
    trials = [paper_trial(rng, precision, prompt_sd=0.02) for _ in range(repeats)]
    assert sum(fixed.total() for fixed, _, _ in trials) >= saving * sum(
        t[1].total() for t in trials
    )
    assert np.mean([covered for *_, outcomes in trials for covered, _ in outcomes]) >= 0.93


def test_a_launch_that_drafts_more_is_not_taken_for_an_unlucky_one():
    depth, rounds = np.array([0, 0.1, 0, 0.2, 0.1, 3]), np.full(6, 20.0)
    tokens, launch = rounds * (1 + depth / 2), np.array([0, 0, 0, 0, 0, 1])
    speed = tokens / rounds / (1 + depth) ** 0.6
    sample = truth.sample_of(tokens, rounds, depth * rounds, speed, np.ones(6), launch)
    assert replace(sample, cached=True).with_launch_noise().shared_noise.half_width() < 0.01
