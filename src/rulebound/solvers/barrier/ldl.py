"""`L D Lᵀ` factors of a sparse symmetric matrix whose pattern is known in advance, with no pivoting.

That is stable enough for the regularised KKT matrices of interior-point methods, whose signs of `D` give the inertia.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.sparsity import Pattern

MAX_ENTRIES = 2**26  # In L. Past it, the pattern's indices alone would take gigabytes.


class Factors(NamedTuple):
    """The matrix before `factor`, and its factors afterwards."""

    entries: np.ndarray  # At the places that `analyse` gave. A spare last one takes what is to be ignored.
    diagonal: np.ndarray  # By position; `factor` inverts it.
    work: np.ndarray


def make_factors(pattern: Pattern) -> Factors:
    return Factors(np.zeros(len(pattern.column_rows) + 1), np.zeros(len(pattern.order)), np.zeros(len(pattern.order)))


@step(fastmath={"contract"})
def factor(pattern: Pattern, factors: Factors) -> int:
    """Factor in place, a row at a time. Returns the number of negative pivots, or −1 if one is zero or not a number."""
    entries, row, negative = factors.entries, factors.work, 0
    for k in range(len(pattern.order)):
        for e in range(pattern.row_starts[k], pattern.row_starts[k + 1]):
            row[pattern.row_columns[e]] = entries[pattern.row_entries[e]]
        pivot = factors.diagonal[k]
        for e in range(pattern.row_starts[k], pattern.row_starts[k + 1]):
            j, place = pattern.row_columns[e], pattern.row_entries[e]
            value = row[j]
            for above in range(pattern.column_starts[j], place):
                row[pattern.column_rows[above]] -= entries[above] * value
            entries[place] = value * factors.diagonal[j]
            pivot -= entries[place] * value
        if not 0 < abs(pivot) < np.inf:
            return -1
        factors.diagonal[k] = 1 / pivot
        negative += pivot < 0
    return negative


@step(fastmath={"contract"})
def add_solution(pattern: Pattern, factors: Factors, right: np.ndarray, total: np.ndarray) -> None:
    """Add the solution for the right side `right` to `total`."""
    work, size = factors.work, len(pattern.order)
    for k in range(size):
        work[k] = right[pattern.order[k]]
    for j in range(size):
        value = work[j]
        for e in range(pattern.column_starts[j], pattern.column_starts[j + 1]):
            work[pattern.column_rows[e]] -= factors.entries[e] * value
    for j in range(size - 1, -1, -1):
        value = work[j] * factors.diagonal[j]
        for e in range(pattern.column_starts[j], pattern.column_starts[j + 1]):
            value -= factors.entries[e] * work[pattern.column_rows[e]]
        work[j] = value
        total[pattern.order[j]] += value
