"""How far each function in a nonlinear row may be off, given how far its arguments may be."""

import math

import numpy as np

from rulebound._runtime.jit import step
from rulebound.modeling.recipe import MAX, MUL, NORM, POW, UNDEFINED, Recipe, scalar_function, term_value


@step(forceinline=True)
def _total(recipe: Recipe, term: int, amounts: np.ndarray, lane: int) -> float:
    """`Σ |weight| · amount` over a term's entries."""
    total = 0.0
    for entry in range(recipe.start[term], recipe.start[term + 1]):
        total += abs(recipe.weight[entry]) * amounts[recipe.register[entry], lane]
    return total


@step
def _change(operation: int, a: float, b: float, step_a: float, step_b: float, value: float) -> float:
    """How far a step in either direction moves a function. The lesser counts, since the other may be near a pole."""
    up = abs(scalar_function(operation, a + step_a, b + step_b) - value)
    down = abs(scalar_function(operation, a - step_a, b - step_b) - value)
    return down if math.isnan(up) or down < up else up


@step
def spread(
    recipe: Recipe, values: np.ndarray, allowed: np.ndarray, floors: np.ndarray, lane: int, tolerance: float
) -> None:
    """Fill in `allowed` for the functions. `floors` are the least sizes that registers count as: `x·y` at zero is as
    large as the product of the sizes of `x` and `y`."""
    for function in range(len(recipe.operation)):
        operation, first, last = recipe.operation[function], recipe.first[function], recipe.first[function + 1] - 1
        register = recipe.num_given + function
        value, change, floor = values[register, lane], 0.0, 0.0
        if operation in (MAX, NORM):
            for term in range(first, last + 1):
                if operation == NORM or term_value(recipe, term, values, lane) == value:
                    change = max(change, _total(recipe, term, allowed, lane))
                    floor = max(floor, _total(recipe, term, floors, lane))
        elif operation < UNDEFINED and not recipe.is_rounded[function]:
            a, off_a = term_value(recipe, first, values, lane), _total(recipe, first, allowed, lane)
            b, off_b = term_value(recipe, last, values, lane), _total(recipe, last, allowed, lane)
            if operation == MUL:
                change = abs(a) * off_b + abs(b) * off_a
                floor = _total(recipe, first, floors, lane) * _total(recipe, last, floors, lane)
            else:
                change = _change(operation, a, b, off_a, 0.0, value)
                if last > first and off_b:
                    change += _change(operation, a, b, 0.0, off_b, value)
                if operation == POW and b >= 1 and not off_b:
                    floor = scalar_function(POW, _total(recipe, first, floors, lane), b)
        floors[register, lane] = floor
        amount = max(change, tolerance * max(abs(value), floor))
        allowed[register, lane] = amount if math.isfinite(amount) else 0.0
