"""Whether a symmetric matrix is positive semidefinite, whatever the units of its rows."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound._runtime.jit import kernel
from rulebound.programs.affine import are_shared
from rulebound.programs.program import Hessian

ROUND_OFF = 1e-10  # A negative eigenvalue this small, where the diagonal is one, is round-off.
_TINY = float(np.finfo(float).tiny)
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
        if len(used) <= _MOST_DENSE:
            is_upper = (cells // len(used) <= cells % len(used))[index]
            indices = (part[is_upper].astype(np.uint64) for part in (cells[index], parameter))
            self._upper = np.bincount(cells, base, len(used) ** 2), *indices, slope[is_upper]
        self._read = np.unique(parameter).astype(np.uint64)
        self._is_diagonal = bool(np.array_equal(rows, columns))

    def __call__(self, theta: np.ndarray, rounding: float = 0.0) -> np.ndarray:
        """`[B]`. Each entry may be off by the share `rounding`."""
        if len(theta) > 1 and are_shared(theta, self._read):
            return self(theta[:1], rounding).repeat(len(theta))
        n, slack, slopes = self._size, ROUND_OFF + rounding * np.sqrt(self._size), self._slopes
        if self._is_diagonal or n > _MOST_DENSE:
            entries, places = (slopes @ theta.T).T + self._base, np.divmod(self._cells, n)
            if self._is_diagonal:
                return (entries >= 0).all(axis=1)
            return np.array([is_semidefinite(sparse.csr_array((own, places), (n, n)), slack) for own in entries], bool)
        return _have_factors(np.ascontiguousarray(theta), *self._upper, n, slack)


@kernel(fastmath={"contract"})
def _have_factors(
    theta: np.ndarray,
    base: np.ndarray,
    cell: np.ndarray,
    parameter: np.ndarray,
    slope: np.ndarray,
    n: int,
    slack: float,
) -> np.ndarray:
    """`[B]`: whether Cholesky's method gets through each matrix, whose diagonal is first raised by the share `slack`.

    The upper triangle is `base`, plus `slope[e] · θ[parameter[e]]` at each `cell[e]`. Four rows are eliminated at once.
    """
    results, matrix = np.ones(len(theta), np.bool_), np.zeros(n * n)
    for b in range(len(theta)):
        for e in range(n * n):
            matrix[e] = base[e]
        for e in range(len(slope)):
            matrix[cell[e]] += slope[e] * theta[b, parameter[e]]
        for i in range(n):
            row, whole = matrix[i * n + i : (i + 1) * n], i - i % 4
            row[0] += slack * row[0] if row[0] else _TINY
            for k in range(0, whole, 4):
                p, q, r, s = (
                    matrix[k * n + i :],
                    matrix[(k + 1) * n + i :],
                    matrix[(k + 2) * n + i :],
                    matrix[(k + 3) * n + i :],
                )
                first, second, third, fourth = p[0], q[0], r[0], s[0]
                for j in range(len(row)):
                    row[j] -= (first * p[j] + second * q[j]) + (third * r[j] + fourth * s[j])
            for k in range(whole, i):
                p = matrix[k * n + i :]
                first = p[0]
                for j in range(len(row)):
                    row[j] -= first * p[j]
            if not row[0] > 0:
                results[b] = False
                break
            row *= 1 / np.sqrt(row[0])
    return results
