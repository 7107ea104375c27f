"""The cells of the workload experiments."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from pytest_specdec.suite.cells import Cell
from pytest_specdec.suite.grid import grid
from pytest_specdec.suite.schema import Suite

_LENGTH_BUCKETS = tuple(1024 * 2**power for power in range(6))


def workload_cells(suite: Suite) -> Iterator[Cell]:
    settings = suite.workload
    for experiment in settings.experiments:
        ks = settings.k
        if experiment == "concurrency":
            ks = settings.concurrency_k or ks
        cells = [replace(c, experiment=experiment) for c in grid(suite, "workload", "workload", ks)]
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
