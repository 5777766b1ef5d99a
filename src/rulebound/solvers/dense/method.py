"""The dual active-set method of Goldfarb and Idnani (1983) for the least `‖u − target‖`, where `u = y / scale`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.programs.table import Table
from rulebound.solvers.dense.basis import Basis, add_multiple, append, inner, new_basis, remove, split, take_out, used
from rulebound.solvers.dense.rows import (
    LANES,
    DenseRows,
    load_normal,
    new_rows,
    padded,
    price,
    price_shortlist,
    write_shortlist,
)

ROUNDING = 4e-15  # Of the lengths of the point and the target: a row that is off by less holds.
# What is left of a unit normal outside the active rows, squared. Below the first a second pass of Gram-Schmidt is
# needed, below the last the normal depends on them, and between the last two the search's care is needed.
_CANCELLED, _ILL_CONDITIONED, _DEPENDENT = 0.02, 1e-9, 1e-24
_LEAST_RATE = 1e-11  # A multiplier that falls more slowly does so only by rounding.
_PROVED = 1e-11  # Of the distance: the optimality conditions hold within this, and so does the point.
_FAR = 1e5  # A target that is this many times as long as its answer leaves too few digits.
_STEPS_A_VARIABLE = 10  # Only rounding at a degenerate vertex makes the method take more.
_SHORTLIST_FROM = 600  # Vectors in the matrix: a smaller one is priced whole at every step.
_GOOD_ENOUGH = 0.5  # Of the worst distance when the shortlist was written.


@dataclass
class Polytope:
    """One thread's problem and the state of its solve, with `u − target + Σ multiplier[l] · normals[l] = 0`."""

    rows: DenseRows
    basis: Basis
    size: int
    target: np.ndarray
    point: np.ndarray
    y: np.ndarray  # A point in the user's units.
    normal: np.ndarray  # Of the row that is entering.
    normals: np.ndarray  # For each active row, equalities first: its normal,
    active: np.ndarray  # its number,
    limit: np.ndarray  # its right-hand side,
    multiplier: np.ndarray  # its multiplier,
    excess: np.ndarray  # and how far the point should come back from it.
    lower: np.ndarray  # What the rows on one variable allow it.
    upper: np.ndarray
    length: float = 0.0  # Of the point or the target, whichever is longer.
    good_enough: float = math.inf  # A row of the shortlist that is broken by more enters without a look at the rest.


def new_polytope(table: Table, rows: Sequence[int], scale: np.ndarray) -> Polytope:
    size = len(scale)
    rank = min(size, len(rows))
    vectors = {name: padded(size) for name in ("target", "point", "y", "normal", "lower", "upper")}
    vectors |= {name: padded(rank + 1) for name in ("limit", "multiplier", "excess")}
    return Polytope(
        rows=new_rows(table, rows, scale),
        basis=new_basis(size, rank),
        size=size,
        normals=padded((rank + 1) * len(vectors["normal"])),
        active=np.zeros(rank + 1, np.int64),
        **vectors,  # type: ignore[arg-type]
    )


@step(forceinline=True)
def _copy(target: np.ndarray, at: int, source: np.ndarray, first: int, count: int) -> None:
    for k in range(count):
        simd.store(target, at + k, simd.load(source, first + k))


@step(forceinline=True)
def _left_over(polytope: Polytope) -> float:
    """The squared length of the entering normal outside the active rows."""
    basis = polytope.basis
    if basis.rank == polytope.size:
        return 0.0
    length = inner(basis.work, 0, basis.work, basis.head)
    if length < _CANCELLED:
        take_out(basis, basis.work, 0, basis.head, basis.work, used(basis))
        length = inner(basis.work, 0, basis.work, basis.head)
    return length


@step(forceinline=True)
def _first_to_leave(polytope: Polytope, longest: float) -> tuple[float, int]:
    """The longest step, up to `longest`, that keeps the multipliers positive, and the row that ends it, or -1."""
    basis, leaving = polytope.basis, -1
    for position in range(len(polytope.rows.equalities), basis.rank):
        rate = -basis.work[basis.head * LANES + position]
        if (polytope.multiplier[position] < longest * rate) & (rate > _LEAST_RATE):
            longest, leaving = max(polytope.multiplier[position], 0.0) / rate, position
    return longest, leaving


@step(forceinline=True)
def _leave(polytope: Polytope, position: int) -> None:
    basis, row = polytope.basis, polytope.active[position]
    remove(basis, position, polytope.normal)
    polytope.rows.weight[row] = polytope.rows.inverse_length[row]
    polytope.active[position], polytope.limit[position] = polytope.active[basis.rank], polytope.limit[basis.rank]
    polytope.multiplier[position] = polytope.multiplier[basis.rank]
    _copy(polytope.normals, position * basis.head, polytope.normals, basis.rank * basis.head, basis.head)


