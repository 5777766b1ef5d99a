"""Keep a few huge costs, such as a mask of −1e9 on a prediction, from drowning the others in a solver's tolerance."""

import numpy as np

from rulebound.solvers.discrete.linear import LinearSamples

_DROWNING = 1e5  # A constant or a cost that is this many times what is at stake,
_WORTH_IT = 100  # and would shrink by this factor, calls for another solve.
_NO_MOVE = 1e-6  # For a continuous column, whose range is about one.


def regret(samples: LinearSamples, z: np.ndarray) -> np.ndarray:
    """`[B]`: what the points cost beyond each column's cheapest bound. No term is negative, so nothing cancels."""
    return (samples.cost * (z - _cheapest(samples))).sum(axis=1)


def without_outliers(samples: LinearSamples, z: np.ndarray, integer: np.ndarray) -> tuple[np.ndarray, LinearSamples]:
    """The samples whose points `z` were judged too coarsely, and programs for them that keep every better point.

    A column is fixed if its least move would cost more than the point's whole regret. The cost becomes the regret.
    """
    stake, size = regret(samples, z), _size(samples)
    which = np.flatnonzero((stake > 0) & (size > _DROWNING * stake))
    if not len(which):
        return which, samples
    own, n = samples.some(which), len(integer)
    cheapest, is_fixed = _cheapest(own), np.abs(own.cost) * np.where(integer, 0.5, _NO_MOVE) > stake[which, None]
    own.cost[is_fixed] = 0.0
    own.lower[:, :n][is_fixed] = own.upper[:, :n][is_fixed] = cheapest[is_fixed]
    own.offset[:] = -(own.cost * cheapest).sum(axis=1)
    gains = size[which] > _WORTH_IT * _size(own)
    return which[gains], own.some(np.flatnonzero(gains))


def _cheapest(samples: LinearSamples) -> np.ndarray:
    cost, n = samples.cost, samples.cost.shape[1]
    return np.where(cost > 0, samples.lower[:, :n], np.where(cost < 0, samples.upper[:, :n], 0.0))


def _size(samples: LinearSamples) -> np.ndarray:
    return np.abs(samples.offset) + np.abs(samples.cost).max(axis=1, initial=0.0)
