"""Gradients whose quick solve did not converge, solved again in their own units and with pivoting.

The kernels factorise without pivoting, so they add 1e-8 to each pivot and refine. That fails where the curvature at an
answer is far from one, as that of `1 / x` soon is.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsmr, splu

from rulebound.programs.program import NO_HESSIAN, Instance

_BALANCINGS, _REFINEMENTS, _MOST_SWEEPS = 12, 12, 10
_PROXIMAL = 1e-13
_EXACT, _SOLVED = 1e-14, 1e-5  # Residuals, as shares of the right side.


def solve_adjoint_of_duals(
    instance: Instance, stiffness: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `solve_adjoint`, for `weights · duals`.

    The duals of rows that depend on one another are not unique. Only that part of `weights` counts which is blind to
    the choice among them.
    """
    m, n = instance.shape
    instance = instance._replace(hessian=instance.hessian or NO_HESSIAN)
    held = (stiffness > 1) | (instance.lower == instance.upper)
    gaps = np.append(np.zeros(n), -weights) * held
    if found := solve_adjoint(instance, stiffness, np.zeros(n), gaps):
        return found
    rows = sparse.csr_array((instance.entries, (instance.rows, instance.columns)), (m, n))
    normals = sparse.vstack([sparse.eye_array(n), rows], format="csr")[held]
    gaps[held] = normals @ lsmr(normals, gaps[held], atol=_EXACT, btol=_EXACT, maxiter=_MOST_SWEEPS * n)[0]
    return solve_adjoint(instance, stiffness, np.zeros(n), gaps)


@np.errstate(all="ignore")
def solve_adjoint(
    instance: Instance, stiffness: np.ndarray, cotangent: np.ndarray, gaps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The gradients in the bounds and in the cost. None if the answer is not unique, and so has no derivative.

    The response moves the variables and rows that are held by their `gaps` `[n + m]`, which are zero by default.
    """
    if instance.hessian is None:
        return None
    stiffness = np.where(instance.lower < instance.upper, stiffness, np.inf)
    (first, second, values), n = instance.hessian, len(cotangent)
    curvatures = np.abs(values[(first == second) & (values != 0) & np.isfinite(stiffness[first])])
    rate = np.median(curvatures) if len(curvatures) else 1.0
    compliance = rate / stiffness
    held = np.isfinite(compliance)
    places, columns = np.append(np.arange(n), n + instance.rows), np.append(np.arange(n), instance.columns)
    used, size = held[places], n + int(held.sum())
    rows, columns, own = n + (held.cumsum() - 1)[places[used]], columns[used], np.arange(n, size)
    entries = np.append(np.ones(n), instance.entries)[used]
    i, j = np.concatenate([first, rows, columns, own]), np.concatenate([second, columns, rows, own])
    data = np.concatenate([values / rate, entries, entries, -compliance[held]])
    if not np.isfinite(data).all():
        return None

    # Fixed variables are taken out first. They may stand for parameters, whose slopes would set the rows' units.
    fixed = np.flatnonzero((instance.lower == instance.upper)[:n])
    matrix = sparse.csr_array((data, (i, j)), (size, size))
    right = np.append(cotangent, np.zeros(size - n) if gaps is None else rate * gaps[held])
    pins, solution = n + (held.cumsum() - 1)[fixed], np.zeros(size)
    solution[fixed], rest = right[pins], np.setdiff1d(np.arange(size), np.append(fixed, pins))
    found = _solve_balanced(sparse.coo_array(matrix[rest][:, rest]), (right - matrix @ solution)[rest], n - len(fixed))
    if found is None:
        return None
    solution[rest] = found
    solution[pins] = (right - matrix @ solution)[fixed]
    bounds = np.zeros(len(held))
    bounds[held] = solution[n:]
    return bounds, -solution[:n] / rate


def _solve_balanced(matrix: sparse.coo_array, right: np.ndarray, n: int) -> np.ndarray | None:
    """For a symmetric matrix whose first `n` pivots are positive and whose others are negative, if not zero."""
    (i, j), size, units = (matrix.row, matrix.col), len(right), np.ones(len(right))
    if not right.any():
        return right
    for _ in range(_BALANCINGS):  # Ruiz, 2001.
        largest = np.zeros(size)
        np.maximum.at(largest, i, np.abs(matrix.data) * units[i] * units[j])
        units /= np.sqrt(np.where(largest > 0, largest, 1.0))
    scaled = sparse.csc_array((matrix.data * units[i] * units[j], (i, j)), (size, size))
    try:
        factors = splu(sparse.csc_array(scaled + sparse.diags(np.where(np.arange(size) < n, _PROXIMAL, -_PROXIMAL))))
    except RuntimeError:  # It met an exact zero.
        return None
    residual = right = right * units
    solution, least, best = np.zeros(size), np.abs(right).max() * _SOLVED, None
    for _ in range(_REFINEMENTS):
        solution = solution + factors.solve(residual)
        residual = right - scaled @ solution
        if (error := np.abs(residual).max()) <= least:
            least, best = error, solution * units
        if error <= _EXACT * np.abs(right).max():
            break
    return best
