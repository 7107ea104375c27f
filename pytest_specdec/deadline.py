"""The one deadline of a budget. Stop rules plan for it, and any wait is cut off just after."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# So that a request which is nearly done isn't lost, and the report still has its time.
_GRACE_SHARE, _GRACE_S = 0.04, 2.5

_end = _cut_off = math.inf
Countdown = Callable[[], float]  # gives the seconds that are left


class OutOfTime(BaseException):
    """As with Ctrl-C, no server is to blame, so no handler of errors may take it for one."""


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """An outer deadline that comes sooner still holds."""
    global _end, _cut_off
    outer = _end, _cut_off
    if seconds is not None:
        end = time.monotonic() + seconds
        _end, _cut_off = min(_end, end), min(_cut_off, end + _GRACE_SHARE * seconds + _GRACE_S)
    try:
        yield
    finally:
        _end, _cut_off = outer


def seconds_left() -> float:
    """Infinite without a budget."""
    return _end - time.monotonic()


def longest_wait() -> float:
    """Raises OutOfTime once there is none."""
    if (seconds := _cut_off - time.monotonic()) <= 0:
        raise OutOfTime
    return seconds


def countdown(seconds: float) -> Countdown:
    """For a step's own share of the time. Unlike the deadline, it cuts nothing off."""
    end = time.monotonic() + seconds
    return lambda: end - time.monotonic()


def minus(left: Countdown, kept_back: float) -> Countdown:
    return lambda: left() - kept_back
