"""Could the samplers have drawn a token? A margin between two tokens says nothing there."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import bdtr

from pytest_specdec.records import Sampling

_STEP = 0.02  # nats


def distance_to_the_cuts(
    top: Mapping[int, float], token: int, sampling: Sampling, allowed: int | None = None
) -> float:
    """The least shift, in nats, that lets `token` through top-k, top-p and min-p.

    `top` are log-probabilities before sampling. `allowed` is a token that a grammar took there.
    """
    own = top.get(token, min(top.values()))
    heat = sampling.temperature if sampling.heated_first else 1
    floor = heat * math.log(sampling.min_p) if sampling.min_p > 0 else -math.inf
    floor = floor if sampling.temperature else 0
    if sampling.constrained:  # the cuts then apply among tokens that we can't list
        return max(0.0, top.get(allowed or -1, min(top.values())) + floor - own)
    others = np.sort([value for other, value in top.items() if other != token])[::-1]
    if not len(others):
        return 0.0
    distance = max(0.0, float(others[0]) + floor - own)
    if 0 < sampling.top_k <= len(others):
        distance = max(distance, float(others[sampling.top_k - 1]) - own)
    if sampling.top_p < 1 and sampling.temperature:
        rivals = others[: sampling.top_k - 1] if sampling.top_k > 0 else others
        whole = sampling.top_k > 0 and len(rivals) == sampling.top_k - 1
        # What lies beyond the list only makes the cut wider, so it is all counted in.
        unlisted = 0 if whole else max(0.0, 1 - sum(map(math.exp, top.values())))
        while (
            not (heat > 1 and not whole)
            and _mass_above(rivals, own + distance, heat, unlisted) >= sampling.top_p
        ):
            distance += _STEP
    return distance


def _mass_above(
    rivals: Sequence[float] | np.ndarray, own: float, heat: float, unlisted: float
) -> float:
    weights = np.exp(np.asarray(rivals) / heat)
    total = weights.sum() + math.exp(own / heat) + unlisted
    return float(weights[np.asarray(rivals) > own].sum() / total)


def chance_of_lean(odds: Sequence[float]) -> float:
    """Two sound servers draw from one distribution, so either's token is as often the likelier."""
    worse, better = sum(value > 0 for value in odds), sum(value < 0 for value in odds)
    return min(1.0, 2 * float(bdtr(min(worse, better), worse + better, 0.5))) if odds else 1.0
