"""The statistical claims in the docs, by simulation: python -m scripts.simulate [PART ...]"""

import contextlib
import gc
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support import truth
from tests.support.lab import Lab
from tests.support.paper_cost import paper_trial


def coverage():
    designs = [
        (12, 1, 0),
        (36, 3, truth.LAUNCH_SD),
        (180, 10, truth.LAUNCH_SD),
        (180, 1, truth.LAUNCH_SD),
    ]
    for prompts, launches, launch_sd in designs:
        found = truth.coverage(prompts, launches, launch_sd)
        shares = ", ".join(f"{name} {share:.1%}" for name, share in found.items())
        print(f"{prompts} prompts, {launches} launches, launch sd {launch_sd}: {shares}")


def lossless():
    for prompts, repeats in ((12, 2000), (1474, 500)):
        print(f"{prompts} prompts, correct: {truth.lossy_rate(prompts, None, repeats):.2%}")
        print(f"  one in twelve has a token 2 nats off: {truth.lossy_rate(prompts, 2.0, 500):.2%}")


def gate():
    runs = list(truth.gate_trials(300))
    false = np.mean([any(c.verdict == "regressed" for c in cells.values()) for cells, _ in runs])
    naive = np.mean([any(failed.values()) for _, failed in runs])
    verdicts = Counter(cell.verdict for cells, _ in runs for cell in cells.values())
    print(
        f"no change: a false alarm in {false:.1%} of runs; mean:5% in {naive:.1%}; {dict(verdicts)}"
    )
    for fault, cause in (({"round_time": 1.1}, "round-cost"), ({"per_round": 0.9}, "acceptance")):
        runs = list(truth.gate_trials(300, **fault))
        caught = np.mean([cells["a1"].cause == cause for cells, _ in runs])
        missed = np.mean([not failed["a1"] for _, failed in runs])
        print(f"{fault}: caught as {cause} in {caught:.1%}; mean:5% misses {missed:.1%}")


def tune():
    rng = np.random.default_rng(4)
    shares = []
    for _ in range(8):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shares.append(truth.tune_trial(Lab(Path(folder)), rng))
    print(f"the choice's share of the best speed: {np.sort(shares).round(3)}")


def core():
    for case in (
        {},
        {"loss": 0.012},
        {"loss": 0.02},
        {"threaded_loss": 0.17, "tolerance": 0.05},
        {"stalls": (0.15, 2), "tolerance": 0.05},
        {"stalls": (0.003, 51), "tolerance": 0.05},
    ):
        print(f"{case or 'a sound build'}: {_shares(truth.core_gates(1000, **case))}")


def stalls():
    for chance, stall in ((0, 1), (0.15, 2), (0.01, 16), (0.003, 51)):
        gates = truth.stalled_gates(chance, stall, 200)
        print(f"{chance:.1%} of rounds take {stall} times as long: {_shares(gates)}")


def _shares(gates):
    return ", ".join(f"{name} {share:.1%}" for name, share in truth.verdict_shares(gates).items())


def precision():
    for half_width, prompt_sd, launch_sd, least, repeats in (
        (0.02, 0.02, truth.LAUNCH_SD, 0, 15),
        (0.02, 0.02, truth.LAUNCH_SD, 12, 15),
        (0.02, 0.02, 0.01, 0, 15),
        (0.02, 0.001, 0, 0, 15),
        (0.02, 0.095, truth.LAUNCH_SD, 0, 5),
        (0.05, 0.02, truth.LAUNCH_SD, 0, 15),
    ):
        rng = np.random.default_rng(5)
        trials = [paper_trial(rng, half_width, prompt_sd, launch_sd, least) for _ in range(repeats)]
        fixed, spent = (sum((trial[part] for trial in trials), Counter()) for part in (0, 1))
        covered, replayed = np.array([outcome for trial in trials for outcome in trial[2]]).T
        print(
            f"±{half_width:.0%}, timing sd {prompt_sd:.1%}, launch sd {launch_sd:.1%}, "
            f"launches of {least} prompts or more, {repeats} repeats: "
            f"{fixed.total() / spent.total():.1f} times fewer than "
            f"{fixed.total() / repeats:,.0f} tokens; "
            f"coverage {covered.mean():.1%} (replayed cells {covered[replayed].mean():.1%})"
        )
        print("  " + ", ".join(f"{use} {n / spent.total():.1%}" for use, n in spent.most_common()))


if __name__ == "__main__":
    gc.freeze()  # statsmodels collects garbage in each Holm test
    every = coverage, lossless, gate, core, stalls, tune, precision
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        print(f"== {name}")
        parts[name]()
