"""Expand a suite's axes into each campaign's cells.

A new axis is one more factor here, and a field of Axes.
"""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import Literal, Protocol, runtime_checkable

from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.errors import SuiteError
from pytest_specdec.kinds import UNKNOWN, chain_of, kind_named
from pytest_specdec.registry import engine_module
from pytest_specdec.suite.cells import (
    Cell,
    ModelRef,
    Sending,
    Setup,
    Source,
    Speculation,
    Varied,
    words_of,
)
from pytest_specdec.suite.schema import OWN, CampaignTable, Drafter, Prompts, Suite, Target

MAX_CELLS = 5000
SHIPPED_TRAFFIC = "agent"
SAMPLING = ("temperature", "top_k", "top_p", "seed")
_AS_TYPED = Speculation(
    name=OWN,
    kind=UNKNOWN,
    model=None,
    k="server",
    p_min="server",
    lookup=None,
    args=(),
    as_typed=True,
)
Ks = tuple[int | Literal["server"], ...] | None
_LENGTH_BUCKETS = tuple(1024 * 2**power for power in range(6))


@dataclass(frozen=True, kw_only=True)
class Meaning:
    of_target: tuple[str, ...] = ()  # those that also change a server with no drafter
    rest: tuple[str, ...] = ()  # all but the kinds
    kinds: tuple[str, ...] = ()
    k: int | None = None
    p_min: float | None = None


@runtime_checkable
class ReadsFlags(Protocol):
    """An ability of an engine's module. It gives a baseline the flags that it must share."""

    def meaning_of(self, args: Sequence[str]) -> Meaning: ...


def meaning_of(engine: str, args: Sequence[str]) -> Meaning:
    module = engine_module(engine)
    return module.meaning_of(args) if isinstance(module, ReadsFlags) else Meaning(rest=tuple(args))


def grid(suite: Suite, campaign: str, table: str, ks: Ks) -> list[Cell]:
    """The cells that the suite's `table` chooses, each baseline before its own."""
    settings: CampaignTable = getattr(suite, table)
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
            if not cell.is_baseline:
                own.append(cell)
    return [cell for group in groups.values() for cell in group]


def _matches(cell: Cell, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(cell.id, p) or fnmatchcase(cell.id, f"{p}-*") for p in patterns)


def _every_cell(suite: Suite, campaign: str, settings: CampaignTable, ks: Ks) -> Iterator[Cell]:
    engine_module(suite.engine)  # refuses one that isn't installed
    for target in suite.target:
        for quant, varied in product(target.quants or (None,), _choices(target.vary)):
            setup = replace(_setup(suite, settings, target, quant), varied=varied)
            if campaign == "health":
                setup = _probed(setup)
            baseline = Cell(campaign=campaign, setup=setup)
            yield baseline.baseline  # which also says why it is absent, if it is
            if setup.source:
                yield replace(baseline, speculation=_AS_TYPED)
            for drafter in target.drafter:
                if not drafter.target_quants or quant in drafter.target_quants:
                    yield from _drafter_cells(baseline, drafter, ks, suite.engine)


def _choices(vary: dict[str, tuple[str, ...]]) -> list[Varied]:
    rows = islice(product(*vary.values()), MAX_CELLS + 1)
    return [tuple(zip(vary, values, strict=True)) for values in rows]


def _setup(suite: Suite, settings: CampaignTable, target: Target, quant: str | None) -> Setup:
    ctx = settings.ctx or target.ctx_by_quant.get(quant or "") or target.ctx or suite.decoding.ctx
    prompts = suite.prompts
    if own := settings.prompts:
        # Other sets start afresh; without them the campaign narrows the suite's prompts.
        narrowed = prompts.model_copy(update=own.model_dump(exclude_unset=True))
        prompts = own if "sets" in own.model_fields_set else narrowed
    setup = Setup(
        target=target.name,
        model=ModelRef(target.model or "", quant),
        raw=target.raw,
        args=suite.args + target.args,
        decoding=suite.decoding.model_copy(update={"ctx": ctx}),
        prompts=prompts,
        sending=Sending(in_file_order=_in_file_order(prompts, suite.decoding.prompt_cache)),
        insists_on=tuple(key for key in SAMPLING if key in suite.decoding.model_fields_set),
    )
    return _as_own_server(setup, suite, target) if target.is_own else setup


