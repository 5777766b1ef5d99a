"""The continuous quadratic knapsack problem: the multiplier at which one row nearly holds over a box.

It is a root of a falling, piecewise linear function (Cominetti, Mascarenhas and Silva, "A Newton's method for the
continuous quadratic knapsack problem", 2014).
"""

import numpy as np

from rulebound._runtime.jit import step

_STEPS = 40


@step(fastmath={"reassoc", "contract"})
def _height_and_slope(
    target: np.ndarray, normal: np.ndarray, lower: np.ndarray, upper: np.ndarray, size: int, multiplier: float
) -> tuple[float, float]:
    height = slope = 0.0
    for i in range(size):
        ideal = target[i] - multiplier * normal[i]
        value = lower[i] if ideal < lower[i] else upper[i] if ideal > upper[i] else ideal
        height += normal[i] * value
        slope += normal[i] * normal[i] if value == ideal else 0.0
    return height, slope


@step
def multiplier_below(
    target: np.ndarray, normal: np.ndarray, lower: np.ndarray, upper: np.ndarray, size: int, limit: float, short: float
) -> float:
    """A multiplier m at which `normal·clip(target − m·normal)` is above `limit` by at least half of `short`, and if
    possible by little more. Newton's method, with bisection where that would leave the bracket."""
    low, high, multiplier, moved = 0.0, np.inf, 0.0, 0.0
    for _ in range(_STEPS):
        height, slope = _height_and_slope(target, normal, lower, upper, size, multiplier)
        off = height - limit - short
        if abs(off) <= 0.5 * short:
            return multiplier
        low, high = (low, multiplier) if off < 0 else (multiplier, high)
        moved = off / slope if slope else max(2 * abs(moved), off)
        multiplier = multiplier + moved if low < multiplier + moved < high else 0.5 * (low + high)
    return low if high < np.inf else 0.0
