"""From a results folder to its summary and reports. No server is started."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.change.two_folders import Folder, compared
from pytest_specdec.analysis.summary import GateResult, Summary, summarise
from pytest_specdec.campaigns import showing
from pytest_specdec.errors import INTERRUPTED, NOTHING_KNOWN, StoreError
from pytest_specdec.jobs.baselines import AGAINST
from pytest_specdec.jobs.job import Job, Options, open_job
from pytest_specdec.jobs.outdated import drop_outdated
from pytest_specdec.records import Asked, GatePoint, StoredBaseline
from pytest_specdec.report.exports.ci import tell_github
from pytest_specdec.report.printout import comparison_text, terminal_report
from pytest_specdec.report.writing import write_comparison, write_reports
from pytest_specdec.screen import Terminal
from pytest_specdec.shell import short_path
from pytest_specdec.store import Index, LocalFiles, Store
from pytest_specdec.store.folder import damaged
from pytest_specdec.store.migration import migrated_asked
from pytest_specdec.suite import Suite

HISTORY, _ASKED = "history.jsonl", "cells/asked.jsonl"


def read_summary(folder: Path) -> Summary:
    """Writes nothing."""
    if not folder.is_dir():
        raise StoreError(f"There is no folder {folder}. Give the one that a run wrote to.")
    store = Store(LocalFiles(folder))
    entries = Index(store).entries()
    if not entries:
        raise StoreError(f"{folder} holds no results. Give the folder that a run wrote to.")
    stored = store.load(AGAINST, StoredBaseline)
    if {entry.side for entry in entries if entry.gate} == {"new"} and stored is None:
        raise damaged(AGAINST)
    asked = {own.session: migrated_asked(own) for own in store.read_lines(_ASKED, Asked)[0]}
    return replace(summarise(entries, store.needed_run, stored), asked=asked)


def publish(folder: Path, history: Path | None = None) -> Summary:
    """Writes every report. A finished gate joins the history, once."""
    summary = read_summary(folder)
    if summary.gate:
        points = _history(summary.gate, summary.suite, history or folder / HISTORY, not history)
        summary = replace(summary, gate=summary.gate.with_history(points))
    write_reports(summary, Store(LocalFiles(folder)))
    return summary


def _history(gate: GateResult, suite: str, path: Path, private: bool) -> list[GatePoint]:
    """Suites may share the file, and have cells of the same id."""
    store = Store(LocalFiles(path.parent, private))
    points = [p for p in store.read_lines(path.name, GatePoint)[0] if p.suite in (None, suite)]
    old, new = gate.old, gate.new
    if not (gate.finished and old and new) or any(p.session == new.session for p in points):
        return points
    for cell in gate.cells:
        if cell.change is not None and cell.se is not None and cell.df is not None:
            point = GatePoint(
                session=new.session,
                date=new.date,
                suite=suite,
                cell=cell.id,
                old=old.build_id,
                new=new.build_id,
                build=new.build,
                verdict=cell.verdict,
                change=math.log1p(cell.change),
                se=cell.se,
                df=cell.df,
            )
            store.append_line(path.name, point)
            points.append(point)
    return points


def publish_run(job: Job) -> Summary | None:
    """None if the run got to no cell at all."""
    if not drop_outdated(job):
        return None
    options, folder = job.options, job.options.folder_for(job.suite)
    typed = folder.relative_to(options.root) if folder.is_relative_to(options.root) else folder
    budget = options.budget or (job.suite.gate.budget if options.against else None)
    asked = replace(
        options.asked, budget=budget, folder=short_path(str(typed)), session=options.session
    )
    job.store.append_line(_ASKED, asked)
    return publish(folder, options.history and options.root / options.history)


def conclude_run(suite: Suite, options: Options) -> tuple[Summary | None, str | None]:
    """Publish after a run. Returns the summary of this run's cells, and what to print."""
    folder = options.folder_for(suite)
    if not (summary := publish_run(Job(suite, options, Store(LocalFiles(folder)), Terminal()))):
        return None, None
    cells = [cell for cell in summary.cells if cell.entry.session == options.session]
    alerts = tell_github(summary, cells, any(c.entry.campaign in showing("gate") for c in cells))
    text = "\n".join([terminal_report(summary, cells, folder, options.detail), *alerts])
    return replace(summary, cells=cells), text


def measure_and_conclude(
    suite: Suite, options: Options, work: Callable[[Job], None]
) -> tuple[Summary | None, str, int]:
    """With what to print, and the exit status. After Ctrl-C, that is of what is known."""
    status = 0
    with open_job(suite, options) as job:
        try:
            work(job)
        except KeyboardInterrupt:
            status = INTERRUPTED
        job.screen.status("specdec: writing the report")
        summary, text = conclude_run(suite, options)
    if not (summary and text) or all(cell.entry.state == "unfinished" for cell in summary.cells):
        return None, NOTHING_KNOWN, INTERRUPTED
    return summary, text, summary.outcome.exit_status() or status


def republish(folder: Path, history: Path | None, detail: bool) -> str:
    """Rebuilds every report of a folder. Returns what to print."""
    if not folder.is_dir():
        raise StoreError(f"There is no folder {folder}. Give the one that a run wrote to.")
    with LocalFiles(folder).locked():
        summary = publish(folder, history)
    return terminal_report(summary, summary.cells, folder, detail)


def compare_folders(first: Path, second: Path, out: Path | None, detail: bool) -> str:
    def folder(path: Path) -> Folder:
        load = Store(LocalFiles(path)).run_loader()
        return Folder(str(path), read_summary(path).cells, load)

    comparison = compared(folder(first), folder(second))
    if out:
        write_comparison(comparison, Store(LocalFiles(out)))
    return comparison_text(comparison, detail)
