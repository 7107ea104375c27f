"""The default gate on builds of llama.cpp: python -m scripts.real_bugs FOLDER... [OPTIONS]

Each folder holds a `llama-server`, and a file `flags` with the flags to run it with. That build is
the new one. The old one is $SPECDEC_TEST_SERVER.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

from scripts.common import SERVER


def gate(build, flags, seed, options):
    with tempfile.TemporaryDirectory() as scratch:
        out, began = Path(options.keep or scratch) / f"{build.name}-{seed}", time.monotonic()
        words = ["gate", "--server", build / "llama-server", "--against", SERVER, "--out", out]
        words += ["--budget", options.budget, "--seed", str(seed), "--", "llama-server", *flags]
        done = subprocess.run([sys.executable, "-m", "pytest_specdec", *words], capture_output=True)
        seconds, file = time.monotonic() - began, out / "gate.json"
        cells = json.loads(file.read_text())["cells"] if file.exists() else []
    outcome = {0: "Ship", 1: "Hold", 5: "undecided"}.get(done.returncode, "not measured")
    print(f"{build.name}, seed {seed}: {outcome} in {seconds:.0f} s", flush=True)
    for cell in cells:
        told = [*(finding["message"] for finding in cell["findings"]), *cell["notes"]]
        print(f"  {cell['id']}: {cell['verdict']} {cell['cause'] or ''}, {cell['steps']} requests")
        print(textwrap.indent("\n".join(told), "    "), end="\n" * bool(told), flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--budget", default="90s")
    parser.add_argument("--flags", help="in place of each folder's own")
    parser.add_argument("--keep", help="a folder for the results")
    options = parser.parse_args()
    for build in options.builds:
        flags = shlex.split(options.flags or (build / "flags").read_text())
        outcomes = Counter(gate(build.resolve(), flags, seed, options) for seed in options.seeds)
        print(build.name, dict(outcomes), flush=True)


if __name__ == "__main__":
    main()
