"""Dependent equalities whose sides agree only to their data's rounding, as float32 supplies and demands do.

Each side is moved by a small share of its own parameters' terms, so that all agree. Whether the data's precision
allows that is for the check to say.
"""

import numpy as np
from scipy import sparse

from rulebound.solvers.convex.layout import Layout

_MOST_DEPENDENCIES = 16
_PROXIMAL, _STEPS = 1e-8, 5  # The factorisation's regularisation, and the solves that remove its bias.
_LEFT_OVER = 1e-3  # Of a random vector. A direction in which so much outlasts those solves may be a dependency,
_DEPENDENT = 1e-12  # and is one if its sum of rows is no longer than this.
_ROUNDING = 2.0**-7  # That of the coarsest data.


class Balance:
    """`layout` has a further parameter for each equality, which moves it."""

    def __init__(self, layout: Layout, dependencies: np.ndarray) -> None:
        first, (count, _) = layout.limits.inequalities, layout.bounds.shape
        self._base, self._slopes = layout.bounds[first:, [0]].toarray(), layout.bounds[first:, 1:]
        lengths = np.linalg.norm(dependencies, axis=1, keepdims=True)
        self._dependencies, self._sizes = dependencies, abs(self._slopes)
        self._directions = np.divide(dependencies, lengths, out=np.zeros_like(dependencies), where=lengths > _PROXIMAL)
        moves = sparse.eye_array(count, count - first, k=-first)

        def widened(data: sparse.csr_array) -> sparse.csr_array:
            return sparse.hstack([data, sparse.csr_array((data.shape[0], count - first))], format="csr")

        self.layout = layout._replace(
            matrix=layout.matrix._replace(data=widened(layout.matrix.data)),
            hessian=layout.hessian._replace(data=widened(layout.hessian.data)),
            cost=widened(layout.cost),
            bounds=sparse.hstack([layout.bounds, moves], format="csr"),
        )

    def extend(self, theta: np.ndarray) -> np.ndarray:
        """`theta`, and the moves."""
        with np.errstate(all="ignore"):
            misses = (self._slopes @ theta.T + self._base).T @ self._dependencies
            terms = (self._sizes @ abs(theta).T).T
            yields = np.nan_to_num(self._dependencies.T @ (terms[:, :, None] * self._directions), posinf=0, neginf=0)
            shares = -(np.linalg.pinv(yields) @ misses[:, :, None])[:, :, 0] @ self._directions.T
            is_slight = (np.abs(shares) <= _ROUNDING).all(axis=1, keepdims=True)
            return np.ascontiguousarray(np.hstack([theta, np.where(is_slight, shares * terms, 0.0)]))


def find_balance(layout: Layout) -> Balance | None:
    """None, unless constant equalities whose sides vary depend on one another."""
    from scipy.sparse.linalg import splu

    first, n, matrix = layout.limits.inequalities, layout.n, layout.matrix
    nodes = layout.limits.node[first:]
    if len(nodes) < 2 or not layout.bounds[first:, 1:].nnz or matrix.data[np.isin(matrix.rows, nodes), 1:].nnz:
        return None
    rows = sparse.csr_array((matrix.data[:, [0]].toarray()[:, 0], matrix[:2]), (layout.size, n))
    rows = sparse.csr_array(rows + sparse.eye_array(layout.size, n))[nodes]
    whole = sparse.block_array([[sparse.eye_array(n), rows.T], [rows, -_PROXIMAL * sparse.eye_array(len(nodes))]])
    factors = splu(sparse.csc_array(whole), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    trials = np.random.default_rng(0).normal(size=(len(nodes), min(len(nodes), _MOST_DEPENDENCIES)))
    for _ in range(_STEPS):  # Each takes out what the rows can reach.
        trials -= factors.solve(np.vstack([rows.T @ trials, np.zeros_like(trials)]))[n:]
    basis, sizes, _ = np.linalg.svd(trials, full_matrices=False)
    basis = basis[:, sizes > _LEFT_OVER]
    if not basis.shape[1]:
        return None
    _, misses, turn = np.linalg.svd(np.vstack([rows.T @ basis, np.zeros((basis.shape[1],) * 2)]), full_matrices=False)
    return Balance(layout, basis @ turn[misses < _DEPENDENT].T) if (misses < _DEPENDENT).any() else None
