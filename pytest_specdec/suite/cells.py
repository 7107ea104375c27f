"""Expand a suite's axes into cells."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from typing import Literal

from pytest_specdec.errors import SuiteError
from pytest_specdec.suite.kinds import Kind, kind_named
from pytest_specdec.suite.schema import Campaign, Decoding, Drafter, Prompts, Suite, Target

CAMPAIGNS = ("final", "curves", "ksweep", "regression", "workload")
MAX_CELLS = 5000
_SWEEP_K = (5, 7, 10)
_LENGTH_BUCKETS = tuple(1024 * 2**power for power in range(6))


@dataclass(frozen=True)
class ModelRef:
    model: str
    quant: str | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a baseline and its cells have in common. Cells with equal setups form a group."""

    target: str
    model: ModelRef
    raw: bool
    args: tuple[str, ...]
    decoding: Decoding
    prompts: Prompts
    synthetic_seeds: int = 0
    concurrency: int | None = None
    input_length: int | None = None
    absent: str | None = None  # why none of the group runs

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.target, self.model.quant)))

    @property
    def block_size(self) -> int:
        """Prompts that one server takes in a row: one, or two for each concurrent user."""
        return 2 * self.concurrency if self.concurrency else 1


@dataclass(frozen=True, kw_only=True)
class Speculation:
    name: str
    kind: Kind
    model: ModelRef | None
    k: int | Literal["server"]
    p_min: float | Literal["server"]
    lookup: int | None
    args: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One target, quant, drafter and k in one campaign; or the baseline, with no drafter."""

    campaign: str
    setup: Setup
    speculation: Speculation | None = None
    experiment: str | None = None
    absent: str | None = None
    min_speedup: float | None = None
    min_alpha: float | None = None
    max_alpha_be: float | None = None

    @cached_property
    def id(self) -> str:
        spec, parts = self.speculation, [self.setup.name]
        if spec is None:
            parts.append("solo")
        else:
            parts += [spec.name, (spec.model and spec.model.quant) or "", f"k{spec.k}"]
            if spec.p_min:
                parts.append("pserver" if spec.p_min == "server" else f"p{spec.p_min:g}")
        return "-".join(filter(None, [*parts, self._workload_suffix()]))

    def _workload_suffix(self) -> str | None:
        if length := self.setup.input_length:
            return f"len{length}" if length % 1024 else f"len{length // 1024}k"
        return f"c{self.setup.concurrency}" if self.setup.concurrency else self.experiment

    @property
    def target(self) -> str:
        return self.setup.target

    @property
    def quant(self) -> str | None:
        return self.setup.model.quant

    @property
    def drafter(self) -> str | None:
        return self.speculation.name if self.speculation else None

    @property
    def k(self) -> int | Literal["server"] | None:
        return self.speculation.k if self.speculation else None

    @property
    def is_baseline(self) -> bool:
        return self.speculation is None

    @property
    def baseline(self) -> "Cell":
        setup = self.setup
        return Cell(
            campaign=self.campaign, setup=setup, experiment=self.experiment, absent=setup.absent
        )


def cells_of(suite: Suite, campaign: str) -> list[Cell]:
    """A campaign's cells, each baseline before the cells that are compared with it."""
    if campaign == "workload":
        cells = list(_workload_cells(suite))
    else:
        table = "final" if campaign == "regression" else campaign
        settings = getattr(suite, table)
        sweep = _SWEEP_K if campaign == "ksweep" else None
        cells = _chosen(suite, campaign, table, settings, settings.k or sweep)
    for cell_id, count in Counter(cell.id for cell in cells).items():
        if count > 1:
            raise SuiteError(
                f"duplicate cell id {cell_id}. Give each target and drafter its own name, "
                "and list each quant, k and p_min once."
            )
    return cells


