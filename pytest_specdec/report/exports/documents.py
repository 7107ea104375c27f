"""summary.json and gate.json: the names in them are public."""

from dataclasses import fields, replace
from typing import Any

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.two_commands import TwoCommands
from pytest_specdec.analysis.session.saving import Saving
from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.analysis.summary import GateResult, Summary
from pytest_specdec.report.answers.warnings import notes_for, warnings_for
from pytest_specdec.store import FORMAT
from pytest_specdec.store.folder import plain

_AXES = ("id", "campaign", "target", "quant", "drafter", "kind", "draft_quant", "k", "p_min")
_CONDITIONS = ("ctx", "experiment", "concurrency", "input_length", "precision", "reused", "run")
_FROM_RESULT = (
    "status",
    "reason",
    "findings",
    "k_effective",
    "predicted",
    "probes",
    "excluded",
    "tokens_saved",
    "sampled",
    "cached_share",
    "loops",
    "without_loops",
)
_OF_TRAFFIC = (
    "depth",
    "depth_reached",
    "extrapolated",
    "reply_tokens",
    "lengths_are_floors",
    "by_recording",
    "prefill_share",
    "prefill_time_saved",
    "decode_time_saved",
    "tok_per_s",
    "baseline_tok_per_s",
)
_WORKLOADS = ("synthetic", "subsets", "serving", "modelled", "versus")


def cell_document(cell: CellResult) -> dict[str, Any]:
    whole = plain(replace(cell, shown=[], session=None, entry=replace(cell.entry, traffic=[])))
    lossless = whole["losslessness"]
    if lossless:
        lossless["worst"] = next(iter(lossless.pop("cases")), None)
    is_probed = cell.entry.campaign == "health" and cell.entry.drafter
    return {
        **{key: whole["entry"][key] for key in (*_AXES, *_CONDITIONS)},
        **{key: whole[key] for key in _FROM_RESULT},
        "vary": cell.entry.flags,
        "timing": cell.timing,
        "disagreement": cell.disagreement,
        "date": cell.config.date if cell.config else None,
        **{field.name: whole[field.name] for field in fields(Figures)},
        "traffic_time_saved": cell.traffic_time_saved,
        "traffic_time_saved_ci": cell.traffic_time_saved_ci,
        "by_depth": [plain(point) for point in cell.by_depth],
        "by_users": [plain(point) for point in cell.by_users],
        "traffic": cell.session and _traffic(cell.session),
        "lossless": cell.lossless,
        "losslessness": lossless,
        "scope": whole["scope"],
        "health": plain(cell.health) if is_probed else None,
        "thresholds": whole["checks"],
        **whole["telemetry"],
        "by_domain": whole["by_domain"],
        "published": cell.entry.published or None,
        **{key: whole[key] for key in _WORKLOADS if whole[key]},
        **({"selection": whole["entry"]["selection"]} if cell.entry.selection else {}),
    }


def _traffic(session: Saving) -> dict[str, Any]:
    by_domain = {name: plain(part) for name, part in session.by_domain.items()}
    return {key: getattr(session, key) for key in _OF_TRAFFIC} | {"by_domain": by_domain}


def summary_document(summary: Summary) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "suite": summary.suite,
        "outcome": summary.outcome,
        "generated_tokens": summary.generated_tokens,
        "tokens_saved": summary.tokens_saved,
        "warnings": warnings_for(summary.cells),
        "notes": notes_for(summary.cells),
        "cells": [cell_document(cell) for cell in summary.cells],
    }


def gate_document(gate: GateResult) -> dict[str, Any]:
    cells = [plain(cell) for cell in gate.cells]
    return {
        "format": FORMAT,
        "old": gate.old.build if gate.old else None,
        "new": gate.new.build if gate.new else None,
        "outcome": gate.outcome,
        "stored": gate.stored,
        "tolerance": gate.tolerance,
        "changed_defaults": {
            name: {"old": old, "new": new} for name, (old, new) in gate.changed_defaults.items()
        },
        "drift": [plain(drift) for drift in gate.drift],
        "cells": [
            {key: value for key, value in cell.items() if key not in ("open", "name")}
            for cell in cells
        ],
    }


def versus_document(both: TwoCommands) -> dict[str, Any]:
    def side(cell: CellResult) -> dict[str, Any]:
        return {
            "command": cell.config.to_paste if cell.config else None,
            "status": cell.status,
            "reason": cell.reason,
            "tok_per_s": cell.tok_per_s,
            "peak_ram_mib": cell.telemetry.peak_ram_mib,
            "peak_vram_mib": cell.telemetry.peak_vram_mib,
        }

    second = both.second
    return {
        "format": FORMAT,
        "differences": both.differences,
        "time_saved": both.second.figures.time_saved,
        "time_saved_ci": both.second.figures.time_saved_ci,
        "by_depth": [plain(point) for point in second.by_depth],
        "by_users": [plain(point) for point in second.by_users],
        "output": second.lossless,
        "output_reason": second.losslessness.reason if second.losslessness else None,
        "first": side(both.first),
        "second": side(second),
    }
