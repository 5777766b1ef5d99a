"""Gradients whose quick solve did not converge, solved again in their own units and with pivoting.

The kernels factorise without pivoting, so they add 1e-8 to each pivot and refine. That fails where the curvature at an
answer is far from one, as that of `1 / x` soon is, and where the answer is one of many that tie.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, lsmr, splu

from rulebound.programs.program import NO_HESSIAN, Instance
from rulebound.solvers.optimality import gradient_at

_BALANCINGS, _REFINEMENTS, _MOST_SWEEPS = 12, 12, 10
_PROXIMAL = 1e-13
_FLAT, _FILTERINGS, _SHARPENINGS = 1e-12, 8, 4  # A balanced curvature below the first is a tie.
_SLACK, _APART = 1e-5, 1e-4  # A barrier leaves a limit that is not reached less stiffness, and more room.
_WEAK, _FAR = 1e-2, 1e-2  # One that stopped early leaves more stiffness, which only more room gives away.
_EXACT, _SETTLED, _SOLVED = 1e-14, 1e-12, 1e-5  # Residuals, as shares of the right side.
_SAME = 1e-9  # Of the steepest: slopes that differ by less are the same.
_STOPPED = 1e-2  # A further step, as a share of the solution. Along a tie it is one over the number of steps.


def without_barrier(instance: Instance, x: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
    """`stiffness`, with none in the limits that `x` is clear of. Along a tie it would pass for curvature."""
    levels = instance.levels(x)
    room = np.minimum(levels - instance.lower, instance.upper - levels)
    widths = np.minimum(instance.upper - instance.lower, 1.0)
    is_clear = ((stiffness < _SLACK) & (room > _APART)) | ((stiffness < _WEAK) & (room > _FAR * widths))
    return np.where(is_clear, 0.0, stiffness)


def solve_adjoint_of_duals(
    instance: Instance, stiffness: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `solve_adjoint`, for `weights · duals`.

    The duals of rows that depend on one another are not unique. Only that part of `weights` counts which is blind to
    the choice among them.
    """
    m, n = instance.shape
    held = (stiffness > 1) | (instance.lower == instance.upper)
    gaps = np.append(np.zeros(n), -weights) * held
    if found := solve_adjoint(instance, stiffness, np.zeros(n), gaps):
        return found
    rows = sparse.csr_array((instance.entries, (instance.rows, instance.columns)), (m, n))
    normals = sparse.vstack([sparse.eye_array(n), rows], format="csr")[held]
    gaps[held] = normals @ lsmr(normals, gaps[held], atol=_EXACT, btol=_EXACT, maxiter=_MOST_SWEEPS * n)[0]
    return solve_adjoint(instance, stiffness, np.zeros(n), gaps)


