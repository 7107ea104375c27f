"""Runs one server and kills it when standard input closes, as it does however the parent ends.

Usage: python -I -S watchdog.py CPUS COMMAND...   Prints the server's pid, then its exit status.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG = 1


def _die_with_watchdog() -> None:
    """A second line of defence, for when the watchdog itself is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill(server: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            server.kill()
        else:
            os.killpg(server.pid, signal.SIGKILL)  # a wrapper script's children too


def main() -> None:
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

    def wait_for_parent() -> None:
        os.read(0, 1)
        _kill(server)

    threading.Thread(target=wait_for_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: _kill(server))
    try:
        print(server.pid, flush=True)
        print(server.wait(), flush=True)
    finally:
        _kill(server)


if __name__ == "__main__":
    if sys.argv[1] and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, sys.argv[1].split(",")))
    main()
