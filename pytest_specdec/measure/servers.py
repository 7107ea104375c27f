"""The servers that are running now, with their launches, retries and restarts."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import psutil

from pytest_specdec.abilities import CountsDrafts, Watched, lacking
from pytest_specdec.engine import Endpoint, Launcher
from pytest_specdec.errors import (
    DisconnectedError,
    InvalidReplyError,
    NoMemoryError,
    OverContextError,
    RefusedError,
    RequestError,
    ServerError,
    UnsupportedError,
)
from pytest_specdec.kinds import KNOWN_KINDS, UNKNOWN, kind_named
from pytest_specdec.machine.telemetry import Meter
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.concurrency import at_once
from pytest_specdec.records import Failure, Launch
from pytest_specdec.shell import command_line
from pytest_specdec.store import Store

RETRIES = 2
MAX_RESTARTS = 5
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Server:
    endpoint: Endpoint
    started: Launch
    meter: Meter
    on_the_cpu: list[psutil.Process]
    conversations: set[str] = field(default_factory=set)  # that it has been in
    _paused: bool = False

    def why_gone(self, within: float = 0) -> str | None:
        return self.endpoint.why_gone(within) if isinstance(self.endpoint, Watched) else None

    def pause(self, paused: bool) -> None:
        """Its threads spin for 10 to 200 ms after a request, which would slow the next server's.

        A shorter spin changes the server's own speed, so it is suspended instead.
        """
        for process in self.on_the_cpu if paused != self._paused else ():
            with suppress(psutil.Error):
                (process.suspend if paused else process.resume)()
        self._paused = paused


class CrowdedError(Exception):
    """A server ran out of memory while others were loaded."""


class ServerPool:
    """Starts servers, restarts those that break down, and keeps their logs."""

    def __init__(self, store: Store, show: Callable[[str], None]) -> None:
        self.store, self._show = store, show
        self._open: dict[Arm, Endpoint] = {}
        self.running: dict[Arm, Server] = {}
        self.one_thread = False  # for each server that is started
        self.launch = ""  # the id in the records of this launch

    def begin_launch(self) -> None:
        self.close()
        self.launch = uuid.uuid4().hex[:12]

    def start(self, arm: Arm) -> Server:
        """Raises ServerError with the cause and the command, or UnsupportedError."""
        began = time.monotonic()
        launcher = arm.launcher
        self._show(f"starting the server ({arm.cell.label})")
        start = (launcher.open_on_one_thread if self.one_thread else None) or launcher.open
        endpoint = self._open[arm] = start(partial(self.store.add_log, arm.run))
        watched = endpoint if isinstance(endpoint, Watched) else None
        started = replace(
            watched.started if watched else Launch(),
            launch=self.launch,
            date=now(),
            load_s=round(time.monotonic() - began, 3),
            drafts=isinstance(endpoint, CountsDrafts) and endpoint.drafts,
            lacks=lacking(endpoint),
        )
        self.store.add(arm.run, started)
        if launcher.command and (what := _what_it_runs_instead(launcher, started)):
            self.stop(arm)
            source = started.config_file or "a script, a config file or the build's defaults"
            raise ServerError(
                f"{what}, which its command doesn't say. That comes from {source}. "
                f"Move the setting to the command.\nCommand: {command_line(launcher.command)}"
            )
        processes = watched.processes() if watched else []
        meter = Meter(processes, arm.device)
        self.running[arm] = Server(endpoint, started, meter, [] if arm.device.gpus else processes)
        return self.running[arm]

    def start_all(self, arms: list[Arm]) -> None:
        """Each on a CPU of its own, while they last. One that fails is left for `start`."""

        def try_to_start(arm: Arm) -> None:
            with suppress(ServerError, UnsupportedError):
                self.start(arm)

        at_once(try_to_start, arms, most=len(arms[0].device.cpus) if arms else 1)

    def give_way_to(self, arm: Arm) -> None:
        for other, server in self.running.items():
            server.pause(other is not arm)

    def stop(self, arm: Arm) -> str:
        """Returns the server's last words."""
        self.running.pop(arm, None)
        return self._open.pop(arm).close() if arm in self._open else ""

    def close(self) -> None:
        while self._open:
            try:
                self.stop(next(iter(self._open)))
            except BaseException:  # a full disk loses the log, and must not leave servers
                self.close()
                raise

    def server(self, arm: Arm, may_be_crowded: bool = False) -> Server | None:
        """The arm's server, started if need be. None once the arm has failed."""
        self.give_way_to(arm)
        if arm.failure is None and arm not in self.running:
            try:
                self.start(arm)
            except (ServerError, UnsupportedError) as error:
                if may_be_crowded and self.running and isinstance(error, NoMemoryError):
                    raise CrowdedError from error
                arm.failure, arm.absent = str(error), isinstance(error, UnsupportedError)
        return self.running.get(arm)

    def attempt(self, arm: Arm, action: Callable[[Server], _T], prompt: str = "") -> _T:
        """Raises RequestError when the tries are used up. `prompt` is what `action` sends."""
        errors: list[Exception] = []
        while True:
            if (server := self.server(arm)) is None:
                raise RequestError(arm.failure)
            try:
                result = action(server)
            except RefusedError:
                raise
            except (RequestError, ServerError) as error:
                lost = self.recover(arm, server, error, prompt)
                if not lost:
                    errors.append(error)
                if (lost and self._gives_up(arm, lost)) or len(errors) > RETRIES:
                    raise RequestError(lost.message if lost else str(error)) from error
            else:
                if errors:
                    self.store.add(arm.run, Failure(prompt, "retried", str(errors[-1])))
                return result

    def _gives_up(self, arm: Arm, incident: Failure) -> bool:
        """A second hang would cost as much again, and a second crash is the request's own."""
        crashes = sum(own.prompt == incident.prompt for own in arm.run.failures if own.is_incident)
        return incident.cause == "hang" or crashes > 1

    def diagnose(self, arm: Arm, server: Server, error: Exception, prompt: str) -> Failure:
        """What became of a request. A server that is gone or silent is stopped."""
        gone = server.why_gone(0.5 if isinstance(error, DisconnectedError) else 0)
        if not gone and isinstance(error, RequestError):
            return as_failure(prompt, error)
        what = f"{gone or error}. Its log says: {self.stop(arm)}"
        return Failure(prompt, "crash" if gone else "hang", what)

    def recover(self, arm: Arm, server: Server, error: Exception, prompt: str) -> Failure | None:
        """Keeps a crash or a hang, after which the server is started anew. None if it lives."""
        _log.info("%s: %s", arm.cell.id, error)
        if not (failure := self.diagnose(arm, server, error, prompt)).is_breakdown:
            if arm.remembers:  # or the retry would be a request that it has seen
                self.stop(arm)
            return None
        self.store.add(arm.run, failure)
        arm.restarts += 1
        if arm.restarts > MAX_RESTARTS:
            arm.failure = (
                f"the server was restarted {MAX_RESTARTS} times, and {failure.message}\n"
                f"Command: {command_line(arm.launcher.command)}"
            )
        return failure


