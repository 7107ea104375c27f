"""The gate and the speedups, for CI systems."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome, outcome_of
from pytest_specdec.analysis.summary import GateResult, Summary
from pytest_specdec.report.answers.cells import cell_sentence, finding_sentences
from pytest_specdec.report.answers.gate import (
    drift_sentence,
    gate_cautions,
    gate_headline,
    gate_lines,
    gate_sentence,
    gate_table,
    tally,
)
from pytest_specdec.report.tables.study import overview
from pytest_specdec.report.tables.table import as_markdown, estimate, markdown_list, markdown_text
from pytest_specdec.shell import inert

_MARKER = "<!-- pytest-specdec -->"  # lets a workflow find its earlier comment
_COMMENT_LIMIT = 60_000  # GitHub's is 65,536 characters


def of_new_build(summary: Summary) -> Summary:
    """Without the cells that earlier runs measured on another build, in a gate's folder."""
    if not summary.gate:
        return summary
    new = summary.gate.new

    def is_new(cell: CellResult) -> bool:
        on_new_build = new and cell.config and cell.config.build_id == new.build_id
        return bool(cell.entry.gate or on_new_build)

    sessions = {cell.entry.session for cell in summary.cells if is_new(cell)}
    return replace(summary, cells=[c for c in summary.cells if c.entry.session in sessions])


def comment(gate: GateResult | None, others: list[CellResult]) -> str:
    """`others` are the cells of other campaigns."""
    lines = [text + own.to_see for own, text in finding_sentences(others).items()]
    tables = []
    if gate:
        lines = [*gate_lines(gate), *gate_cautions(gate), *lines]
        tables.append(gate_table(gate).without("old tok/s", "new tok/s", "launches"))
    if others:
        lines += [cell_sentence(cell) for cell in others if not cell.is_baseline]
        tables.append(overview("", others))
    title = tally(gate) if gate else others[0].entry.suite
    lines = [gate_headline(gate), *lines] if gate else lines
    parts = [
        f"{_MARKER}\n### Speculative decoding: {markdown_text(title)}",
        markdown_list(dict.fromkeys(lines)),
        *map(as_markdown, tables),
    ]
    text = "\n\n".join(filter(None, parts))
    if len(text) > _COMMENT_LIMIT:
        text = text[:_COMMENT_LIMIT].rpartition("\n")[0] + "\n\nThe rest is in report.md.\n"
    return text


def tell_github(summary: Summary, cells: list[CellResult], gated: bool) -> list[str]:
    """Adds to the job's summary, and returns the annotations to print."""
    gate = summary.gate if gated else None
    others, problems = [cell for cell in cells if not cell.entry.gate], []
    if (path := os.environ.get("GITHUB_STEP_SUMMARY")) and (gate or others):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(comment(gate, others) + "\n")
        except OSError as error:
            problems.append(
                f"Warning: GITHUB_STEP_SUMMARY can't be written ({error.strerror}). "
                "Its text is in ci/comment.md."
            )
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return problems
    broken = [
        cell for cell in others if cell.status == "failed" or outcome_of(cell) is Outcome.LOSSY
    ]
    alerts = [("error", cell_sentence(cell)) for cell in broken]
    for cell in others:
        alerts += [("error" if f.fails else "warning", f"{cell.id}, {f}") for f in cell.findings]
    if gate:
        alerts += [
            (
                "warning" if gate_outcome(own).is_undecided else "error",
                gate_sentence(own),
            )
            for own in gate.cells
            if gate_outcome(own) is not Outcome.ANSWERED
        ]
        alerts += [("warning", drift_sentence(drift)) for drift in gate.drift]
    escapes = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
    lines = [f"::{level} title=specdec::{inert(text).translate(escapes)}" for level, text in alerts]
    return problems + lines


def _series(summary: Summary) -> list[tuple[str, str, float, Any]]:
    """Name, measure, value and interval. Bigger is better in all."""
    series = []
    for cell in summary.cells:
        name = f"{cell.entry.campaign}/{cell.id}"
        measures = [("tok/s", cell.tok_per_s, None)]
        if not cell.is_baseline:
            measures += [("tokens per round", cell.tokens_per_round, None)]
        series += [(name, "speedup", cell.speedup, cell.speedup_ci)] if cell.speedup else []
        series += [(name, measure, value, ci) for measure, value, ci in measures if value]
    return series


def github_action_benchmark(summary: Summary) -> list[dict[str, Any]]:
    """For its `customBiggerIsBetter` tool."""
    return [
        {"name": f"{name} {measure}", "unit": measure.replace("speedup", "x"), "value": value}
        | ({"range": f"± {(ci[1] - ci[0]) / 2:.3f}", "extra": estimate(value, ci)} if ci else {})
        for name, measure, value, ci in _series(summary)
    ]


def bencher(summary: Summary) -> dict[str, dict[str, dict[str, float]]]:
    """The Bencher Metric Format."""
    found: dict[str, dict[str, dict[str, float]]] = {}
    for name, measure, value, ci in _series(summary):
        bounds = {"lower_value": ci[0], "upper_value": ci[1]} if ci else {}
        slug = measure.replace("tok/s", "throughput").replace(" ", "-")
        found.setdefault(name, {})[slug] = {"value": value, **bounds}
    return found
