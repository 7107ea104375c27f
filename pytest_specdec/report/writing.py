"""Write everything that is derived from the records."""

import re

from pytest_specdec.abilities import Repeats
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.two_folders import TwoFolders
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.engine import at_temperature_0
from pytest_specdec.registry import engine_module
from pytest_specdec.report.answers.cells import WORST_CASE_SCRIPT
from pytest_specdec.report.answers.compare import compare_answer, compare_table
from pytest_specdec.report.answers.ranking import answers
from pytest_specdec.report.exports import ci
from pytest_specdec.report.exports.documents import gate_document, summary_document, versus_document
from pytest_specdec.report.page import Page, model_files
from pytest_specdec.report.render.html import as_html
from pytest_specdec.report.render.markdown import as_report
from pytest_specdec.report.render.share import as_share
from pytest_specdec.report.tables.table import as_csv, as_latex, as_markdown
from pytest_specdec.store import Store
from pytest_specdec.store.folder import plain

_DERIVED = re.compile(r"(tables|figures)/\w+\.\w+")
_TABLE_FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}


def write_reports(summary: Summary, store: Store) -> None:
    document = summary_document(summary)
    store.save_json("summary.json", document)
    store.save_json("model-hashes.json", {file.name: file.sha256 for file in model_files(summary)})
    _write_for_ci(ci.of_new_build(summary), store)
    if summary.gate:
        store.save_json("gate.json", gate_document(summary.gate))
    else:
        store.files.remove("gate.json")
    if summary.versus:
        store.save_json("versus.json", versus_document(summary.versus))
    else:
        store.files.remove("versus.json")
    for cell, figures in zip(summary.cells, document["cells"], strict=True):
        if cell.entry.run and cell.config:
            store.save_beside(cell.entry.run, "metrics.json", figures)
            store.save_beside(cell.entry.run, "vram.json", plain(cell.telemetry))
            _write_worst_case(cell, store)
    page = Page.of(summary)
    derived = {f"figures/{plot.name}.png": plot.png for plot in page.plots}
    for table in filter(None, [*page.tables, page.exclusions]):
        for suffix, render in _TABLE_FORMATS.items():
            derived[f"tables/{table.name}.{suffix}"] = render(table).encode()
    derived |= {"report.md": as_report(page).encode(), "report.html": as_html(page).encode()}
    latest = summary.of_the_latest_run
    for answer in answers(latest)[:1]:
        derived["share.md"] = as_share(latest, answer).encode()
    _replace_derived(store, derived)


def _write_for_ci(summary: Summary, store: Store) -> None:
    store.save_json("ci/github-action-benchmark.json", ci.github_action_benchmark(summary))
    store.save_json("ci/bencher.json", ci.bencher(summary))
    others = [cell for cell in summary.cells if not cell.entry.gate]
    store.files.write("ci/comment.md", ci.comment(summary.gate, others).encode())


def _replace_derived(store: Store, derived: dict[str, bytes]) -> None:
    """Our earlier tables and figures go when they no longer apply. A user's own files stay."""
    listing = ".derived"
    earlier = store.files.read(listing).decode(errors="replace").split()
    for name in {name for name in earlier if _DERIVED.fullmatch(name)} - derived.keys():
        store.files.remove(name)
    store.files.write(listing, "\n".join(derived).encode())
    for name, data in derived.items():
        store.files.write(name, data)


def _write_worst_case(cell: CellResult, store: Store) -> None:
    if not (cell.config and cell.losslessness and cell.losslessness.cases):
        return
    if isinstance(engine := engine_module(cell.config.engine), Repeats):
        run, position = str(cell.entry.run), cell.losslessness.cases[0].divergence.position
        prompt = cell.repeat_ids[: len(cell.repeat_ids) - position]
        request = at_temperature_0(prompt, cell.config)
        script = engine.script_of(cell.config, [request], "The reply that differed most.")
        store.files.write(store.path_beside(run, WORST_CASE_SCRIPT), script.encode())


def write_comparison(comparison: TwoFolders, store: Store) -> None:
    store.save("compare.json", comparison)
    answer = compare_answer(comparison)
    page = Page(
        title="Two runs side by side",
        answers=[answer],
        files=["compare.json"],
        tables=[compare_table(comparison)],
    )
    store.files.write("compare.html", as_html(page).encode())
