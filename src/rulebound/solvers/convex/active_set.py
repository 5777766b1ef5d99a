"""The dense method's kernels: Goldfarb and Idnani's dual active-set method (1983), on a least-distance problem.

With the equalities' sides b and the cost c, the variables are `x = Eᵀb + Zᵀu`, and u is the point nearest to `−Z c`
within the limits. The active normals are kept as `Qᵀ R`, with orthonormal rows in Q. Only limits that were broken when
all were last looked at are candidates, so a step costs little however many rows there are.
"""

import math
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.solvers.convex.layout import Limits, Source
from rulebound.solvers.convex.products import add_rows, multiply
from rulebound.solvers.outputs import INSIDE
from rulebound.solvers.vectors import add_scaled, clear, copy, dot, scale_into

_BROKEN = 1e-13  # Of the terms of a limit.
_DEPENDENT = 1e-20  # The square of what is left of a unit normal.
_AMONG_WORST = 0.6  # Each sweep takes the candidates that have this share of the largest excess.
_NO_MULTIPLIER = 1e-11  # Of the largest one.
_CANCELLED = 0.05  # Of a unit normal's square. With less left, Gram-Schmidt needs a second pass.


class Reduced(NamedTuple):
    """The program without its equalities. Lines are the nodes that have inequalities."""

    free: np.ndarray  # Z, in which the Hessian is the identity.
    forced: np.ndarray  # E, which the Hessian keeps apart from Z.
    coupling: np.ndarray  # E H Eᵀ
    normals: np.ndarray  # [lines, r], of length one, or zero where the equalities decide a line.
    offsets: np.ndarray  # [lines, equalities]: the part of each level that b gives.
    inverse: np.ndarray  # [lines]: one over the length that each normal had.
    sizes: np.ndarray  # [lines, n], of the lines' own entries.


class DenseSpace(NamedTuple):
    reduced: Reduced
    source: Source
    limits: Limits
    line: np.ndarray  # Of each inequality.
    data: np.ndarray  # Its parts are the next three.
    cost: np.ndarray
    bound: np.ndarray
    sides: np.ndarray  # b, which is the end of `bound`.
    room: np.ndarray  # For each inequality: `sign · normal · u <= room`.
    levels: np.ndarray
    safe: np.ndarray  # No limit is broken before the point has travelled this far from its start.
    last: np.ndarray  # The point when the limits were last looked at.
    candidates: np.ndarray
    excesses: np.ndarray  # Of the candidates, when each was last looked at.
    is_active: np.ndarray
    active: np.ndarray
    multipliers: np.ndarray
    basis: np.ndarray  # Q
    triangle: np.ndarray  # Rᵀ. The row after the active ones is for the limit that is coming in.
    rates: np.ndarray
    point: np.ndarray
    forces: np.ndarray  # The equalities' multipliers.


@step
def _split(space: DenseSpace, count: int, q: int) -> float:
    """Put a normal's parts along the basis in `triangle[count]`, and the rest in `basis[count]`; return its square."""
    rest, parts, size = space.basis[count], space.triangle[count], len(space.point)
    scale_into(rest, space.limits.sign[q], space.reduced.normals[space.line[q]], size)
    multiply(space.basis, count, rest, parts)
    add_rows(space.basis, count, parts, -1.0, rest)
    square = dot(rest, rest, size)
    if square < _CANCELLED:
        multiply(space.basis, count, rest, space.rates)
        add_rows(space.basis, count, space.rates, -1.0, rest)
        add_scaled(parts, 1.0, space.rates, count)
        square = dot(rest, rest, size)
    return square if count < size else 0.0


@step
def _take(space: DenseSpace, count: int, q: int, square: float) -> None:
    length = space.triangle[count, count] = math.sqrt(square)
    for j in range(len(space.point)):
        space.basis[count, j] *= 1 / length
    space.active[count], space.is_active[q] = q, True


