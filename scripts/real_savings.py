"""Replay across k on a real server: python -m scripts.real_savings DATA [RUNS]

DATA is a folder with the public benchmarks' .jsonl files.
"""

import math
import sys
import tempfile
from pathlib import Path

from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.change.stored import pairs_of
from pytest_specdec.report.tables.table import estimate
from pytest_specdec.store import LocalFiles, Store
from scripts.common import run, suite_of

SETS = ["gsm8k", "math500", "humaneval", "mbpp", "mt-bench", "arena-hard-v2"]


def replay(data):
    prompts = {"sets": SETS, "limit": 36, "max_chars": 200}
    suite = suite_of(
        decoding={"max_tokens": 28, "ctx": 512}, prompts=prompts, ksweep={"k": list(range(1, 9))}
    )
    cheap, cheap_s = run(suite, "ksweep", precision=0.25, data_dir=data)
    with tempfile.TemporaryDirectory() as folder:
        full, full_s = run(suite, "ksweep", data_dir=data, out=Path(folder))
        samples = [Sample.of(pairs_of(c, Store(LocalFiles(Path(folder))).run)) for c in full.cells]
    for ours, theirs, sample in list(zip(cheap.cells, full.cells, samples, strict=True))[1:]:
        # The full run is no truth: it has timing noise of its own.
        error = (Noise.of_mean(sample.log_round_cost) + sample.shared_noise).half_width()
        reach, miss = ours.precision_reached, abs(ours.speedup / theirs.speedup - 1)
        print(
            f"k {ours.entry.k}: predicted {ours.predicted}, {ours.timing.method}; tokens per round "
            f"{ours.tokens_per_round / theirs.tokens_per_round - 1:+.1%}; speedup "
            f"{estimate(ours.speedup, ours.speedup_ci, '.3f')} against {theirs.speedup:.3f} "
            f"±{error:.1%}; inside: {miss <= reach}, with both errors: "
            f"{miss <= math.hypot(reach, error)}"
        )
    print(
        f"{cheap.generated_tokens} tokens in {cheap_s:.0f} s, "
        f"against {full.generated_tokens} in {full_s:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    for _ in range(int([*sys.argv, 1][2])):
        replay(Path(sys.argv[1]))
