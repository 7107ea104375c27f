"""A command that starts vLLM, with all that its --config file adds."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pytest_specdec.engines.shared.commands import Outputs, words_and_variables
from pytest_specdec.engines.shared.container import Container, is_container
from pytest_specdec.engines.shared.python_server import (
    Invocation,
    find_install,
    line_of,
    settings_in,
)
from pytest_specdec.engines.vllm.arguments import KNOWN, Arguments, program_length
from pytest_specdec.errors import SuiteError
from pytest_specdec.machine.process import PORT
from pytest_specdec.masking import hidden
from pytest_specdec.shell import find_program

API_KEY = "VLLM_API_KEY"
OUTPUTS = Outputs.of(KNOWN)
_PROGRAM = re.compile(r"vllm|python[\d.]*")  # what comes before it, such as numactl, is a wrapper
_LONGEST_VALUE = 100_000  # characters
_UNREACHABLE = ("--uds", "--ssl-keyfile", "--ssl-certfile", "--grpc", "--headless")
# These have no --no- form, so a file that turns one off adds nothing.
_OFF_BY_DEFAULT = (
    "disable-log-stats",
    "aggregate-engine-logging",
    "headless",
    "grpc",
    "data-parallel-multi-port-external-lb",
)


@dataclass(frozen=True, kw_only=True)
class Command:
    program: list[str]  # up to `serve`, or to a container's image
    arguments: Arguments = field(repr=False)
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    inherited: dict[str, str] = field(default_factory=dict, repr=False)  # the other variables
    folder: Path

    @classmethod
    def typed(
        cls, command: Sequence[str], folder: Path, inherited: Mapping[str, str] = os.environ
    ) -> "Command":
        words, variables = words_and_variables(command)
        # A script that passes its arguments on has no `serve` to go by.
        length = program_length(words) or 1
        typed = cls(
            program=words[:length],
            arguments=Arguments.of(words[length:]),
            variables=variables,
            inherited=dict(inherited),
            folder=folder,
        )
        if file := typed.arguments.value("--config"):
            path = Container(words, folder).on_host(file) if typed.is_container else folder / file
            if not path:
                raise SuiteError(f"{file} is only inside the container. Mount it, with -v.")
            settings = settings_in(path).items()
            typed = typed._with_settings({str(key).replace("_", "-"): own for key, own in settings})
        if flag := next(filter(typed.arguments.has, _UNREACHABLE), None):
            raise SuiteError(f"With {flag}, the server has no plain HTTP port. Leave it out.")
        return typed

    def _with_settings(self, settings: dict[str, Any]) -> "Command":
        """They go after the model and before the other flags, which win."""
        key = settings.pop("api-key", None)
        keys = {API_KEY: str(key[0] if isinstance(key, list) else key)} if key else {}
        if self.arguments.model:
            settings.pop("model", None)
        model = Arguments(tuple(item for item in self.arguments.items if not item.name))
        rest = self.arguments.without("", "--config")
        arguments = model + list(_flags_of(settings)) + rest.words
        return replace(self, arguments=arguments, variables=self.variables | keys)

    @property
    def is_container(self) -> bool:
        return is_container(self.program)

    def on_install(self, name: str, folder: Path) -> "Command":
        """`name` is the vllm program, or the environment that has it."""
        starts = (at for at, word in enumerate(self.program) if _PROGRAM.fullmatch(Path(word).stem))
        if self.is_container or (at := next(starts, None)) is None:
            raise SuiteError(
                "An install can't replace the program inside a container or a script. Compare two "
                "of those with `specdec versus -- COMMAND -- COMMAND`."
            )
        return replace(
            self, program=[*self.program[:at], str(find_install(name, folder, "vllm")), "serve"]
        )

    @property
    def slots(self) -> int | None:
        most = self.arguments.value("--max-num-seqs") or ""
        return int(most) if most.isdecimal() else None

    @property
    def line(self) -> str:
        return line_of(self.variables, [*self.program, *self.arguments.words])

    def invocation(self) -> Invocation:
        """On a free loopback port."""
        arguments = self.arguments.without("--host", "--port")
        on_loopback = [*arguments.words, "--host", "127.0.0.1", "--port", PORT]
        words, stop = [*self.program, *on_loopback], []
        if self.is_container:
            container = Container(self.program, self.folder)
            words = [*container.contained(self.arguments.value("--port")), *container.arguments]
            words += on_loopback if container.shares_our_network else self.arguments.words
            stop = container.stop
        return Invocation(
            words=OUTPUTS.out_of_command(words),
            variables=self.variables,
            environment=OUTPUTS.out_of_environment(self.inherited | self.variables),
            folder=self.folder,
            stop=stop,
        )

    def version(self) -> str | None:
        """Of the package beside the program. Asking the program takes many seconds."""
        if self.is_container:
            return None
        name = self.program[0]
        if not (found := find_program(name, self.folder, self.variables.get("PATH"))):
            raise SuiteError(f"There is no program {hidden([name])[0]}. Give its whole path.")
        prefix = Path(found).parent.parent
        sites = [*prefix.glob("lib/python*/*-packages"), prefix / "Lib" / "site-packages"]
        installed = distributions(name="vllm", path=list(map(str, sites)))
        return next((own.version for own in installed), None)


def _flags_of(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if value is True:
            yield f"--{key}"
        elif value is False:
            yield from () if key in _OFF_BY_DEFAULT else (f"--no-{key}",)
        elif isinstance(value, list):
            yield from (f"--{key}", *map(_word, value)) if value else ()
        else:
            yield from (f"--{key}", _word(value))


def _word(value: Any) -> str:
    """Aliases can make a small file stand for a huge value, so it is measured as it grows."""
    if not isinstance(value, dict | list):
        return str(value)
    text = ""
    for part in json.JSONEncoder(default=str).iterencode(value):
        text += part
        if len(text) > _LONGEST_VALUE:
            raise SuiteError("A value in the server's YAML file is too long. Write it out plainly.")
    return text
