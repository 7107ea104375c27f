"""One install of vLLM, for one suite: each cell's command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pytest_specdec.abilities import Unprepared
from pytest_specdec.engine import Launcher, Place, Remarks
from pytest_specdec.engines.shared.python_server import find_install
from pytest_specdec.engines.vllm import drafting
from pytest_specdec.engines.vllm.arguments import Arguments, K
from pytest_specdec.engines.vllm.command import Command
from pytest_specdec.engines.vllm.drafting import Checkpoint
from pytest_specdec.engines.vllm.launched import Start
from pytest_specdec.engines.vllm.remote import remote_launcher
from pytest_specdec.errors import SuiteError
from pytest_specdec.masking import hidden
from pytest_specdec.shell import short_path
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import Source, words_of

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


class Vllm(Unprepared):
    def __init__(self, server: str | None, suite: Suite, place: Place) -> None:
        self._suite, self._folder, self._say = suite, suite.folder, place.say
        self._install = (server, place.root) if server else (suite.server, suite.folder)
        self._checkpoint = cache(Checkpoint.at)

    def locate(self) -> None:
        if name := self._install[0]:
            find_install(name, self._install[1], "vllm")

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
        adapter = source.model if source else None
        start = Start(
            command=command,
            speculates=bool(config),
            adapter=adapter,
            timeout=timeout,
            say=self._say,
        )
        program = " ".join(map(short_path, hidden(command.program))).removesuffix(" serve")
        return command.invocation().launcher(
            build=f"{program} (vLLM {version})" if (version := command.version()) else program,
            to_paste=command.line,
            as_typed=typed.command.line,
            k_flag=K,
            extra=[*cell.args, *args],
            open=start,
            kind=drafting.kind_of(config),
            k_limit=drafting.k_of(config),
            users=min(command.slots or 1, _MOST_USERS),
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
        checkpoint = self._checkpoint(arguments.model, command.folder)
        speculation = checkpoint.speculation(arguments.model, arguments.speculation)
        return _Typed(replace(command, arguments=arguments), checkpoint, speculation)

    def _target(self, cell: Cell) -> Command:
        setup, (install, folder) = cell.setup, self._install
        if setup.source and not setup.source.command:
            raise SuiteError("vLLM reads no preset or llama-swap file. Give its `command`.")
        model = drafting.model_name(setup.model.model, setup.model.quant)
        pinned = ["vllm", "serve", model, "--max-model-len", str(setup.decoding.ctx)]
        source = setup.source or Source(command=tuple(pinned))
        command = Command.typed(source.command, source.folder_from(self._folder), source.inherited)
        return command.on_install(install, folder) if install else command

    def _config(self, cell: Cell, typed: _Typed) -> dict[str, Any]:
        if not (spec := cell.speculation):
            return {}
        own = Arguments.of([*spec.args, *words_of(spec.varied)]).speculation
        config = drafting.config_of(spec, typed.speculation) | own
        return {key: value for key, value in config.items() if value is not None}
