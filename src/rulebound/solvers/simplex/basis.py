"""The linear algebra of the simplex method: a sparse matrix, and the dense inverse of a basis of its columns.

A program `lower <= [x, A x] <= upper` becomes `[A, −I] z = 0` with bounds on all `n + m` variables `z`. The last `m`
are the rows' logical variables, and their reduced costs are the rows' duals.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.program import AT_LOWER, BASIC, FIXED, Instance

PIVOT_TOLERANCE = 1e-9  # In a matrix with entries near one, a smaller pivot is taken for round-off.
_NEGLIGIBLE = 1e-14  # Left in the inverse, such remains of cancellation would make every update dense.
_ROUND_OFF = 4e-16  # A residual this small, relative to its terms, cannot be improved.
_HARMLESS = 1e-12  # And one this small is no sign of drift.


class Lp(NamedTuple):
    """`[A, −I]` by rows, an index of it by columns, and the costs and bounds `[n + m]`."""

    row_starts: np.ndarray
    row_columns: np.ndarray
    entries: np.ndarray
    column_starts: np.ndarray
    column_rows: np.ndarray
    column_entries: np.ndarray  # Places in `entries`, so that a coefficient is stored once.
    cost: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Basis(NamedTuple):
    """What one solve hands to the next."""

    inverse: np.ndarray  # [m, m]; `inverse[i]` is column i of the inverse.
    basic: np.ndarray  # [m], the variable at each position.
    side: np.ndarray  # [n + m]
    values: np.ndarray  # [n + m]
    reduced: np.ndarray  # [n + m]
    age: np.ndarray  # [1], updates since the inverse was built.


class Scratch(NamedTuple):
    """One thread's work space."""

    column: np.ndarray  # [m]
    row: np.ndarray  # [n + m]; after INFEASIBLE, nonzero at the variables and rows whose bounds conflict.
    candidates: np.ndarray  # [n + m]
    box_lower: np.ndarray  # [n + m]
    box_upper: np.ndarray  # [n + m]


def make_lp(program: Instance) -> Lp:
    """The simplex's form of a program, which should be scaled.

    Entry `e` of the program lands at `entries[e + program.rows[e]]`.
    """
    m, n = program.shape
    rows = np.concatenate([program.rows, np.arange(m)])
    by_row = np.argsort(rows, kind="stable")
    rows, columns = rows[by_row], np.concatenate([program.columns, n + np.arange(m)])[by_row]
    by_column = np.argsort(columns, kind="stable")
    return Lp(  # Unsigned indices spare the kernels a test for negative ones.
        row_starts=np.searchsorted(rows, np.arange(m + 1)).astype(np.uint32),
        row_columns=columns.astype(np.uint32),
        entries=np.concatenate([program.entries, -np.ones(m)])[by_row],
        column_starts=np.searchsorted(columns[by_column], np.arange(n + m + 1)).astype(np.uint32),
        column_rows=rows[by_column].astype(np.uint32),
        column_entries=by_column.astype(np.uint32),
        cost=np.concatenate([program.cost, np.zeros(m)]),
        lower=program.lower.astype(float),
        upper=program.upper.astype(float),
    )


def make_basis(m: int, n: int) -> Basis:
    """The basis of all logical variables. Its first solve must be told `NEW_COSTS`."""
    side = np.repeat(np.array([AT_LOWER, BASIC], np.int8), [n, m])
    basic = np.arange(n, n + m, dtype=np.uint32)
    return Basis(-np.eye(m), basic, side, np.zeros(n + m), np.zeros(n + m), np.zeros(1, np.int64))


