"""A dual simplex method with bounded variables, for small programs that are solved again and again.

When only bounds move, the last basis stays dual feasible and a few pivots restore optimality. An answer is OPTIMAL only
after its primal and dual residuals have been checked against the matrix itself; anything doubtful is UNKNOWN, and
belongs with a library solver.
"""

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.program import AT_LOWER, AT_UPPER, BASIC, FIXED, FREE
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.simplex.basis import (
    PIVOT_TOLERANCE,
    Basis,
    Lp,
    Scratch,
    add_row,
    add_scaled,
    exchange,
    price,
    refactor,
    settle,
    tableau_column,
    tableau_row,
)

# What has changed since the basis was last used. Each level includes those before it.
NEW_BOUNDS, NEW_COSTS, NEW_MATRIX = range(3)

_MAX_AGE = 500  # Updates after which the inverse is rebuilt, even if no residual has shown drift.
_ATTEMPTS = 6
_STRICT_ATTEMPTS = 3  # These hold small numbers to 1e-9 however large the others are; the rest allow for round-off.
_PIVOTS_PER_VARIABLE = 5  # An attempt that takes more is stalling.
_LENIENCY = 100  # Round-off may pile up to this many tolerances before it counts as an error.
_ROUND_OFF = 1e-14  # Relative to the terms of a sum.
_ZERO, _RELATIVE_ZERO = 1e-9, 1e-11  # What counts as zero, and the most that it may be of a vector's largest entry.
_DRIFT = 1e-7  # A pivot's value by row and by column may differ by this fraction.


@step(fastmath=True)
def tolerance_for(vector: np.ndarray, round_off: float) -> float:
    """What counts as zero beside `vector`: `_ZERO`, less if it is all small, and at least `round_off` of its size."""
    size = 0.0
    for value in vector:
        size = max(size, abs(value))
    return max(min(_ZERO, _RELATIVE_ZERO * size), round_off * size)


@step
def place(basis: Basis, lower: np.ndarray, upper: np.ndarray, tolerance: float) -> bool:
    """Rest each nonbasic variable on the bound that its reduced cost asks for. False if some such bound is infinite."""
    possible = True
    for j in range(len(lower)):
        side = basis.side[j]
        if side == BASIC:
            continue
        if lower[j] == upper[j]:
            basis.side[j], basis.values[j] = FIXED, lower[j]
            continue
        decided = abs(basis.reduced[j]) > tolerance
        high = basis.reduced[j] < 0 if decided else side == AT_UPPER
        bound = upper[j] if high else lower[j]
        if np.isinf(bound):
            possible &= not decided
            high = not high
            bound = upper[j] if high else lower[j]
        if np.isinf(bound):
            basis.side[j], basis.values[j] = FREE, 0.0
        else:
            basis.side[j], basis.values[j] = AT_UPPER if high else AT_LOWER, bound
    return possible


@step
def _most_violated(basis: Basis, lower: np.ndarray, upper: np.ndarray, tolerance: float) -> int:
    """The position of the basic variable that is furthest outside its bounds, or −1."""
    worst, position = tolerance, -1
    for i in range(len(basis.basic)):
        j = basis.basic[i]
        violation = max(lower[j] - basis.values[j], basis.values[j] - upper[j])
        if violation > worst:
            worst, position = violation, i
    return position


@step
def _list_candidates(basis: Basis, scratch: Scratch, sign: float) -> int:
    """List the nonbasic variables that can lower (`sign` 1) or raise (−1) the leaving one, and count them."""
    count = 0
    for j in range(len(basis.side)):
        if abs(scratch.row[j]) > PIVOT_TOLERANCE:
            side = basis.side[j]
            scratch.candidates[count] = j
            count += (side == FREE) | ((side != FIXED) & (sign * side * scratch.row[j] > 0))
    return count


@step
def _take_candidate(basis: Basis, scratch: Scratch, count: int, tolerance: float) -> int:
    """Harris's ratio test: remove the largest pivot among the candidates whose reduced costs reach zero first."""
    reach = np.inf
    for k in range(count):
        j = scratch.candidates[k]
        reach = min(reach, (abs(basis.reduced[j]) + tolerance) / abs(scratch.row[j]))
    best, largest = 0, 0.0
    for k in range(count):
        j = scratch.candidates[k]
        pivot = abs(scratch.row[j])
        if pivot > largest and abs(basis.reduced[j]) <= reach * pivot * (1 + 1e-15):
            best, largest = k, pivot
    chosen = scratch.candidates[best]
    scratch.candidates[best] = scratch.candidates[count - 1]
    return chosen