def _in_file_order(prompts: Prompts, by_default: bool) -> bool:
    return prompts.order == "file" if prompts.order else by_default


def _as_own_server(setup: Setup, suite: Suite, target: Target) -> Setup:
    written = suite.decoding.model_fields_set
    useless = written & {"ctx", "reasoning"}
    if useless and all(other.is_own for other in suite.target):
        key = min(useless)
        raise SuiteError(f"[decoding] {key} can't take effect: set it in the server's command.")
    if target.url and suite.args:
        raise SuiteError("`args` can't take effect on a server that is already running.")
    named = target.model_dump(include={field.name for field in fields(Source)}, exclude_none=True)
    cached = suite.decoding.prompt_cache or "prompt_cache" not in written
    own_prompts: Prompts = setup.prompts
    if "sets" not in own_prompts.model_fields_set:
        own_prompts = own_prompts.model_copy(update={"sets": (SHIPPED_TRAFFIC,)})
    return replace(
        setup,
        source=Source(**named),
        decoding=setup.decoding.model_copy(update={"prompt_cache": cached}),
        prompts=own_prompts,
        sending=Sending(
            pinned=(), as_chat=True, in_file_order=_in_file_order(own_prompts, True), budgeted=True
        ),
    )


def _probed(setup: Setup) -> Setup:
    """Two slots, unless the server is the user's own."""
    changes = {"max_tokens": 24, "temperature": 0.0}
    return replace(
        setup,
        probed=True,
        raw=True,
        insists_on=("temperature",),
        concurrency=None if setup.source else 2,
        decoding=setup.decoding.model_copy(update=changes | {"prompt_cache": False}),
    )


def _drafter_cells(baseline: Cell, drafter: Drafter, ks: Ks, engine: str) -> Iterator[Cell]:
    said, written = meaning_of(engine, drafter.args), drafter.model_fields_set
    kind = chain_of(map(kind_named, (drafter.kind, *said.kinds)))
    ks = ks or ((said.k,) if said.k and "k" not in written else drafter.k)
    p_mins = (said.p_min,) if said.p_min and "p_min" not in written else drafter.p_min
    for varied in _choices(drafter.vary):
        of_target = tuple(v for v in varied if meaning_of(engine, [v[0]]).of_target)
        setup = baseline.setup
        setup = replace(setup, varied=setup.varied + of_target, matched=said.of_target)
        own = tuple(v for v in varied if v not in of_target)
        if meaning_of(engine, words_of(own)).kinds:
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


def cells_of(suite: Suite, campaign: str) -> list[Cell]:
    """A campaign's cells, each baseline before the cells that are compared with it."""
    if campaign not in CAMPAIGNS:
        raise SuiteError(f"There is no campaign {campaign!r}. Use one of: {', '.join(CAMPAIGNS)}.")
    own = CAMPAIGNS[campaign]
    if own.table == "workload":
        cells = list(workload_cells(suite))
    else:
        cells = grid(suite, campaign, own.table, getattr(suite, own.table).k or own.k)
    for cell_id, count in Counter(cell.id for cell in cells).items():
        if count > 1:
            raise SuiteError(
                f"duplicate cell id {cell_id}. Give each target and drafter its own name, "
                "and list each quant, k and p_min once."
            )
    return cells


def all_cells(suite: Suite) -> list[Cell]:
    return [cell for campaign in CAMPAIGNS for cell in cells_of(suite, campaign)]


def matching(cells: list[Cell], words: tuple[str, ...]) -> list[Cell]:
    """Those whose id is one of the words, or holds one that is no id."""
    exact = [cell for cell in cells if cell.id in words]
    partial = [word.lower() for word in words if all(word != cell.id for cell in exact)]
    chosen = [
        c for c in cells if not words or c in exact or any(w in c.id.lower() for w in partial)
    ]
    if not chosen:
        raise SuiteError(
            f"No cell has {' or '.join(words)} in its id. Ids are like {cells[-1].id}."
        )
    return chosen
