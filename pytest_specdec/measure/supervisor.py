"""Keep a group's servers answering: launches, retries and a bounded number of restarts."""

import re
from collections.abc import Callable
from typing import TypeVar

from pytest_specdec.errors import OverContextError, RequestError, ServerError, UnsupportedError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.pool import RETRIES, Server, ServerPool
from pytest_specdec.server import log
from pytest_specdec.server.device import Device
from pytest_specdec.shell import command_line, without_home

MAX_RESTARTS = 5
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOf\w*Memory|failed to allocate|status -9")
_T = TypeVar("_T")


class CrowdedError(Exception):
    """A server ran out of memory while others were loaded."""


class Supervisor:
    def __init__(self, pool: ServerPool, device: Device) -> None:
        self.pool, self._device = pool, device
        self.launch = ""

    def server(self, arm: Arm, may_be_crowded: bool = False) -> Server | None:
        """The arm's server, started if need be. None once the arm has failed."""
        self.pool.give_way_to(arm)
        if arm.failure is None and arm not in self.pool.running:
            try:
                self.pool.start(arm, self._device, self.launch)
            except (ServerError, UnsupportedError) as error:
                if may_be_crowded and self.pool.running and _OUT_OF_MEMORY.search(str(error)):
                    raise CrowdedError from error
                arm.failure, arm.absent = str(error), isinstance(error, UnsupportedError)
        return self.pool.running.get(arm)

    def attempt(self, arm: Arm, action: Callable[[Server], _T]) -> _T:
        """Raises RequestError when the retries are used up."""
        problem = ""
        for _ in range(1 + RETRIES):
            if (server := self.server(arm)) is None:
                raise RequestError(arm.failure)
            try:
                return action(server)
            except OverContextError:
                raise
            except (RequestError, ServerError) as error:
                problem = str(error)
                # A crash shows first as a broken connection.
                grace = 0 if problem.startswith("HTTP") else 0.5
                if isinstance(error, ServerError) or server.process.has_exited(within=grace):
                    problem = self._lost(arm, server, error)
        raise RequestError(problem)

    def _lost(self, arm: Arm, server: Server, error: Exception) -> str:
        crashed = server.process.has_exited()
        what = f"it crashed with status {server.process.exit_status()}" if crashed else str(error)
        said = without_home(log.likely_cause(self.pool.stop(arm)))
        arm.restarts += 1
        if arm.restarts > MAX_RESTARTS:
            arm.failure = (
                f"the server was restarted {MAX_RESTARTS} times, and {what}. Its log says: {said}\n"
                f"Command: {command_line(arm.command)}"
            )
        return f"the server was lost: {what}"
