"""A build, with one suite's models: what it can run, and how."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from pytest_specdec.abilities import Diagnosis
from pytest_specdec.cache import Download, file_sha256
from pytest_specdec.engine import Description, Identity, Launcher, Place, Remarks
from pytest_specdec.engines.llamacpp import examination, pinned
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.build import Build, child_environment, used_by
from pytest_specdec.engines.llamacpp.drafting import why_unsupported
from pytest_specdec.engines.llamacpp.endpoint import launcher_of
from pytest_specdec.engines.llamacpp.invocation import Invocation
from pytest_specdec.engines.llamacpp.locate import default_build, find_build, find_quantizer
from pytest_specdec.engines.llamacpp.models.source import Model, ModelSource
from pytest_specdec.engines.llamacpp.own.remote import remote_launcher
from pytest_specdec.engines.llamacpp.own.server import OwnServer
from pytest_specdec.engines.llamacpp.pinned import command_to_paste, server_command
from pytest_specdec.errors import SpecdecError, UnsupportedError, remedy
from pytest_specdec.machine.device import Device
from pytest_specdec.masking import hidden, without_credentials
from pytest_specdec.shell import runnable_line, short_path
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import ModelRef, Source

_PLACES = ("-m", "-md", "-dev", "-devd")  # their values are left out of a run's key


class LlamaCpp:
    def __init__(self, server: str | None, suite: Suite, place: Place) -> None:
        self._server, self._suite, self._place = server, suite, place
        self._models: dict[ModelRef, Model] = {}
        self._own: dict[tuple[Source, str], OwnServer] = {}

    def _own_server(self, cell: Cell) -> OwnServer:
        assert cell.setup.source
        key, named = (cell.setup.source, cell.target), bool(self._server or self._suite.server)
        if key not in self._own:
            self._own[key] = OwnServer(*key, self._suite, self._place, lambda: self.build, named)
        return self._own[key]

    def drafters_to_try(self, baseline: Cell) -> list[dict[str, Any]]:
        return self._own_server(baseline).drafters_to_try(baseline)

    @cached_property
    def build(self) -> Build:
        if self._server:
            return find_build(self._server, self._place.root)
        if self._suite.server:
            return find_build(self._suite.server, self._suite.folder)
        return default_build(self._place.earlier_builds(), self._place.say)

    @cached_property
    def _device(self) -> Device:
        share = self._suite.measure.threads, self._place.worker, self._place.workers
        return Device.for_worker(self.build, *share)

    def locate(self) -> None:
        if self._server or not all(target.is_own for target in self._suite.target):
            _ = self._device

    def why_not(self, cell: Cell, args: Sequence[str] = ()) -> str | None:
        if source := cell.setup.source:
            return None if source.url else self._own_server(cell).why_not(cell, args)
        flags, spec = self.build.help, cell.speculation
        if why := spec and why_unsupported(flags, spec.kind):
            return why
        pinned.refuse_conflicts(cell, flags, list(args))
        return None

    def downloads(self, cells: Sequence[Cell]) -> list[Download]:
        refs = dict.fromkeys(ref for cell in cells for ref in cell.models)
        missing = [self._source(ref) for ref in refs if self._on_disk(ref) is None]
        with ThreadPoolExecutor(8) as threads:
            found = threads.map(ModelSource.downloads, missing)
        return list({name: file for own in found for name, file in own.items()}.values())

    def check_files(self, cell: Cell) -> list[str] | None:
        models = [self._on_disk(ref) for ref in cell.models]
        if cell.setup.source:  # its files are those that its command names
            return None
        return [f.sha256 for m in models if m for f in m.files] if all(models) else None

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        if (source := cell.setup.source) and source.url:
            return remote_launcher(cell, source, self._suite.measure.timeout, self._place.say)
        if source:
            draft = next((self._model(ref).paths[0] for ref in cell.models), None)
            return self._own_server(cell).launcher(cell, args, draft)
        return self._pinned_launcher(cell, args)

    def _pinned_launcher(self, cell: Cell, args: Sequence[str]) -> Launcher:
        build, spec = self.build, cell.speculation
        models = [self._model(ref) for ref in cell.models]
        if why := examination.why_model_cannot(cell, models[0].header):
            raise UnsupportedError(why)
        extra = Arguments([*cell.args, *args], build.help).without_switches(cell.switched_off)
        device = used_by(Arguments(extra), self._device)
        target, draft = models[0], (models[1] if len(models) > 1 else None)
        paths = target.paths[0], (draft.paths[0] if draft else None)
        command = server_command(build, device, cell, *paths, extra)
        environment = child_environment()
        invocation = Invocation(
            cell=cell,
            timeout=self._suite.measure.timeout,
            command=command,
            environment=environment,
            given=Arguments(command[1:], build.help, environment),
            build=build,
            lister=build if build.help.first("--list-devices") else None,
            say=self._place.say,
            device=device,
            kind=spec.kind if spec else None,
            target=target,
            draft=draft,
        )
        description = Description(
            build=short_path(build.name),
            defaults=build.help.defaults,
            extra_args=hidden(extra),
            overrides=pinned.overrides(cell, Arguments(extra, build.help)),
            folder=short_path(str(Path.cwd())) if any(map(os.path.exists, extra)) else None,
            to_paste=runnable_line(hidden(command_to_paste(build, cell, *paths, extra))),
            as_typed=False,
        )
        notes = [
            *pinned.without_effect(cell, build.help),
            *examination.notes(cell, [model.header for model in models], build.help),
        ]
        identity = _identity(build.id, without_credentials(command), extra)
        return launcher_of(invocation, identity, description, Remarks(notes=notes))

    def examine(self, cells: Sequence[Cell], download: bool) -> Iterator[Diagnosis | Cell]:
        if not all(target.is_own for target in self._suite.target):
            machine = self._device.hardware(build_has_gpu=bool(self._device.gpus))
            place = ", ".join(machine.gpus) or machine.cpu
            yield Diagnosis("ok", f"{self.build.name} runs, on {place}.")
        for ref in dict.fromkeys(ref for cell in cells for ref in cell.models):
            try:
                if not (self._model(ref) if download else self._on_disk(ref)):
                    name = self._source(ref).name
                    yield Diagnosis(
                        "warning", f"{name} isn't here yet. {remedy('Add --download to check it.')}"
                    )
            except SpecdecError as error:
                yield Diagnosis("problem", str(error))
        for cell in cells:
            if all(ref in self._models for ref in cell.models):
                models = [self._models[ref] for ref in cell.models]
                found = [] if cell.setup.source else list(examination.of_headers(cell, models))
                yield from found if found else (cell,)

    def _source(self, ref: ModelRef) -> ModelSource:
        return ModelSource(ref, self._suite.folder, self._place.data_dir)

    def _on_disk(self, ref: ModelRef) -> Model | None:
        if ref not in self._models and (model := self._source(ref).on_disk()):
            self._models[ref] = model
        return self._models.get(ref)

    def _model(self, ref: ModelRef) -> Model:
        if ref not in self._models:
            self._models[ref] = self._source(ref).fetch(lambda: find_quantizer(self.build))
        return self._models[ref]


def _identity(build: str, command: Sequence[str], extra: Sequence[str]) -> Identity:
    return Identity(
        build=build,
        arguments=[word for before, word in pairwise(command) if before not in _PLACES],
        # A LoRA or a template that the user's arguments name counts by its content.
        # Path.is_file would raise on an argument that is too long for a path.
        named_files=[file_sha256(Path(word)) for word in extra if os.path.isfile(word)],  # noqa: PTH113
        environment={name: value for name, value in os.environ.items() if name.startswith("GGML_")},
    )
