"""The live line that says what is running and how long is left."""

import logging
import math
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pytest_specdec.deadline import seconds_left
from pytest_specdec.shell import inert

_LOG_EVERY_S = 30


class Screen(Protocol):
    def say(self, text: str) -> None: ...

    def status(self, text: str) -> None:
        """Replace the live line. Empty text clears it."""


class Terminal:
    """Standard error. Where that is a log, the live line is written now and then."""

    def __init__(self, shares_its_line: bool = False) -> None:
        """With `shares_its_line`, another program has left the cursor inside a line."""
        self._shares_its_line = shares_its_line
        self._live: Live | None = None
        self._logged = -math.inf

    def say(self, text: str) -> None:
        self.status("")
        print(inert(text), file=sys.stderr, flush=True)

    def status(self, text: str) -> None:
        if not text:
            self._clear()
        elif sys.stderr.isatty():
            self._show(Text(inert(text), no_wrap=True, overflow="ellipsis"))
        elif time.monotonic() - self._logged > _LOG_EVERY_S:
            print(
                textwrap.fill(inert(text), 80, subsequent_indent="  "), file=sys.stderr, flush=True
            )
            self._logged = time.monotonic()

    def _show(self, line: Text) -> None:
        if self._live is None:
            console = Console(stderr=True)
            console.line(self._shares_its_line)
            # A thread that redraws it would take the CPU from a timing.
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


class Progress:
    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.remaining = 0  # requests
        self.may_stop_early = False
        self._left = ""
        self._done = 0
        self._spent = 0.0
        self._mark = time.monotonic()

    def resume(self) -> None:
        """Time since the last request went on something else than measuring."""
        self._mark = time.monotonic()

    def show(self, doing: str) -> None:
        self.screen.status(f"specdec: {self._left}; {doing}" if self._left else f"specdec: {doing}")

    def advance(self, cell: str, requests: int) -> None:
        now = time.monotonic()
        self._spent += now - self._mark
        self._mark = now
        self._done += requests
        self.remaining = max(0, self.remaining - requests)
        if math.isfinite(seconds_left()):
            left = f"at most {duration(max(0, seconds_left()))}"
        else:
            estimate = duration(self.remaining * self._spent / max(1, self._done))
            word = "at most" if self.may_stop_early else "about"
            left = f"{self._done}/{self._done + self.remaining} requests, {word} {estimate}"
        self._left = f"{left} left"
        self.show(cell)
