"""Measure reports/example, and take the README's picture: python -m scripts.example_report"""

from pathlib import Path

import pytest

from scripts.common import SERVER
from tests.support.browser import opened
from tests.support.lab import ROOT

RESULTS, EXAMPLE = ROOT / "reports" / "smol-1.7b", ROOT / "reports" / "example"


def keep_example():
    page = (RESULTS / "report.html").read_text(encoding="utf-8")
    # The page is committed, so it names the program and not where it lay.
    (EXAMPLE / "report.html").write_text(page.replace(SERVER, Path(SERVER).name), encoding="utf-8")
    with opened(EXAMPLE / "report.html", width=960, height=1240) as (shown, _):
        shown.screenshot(path=EXAMPLE / "report.png")


if __name__ == "__main__":
    words = ["-m", "final", "--specdec-fresh", "--specdec-suite=smol-1.7b"]
    words += [f"--specdec-server={SERVER}", f"--specdec-out={RESULTS}"]
    if status := pytest.main([str(ROOT / "bench_cases"), *words]):
        raise SystemExit(status)
    keep_example()
