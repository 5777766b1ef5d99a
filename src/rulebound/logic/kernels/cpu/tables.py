"""Weights to gate tables, and gradients back. This is all that the two parametrizations do not share.

It is `formula.tables` again because torch's own sine and softmax would take a fifth of a training step.
"""

import math

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.kernels.tiles import Matrix, load_tile, store_tile

SCRATCH_ROWS = 24  # 16 logits, then two tables.
_TABLE, _GRADIENT = 16, 20
_SINE_SERIES = tuple((-1) ** term / math.factorial(2 * term + 1) for term in reversed(range(7)))  # Error under 1e-9.


@step(forceinline=True, fastmath={"contract"})
def _sine(angle: float, exact: bool) -> float:
    """The C library's sine for float64. For float32, a series without branches, which vectorises."""
    if exact:
        return math.sin(angle)
    half_turns = np.rint(angle * (1 / math.pi))
    rest = angle - half_turns * math.pi
    series = 0.0
    for coefficient in _SINE_SERIES:
        series = series * (rest * rest) + coefficient
    return series * rest * (1 - 4 * (0.5 * half_turns - np.floor(0.5 * half_turns)))


@step
def iwp_tables(weight: np.ndarray, hard: bool, tables: np.ndarray) -> None:
    """All arrays in this module are flat."""
    for index in range(tables.size):
        tables[index] = 0.5 + 0.5 * _sine(np.float64(weight[index]), simd.lanes(tables) == 8)
    if hard:
        for index in range(tables.size):
            tables[index] = np.rint(tables[index])


@step
def iwp_gradient(weight: np.ndarray, by_table: np.ndarray, gradient: np.ndarray) -> None:
    for index in range(by_table.size):
        gradient[index] = by_table[index] * 0.5 * _sine(weight[index] + math.pi / 2, simd.lanes(by_table) == 8)


@step(forceinline=True)
def _matrix(array: np.ndarray, columns: int) -> Matrix:
    return Matrix(np.intp(array.ctypes.data), array.size // columns, columns, columns, 1)


@step
def _softmax(rows: np.ndarray, hard: bool) -> None:
    """With a gate in each lane, turn 16 rows of logits into probabilities, and add those up into the table rows."""
    zero, one, best = simd.splat(rows, 0), simd.splat(rows, 1), simd.load(rows, 0)
    for function in range(16):
        logit = simd.load(rows, function)
        best = simd.where(logit > best, logit, best)
    total = zero
    for function in range(16):
        excess = simd.load(rows, function) - best
        odds = simd.where((excess == zero) & (total == zero), one, zero) if hard else simd.exp(excess)
        simd.store(rows, function, odds)
        total += odds
    for corner in range(4):
        ones = zero
        for function in range(16):
            if function & (8 >> corner):
                ones += simd.load(rows, function)
        simd.store(rows, _TABLE + corner, ones / total)
    for function in range(16):
        simd.store(rows, function, simd.load(rows, function) * (one / total))


@step
def op_tables(weight: np.ndarray, hard: bool, tables: np.ndarray, rows: np.ndarray) -> None:
    """`rows` is scratch space."""
    for gate in range(0, tables.size // 4, simd.lanes(rows)):
        load_tile(_matrix(weight, 16), gate, rows, 0)
        _softmax(rows, hard)
        store_tile(rows, _TABLE, _matrix(tables, 4), gate)


@step
def op_gradient(weight: np.ndarray, by_table: np.ndarray, gradient: np.ndarray, rows: np.ndarray) -> None:
    """A logit's gradient is its probability times `(its truth table - the soft table) · by_table`."""
    for gate in range(0, by_table.size // 4, simd.lanes(rows)):
        load_tile(_matrix(weight, 16), gate, rows, 0)
        load_tile(_matrix(by_table, 4), gate, rows, _GRADIENT)
        _softmax(rows, False)
        for function in range(16):
            gain = simd.splat(rows, 0)
            for corner in range(4):
                bit = simd.splat(rows, (function >> (3 - corner)) & 1)
                gain += (bit - simd.load(rows, _TABLE + corner)) * simd.load(rows, _GRADIENT + corner)
            simd.store(rows, function, simd.load(rows, function) * gain)
        store_tile(rows, 0, _matrix(gradient, 16), gate)
