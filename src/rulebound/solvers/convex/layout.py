"""A convex program as both methods see it: nodes, which are its variables and its distinct rows, and limits on them.

A row on one variable limits that variable, and parallel rows limit one node, so that neither adds to the algebra.
Data are sparse matrices with a row for each number, whose column 0 is constant and whose others multiply θ.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.programs.affine import Affine
from rulebound.programs.program import Program

ABSENT = 1e15  # A scaled limit from this size on is left to the check.
UNPROVED = -1  # The status that `interface` calls DOUBTFUL, for kernels.


class Limits(NamedTuple):
    """`sign · level[node] <= bound`, or from `inequalities` on `level[node] == bound`. Each kind is sorted by node."""

    node: np.ndarray
    sign: np.ndarray
    place: np.ndarray  # The variable or row `[n + m]` that it comes from,
    gain: np.ndarray  # and how fast a shift of that moves the node's limit.
    needs_room: np.ndarray  # Whether rounding the variables can break it, though it is not a bound.
    inequalities: int


class Entries(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    data: sparse.csr_array


class Layout(NamedTuple):
    n: int
    size: int  # The nodes are the `n` variables and then the rows.
    matrix: Entries  # Its rows are nodes.
    hessian: Entries  # On and below the diagonal, with no place twice.
    cost: sparse.csr_array
    limits: Limits
    bounds: sparse.csr_array


def lay_out(program: Program, width: int) -> Layout:
    """`width` is the length of θ."""
    (m, n), rows, columns = program.shape, program.rows, program.columns
    owner, factor = _owners(program)
    is_kept = owner == np.arange(n + m)
    node = np.where(owner >= 0, np.cumsum(is_kept)[owner] - 1, -1)
    is_varying = np.bincount(program.entries.index, minlength=len(rows)) > 0
    used = np.flatnonzero(is_kept[n + rows] & (is_varying | (program.entries.base != 0)))
    matrix = Entries(node[n + rows[used]], columns[used], program.entries.as_matrix(width)[used])
    limits, bounds = _limits(program, node, factor, width)
    hessian, cost = _hessian(program, width), program.cost.as_matrix(width)
    return Layout(n=n, size=int(is_kept.sum()), matrix=matrix, hessian=hessian, cost=cost, limits=limits, bounds=bounds)


def _hessian(program: Program, width: int) -> Entries:
    n, none = program.shape[1], np.zeros(0, np.int64)
    rows, columns, entries = program.hessian or (none, none, Affine.of([]))
    places, inverse = np.unique((rows * n + columns)[rows >= columns], return_inverse=True)
    targets = np.full(len(rows), -1)
    targets[rows >= columns] = inverse
    data = entries.scatter(targets, len(places)).as_matrix(width)
    data.eliminate_zeros()
    used = np.flatnonzero(np.diff(data.indptr))
    return Entries(places[used] // n, places[used] % n, data[used])


def _owners(program: Program) -> tuple[np.ndarray, np.ndarray]:
    """For each variable and row: the one whose level its own is a multiple of, or -1 if it is idle; and the factor."""
    (m, n), values = program.shape, program.entries.base
    owner, factor = np.arange(n + m), np.ones(n + m)
    start = np.searchsorted(program.rows, np.arange(m + 1)).tolist()
    varying = set(program.rows[program.entries.index].tolist())
    members = {j for cone in program.cones for j in cone.members.tolist()}
    seen: dict[bytes, tuple[int, float]] = {}
    is_idle = (np.isinf(program.lower) & np.isinf(program.upper)).tolist()
    for i in range(m):
        if is_idle[n + i]:
            owner[n + i] = -1
        elif i not in varying:
            own = slice(start[i], start[i + 1])
            used = values[own].nonzero()[0]
            entries, columns = values[own][used], program.columns[own][used]
            if not len(used):
                owner[n + i] = -1
            elif len(used) == 1 and columns[0] not in members:
                owner[n + i], factor[n + i] = columns[0], entries[0]
            else:
                key = columns.tobytes() + (entries / entries[0]).tobytes()
                owner[n + i], leading = seen.setdefault(key, (n + i, entries[0]))
                factor[n + i] = entries[0] / leading
    return owner, factor


def _limits(program: Program, node: np.ndarray, factor: np.ndarray, width: int) -> tuple[Limits, sparse.csr_array]:
    """A node with an equality has no other limit: if they clash, the check will find that."""
    lower, upper = program.lower, program.upper
    equal = np.flatnonzero((lower == upper) & (node >= 0))
    equal = equal[np.unique(node[equal], return_index=True)[1]]
    is_loose = (node >= 0) & ~np.isin(node, node[equal])
    below, above = (np.flatnonzero(is_loose & np.isfinite(bound)) for bound in (lower, upper))
    place, side = np.append(below, above), np.repeat([-1.0, 1.0], [len(below), len(above)])
    sign = side * np.sign(factor[place])
    order = np.lexsort((sign, node[place]))
    constant = np.append(np.append(lower[below], upper[above])[order], upper[equal])
    place, sign = np.append(place[order], equal), np.append(sign[order], np.ones(len(equal)))
    shifts = program.shift.as_matrix(width)[place] + Affine.of(constant).as_matrix(width)
    bounds = sparse.csr_array(sparse.diags_array(sign / factor[place]) @ shifts)
    needs_room = (node[place] >= program.shape[1]) & (np.arange(len(place)) < len(order))
    needs_room &= ~(_is_order(program)[place] & (abs(bounds).sum(axis=1) == 0))
    return Limits(node[place], sign, place, 1 / factor[place], needs_room, len(order)), bounds


def _is_order(program: Program) -> np.ndarray:
    """`[n + m]`: the rows that are the difference of two variables, which rounding keeps in order."""
    (m, n), rows = program.shape, program.rows
    counts, sums = np.bincount(rows, minlength=m), np.bincount(rows, program.entries.base, m)
    is_constant = np.bincount(rows[program.entries.index], minlength=m) == 0
    return np.append(np.zeros(n, bool), (counts == 2) & (sums == 0) & is_constant)


class Source(NamedTuple):
    """Data for a kernel: `slot[v]` gets `base[v]`, plus `slope[e] · θ[parameter[e]]` over `start[v]:start[v + 1]`."""

    slot: np.ndarray
    base: np.ndarray
    start: np.ndarray
    parameter: np.ndarray
    slope: np.ndarray


def split_data(
    data: sparse.csr_array, slots: np.ndarray, size: int, spoilt: np.ndarray | tuple[()] = ()
) -> tuple[np.ndarray, Source]:
    """The constant part of a vector of `size` that has `data` at `slots`, and the source of the slots that vary or
    that a kernel has `spoilt`."""
    base, slopes = data[:, [0]].toarray()[:, 0], sparse.csr_array(data[:, 1:])
    varying = np.flatnonzero((np.diff(slopes.indptr) > 0) | np.isin(slots, spoilt))
    slopes, constant = slopes[varying], np.zeros(size)
    constant[slots] = base
    indices = (part.astype(np.int32) for part in (slots[varying], slopes.indptr, slopes.indices))
    slot, start, parameter = indices
    return constant, Source(slot, base[varying], start, parameter, slopes.data.astype(float))
