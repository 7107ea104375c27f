"""From a results folder to its summary and reports. No server is needed."""

import math
from dataclasses import replace
from pathlib import Path

from pytest_specdec.analysis.summary import GateResult, Summary, summarise
from pytest_specdec.errors import StoreError
from pytest_specdec.jobs.baselines import AGAINST
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.workbench import definition
from pytest_specdec.records import Entry, GatePoint, StoredBaseline
from pytest_specdec.report.ci import tell_github
from pytest_specdec.report.terminal import terminal_report
from pytest_specdec.report.writing import write_reports
from pytest_specdec.store import LocalFiles, Store
from pytest_specdec.suite import CAMPAIGNS, Suite, cells_of

HISTORY = "history.jsonl"
_ALWAYS_ANEW = ("regression", "search", "tune")


def drop_outdated(store: Store, suite: Suite, session: str) -> bool:
    """Take cells that this run has superseded out of the index. Their records stay.

    False if the run got to no cell at all.
    """

    def build_of(entry: Entry) -> str | None:
        config = store.config(entry.run)
        return config.build_id if config else None

    entries = store.entries()
    ours = [entry for entry in entries if entry.session == session]
    campaigns, builds = {entry.campaign for entry in ours}, {build_of(entry) for entry in ours}
    older = [entry for entry in entries if entry.session != session] if ours else []
    cells = (cell for campaign in CAMPAIGNS for cell in cells_of(suite, campaign)) if older else ()
    current = {definition(suite, cell) for cell in cells}
    for entry in older:
        other_build = entry.campaign in _ALWAYS_ANEW or build_of(entry) not in {None, *builds}
        if entry.definition not in current or (entry.campaign in campaigns and other_build):
            store.remove_entry(entry)
    return bool(ours)


def publish(folder: Path, history: Path | None = None) -> Summary:
    """Writes every report. A finished gate joins the history, once."""
    store = Store(LocalFiles(folder))
    entries = store.entries()
    if not entries:
        raise StoreError(f"{folder} holds no results. Give the folder that a run wrote to.")
    summary = summarise(entries, store.run, store.load(AGAINST, StoredBaseline))
    if summary.gate:
        finished = all(e.state != "unfinished" for e in entries if e.campaign == "regression")
        points = _history(summary.gate, history or folder / HISTORY, finished)
        summary = replace(summary, gate=summary.gate.with_history(points))
    write_reports(summary, store)
    return summary


def _history(gate: GateResult, path: Path, finished: bool) -> list[GatePoint]:
    store = Store(LocalFiles(path.parent))
    points, _ = store.read_lines(path.name, GatePoint)
    old, new = gate.old, gate.new
    if not (finished and old and new) or any(point.session == new.session for point in points):
        return points
    for cell in gate.cells:
        if cell.change is not None and cell.se is not None and cell.df is not None:
            point = GatePoint(
                session=new.session,
                date=new.date,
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
    """Publish after a run. Returns the summary, and what to print of this run's cells."""
    folder = options.folder_for(suite)
    if not drop_outdated(Store(LocalFiles(folder)), suite, options.session):
        return None, None
    summary = publish(folder, options.history and options.root / options.history)
    cells = [cell for cell in summary.cells if cell.entry.session == options.session]
    alerts = tell_github(summary, cells, any(c.entry.campaign == "regression" for c in cells))
    return summary, "\n".join([terminal_report(summary, cells, folder), *alerts])
