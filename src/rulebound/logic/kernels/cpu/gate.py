"""One soft gate on vectors of samples, forward and backward. Dense layers and trees share it."""

from typing import Any

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step


@step(forceinline=True)
def read_table(tables: np.ndarray, gate: int) -> Any:
    """The gate as two lines in its second input, for a first input of 0 and of 1: each an intercept and a slope."""
    t00, t01 = simd.splat(tables, tables[4 * gate]), simd.splat(tables, tables[4 * gate + 1])
    t10, t11 = simd.splat(tables, tables[4 * gate + 2]), simd.splat(tables, tables[4 * gate + 3])
    return t00, t01 - t00, t10, t11 - t10


@step(forceinline=True)
def output(table: Any, a: Any, b: Any) -> Any:
    """Nested interpolation. Unlike the expanded polynomial, it cannot round to a value outside [0, 1]."""
    low, high = table[0] + b * table[1], table[2] + b * table[3]
    return low + a * (high - low)


@step(forceinline=True)
def input_gradients(table: Any, a: Any, b: Any, grad: Any) -> Any:
    low, high = table[0] + b * table[1], table[2] + b * table[3]
    return grad * (high - low), grad * (table[1] + a * (table[3] - table[1]))


@step(forceinline=True)
def table_gradients(a: Any, b: Any, grad: Any) -> Any:
    """The gradients by the outputs at 00, 01, 10 and 11, for each sample."""
    high = grad * a
    low = grad - high
    return low - low * b, low * b, high - high * b, high * b


@step(forceinline=True)
def accumulate(rows: np.ndarray, row: int, value: Any) -> None:
    simd.store(rows, row, simd.load(rows, row) + value)


@step(forceinline=True)
def take(grads: np.ndarray, row: int) -> Any:
    grad = simd.load(grads, row)
    simd.store(grads, row, simd.splat(grads, 0))
    return grad
