"""Doing one thing several times at once, and noticing when this process can't keep up."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from pytest_specdec.records import Finding

_T = TypeVar("_T")
_In = TypeVar("_In")
_Out = TypeVar("_Out")
_TICK_S = 0.02
_LATE_SHARE, _LEAST_LATE_S = 0.5, 1.0
BEHIND = Finding(
    "client-behind",
    "Our client couldn't keep up with the replies that came at once, so the figures by users may "
    "show its limit and not the server's. Leave it a free core, or measure fewer users.",
)


def at_once(action: Callable[..., _T], *arguments: Collection[Any], most: int = 0) -> list[_T]:
    """As `map` does, with a thread for each call or with `most` threads."""
    with started_at_once(action, *arguments, most=most) as futures:
        return [future.result() for future in futures]


@contextmanager
def started_at_once(
    action: Callable[..., _T], *arguments: Collection[Any], most: int = 0
) -> Iterator[list[Future[_T]]]:
    """For a caller that has something to do while it waits."""
    calls = list(zip(*arguments, strict=False))
    threads = ThreadPoolExecutor(most or len(calls) or 1)
    try:
        yield [threads.submit(action, *call) for call in calls]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a reply


def as_a_wave(
    ask: Callable[[_In], _Out], items: Sequence[_In], users: int
) -> tuple[list[_Out], bool]:
    """The answers in order, and whether we fell behind."""
    began, answers = time.perf_counter(), []
    with started_at_once(ask, items, most=users) as futures:
        late_s = time.perf_counter() - began  # starting threads is slow only if we are behind
        for future in futures:
            late_s += _lateness_until(future)
            answers.append(future.result())
    return answers, late_s > max(_LEAST_LATE_S, _LATE_SHARE * (time.perf_counter() - began))


def _lateness_until(future: Future[Any]) -> float:
    """This thread wakes as late as those that read the streams do."""
    late_s = 0.0
    while not future.done():
        asleep = time.perf_counter()
        wait([future], _TICK_S)
        late_s += max(0, time.perf_counter() - asleep - _TICK_S)
    return late_s
