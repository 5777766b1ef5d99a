"""How the rounding of parameters carries into functions of them."""

from collections.abc import Callable

import numpy as np


def shares_of_functions(
    values: np.ndarray, errors: np.ndarray, pull_back: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The share of itself by which each of `values[B, F]` may be off. Where parameters nearly cancel, that is large.

    `errors[B, P]` say how far the parameters may be off, and `pull_back` takes a gradient in `values` to them.
    """
    shares = np.zeros(values.shape)
    if not len(values):
        return shares
    for k in range(values.shape[1]):
        seed, sizes = np.zeros(values.shape), np.abs(values[:, k])
        seed[:, k] = 1.0
        off = (np.abs(pull_back(seed)) * errors).sum(axis=1)
        np.divide(off, sizes, out=shares[:, k], where=np.isfinite(off) & (sizes > 0))
    return shares
