"""`L D Lᵀ` of a sparse quasi-definite matrix, which needs no pivoting. Each entry is a vector with a lane a sample."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import BYTES, aligned, load, splat, store, where
from rulebound.solvers import sparsity

LANES = BYTES // 8
_MAX_ENTRIES = 2**31 // BYTES  # 2 GB for one thread.


class LanePattern(NamedTuple):
    """Where the entries below the diagonal are, in the factors' order."""

    start: np.ndarray  # The matrix's row k has the entries start[k]:start[k + 1].
    column: np.ndarray
    lower: sparsity.Pattern


class LaneFactor(NamedTuple):
    pattern: LanePattern
    entries: np.ndarray
    lower: np.ndarray
    inverse: np.ndarray  # Of D.
    work: np.ndarray


def analyse(size: int, rows: np.ndarray, columns: np.ndarray) -> tuple[LanePattern, np.ndarray, np.ndarray]:
    """For distinct off-diagonal pairs: the pattern, each index's new position, and each pair's entry."""
    lower = sparsity.analyse(size, rows, columns, _MAX_ENTRIES, 'use formulation="exact", or a smaller DNF')[0]
    position = np.argsort(lower.order)
    high, low = np.maximum(position[rows], position[columns]), np.minimum(position[rows], position[columns])
    by_row = np.lexsort((low, high))
    start = np.searchsorted(high[by_row], np.arange(size + 1))
    return LanePattern(start, low[by_row].astype(np.uint32), lower), position, np.argsort(by_row)


def new_lanes(count: int) -> np.ndarray:
    lanes = aligned(LANES * count, np.float64)
    lanes[:] = 0
    return lanes


def new_factor(pattern: LanePattern) -> LaneFactor:
    size = len(pattern.start) - 1
    entries, lower = new_lanes(len(pattern.column)), new_lanes(len(pattern.lower.column_rows))
    return LaneFactor(pattern, entries, lower, new_lanes(size), new_lanes(size))


@step
def factorise(factor: LaneFactor, diagonal: np.ndarray, sign: np.ndarray, floor: float) -> None:
    """Row by row. Pivot k has the sign `sign[k]`; where rounding takes it below `floor` in size, that is used."""
    pattern, work, lower, zero = factor.pattern, factor.work, factor.lower, splat(diagonal, 0)
    for k in range(len(factor.pattern.start) - 1):
        pivot = load(diagonal, k)
        for entry in range(pattern.start[k], pattern.start[k + 1]):
            store(work, pattern.column[entry], load(factor.entries, entry))
        for entry in range(pattern.lower.row_starts[k], pattern.lower.row_starts[k + 1]):
            j = pattern.lower.row_columns[entry]
            value, end = load(work, j), pattern.lower.row_entries[entry]
            store(work, j, zero)
            for place in range(pattern.lower.column_starts[j], end):
                i = pattern.lower.column_rows[place]
                store(work, i, load(work, i) - load(lower, place) * value)
            multiplier = value * load(factor.inverse, j)
            store(lower, end, multiplier)
            pivot -= multiplier * value
        side, least = splat(diagonal, sign[k]), splat(diagonal, floor)
        size = where(pivot * side > zero, pivot * side, zero - pivot * side)
        store(factor.inverse, k, side / where(size > least, size, least))


@step
def solve(factor: LaneFactor, vector: np.ndarray) -> None:
    """In place."""
    pattern, lower, size = factor.pattern, factor.lower, len(factor.pattern.start) - 1
    for j in range(size):
        value = load(vector, j)
        for place in range(pattern.lower.column_starts[j], pattern.lower.column_starts[j + 1]):
            i = pattern.lower.column_rows[place]
            store(vector, i, load(vector, i) - load(lower, place) * value)
    for j in range(size - 1, -1, -1):
        value = load(vector, j) * load(factor.inverse, j)
        for place in range(pattern.lower.column_starts[j], pattern.lower.column_starts[j + 1]):
            value -= load(lower, place) * load(vector, pattern.lower.column_rows[place])
        store(vector, j, value)


@step
def subtract_product(
    factor: LaneFactor, diagonal: np.ndarray, vector: np.ndarray, side: np.ndarray, out: np.ndarray
) -> None:
    """`out = side − matrix @ vector`, for the matrix of `factor.entries` and `diagonal`."""
    pattern = factor.pattern
    for k in range(len(factor.pattern.start) - 1):
        here = load(vector, k)
        total = load(side, k) - load(diagonal, k) * here
        for entry in range(pattern.start[k], pattern.start[k + 1]):
            j, value = pattern.column[entry], load(factor.entries, entry)
            total -= value * load(vector, j)
            store(out, j, load(out, j) - value * here)
        store(out, k, total)
