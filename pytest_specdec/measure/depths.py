"""The depths of context that we try where the user's requests name none."""

from itertools import count, takewhile

SHALLOWEST = 1024  # tokens


def doubling_depths(reach: int) -> list[int]:
    """Up to `reach`, which is the last."""
    halved = (reach >> power for power in count())
    return sorted(takewhile(lambda depth: depth >= SHALLOWEST, halved))
