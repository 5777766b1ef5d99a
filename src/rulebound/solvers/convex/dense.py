"""The dense method's Python driver, which eliminates the equalities and the Hessian once for all samples."""

import numpy as np
from scipy import linalg, sparse

from rulebound._runtime.simd import aligned
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.solvers.convex.active_set import DenseSpace, Reduced, pull_batch, solve_batch
from rulebound.solvers.convex.layout import Layout, split_data
from rulebound.solvers.convex.running import run_kernel

_DEPENDENT = 1e-11  # Of a singular value beside the largest, and of a normal beside its row.
_FLATTEST = 1e-8  # Beside the steepest curvature. Flatter directions would cost too many digits.


def _aligned_copy(values: np.ndarray) -> np.ndarray:
    """A copy that begins on a cache line."""
    copy = aligned(values.size, np.float64).reshape(values.shape)
    copy[...] = values
    return copy


class DenseMethod:
    """For samples that share their matrix and their Hessian, where that curves in every direction that is free."""

    def __init__(self, layout: Layout) -> None:
        limits, n = layout.limits, layout.n
        self._layout = layout
        self._lines, self._line = np.unique(limits.node[: limits.inequalities], return_inverse=True)
        data = sparse.vstack([layout.cost, layout.bounds], format="csr")
        self._constant, self._source = split_data(data, np.arange(data.shape[0]), data.shape[0])
        free, lines = max(n - len(limits.node) + limits.inequalities, 1), len(self._lines)
        active = min(free, lines) / 2
        self.numbers = n * (n + lines)
        self.seconds = 2e-10 * (4 * self.numbers + active * (free + 30) * (2 * active + lines / 4))

    def reduce(self, theta: np.ndarray) -> "Reduction | None":
        """For the matrices at `theta`, or None if the Hessian is too flat."""
        layout, given = self._layout, np.append(1.0, theta)
        n, limits = layout.n, layout.limits
        rows, hessian = np.eye(layout.size, n), np.zeros((n, n))
        rows[layout.matrix[:2]] = layout.matrix.data @ given
        hessian[layout.hessian[:2]] = hessian[layout.hessian[1::-1]] = layout.hessian.data @ given
        if not (np.isfinite(rows).all() and np.isfinite(hessian).all()):
            return None
        equal, lines = rows[limits.node[limits.inequalities :]], rows[self._lines]
        free, forced = np.eye(n), np.zeros((0, n))
        if len(equal):
            left, values, right = np.linalg.svd(equal)
            rank = np.count_nonzero(values > _DEPENDENT * values[0])
            free, forced = right[rank:], (left[:, :rank] / values[:rank]) @ right[:rank]
        is_decided = np.linalg.norm(lines @ free.T, axis=1) <= _DEPENDENT * np.linalg.norm(lines, axis=1)
        if len(free):
            try:
                root = np.linalg.cholesky(free @ hessian @ free.T)
            except np.linalg.LinAlgError:
                return None
            if not root.diagonal().min() ** 2 > _FLATTEST * hessian.diagonal().max():
                return None
            free = linalg.solve_triangular(root, free, lower=True, check_finite=False)
        forced -= (forced @ hessian @ free.T) @ free
        normals = lines @ free.T
        inverse = np.divide(1.0, np.linalg.norm(normals, axis=1), out=np.zeros(len(lines)), where=~is_decided)
        parts = Reduced(
            free=free,
            forced=forced,
            coupling=forced @ hessian @ forced.T,
            normals=normals * inverse[:, None],
            offsets=lines @ forced.T,
            inverse=inverse,
            sizes=np.abs(lines),
        )
        return Reduction(self, Reduced(*map(_aligned_copy, parts)))

    def new_space(self, reduced: Reduced) -> Struct:
        limits, n, size, data = self._layout.limits, self._layout.n, len(reduced.free), self._constant.copy()
        count, most = limits.inequalities, min(size, len(self._lines)) + 1
        space = DenseSpace(
            reduced=reduced,
            source=self._source,
            limits=limits,
            line=self._line,
            data=data,
            cost=data[:n],
            bound=data[n:],
            sides=data[n + count :],
            room=np.zeros(count),
            levels=np.zeros(len(self._lines)),
            candidates=np.zeros(count, np.int64),
            safe=np.zeros(count),
            last=np.zeros(size),
            excesses=np.zeros(count),
            is_active=np.zeros(count, np.bool_),
            active=np.zeros(most, np.int64),
            multipliers=np.zeros(most),
            basis=_aligned_copy(np.zeros((most, size))),
            triangle=np.zeros((most, most)),
            rates=np.zeros(most),
            point=_aligned_copy(np.zeros(size)),
            forces=np.zeros(len(reduced.forced)),
        )
        return Struct(space)


class Reduction:
    """The dense method, ready for one matrix and Hessian. Its calls are those of `SparseMethod`."""

    def __init__(self, method: DenseMethod, reduced: Reduced) -> None:
        self._make, self.seconds = lambda: method.new_space(reduced), method.seconds
        self._spares: Spares[Struct] = Spares()

    def solve(self, *arrays: np.ndarray) -> None:
        run_kernel(solve_batch, arrays, self._spares, self._make, self.seconds)

    def pull_back(self, theta: np.ndarray, x: np.ndarray, duals: np.ndarray, *arrays: np.ndarray) -> None:
        run_kernel(pull_batch, arrays[:-1], self._spares, self._make, self.seconds)
