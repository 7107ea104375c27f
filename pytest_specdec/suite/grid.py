"""Expand a suite's axes into cells. A new axis is one more factor here, and a field of Axes."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import Literal

from pytest_specdec.engine import EngineModule, engine_module
from pytest_specdec.errors import SuiteError
from pytest_specdec.suite.cells import Cell, ModelRef, Setup, Speculation, Varied, words_of
from pytest_specdec.suite.kinds import chain_of, kind_named
from pytest_specdec.suite.schema import Campaign, Drafter, Suite, Target

MAX_CELLS = 5000
Ks = tuple[int | Literal["server"], ...] | None


def grid(suite: Suite, campaign: str, table: str, ks: Ks) -> list[Cell]:
    """The cells that the suite's `table` chooses, each baseline before its own."""
    settings: Campaign = getattr(suite, table)
    every = list(islice(_every_cell(suite, campaign, settings, ks), MAX_CELLS + 1))
    if len(every) > MAX_CELLS:
        raise SuiteError(f"over {MAX_CELLS} cells. Split the suite.")
    for pattern in (*settings.cells, *settings.skip):
        if not any(_matches(cell, (pattern,)) for cell in every):
            nearest = difflib.get_close_matches(pattern, [cell.id for cell in every], 1, cutoff=0)
            raise SuiteError(f"[{table}]: {pattern!r} matches no cell. Ids are like {nearest[0]}.")
    groups: dict[Setup, list[Cell]] = {}
    for cell in every:
        if _matches(cell, settings.cells) and not _matches(cell, settings.skip):
            own = groups.setdefault(cell.setup, [cell.baseline])
            own += [] if cell.is_baseline else [cell]
    return [cell for group in groups.values() for cell in group]


def _matches(cell: Cell, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(cell.id, p) or fnmatchcase(cell.id, f"{p}-*") for p in patterns)


def _every_cell(suite: Suite, campaign: str, settings: Campaign, ks: Ks) -> Iterator[Cell]:
    engine = engine_module(suite.engine)
    for target in suite.target:
        for quant, varied in product(target.quants or (None,), _choices(target.vary)):
            setup = replace(_setup(suite, settings, target, quant), varied=varied)
            yield (baseline := Cell(campaign=campaign, setup=setup))
            for drafter in target.drafter:
                if not drafter.target_quants or quant in drafter.target_quants:
                    yield from _drafter_cells(baseline, drafter, ks, engine)


def _choices(vary: dict[str, tuple[str, ...]]) -> list[Varied]:
    rows = islice(product(*vary.values()), MAX_CELLS + 1)
    return [tuple(zip(vary, values, strict=True)) for values in rows]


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
    baseline: Cell, drafter: Drafter, ks: Ks, engine: EngineModule
) -> Iterator[Cell]:
    said, written = engine.meaning_of(drafter.args), drafter.model_fields_set
    kind = chain_of(map(kind_named, (drafter.kind, *said.kinds)))
    ks = ks or ((said.k,) if said.k and "k" not in written else drafter.k)
    p_mins = (said.p_min,) if said.p_min and "p_min" not in written else drafter.p_min
    for varied in _choices(drafter.vary):
        of_target = tuple(v for v in varied if engine.meaning_of([v[0]]).of_target)
        setup = baseline.setup
        setup = replace(setup, varied=setup.varied + of_target, matched=said.of_target)
        own = tuple(v for v in varied if v not in of_target)
        if engine.meaning_of(words_of(own)).kinds:
            raise SuiteError(f"{drafter.name} can't vary its kind. Write a drafter for each.")
        for quant, p_min, k in product(drafter.quants or (None,), p_mins, ks):
            yield replace(
                baseline,
                setup=setup,
                speculation=Speculation(
                    name=drafter.name,
                    kind=kind,
                    model=ModelRef(drafter.model, quant) if drafter.model else None,
                    k=k,
                    p_min=p_min,
                    lookup=drafter.lookup,
                    ngram_k=drafter.ngram_k,
                    args=said.rest,
                    varied=own,
                ),
                absent=drafter.absent,
                min_speedup=drafter.min_speedup,
                min_alpha=drafter.min_alpha,
                max_alpha_be=drafter.max_alpha_be,
            )
