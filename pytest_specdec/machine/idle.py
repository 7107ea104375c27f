"""Keep a waiting server off the CPU.

An OpenMP build spins for 200 ms after each request, which would slow the next server's. A shorter
spin (KMP_BLOCKTIME) changes the server's own speed, so it is suspended instead.
"""

import time
from contextlib import suppress

import psutil

_WATCH_S = 0.04


class Spinners:
    def __init__(self, processes: list[psutil.Process]) -> None:
        """Call this just after a request. It finds the processes that are still busy."""
        self._processes, self._paused = [], False
        with suppress(psutil.Error):
            before = [sum(process.cpu_times()[:2]) for process in processes]
            time.sleep(_WATCH_S if processes else 0)
            self._processes = [
                process
                for process, used in zip(processes, before, strict=True)
                if sum(process.cpu_times()[:2]) - used > _WATCH_S / 3
            ]

    def pause(self, paused: bool) -> None:
        for process in self._processes if paused != self._paused else ():
            with suppress(psutil.Error):
                (process.suspend if paused else process.resume)()
        self._paused = paused