@step(fastmath={"contract"})
def _back_substitute(space: DenseSpace, count: int) -> None:
    """`rates = R⁻¹ rates`, four at a time. The divisions do not wait for the rates."""
    triangle, rates, whole = space.triangle, space.rates, count - count % 4
    for i in range(count - 1, whole - 1, -1):
        rates[i] *= 1 / triangle[i, i]
        add_scaled(rates, -rates[i], triangle[i], i)
    for i in range(whole - 4, -1, -4):
        a, b, c, d = triangle[i], triangle[i + 1], triangle[i + 2], triangle[i + 3]
        s = rates[i + 3] * (1 / d[i + 3])
        r = (rates[i + 2] - s * d[i + 2]) * (1 / c[i + 2])
        q = (rates[i + 1] - s * d[i + 1] - r * c[i + 1]) * (1 / b[i + 1])
        p = (rates[i] - s * d[i] - r * c[i] - q * b[i]) * (1 / a[i])
        rates[i], rates[i + 1], rates[i + 2], rates[i + 3] = p, q, r, s
        for j in range(i):
            rates[j] -= (p * a[j] + q * b[j]) + (r * c[j] + s * d[j])


@step(fastmath={"contract"})
def _drop(space: DenseSpace, count: int, leaving: int) -> None:
    triangle, basis = space.triangle, space.basis
    space.is_active[space.active[leaving]] = False
    for i in range(leaving, count - 1):
        length = math.sqrt(triangle[i + 1, i] ** 2 + triangle[i + 1, i + 1] ** 2)
        cos, sin = triangle[i + 1, i] / length, triangle[i + 1, i + 1] / length
        for k in range(i + 1, count):
            one, other = triangle[k, i], triangle[k, i + 1]
            triangle[k, i], triangle[k, i + 1] = cos * one + sin * other, cos * other - sin * one
        upper, lower = basis[i], basis[i + 1]
        for j in range(len(space.point)):
            upper[j], lower[j] = cos * upper[j] + sin * lower[j], cos * lower[j] - sin * upper[j]
        copy(triangle[i], triangle[i + 1], i + 1)
        space.active[i], space.multipliers[i] = space.active[i + 1], space.multipliers[i + 1]


@step
def _enforce(space: DenseSpace, count: int, q: int, excess: float) -> int:
    """Move until limit `q` holds, letting go of those whose multipliers reach zero. Returns the new count, or -1."""
    multiplier = 0.0
    while True:
        square = _split(space, count, q)
        copy(space.rates, space.triangle[count], count)
        _back_substitute(space, count)
        length = excess / square if square > _DEPENDENT else np.inf
        leaving = -1
        for i in range(count):
            if space.rates[i] > _BROKEN and space.multipliers[i] < length * space.rates[i]:
                length, leaving = max(space.multipliers[i], 0.0) / space.rates[i], i
        if not length < np.inf:
            return -1
        add_scaled(space.point, -length, space.basis[count], len(space.point))
        add_scaled(space.multipliers, -length, space.rates, count)
        multiplier, excess = multiplier + length, excess - length * square
        if leaving < 0:
            _take(space, count, q, square)
            space.multipliers[count] = multiplier
            return count + 1
        _drop(space, count, leaving)
        count -= 1


@step(forceinline=True)
def _excess(space: DenseSpace, q: int) -> float:
    level = dot(space.reduced.normals[space.line[q]], space.point, len(space.point))
    return space.limits.sign[q] * level - space.room[q]


@step
def _settle(space: DenseSpace, count: int) -> None:
    """Undo the drift from the active limits."""
    for i in range(count):
        excess = _excess(space, space.active[i])
        space.rates[i] = (excess - dot(space.triangle[i], space.rates, i)) / space.triangle[i, i]
    add_rows(space.basis, count, space.rates, -1.0, space.point)


