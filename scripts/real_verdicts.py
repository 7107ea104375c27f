"""How often a verdict is wrong on a real server: python -m scripts.real_verdicts PART [RUNS]

PART is `sampled`, for the output verdict at temperature 0.8, or `health`.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from pytest_specdec.engines.llamacpp.locate import find_build
from scripts.common import SERVER, run, smol, suite_of
from tests.support.lab import write_program
from tests.support.tiny_models import tiny_models


def sampled(runs):
    """The fault is one token of one reply, swapped for an unlikely one by a proxy."""
    target = {"name": "smol", **smol("135M", "Q4_K_M")}
    target["drafter"] = {"name": "small", **smol("135M")}
    real = str(find_build(SERVER, Path.cwd()).binary)
    with tempfile.TemporaryDirectory() as folder:
        fault = {"real": real, "wrong_token_at": 5, "once": True}
        faulty = str(write_program(Path(folder), "proxy", fault))
        for name, server in (("correct", SERVER), ("one wrong token", faulty)):
            verdicts, differing = Counter(), 0
            for seed in range(runs):
                decoding = {"max_tokens": 24, "ctx": 512, "temperature": 0.8, "seed": 1000 * seed}
                suite = suite_of(target=target, decoding=decoding, prompts={"limit": 6})
                found = run(suite, "final", server=server)[0].cells[-1].losslessness
                verdicts[found.verdict] += 1
                differing += found.diverged
            print(f"{name}: {dict(verdicts)}, {differing} replies differ", flush=True)


def health(runs):
    """Sound drafters take turns: a draft model, an n-gram drafter, and MTP on a hybrid model."""
    plain, hybrid = (str(tiny_models() / name) for name in ("tiny.gguf", "hybrid-mtp.gguf"))
    pairs = [
        (plain, {"model": str(tiny_models() / "tiny-draft.gguf")}),
        (plain, {"kind": "ngram-simple"}),
        (hybrid, {"kind": "mtp"}),
    ]
    for number in range(runs):
        model, drafter = pairs[number % len(pairs)]
        target = {"name": "t", "model": model, "drafter": {"name": "d", **drafter}}
        summary, seconds = run(suite_of(target=target, decoding={"ctx": 512}), "health")
        cell = summary.cells[-1]
        print(cell.entry.kind, f"{seconds:.0f} s", *cell.findings, *cell.entry.notes, flush=True)


if __name__ == "__main__":
    {"sampled": sampled, "health": health}[sys.argv[1]](int([*sys.argv, 20][2]))
