"""A workbench outside pytest, for the commands."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.measure.progress import Terminal
from pytest_specdec.store import LocalFiles, Store
from pytest_specdec.suite import Suite


@contextmanager
def open_workbench(suite: Suite, options: Options) -> Iterator[Workbench]:
    files = LocalFiles(options.folder_for(suite))
    with files.locked():
        bench = Workbench(suite, options, Store(files), Terminal())
        with closing(bench.pool):
            yield bench


@contextmanager
def scratch_workbench(suite: Suite, options: Options) -> Iterator[Workbench]:
    """For a job that keeps no results."""
    with (
        tempfile.TemporaryDirectory(prefix="specdec-") as folder,
        open_workbench(suite, replace(options, out=Path(folder))) as bench,
    ):
        yield bench
