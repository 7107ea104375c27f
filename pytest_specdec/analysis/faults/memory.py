"""Whether a server grows while it does one thing over and over."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from pytest_specdec.analysis.basis.sample import Pair
from pytest_specdec.records import Record

_LEAK_MIB = 0.5
WINDOW = 8  # steps


def is_growing(records: Sequence[Record]) -> bool:
    return _growth(records) >= _LEAK_MIB


def leak(pairs: Sequence[Pair]) -> float:
    """MiB in each step, if that is clearly more than on the other server. Else 0."""
    ours, theirs = _growth([own for own, _ in pairs]), _growth([base for _, base in pairs])
    return ours if len(pairs) > WINDOW and ours >= 2 * max(0, theirs) + _LEAK_MIB else 0


def _growth(records: Sequence[Record]) -> float:
    """MiB in a usual step, among the last. Buffers fill during the first."""
    held = [(r.usage.ram_mib or 0) + (r.usage.vram_mib or 0) for r in records[-WINDOW - 1 :]]
    steps = [after - before for before, after in pairwise(held)]
    return statistics.median_low(steps) if steps else 0
