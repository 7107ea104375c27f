"""Measure reports/example, and take the README's picture: python -m scripts.example_report"""

import shutil
import tempfile
from pathlib import Path

import pytest

from scripts.common import SERVER
from tests.support.browser import opened
from tests.support.lab import ROOT

EXAMPLE = ROOT / "reports" / "example"

if __name__ == "__main__":
    EXAMPLE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "final", "-q", "--specdec-suite=smol-1.7b", f"--specdec-server={SERVER}"]
        if status := pytest.main([str(ROOT / "bench_cases"), *words, f"--specdec-out={folder}"]):
            raise SystemExit(status)
        page = (Path(folder) / "report.html").read_text(encoding="utf-8")
        shutil.copytree(folder, ROOT / "reports" / "smol-1.7b", dirs_exist_ok=True)
    # The page is committed, so it names the build and not where it lay.
    (EXAMPLE / "report.html").write_text(page.replace(SERVER, Path(SERVER).name), encoding="utf-8")
    with opened(EXAMPLE / "report.html", width=960, height=1160) as (shown, _):
        shown.screenshot(path=EXAMPLE / "report.png")