def as_failure(prompt: str, error: RequestError, origin: str = "") -> Failure:
    """Of a server that lives on."""
    if isinstance(error, OverContextError):
        return Failure(prompt, "over_context", str(error), origin)
    is_invalid = isinstance(error, InvalidReplyError)
    return Failure(prompt, "invalid" if is_invalid else "error", str(error), origin)


def _what_it_runs_instead(launcher: Launcher, started: Launch) -> str | None:
    """What the server says that it runs, where that isn't what we meant it to."""
    meant, kinds = launcher.kind, [kind_named(name) for name in started.kinds]
    if not meant and (kinds or started.drafts):
        return (
            f"the baseline drafts with {','.join(started.kinds)}"
            if kinds
            else "the baseline drafts"
        )
    for kind in set(kinds) & set(KNOWN_KINDS):
        if meant and meant != UNKNOWN and kind not in meant.members:
            return f"the server also drafts with {kind.spec_type}"
    if launcher.k_limit and (started.k_limit or 0) > launcher.k_limit:
        return f"the server drafts {started.k_limit} tokens at a time, and not {launcher.k_limit}"
    for weights, name in ((launcher.target, started.model), (launcher.draft, started.drafter)):
        if name and weights.files and name not in (file.name for file in weights.files):
            return f"the server has loaded {name}, and not {weights.files[0].name}"
    return None
