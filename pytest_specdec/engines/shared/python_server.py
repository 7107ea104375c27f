"""A server that is written in Python, as most are: how it is started, described and stopped."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pytest_specdec.engine import Description, Identity, Launcher, Placement
from pytest_specdec.engines.shared.commands import text_of
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.errors import BuildError, NoMemoryError, RequestError, ServerError, SuiteError
from pytest_specdec.machine import nvidia
from pytest_specdec.machine.device import Device, Gpu
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.masking import hidden, hidden_digest, shown_variables, without_credentials
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.shell import command_line, short_path

_START_S = 3600  # it may have to fetch the model, and compile it
_PREFIX = re.compile(r"\x1b\[[\d;]*m|\(\w+ pid=\d+\) |(ERROR|INFO|WARNING) [\d: -]+\[[^]]*\] ")

_CAUSE = re.compile(r"^([\w.]*(Error|Exception): |.*\berror: |\s*Value error, ).*", re.MULTILINE)

_NO_MEMORY = re.compile(
    r"out of memory|less than desired GPU memory|No available memory|than the available KV cache"
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Invocation:
    words: list[str] = field(repr=False)  # with {port}
    variables: dict[str, str] = field(repr=False)  # that the command sets
    environment: dict[str, str] = field(repr=False)  # with those
    folder: Path
    stop: Sequence[str] = ()

    def launcher(
        self,
        build: str,
        to_paste: str,
        as_typed: str,
        k_flag: str | None = None,
        extra: Sequence[str] = (),
        **rest: Any,
    ) -> Launcher:
        """`rest` are the launcher's other fields."""
        device = Device.for_worker(_NvidiaCards())
        return Launcher(
            command=hidden(self.words),
            identity=Identity(
                build=build, arguments=without_credentials(self.words), environment=self.variables
            ),
            placement=Placement(device=device, hardware=device.hardware(build_has_gpu=True)),
            description=Description(
                build=build,
                extra_args=hidden(extra),
                hidden_digest=hidden_digest(self.words),
                overrides={"ctx": 0},
                environment=shown_variables(self.environment, self.variables),
                folder=short_path(str(self.folder)),
                to_paste=to_paste,
                diff=f"- {as_typed}\n+ {to_paste}" if to_paste != as_typed else None,
                k_flag=k_flag,
            ),
            **rest,
        )


class _NvidiaCards:
    """Other makers' cards go unlisted, which costs only their name in the report."""

    def gpus(self) -> list[Gpu]:
        return [Gpu(f"CUDA{at}", name, 0) for at, name in enumerate(nvidia.card_names())]


class PythonServer:
    def __init__(self, how: Invocation, key_variable: str, keep_log: Callable[[str], None]) -> None:
        self._secrets = Secrets(how.words, how.environment, how.variables, how.folder, key_variable)
        self.process = ServerProcess(
            how.words, env=how.environment, folder=how.folder, stop=how.stop
        )
        self.http = Transport(f"http://127.0.0.1:{self.process.port}", self._secrets.api_key)
        self._shown, self._keep_log = command_line(hidden(self.process.command)), keep_log
        self.said = ""  # once it has stopped
        _log.info("launching %s", self._shown)

    @contextmanager
    def starting(self, is_up: Callable[[], bool], say: Callable[[str], None]) -> Iterator[None]:
        """Waits for it. If that fails, or the warm-up inside, it is stopped."""

        def tell(waited: float) -> None:
            say(f"specdec: the server is fetching, loading or compiling ({waited:.0f} s)")

        try:
            self.process.wait_until(is_up, _START_S, tell)
            yield
        except BaseException as error:
            cause = self.close()
            if not isinstance(error, ServerError | RequestError):
                raise
            message = f"the server didn't start: {error}. Its log says: {cause}\n"
            if isinstance(error, NoMemoryError) or _NO_MEMORY.search(self.said):
                advice = "It ran out of memory. Lower its context, or its share of the GPU."
                raise NoMemoryError(f"{message}{advice}\nCommand: {self._shown}") from error
            raise ServerError(f"{message}Command: {self._shown}") from error

    def close(self) -> str:
        self.said = self._secrets.scrubbed(self.process.stop())
        self._keep_log(f"$ {self._shown}\n{self.said}")
        return likely_cause(self.said)


def likely_cause(log: str) -> str:
    """The first exception is a worker's, and the later ones only say that it died."""
    plain = _PREFIX.sub("", log)
    causes = list(dict.fromkeys(match[0].strip() for match in _CAUSE.finditer(plain)))
    shown = causes[:3] or [line.strip() for line in plain.strip().splitlines()[-2:]]
    return " | ".join(line[:300] for line in shown) or "its log is empty"


def line_of(variables: Mapping[str, str], words: Sequence[str]) -> str:
    assigned = [f"{name}={value}" for name, value in variables.items()]
    return command_line(hidden(["env", *assigned, *words] if assigned else words))


def find_install(name: str, folder: Path, program: str) -> Path:
    """`name` is the program, or the environment that has it."""
    path = folder / Path(name).expanduser()
    for candidate in (path, path / program, path / "bin" / program, name):
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise BuildError(f"There is no {program} at {name}. Name it, or its environment's folder.")


def settings_in(path: Path) -> dict[str, Any]:
    """Of the YAML file that a command names."""
    try:
        settings = yaml.safe_load(text_of(path))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise SuiteError(f"{path} isn't YAML{where}. Mend it.") from None
    if not isinstance(settings, dict):
        raise SuiteError(f"{path} holds no settings. Write one `flag: value` on each line.")
    return settings
