"""Keep a group's servers answering: launches, retries and a bounded number of restarts."""

import logging
from collections.abc import Callable
from typing import TypeVar

from pytest_specdec.errors import (
    DisconnectedError,
    NoMemoryError,
    RefusedError,
    RequestError,
    ServerError,
    UnsupportedError,
)
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.pool import Server, ServerPool
from pytest_specdec.records import Failure
from pytest_specdec.shell import command_line

RETRIES = 2
MAX_RESTARTS = 5
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class CrowdedError(Exception):
    """A server ran out of memory while others were loaded."""


class Supervisor:
    def __init__(self, pool: ServerPool) -> None:
        self.pool = pool
        self.launch = ""

    def server(self, arm: Arm, may_be_crowded: bool = False) -> Server | None:
        """The arm's server, started if need be. None once the arm has failed."""
        self.pool.give_way_to(arm)
        if arm.failure is None and arm not in self.pool.running:
            try:
                self.pool.start(arm, self.launch)
            except (ServerError, UnsupportedError) as error:
                if may_be_crowded and self.pool.running and isinstance(error, NoMemoryError):
                    raise CrowdedError from error
                arm.failure, arm.absent = str(error), isinstance(error, UnsupportedError)
        return self.pool.running.get(arm)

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
                    self.pool.store.add(arm.run, Failure(prompt, "retried", str(errors[-1])))
                return result

    def _gives_up(self, arm: Arm, incident: Failure) -> bool:
        """A second hang would cost as much again, and a second crash is the request's own."""
        crashes = sum(own.prompt == incident.prompt for own in arm.run.failures if own.is_incident)
        return incident.cause == "hang" or crashes > 1

    def recover(self, arm: Arm, server: Server, error: Exception, prompt: str) -> Failure | None:
        """Keeps a crash or a hang, after which the server is started anew. None if it lives."""
        _log.info("%s: %s", arm.cell.id, error)
        gone = server.why_gone(0.5 if isinstance(error, DisconnectedError) else 0)
        if not gone and isinstance(error, RequestError):
            if arm.remembers:  # or the retry would be a request that it has seen
                self.pool.stop(arm)
            return None
        what = f"{gone or error}. Its log says: {self.pool.stop(arm)}"
        incident = Failure(prompt, "crash" if gone else "hang", what)
        self.pool.store.add(arm.run, incident)
        arm.restarts += 1
        if arm.restarts > MAX_RESTARTS:
            arm.failure = (
                f"the server was restarted {MAX_RESTARTS} times, and {what}\n"
                f"Command: {command_line(arm.launcher.command)}"
            )
        return incident
