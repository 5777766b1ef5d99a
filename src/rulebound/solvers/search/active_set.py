"""Solve an `ActiveSet` by the dual active-set method of Goldfarb and Idnani (1983).

Each step mends one broken row or bound, so the objective only rises, and a solve may go on from any earlier one that
had fewer rows or a wider box.
"""

import math

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search import qr
from rulebound.solvers.search.face import (
    ROUNDING,
    ActiveSet,
    excess,
    is_inequality,
    load_normal,
    range_of_force,
    refine,
    reset,
    tolerance,
)
from rulebound.solvers.search.knapsack import multiplier_below
from rulebound.solvers.search.proofs import proves_infeasible
from rulebound.solvers.search.qr import DEPENDENT
from rulebound.solvers.search.rows import Rows, activity, add_maxima
from rulebound.solvers.vectors import add_scaled, clear, copy, dot

SOLVED, PRUNED, INFEASIBLE, STALLED = range(4)

# A row that the active ones determine inherits their errors. It may be off by this share of the point's length.
_INHERITED = 3e-13
_ILL_CONDITIONED = 1e-16  # As `DEPENDENT`. A step along so short a vector has lost half of its digits.
# From this many variables, a search along one row's multiplier is quicker than meeting bounds one by one.
_KNAPSACK_SIZE = 16
_KNAPSACK_SHORT = 1e-4  # It stops this share short, so that the row enters as any other does.


@step(forceinline=True)
def _range_of_point(face: ActiveSet, i: int) -> tuple[float, float]:
    """Where a variable may be, given its force: the box, or with a kink the part on one side of it."""
    lower, upper = face.lower[i], face.upper[i]
    if not face.kink:
        return lower, upper
    corner = min(max(face.target[i], lower), upper)
    return lower if face.force[i] <= -face.kink else corner, upper if face.force[i] >= face.kink else corner


@step
def _worst_variable(face: ActiveSet) -> tuple[int, int]:
    """The variable that is farthest out of its range, or -1; and how many are out."""
    worst, found, count = 0.0, -1, 0
    for i in range(face.basis.size):
        lower, upper = _range_of_point(face, i)
        off = max(face.point[i] - upper, lower - face.point[i])
        if off > max(worst, face.basis.free[i] * tolerance(face, abs(face.point[i]), face.leeway[i])):
            worst, found = off, i
        count += off > 0
    return found, count


@step
def _worst_row(face: ActiveSet, rows: Rows) -> tuple[int, float]:
    worst, found = 0.0, -1
    for k in range(face.num_enforced):
        row = face.enforced[k]
        off = excess(face, rows, row, face.point)
        found, worst = row if off > worst else found, max(off, worst)
    return found, worst


@step
def _first_to_leave(face: ActiveSet, rows: Rows, noise: float) -> tuple[float, int]:
    """The longest step that keeps every multiplier in range, and what ends it: a variable, or ~position of a row."""
    basis, push, longest, leaving = face.basis, face.push, np.inf, 0
    copy(push, face.normal, basis.size)
    for j in range(basis.rank):
        if basis.rate[j]:
            add_scaled(push, -basis.rate[j], basis.normals[j], basis.size)
        if basis.rate[j] > noise and face.multiplier[j] < longest * basis.rate[j] and is_inequality(face, rows, j):
            longest, leaving = max(face.multiplier[j], 0.0) / basis.rate[j], ~j
    for i in range(basis.size):
        if basis.free[i] or abs(push[i]) <= noise:
            push[i] = 0.0
            continue
        least, most = range_of_force(face, i)
        room = face.force[i] - least if push[i] > 0 else most - face.force[i]
        if room < longest * abs(push[i]):
            longest, leaving = max(room, 0.0) / abs(push[i]), i
    return longest, leaving


@step
def _leave(face: ActiveSet, leaving: int) -> None:
    if leaving >= 0:
        face.force[leaving] = range_of_force(face, leaving)[0 if face.push[leaving] > 0 else 1]
        qr.unpin(face.basis, leaving)
        return
    qr.remove(face.basis, ~leaving)
    for j in range(~leaving, face.basis.rank):
        face.row[j], face.limit[j], face.multiplier[j] = face.row[j + 1], face.limit[j + 1], face.multiplier[j + 1]


@step
def _raise_multiplier(face: ActiveSet, rows: Rows, limit: float, multiplier: float, cap: float) -> tuple[float, float]:
    """Raise the multiplier of `normal·u <= limit` until the row holds, letting go of what stands in the way.

    Returns the multiplier and, if the row is now active, the result of its last `split`, else 0. The multiplier is
    `cap` if it stopped there, infinite if the row is proved unable to hold, and NaN if that proof fails.
    """
    basis = face.basis
    squared_norm = dot(face.normal, face.normal, basis.size)
    while True:
        face.work += 20 + basis.size * (basis.rank + 2)
        length = qr.split(basis, face.normal)
        spread = math.sqrt(squared_norm) + qr.solve_rates(basis)
        off = max(dot(face.normal, face.point, basis.size) - limit, 0.0)
        is_dependent = length <= max(DEPENDENT * squared_norm, (ROUNDING * spread) ** 2)
        inherited = _INHERITED * face.length * min(spread, 100.0)
        if is_dependent and multiplier == 0 and face.slack < off <= inherited:
            face.slack = 2 * off
            return 0.0, 0.0
        full = np.inf if is_dependent else off / length
        noise = spread * (_INHERITED if is_dependent else ROUNDING)
        partial, leaving = _first_to_leave(face, rows, noise)
        taken = min(full, partial, cap - multiplier)
        if not taken < np.inf:
            return np.inf if proves_infeasible(face, rows, limit, spread, noise) else np.nan, 0.0
        if not is_dependent:
            face.is_ill_conditioned |= length < _ILL_CONDITIONED * spread * spread
            add_scaled(face.point, -taken, basis.rest, basis.size)
        add_scaled(face.multiplier, -taken, basis.rate, basis.rank)
        add_scaled(face.force, -taken, face.push, basis.size)
        if taken == full:
            return multiplier + taken, length
        if taken < partial:
            return cap, 0.0
        multiplier += taken
        _leave(face, leaving)


