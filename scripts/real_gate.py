"""The gate on a real server: python -m scripts.real_gate self | faults"""

import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from pytest_specdec.engines.llamacpp.locate import find_build
from scripts.common import GPT2, SERVER, run, suite_of
from tests.support.lab import write_program

HOG = """
import random, time
stop = time.monotonic() + 300
while time.monotonic() < stop:
    until = time.monotonic() + random.uniform(0.5, 3)
    while time.monotonic() < until: pass
    time.sleep(random.uniform(1, 5))
"""


@contextmanager
def cpu_hog(wanted):
    process = subprocess.Popen([sys.executable, "-c", HOG]) if wanted else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def against_itself():
    drafter = {"name": "ngram", "kind": "ngram-simple"}
    target = GPT2 | {"model": "hf:distilbert/distilgpt2", "drafter": drafter}
    suite = suite_of(target=target, decoding={"max_tokens": 12, "ctx": 256}, gate={"budget": 18})
    for hog in (False, True):
        verdicts, naive, launches = Counter(), 0, []
        for _ in range(10):
            with cpu_hog(hog):
                cells = run(suite, "regression", against=SERVER)[0].gate.cells
            verdicts.update(cell.verdict for cell in cells)
            naive += any(1 / (1 + cell.change) > 1.05 for cell in cells)
            launches.append(max(cell.launches for cell in cells))
        print(
            f"hog {hog}: {dict(verdicts)}; launches {launches}; "
            f"a bare 5% limit fails {naive} of 10 runs",
            flush=True,
        )


def through_a_proxy():
    suite = suite_of(decoding={"max_tokens": 16, "ctx": 256}, prompts={"max_chars": 50})
    real = str(find_build(SERVER, Path.cwd()).binary)
    for fault in ({"round_time": 1.1}, {"tokens_per_round": 0.9}):
        with tempfile.TemporaryDirectory() as folder:
            old = write_program(Path(folder) / "old", "proxy", {"real": real})
            new = write_program(Path(folder) / "new", "proxy", {"real": real} | fault)
            summary, seconds = run(suite, "regression", server=str(new), against=str(old))
        for cell in summary.gate.cells:
            low, high = cell.change_ci
            print(
                f"{fault} {cell.id}: {cell.verdict} {cell.cause}, "
                f"{cell.change:+.1%} [{low:+.1%}, {high:+.1%}], "
                f"{cell.launches} launches, {cell.prompts} prompts, {seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    {"self": against_itself, "faults": through_a_proxy}[sys.argv[1]]()
