"""Measure from Python, and get results as pandas frames. docs/python.md lists the columns."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from pytest_specdec.errors import SpecdecError, SuiteError, disk_trouble_explained
from pytest_specdec.jobs.job import Options, open_job
from pytest_specdec.jobs.publish import conclude_run, read_summary
from pytest_specdec.jobs.selected_cells import measure_all
from pytest_specdec.report.exports import frames
from pytest_specdec.store import LocalFiles, Store
from pytest_specdec.suite import cells_of
from pytest_specdec.suite.files import suite_or_default
from pytest_specdec.suite.grid import matching
from pytest_specdec.suite.schema import seconds

__all__ = ["Results", "SpecdecError", "load", "run"]
_Path = str | os.PathLike[str]


class Results:
    """The current cells of one results folder. Each frame is built on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._summary = read_summary(folder)
        self._load = Store(LocalFiles(self.folder)).run_loader()

    def __repr__(self) -> str:
        return f"<Results of {self._summary.suite!r}: {len(self._summary.cells)} cells>"

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell of each campaign."""
        return frames.cells_frame(self._summary.cells)

    @cached_property
    def replies(self) -> pd.DataFrame:
        """A row for each reply that counts, beside its baseline's."""
        return frames.replies_frame(self._summary.cells, self._load)

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each decode pass of those replies."""
        return frames.rounds_frame(self._summary.cells, self._load)


def load(folder: _Path) -> Results:
    """Open a results folder, and change nothing in it. Raises SpecdecError."""
    return Results(Path(folder).expanduser())


def run(
    suite: _Path | None = None,
    campaigns: str | Sequence[str] = "final",
    *,
    cells: str | Sequence[str] = (),
    server: _Path | None = None,
    out: _Path | None = None,
    fresh: bool = False,
    precision: float | None = None,
    against: _Path | None = None,
    budget: str | float | None = None,
    data_dir: _Path | None = None,
) -> Results:
    """Measure as `pytest bench_cases` does. The keywords are its --specdec options.

    `cells` keeps the ids that hold one of its words. Raises SpecdecError for bad input; a cell
    that fails or is lossy is a row, and no error.
    """
    settings = suite_or_default((suite and os.fspath(suite)) or None, Path.cwd())
    try:
        allowed = seconds(budget)
    except ValueError as error:
        raise SuiteError(f"budget: {error}.") from error
    options = Options(
        server=os.fspath(server) if server else None,
        out=Path(out) if out else None,
        fresh=fresh,
        precision=precision,
        against=os.fspath(against) if against else None,
        budget=allowed,
        data_dir=Path(data_dir) if data_dir else None,
    )
    every = [cell for campaign in _several(campaigns) for cell in cells_of(settings, campaign)]
    with disk_trouble_explained(), open_job(settings, options) as job:
        measure_all(matching(every, _several(cells)), job, announce=True)
        conclude_run(settings, options)
    return load(options.folder_for(settings))


def _several(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
