"""Checks of the samples that users pass."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound.errors import ModelError


def check_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise ModelError(f"The input must be a tensor, not {type(x).__name__}. Convert it with torch.as_tensor.")
    if x.is_complex() or x.is_sparse:
        raise ModelError(f"The input must be real and dense, not {x.dtype} in the layout {x.layout}.")


def to_array(data: Any, name: str) -> np.ndarray:
    """Numbers in a tensor, an array, nested lists or a data frame, as an array."""
    if isinstance(data, Tensor):
        data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
    try:
        array = np.asarray(data)
        array = array.astype(np.float64) if array.dtype.kind == "O" else array  # A data frame of mixed types.
    except (TypeError, ValueError) as error:
        raise ModelError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def finite_range(data: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of a training set `[samples, features]`, which must be finite."""
    low, high = float(data.min()), float(data.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        sample, feature = np.argwhere(~np.isfinite(data))[0]
        raise ModelError(
            f"Feature {feature} of sample {sample} is {data[sample, feature]}. "
            "Features must be finite; only a data frame may have missing values."
        )
    return low, high


def batch_shape(
    shape: tuple[int, ...], features: int, owner: str, image: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """The leading axes of an input whose samples have `features` values: in the last axis, or in several, as images.

    Several axes never include the first, so that a batch of samples of the wrong width is not read as one sample. If
    the shape of the `image` is known, they must be that shape, with or without a single channel's axis.
    """
    if shape and shape[-1] == features:
        return shape[:-1]
    if image:
        for sample in (image, image[1:]) if image[0] == 1 else (image,):
            if shape[-len(sample) :] == sample:
                return shape[: -len(sample)]
        raise ModelError(f"{owner} takes images of shape {list(image)}, but the input has shape {list(shape)}.")
    for axes in range(len(shape) - 1, 1, -1):  # The most axes first: [B, 1, 28, 28] is B samples.
        if math.prod(shape[-axes:]) == features:
            return shape[:-axes]
    raise ModelError(f"{owner} takes {features} features, as [..., {features}], but the input has shape {list(shape)}.")
