"""Checks of users' arguments that several entry points share."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_numbers
from rulebound.modeling.text import shorten

Shapes = Mapping[str, tuple[int, ...]]


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, but is {value!r}")
    return int(value)


def check_positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive number, but is {value!r}")
    return float(value)


def check_choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ModelError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}")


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
