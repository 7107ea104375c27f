"""Two builds answer one request on one core at the same moment, and are timed by CPU time.

The kernel lets them take turns every few milliseconds, so both meet the same noise.
"""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_specdec.engine import Request
from pytest_specdec.errors import RefusedError, RequestError, ServerError
from pytest_specdec.machine import cpu_clock
from pytest_specdec.machine.cpu_clock import CpuClocks
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.concurrency import at_once
from pytest_specdec.measure.servers import Server
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Reply
from pytest_specdec.records.index import CHARS_PER_TOKEN

# Smaller weights cost less than the handling of a request, which the CPU clock counts too.
_LEAST_BYTES = 2**20
_BYTES_PER_S = 15e9  # that one thread gets through, roughly
_PREFILL_COST = 0.35  # of a prompt's token, in generated ones
_WARM_UP_TOKENS = 10
_DYING_S = 0.5
_HEAD_START_S = (0.04, 0.09)  # in which one thread reads more than a CPU caches
_MOST_ASLEEP = 0.7  # of a request's time; with more, the work is done elsewhere


class UnfitError(Exception):
    """A server's CPU time says nothing of how long it takes."""


class ServerFailedError(Exception):
    """One of the servers failed on its request."""

    def __init__(self, server: Server, error: Exception) -> None:
        self.server, self.error = server, error


@dataclass(frozen=True)
class _Timed:
    reply: Reply
    cpu_ms: float
    asleep_ms: float

    @property
    def is_on_our_cpu(self) -> bool:
        has_true_clock = self.reply.predicted_ms <= self.reply.wall_ms
        return has_true_clock and self.asleep_ms < _MOST_ASLEEP * self.reply.wall_ms


def replies_at_once(
    servers: Sequence[Server], requests: Sequence[Request], checks_fit: bool
) -> list[Reply]:
    """A CPU clock doesn't show where the prefill ends, so that is a request of its own."""
    prefills = at_once(_timed, servers, [replace(request, max_tokens=1) for request in requests])
    from_cache = [replace(request, cached=True) for request in requests]
    try:
        decodes = at_once(_timed, servers, from_cache, _delays(len(servers)))
    except ServerFailedError as trouble:
        # Some builds abort as they roll a hybrid model back by a token, which no client asks.
        if checks_fit and trouble.server.why_gone(_DYING_S):
            raise UnfitError("a server can't take a prompt that it has just read") from trouble
        raise
    if checks_fit and not all(timed.is_on_our_cpu for timed in decodes):
        raise UnfitError("the servers' CPU time doesn't account for the time that they take")
    return list(map(_joined, prefills, decodes))


def _delays(count: int) -> list[float]:
    """In step, the slower server finds the weights in the CPU's cache, which hides its loss."""
    step_s = random.uniform(*_HEAD_START_S)
    return random.sample([place * step_s for place in range(count)], count)


def _timed(server: Server, request: Request, delay_s: float = 0) -> _Timed:
    time.sleep(delay_s)
    before, queued_before = CpuClocks.of(server.on_the_cpu), cpu_clock.own_queued_ms()
    try:
        reply = server.endpoint.generate(request)
    except RefusedError:
        raise
    except (RequestError, ServerError) as error:
        raise ServerFailedError(server, error) from error
    our_delay_ms = cpu_clock.own_queued_ms() - queued_before
    used = CpuClocks.of(server.on_the_cpu).since(before)
    return _Timed(reply, used.cpu_ms, used.asleep_ms(reply.wall_ms - our_delay_ms))


def _joined(prefill: _Timed, decode: _Timed) -> Reply:
    """A model that can't roll back reads some of the prompt again, which is taken off."""
    first, reply = prefill.reply, decode.reply
    share_read_again = min(1.0, max(0.0, (reply.prompt_n - 1) / max(1, first.prompt_n)))
    predicted_ms = decode.cpu_ms - share_read_again * prefill.cpu_ms
    return replace(
        reply,
        prompt_n=first.prompt_n,
        cache_n=first.cache_n,
        prompt_ms=prefill.cpu_ms + prefill.asleep_ms,
        predicted_ms=predicted_ms,
        predicted_per_second=None,
        wall_ms=prefill.cpu_ms + predicted_ms + max(prefill.asleep_ms, decode.asleep_ms),
        untimed_tokens=first.token_count + first.untimed_tokens + reply.untimed_tokens,
    )


def why_not_on_one_core(arms: Sequence[Arm]) -> str | None:
    """None if CPU time looks like a fair measure of these servers."""
    if not cpu_clock.is_available():
        return "this system doesn't account for CPU time as Linux does"
    if any(arm.device.gpus for arm in arms):
        return "a GPU does the work"
    if not all(arm.launcher.open_on_one_thread for arm in arms):
        return "the server can't be started with one thread"
    if arms[0].cell.setup.concurrency:
        return "requests overlap"
    if any(arm.launcher.target.bytes < _LEAST_BYTES for arm in arms):
        return "the model is tiny, or its size is unknown"
    return None


def seconds_per_launch(arms: Sequence[Arm], prompts: Sequence[Prompt]) -> float:
    """A guess for one prompt, since a try could take a large model minutes."""
    read = statistics.mean(prompt.size for prompt in prompts) / CHARS_PER_TOKEN
    tokens = arms[0].cell.setup.decoding.max_tokens + _WARM_UP_TOKENS + _PREFILL_COST * read
    weights = sum(arm.launcher.target.bytes + arm.launcher.draft.bytes for arm in arms)
    return float(tokens * weights / _BYTES_PER_S)