def _chosen(
    suite: Suite,
    campaign: str,
    table: str,
    settings: Campaign,
    ks: tuple[int | Literal["server"], ...] | None,
) -> list[Cell]:
    every: list[Cell] = []
    for target in suite.target:
        for quant in target.quants or (None,):
            baseline = Cell(campaign=campaign, setup=_setup(suite, settings, target, quant))
            every.append(baseline)
            for drafter in target.drafter:
                if not drafter.target_quants or quant in drafter.target_quants:
                    for cell in _drafter_cells(baseline, drafter, ks or drafter.k):
                        every.append(cell)
                        if len(every) > MAX_CELLS:
                            raise SuiteError(f"over {MAX_CELLS} cells. Split the suite.")
    for pattern in (*settings.cells, *settings.skip):
        if not any(_matches(cell, (pattern,)) for cell in every):
            nearest = difflib.get_close_matches(pattern, [cell.id for cell in every], 1, cutoff=0)
            raise SuiteError(f"[{table}]: {pattern!r} matches no cell. Ids are like {nearest[0]}.")
    wanted = [_matches(c, settings.cells) and not _matches(c, settings.skip) for c in every]
    needed = {cell.setup for cell, keep in zip(every, wanted, strict=True) if keep}
    return [
        cell
        for cell, keep in zip(every, wanted, strict=True)
        if keep or (cell.is_baseline and cell.setup in needed)
    ]


def _matches(cell: Cell, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(cell.id, p) or fnmatchcase(cell.id, f"{p}-*") for p in patterns)


def _setup(suite: Suite, settings: Campaign, target: Target, quant: str | None) -> Setup:
    ctx = settings.ctx or target.ctx_by_quant.get(quant or "") or target.ctx or suite.decoding.ctx
    prompts = suite.prompts
    if own := settings.prompts:
        # Other sets start afresh; without them the campaign narrows the suite's prompts.
        narrowed = prompts.model_copy(update=own.model_dump(exclude_unset=True))
        prompts = own if "sets" in own.model_fields_set else narrowed
    return Setup(
        target=target.name,
        model=ModelRef(target.model, quant),
        raw=target.raw,
        args=suite.args + target.args,
        decoding=suite.decoding.model_copy(update={"ctx": ctx}),
        prompts=prompts,
    )


def _drafter_cells(
    baseline: Cell, drafter: Drafter, ks: tuple[int | Literal["server"], ...]
) -> Iterator[Cell]:
    for quant, p_min, k in product(drafter.quants or (None,), drafter.p_min, ks):
        speculation = Speculation(
            name=drafter.name,
            kind=kind_named(drafter.kind),
            model=ModelRef(drafter.model, quant) if drafter.model else None,
            k=k,
            p_min=p_min,
            lookup=drafter.lookup,
            args=drafter.args,
        )
        yield replace(
            baseline,
            speculation=speculation,
            absent=drafter.absent,
            min_speedup=drafter.min_speedup,
            min_alpha=drafter.min_alpha,
            max_alpha_be=drafter.max_alpha_be,
        )


def _workload_cells(suite: Suite) -> Iterator[Cell]:
    settings = suite.workload
    for experiment in settings.experiments:
        ks = settings.k
        if experiment == "concurrency":
            ks = settings.concurrency_k or ks
        chosen = _chosen(suite, "workload", "workload", settings, ks)
        cells = [replace(cell, experiment=experiment) for cell in chosen]
        if experiment == "synthetic":
            for cell in cells:
                yield replace(cell, setup=replace(cell.setup, synthetic_seeds=settings.seeds))
        elif experiment == "concurrency":
            for users, cell in product(settings.concurrency, cells):
                yield replace(cell, setup=replace(cell.setup, concurrency=users))
        elif experiment == "length":
            for length, cell in product(settings.lengths or _LENGTH_BUCKETS, cells):
                yield _at_length(cell, length, asked_for=bool(settings.lengths))
        else:
            yield from cells


def _at_length(cell: Cell, length: int, asked_for: bool) -> Cell:
    decoding = cell.setup.decoding
    needed = length + decoding.max_tokens
    absent = None
    if not asked_for and needed > decoding.ctx:
        absent = (
            f"{length} tokens and a reply need more than the suite's context of {decoding.ctx}. "
            "List the bucket in [workload] lengths to run it."
        )
    decoding = decoding.model_copy(update={"ctx": needed})
    setup = replace(cell.setup, decoding=decoding, input_length=length, absent=absent)
    return replace(cell, setup=setup, absent=absent or cell.absent)


def with_baselines(cells: Iterable[Cell]) -> list[Cell]:
    return list(dict.fromkeys(own for cell in cells for own in (cell.baseline, cell)))
