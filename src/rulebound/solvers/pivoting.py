"""Gradients whose quick solve did not converge, solved again in their own units and with pivoting.

The kernels factorise without pivoting, so they add 1e-8 to each pivot and refine. That fails where the curvature at an
answer is far from one, as that of `1 / x` soon is.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.program import Instance

_BALANCINGS, _REFINEMENTS = 12, 12
_PROXIMAL = 1e-13
_EXACT, _SOLVED = 1e-14, 1e-5  # Residuals, as shares of the right side.


@np.errstate(all="ignore")
def solve_adjoint(
    instance: Instance, stiffness: np.ndarray, cotangent: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The gradients in the bounds and in the cost. None if the answer is not unique, and so has no derivative."""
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

    units = np.ones(size)
    for _ in range(_BALANCINGS):  # Ruiz, 2001.
        largest = np.zeros(size)
        np.maximum.at(largest, i, np.abs(data) * units[i] * units[j])
        units /= np.sqrt(np.where(largest > 0, largest, 1.0))
    matrix = sparse.csc_array((data * units[i] * units[j], (i, j)), (size, size))
    try:
        factors = splu(sparse.csc_array(matrix + sparse.diags(np.where(np.arange(size) < n, _PROXIMAL, -_PROXIMAL))))
    except RuntimeError:  # It met an exact zero.
        return None
    residual = right = np.append(cotangent, np.zeros(size - n)) * units
    solution, least, best = np.zeros(size), np.abs(right).max() * _SOLVED, None
    for _ in range(_REFINEMENTS):
        solution = solution + factors.solve(residual)
        residual = right - matrix @ solution
        if (error := np.abs(residual).max()) < least:
            least, best = error, solution * units
        if error <= _EXACT * np.abs(right).max():
            break
    if best is None:
        return None
    bounds = np.zeros(len(held))
    bounds[held] = best[n:]
    return bounds, -best[:n] / rate
