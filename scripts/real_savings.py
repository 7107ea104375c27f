"""Replay across k on a real server: python -m scripts.real_savings DATA [RUNS]

DATA is a folder with the public benchmarks' .jsonl files.
"""

import sys
from pathlib import Path

from pytest_specdec.report.table import estimate
from scripts.common import run, suite_of

SETS = ["gsm8k", "math500", "humaneval", "mbpp", "mt-bench", "arena-hard-v2"]


def replay(data):
    prompts = {"sets": SETS, "limit": 36, "max_chars": 200}
    suite = suite_of(
        decoding={"max_tokens": 28, "ctx": 512}, prompts=prompts, ksweep={"k": list(range(1, 9))}
    )
    (cheap, cheap_s), (full, full_s) = (
        run(suite, "ksweep", precision=p, data_dir=data) for p in (0.25, None)
    )
    for ours, theirs in zip(cheap.cells[1:], full.cells[1:], strict=True):
        low, high = ours.speedup_ci
        print(
            f"k {ours.entry.k}: predicted {ours.predicted}, {ours.probes} probes; tokens per round "
            f"{ours.tokens_per_round / theirs.tokens_per_round - 1:+.1%}; speedup "
            f"{estimate(ours.speedup, ours.speedup_ci, '.3f')} against {theirs.speedup:.3f}, "
            f"{'inside' if low <= theirs.speedup <= high else 'outside'}"
        )
    print(
        f"{cheap.generated_tokens} tokens in {cheap_s:.0f} s, "
        f"against {full.generated_tokens} in {full_s:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    for _ in range(int([*sys.argv, 1][2])):
        replay(Path(sys.argv[1]))
