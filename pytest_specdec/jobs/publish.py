"""From a results folder to its summary and reports. No server is needed."""

import math
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.summary import GateResult, Summary, summarise
from pytest_specdec.campaigns import showing
from pytest_specdec.errors import StoreError
from pytest_specdec.jobs.baselines import AGAINST
from pytest_specdec.jobs.job import Job
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.outdated import drop_outdated
from pytest_specdec.measure.progress import Terminal
from pytest_specdec.records import Asked, GatePoint, StoredBaseline
from pytest_specdec.report.exports.ci import tell_github
from pytest_specdec.report.printout import terminal_report
from pytest_specdec.report.writing import write_reports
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


def save_asked(suite: Suite, options: Options) -> None:
    folder = options.folder_for(suite)
    typed = folder.relative_to(options.root) if folder.is_relative_to(options.root) else folder
    budget = options.budget or (suite.gate.budget if options.against else None)
    asked = replace(
        options.asked, budget=budget, folder=short_path(str(typed)), session=options.session
    )
    Store(LocalFiles(folder)).append_line(_ASKED, asked)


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


def conclude_run(suite: Suite, options: Options) -> tuple[Summary | None, str | None]:
    """Publish after a run. Returns the summary of this run's cells, and what to print."""
    folder = options.folder_for(suite)
    if not drop_outdated(Job(suite, options, Store(LocalFiles(folder)), Terminal())):
        return None, None
    save_asked(suite, options)
    summary = publish(folder, options.history and options.root / options.history)
    cells = [cell for cell in summary.cells if cell.entry.session == options.session]
    alerts = tell_github(summary, cells, any(c.entry.campaign in showing("gate") for c in cells))
    text = "\n".join([terminal_report(summary, cells, folder, options.detail), *alerts])
    return replace(summary, cells=cells), text
