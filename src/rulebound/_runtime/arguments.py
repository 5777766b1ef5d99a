"""Checks of users' arguments. Each returns the value as a plain Python one, or raises `ModelError` with its name."""

import inspect
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from rulebound.errors import ModelError


def check_count(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ModelError(f"{name} must be a whole number {limits}, but is {value!r}")
    return int(value)


def check_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    """A finite number from `least` to `most`, both included."""
    if not _is_finite(value) or not least <= value <= most:
        limits = " and".join(
            f" of at {side} {limit:g}" for side, limit in (("least", least), ("most", most)) if math.isfinite(limit)
        )
        raise ModelError(f"{name} must be a finite number{limits}, but is {value!r}")
    return float(value)


def check_callable(function: Any, name: str, *arguments: str) -> None:
    """Refuse what cannot be called with so many arguments. A function that shows no signature passes."""
    wanted = f"{name} must be a function ({', '.join(arguments)})"
    if not callable(function):
        raise ModelError(f"{wanted}, but is {function!r}")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ModelError(f"{wanted}, but takes {signature}") from None


def check_positive(value: Any, name: str) -> float:
    if not _is_finite(value) or value <= 0:
        raise ModelError(f"{name} must be a positive number, but is {value!r}")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[Any]) -> Any:
    for choice in choices:
        if (value is None or isinstance(value, str | Real)) and value == choice:
            return choice
    listed = " or ".join(map(repr, choices)) if len(choices) < 3 else f"one of {', '.join(map(repr, choices))}"
    raise ModelError(f"{name} must be {listed}, but is {value!r}")


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
