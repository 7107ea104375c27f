"""Two results folders, side by side."""

from pathlib import Path

from pytest_specdec.analysis.change.comparison import Folder, compared
from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.report.answers.compare import comparison_text, write_comparison
from pytest_specdec.store import LocalFiles, Store


def compare_folders(first: Path, second: Path, out: Path | None, detail: bool) -> str:
    def folder(path: Path) -> Folder:
        load = Store(LocalFiles(path)).run_loader()
        return Folder(str(path), read_summary(path).cells, load)

    comparison = compared(folder(first), folder(second))
    if out:
        write_comparison(comparison, Store(LocalFiles(out)))
    return comparison_text(comparison, detail)
