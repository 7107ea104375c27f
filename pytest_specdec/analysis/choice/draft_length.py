"""The time saved at any draft length, from the counts and costs of the lengths that ran."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_specdec.analysis.session.saving import Saving
from pytest_specdec.analysis.speed.cost_model import alpha_from_accepted, expected_accepted


@dataclass(frozen=True)
class Measured:
    k: int
    tokens_per_round: float
    saving: Saving


def predicted_speedup(k: int, measured: Sequence[Measured]) -> float:
    """A round's cost is close to a line in k, and a draft is right as often as its neighbours'."""
    measured = sorted(measured, key=lambda own: own.k)
    lengths = [own.k for own in measured]
    alphas = [alpha_from_accepted(own.tokens_per_round - 1, own.k) for own in measured]
    # In the baseline's tokens. With one length measured, a round without a draft is the other end.
    points = {own.k: own.tokens_per_round * (1 - own.saving.decode_time_saved) for own in measured}
    ends, costs = zip(*(points if len(points) > 1 else {0: 1.0} | points).items(), strict=True)
    slope = max(0, (costs[-1] - costs[0]) / (ends[-1] - ends[0]))
    beyond = k - np.clip(k, ends[0], ends[-1])
    cost = max(1, np.interp(k, ends, costs) + slope * beyond)
    decoding = cost / (1 + expected_accepted(float(np.interp(k, lengths, alphas)), k))
    nearest = min(measured, key=lambda own: abs(own.k - k)).saving
    prefill = nearest.prefill_share * (1 - (nearest.prefill_time_saved or 0))
    return float(1 / (prefill + (1 - nearest.prefill_share) * decoding))
