"""A QR factorisation of the active rows over the free variables, updated in O(rows × variables) a change.

Variables at a bound are pinned and left out, so that thousands of bounds cost no more than none.
"""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.vectors import add_scaled, clear, copy, dot, scale_into

# A vector is in the span of the active rows if less than this share of its squared length is left over.
DEPENDENT = 1e-24
# With less than the first share left, Gram-Schmidt needs a second pass; with less than the other, over every row.
_CANCELLED, _ALL_BUT_GONE = 0.1, 1e-6
_SPARSE = 16  # Skipping zeros pays from this many rows, for a vector with at most one entry in this many.


@dataclass
class ActiveQR:
    """`normals[j] * free = Σ r[l, j] * q[l]` for the first `rank` rows, over the first `size` variables."""

    size: int
    rank: int
    free: np.ndarray  # 1 or 0.
    normals: np.ndarray
    q: np.ndarray
    r: np.ndarray
    rest: np.ndarray  # From `split`: the part of a vector that is orthogonal to q,
    along: np.ndarray  # its coordinates in q,
    rate: np.ndarray  # and, from `solve_rates`, its coordinates in the normals.
    nonzero: np.ndarray  # Scratch.


def new_qr(size: int, rank: int) -> ActiveQR:
    """Room for `rank` rows, and one more that updates use as scratch."""
    return ActiveQR(
        size=size,
        rank=0,
        free=np.ones(size),
        normals=np.zeros((rank + 1, size)),
        q=np.zeros((rank + 1, size)),
        r=np.zeros((rank + 1, rank + 1)),
        rest=np.zeros(size),
        along=np.zeros(rank + 1),
        rate=np.zeros(rank + 1),
        nonzero=np.zeros(max(size, rank) + 1, np.int64),
    )


@step(fastmath={"contract"})
def _rotate(left: np.ndarray, right: np.ndarray, cosine: float, sine: float, size: int) -> None:
    for i in range(size):
        left[i], right[i] = cosine * left[i] + sine * right[i], cosine * right[i] - sine * left[i]


@step(forceinline=True)
def _rotation(keep: float, zero: float) -> tuple[float, float]:
    """The cosine and sine with which `_rotate` moves all of `zero` into `keep`."""
    length = math.sqrt(keep * keep + zero * zero)
    return (keep / length, zero / length) if length else (1.0, 0.0)


@step
def _project_sparse(basis: ActiveQR) -> float:
    """One pass of `split` for a vector with few entries, which in a sparse model meets few rows. Else returns -1."""
    rest, count = basis.rest, 0
    for i in range(basis.size):
        basis.nonzero[count] = i
        count += rest[i] != 0
    if count * _SPARSE > basis.size:
        return -1.0
    for j in range(basis.rank):
        basis.along[j] = 0.0
        for k in range(count):
            basis.along[j] += basis.q[j, basis.nonzero[k]] * rest[basis.nonzero[k]]
    for j in range(basis.rank):
        if basis.along[j]:
            add_scaled(rest, -basis.along[j], basis.q[j], basis.size)
    return dot(rest, rest, basis.size)


@step(forceinline=True)
def _take_out(basis: ActiveQR, j: int) -> float:
    """Remove from `rest` its share of `q[j]`, and return that share."""
    share = dot(basis.q[j], basis.rest, basis.size)
    if share:
        add_scaled(basis.rest, -share, basis.q[j], basis.size)
    return share


@step
def split(basis: ActiveQR, vector: np.ndarray) -> float:
    """Set `along` and `rest` for the free part of `vector`, and return the squared length of `rest`.

    Gram-Schmidt with reorthogonalisation (Daniel, Gragg, Kaufman and Stewart, 1976).
    """
    size, rest, free = basis.size, basis.rest, basis.free
    for i in range(size):
        rest[i] = vector[i] * free[i]
    whole = dot(rest, rest, size)
    if not basis.rank:
        return whole
    length = _project_sparse(basis) if basis.rank >= _SPARSE else -1.0
    if length < 0:
        for j in range(basis.rank):
            basis.along[j] = _take_out(basis, j)
        length = dot(rest, rest, size)
    if length > _CANCELLED * whole:
        return length
    for j in range(basis.rank):
        if basis.along[j] or length <= _ALL_BUT_GONE * whole:
            basis.along[j] += _take_out(basis, j)
    return dot(rest, rest, size)


