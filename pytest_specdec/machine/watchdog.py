"""Runs one server and kills it when standard input closes, as it does however the parent ends.

Usage: python -I -S watchdog.py SETTINGS COMMAND...   Prints the server's pid, then its exit status.
SETTINGS is JSON: `cpus`; `grace`, the seconds that a wrapper gets to clean up; `stop`, a command;
`linger`, the seconds that what a script put in the background may run on after it; `port`,
that a wrapper was given. A byte on standard input ends it with neither `grace` nor `stop`.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION: its class, its size on 64 bits, and its LimitFlags.
_JOB_LIMITS, _JOB_LIMITS_BYTES, _JOB_FLAGS_AT, _KILL_ON_JOB_CLOSE = 9, 144, 16, 0x2000


def _join_a_job() -> None:
    """Windows then ends all that we start, and all that they start, however we end."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = ctypes.create_string_buffer(_JOB_LIMITS_BYTES)
        ctypes.c_uint32.from_buffer(limits, _JOB_FLAGS_AT).value = _KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, _JOB_LIMITS, limits, _JOB_LIMITS_BYTES)
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))


def _die_with_watchdog() -> None:
    """A second line of defence, for when the watchdog itself is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _signal(server: "subprocess.Popen[bytes]", *names: str) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            server.kill()
        else:
            for name in names:
                os.killpg(server.pid, getattr(signal, name))  # a wrapper script's children too


def _kill_orphans() -> None:
    """Those that left the server's process group. Linux has handed them to us."""
    with contextlib.suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children", "rb") as listed:  # noqa: PTH123
                orphans = list(map(int, listed.read().split()))
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            if not orphans:
                return


def _kill_strays(port: int) -> None:
    """A wrapper such as `toolbox run` has a daemon start the server. Our port marks it as ours."""
    from pathlib import Path  # it would slow every launch

    def born(pid: str) -> int:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])

    for listed in Path("/proc").glob("[0-9]*/cmdline"):
        pid = listed.parent.name
        with contextlib.suppress(OSError):
            has_our_port = f"\0--port\0{port}\0".encode() in listed.read_bytes()
            if has_our_port and int(pid) != os.getpid() and born(pid) >= born("self"):
                os.kill(int(pid), signal.SIGKILL)


def main(cpus: list[int], grace: float, stop: list[str], linger: float, port: int | None) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _join_a_job()
    try:
        server = subprocess.Popen(
            sys.argv[2:],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
            preexec_fn=_die_with_watchdog if sys.platform == "linux" else None,
        )
    except OSError as error:
        sys.exit(f"error: {error}")

    parent_left, at_once = threading.Event(), threading.Event()

    def wait_for_parent() -> None:
        if os.read(0, 1):
            at_once.set()
        parent_left.set()
        if grace and not at_once.is_set():
            _signal(server, "SIGTERM", "SIGCONT")
            threading.Event().wait(grace)
        _signal(server, "SIGKILL")

    threading.Thread(target=wait_for_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _signal(server, "SIGKILL"))
    try:
        print(server.pid, flush=True)
        print(server.wait(), flush=True)
        parent_left.wait(linger)
    finally:
        _signal(server, "SIGKILL")
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if stop and not at_once.is_set():
                words = [word.replace("{pid}", str(server.pid)) for word in stop]
                subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        _kill_orphans()
        if port and sys.platform == "linux":
            _kill_strays(port)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
