"""Real replies, with who wrote each token."""

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.records import Record
from pytest_specdec.records.replies import GREEDY
from pytest_specdec.suite.kinds import kind_named

_CELLS, _TOKENS = 3, 320
Author = Literal["drafted", "target", "rejected"]  # the last is the target's, in place of a draft


@dataclass(frozen=True)
class Coloured:
    cell: str
    prompt: str
    remark: str
    spans: list[tuple[Author, str]]


def coloured_replies(cells: list[CellResult]) -> list[Coloured]:
    return [_coloured(cell, record) for cell in cells[:_CELLS] for record in cell.shown]


def authors(record: Record) -> list[Author]:
    found: list[Author] = ["target"]
    for drafted, accepted in zip(record.drafted, record.accepted, strict=True):
        found += ["drafted"] * accepted
        found.append("rejected" if accepted < drafted else "target")
    return found


def _coloured(cell: CellResult, record: Record) -> Coloured:
    pieces = (record.text[start:end] for start, end in pairwise([0, *record.token_ends[:_TOKENS]]))
    tokens = groupby(zip(authors(record), pieces, strict=False), lambda token: token[0])
    remark = f"{record.tokens_per_round:.1f} tokens a round"
    if record.variant == GREEDY:
        remark += ", asked again at temperature 0"
        if kind_named(str(cell.entry.kind)).remembers:
            remark += ", which flatters a drafter that remembers"
    spans = [(author, "".join(text for _, text in own)) for author, own in tokens]
    return Coloured(cell.id, record.source, remark, spans)
