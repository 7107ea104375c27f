"""A cost by the depth of the context, from requests at a few depths."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import Floats

SHALLOW = 512  # tokens, below which depth makes no difference


class Curve:
    """A ratio of sums for each doubling of the depth, joined by lines.

    With `rises`, it goes on rising past the deepest, as the cost of a token does.
    """

    def __init__(self, depth: Floats, amount: Floats, per: Floats, rises: bool = False) -> None:
        band = bands(depth)
        totals = np.bincount(band, per)
        self._depths = np.bincount(band, depth * per) / totals
        self._values = np.bincount(band, amount) / totals
        self._slope = 0.0
        if rises and self._depths[-1] > 1.5 * abs(self._depths[0]):
            self._slope = max(0.0, float(np.polyfit(depth, amount / per, 1, w=np.sqrt(per))[0]))

    def at(self, depth: Floats) -> Floats:
        beyond = np.maximum(0, depth - self._depths[-1])
        return np.asarray(np.interp(depth, self._depths, self._values) + self._slope * beyond)


def bands(depth: Floats) -> NDArray[Any]:
    """Each depth's band. Bands are a doubling wide, and are numbered from the shallowest."""
    halvings = np.round(np.log2(max(depth.max(), 1) / np.maximum(depth, SHALLOW)))
    return np.unique(-np.maximum(halvings, 0), return_inverse=True)[1]


def nearest_band(depth: Floats, timed_depth: Floats) -> NDArray[Any]:
    """For each depth, the band of the timed request that is nearest to it."""
    order = np.argsort(timed_depth)
    places = np.interp(depth, timed_depth[order], np.arange(len(order)))
    return np.asarray(bands(timed_depth)[order[places.round().astype(int)]])
