"""A container, a script or a program such as numactl, which passes arguments on to the server."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.build import listed_gpus
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.known import names_the_server
from pytest_specdec.engines.llamacpp.own.script import command_if_a_server
from pytest_specdec.engines.llamacpp.own.typed import Typed, edited
from pytest_specdec.engines.llamacpp.written_files import (
    OUTPUTS,
    Latch,
    OutOfReachError,
    without_writers,
    writer_in,
    writer_of,
)
from pytest_specdec.engines.shared.container import Container, is_container
from pytest_specdec.errors import ServerError
from pytest_specdec.machine.device import Gpu
from pytest_specdec.machine.process import PORT, ServerProcess
from pytest_specdec.masking import hidden

_ANSWER_S, _PULL_S = 120, 3600  # a container's image may have to be fetched first


def split_at_server(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The program with a wrapper's own options, and then the server's arguments."""
    if is_container(words):
        at = len(words) - len(Container(words, Path()).arguments)
    else:
        at = 1 + next((at for at, word in enumerate(words) if names_the_server(word)), 0)
    return list(words[:at]), list(words[at:])


def runnable(typed: Typed, folder: Path) -> Typed:
    """With {port} where its port goes."""
    quoted = (part for word in typed.words if " " in word for part in word.split())
    if writer := writer_in(quoted):
        raise OutOfReachError.of(writer)
    front, arguments = split_at_server(typed.words)
    on_loopback = edited(Arguments(arguments), {"--host": "127.0.0.1", "--port": PORT})
    if not is_container(typed.words):
        return typed if typed.has_port else replace(typed, words=[*front, *on_loopback])
    container = Container(typed.words, folder)
    port = Arguments(arguments).value("--port") or container.variables({}).get("LLAMA_ARG_PORT")
    arguments = on_loopback if container.shares_our_network else arguments
    return replace(typed, words=[*container.contained(port), *arguments], stop=container.stop)


class Wrapper:
    def __init__(self, typed: Typed, folder: Path, say: Callable[[str], None]) -> None:
        self._typed, self._folder, self._say = runnable(typed, folder), folder, say

    @cached_property
    def help(self) -> Help:
        """Empty if the wrapper doesn't pass --help on."""
        flags = Help(self._ask("--help"))
        return flags if flags.first("-m", "--model") else Help()

    def gpus(self) -> list[Gpu]:
        return listed_gpus(self._ask("--list-devices")) if self.help.first("--list-devices") else []

    def _ask(self, flag: str) -> str:
        """A server that it starts instead of answering is stopped."""
        typed, name = self._typed, hidden(self._typed.words)[0]
        env = OUTPUTS.out_of_environment(os.environ | typed.env)
        command, latch = [*without_writers(typed.words), flag], Latch(env)

        def starts_a_server() -> bool:
            if latch.holds() and (writer := writer_of(process.family())):
                raise OutOfReachError.of(writer)
            latch.release()
            servers = filter(None, map(command_if_a_server, process.family()))
            return (
                any(flag not in own.words for own in servers) or Client(process.port).is_healthy()
            )

        def tell(waited: float) -> None:
            doing = "is fetching its image" if "Pulling" in process.log() else "has yet to answer"
            self._say(f"specdec: {name} {doing} ({waited:.0f} s)")

        with closing(latch):
            held = {} if is_container(command) else latch.variables
            process = ServerProcess(command, env=env | held, folder=self._folder, stop=typed.stop)
            try:
                with suppress(ServerError):
                    patience = _PULL_S if is_container(command) else _ANSWER_S
                    process.wait_until(starts_a_server, patience, tell)
            finally:
                said = process.stop()
        return said
