"""The whole paper suite against a stand-in: python -m scripts.paper_pipeline FOLDER

This checks the pipeline. The stand-in's times are made from the published figures, so nothing
in FOLDER is a measurement.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import paper_standin
from tests.support.lab import ROOT

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    options = [*paper_standin.set_up(folder), f"--specdec-out={folder / 'not-a-measurement'}"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "bench_cases",
        "-q",
        "-m",
        "final or curves or ksweep",
    ]
    subprocess.run([*command, *options], cwd=ROOT, check=True)
    summary = json.loads((folder / "not-a-measurement" / "summary.json").read_text())
    print(
        "Pipeline check. Largest miss: speedup {:.3f}, α_be {:.4f}".format(
            *paper_standin.largest_misses(summary)
        )
    )
