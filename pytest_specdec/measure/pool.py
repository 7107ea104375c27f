"""The servers that are running now."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from pytest_specdec.errors import RequestError, ServerError, UnsupportedError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.idle import Spinners
from pytest_specdec.measure.telemetry import Meter
from pytest_specdec.records import Launch
from pytest_specdec.server import log
from pytest_specdec.server.client import Client
from pytest_specdec.server.device import Device
from pytest_specdec.server.process import ServerProcess
from pytest_specdec.shell import command_line, without_home
from pytest_specdec.store import Store

_START_S = 120
_START_S_PER_GB = 30
_PORT_TRIES = 3
RETRIES = 2


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Server:
    process: ServerProcess
    client: Client
    meter: Meter
    spinners: Spinners
    k_limit: int | None


class ServerPool:
    """Starts and warms servers, keeps their logs, and stops whatever is left on `close`."""

    def __init__(self, store: Store, timeout: float | None = None) -> None:
        self._store, self._timeout = store, timeout
        self._processes: dict[Arm, ServerProcess] = {}
        self.running: dict[Arm, Server] = {}

    def start(self, arm: Arm, device: Device, launch: str) -> Server:
        """Raises ServerError with the cause and the command, or UnsupportedError."""
        for tries_left in reversed(range(_PORT_TRIES)):
            process = ServerProcess(arm.command, device.cpus if device.pinned else ())
            self._processes[arm] = process
            client = Client(process.port, self._timeout, arm.cell.setup.concurrency or 1)
            try:
                self.running[arm] = self._bring_up(arm, process, client, device, launch)
                break
            except (ServerError, RequestError, UnsupportedError) as error:
                client.close()
                said = self.stop(arm)
                if tries_left and "couldn't bind" in said:  # another process took the port
                    continue
                raise _start_error(arm, error, said) from error
        return self.running[arm]

    def _bring_up(
        self, arm: Arm, process: ServerProcess, client: Client, device: Device, launch: str
    ) -> Server:
        started = time.monotonic()
        patience = (self._timeout or _START_S) + _START_S_PER_GB * arm.memory_bytes / 1e9
        process.wait_until(client.is_healthy, patience)
        _warm_up(client)
        said = process.log()
        if speculation := arm.cell.speculation:
            if other := log.substituted(said, speculation.kind.spec_type):
                raise UnsupportedError(f"it lists the kind, and runs {other} in its place")
            if off := log.speculation_off(said):
                raise ServerError(f"it would draft nothing: {off}")
        k_limit = log.clamped_k(said) or arm.k_limit
        line = Launch(
            launch=launch,
            date=now(),
            load_s=round(time.monotonic() - started, 3),
            generated=client.untimed_tokens,
            system_info=log.system_info(said),
            k_limit=k_limit,
        )
        self._store.add(arm.run, line)
        family = process.family()
        spinners = Spinners([] if device.gpus else family)
        return Server(process, client, Meter(family, device), spinners, k_limit)

    def give_way_to(self, arm: Arm) -> None:
        for other, server in self.running.items():
            server.spinners.pause(other is not arm)

    def stop(self, arm: Arm) -> str:
        """Returns the server's log."""
        if server := self.running.pop(arm, None):
            server.client.close()
        if not (process := self._processes.pop(arm, None)):
            return ""
        said = process.stop()
        self._store.add_log(arm.run, without_home(f"$ {command_line(process.command)}\n{said}"))
        return said

    def close(self) -> None:
        while self._processes:
            try:
                self.stop(next(iter(self._processes)))
            except BaseException:  # a full disk loses the log, and must not leave servers
                self.close()
                raise


def _warm_up(client: Client) -> None:
    """Some mismatched drafters load, and crash on first use."""
    for _ in range(RETRIES):
        with suppress(RequestError):
            return client.warm_up()
    return client.warm_up()


def _start_error(arm: Arm, error: Exception, said: str) -> Exception:
    speculation = arm.cell.speculation
    if why := str(error) if isinstance(error, UnsupportedError) else log.cannot_run(said):
        what = f"this {speculation.kind.name} drafter" if speculation else "this target"
        return UnsupportedError(f"this build can't run {what}: {why}")
    return ServerError(
        f"the server didn't start: {error}. Its log says: {without_home(log.likely_cause(said))}\n"
        f"Command: {command_line(arm.command)}"
    )
