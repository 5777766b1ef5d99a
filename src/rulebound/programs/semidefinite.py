"""Whether a symmetric matrix is positive semidefinite, whatever the units of its rows."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf
from scipy.sparse.linalg import splu

from rulebound.programs.affine import are_shared
from rulebound.programs.program import Hessian

ROUND_OFF = 1e-10  # A negative eigenvalue this small, where the diagonal is one, is round-off.
_MOST_DENSE = 400  # Rows. Past that, each sample gets a sparse factorisation.


def is_semidefinite(matrix: Any, slack: float = ROUND_OFF) -> bool:
    if not matrix.count_nonzero():
        return True
    diagonal = matrix.diagonal()
    if np.any(diagonal < 0) or abs(matrix)[diagonal == 0].count_nonzero():
        return False
    units = sparse.diags_array(1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0)))
    shifted = sparse.csc_array(units @ matrix @ units + slack * sparse.eye_array(matrix.shape[0]))
    try:
        factors = splu(shifted, diag_pivot_thresh=0, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    except RuntimeError:  # A pivot is zero.
        return False
    return bool(np.all(factors.U.diagonal() > 0) and np.array_equal(factors.perm_r, factors.perm_c))


class SemidefiniteTest:
    """Tests a `Hessian` at each of a batch of parameters `[B, width]`."""

    def __init__(self, hessian: Hessian, width: int) -> None:
        used, places = np.unique(np.append(hessian.rows, hessian.columns), return_inverse=True)
        rows, columns = places.reshape(2, -1)
        cells, cell = np.unique(rows * len(used) + columns, return_inverse=True)
        base, index, parameter, slope = hessian.entries.scatter(cell, len(cells))
        self._size, self._cells, self._base = len(used), cells, base
        self._slopes = sparse.csr_array((slope, (index, parameter)), (len(cells), width))
        self._read = np.unique(parameter).astype(np.uint64)
        self._is_diagonal = bool(np.array_equal(rows, columns))

    def __call__(self, theta: np.ndarray, rounding: float = 0.0) -> np.ndarray:
        """`[B]`. Each entry may be off by the share `rounding`."""
        if len(theta) > 1 and are_shared(theta, self._read):
            return self(theta[:1], rounding).repeat(len(theta))
        entries, n = (self._slopes @ theta.T).T + self._base, self._size
        slack = ROUND_OFF + rounding * np.sqrt(n)
        if self._is_diagonal:
            return (entries >= 0).all(axis=1)
        if n > _MOST_DENSE:
            places = np.divmod(self._cells, n)
            return np.array([is_semidefinite(sparse.csr_array((own, places), (n, n)), slack) for own in entries], bool)
        results, matrix = np.empty(len(theta), bool), np.zeros(n * n)
        for b, own in enumerate(entries):
            matrix[self._cells] = own
            diagonal = matrix[:: n + 1].copy()
            matrix[:: n + 1] += np.where(diagonal == 0, np.finfo(float).tiny, slack * diagonal)
            results[b] = not dpotrf(matrix.reshape(n, n).T, clean=False)[1]
            matrix[:: n + 1] = 0.0
        return results
