"""A vLLM that we start, and end with all its workers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import psutil

from pytest_specdec.engines.shared.python_server import PythonServer
from pytest_specdec.engines.vllm.arguments import STEP_METRICS
from pytest_specdec.engines.vllm.client import Client
from pytest_specdec.engines.vllm.command import API_KEY, Command
from pytest_specdec.errors import ServerError
from pytest_specdec.records import Finding

_OWN_CLOCK = "--enable-per-request-metrics"
_UNRECOGNISED = re.compile(r"unrecognized arguments: (.*)")
_CLIENT_CLOCK = Finding(
    "client-clock",
    "This server doesn't time its requests, so the client's clock does, which also counts "
    "tokenizing. For the server's own, use a newer vLLM without --disable-log-stats.",
)


@dataclass(kw_only=True)
class Start:
    """How to start one cell's server."""

    command: Command
    speculates: bool
    adapter: str | None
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
        tried = self.measurable()
        server = PythonServer(tried.invocation(), API_KEY, keep_log)
        try:
            return Launched(server, self)
        except ServerError:
            self.unknown_flags.update(" ".join(_UNRECOGNISED.findall(server.said)).split())
            if self.measurable() == tried:
                raise
        return self(keep_log)


class Launched(Client):
    def __init__(self, server: PythonServer, start: Start) -> None:
        super().__init__(server.http, start.timeout, start.adapter)
        self._server = server
        with server.starting(self._http.is_healthy, start.say):
            self.warm_up(start.speculates)
        findings = [] if self.has_own_clock else [_CLIENT_CLOCK]
        self.started = replace(self.started, slots=start.command.slots, findings=findings)

    def processes(self) -> list[psutil.Process]:
        return self._server.process.family()

    def why_gone(self, within: float = 0) -> str | None:
        """Its front end outlives a dead engine for a while."""
        crash = self._server.process.why_gone(within)
        return crash or (None if self._http.is_healthy() else "its engine died")

    def close(self) -> str:
        return self._server.close()