def solve_adjoint_of_objective(
    instance: Instance, x: np.ndarray, duals: np.ndarray, stiffness: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `solve_adjoint`, for the `slopes` of the objective. The limits bear all of them, and the cost none.

    If they are the program's own, the multipliers say how. If not, as for a norm, the limits that are held do. Only the
    answer's error could then meet the curvature, which would magnify that where it is slight, so an even one stands in.
    """
    n, own = len(x), gradient_at(instance, x)
    is_free = instance.lower[:n] < instance.upper[:n]
    unit = slopes[is_free] @ own[is_free] / (own[is_free] @ own[is_free] or 1.0)
    if np.abs(slopes - unit * own)[is_free].max(initial=0.0) <= _SAME * np.abs(slopes[is_free]).max(initial=0.0):
        return np.append(slopes - unit * instance.forces(duals), unit * duals), np.zeros(n)
    even = np.arange(n), np.arange(n), np.full(n, _typical_curvature(instance, stiffness))
    found = solve_adjoint(instance._replace(hessian=even), stiffness, slopes)
    return found and (found[0], np.zeros(n))


def _typical_curvature(instance: Instance, stiffness: np.ndarray) -> float:
    first, second, values = instance.hessian or NO_HESSIAN
    is_loose = (instance.lower < instance.upper) & np.isfinite(stiffness)
    curvatures = np.abs(values[(first == second) & (values != 0) & is_loose[first]])
    return float(np.median(curvatures)) if len(curvatures) else 1.0


@np.errstate(all="ignore")
def solve_adjoint(
    instance: Instance, stiffness: np.ndarray, cotangent: np.ndarray, gaps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The gradients in the bounds and in the cost. None if the conditions of optimality give none.

    The response moves the variables and rows that are held by their `gaps` `[n + m]`, which are zero by default.
    Among answers that tie, a change of cost makes the answer jump. As between vertices, that counts as no move.
    """
    stiffness = np.where(instance.lower < instance.upper, stiffness, np.inf)
    (first, second, values), n = instance.hessian or NO_HESSIAN, len(cotangent)
    rate = _typical_curvature(instance, stiffness)
    compliance = rate / stiffness
    held = stiffness > _SLACK * min(rate, 1.0)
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
    """For a symmetric matrix whose first `n` pivots are positive and whose others are negative, if not zero.

    Bad units can make a regular matrix look singular, so a tie is believed only if it shows in two kinds of unit.
    """
    if not right.any():
        return right
    signs = sparse.diags(np.where(np.arange(len(right)) < n, 1.0, -1.0))
    attempts = []
    try:
        for start in (lambda: np.ones(len(right)), lambda: _geometric_units(matrix)):
            scaled, units = _balanced(matrix, start())
            factors = splu(sparse.csc_array(scaled + _PROXIMAL * signs))
            found, error = _refined(scaled, factors, right * units, np.abs(right * units).max())
            if error <= _SETTLED or _is_round_off(scaled, factors, right * units, found):
                return found * units
            attempts.append((error, found * units, scaled, units, factors))
        error, best, *_ = min(attempts, key=lambda attempt: attempt[0])
        scaled, units, factors = attempts[0][2:]
        ties = splu(sparse.csc_array(scaled + _FLAT * signs))
    except RuntimeError:  # It met an exact zero.
        return None
    found, rest = _refined(scaled, factors, _without_ties(ties, right * units, n), np.abs(right * units).max())
    if rest < error:
        best, error = _without_ties(ties, found, n) * units, rest
    return best if error <= _SOLVED else None


def _balanced(matrix: sparse.coo_array, units: np.ndarray) -> tuple[sparse.csc_array, np.ndarray]:
    """With each row's largest entry near one (Ruiz, 2001), and the units of that. They depend on the given ones."""
    i, j = matrix.row, matrix.col
    for _ in range(_BALANCINGS):
        largest = np.zeros(len(units))
        np.maximum.at(largest, i, np.abs(matrix.data) * units[i] * units[j])
        units = units / np.sqrt(np.where(largest > 0, largest, 1.0))
    return sparse.csc_array((matrix.data * units[i] * units[j], (i, j)), matrix.shape), units


def _geometric_units(matrix: sparse.coo_array) -> np.ndarray:
    """Those that bring the entries' logarithms nearest to zero (Curtis and Reid, 1972), whatever units they came in."""
    used, identity = matrix.data != 0, sparse.eye_array(matrix.shape[0], format="csr")
    ends = identity[matrix.row[used]] + identity[matrix.col[used]]
    return np.exp(lsmr(ends, -np.log(np.abs(matrix.data[used])))[0])


def _refined(matrix: sparse.csc_array, factors: SuperLU, right: np.ndarray, unit: float) -> tuple[np.ndarray, float]:
    """The best solution that refinement reaches, and its residual in that `unit`."""
    residual, least = right, np.inf
    best = solution = np.zeros(len(right))
    for _ in range(_REFINEMENTS):
        solution = solution + factors.solve(residual)
        residual = right - matrix @ solution
        if (error := np.abs(residual).max() / unit) <= least:
            least, best = error, solution
        if error <= _EXACT:
            break
    return best, least


def _is_round_off(matrix: sparse.csc_array, factors: SuperLU, right: np.ndarray, solution: np.ndarray) -> bool:
    """Whether only its own size keeps a solution's residual large. Along a tie, it would go on growing at each step."""
    residual, size = right - matrix @ solution, np.abs(solution).max()
    return bool(np.abs(residual).max() <= _EXACT * size and np.abs(factors.solve(residual)).max() <= _STOPPED * size)


def _without_ties(factors: SuperLU, vector: np.ndarray, n: int) -> np.ndarray:
    """Less its part along the moves that cost nothing and break no row.

    With the factors of `K + δ`, `δ·(K + δ)⁻¹` keeps its null space, and shrinks the rest by δ over its curvature.
    """
    is_move = np.arange(len(vector)) < n
    for _ in range(_FILTERINGS):
        part = vector * is_move
        for _ in range(_SHARPENINGS):
            part = _FLAT * factors.solve(part) * is_move
        vector = vector - part
        if np.abs(part).max() <= _EXACT * np.abs(vector).max():
            break
    return vector
