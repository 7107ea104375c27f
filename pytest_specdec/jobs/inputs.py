"""The build, models and prompts behind a suite's names, each found once."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pytest_specdec.errors import UnsupportedError
from pytest_specdec.jobs.options import Options
from pytest_specdec.models.compatibility import has_mtp_head
from pytest_specdec.models.source import Model, ModelSource
from pytest_specdec.prompts.embedding import MISSING_EXTRA, can_embed
from pytest_specdec.prompts.prompt import Prompt, cycle_from
from pytest_specdec.prompts.public import throughput_set
from pytest_specdec.prompts.sets import PromptSet, narrowed, read_sets
from pytest_specdec.prompts.variants import at_length, with_synthetic
from pytest_specdec.server.build import Build
from pytest_specdec.server.command import check_supported
from pytest_specdec.server.device import Device
from pytest_specdec.server.locate import find_build, find_quantizer
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import ModelRef, Setup
from pytest_specdec.suite.schema import Prompts

_LEAST_BLOCKS = 3  # of concurrent requests, for an interval
_OVERHEAD_BYTES = 400e6  # compute buffers and the backend's own context


@dataclass
class Inputs:
    suite: Suite
    options: Options
    _pools: dict[Prompts, PromptSet] = field(default_factory=dict)
    _chosen: dict[Prompts, list[Prompt]] = field(default_factory=dict)
    _models: dict[ModelRef, Model] = field(default_factory=dict)
    _devices: dict[str, Device] = field(default_factory=dict)

    @cached_property
    def build(self) -> Build:
        if self.options.server:
            return find_build(self.options.server, self.options.root)
        return find_build(self.suite.server, self.suite.folder)

    @property
    def data_dir(self) -> Path | None:
        if self.options.data_dir:
            return self.options.root / self.options.data_dir.expanduser()
        named = self.suite.data_dir
        return self.suite.folder / Path(named).expanduser() if named else None

    def device(self, build: Build) -> Device:
        if build.id not in self._devices:
            share = self.suite.measure.threads, self.options.worker, self.options.workers
            self._devices[build.id] = Device.for_worker(build, *share)
        return self._devices[build.id]

    def source(self, ref: ModelRef) -> ModelSource:
        return ModelSource(ref, self.suite.folder, self.data_dir)

    def on_disk(self, ref: ModelRef) -> Model | None:
        if ref not in self._models and (model := self.source(ref).on_disk()):
            self._models[ref] = model
        return self._models.get(ref)

    def model(self, ref: ModelRef) -> Model:
        if ref not in self._models:
            self._models[ref] = self.source(ref).fetch(lambda: find_quantizer(self.build))
        return self._models[ref]

    def pool(self, settings: Prompts) -> PromptSet:
        """Every conversation that the settings allow, before any sample is taken."""
        if settings not in self._pools:
            found = read_sets(settings.sets, self.suite.folder, self.data_dir, settings.turns)
            self._pools[settings] = found.up_to(settings.max_chars)
        return self._pools[settings]

    def conversations(self, settings: Prompts) -> list[Prompt]:
        if settings not in self._chosen:
            pool, diverse = self.pool(settings).prompts, settings.select == "diverse"
            self._chosen[settings] = narrowed(pool, settings.per_domain, settings.limit, diverse)
        return self._chosen[settings]

    def prompts(self, setup: Setup) -> PromptSet:
        """One prompt for each request of a cell, in order."""
        if setup.input_length:
            return self._at_length(setup, setup.input_length)
        chosen, notes = self.conversations(setup.prompts), self.pool(setup.prompts).notes
        if setup.synthetic_seeds:
            return PromptSet(with_synthetic(chosen, setup.synthetic_seeds), notes)
        if setup.concurrency:
            firsts = [p.turns()[0] for p in chosen[: self.suite.workload.concurrency_prompts]]
            blocks = max(_LEAST_BLOCKS, len(firsts) // setup.block_size)
            return PromptSet(cycle_from(firsts, 0, blocks * setup.block_size), notes)
        return PromptSet([turn for prompt in chosen for turn in prompt.turns()], notes)

    def _at_length(self, setup: Setup, length: int) -> PromptSet:
        sets = self.suite.workload.length_sets
        if sets == ("speed-bench",):
            sets = (throughput_set(length),)
        pool = self.pool(Prompts(sets=sets) if sets else setup.prompts)
        ordered = narrowed(pool.prompts, None, None, diverse=False)
        prompts, repeats = at_length(ordered, length, self.suite.workload.length_prompts)
        note = f"The prompts can't fill {length} tokens, so text repeats, which flatters drafters."
        return replace(pool, prompts=prompts, notes=pool.notes + [note] * repeats)


def why_build_cannot(cell: Cell, build: Build) -> str | None:
    """Why the cell is absent, as far as can be told before any download."""
    if cell.experiment == "diversity" and not can_embed():
        return MISSING_EXTRA.rstrip(".")
    try:
        if cell.speculation and not cell.absent:
            check_supported(build, cell.speculation)
    except UnsupportedError as error:
        return str(error)
    return cell.absent


def why_model_cannot(cell: Cell, target: Model) -> str | None:
    length, trained = cell.setup.input_length, target.header.number("context_length")
    if length and trained and cell.setup.decoding.ctx > trained:
        return f"{length} tokens and a reply are beyond the model's context of {trained}"
    spec = cell.speculation
    if spec and spec.kind.name == "mtp" and not spec.model and not has_mtp_head(target.header):
        return "the target's GGUF has no MTP head. Give a separate one as the drafter's `model`"
    return None


def model_refs(cell: Cell) -> list[ModelRef]:
    draft = cell.speculation.model if cell.speculation else None
    return [cell.setup.model, draft] if draft else [cell.setup.model]


def memory_needed(cell: Cell, models: list[Model]) -> int:
    ctx = cell.setup.decoding.ctx * (cell.setup.concurrency or 1)
    return int(sum(1.05 * m.bytes + m.header.kv_bytes(ctx) for m in models) + _OVERHEAD_BYTES)
