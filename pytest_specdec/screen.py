"""Standard error: what is said while we work, and the live line."""

import logging
import math
import os
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pytest_specdec.deadline import seconds_left
from pytest_specdec.shell import inert

_REDRAW_S, _LOG_EVERY_S, _CI_LOG_EVERY_S = 1, 4, 30


class Screen(Protocol):
    def say(self, text: str) -> None: ...

    def status(self, text: str) -> None:
        """Replace the live line. Empty text clears it."""


class Terminal:
    """Standard error. The live line has the time left, and in a log it is written now and then."""

    def __init__(self, shares_its_line: bool = False) -> None:
        """With `shares_its_line`, another program has left the cursor inside a line."""
        self._shares_its_line = shares_its_line
        self._live: Live | None = None
        self._text, self._since, self._logged = "", 0.0, -math.inf
        self._lock, self._is_ticking = threading.RLock(), False

    def say(self, text: str) -> None:
        with self._lock:
            self._clear()
            print(inert(text), file=sys.stderr, flush=True)

    def status(self, text: str) -> None:
        with self._lock:
            self._text, self._since = text, time.monotonic()
            if not text:
                self._clear()
                return
            self._draw()
            if not self._is_ticking:
                self._is_ticking = True
                threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        """One request can take minutes."""
        while True:
            time.sleep(_REDRAW_S)
            with self._lock:
                if not self._text:
                    self._is_ticking = False
                    return
                self._draw()

    def _draw(self) -> None:
        now, line = time.monotonic(), inert(self._text)
        if math.isfinite(seconds_left()):
            line += f" (at most {duration(max(0, seconds_left()))} left)"
        elif now - self._since >= _LOG_EVERY_S:
            line += f" ({duration(now - self._since)})"
        if sys.stderr.isatty():
            self._show(Text(line))
        elif now - self._logged >= (_CI_LOG_EVERY_S if "CI" in os.environ else _LOG_EVERY_S):
            print(textwrap.fill(line, 80, subsequent_indent="  "), file=sys.stderr, flush=True)
            self._logged = now

    def _show(self, line: Text) -> None:
        if self._live is None:
            console = Console(stderr=True)
            console.line(self._shares_its_line)
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(line, refresh=True)

    def _clear(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


class _ToScreen(logging.Handler):
    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.say(f"specdec: {self.format(record)}")


@contextmanager
def logged_to(screen: Screen, verbosity: int) -> Iterator[None]:
    """1 shows launches and timed requests, and 2 every call to a server."""
    logger, handler = logging.getLogger("pytest_specdec"), _ToScreen(screen)
    level = logger.level
    if verbosity > 0:
        logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