@step
def _move(lp: Lp, basis: Basis, variable: int, value: float, column: np.ndarray) -> None:
    """Give a nonbasic variable a value, with the basic ones following. Leaves its tableau column in `column`."""
    tableau_column(lp, basis, variable, column)
    change = value - basis.values[variable]
    basis.values[variable] = value
    for position in range(len(column)):
        basis.values[basis.basic[position]] -= change * column[position]


@step
def _proves_infeasible(basis: Basis, row: np.ndarray, leaving: int, bound: float, zero: float) -> bool:
    """Whether the tableau row is exact on the basic variables, and the bounds alone keep it clear of zero."""
    total, size = bound, abs(bound)
    for j in range(len(row)):
        if basis.side[j] != BASIC:
            total += row[j] * basis.values[j]
            size += abs(row[j] * basis.values[j])
        elif abs(row[j] - (j == leaving)) > PIVOT_TOLERANCE:
            return False
    return abs(total) > max(zero, _ROUND_OFF * size)


@step
def leave(lp: Lp, basis: Basis, scratch: Scratch, bounds: tuple, position: int, zeros: tuple[float, float]) -> int:
    """One pivot: the basic variable at `position` goes to the bound that it breaks. OPTIMAL says that it did."""
    (lower, upper), (zero, dual_zero) = bounds, zeros
    leaving = basis.basic[position]
    too_high = basis.values[leaving] > upper[leaving]
    bound = upper[leaving] if too_high else lower[leaving]
    tableau_row(lp, basis, position, scratch.row)
    count = _list_candidates(basis, scratch, 1.0 if too_high else -1.0)
    if count == 0:
        if abs(basis.values[leaving] - bound) > _LENIENCY * tolerance_for(basis.values, _ROUND_OFF):
            return INFEASIBLE if _proves_infeasible(basis, scratch.row, leaving, bound, zero) else UNKNOWN
        basis.values[leaving] = bound  # Round-off, unless the final check finds otherwise.
        return OPTIMAL

    # A candidate that reaches its other bound before the violation is gone flips, which saves a pivot.
    while True:
        entering = _take_candidate(basis, scratch, count, dual_zero)
        count -= 1
        pivot = scratch.row[entering]
        change = (basis.values[leaving] - bound) / pivot
        if count == 0 or abs(change) <= upper[entering] - lower[entering] + zero:
            break
        _move(lp, basis, entering, upper[entering] if change > 0 else lower[entering], scratch.column)
        basis.side[entering] = AT_UPPER if change > 0 else AT_LOWER

    _move(lp, basis, entering, basis.values[entering] + change, scratch.column)
    if abs(scratch.column[position] - pivot) > _DRIFT * abs(pivot):
        return UNKNOWN
    add_scaled(basis.reduced, -basis.reduced[entering] / pivot, scratch.row)
    basis.reduced[entering] = 0.0
    exchange(basis, position, entering, scratch.column)
    basis.values[leaving] = bound
    basis.side[leaving] = FIXED if lower[leaving] == upper[leaving] else AT_UPPER if too_high else AT_LOWER
    return OPTIMAL


@step
def iterate(lp: Lp, basis: Basis, scratch: Scratch, bounds: tuple, dual_zero: float, round_off: float) -> int:
    """Pivot from a dual feasible basis until no basic variable is outside its bounds."""
    lower, upper = bounds
    settle(lp, basis, scratch.column)
    zero = tolerance_for(basis.values, round_off)
    for _ in range(_PIVOTS_PER_VARIABLE * len(lower) + 1):
        position = _most_violated(basis, lower, upper, zero)
        if position < 0:
            return OPTIMAL
        status = leave(lp, basis, scratch, bounds, position, (zero, dual_zero))
        if status != OPTIMAL:
            return status
    return UNKNOWN