@step
def _find_broken(space: DenseSpace, travelled: float, tolerance: float) -> int:
    """List the candidates, and return how many there are."""
    limits, doubtful, waiting = space.limits, 0, 0
    for q in range(limits.inequalities):
        doubtful += space.safe[q] <= travelled
    if 3 * doubtful > len(space.levels):
        multiply(space.reduced.normals, len(space.levels), space.point, space.levels)
        for q in range(limits.inequalities):
            space.safe[q] = travelled + space.room[q] - limits.sign[q] * space.levels[space.line[q]]
    for q in range(limits.inequalities):
        if space.safe[q] <= travelled:
            excess = _excess(space, q)
            space.safe[q], space.candidates[waiting], space.excesses[waiting] = travelled - excess, q, excess
            waiting += (excess > tolerance) & ~space.is_active[q]
    return waiting


@step
def _minimise(space: DenseSpace, size: float) -> int:
    """Returns how many limits are active, or -1 if there seems to be no point."""
    count, steps, travelled, width = 0, 10 * (len(space.point) + 10), 0.0, len(space.point)
    clear(space.safe, len(space.safe))
    while True:
        tolerance = _BROKEN * (size + math.sqrt(dot(space.point, space.point, width)))
        waiting = _find_broken(space, travelled, tolerance)
        copy(space.last, space.point, width)
        has_moved, most = False, np.inf
        while waiting:
            least, most, kept = _AMONG_WORST * most, 0.0, 0
            for k in range(waiting):
                q, excess = space.candidates[k], space.excesses[k]
                if excess >= least:
                    excess = _excess(space, q)
                if excess >= least and excess > tolerance:
                    count = _enforce(space, count, q, excess)
                    steps -= 1
                    has_moved, excess = True, 0.0
                    if count < 0 or not steps:
                        return -1
                space.candidates[kept], space.excesses[kept], most = q, excess, max(most, excess)
                kept += excess > tolerance
            waiting = kept
        if not has_moved:
            return count
        _settle(space, count)
        add_scaled(space.last, -1.0, space.point, width)
        travelled = (travelled + math.sqrt(dot(space.last, space.last, width))) * (1 + _BROKEN)


@step
def _load(space: DenseSpace, theta: np.ndarray) -> float:
    """Set the data, the rooms and the point. Returns the size of the part of x that the equalities force."""
    source, reduced, limits, size = space.source, space.reduced, space.limits, 0.0
    for v in range(len(source.slot)):
        total = source.base[v]
        for e in range(source.start[v], source.start[v + 1]):
            total += source.slope[e] * theta[source.parameter[e]]
        space.data[source.slot[v]] = total
    multiply(reduced.offsets, len(space.levels), space.sides, space.levels)
    for q in range(limits.inequalities):
        line = space.line[q]
        room = (space.bound[q] - limits.sign[q] * space.levels[line]) * reduced.inverse[line]
        space.room[q], space.is_active[q] = room if reduced.inverse[line] else np.inf, False
    multiply(reduced.free, len(space.point), space.cost, space.point)
    for j in range(len(space.point)):
        space.point[j] = -space.point[j]
    for side in space.sides:
        size = max(size, abs(side))
    return size


@step
def _write_duals(space: DenseSpace, count: int, values: np.ndarray, sign: float, out: np.ndarray, skip: int) -> None:
    """Write each limit's dual at its place less `skip`, given the active ones' `values` and the rest of `forces`."""
    limits, reduced = space.limits, space.reduced
    for i in range(count):
        q = space.active[i]
        multiplier = values[i] * limits.sign[q] * reduced.inverse[space.line[q]]
        add_scaled(space.forces, -multiplier, reduced.offsets[space.line[q]], len(space.forces))
        if limits.place[q] >= skip:
            out[limits.place[q] - skip] = sign * multiplier * limits.gain[q]
    for e in range(len(space.forces)):
        q = limits.inequalities + e
        if limits.place[q] >= skip:
            out[limits.place[q] - skip] = sign * space.forces[e] * limits.gain[q]


