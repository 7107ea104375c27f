"""A cell: one point on a suite's axes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pytest_specdec.campaigns import VERSUS
from pytest_specdec.errors import remedy
from pytest_specdec.kinds import Kind
from pytest_specdec.records.index import Axes, flag_labels, joined
from pytest_specdec.suite.schema import OWN, Decoding, Prompts

Varied = tuple[tuple[str, str], ...]  # a flag, and its value here


NEEDS_SECOND_URL = (
    "time saved, break-even and the output verdict need the same server without speculation"
)


def words_of(varied: Varied) -> list[str]:
    given = ([flag] if value == "true" else [flag, value] for flag, value in varied)
    return [word for words in given if words[-1] != "false" for word in words]


@dataclass(frozen=True)
class ModelRef:
    model: str
    quant: str | None


@dataclass(frozen=True, kw_only=True)
class Source:
    """The user's own server: a command, a model's entry in a file, or a URL."""

    command: tuple[str, ...] = field(default=(), repr=False)
    preset: str | None = None
    llama_swap: str | None = None
    url: str | None = None
    baseline_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    baseline_command: tuple[str, ...] = field(default=(), repr=False)
    folder: str | None = None  # that the command runs in
    # Of a server that was found running: its other variables, and its process.
    environment: tuple[tuple[str, str], ...] | None = field(
        default=None, repr=False, metadata={"derived": True}
    )
    pid: int | None = field(default=None, metadata={"derived": True})

    @property
    def inherited(self) -> dict[str, str]:
        """The variables that its command starts from."""
        return dict(os.environ if self.environment is None else self.environment)

    def folder_from(self, suites: Path) -> Path:
        return suites / Path(self.folder or "").expanduser()


@dataclass(frozen=True, kw_only=True)
class Sending:
    """How requests are sent. The defaults are the study's protocol."""

    pinned: tuple[str, ...] = ("temperature", "top_k", "top_p", "repeat_penalty")
    as_chat: bool = False  # as a client would, even where token ids would do
    in_file_order: bool = False
    budgeted: bool = False  # until the budget is spent, in place of every prompt


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a baseline and its cells have in common."""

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
    varied: Varied = ()
    matched: tuple[str, ...] = ()  # a drafter's arguments that its baseline must have too
    source: Source | None = None
    probed: bool = False  # for faults of state, with requests of our own
    # The sampling settings that the suite writes out, which win over a request's own.
    insists_on: tuple[str, ...] = field(default=(), metadata={"derived": True})
    sending: Sending = field(default=Sending(), metadata={"derived": True})

    @property
    def group(self) -> "Setup":
        """Equal for the setups that run interleaved: those that differ only by `vary`."""
        return replace(self, varied=())

    @property
    def name(self) -> str:
        return joined(self.target, self.model.quant, *flag_labels(dict(self.varied)))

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
    ngram_k: int | Literal["server"] | None = None
    varied: Varied = ()
    as_typed: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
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

    def __repr__(self) -> str:
        """Short, since pytest prints it, and arguments can hold secrets."""
        return f"Cell({self.id!r})"

    @cached_property
    def axes(self) -> Axes:
        setup = self.setup
        axes = Axes(
            target=setup.target,
            quant=setup.model.quant,
            target_flags=dict(setup.varied),
            experiment=self.experiment,
            concurrency=setup.concurrency or 1,
            input_length=setup.input_length,
        )
        if self.speculation and self.speculation.as_typed:
            return replace(axes, drafter=self.speculation.name)
        if spec := self.speculation:
            return replace(
                axes,
                drafter=spec.name,
                draft_quant=spec.model.quant if spec.model else None,
                k=spec.k,
                p_min=spec.p_min,
                drafter_flags=dict(spec.varied),
            )
        if setup.matched:
            matched = {setup.matched[0]: " ".join(word.lstrip("-") for word in setup.matched[1:])}
            return replace(axes, target_flags=axes.target_flags | matched)
        return axes

    @cached_property
    def id(self) -> str:
        if self.campaign == VERSUS:
            return self.target
        return joined(self.axes.label(), self.axes.workload_label)

    @property
    def label(self) -> str:
        return self.axes.plain_name() if self.setup.source and self.campaign != VERSUS else self.id

    @property
    def args(self) -> list[str]:
        """The user's own arguments for this cell's server."""
        setup, spec = self.setup, self.speculation
        own = [*spec.args, *words_of(spec.varied)] if spec else setup.matched
        return [*setup.args, *words_of(setup.varied), *own]

    @property
    def switched_off(self) -> list[str]:
        """The flags that `vary` leaves out here, wherever else they are given."""
        varied = (*self.setup.varied, *(self.speculation.varied if self.speculation else ()))
        return [flag for flag, value in varied if value == "false"]

    @property
    def models(self) -> list[ModelRef]:
        draft = self.speculation.model if self.speculation else None
        target = [] if self.setup.source else [self.setup.model]
        return [*target, draft] if draft and draft.model != OWN else target

    @property
    def target(self) -> str:
        return self.setup.target

    @property
    def quant(self) -> str | None:
        return self.setup.model.quant

    @property
    def drafter(self) -> str | None:
        return self.axes.drafter

    @property
    def k(self) -> int | Literal["server"] | None:
        return self.axes.k

    @property
    def group_id(self) -> str:
        return replace(self.baseline, setup=self.setup.group).id

    @property
    def as_typed(self) -> bool:
        return self.axes.as_typed

    @property
    def is_baseline(self) -> bool:
        return self.speculation is None

    @property
    def baseline(self) -> "Cell":
        setup = self.setup
        alone = setup.source and setup.source.url and not setup.source.baseline_url
        how = remedy("--baseline-url", "`baseline_url`")
        absent = f"{NEEDS_SECOND_URL}. Give it as {how}" if alone else setup.absent
        return Cell(campaign=self.campaign, setup=setup, experiment=self.experiment, absent=absent)


def with_baselines(cells: Iterable[Cell]) -> list[Cell]:
    return list(dict.fromkeys(own for cell in cells for own in (cell.baseline, cell)))
