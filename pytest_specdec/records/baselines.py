"""What a gate keeps: its rule, a stored baseline, and its history."""

from dataclasses import dataclass, field

from pytest_specdec.records.runs import RunConfig


@dataclass(frozen=True, kw_only=True)
class GateRule:
    tolerance: float = 0.05
    max_launches: int = 10
    sequential: bool = True  # False gives figures over all launches, and no verdict from them
    cells: int = 1  # in the whole gate, which the error rate is shared between


@dataclass(frozen=True)
class StoredReply:
    """A reply that a later build should still give."""

    ids: str  # separated by spaces, which keeps a committed baseline short
    stop: str
    parts: dict[str, str] = field(default_factory=dict)  # a digest of each of `Reply.parts`

    @property
    def tokens(self) -> list[int]:
        return [int(token) for token in self.ids.split()]


@dataclass(frozen=True, kw_only=True)
class StoredCell:
    """The little that a later gate needs of a cell."""

    id: str
    config: RunConfig
    lossless: str | None
    tok_per_s: float | None
    # Prompt content digest -> tokens per round, speedup.
    prompts: dict[str, tuple[float, float]]
    variance: float  # of the mean log speedup, from timing alone
    launches: int
    alpha: float | None = None
    prefill: dict[str, float] = field(default_factory=dict)  # by content, over the baseline's
    replies: dict[str, StoredReply] = field(default_factory=dict)  # a baseline's, by content


@dataclass(frozen=True)
class StoredBaseline:
    cells: list[StoredCell]
    dropped: list[str] = field(default_factory=list)  # ids that the gated suite lacks

    def cell(self, name: str) -> StoredCell | None:
        return next((cell for cell in self.cells if cell.id == name), None)


@dataclass(frozen=True, kw_only=True)
class GatePoint:
    """One cell of one gate run, in the history. `change` and `se` are in log speed."""

    session: str
    date: str
    cell: str
    old: str
    new: str
    build: str
    verdict: str
    change: float
    se: float
    df: float
    suite: str | None = None