@step(fastmath={"contract"}, forceinline=True)
def add_scaled(total: np.ndarray, factor: float, vector: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * vector[i]


@step(forceinline=True)
def clear(vector: np.ndarray) -> None:
    for i in range(len(vector)):
        vector[i] = 0.0


@step(forceinline=True)
def add_row(lp: Lp, row: int, factor: float, total: np.ndarray) -> None:
    for e in range(lp.row_starts[row], lp.row_starts[row + 1]):
        total[lp.row_columns[e]] += factor * lp.entries[e]


@step
def tableau_column(lp: Lp, basis: Basis, variable: int, column: np.ndarray) -> None:
    """How fast each basic variable falls as `variable` rises."""
    clear(column)
    for e in range(lp.column_starts[variable], lp.column_starts[variable + 1]):
        add_scaled(column, lp.entries[lp.column_entries[e]], basis.inverse[lp.column_rows[e]])


@step
def tableau_row(lp: Lp, basis: Basis, position: int, row: np.ndarray) -> None:
    """How fast the basic variable at `position` falls as each variable rises."""
    clear(row)
    for i in range(len(basis.basic)):
        weight = basis.inverse[i, position]
        if abs(weight) > _NEGLIGIBLE:
            add_row(lp, i, weight, row)


@step
def exchange(basis: Basis, position: int, entering: int, column: np.ndarray) -> None:
    """Put `entering`, whose tableau column is given, at `position`. The caller gives the leaving variable a side."""
    inverse_pivot = 1.0 / column[position]
    for i in range(len(column)):
        factor = basis.inverse[i, position]
        if abs(factor) > _NEGLIGIBLE:
            factor *= inverse_pivot
            add_scaled(basis.inverse[i], -factor, column)
            basis.inverse[i, position] = factor
        elif factor != 0.0:
            basis.inverse[i, position] = 0.0
    basis.basic[position] = entering
    basis.side[entering] = BASIC
    basis.age[0] += 1


@step
def refactor(lp: Lp, basis: Basis, column: np.ndarray) -> None:
    """Invert the basic columns afresh. Logical variables stand in for any that have become dependent."""
    m = len(basis.basic)
    n = len(basis.side) - m
    for i in range(m):
        clear(basis.inverse[i])
        basis.inverse[i, i] = -1.0
        basis.basic[i] = n + i
    for variable in range(n):
        if basis.side[variable] == BASIC:
            tableau_column(lp, basis, variable, column)
            position, largest = -1, PIVOT_TOLERANCE
            for i in range(m):
                if abs(column[i]) > largest and basis.side[basis.basic[i]] != BASIC:
                    position, largest = i, abs(column[i])
            if position >= 0:
                exchange(basis, position, variable, column)
            else:
                basis.side[variable] = AT_LOWER
    for variable in basis.basic:
        basis.side[variable] = BASIC
    clear(basis.values)
    basis.age[0] = 0


@step
def expel_fixed(lp: Lp, basis: Basis, scratch: Scratch) -> None:
    """Swap fixed variables out of the basis, never to return: the solution then responds to their bounds."""
    for position in range(len(basis.basic)):
        leaving = basis.basic[position]
        if lp.lower[leaving] == lp.upper[leaving]:
            tableau_row(lp, basis, position, scratch.row)
            entering, largest = -1, PIVOT_TOLERANCE
            for j in range(len(basis.side)):
                if abs(scratch.row[j]) > largest and basis.side[j] != BASIC and lp.lower[j] < lp.upper[j]:
                    entering, largest = j, abs(scratch.row[j])
            if entering >= 0:
                tableau_column(lp, basis, entering, scratch.column)
                exchange(basis, position, entering, scratch.column)
                basis.side[leaving] = FIXED


@step
def price(lp: Lp, basis: Basis) -> None:
    """Compute the reduced costs afresh."""
    for j in range(len(lp.cost)):
        basis.reduced[j] = lp.cost[j]
    for i in range(len(basis.basic)):
        dual = 0.0
        for position in range(len(basis.basic)):
            dual += basis.inverse[i, position] * lp.cost[basis.basic[position]]
        add_row(lp, i, -dual, basis.reduced)
    for variable in basis.basic:
        basis.reduced[variable] = 0.0


@step
def settle(lp: Lp, basis: Basis, change: np.ndarray) -> float:
    """Move the basic variables so that the rows hold, and return the largest residual beyond round-off."""
    clear(change)
    largest = 0.0
    for i in range(len(change)):
        residual = size = 0.0
        for e in range(lp.row_starts[i], lp.row_starts[i + 1]):
            term = lp.entries[e] * basis.values[lp.row_columns[e]]
            residual += term
            size += abs(term)
        if abs(residual) > _ROUND_OFF * size:
            add_scaled(change, residual, basis.inverse[i])
            largest = max(largest, abs(residual) - _HARMLESS * size)
    for position in range(len(change)):
        basis.values[basis.basic[position]] -= change[position]
    return largest
