"""The short way for a convex program: straight to its kernel, since a `Chain` costs more than a small solve."""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound._runtime.structs import Struct
from rulebound.programs.status import OPTIMAL, UNKNOWN


class Unscaling(NamedTuple):
    """From a solver's answer to a model's."""

    units: np.ndarray  # Of the program's variables,
    dual_units: np.ndarray  # and of its duals.
    origin: np.ndarray  # The units do not suit a variable that is further than `reach` from here.
    reach: np.ndarray
    lower: np.ndarray  # Of the model's columns.
    upper: np.ndarray
    near: np.ndarray  # For each output, how far from its prediction an answer may still be that prediction.


class Direct:
    """Threads may share it. Its answers are those that the `Chain` would take from the same solver."""

    def __init__(self, solver: Any, lower: np.ndarray, upper: np.ndarray, near: np.ndarray) -> None:
        self._solver, (units, objective), n = solver, solver.task.scaling, solver.task.program.shape[1]
        parts = units[:n], objective / units[n:], *solver.task.suited, lower, upper, near
        self._unscaling = Struct(Unscaling(*(np.array(part, float) for part in parts)))

    def solve(
        self, theta: np.ndarray, predictions: np.ndarray, faces: np.ndarray, points: np.ndarray, statuses: np.ndarray
    ) -> bool:
        """Fill in the last three, unchecked. Returns whether any point is near its prediction."""
        return _unscale(self._unscaling, *self._solver.answers(theta), predictions, faces, points, statuses)


@kernel(_nrt=False)
def _unscale(
    own: Unscaling,
    status: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    predictions: np.ndarray,
    faces: np.ndarray,
    points: np.ndarray,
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
            points[b, j] = face[j] = min(max(face[j], own.lower[j]), own.upper[j])
        for j in range(len(own.near)):
            is_near &= abs(points[b, j] - predictions[b, j]) <= own.near[j]
        statuses[b], is_any_near = OPTIMAL if is_optimal else UNKNOWN, is_any_near | is_near
    return is_any_near


@kernel(_nrt=False)
def are_usual(theta: np.ndarray, inverses: np.ndarray, starts: np.ndarray, least: float, most: float) -> bool:
    """Whether in each sample, each input's largest entry is in that range. Input k begins at `starts[k]`, and entries
    are measured by `inverses`."""
    for b in range(len(theta)):
        for k in range(len(starts)):
            part = slice(starts[k], starts[k + 1] if k + 1 < len(starts) else len(inverses))
            values, factors, enough, within = theta[b, part], inverses[part], 0, 0
            for j in range(len(values)):
                enough += abs(values[j]) * factors[j] >= least
                within += abs(values[j]) * factors[j] < most
            if not enough or within < len(values):
                return False
    return len(theta) > 0
