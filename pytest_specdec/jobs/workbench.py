"""Turn cells into arms with runs in the store, and arms into a group."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from filelock import FileLock

from pytest_specdec.cache import cache_dir, digest, file_sha256
from pytest_specdec.jobs.inputs import (
    Inputs,
    memory_needed,
    model_refs,
    why_build_cannot,
    why_model_cannot,
)
from pytest_specdec.jobs.options import Options
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.pool import ServerPool, now
from pytest_specdec.measure.progress import Progress, Screen
from pytest_specdec.models.compatibility import vocabulary_mismatch
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Entry, RunConfig, Thresholds
from pytest_specdec.server.build import Build
from pytest_specdec.server.command import draft_limit, server_command
from pytest_specdec.server.device import Device
from pytest_specdec.shell import short_path
from pytest_specdec.store import Store
from pytest_specdec.suite import CAMPAIGNS, Cell, Suite, cells_of
from pytest_specdec.suite.loading import published_figures

_PLACES = ("-m", "-md", "-dev", "-devd")  # where things are doesn't matter, only what they are


class Workbench:
    def __init__(self, suite: Suite, options: Options, store: Store, screen: Screen) -> None:
        self.suite, self.options, self.store = suite, options, store
        self.inputs = Inputs(suite, options)
        self.pool = ServerPool(store, suite.measure.timeout)
        self.progress = Progress(screen)
        self._published = published_figures(suite)

    @cached_property
    def _order(self) -> dict[tuple[str, str], int]:
        cells = (cell for campaign in CAMPAIGNS for cell in cells_of(self.suite, campaign))
        return {(cell.campaign, cell.id): index for index, cell in enumerate(cells)}

    def why_absent(self, cell: Cell, build: Build) -> str | None:
        return why_build_cannot(cell, build) or why_model_cannot(
            cell, self.inputs.model(cell.setup.model)
        )

    def device(self, cell: Cell, build: Build, args: Sequence[str] = ()) -> Device:
        return self.inputs.device(build).restricted_by([*cell.setup.args, *args])

    def arm(
        self,
        cell: Cell,
        build: Build,
        prompts: Sequence[Prompt],
        *,
        reference: Arm | None = None,
        purpose: str | None = None,
        args: Sequence[str] = (),
    ) -> Arm:
        """An arm on the latest run with the same key. One with a `purpose` always starts anew."""
        spec, device = cell.speculation, self.device(cell, build, args)
        models = [self.inputs.model(ref) for ref in model_refs(cell)]
        target, draft = models[0], models[1] if len(models) > 1 else None
        extra = [*cell.setup.args, *(spec.args if spec else ()), *args]
        paths = target.paths[0], draft.paths[0] if draft else None
        command = server_command(build, device, cell, *paths, extra)
        hardware = device.hardware(build_has_gpu=bool(self.inputs.device(build).gpus))
        prompts_digest = digest([(p.id, p.content, p.stratum) for p in prompts])
        key = digest(
            [
                [cell.target, cell.drafter, purpose, cell.setup.raw, cell.setup.concurrency],
                build.id,
                [[file.sha256 for file in model.files] for model in models],
                _what_matters(command, extra),
                cell.setup.decoding.model_dump(),
                prompts_digest,
                repr(hardware),
            ]
        )
        config = RunConfig(
            key=key,
            cell=cell.id,
            session=self.options.session,
            date=now(),
            build=short_path(build.name),
            build_id=build.id,
            defaults=build.help.defaults,
            command=[short_path(word) for word in command],
            extra_args=extra,
            target=target.files,
            draft=draft.files if draft else [],
            decoding=cell.setup.decoding.model_dump(),
            prompts_digest=prompts_digest,
            prompt_count=len(prompts),
            hardware=hardware,
            baseline_run=reference.run.name if reference and spec else None,
        )
        run = None if purpose else self.store.latest_run(key)
        if run and self.options.fresh and run.config.session != config.session:
            run = None
        if run and run.config.baseline_run != config.baseline_run:
            run = None  # its baseline has been measured afresh since
        return Arm(
            cell=cell,
            build=build,
            command=command,
            k_limit=draft_limit(build, spec) if spec else None,
            memory_bytes=memory_needed(cell, models),
            run=run or self.store.create_run(config),
            order=[prompt.id for prompt in prompts],
            reference=reference,
        )

    def group(self, arms: Sequence[Arm], prompts: Sequence[Prompt]) -> Group:
        first = arms[0]
        return Group(
            arms,
            prompts,
            target=self.inputs.model(first.cell.setup.model).header,
            device=self.device(first.cell, first.build),
            settings=self.suite.measure,
            store=self.store,
            pool=self.pool,
            progress=self.progress,
        )

    @contextmanager
    def reserved(self, cell: Cell, build: Build) -> Iterator[None]:
        """The device, and the cell's group, for this process alone."""
        screen, folder = self.progress.screen, cache_dir() / "groups"
        folder.mkdir(parents=True, exist_ok=True)
        group_lock = FileLock(folder / f"{digest([repr(cell.setup), str(self.options.out)])}.lock")
        waiting = "specdec: waiting for another measurement on this device"
        with self.device(cell, build).reserved(lambda: screen.status(waiting)), group_lock:
            self.progress.resume()
            try:
                yield
            finally:
                screen.status("")

    def entry(self, cell: Cell) -> Entry:
        spec = cell.speculation
        return Entry(
            id=cell.id,
            campaign=cell.campaign,
            suite=self.suite.name,
            order=self._order.get((cell.campaign, cell.id), len(self._order)),
            definition=definition(self.suite, cell),
            session=self.options.session,
            target=cell.target,
            quant=cell.quant,
            baseline_id=cell.baseline.id,
            drafter=cell.drafter,
            kind=spec.kind.name if spec else None,
            draft_quant=spec.model.quant if spec and spec.model else None,
            k=cell.k,
            p_min=spec.p_min if spec else None,
            ctx=cell.setup.decoding.ctx,
            thresholds=Thresholds(
                min_speedup=cell.min_speedup,
                min_alpha=cell.min_alpha,
                max_alpha_be=cell.max_alpha_be,
            ),
            published=self._published.get((cell.campaign, cell.id), {}),
            notes=[self.suite.note] if self.suite.note else [],
            experiment=cell.experiment,
            concurrency=cell.setup.concurrency or 1,
            input_length=cell.setup.input_length,
        )

    def conclude(self, entry: Entry, arm: Arm) -> None:
        """Write down how the arm ended."""
        entry.run, entry.reason = arm.run.name, arm.failure
        entry.state = ("absent" if arm.absent else "failed") if arm.failure else "done"
        spec = arm.cell.speculation
        if spec and spec.kind.remembers:
            entry.notes.append(f"{spec.kind.name} learns from earlier requests, so order matters.")
        if spec and spec.model and spec.kind.name == "draft-model" and not arm.failure:
            target, draft = (self.inputs.model(ref).header for ref in model_refs(arm.cell))
            if why := vocabulary_mismatch(target, draft):
                entry.notes.append(f"{spec.name} has another vocabulary than its target ({why}).")
        self.store.save_entry(entry)


def definition(suite: Suite, cell: Cell) -> str:
    """Changes when the suite's words for this cell do, or its prompt files."""
    paths = (suite.folder / name for name in cell.setup.prompts.sets)
    return digest([repr(cell), [file_sha256(path) for path in paths if path.is_file()]])


def _what_matters(command: list[str], extra: list[str]) -> list[object]:
    words = [word for flag, word in pairwise(command) if flag not in _PLACES]
    # A LoRA or a template that the user's arguments name counts by its content.
    # Path.is_file would raise on an argument that is too long for a path.
    files = [file_sha256(Path(word)) for word in extra if os.path.isfile(word)]  # noqa: PTH113
    tuning = sorted(item for item in os.environ.items() if item[0].startswith("GGML_"))
    return [words, files, tuning]