@step
def _seek_dual_feasibility(lp: Lp, basis: Basis, scratch: Scratch, dual_zero: float) -> int:
    """Phase one: solve the program over its directions of recession, cut to a unit box.

    Every basis of that program is dual feasible, and an optimal one is dual feasible for `lp` if any is.
    """
    for j in range(len(lp.lower)):
        scratch.box_lower[j] = -1.0 if np.isinf(lp.lower[j]) else 0.0
        scratch.box_upper[j] = 1.0 if np.isinf(lp.upper[j]) else 0.0
        basis.values[j] = 0.0
    place(basis, scratch.box_lower, scratch.box_upper, 0.0)
    status = iterate(lp, basis, scratch, (scratch.box_lower, scratch.box_upper), dual_zero, 0.0)
    for j in range(len(lp.lower)):
        basis.values[j] = 0.0
    return status


@step
def _perturb(basis: Basis, kept: float, size: float) -> None:
    """Multiply the reduced costs by `kept`, then push them by unequal amounts, so that no two ratios tie."""
    for j in range(len(basis.side)):
        basis.reduced[j] *= kept
        if abs(basis.side[j]) == 1:
            basis.reduced[j] += basis.side[j] * size * (1 + j * 0.6180339887 % 1)


@step
def _dual_is_right(lp: Lp, basis: Basis, reduced: np.ndarray, tolerance: float) -> bool:
    """Whether the duals give every variable a reduced cost that suits its side."""
    n = len(reduced) - len(basis.basic)
    for j in range(len(reduced)):
        reduced[j] = lp.cost[j]
    for i in range(len(basis.basic)):
        if basis.reduced[n + i] != 0.0:
            add_row(lp, i, lp.cost[n + i] - basis.reduced[n + i], reduced)
    wrong = False
    for j in range(len(reduced)):
        side = basis.side[j]
        too_low = (not reduced[j] >= -tolerance) & (side != AT_UPPER)
        too_high = (reduced[j] > tolerance) & (side != AT_LOWER)
        wrong |= (too_low | too_high) & (side != FIXED)
    return not wrong


@step
def solve(lp: Lp, basis: Basis, scratch: Scratch, changed: int) -> int:
    """Solve `lp` from `basis`, and return OPTIMAL, INFEASIBLE, UNBOUNDED or UNKNOWN.

    Between calls the caller may write new bounds, costs or entries into `lp`, and says which in `changed`. The
    solution is `basis.values`, and the rows' duals are `basis.reduced[n:]`. The basis stays usable after any outcome.
    """
    crossed = False
    for j in range(len(lp.lower)):
        crossed |= lp.lower[j] > lp.upper[j]
    if crossed:
        for j in range(len(lp.lower)):
            scratch.row[j] = lp.lower[j] > lp.upper[j]
        basis.age[0] = _MAX_AGE  # What else has changed is not taken in yet.
        return INFEASIBLE

    stalled = False
    for attempt in range(_ATTEMPTS):
        round_off = 0.0 if attempt < _STRICT_ATTEMPTS else _ROUND_OFF
        dual_zero = tolerance_for(lp.cost, round_off)
        stale = changed == NEW_MATRIX or basis.age[0] >= _MAX_AGE or attempt > 1 or stalled
        if stale:
            refactor(lp, basis, scratch.column)
        if stale or changed == NEW_COSTS or attempt > 0:
            price(lp, basis)
        bounded = place(basis, lp.lower, lp.upper, dual_zero)
        if not bounded:
            if _seek_dual_feasibility(lp, basis, scratch, dual_zero) != OPTIMAL:
                continue
            price(lp, basis)
            bounded = place(basis, lp.lower, lp.upper, 10 * tolerance_for(lp.cost, _ROUND_OFF))
        if not bounded:  # All that is left to learn is whether a point exists, and any costs will show that.
            _perturb(basis, 0.0, 1.0)
        elif stalled:
            _perturb(basis, 1.0, max(1000 * dual_zero, 1e-100))

        status = iterate(lp, basis, scratch, (lp.lower, lp.upper), dual_zero, round_off)
        if stalled or not bounded:
            basis.age[0] = _MAX_AGE  # The reduced costs are not the program's own.
        stalled = status == UNKNOWN
        if status == INFEASIBLE:
            return INFEASIBLE
        if status == OPTIMAL:
            residual = settle(lp, basis, scratch.column)
            slack = _LENIENCY * tolerance_for(basis.values, round_off)
            if residual <= slack and _most_violated(basis, lp.lower, lp.upper, slack) < 0:
                if not bounded:
                    return UNBOUNDED
                if _dual_is_right(lp, basis, scratch.row, _LENIENCY * dual_zero):
                    return OPTIMAL
    basis.age[0] = _MAX_AGE
    return UNKNOWN