@step(fastmath={"reassoc", "contract"})
def _step_inside(space: DenseSpace, count: int, x: np.ndarray, move: np.ndarray) -> None:
    """Set `move` to a step into the active rows that outweighs rounding to float32."""
    reduced, limits = space.reduced, space.limits
    for i in range(count):
        line, terms = space.line[space.active[i]], 0.0
        if limits.needs_room[space.active[i]]:
            for j in range(len(x)):
                terms += reduced.sizes[line, j] * abs(x[j])
        excess = INSIDE * terms * reduced.inverse[line]
        space.rates[i] = (excess - dot(space.triangle[i], space.rates, i)) / space.triangle[i, i]
    clear(space.point, len(space.point))
    add_rows(space.basis, count, space.rates, -1.0, space.point)
    add_rows(reduced.free, len(space.point), space.point, 1.0, move)
    for q in range(len(limits.node)):
        if limits.node[q] < len(x) and (q >= limits.inequalities or space.is_active[q]):
            move[limits.node[q]] = 0.0


@kernel(_nrt=False)
def solve_batch(
    space: DenseSpace,
    theta: np.ndarray,
    status: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    moves: np.ndarray,
) -> None:
    """Fill in the answers. The last three come as zeros, and `moves` may have no columns."""
    reduced, limits, n, equalities = space.reduced, space.limits, x.shape[1], len(space.sides)
    for b in range(len(theta)):
        count = _minimise(space, _load(space, theta[b]))
        clear(x[b], n)
        status[b] = UNKNOWN
        if count < 0 or not dot(space.point, space.point, len(space.point)) < np.inf:
            continue
        status[b] = OPTIMAL
        add_rows(reduced.forced, equalities, space.sides, 1.0, x[b])
        add_rows(reduced.free, len(space.point), space.point, 1.0, x[b])
        largest = 0.0
        for i in range(count):
            largest = max(largest, space.multipliers[i])
        for i in range(count):
            if space.multipliers[i] > _NO_MULTIPLIER * largest:
                stiffness[b, limits.place[space.active[i]]] = np.inf
        for q in range(limits.inequalities):
            j = limits.node[q]
            if j >= n:
                break
            if space.is_active[q] or limits.sign[q] * x[b, j] > space.bound[q]:
                x[b, j] = limits.sign[q] * space.bound[q]
        for q in range(limits.inequalities, len(limits.node)):
            stiffness[b, limits.place[q]] = np.inf
            if limits.node[q] < n:
                x[b, limits.node[q]] = space.bound[q]
        multiply(reduced.forced, equalities, space.cost, space.forces)
        add_rows(reduced.coupling, equalities, space.sides, 1.0, space.forces)
        for e in range(equalities):
            space.forces[e] = -space.forces[e]
        _write_duals(space, count, space.multipliers, -1.0, duals[b], n)
        if moves.shape[1]:
            _step_inside(space, count, x[b], moves[b])


@kernel(_nrt=False)
def pull_batch(
    space: DenseSpace, stiffness: np.ndarray, cotangent: np.ndarray, to_bounds: np.ndarray, to_cost: np.ndarray
) -> None:
    """Fill in an `Adjoint`. `to_bounds` comes as zeros."""
    reduced, limits, size = space.reduced, space.limits, len(space.point)
    for b in range(len(stiffness)):
        count, last = 0, -1
        for q in range(limits.inequalities):
            if stiffness[b, limits.place[q]] > 1 and space.line[q] != last:
                square, last = _split(space, count, q), space.line[q]
                if square > _DEPENDENT:
                    _take(space, count, q, square)
                    count += 1
        multiply(reduced.free, size, cotangent[b], space.point)
        multiply(space.basis, count, space.point, space.rates)
        add_rows(space.basis, count, space.rates, -1.0, space.point)
        _back_substitute(space, count)
        clear(to_cost[b], to_cost.shape[1])
        if count < size:
            add_rows(reduced.free, size, space.point, -1.0, to_cost[b])
        multiply(reduced.forced, len(space.forces), cotangent[b], space.forces)
        _write_duals(space, count, space.rates, 1.0, to_bounds[b], 0)
