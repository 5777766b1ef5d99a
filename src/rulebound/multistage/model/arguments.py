"""Checks of users' arguments that several entry points share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_numbers
from rulebound.modeling.text import shorten

Shapes = Mapping[str, tuple[int, ...]]

SUM_TOLERANCE = 1e-6  # Allows for probabilities that were rounded to float32, or to seven digits.


def finite_numbers(value: Any, what: str) -> np.ndarray:
    numbers = as_numbers(value, what)
    if not np.isfinite(numbers).all():
        raise ModelError(f"{what} is infinite at {np.argwhere(np.isinf(numbers))[0].tolist()}; check the data")
    return numbers


def describe(shapes: Shapes) -> str:
    """Such as `volume[3], cash`."""
    return shorten(", ".join(f"{name}{list(shape) or ''}" for name, shape in shapes.items())) or "none"


def as_vector(value: Any, shapes: Shapes, what: str, *, broadcast: bool = False) -> np.ndarray:
    """One flat vector over named items, from such a vector or from a dictionary by name.

    With `broadcast`, one number stands for every element, or for every element of its item.
    """
    if isinstance(value, Mapping):
        if set(value) != set(shapes):
            raise ModelError(f"{what} must name {describe(shapes)}, but names {shorten(', '.join(map(str, value)))}")
        parts = [as_vector(value[name], {name: shape}, what, broadcast=broadcast) for name, shape in shapes.items()]
        return np.concatenate([np.zeros(0), *parts])
    numbers, size = finite_numbers(value, what), sum(map(math.prod, shapes.values()))
    if broadcast and numbers.ndim == 0:
        return np.full(size, numbers)
    if numbers.size != size:
        raise ModelError(f"{what} needs {size} numbers, for {describe(shapes)}, but has shape {list(numbers.shape)}")
    return numbers.ravel()
