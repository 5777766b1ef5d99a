"""Noticing input that is in other units than an encoder's thresholds."""

import math
from typing import NamedTuple

import numpy as np

from rulebound.errors import ModelError

_IMAGE_FEATURES = 64  # With this many features, bytes that never pass 1 are not data in the same units.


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
