"""Results as tidy pandas frames."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.stored import pairs_of
from pytest_specdec.records.pairs import LoadRun, Pair
from pytest_specdec.report.exports.documents import cell_document

_NESTED = (
    "losslessness",
    "scope",
    "health",
    "by_depth",
    "by_users",
    "traffic",
    "thresholds",
    "by_domain",
    "published",
    "vary",
)
_AXES = ("campaign", "run", "target", "quant", "drafter", "kind", "draft_quant", "k", "p_min")
_OF_PROMPT = ("prompt", "domain", "variant", "launch")
# A column -> a record's attribute. Each comes again for the baseline.
_OF_REPLY = {
    "tok_per_s": "tok_per_s",
    "tokens": "token_count",
    "ttft_ms": "prompt_ms",
    "decode_ms": "predicted_ms",
    "text": "text",
}
_OF_DRAFTS = ("prompt_n", "rounds", "tokens_per_round", "draft_n", "draft_n_accepted", "stop")


def cells_frame(cells: list[CellResult]) -> pd.DataFrame:
    def row(cell: CellResult) -> Iterator[tuple[str, Any]]:
        yield from {"cell": cell.id, **cell.entry.flags}.items()
        for name, value in cell_document(cell).items():
            if name.endswith(("_ci", "_ci_study")) and "position" not in name:
                ends = (name.replace("_ci", end) for end in ("_low", "_high"))
                yield from zip(ends, value or (np.nan, np.nan), strict=True)
            elif name not in _NESTED:
                yield name, value

    return pd.DataFrame([dict(row(cell)) for cell in cells])


def replies_frame(cells: list[CellResult], load: LoadRun) -> pd.DataFrame:
    rows = [
        {
            "cell": cell.id,
            **{name: getattr(cell.entry, name) for name in _AXES},
            **cell.entry.flags,
            **{name: getattr(record, name) for name in (*_OF_PROMPT, *_OF_DRAFTS)},
            **{name: getattr(record, field) for name, field in _OF_REPLY.items()},
            **{f"baseline_{name}": getattr(base, field) for name, field in _OF_REPLY.items()},
            "same_tokens": record.tokens == base.tokens,
        }
        for cell, pairs in _replies(cells, load)
        for record, base in pairs
    ]
    paired = [*_OF_REPLY, *(f"baseline_{name}" for name in _OF_REPLY), "same_tokens"]
    frame = pd.DataFrame(
        rows, columns=None if rows else ["cell", *_AXES, *_OF_PROMPT, *_OF_DRAFTS, *paired]
    )
    return frame.assign(
        speedup=frame["tok_per_s"] / frame["baseline_tok_per_s"],
        alpha=frame["draft_n_accepted"] / frame["draft_n"].where(frame["draft_n"] > 0),
    )


def rounds_frame(cells: list[CellResult], load: LoadRun) -> pd.DataFrame:
    """It can have millions of rows, so it uses categoricals and int32."""
    replies, counts = [], {"drafted": [np.zeros(0, np.int32)], "accepted": [np.zeros(0, np.int32)]}
    for cell, pairs in _replies(cells, load):
        replies += [(cell.id, cell.entry.run, r.prompt, len(r.drafted)) for r, _ in pairs]
        for name, parts in counts.items():
            parts.append(np.fromiter(chain(*(getattr(r, name) for r, _ in pairs)), np.int32))
    names = pd.DataFrame(replies, columns=["cell", "run", "prompt", "rounds"])
    sizes = names.pop("rounds").to_numpy(np.int32)
    columns = {name: pd.Categorical(names[name]).repeat(sizes) for name in names}
    first = np.repeat(sizes.cumsum(dtype=np.int32) - sizes, sizes)
    number = np.arange(1, len(first) + 1, dtype=np.int32) - first
    drafts = {name: np.concatenate(parts) for name, parts in counts.items()}
    return pd.DataFrame({**columns, "round": number, **drafts}, copy=False)


def _replies(cells: list[CellResult], load: LoadRun) -> Iterator[tuple[CellResult, list[Pair]]]:
    """Campaigns can share a run, whose replies count once, under the first."""
    seen = set()
    for cell in cells:
        if cell.status == "ok" and cell.entry.run not in seen:
            seen.add(cell.entry.run)
            yield cell, pairs_of(cell, load)
