"""One install of vLLM, for one suite: each cell's command."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pytest_specdec.abilities import Unprepared
from pytest_specdec.engine import Description, Identity, Launcher, Place, Placement, Remarks
from pytest_specdec.engines.vllm import drafting
from pytest_specdec.engines.vllm.arguments import Arguments, K
from pytest_specdec.engines.vllm.checkpoint import Checkpoint
from pytest_specdec.engines.vllm.command import Command, find_install
from pytest_specdec.engines.vllm.launched import Start
from pytest_specdec.engines.vllm.remote import remote_launcher
from pytest_specdec.errors import SuiteError
from pytest_specdec.keys import hidden, hidden_digest, shown_variables, without_credentials
from pytest_specdec.machine import nvidia
from pytest_specdec.machine.device import Device, Gpu
from pytest_specdec.shell import command_line, short_path
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import words_of

_MOST_USERS = 256


@dataclass(frozen=True)
class _Typed:
    """The target's command, and what it asks for."""

    command: Command
    checkpoint: Checkpoint
    speculation: dict[str, Any]

    def speculating(self, config: dict[str, Any]) -> Command:
        arguments = self.command.arguments
        if config == self.speculation and config:
            return self.command
        if self.checkpoint.target:
            arguments = arguments.with_model(self.checkpoint.target)
        return replace(self.command, arguments=arguments.speculating(config))


class _NvidiaCards:
    """Other makers' cards go unlisted, which costs only their name in the report."""

    def gpus(self) -> list[Gpu]:
        return [Gpu(f"CUDA{at}", name, 0) for at, name in enumerate(nvidia.card_names())]


class Vllm(Unprepared):
    def __init__(self, server: str | None, suite: Suite, place: Place) -> None:
        self._suite, self._folder, self._say = suite, suite.folder, place.say
        self._install = (server, place.root) if server else (suite.server, suite.folder)
        self._checkpoint = cache(partial(Checkpoint.at, folder=suite.folder))

    def locate(self) -> None:
        if name := self._install[0]:
            find_install(name, self._install[1])

    def why_not(self, cell: Cell, args: Sequence[str] = ()) -> str | None:
        source, spec = cell.setup.source, cell.speculation
        if not spec or (source and source.url):
            return None
        if not spec.as_typed:
            return drafting.why_unsupported(spec)
        return (
            None if self._typed(cell, args).speculation else "the command turns on no speculation"
        )

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        source, timeout = cell.setup.source, self._suite.measure.timeout
        if source and source.url:
            return remote_launcher(cell, source, timeout)
        typed = self._typed(cell, args)
        config = self._config(cell, typed)
        command = typed.speculating(config)
        start = Start(
            command=command,
            speculates=bool(config),
            folder=self._folder,
            timeout=timeout,
            say=self._say,
        )
        words, version = command.runnable(self._folder)[0], command.version(self._folder)
        program = " ".join(map(short_path, hidden(command.program))).removesuffix(" serve")
        build = f"{program} (vLLM {version})" if version else program
        slots = command.arguments.value("--max-num-seqs") or ""
        device = Device.for_worker(_NvidiaCards())
        to_paste, as_typed = _line(command), _line(typed.command)
        return Launcher(
            open=start,
            command=hidden(words),
            identity=Identity(
                build=build, arguments=without_credentials(words), environment=command.variables
            ),
            kind=drafting.kind_of(config),
            k_limit=drafting.k_of(config),
            users=min(int(slots), _MOST_USERS) if slots.isdecimal() else 1,
            placement=Placement(device=device, hardware=device.hardware(build_has_gpu=True)),
            description=Description(
                build=build,
                extra_args=hidden([*cell.args, *args]),
                hidden_digest=hidden_digest(words),
                overrides={"ctx": 0},
                environment=shown_variables(os.environ | command.variables, command.variables),
                folder=short_path(str(self._folder)),
                to_paste=to_paste,
                diff=f"- {as_typed}\n+ {to_paste}" if to_paste != as_typed else None,
                k_flag=K,
            ),
            remarks=Remarks(
                findings=list(drafting.lossy_by_design(config)),
                suggestions=list(drafting.suggestions(typed.speculation, typed.checkpoint)),
            ),
        )

    def drafters_to_try(self, baseline: Cell) -> list[dict[str, Any]]:
        typed = self._typed(baseline, ())
        return list(drafting.drafters_to_try(typed.speculation, typed.checkpoint))

    def args_for_draft_lengths(self, by_users: Mapping[int, int]) -> list[str]:
        return Arguments(()).speculating(drafting.draft_lengths(by_users)).words

    def _typed(self, cell: Cell, args: Sequence[str]) -> _Typed:
        """A suite's arguments add to the command's speculation, key by key."""
        command, extra = self._target(cell), Arguments.of([*cell.baseline.args, *args])
        arguments = command.arguments.without(*cell.switched_off)
        if extra.speculation:
            arguments = arguments.speculating(arguments.speculation | extra.speculation)
        arguments += extra.plain().words
        checkpoint = self._checkpoint(arguments.model)
        speculation = checkpoint.speculation(arguments.model, arguments.speculation)
        return _Typed(replace(command, arguments=arguments), checkpoint, speculation)

    def _target(self, cell: Cell) -> Command:
        setup, (install, folder) = cell.setup, self._install
        if setup.source and not setup.source.command:
            raise SuiteError("vLLM reads no preset or llama-swap file. Give its `command`.")
        model = drafting.model_name(setup.model.model, setup.model.quant)
        pinned = ["vllm", "serve", model, "--max-model-len", str(setup.decoding.ctx)]
        command = Command.typed(setup.source.command if setup.source else pinned, self._folder)
        return command.on_install(install, folder) if install else command

    def _config(self, cell: Cell, typed: _Typed) -> dict[str, Any]:
        if not (spec := cell.speculation):
            return {}
        own = Arguments.of([*spec.args, *words_of(spec.varied)]).speculation
        config = drafting.config_of(spec, typed.speculation) | own
        return {key: value for key, value in config.items() if value is not None}


def _line(command: Command) -> str:
    variables = [f"{name}={value}" for name, value in command.variables.items()]
    words = [*command.program, *command.arguments.words]
    return command_line(hidden(["env", *variables, *words] if variables else words))
