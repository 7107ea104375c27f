"""The estimator and the log reader, on data from real GPUs.

python -m scripts.gpu_data FOLDER, where FOLDER has requests.csv and logs/.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np

from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.analysis.session.counts import Counts
from pytest_specdec.analysis.session.decoding import TimedReplies
from pytest_specdec.analysis.session.prefill import Prefill
from pytest_specdec.analysis.session.saving import saving_of

SAVED = {"mtp12": 0.33, "ngram": 0.12, "mtp12-ngram": 0.34}
COLUMNS = ("predicted_n", "predicted_ms", "draft_n", "draft_n_accepted")
# A small parent, since a child's peak memory starts from its parent's.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


def estimates(own, baseline):
    """For every choice of two requests to time. The data has no prefill and no depths."""
    (reply, ms, drafted, accepted), (base_reply, base_ms, _, _) = own.T, baseline.T
    ones, token_ms = np.ones(len(reply)), base_ms / (base_reply - 1)
    rounds = np.maximum(1, reply - 1 - accepted)
    counts = Counts(
        depth=ones,
        new=ones,
        read=ones,
        users=ones,
        domain=np.full(len(reply), "general"),
        reply=reply,
        rounds=rounds,
        drafted=drafted,
    )
    every = TimedReplies(
        turn=np.arange(len(reply)),
        depth=reply / 2,
        tokens=reply - 1,
        rounds=rounds,
        drafted=drafted,
        ms=ms,
        baseline_token_ms=token_ms,
        loops=ones == 0,
        is_sampled=ones == 0,
    )
    truth = (reply - 1) @ token_ms / ms.sum()
    for two in combinations(range(len(reply)), 2):
        saving = saving_of(counts, every.where(list(two)), Prefill(0 * ones, 0 * ones, Noise()))
        ends = saving.speedup_ci
        yield abs(saving.speedup / truth - 1), ends and ends[0] <= truth <= ends[1]


def two_requests_timed(path):
    arms = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            arms[row["setup"], row["arm"]][row["prompt"]] = [float(row[name]) for name in COLUMNS]
    groups = defaultdict(list)
    for (setup, arm), rows in arms.items():
        own = np.array(list(rows.values()))
        if own[:, 2].any():
            baseline = np.array([arms[setup, "baseline"][prompt] for prompt in rows])
            groups[f"{setup}, {arm}"] = list(estimates(own, baseline))
    groups[f"all {len(groups)} set-ups"] = [row for rows in groups.values() for row in rows]
    for name, rows in groups.items():
        median, high = np.percentile([error for error, _ in rows], [50, 95])
        covers = [covered for _, covered in rows if covered is not None]
        print(
            f"{name}: median error {median:.1%}, 95th percentile {high:.1%}; "
            f"{sum(covers)} of {len(covers)} intervals cover, of {len(rows)} estimates"
        )


def read(*arguments):
    """log.json, the seconds, the CPU seconds and the most MiB."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "pytest_specdec", "log", *arguments, "--out", out]
        began = time.monotonic()
        usage = subprocess.check_output([sys.executable, "-c", METER, *command]).split()
        seconds, found = time.monotonic() - began, json.loads(Path(out, "log.json").read_text())
    cpu_s, most = map(float, usage[-2:])
    return found, seconds, cpu_s, most / (2**20 if sys.platform == "darwin" else 2**10)


def against_the_baseline(logs):
    for name, truth in SAVED.items():
        found, *_ = read(logs / f"rocm-27b-{name}.log", "--baseline", logs / "rocm-27b-off.log")
        low, high = found["time_saved_ci"]
        print(f"{name}: saved {found['time_saved']:.1%} [{low:.1%}, {high:.1%}], for {truth:.0%}")


def long_logs(sample):
    piece = sample.read_bytes()
    for megabytes in (0, 100, 1000):
        with tempfile.NamedTemporaryFile(suffix=".log") as file:
            file.writelines(piece for _ in range(1 + megabytes * 10**6 // len(piece)))
            file.flush()
            found, seconds, cpu_s, mib = read(file.name)
        print(
            f"{megabytes} MB, {found['requests']:,} requests: {seconds:.1f} s "
            f"({cpu_s:.1f} s of CPU), {mib:.0f} MiB"
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    two_requests_timed(folder / "requests.csv")
    against_the_baseline(folder / "logs")
    long_logs(folder / "logs" / "rocm-27b-mtp12.log")
