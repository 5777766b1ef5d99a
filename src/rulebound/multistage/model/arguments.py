"""Checks of users' arguments that several entry points share."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_numbers
from rulebound.modeling.labels import Labels, check_order, labels_in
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


def check_labels(found: Collection[Labels], shapes: Shapes, what: str) -> None:
    """Refuse labels that are out of the order of the elements, whose names are such as `volume[0]` and `cash`."""
    if found:
        names = [f"{name}{list(index) or ''}" for name, shape in shapes.items() for index in np.ndindex(shape)]
        check_order(found, names, what, may_mix=True)


def as_vector(value: Any, shapes: Shapes, what: str, *, broadcast: bool = False) -> np.ndarray:
    """One flat vector over named items, from such a vector, or from a dictionary or a series by name.

    With `broadcast`, one number stands for every element, or for every element of its item.
    """
    if not isinstance(value, Mapping) and (labels := labels_in(value)):
        if set(*labels) == set(shapes):
            value = {name: value[name] for name in shapes}
        else:
            check_labels(labels, shapes, what)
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
