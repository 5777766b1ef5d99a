"""The short way for a convex program: straight to its kernel, since a `Chain` costs more than a small solve."""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound._runtime.structs import Struct
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.solvers.outputs import LONGEST_STEP, round_within
from rulebound.solvers.search.solver import Projections
from rulebound.solvers.vectors import dot

_FURTHER = 100.0  # This solver's tolerances grow with the point, so its units suit more than a library's do.


class Unscaling(NamedTuple):
    """From a solver's answer to a model's."""

    units: np.ndarray  # Of the program's variables,
    dual_units: np.ndarray  # of its duals,
    stiffness_units: np.ndarray  # and of its stiffness.
    origin: np.ndarray  # The units do not suit a variable that is further than `reach` from here.
    reach: np.ndarray
    lower: np.ndarray  # Of the model's columns.
    upper: np.ndarray
    near: np.ndarray  # For each output, how far from its prediction an answer may still be that prediction.


class Direct:
    """Threads may share it.

    A face begins with the program's point, its duals and its stiffness.
    """

    def __init__(self, solver: Any, lower: np.ndarray, upper: np.ndarray, near: np.ndarray) -> None:
        self._solver, self._shape, (units, objective) = solver, solver.task.program.shape, solver.task.scaling
        n, (origin, reach) = self._shape[1], solver.task.suited
        parts = units[:n], objective / units[n:], objective / units**2, origin, _FURTHER * reach, lower, upper, near
        self._unscaling = Struct(Unscaling(*(np.array(part, float) for part in parts)))

    def solve(
        self, theta: np.ndarray, predictions: np.ndarray, found: Projections
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Fill in `found`, unchecked. Returns the moves `[B, n]` by which float32 points have stepped inside their
        rows, the solver's own statuses, and whether any point is near its prediction."""
        answers = self._solver.answers(theta, steps_inside=found.rounded.shape[1] > 0)
        return answers[-1], answers[0], _unscale(self._unscaling, *answers, predictions, *found)

    def pull_back(self, theta: np.ndarray, faces: np.ndarray, gradients: np.ndarray, is_objective: bool) -> np.ndarray:
        """The gradient in θ, given that in the model's columns."""
        (m, n), count = self._shape, len(theta)
        x, duals, stiffness, cotangent = (np.empty((count, width)) for width in (n, m, n + m, n))
        _scale(
            self._unscaling,
            np.ascontiguousarray(faces),
            np.ascontiguousarray(gradients),
            x,
            duals,
            stiffness,
            cotangent,
        )
        adjoint = self._solver.adjoint(theta, x, duals, stiffness, cotangent)
        self._solver.refine(adjoint, theta, x, duals, stiffness, cotangent, is_objective=is_objective)
        return self._solver.task.program.pull_back(x, duals, adjoint.bounds, adjoint.cost, np.zeros(theta.shape))


@kernel(_nrt=False)
def _unscale(
    own: Unscaling,
    status: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    moves: np.ndarray,
    predictions: np.ndarray,
    points: np.ndarray,
    rounded: np.ndarray,
    faces: np.ndarray,
    statuses: np.ndarray,
) -> bool:
    n, m, is_any_near = x.shape[1], duals.shape[1], False
    for b in range(len(x)):
        is_optimal, is_near, face = status[b] == OPTIMAL, True, faces[b]
        for j in range(n):
            is_optimal &= abs(x[b, j] - own.origin[j]) <= own.reach[j]
            face[j] = x[b, j] * own.units[j]
        rest = face[n:]
        for i in range(m):
            rest[i] = duals[b, i] * own.dual_units[i]
        rest = face[n + m :]
        for k in range(n + m):
            rest[k] = stiffness[b, k]  # It is zero or infinite.
        for j in range(len(own.lower)):
            points[b, j] = face[j] = min(max(face[j], own.lower[j]), own.upper[j]) + 0.0  # Never -0.0.
        if rounded.shape[1]:
            is_short = dot(moves[b], moves[b], n) <= LONGEST_STEP**2 * dot(x[b], x[b], n)
            for j in range(len(own.lower)):
                moves[b, j] = moves[b, j] * own.units[j] if is_short else 0.0
                rounded[b, j] = round_within(points[b, j], moves[b, j], own.lower[j], own.upper[j])
        for j in range(len(own.near)):
            is_near &= abs(points[b, j] - predictions[b, j]) <= own.near[j]
        statuses[b] = OPTIMAL if is_optimal else UNKNOWN
        is_any_near |= is_near
    return is_any_near


@kernel(_nrt=False)
def _scale(
    own: Unscaling,
    faces: np.ndarray,
    gradients: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    cotangent: np.ndarray,
) -> None:
    n, m = x.shape[1], duals.shape[1]
    for b in range(len(x)):
        for j in range(n):
            x[b, j], cotangent[b, j] = faces[b, j] / own.units[j], 0.0
        for j in range(gradients.shape[1]):
            cotangent[b, j] = gradients[b, j] * own.units[j]
        rest = faces[b, n:]
        for i in range(m):
            duals[b, i] = rest[i] / own.dual_units[i]
        rest = faces[b, n + m :]
        for k in range(n + m):
            stiffness[b, k] = np.inf if rest[k] > own.stiffness_units[k] else 0.0
