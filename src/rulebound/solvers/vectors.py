"""Vector steps that the solvers share. Those with a `size` work on so many leading entries."""

import numpy as np

from rulebound._runtime.jit import step


@step
def copy_to(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@step(fastmath={"reassoc", "contract"})
def dot(left: np.ndarray, right: np.ndarray, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += left[i] * right[i]
    return total


@step(fastmath={"contract"})
def add_scaled(target: np.ndarray, factor: float, source: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] += factor * source[i]


@step
def copy(target: np.ndarray, source: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] = source[i]


@step
def scale_into(target: np.ndarray, factor: float, source: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] = factor * source[i]


@step
def clear(target: np.ndarray, size: int) -> None:
    for i in range(size):
        target[i] = -0.0  # Plain zero would become a call to memset, which is slow for a few numbers.
