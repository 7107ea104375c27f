"""The answer at real sizes, against known truth: python -m scripts.real_size PART [RUNS]

PART is `counted`, `uncounted`, `depth`, `users`, `tune` or `log`, on the engine of
 tests/support/clocked.py.
`python -m scripts.real_session` does the same on a real server.
"""

import math
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.report.answers.costs import crossing_depth, losing_users
from scripts.common import scratch_lab
from tests.support import clocked
from tests.support.clocked import World
from tests.support.sites import write_site


def checked(world, *options, **settings):
    with scratch_lab() as lab:
        clocked.run(lab, world, *options, **settings)
        return read_summary(lab.out).cells[-1]


def saved(runs, recorded_k):
    """100k tokens in 60 turns, a launch of 60 s, one server at a time, and 15 minutes."""
    worlds = [World(seed=seed, recorded_k=recorded_k) for seed in range(runs)]
    cells = [checked(world) for world in worlds]
    truths = np.array([world.time_saved() for world in worlds])
    errors = np.array([cell.traffic_time_saved for cell in cells]) - truths
    low, high = np.array([cell.traffic_time_saved_ci or (-np.inf, 1) for cell in cells]).T
    print(
        f"truth {truths.mean():.1%}; error {errors.mean():+.1%} on average, rms {rms(errors):.1%}"
    )
    print(f"within 3 points in {np.sum(abs(errors) <= 0.03)} of {runs}")
    covered, half_width = np.sum((low <= truths) & (truths <= high)), np.mean(high - low) / 2
    print(f"covered in {covered}, by ±{half_width:.1%}")
    print(f"reached {np.mean([cell.session.depth_reached for cell in cells]):,.0f} tokens")
    took = [world.now for world in worlds]
    whole = np.mean([world.whole(0) + world.whole(3) for world in worlds]) / 1000
    print(f"took {np.mean(took):.0f} s, at most {max(took):.0f}; a replay takes {whole:.0f}")


def rms(values):
    return math.sqrt(np.mean(np.square(values)))


def depth(runs):
    found = 0
    for seed in range(runs):
        world = World(seed=seed, draft_cost_at_100k=(1.0, 1.5, 2.5)[seed % 3])
        told = crossing_depth(checked(world))
        found += bool(told) and 0.5 <= told / world.crossing() <= 2
        print(f"truth {world.crossing():,.0f}, told {told}", flush=True)
    print(f"within one doubling in {found} of {runs}")


def users(runs):
    found = 0
    for seed in range(runs):
        world = World(seed=seed, turns=20, depth=20_000, crowded_cost=(0.08, 0.2, 0.5)[seed % 3])
        told = losing_users(checked(world, "--users", 16))
        truth = next(count for count in range(1, 99) if world.time_saved(users=count) < 0)
        found += bool(told) and 0.5 <= told.users / truth <= 2
        print(f"truth {truth}, told {told and told.users}", flush=True)
    print(f"within one doubling in {found} of {runs}")


def tune(runs, minutes=30):
    """From k = 8, as a build's default may be."""
    losses = []
    for seed in range(runs):
        world = World(seed=seed, draft_cost_at_100k=(0.14, 0.22, 0.4)[seed % 3])
        with scratch_lab() as lab:
            clocked.run(lab, world, command="tune", k=8, budget=f"{minutes}m")
            k = int(lab.read("tune.json")["command"].split()[1])
        best = min(range(17), key=world.whole)
        losses.append(world.whole(k) / world.whole(best) - 1)
        print(
            f"best k {best}, chose {k}, {losses[-1]:.1%} slower, in {world.now:.0f} s", flush=True
        )
    print(f"within 3% in {np.sum(np.array(losses) <= 0.03)} of {runs}")


def log(_):
    """1,000 requests of up to 100k tokens."""
    with scratch_lab() as lab:
        world, started = World(turns=1000, recorded_k=3), time.perf_counter()
        world.write_log(lab.folder / "log.jsonl")
        writing, size = time.perf_counter() - started, (lab.folder / "log.jsonl").stat().st_size
        started = time.perf_counter()
        clocked.run(lab, world)
        seconds = time.perf_counter() - started - writing
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{size / 1e6:.0f} MB: the whole check took {seconds:.1f} s of real time, and {peak:.0f} MB"
    )


if __name__ == "__main__":
    parts = {"counted": partial(saved, recorded_k=3), "uncounted": partial(saved, recorded_k=None)}
    parts |= {"depth": depth, "users": users, "tune": tune, "log": log}
    with tempfile.TemporaryDirectory() as site:
        sys.path.append(str(write_site(Path(site), "clocked", clocked.__name__)))
        parts[sys.argv[1]](*map(int, sys.argv[2:] or [20]))
