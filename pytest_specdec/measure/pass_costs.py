"""How long one pass of a model takes, by the number of tokens in it."""

import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, median

from pytest_specdec.abilities import TimesRounds, needed
from pytest_specdec.deadline import Countdown, countdown
from pytest_specdec.engine import Request
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.servers import Server, ServerPool
from pytest_specdec.records import Latencies

_TEXT = "A river runs down to the sea, and the boats follow it past farms and towns. "
_DEPTHS = (64, 448)  # of the context, in tokens
_LAPS = (3, 25)


def pass_costs(pool: ServerPool, arm: Arm, sizes: Sequence[int], seconds: float = 0) -> Latencies:
    """Empty if the server keeps no prompt cache. Raises RequestError."""

    def probe(server: Server) -> Latencies:
        endpoint = needed(server.endpoint, TimesRounds, "time a pass")
        ctx = server.started.ctx or arm.cell.setup.decoding.ctx
        return _Passes(endpoint, ctx).timed(sizes, countdown(seconds))

    try:
        return pool.attempt(arm, probe)
    finally:
        pool.close()


class _Passes:
    """Reads on through one text, a few tokens at a time."""

    def __init__(self, endpoint: TimesRounds, ctx: int) -> None:
        self._endpoint, self._ids = (
            endpoint,
            endpoint.encode(_TEXT * 30)[: min(_DEPTHS[1], ctx - 4)],
        )
        self._start, self._read, self._count = min(_DEPTHS[0], len(self._ids) // 4), 0, 0

    def timed(self, sizes: Sequence[int], left: Countdown) -> Latencies:
        """Each size is timed between two single passes, which share its noise."""
        sizes = [size for size in sizes if size > 1 and self._start + size + 2 <= len(self._ids)]
        singles, ratios = list[float](), defaultdict(list)
        for lap in range(_LAPS[1]):
            for size in random.Random(lap).sample(sizes, len(sizes)):
                if not 0 < self._read <= len(self._ids) - size - 2:
                    self._read = 0
                    self._pass(self._start)
                before, whole, after = self._pass(1), self._pass(size), self._pass(1)
                if before and whole and after:
                    singles += [before, after]
                    ratios[size].append(whole / mean([before, after]))
            if lap + 1 >= _LAPS[0] and left() < 0:
                break
        costs = {size: max(1, median(own)) for size, own in sorted(ratios.items())}
        ms = {size: cost * median(singles) for size, cost in ({1: 1} | costs).items() if singles}
        return Latencies(ms, self._count)

    def _pass(self, size: int) -> float | None:
        self._read, self._count = self._read + size, self._count + 1
        request = Request(ids=self._ids[: self._read], max_tokens=1, greedy=True, cached=True)
        reply = self._endpoint.generate(request)
        return reply.prompt_ms if reply.prompt_n == size else None