@step
def solve_rates(basis: ActiveQR) -> float:
    """Set `rate` from `along`, and return the sum of the rates' sizes."""
    total, rate, count = 0.0, basis.rate, 0
    for j in range(basis.rank - 1, -1, -1):
        value, row = basis.along[j], basis.r[j]
        for k in range(count):
            value -= row[basis.nonzero[k]] * rate[basis.nonzero[k]]
        rate[j], basis.nonzero[count] = value / row[j], j
        total, count = total + abs(rate[j]), count + (value != 0)
    return total


@step
def move_rows(basis: ActiveQR, point: np.ndarray) -> None:
    """Add to `point` the shortest step of the free variables that raises each row by `along`, which is spoiled."""
    for j in range(basis.rank):
        move = basis.along[j] / basis.r[j, j]
        add_scaled(basis.along[j + 1 :], -move, basis.r[j, j + 1 :], basis.rank - j - 1)
        add_scaled(point, move, basis.q[j], basis.size)


@step
def append(basis: ActiveQR, normal: np.ndarray, length: float) -> None:
    """Add `normal`, which was just `split` with the result `length`."""
    j, norm = basis.rank, math.sqrt(length)
    copy(basis.normals[j], normal, basis.size)
    scale_into(basis.q[j], 1 / norm, basis.rest, basis.size)
    for earlier in range(j):
        basis.r[earlier, j], basis.r[j, earlier] = basis.along[earlier], 0.0
    basis.r[j, j] = norm
    basis.rank += 1


@step
def append_if_independent(basis: ActiveQR, normal: np.ndarray) -> bool:
    length = split(basis, normal)
    if length <= DEPENDENT * dot(normal, normal, basis.size) or basis.rank == len(basis.q) - 1:
        return False
    append(basis, normal, length)
    return True


@step
def remove(basis: ActiveQR, position: int) -> None:
    """Drop one row; the later ones move up."""
    basis.rank -= 1
    r = basis.r
    for j in range(position, basis.rank):
        copy(basis.normals[j], basis.normals[j + 1], basis.size)
        for above in range(basis.rank + 1):
            r[above, j] = r[above, j + 1]
    for j in range(position, basis.rank):
        cosine, sine = _rotation(r[j, j], r[j + 1, j])
        _rotate(r[j], r[j + 1], cosine, sine, basis.rank)
        _rotate(basis.q[j], basis.q[j + 1], cosine, sine, basis.size)
        r[j + 1, j] = 0.0


@step
def pin(basis: ActiveQR, variable: int, length: float) -> None:
    """Take out `variable`, whose unit vector, or its negative, was just `split` with the result `length`."""
    basis.free[variable] = 0.0
    if not basis.rank:
        return
    spare_q, spare_r = basis.q[basis.rank], basis.r[basis.rank]
    scale_into(spare_q, 1 / math.sqrt(length), basis.rest, basis.size)
    clear(spare_r, basis.rank)
    for j in range(basis.rank - 1, -1, -1):
        if basis.q[j, variable]:
            cosine, sine = _rotation(spare_q[variable], basis.q[j, variable])
            _rotate(spare_q, basis.q[j], cosine, sine, basis.size)
            _rotate(spare_r, basis.r[j], cosine, sine, basis.rank)
            basis.q[j, variable] = 0.0


@step
def unpin(basis: ActiveQR, variable: int) -> None:
    basis.free[variable] = 1.0
    if not basis.rank:
        return
    spare_q, spare_r = basis.q[basis.rank], basis.r[basis.rank]
    clear(spare_q, basis.size)
    spare_q[variable] = 1.0
    for j in range(basis.rank):
        spare_r[j] = basis.normals[j, variable]
    for j in range(basis.rank):
        if spare_r[j]:
            cosine, sine = _rotation(basis.r[j, j], spare_r[j])
            _rotate(basis.r[j], spare_r, cosine, sine, basis.rank)
            _rotate(basis.q[j], spare_q, cosine, sine, basis.size)
            spare_r[j] = 0.0
