"""What the solvers of projections agree on: valid inputs, how an output is held, and how it becomes float32."""

import numpy as np

from rulebound._runtime.jit import step

# How a variable is held: by a row, by a constant (`NO_ROW`), not at all, or at its prediction by the L1 norm.
FREE, AT_PREDICTION = -1, -3

MAX_INPUT = 1e100  # Squares and products of larger numbers could overflow.
INSIDE = 2.0**-23  # Of a row's terms: the spacing of float32.
LONGEST_STEP = 2e-6  # Of the point's length. In a thin wedge the step would be much longer than that spacing.


@step(forceinline=True)
def round_within(value: float, move: float, lower: float, upper: float) -> np.float32:
    """`value` in float32, within its bounds if any number is. `move` is added first if the bounds allow it."""
    if move and lower < value + move < upper:
        value += move
    rounded = np.float32(value)
    if rounded != value and not lower <= rounded <= upper:
        other = np.nextafter(rounded, np.float32(np.inf if rounded < value else -np.inf))
        return other if lower <= other <= upper else rounded
    return rounded


@step(forceinline=True)
def is_valid(values: np.ndarray) -> bool:
    """Whether no input is NaN or too large."""
    count = 0
    for k in range(len(values)):
        count += abs(values[k]) <= MAX_INPUT
    return count == len(values)
