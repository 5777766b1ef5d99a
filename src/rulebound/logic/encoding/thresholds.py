"""Choosing thresholds from data, comparing with them in any dtype, and noticing input in the wrong units."""

import math
from typing import NamedTuple

import numpy as np

from rulebound.errors import ModelError

_IMAGE_FEATURES = 64  # With this many features, bytes that never pass 1 are not data in the same units.
# How many bins a dominant value counts as. The extra half puts the next cut closer to it, which tells faint pixels from
# an image's background and lowered the validation loss on Fashion-MNIST.
_HEAVY_BINS = 1.5
_BYTES_AT_ONCE = 2**20  # `bincount` copies its input to 64 bits.


class Limits(NamedTuple):
    """What an encoder accepts. Input beyond these limits is in other units than the thresholds."""

    low: float = -math.inf
    high: float = math.inf
    bytes: float = 0.0  # 1 if the thresholds are for pixels in 0..255, so that pixels in 0..1 are a mistake.


UNIFORM_LIMITS = Limits(-1.0, 2.0)  # Room for noise and interpolation on data that is meant to lie in 0..1.
# Data that happened to lie in 0..1 may have outliers of any size. It is in other units only if most of the input's
# nonzero values, and enough of them to rule out chance, lie beyond these limits.
UNIT_LIMITS = Limits(-16.0, 16.0)
FEWEST_FAR_VALUES = 8


def limits_for(low: float, high: float) -> Limits:
    """The limits for data, or thresholds, that span `low` to `high`."""
    if low >= 0 and 0 < high <= 1:
        return UNIT_LIMITS
    return Limits(bytes=float(low >= 0 and 128 <= high <= 255))


def limits_for_data(data: np.ndarray, low: float, high: float, *, is_table: bool) -> Limits:
    """For training data `[samples, features]`. It is not pixels if it has named columns, or a sample in 0..1."""
    limits = limits_for(low, high)
    if limits.bytes and (is_table or (data.dtype.kind == "f" and (data[data.max(1) <= 1] % 1).any())):
        return Limits()
    return limits


def check_range(x: np.ndarray, limits: Limits) -> None:
    """Raise if `[samples, features]` holds NaN or is plainly in other units than the thresholds."""
    if x.size == 0 or (x.dtype.kind != "f" and limits.high == math.inf):
        return
    low, high = float(x.min()), float(x.max())
    if math.isnan(low):
        sample, feature = np.argwhere(np.isnan(x))[0]
        raise ModelError(f"Feature {feature} of sample {sample} is NaN. Fill in missing values before encoding.")
    if (low < limits.low or high > limits.high) and (limits != UNIT_LIMITS or _is_mostly_far(x, limits)):
        raise ModelError(
            f"The thresholds are for values in 0..1, but the input spans {low:g} to {high:g}. Scale it (pixels: divide "
            "by 255), give the encoder thresholds in the input's units, or build it with check_range=False."
        )
    check_not_scaled(x, limits)


def _is_mostly_far(x: np.ndarray, limits: Limits) -> bool:
    far = np.count_nonzero((x < limits.low) | (x > limits.high))
    return bool(far >= FEWEST_FAR_VALUES and 2 * far > np.count_nonzero(x))


def check_not_scaled(x: np.ndarray, limits: Limits) -> None:
    """Raise if pixels that should be in 0..255 were divided by 255. Looks at one sample only, if that is bright."""
    suspect = limits.bytes and x.dtype.kind == "f" and len(x) and x.shape[1] >= _IMAGE_FEATURES
    if suspect and x[0].max() <= 1 and x.max() <= 1 and x.min() >= 0 and (x % 1).any():
        raise ModelError(
            "The thresholds are for pixels in 0..255, but no input is above 1. Pass the pixels unscaled, "
            "or build the encoder with check_range=False."
        )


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
