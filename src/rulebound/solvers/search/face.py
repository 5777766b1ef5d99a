"""The problem at one node, the nearest point in a box under some rows, and the state of its solve.

It minimises `½‖u − target‖² + kink·‖u − target‖₁`. The Euclidean projection has `kink = 0`. A large `kink` gives the
L1 projection, with ties going to the nearest point in L2. Every state keeps the optimality condition

    u − target + Σ multiplier[j]·normals[j] + force = 0,

where `force[i]` is a subgradient of the L1 term and the box.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.qr import ActiveQR, move_rows, new_qr
from rulebound.solvers.search.rows import Rows, activity, add_to
from rulebound.solvers.vectors import clear, copy, dot

# A row holds if it is off by less than this share of its terms, plus a few roundings of the whole point.
RELATIVE_TOLERANCE = 1e-13
ROUNDING = 2e-15


@dataclass
class ActiveSet:
    """A problem, and the state of its solve."""

    target: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    leeway: np.ndarray  # As for rows.
    origin: np.ndarray  # The objective is measured from this point, which keeps its digits for far targets.
    point: np.ndarray
    force: np.ndarray
    normal: np.ndarray  # Of the row or bound that is entering.
    push: np.ndarray  # How fast the pinned forces fall as it does.
    row: np.ndarray  # For each active row: its number,
    limit: np.ndarray  # the value of normals[j]·point,
    multiplier: np.ndarray  # and its multiplier.
    basis: ActiveQR
    enforced: np.ndarray  # The numbers of the rows that must hold.
    allowance: np.ndarray  # The solve stalls once `work` passes allowance[0], which another thread may lower.
    num_enforced: int = 0
    kink: float = 0.0
    unit: float = 0.0  # The least length that tolerances assume the point has.
    value: float = 0.0  # A lower bound on the objective, and once solved the objective itself.
    length: float = 0.0  # Of the point, or `unit` if that is more.
    slack: float = 0.0  # Added to every tolerance, once rounding has proved to be that large.
    rounds: int = 20  # How many times its patience a solve may take.
    share: float = RELATIVE_TOLERANCE
    least_share: float = 0.0  # No leeway holds a row closer than this share of its terms.
    grain: float = 0.0  # Added to every tolerance.
    is_ill_conditioned: bool = False  # Whether a row has entered that was all but dependent.
    work: int = 0  # Roughly in nanoseconds, but the same on every run.


def new_face(size: int, rank: int, num_rows: int, allowance: np.ndarray) -> ActiveSet:
    vectors: dict[str, Any] = {
        name: np.zeros(size) for name in ("target", "lower", "upper", "origin", "point", "force", "normal", "push")
    }
    vectors |= {name: np.zeros(rank + 1) for name in ("row", "limit", "multiplier")}
    vectors["leeway"] = np.full(size, np.inf)
    return ActiveSet(**vectors, basis=new_qr(size, rank), enforced=np.zeros(num_rows, np.int64), allowance=allowance)


@step
def reset(face: ActiveSet) -> None:
    """Start from the nearest point of the box."""
    face.basis.rank, face.slack = 0, 0.0
    for i in range(face.basis.size):
        face.point[i] = min(max(face.target[i], face.lower[i]), face.upper[i])
        face.force[i] = face.target[i] - face.point[i]
        face.basis.free[i] = 0.0 if face.force[i] or face.kink else 1.0
    _measure(face)


@step(forceinline=True)
def tolerance(face: ActiveSet, size: float, leeway: float) -> float:
    """How far a row may be off, given the sum of its terms' sizes."""
    return min(face.share * size + ROUNDING * face.length + face.slack + face.grain, leeway + face.least_share * size)


@step(forceinline=True)
def excess(face: ActiveSet, rows: Rows, row: int, point: np.ndarray) -> float:
    """How far `point` is outside a row's limits; zero within tolerance."""
    value, size = activity(rows, row, point)
    off = max(value - rows.high[row], rows.low[row] - value)
    return max(off, 0.0) if off > tolerance(face, size, rows.leeway[row]) else 0.0


@step(forceinline=True)
def range_of_force(face: ActiveSet, i: int) -> tuple[float, float]:
    """The forces that hold a pinned variable where it is."""
    point, target, kink = face.point[i], face.target[i], face.kink
    least = -np.inf if point <= face.lower[i] else -kink if point <= target else kink
    most = np.inf if point >= face.upper[i] else kink if point >= target else -kink
    return least, most