@step
def _enter_variable(face: ActiveSet, rows: Rows, i: int) -> float:
    """Like `_enter_row`, returns the multiplier of `_raise_multiplier`."""
    lower, upper = _range_of_point(face, i)
    sign, bound = (1.0, upper) if face.point[i] > upper else (-1.0, lower)
    if not face.basis.free[i]:
        qr.unpin(face.basis, i)
    clear(face.normal, face.basis.size)
    face.normal[i] = sign
    cap = face.kink - sign * face.force[i]
    multiplier, length = _raise_multiplier(face, rows, sign * bound, 0.0, cap if face.kink and cap > 0 else np.inf)
    face.force[i] = sign * face.kink if multiplier == cap else face.force[i] + sign * multiplier
    if length:
        face.point[i] = bound
        qr.pin(face.basis, i, length)
    return multiplier


@step(forceinline=True)
def _suits_knapsack(face: ActiveSet) -> bool:
    return face.basis.size >= _KNAPSACK_SIZE and not face.kink


@step
def _solve_knapsack(face: ActiveSet, limit: float) -> float:
    """Take the first row most of the way in at once, past any number of bounds. Returns its multiplier."""
    size = face.basis.size
    off = dot(face.normal, face.point, size) - limit
    if off < _KNAPSACK_SHORT * face.length:
        return 0.0
    multiplier = multiplier_below(face.target, face.normal, face.lower, face.upper, size, limit, _KNAPSACK_SHORT * off)
    for i in range(size):
        ideal = face.target[i] - multiplier * face.normal[i]
        face.point[i] = min(max(ideal, face.lower[i]), face.upper[i])
        face.force[i], face.basis.free[i] = ideal - face.point[i], ideal == face.point[i]
    face.work += 5 * size
    return multiplier


@step
def _enter_row(face: ActiveSet, rows: Rows, row: int) -> float:
    """A row with maxima enters as the one linear row that is worst at the point."""
    is_below = rows.low[row] > -np.inf and activity(rows, row, face.point)[0] < rows.low[row]
    load_normal(face, rows, row, -1.0 if is_below else 1.0)
    limit = -rows.low[row] if is_below else rows.high[row]
    if rows.has_extras and rows.stop[row] > row + 1:
        limit -= add_maxima(rows, row, face.point, face.normal)[0]
    multiplier = 0.0
    if rows.has_extras and _suits_knapsack(face) and not face.basis.rank:
        multiplier = _solve_knapsack(face, limit)
    multiplier, length = _raise_multiplier(face, rows, limit, multiplier, np.inf)
    if length:
        j = face.basis.rank
        face.row[j], face.limit[j], face.multiplier[j] = row, limit, multiplier
        qr.append(face.basis, face.normal, length)
    return multiplier


@step
def _settle_ties(face: ActiveSet) -> None:
    """Along an L1 tie the large forces cancel only to rounding. Take out the drift that this leaves."""
    size = face.basis.size
    copy(face.normal, face.target, size)
    add_scaled(face.normal, -1.0, face.point, size)
    if qr.split(face.basis, face.normal) < (_INHERITED * face.kink) ** 2:
        add_scaled(face.point, 1.0, face.basis.rest, size)


@step
def solve(face: ActiveSet, rows: Rows, cutoff: float) -> int:
    """Mend broken bounds and rows until none is left, or the objective reaches `cutoff`."""
    patience = 50 + 10 * (face.basis.size + face.num_enforced)
    is_settled = not face.kink
    for iteration in range(face.rounds * patience):
        if iteration:
            refine(face, rows)
        if face.value >= cutoff:
            return PRUNED
        if face.work > face.allowance[0] or face.basis.rank == len(face.row):  # The second means lost accuracy.
            break
        if iteration == patience:  # Rounding at a degenerate vertex can make the method circle.
            face.slack = max(face.slack, _INHERITED * face.length)
        variable, num_out = _worst_variable(face)
        if not iteration and face.basis.rank == 1 and num_out >= _KNAPSACK_SIZE // 2 and _suits_knapsack(face):
            reset(face)
            continue
        if variable >= 0:
            multiplier = _enter_variable(face, rows, variable)
        else:
            row, off = _worst_row(face, rows)
            if row < 0 and is_settled:
                return SOLVED
            if row < 0:
                _settle_ties(face)
                is_settled = True
                continue
            multiplier = np.inf if math.isinf(off) else _enter_row(face, rows, row)
        if not multiplier < np.inf:
            return STALLED if math.isnan(multiplier) else INFEASIBLE
    return STALLED
