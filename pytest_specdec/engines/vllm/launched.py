"""A vLLM that we start, and end with all its workers."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.engines.vllm.arguments import STEP_METRICS
from pytest_specdec.engines.vllm.client import Client
from pytest_specdec.engines.vllm.command import API_KEY, OUTPUTS, Command
from pytest_specdec.errors import NoMemoryError, ServerError, SpecdecError
from pytest_specdec.keys import hidden
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.records import Finding
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.shell import command_line

_START_S = 3600  # it may have to fetch the model, and compile it
_OWN_CLOCK = "--enable-per-request-metrics"
_PREFIX = re.compile(r"\x1b\[[\d;]*m|\(\w+ pid=\d+\) |(ERROR|INFO|WARNING) [\d: -]+\[[^]]*\] ")
_CAUSE = re.compile(r"^([\w.]*(Error|Exception): |.*\berror: |\s*Value error, ).*", re.MULTILINE)
_UNRECOGNISED = re.compile(r"unrecognized arguments: (.*)")
_NO_MEMORY = re.compile(
    r"out of memory|less than desired GPU memory|No available memory|than the available KV cache"
)
_CLIENT_CLOCK = Finding(
    "client-clock",
    "This server doesn't time its requests, so the client's clock does, which also counts "
    "tokenizing. For the server's own, use a newer vLLM without --disable-log-stats.",
)
_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Start:
    """How to start one cell's server."""

    command: Command
    speculates: bool
    folder: Path
    timeout: float | None
    say: Callable[[str], None]
    unknown_flags: set[str] = field(default_factory=set)  # of ours, to this install

    def measurable(self) -> Command:
        """With the flags that make it tell its times, drafts, cached tokens and samplers."""
        given = self.command.arguments
        wanted = [["--enable-prompt-tokens-details"], ["--enable-scale-out"]]
        if not given.has("--disable-log-stats"):
            wanted.append([_OWN_CLOCK])
        if self.speculates:
            wanted.append([STEP_METRICS, "detailed"])
        for words in (own for own in wanted if own[0] not in self.unknown_flags):
            given = given.without(words[0]) + words
        return replace(self.command, arguments=given)

    def __call__(self, keep_log: Callable[[str], None]) -> "Launched":
        """An older install refuses some of our flags, and then starts without them."""
        server = Launched(self, keep_log)
        try:
            server.bring_up()
        except SpecdecError as error:
            said, tried = server.stop(), self.measurable()
            self.unknown_flags.update(" ".join(_UNRECOGNISED.findall(said)).split())
            if self.measurable() != tried:
                return self(keep_log)
            raise _start_error(error, said, server.shown) from error
        except BaseException:
            server.stop()
            raise
        return server


def _start_error(error: Exception, said: str, command: str) -> ServerError:
    message = f"the server didn't start: {error}. Its log says: {likely_cause(said)}\n"
    if isinstance(error, NoMemoryError) or _NO_MEMORY.search(said):
        advice = "It ran out of memory. Lower --max-model-len, or change --gpu-memory-utilization."
        return NoMemoryError(f"{message}{advice}\nCommand: {command}")
    return ServerError(f"{message}Command: {command}")


def likely_cause(log: str) -> str:
    """The first exception is a worker's, and the later ones only say that it died."""
    plain = _PREFIX.sub("", log)
    causes = list(dict.fromkeys(match[0].strip() for match in _CAUSE.finditer(plain)))
    shown = causes[:3] or [line.strip() for line in plain.strip().splitlines()[-2:]]
    return " | ".join(line[:300] for line in shown) or "its log is empty"


class Launched(Client):
    def __init__(self, start: Start, keep_log: Callable[[str], None]) -> None:
        self._start, self._keep_log, command = start, keep_log, start.measurable()
        words, stop = command.runnable(start.folder)
        environment = OUTPUTS.out_of_environment(os.environ | command.variables)
        self._secrets = Secrets(words, environment, command.variables, start.folder, API_KEY)
        self._process = ServerProcess(words, env=environment, folder=start.folder, stop=stop)
        self.shown = command_line(hidden(self._process.command))
        _log.info("launching %s", self.shown)
        url = f"http://127.0.0.1:{self._process.port}"
        super().__init__(Transport(url, self._secrets.api_key), start.timeout)

    def bring_up(self) -> None:
        def tell(waited: float) -> None:
            self._start.say(f"specdec: vLLM is fetching, loading or compiling ({waited:.0f} s)")

        self._process.wait_until(self.is_healthy, _START_S, tell)
        self.warm_up(self._start.speculates)
        slots = self._start.command.arguments.value("--max-num-seqs") or ""
        self.started = replace(
            self.started,
            slots=int(slots) if slots.isdecimal() else None,
            findings=[] if self.has_own_clock else [_CLIENT_CLOCK],
        )

    def processes(self) -> list[psutil.Process]:
        return self._process.family()

    def why_gone(self, within: float = 0) -> str | None:
        """Its front end outlives a dead engine for a while."""
        if self._process.has_exited(within):
            return f"it crashed with status {self._process.exit_status()}"
        return None if self.is_healthy() else "its engine died"

    def stop(self) -> str:
        said = self._secrets.scrubbed(self._process.stop())
        self._keep_log(f"$ {self.shown}\n{said}")
        return said

    def close(self) -> str:
        return likely_cause(self.stop())
