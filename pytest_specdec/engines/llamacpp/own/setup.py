"""From the form that a user keeps a server in, to its command and the program that runs it."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_specdec.engines.llamacpp.arguments import TARGET_FLAGS, Arguments
from pytest_specdec.engines.llamacpp.build import LIBRARY_PATHS, Build, libraries_in
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.known import names_the_server
from pytest_specdec.engines.llamacpp.own import compose, router, script
from pytest_specdec.engines.llamacpp.own.preset import Preset
from pytest_specdec.engines.llamacpp.own.swap import Swap
from pytest_specdec.engines.llamacpp.own.typed import (
    ASK_IT,
    Typed,
    diff_of_flags,
    typed_command,
)
from pytest_specdec.engines.llamacpp.own.unit import unit_command
from pytest_specdec.engines.llamacpp.own.wrapper import Wrapper, split_at_server
from pytest_specdec.engines.llamacpp.written_files import OutOfReachError
from pytest_specdec.engines.shared.container import Container, is_container
from pytest_specdec.errors import BrokenBuildError, SuiteError, remedy
from pytest_specdec.machine.process import PORT
from pytest_specdec.machine.running_servers import is_script
from pytest_specdec.masking import hidden
from pytest_specdec.registry import DEFAULT_ENGINE, engine_of
from pytest_specdec.shell import command_line, find_program
from pytest_specdec.suite.cells import Source

_SUBCOMMANDS = ("serve", "server")


class OwnSetup:
    typed: Typed  # the command of one model
    runner: Build | Wrapper

    def __init__(
        self,
        source: Source,
        name: str,
        folder: Path,
        build: Callable[[], Build],
        named: bool,
        say: Callable[[str], None],
    ) -> None:
        """`build` is the suite's, which takes the program's place if the user has `named` one."""
        self.folder, self._inherited = (
            source.folder_from(folder),
            source.inherited,
        )
        self._named, self._say = build if named else None, say
        name = source.model or name
        if source.preset:
            preset = Preset(self._path(source.preset), name)
            self.runner = build()
            self.typed = preset.typed(str(self.runner.binary), self.runner.help)
            return
        swap = Swap(self._path(source.llama_swap), name) if source.llama_swap else None
        self.typed = self._from_its_file(swap.typed() if swap else typed_command(source.command))
        self.runner = self._runner()
        given = self.given(self.typed.words, self.typed.env)
        if self.typed.found_in:
            self.typed = replace(
                self.typed, diff=partial(diff_of_flags, given, self.typed.found_in)
            )
        elif swap:
            self.typed = replace(self.typed, diff=swap.typed(self.help).diff)
        self._route(name, was_asked_for=bool(source.model and not swap))

    @property
    def help(self) -> Help:
        return self.runner.help

    @property
    def container(self) -> Container | None:
        return Container(self.typed.words, self.folder) if is_container(self.typed.words) else None

    def given(self, words: Sequence[str], env: Mapping[str, str]) -> Arguments:
        """What the server will make of a whole command."""
        if is_container(words):  # it sees only the variables that are passed in
            env = Container(words, self.folder).variables(env)
        return Arguments(self.split(words)[1], self.help, env)

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """The words before the server's arguments, and those arguments."""
        is_direct = isinstance(self.runner, Build)
        return (list(words[:1]), list(words[1:])) if is_direct else split_at_server(words)

    def locate(self, name: str) -> Path | None:
        """Where we find a file that the server is given. None if it is only in a container."""
        return self.container.on_host(name) if self.container else self._path(name)

    def _path(self, name: str) -> Path:
        return self.folder / Path(name).expanduser()

    def _from_its_file(self, typed: Typed) -> Typed:
        first = self._path(typed.words[0])
        if first.suffix == ".service":
            unit = unit_command(first)
            typed = replace(unit, env=typed.env | unit.env)
            self.folder = typed.folder or self.folder
        elif first.suffix in (".yaml", ".yml"):
            runner = "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
            words = [runner, "compose", "-f", typed.words[0], "up", *typed.words[1:]]
            typed = replace(typed, words=words)
        elif first.suffix == ".container":
            raise SuiteError(f"Only Podman can read {first.name}. {ASK_IT}")
        elif first.stem == "llama-swap":
            raise SuiteError(
                "That starts llama-swap. Give its file and a model: "
                f"{remedy('--llama-swap FILE --model NAME', '`llama_swap` and `model`')}."
            )
        return (
            compose.service_command(typed, self.folder)
            if compose.is_compose(typed.words)
            else typed
        )

    def _runner(self) -> Build | Wrapper:
        typed, words = self.typed, self.typed.words
        if (engine := engine_of(words)) != DEFAULT_ENGINE:
            raise SuiteError(
                f"That starts {engine}, whose command isn't read from a file. {ASK_IT} Or "
                f"give it after --: {command_line(hidden(words))}"
            )
        if is_container(words):
            return self._unless_named(Wrapper(typed, self.folder, self._say))
        if names_the_server(words[0]) and (not typed.has_port or _has_plain_port(words)):
            return self._build()
        if not (program := self._program()):
            return self._build()
        is_launcher = not is_script(program) and len(split_at_server(words)[0]) > 1
        if script.runs_elsewhere(typed, self.folder) or is_launcher:
            return self._unless_named(Wrapper(typed, self.folder, self._say))
        if not is_script(program):
            with suppress(BrokenBuildError):  # it may be the server under another name
                Build.inspect(words[0], program, typed.env)
                return self._build()
        if typed.has_port and not self._named:
            with suppress(OutOfReachError):  # its command is then taken over, as below
                wrapper = Wrapper(typed, self.folder, self._say)
                if wrapper.help.options:
                    return wrapper
        self.typed = script.started_by(typed, self.folder, self._say)
        self.folder = self.typed.folder or self.folder
        line = command_line(hidden(self.typed.words))
        self._say(
            f"specdec: measuring the server's command as {self.typed.found_in} runs it: {line}"
        )
        return self._build()

    def _unless_named(self, wrapper: Wrapper) -> Wrapper:
        if self._named:
            raise SuiteError(
                "A build can't replace the program inside a wrapper. Name none, or compare "
                "two wrappers with `specdec versus -- COMMAND -- COMMAND`."
            )
        return wrapper

    def _program(self) -> Path | None:
        found = find_program(self.typed.words[0], self.folder, self.typed.env.get("PATH"))
        return Path(found).absolute() if found else None

    def _build(self) -> Build:
        name, *arguments = self.typed.words
        if arguments and arguments[0] in _SUBCOMMANDS:
            self.typed = replace(self.typed, words=[name, *arguments[1:]])
        if self._named:
            self.typed = replace(self.typed, env=_without_other_builds(self.typed.env))
            return replace(self._named(), variables=self.typed.env)
        if not (program := self._program()):
            raise SuiteError(self._no_program(name))
        try:
            return Build.inspect(name, program, self.typed.env)
        except BrokenBuildError as error:
            raise SuiteError(str(error)) from error

    def _no_program(self, name: str) -> str:
        if os.path.isfile(self._path(name)) and is_script(self._path(name)):  # noqa: PTH113
            return f"{name} can't be run by that name. Put its shell in front: bash {name}"
        return (
            f"There is no program {hidden([name])[0]}. Give its whole path, or name a build to "
            f"run the command with{remedy(': --server github:latest')}."
        )

    def _route(self, name: str, was_asked_for: bool) -> None:
        given = self.given(self.typed.words, self._inherited | self.typed.env)
        if was_asked_for and given.has(*TARGET_FLAGS):
            raise SuiteError(
                f"{remedy('--model', '`model`')} picks one model of a router, and this command "
                "names its model itself. Leave it out."
            )
        if not (was_asked_for or router.is_router(given)):
            return
        if not self.help.options:
            raise SuiteError(
                f"{hidden(self.typed.words)[0]} gave no --help, so the router's models can't be "
                "read. Check that the command runs with --help at its end."
            )
        front = self.split(self.typed.words)[0]
        self.typed = router.routed(self.typed, front, given, name, self.locate)


def _has_plain_port(words: Sequence[str]) -> bool:
    """Whether {port} stands only after --port, as in llama-swap's commands."""
    with_port = (item for item in Arguments(words[1:]).items if PORT in " ".join(item.words))
    return all(item.flag == "--port" for item in with_port)


def _without_other_builds(env: Mapping[str, str]) -> dict[str, str]:
    """The build that was named would load the command's own libraries in place of its own."""
    kept = dict(env)
    for name in env.keys() & LIBRARY_PATHS:
        folders = [part for part in env[name].split(":") if not libraries_in(Path(part))]
        kept[name] = ":".join(folders)
    return kept
