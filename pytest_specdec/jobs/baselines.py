"""A results folder as the old side of a gate, and the small file that stands in for one."""

import os
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.cell.from_runs import cell_result
from pytest_specdec.analysis.change.stored import stored_cell
from pytest_specdec.errors import StoreError
from pytest_specdec.machine.process import PORT
from pytest_specdec.records import StoredBaseline
from pytest_specdec.store import Index, LocalFiles, Store
from pytest_specdec.store.migration import migrated_config

BASELINE = "baseline.json"
AGAINST = "against.json"  # a gate's own copy of its stored baseline


def holds_results(path: Path) -> bool:
    marks = (BASELINE, "cells", "summary.json")
    is_there = any(os.path.exists(path / name) for name in marks)  # noqa: PTH110  (it may be a command)
    return is_there or (path.suffix == ".json" and PORT not in str(path))


def read_baseline(path: Path) -> StoredBaseline:
    file = _baseline_file(path)
    if file != path and not file.exists():
        return _baseline_of(path)
    if stored := Store(LocalFiles(file.parent)).load(file.name, StoredBaseline):
        cells = [replace(cell, config=migrated_config(cell.config)) for cell in stored.cells]
        return replace(stored, cells=cells)
    raise StoreError(f"{file} is damaged, or is not a baseline. Run `specdec baseline RESULTS`.")


def save_baseline(results: Path, destination: Path) -> Path:
    file = _baseline_file(destination)
    Store(LocalFiles(file.parent, private=False)).save(file.name, _baseline_of(results))
    return file


def _baseline_file(path: Path) -> Path:
    return path if path.suffix == ".json" else path / BASELINE


def _baseline_of(results: Path) -> StoredBaseline:
    """From the final campaign, or else from the new side of the last gate."""
    store = Store(LocalFiles(results))
    load = store.run_loader()
    entries = [entry for entry in Index(store).entries() if entry.side == "new"]
    for campaign in ("final", "regression"):
        cells = [cell_result(entry, load) for entry in entries if entry.campaign == campaign]
        if cell := next((cell for cell in cells if cell.is_incomplete), None):
            raise StoreError(f"{results} can't be a baseline. {cell.id} is {cell.reason}.")
        if stored := [stored_cell(cell, load) for cell in cells if cell.status == "ok"]:
            return StoredBaseline(stored)
    raise StoreError(
        f"{results} holds no finished cells of the final campaign. "
        "Run `pytest bench_cases -m final` into it first."
    )
