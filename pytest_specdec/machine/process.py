"""One server process, which cannot outlive this one."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from pytest_specdec.deadline import longest_wait
from pytest_specdec.errors import NoMemoryError, ServerError
from pytest_specdec.machine.running_servers import (
    OUR_MARK,
    name_of_a_users_server,
    only_serves,
    refuse_beside_a_server,
)
from pytest_specdec.shell import WINDOWS, find_program

PORT = "{port}"
_WATCHDOG = Path(__file__).with_name("watchdog.py")
_GRACE_S, _LINGER_S = 10, 2
FIRST_NOTICE_S, NOTICE_EVERY_S = 5.0, 20.0
# What a new session does elsewhere: Ctrl-C reaches us alone, and we stop the server.
_OWN_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(one.status == psutil.CONN_LISTEN for one in process.net_connections("tcp"))
    return False


class ServerProcess:
    def __init__(
        self,
        command: Sequence[str],
        cpus: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
        *,
        folder: Path | None = None,
        stop: Sequence[str] = (),
        observed: bool = False,
    ) -> None:
        """A wrapper has {port} in `command` or `env`. `stop` is run once it has ended.

        An `observed` command is run only to see what it starts, and is given no --port.
        """
        self.port, command = free_port(), list(map(str, command))
        env = {**(os.environ if env is None else env), OUR_MARK: "1"}
        place = Path.cwd() / (folder or ""), env.get("PATH")
        refuse_beside_a_server(command, *place)
        self._is_unknown = not all(only_serves(own, *place) for own in (command, stop) if own)

        def filled(word: str) -> str:
            return word.replace(PORT, str(self.port))

        wraps = any(PORT in word for word in (*command, *env.values()))
        address = [] if wraps or observed else ["--port", PORT]
        self.command = list(map(filled, [*command, *address]))
        grace = _GRACE_S if wraps else 0
        settings: dict[str, object]
        settings = {"cpus": list(cpus), "grace": grace, "stop": list(map(filled, stop))}
        settings["linger"] = _LINGER_S if observed else 0
        settings["port"] = self.port if wraps else None
        program, *arguments = self.command
        if WINDOWS:  # which by itself finds no .bat by its bare name, or by a path with /
            program = find_program(program, *place) or program
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by stop)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", _WATCHDOG, json.dumps(settings), program, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: filled(value) for name, value in env.items()},
            cwd=folder,
            start_new_session=True,
            creationflags=_OWN_GROUP,
        )
        assert self._watchdog.stdout
        self.pid = int(self._watchdog.stdout.readline() or 0)

    def family(self) -> list[psutil.Process]:
        """The server, or a wrapper and all that it has started."""
        try:
            return psutil.Process(self._watchdog.pid).children(recursive=True)
        except psutil.Error:
            return []

    def strays(self) -> list[psutil.Process]:
        """Those with our port that are not our children, as behind `toolbox run`."""
        ours = {self._watchdog.pid, *(process.pid for process in self.family())}
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if ("--port", str(self.port)) in pairwise(process.info["cmdline"] or ())
            if process.pid not in ours
        ]

    def has_exited(self, within: float) -> bool:
        try:
            self._watchdog.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True

    def why_gone(self, within: float) -> str | None:
        return f"it crashed with status {self.exit_status()}" if self.has_exited(within) else None

    def wait_until(
        self,
        ready: Callable[[], bool],
        timeout: float,
        tell: Callable[[float], None],
        slowest_poll: float = 0.25,
    ) -> None:
        """A long wait is told now and then, with its seconds so far."""
        started, next_notice = time.monotonic(), FIRST_NOTICE_S
        while not ready():
            longest_wait()
            waited = time.monotonic() - started
            if waited >= next_notice:
                tell(waited)
                next_notice = waited + NOTICE_EVERY_S
            if self.has_exited(within=min(slowest_poll, 0.01 + waited / 20)):
                status = self.exit_status()
                kind = NoMemoryError if status == "-9" else ServerError  # as the kernel ends it
                raise kind(f"it exited with status {status}")
            if waited > timeout:
                raise ServerError(f"it wasn't ready after {timeout:.0f} s")

    def exit_status(self) -> str:
        assert self._watchdog.stdout
        return self._watchdog.stdout.readline().decode().strip() or "unknown"

    def log(self) -> str:
        """The server shares our handle's place in the file, so that place is left alone."""
        if sys.platform == "win32":
            own = os.open(self._log.name, os.O_RDONLY | os.O_TEMPORARY)
            with os.fdopen(own, encoding="utf-8", errors="replace") as log:
                return log.read()
        shared = self._log.fileno()
        return os.pread(shared, os.fstat(shared).st_size, 0).decode(errors="replace")

    def stop(self) -> str:
        """Returns the log, once the server's memory is free again."""
        # Only on Linux can the watchdog wait for a wrapper's children.
        dying = self.family() if self.pid and sys.platform != "linux" else []
        # A script's own clean-up could end a server that was started meanwhile.
        is_at_risk = self._is_unknown and self._watchdog.poll() is None and name_of_a_users_server()
        self._watchdog.communicate(b"!" if is_at_risk else None)
        with suppress(psutil.Error):
            psutil.wait_procs(dying, _GRACE_S)
        with self._log:
            return self.log()
