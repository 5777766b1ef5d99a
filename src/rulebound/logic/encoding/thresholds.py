"""Choosing thresholds from data, and comparing with them in any dtype."""

import math

import numpy as np

# How many bins a dominant value counts as. The extra half puts the next cut closer to it, which tells faint pixels from
# an image's background and lowered the validation loss on Fashion-MNIST.
_HEAVY_BINS = 1.5
_BYTES_AT_ONCE = 2**20  # `bincount` copies its input to 64 bits.


def in_dtype(thresholds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Thresholds as an input of `dtype` is compared with them.

    For floats they are rounded to that dtype, as NumPy and torch round a Python number, so that 0.2 lies on the
    threshold 0.2 in float32 and float64 alike. For integers they are floored, which changes no comparison.
    """
    if dtype.kind != "f":
        return np.floor(thresholds)
    with np.errstate(over="ignore"):
        return thresholds.astype(np.promote_types(dtype, np.float32)).astype(dtype)  # As torch rounds to half.


def _tally(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and how often each comes. Bytes are counted, which is far faster than sorting."""
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    values = values.reshape(-1)
    sizes = np.zeros(256, np.int64)
    for start in range(0, len(values), _BYTES_AT_ONCE):
        sizes += np.bincount(values[start : start + _BYTES_AT_ONCE], minlength=256)
    return np.flatnonzero(sizes), sizes[sizes > 0]


def fit_thresholds(values: np.ndarray, count: int) -> np.ndarray:
    """Cut one feature's values into `count + 1` bins of nearly equal size, halfway between distinct values.

    A value that fills more than a bin, like an image's background, gets one bin, and the rest share the others. With
    too few distinct values, cuts repeat, since a copy of a bit is more use to a network than a constant.
    """
    distinct, sizes = _tally(values)
    gaps, order = len(distinct) - 1, np.arange(count)
    if gaps == 0:
        return np.full(count, distinct[0], np.float64)
    if gaps <= count:
        cuts = order * gaps // count
    else:
        heaviest = np.sort(sizes[sizes > 1])[::-1][: math.ceil((count + 1) / _HEAVY_BINS) - 1]
        # The size of a bin if the 0, 1, 2, ... heaviest values are capped. The least is the one that is consistent.
        rest = values.size - np.append(0, heaviest.cumsum())
        bin_size = (rest / (count + 1 - _HEAVY_BINS * np.arange(len(rest)))).min()
        weights = np.minimum(sizes, math.ceil(_HEAVY_BINS * bin_size))
        below = weights.cumsum()
        wanted = below[-1] * (order + 1) / (count + 1)
        cuts = np.searchsorted(below, np.ceil(wanted).astype(np.int64))
        cuts -= wanted <= below[cuts] - weights[cuts] / 2  # Cut on the nearer side of the value that is hit.
        cuts = np.maximum.accumulate(np.clip(cuts - order, 0, gaps - count)) + order  # No cut comes twice.
    low, high = distinct[cuts].astype(np.float64), distinct[cuts + 1]
    middle = low / 2 + high.astype(np.float64) / 2
    return np.where(in_dtype(middle, values.dtype) < high, middle, low)  # Adjacent floats have nothing between them.
