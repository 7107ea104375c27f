"""What it costs the target to check several tokens at once, which no drafter can undercut."""

import random
import statistics
import time
from collections import defaultdict

from pytest_specdec.engine import Endpoint, Request

DRAFT_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_TEXT = "A river runs down to the sea, and the boats follow it past farms and towns. "
_DEPTHS = (64, 448)  # of the context, in tokens
_PASSES = (3, 25)


def checking_costs(endpoint: Endpoint, ctx: int, seconds: float) -> dict[int, list[float]]:
    """For each k, the time of a pass over k + 1 tokens, in units of the single passes around it."""
    ids = endpoint.encode(_TEXT * 30)[: min(_DEPTHS[1], ctx - 4)]
    start = min(_DEPTHS[0], len(ids) // 4)
    at, costs, deadline = len(ids), defaultdict(list), time.monotonic() + seconds

    def one_pass(size: int) -> float | None:
        nonlocal at
        at += size
        piece = endpoint.time_slice(Request(ids=ids[:at], max_tokens=1, greedy=True, cached=True))[
            0
        ]
        return piece.prefill_ms if piece.prefill_n == size else None

    for lap in range(_PASSES[1]):
        for k in random.Random(lap).sample(DRAFT_LENGTHS, len(DRAFT_LENGTHS)):
            if at + k + 3 > len(ids):
                at = 0
                one_pass(start)
            before, whole, after = one_pass(1), one_pass(k + 1), one_pass(1)
            if before and whole and after:
                costs[k].append(whole / statistics.mean([before, after]))
        if lap + 1 >= _PASSES[0] and time.monotonic() > deadline:
            break
    return dict(sorted(costs.items()))
