"""Take the cells out of a folder's reports that a new run has made out of date."""

from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.job import Job
from pytest_specdec.plan.entries import definitions
from pytest_specdec.records import Entry, RunConfig
from pytest_specdec.store import Index
from pytest_specdec.store.folder import entry_file
from pytest_specdec.suite import Cell
from pytest_specdec.suite.grid import all_cells


def drop_outdated(job: Job) -> bool:
    """False if the run got to no cell at all."""
    index = Index(job.store)
    found = index.read()
    ours = [entry for entry in found.values() if entry and entry.session == job.options.session]
    older = {name: entry for name, entry in found.items() if entry not in ours}
    if not (ours and older):
        return bool(ours)
    campaigns = {entry.campaign for entry in ours}
    builds = {config.build_id for entry in ours if (config := job.store.config(entry.run))}
    anew = {name for name in campaigns if name not in CAMPAIGNS or not CAMPAIGNS[name].is_kept}
    current = {
        entry_file(cell.campaign, cell.id, side): cell
        for cell in all_cells(job.suite)
        for side in ("new", "old")
        if cell.campaign not in anew
    }

    def is_outdated(entry: Entry, cell: Cell) -> bool:
        config = job.store.config(entry.run)
        other_build = config and entry.campaign in campaigns and config.build_id not in builds
        changed = entry.definition not in definitions(job.suite, cell)
        return bool(changed or other_build or (config and _has_other_files(job, cell, config)))

    for name, entry in older.items():
        if name not in current or (entry and is_outdated(entry, current[name])):
            index.remove(name)
    return True


def _has_other_files(job: Job, cell: Cell, config: RunConfig) -> bool:
    try:
        here = job.planner.prepares.check_files(cell)
    except SpecdecError:  # a deleted model doesn't make its results wrong
        return False
    return here not in (None, [file.sha256 for file in (*config.target, *config.draft)])