@step(forceinline=True)
def is_inequality(face: ActiveSet, rows: Rows, j: int) -> bool:
    """Whether the active row at position `j` may leave. So may an equality that gives way."""
    return rows.low[int(face.row[j])] < rows.high[int(face.row[j])]


@step(forceinline=True)
def cost(face: ActiveSet, i: int, value: float) -> float:
    """One variable's share of the objective."""
    offset = value - face.target[i]
    return 0.5 * (value - face.origin[i]) * (offset + (face.origin[i] - face.target[i])) + face.kink * abs(offset)


@step(fastmath={"reassoc", "contract"})
def _sums(point: np.ndarray, origin: np.ndarray, target: np.ndarray, size: int) -> tuple[float, float]:
    objective = squares = 0.0
    for i in range(size):
        objective += (point[i] - origin[i]) * (0.5 * (point[i] + origin[i]) - target[i])
        squares += point[i] * point[i]
    return objective, squares


@step
def _measure(face: ActiveSet) -> None:
    """Set `value` and `length`. A free variable may be past its kink, so its L1 term is linear from there."""
    face.value, squares = _sums(face.point, face.origin, face.target, face.basis.size)
    face.length = max(face.unit, math.sqrt(squares))
    if not face.kink:
        return
    for i in range(face.basis.size):
        corner = min(max(face.target[i], face.lower[i]), face.upper[i]) if face.basis.free[i] else face.point[i]
        face.value += face.kink * abs(corner - face.target[i]) + face.force[i] * (face.point[i] - corner)


@step(forceinline=True)
def _height(face: ActiveSet, rows: Rows, j: int) -> float:
    """`normals[j]·point`, skipping the zeros of a sparse row."""
    normal, row, total = face.basis.normals[j], int(face.row[j]), 0.0
    if rows.stop[row] > row + 1 or 4 * (rows.start[row + 1] - rows.start[row]) > face.basis.size:
        return dot(normal, face.point, face.basis.size)
    for entry in range(rows.start[row], rows.start[row + 1]):
        total += normal[rows.column[entry]] * face.point[rows.column[entry]]
    return total


@step
def refine(face: ActiveSet, rows: Rows) -> None:
    """Put the point back on its active rows, where rounding has moved it, and measure it."""
    basis, before = face.basis, np.inf
    while True:
        _measure(face)
        drift = 0.0
        for j in range(basis.rank):
            basis.along[j] = face.limit[j] - _height(face, rows, j)
            if abs(basis.along[j]) > 0.25 * min(ROUNDING * face.length, rows.leeway[int(face.row[j])]):
                drift = max(drift, abs(basis.along[j]))
        if not 0 < drift < 0.5 * before:
            return
        before = drift
        move_rows(basis, face.point)


@step
def load_normal(face: ActiveSet, rows: Rows, row: int, sign: float) -> None:
    clear(face.normal, face.basis.size)
    add_to(face.normal, rows, row, sign)


@step
def _transfer(store: np.ndarray, at: int, values: np.ndarray, size: int, saving: bool) -> int:
    if saving:
        copy(store[at:], values, size)
    else:
        copy(values, store[at:], size)
    return at + size


@step
def transfer(face: ActiveSet, store: np.ndarray, at: int, saving: bool) -> int:
    """Save the solve's state to `store[at:]`, or restore it. Returns where it ends, or -1 if it does not fit."""
    basis, size = face.basis, face.basis.size
    if not saving:
        basis.rank, face.slack, face.value, face.length = int(store[at]), store[at + 1], store[at + 2], store[at + 3]
    elif at + 4 + 3 * size + basis.rank * (3 + 2 * size + basis.rank) > len(store):
        return -1
    store[at], store[at + 1], store[at + 2], store[at + 3] = basis.rank, face.slack, face.value, face.length
    at += 4
    for values in (face.point, face.force, basis.free):
        at = _transfer(store, at, values, size, saving)
    if basis.rank:
        for values in (face.row, face.limit, face.multiplier):
            at = _transfer(store, at, values, basis.rank, saving)
    for j in range(basis.rank):
        at = _transfer(store, at, basis.normals[j], size, saving)
        at = _transfer(store, at, basis.q[j], size, saving)
        at = _transfer(store, at, basis.r[j], basis.rank, saving)
    return at
