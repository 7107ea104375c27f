"""One sampled token against the baseline's probabilities: could it be drawn, and how likely?"""

import math
from collections.abc import Mapping
from itertools import islice, takewhile

import numpy as np

from pytest_specdec.analysis.basis.intervals import Floats
from pytest_specdec.records import Sampling

_STEP = 0.02  # nats
_NEVER = 1e-4  # a chance, which all the tokens beyond a floor share
_UNCUT_TOKENS = 2000
_SCORED_TOKENS = 20

Logprobs = Mapping[int, float]  # of the likeliest tokens, before the samplers


def distance_to_the_cuts(top: Logprobs, token: int, sampling: Sampling) -> float:
    """The least shift, in nats, that lets `token` through top-k, top-p and min-p."""
    own = _logprob(top, token)
    others = np.sort([value for other, value in top.items() if other != token])[::-1]
    if not len(others):
        return 0.0
    distance = max(0.0, float(others[0]) + _min_p_floor(sampling) - own)
    if 0 < sampling.top_k <= len(others):
        distance = max(distance, float(others[sampling.top_k - 1]) - own)
    if sampling.top_p < 1 and sampling.temperature:
        heat = _temperature_before_cuts(sampling)
        rivals = others[: sampling.top_k - 1] if sampling.top_k > 0 else others
        whole = sampling.top_k > 0 and len(rivals) == sampling.top_k - 1
        # What lies beyond the list only makes the cut wider, so it is all counted in.
        unlisted = 0 if whole else max(0.0, 1 - sum(map(math.exp, top.values())))
        if heat < 1:  # each of those is at most as likely as a short list's last
            unlisted *= math.exp(others[:_SCORED_TOKENS][-1] * (1 / heat - 1))
        while (
            not (heat > 1 and not whole)
            and _mass_above(rivals, own + distance, heat, unlisted) >= sampling.top_p
        ):
            distance += _STEP
    return distance


def distance_below(top: Logprobs, token: int, allowed: int, sampling: Sampling) -> float:
    """The same, when all that is known of a grammar is that it allows the token `allowed`."""
    rivals = sampling.top_k if sampling.top_k > 0 else _UNCUT_TOKENS
    floor = max(_min_p_floor(sampling), sampling.temperature * math.log(_NEVER / rivals))
    return max(0.0, _logprob(top, allowed) + floor - _logprob(top, token))


def excess_logprob(top: Logprobs, token: int, sampling: Sampling) -> tuple[float, float] | None:
    """The token's log-probability less its expectation, and the variance of that.

    Both are given that the draw is among the listed tokens that pass the cuts. So the list
    may be short, and rounding may move a cut. None where the samplers had no such choice.
    """
    ranked = sorted(top, key=top.__getitem__, reverse=True)
    inside = takewhile(lambda other: not distance_to_the_cuts(top, other, sampling), ranked)
    passing = {other: top[other] for other in islice(inside, _SCORED_TOKENS)}
    if token not in passing or len(passing) < 2 or sampling.reshaped or not sampling.temperature:
        return None
    values = np.array(list(passing.values()))
    weights = np.exp((values - values.max()) / sampling.temperature)
    mean = float(np.average(values, weights=weights))
    return passing[token] - mean, float(np.average((values - mean) ** 2, weights=weights))


def _logprob(top: Logprobs, token: int) -> float:
    """A token outside the list is at least as bad as the list's last."""
    return top.get(token, min(top.values()))


def _temperature_before_cuts(sampling: Sampling) -> float:
    return sampling.temperature if sampling.heated_first else 1


def _min_p_floor(sampling: Sampling) -> float:
    """How far below the best token one may lie."""
    if not sampling.temperature:
        return 0
    return (
        _temperature_before_cuts(sampling) * math.log(sampling.min_p)
        if sampling.min_p > 0
        else -math.inf
    )


def _mass_above(rivals: Floats, own: float, heat: float, unlisted: float) -> float:
    weights = np.exp(rivals / heat)
    total = weights.sum() + math.exp(own / heat) + unlisted
    return float(weights[rivals > own].sum() / total)
