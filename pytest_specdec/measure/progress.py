"""What is running, and how many requests are left."""

import math
import time

from pytest_specdec.deadline import seconds_left
from pytest_specdec.screen import Screen, duration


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
        self.screen.status(f"specdec: {doing}{self._left}")

    def advance(self, requests: int) -> None:
        """Under a budget, the screen has the time that is left."""
        now = time.monotonic()
        self._spent += now - self._mark
        self._mark = now
        self._done += requests
        self.remaining = max(0, self.remaining - requests)
        estimate = duration(self.remaining * self._spent / max(1, self._done))
        word = "at most" if self.may_stop_early else "about"
        left = f"; {self._done}/{self._done + self.remaining} requests, {word} {estimate} left"
        self._left = left if math.isinf(seconds_left()) else ""
