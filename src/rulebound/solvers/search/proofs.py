"""What a node's solve claims, checked against its rows and its box, without the factorisation that led to it."""

import math

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.face import ActiveSet, is_inequality, range_of_force
from rulebound.solvers.search.rows import Rows
from rulebound.solvers.vectors import add_scaled, copy

# An entry of a combination of rows has cancelled if it is this small beside its own terms, and beside all the weights.
# The first tells rounding from a coefficient that is merely small, as for an output whose scale is far below another's.
_CANCELLED, _NEGLIGIBLE = 1e-6, 1e-11
_LEAST_GAP = 1e-15  # Of a contradiction's terms: less could be rounding.
# The optimality conditions hold within this share of the distance. The duality gap goes with its square.
_STATIONARY = 1e-6
_POINT_ROUNDING = 1e-13


@step
def proves_infeasible(face: ActiveSet, rows: Rows, limit: float, spread: float, noise: float) -> bool:
    """Farkas' lemma: whether `normal·u <= limit`, less the active rows at their rates, fails all over the box.

    `spread` is the sum of the weights, and rates within `noise` count as zero. Spoils `face.push` and `basis.rest`.
    """
    basis, combination, terms = face.basis, face.push, face.basis.rest
    for i in range(basis.size):
        combination[i], terms[i] = face.normal[i], abs(face.normal[i])
    gap, size = -limit, abs(limit)
    for j in range(basis.rank):
        rate = basis.rate[j]
        if rate < -noise or (rate > noise and not is_inequality(face, rows, j)):
            gap += rate * face.limit[j]
            size += abs(rate * face.limit[j])
            for i in range(basis.size):
                combination[i] -= rate * basis.normals[j, i]
                terms[i] += abs(rate * basis.normals[j, i])
    for i in range(basis.size):
        if abs(combination[i]) <= min(_CANCELLED * terms[i], _NEGLIGIBLE * spread):
            gap += combination[i] * face.point[i]
        else:
            bound = face.lower[i] if combination[i] > 0 else face.upper[i]
            gap += combination[i] * bound
            size += terms[i] * abs(bound)
    return gap > _LEAST_GAP * size


@step(fastmath={"reassoc", "contract"})
def _imbalance(pull: np.ndarray, point: np.ndarray, lower: np.ndarray, upper: np.ndarray, size: int) -> float:
    """The squared length of the part of `pull` that no bound holds."""
    squares = 0.0
    for i in range(size):
        is_held = ((pull[i] > 0) & (point[i] >= upper[i])) | ((pull[i] < 0) & (point[i] <= lower[i]))
        squares += 0.0 if is_held else pull[i] * pull[i]
    return squares


@step
def _imbalance_with_kink(face: ActiveSet) -> float:
    squares = 0.0
    for i in range(face.basis.size):
        least, most = (face.force[i], face.force[i]) if face.basis.free[i] else range_of_force(face, i)
        squares += max(face.push[i] - most, least - face.push[i], 0.0) ** 2
    return squares


@step
def proves_optimal(face: ActiveSet, rows: Rows, distance: float) -> bool:
    """Whether the multipliers meet the Karush-Kuhn-Tucker conditions at the point. Spoils `face.push`."""
    basis, pull = face.basis, face.push
    copy(pull, face.target, basis.size)
    add_scaled(pull, -1.0, face.point, basis.size)
    for j in range(basis.rank):
        if face.multiplier[j] > 0 or not is_inequality(face, rows, j):
            add_scaled(pull, -face.multiplier[j], basis.normals[j], basis.size)
    squares = (
        _imbalance_with_kink(face) if face.kink else _imbalance(pull, face.point, face.lower, face.upper, basis.size)
    )
    return math.sqrt(squares) <= _STATIONARY * (distance + face.kink) + _POINT_ROUNDING * face.length < np.inf