@step
def _enter(polytope: Polytope, row: int) -> bool:
    """Raise a row's multiplier until it holds, letting go of what stands in the way. Returns whether that worked."""
    basis, limit, multiplier = polytope.basis, load_normal(polytope.rows, row, polytope.normal), 0.0
    split(basis, polytope.normal)
    while True:
        length = _left_over(polytope)
        if not (length > _ILL_CONDITIONED or length < _DEPENDENT):
            return False
        off = inner(polytope.normal, 0, polytope.point, basis.head) - limit
        taken, leaving = _first_to_leave(polytope, off / length if length > _DEPENDENT else np.inf)
        if not abs(taken) < np.inf:
            return False
        if length > _DEPENDENT:
            add_multiple(polytope.point, 0, -taken, basis.work, 0, basis.head)
        add_multiple(polytope.multiplier, 0, taken, basis.work, basis.head, used(basis) - basis.head)
        multiplier += taken
        if leaving < 0:
            break
        _leave(polytope, leaving)
    polytope.active[basis.rank], polytope.limit[basis.rank], polytope.multiplier[basis.rank] = row, limit, multiplier
    _copy(polytope.normals, basis.rank * basis.head, polytope.normal, 0, basis.head)
    polytope.rows.weight[row] = 0.0
    append(basis, length)
    return True


@step(forceinline=True)
def worst_row(polytope: Polytope, point: np.ndarray) -> int:
    """The inactive row that `point` breaks worst, or -1. Leaves the point in `y`."""
    for k in range(polytope.basis.head):
        simd.store(polytope.y, k, simd.load(point, k) * simd.load(polytope.rows.scale, k))
    tolerance = ROUNDING * polytope.length
    if polytope.good_enough < np.inf:
        row, distance = price_shortlist(polytope.rows, polytope.y)
        if distance > max(polytope.good_enough, tolerance):
            return row
    row, distance = price(polytope.rows, polytope.y)
    if distance <= tolerance:
        return -1
    if polytope.rows.blocks * polytope.rows.width >= _SHORTLIST_FROM:
        write_shortlist(polytope.rows)
        polytope.good_enough = _GOOD_ENOUGH * distance
    return row


@step(forceinline=True)
def come_back(polytope: Polytope, point: np.ndarray) -> None:
    """Move `point` by the shortest step that lowers each active row by its `excess`."""
    basis = polytope.basis
    for position in range(basis.rank, (used(basis) - basis.head) * LANES):
        polytope.excess[position] = -0.0
    take_out(basis, polytope.excess, basis.head, used(basis) - basis.head, point, basis.head)


@step
def _is_proved(polytope: Polytope, target_length: float) -> bool:
    """Put the point back on its active rows, and test the Karush-Kuhn-Tucker conditions without the basis."""
    basis, pull, drift, has_offset = polytope.basis, polytope.normal, 0.0, False
    for position in range(basis.rank):
        height = inner(polytope.normals, position * basis.head, polytope.point, basis.head)
        polytope.excess[position] = height - polytope.limit[position]
        drift += abs(height - polytope.limit[position])
        has_offset |= polytope.limit[position] != 0
    come_back(polytope, polytope.point)
    _copy(pull, 0, polytope.target, 0, basis.head)
    add_multiple(pull, 0, -1.0, polytope.point, 0, basis.head)
    allowed = _PROVED * math.sqrt(inner(pull, 0, pull, basis.head)) + basis.rank * ROUNDING * polytope.length
    for position in range(basis.rank):
        if polytope.multiplier[position] > 0 or position < len(polytope.rows.equalities):
            add_multiple(pull, 0, -polytope.multiplier[position], polytope.normals, position * basis.head, basis.head)
    is_far = has_offset and target_length > _FAR * math.sqrt(inner(polytope.point, 0, polytope.point, basis.head))
    return drift <= allowed and math.sqrt(inner(pull, 0, pull, basis.head)) <= allowed < np.inf and not is_far


@step
def solve(polytope: Polytope, prediction: np.ndarray) -> bool:
    """Project onto the loaded rows. Returns whether `point` is proved to be the nearest."""
    basis, rows = polytope.basis, polytope.rows
    for vector in (polytope.point, polytope.normal):  # A sample that failed may have left NaN in the padding.
        simd.store(vector, basis.head - 1, simd.splat(vector, 0.0))
    for i in range(polytope.size):
        polytope.point[i] = polytope.target[i] = prediction[i] / rows.scale[i]
    basis.rank, target_length = 0, math.sqrt(inner(polytope.target, 0, polytope.target, basis.head))
    polytope.good_enough = np.inf
    for iteration in range(_STEPS_A_VARIABLE * (polytope.size + 10)):
        polytope.length = max(target_length, math.sqrt(inner(polytope.point, 0, polytope.point, basis.head)))
        row = rows.equalities[iteration] if iteration < len(rows.equalities) else worst_row(polytope, polytope.point)
        if row < 0:
            return not basis.rank or _is_proved(polytope, target_length)
        if not _enter(polytope, row):
            break
    return False
