"""The backward pass from a point alone: rules and whole numbers keep their choices, and the tight rows stay tight."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.table import BELOW, EQUAL
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.discrete.holding import enforced_rows

_TIGHT, _STRICTLY_TIGHT = 1e-10, 1e-6  # Of a row's terms. A strict row rests at its margin.
_REGULARISATION = 1e-9  # Tight rows may be dependent, and variables outside the distance undetermined.
_REFINEMENTS = 3


class FaceGradient:
    """For a table without maxima. `is_measured` says which columns are in the distance."""

    def __init__(self, model: NumericModel, is_measured: np.ndarray, is_l1: bool) -> None:
        self._model, self._is_measured, self._is_l1, table = model, is_measured, is_l1, model.table
        self._rows, self._columns = np.repeat(np.arange(table.num_rows), np.diff(table.start)), table.column.astype(int)
        self._share = np.where(table.sense == BELOW, _STRICTLY_TIGHT, _TIGHT)

    def pull_back(
        self, target: np.ndarray, features: np.ndarray, point: np.ndarray, gradient: np.ndarray, to_features: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """One sample's gradients in its target, which has all columns, and in its features."""
        table, units, rows, columns = self._model.table, self._model.units, self._rows, self._columns
        values, sides = np.split(table.at(features), [len(columns)])
        is_tight = self._tight_rows(values, sides, point)
        moves = is_tight[rows] & (values != 0) & ~units.integer[columns]
        is_single = (np.bincount(rows, moves, len(sides)) == 1)[rows] & moves
        pinned, first = np.unique(columns[is_single], return_index=True)
        is_free = ~units.integer
        is_free[pinned] = False
        is_at_target = is_free & self._is_measured & self._is_l1 & (np.abs(point - target) <= _TIGHT * units.floor)
        is_free &= ~is_at_target

        shared = moves & ~is_single & is_free[columns]
        weight = self._is_measured / units.scale**2
        adjoint = np.where(is_free & self._is_measured, gradient * units.scale**2, 0.0)
        multipliers = np.zeros((2, len(sides)))  # Of the adjoint system, and of the projection itself.
        if shared.any():
            active, own_rows = np.unique(rows[shared], return_inverse=True)
            free, own_columns = np.unique(columns[shared], return_inverse=True)
            matrix = sparse.csr_array((values[shared] * units.scale[columns[shared]], (own_rows, own_columns)))
            pulls = np.column_stack([gradient, weight * (target - point)])[free] * units.scale[free, None]
            solution, multipliers[:, active] = _solve_face(matrix, self._is_measured[free], pulls)
            adjoint[free] = solution * units.scale[free]
        left = gradient - np.bincount(columns, values * multipliers[0, rows], len(point))
        to_target, pulled = np.where(is_at_target, left, weight * adjoint), np.zeros(len(features))
        if to_features:
            pins = np.flatnonzero(is_single)[first]
            multipliers[0, rows[pins]] = left[pinned] / values[pins]
            in_entries = -multipliers[0, rows] * point[columns] - multipliers[1, rows] * adjoint[columns]
            in_data = np.append(in_entries, multipliers[0])
            pulled += np.bincount(table.feature, table.weight * in_data[table.slot], len(features))
        return to_target, pulled

    def _tight_rows(self, values: np.ndarray, sides: np.ndarray, point: np.ndarray) -> np.ndarray:
        model, rows, terms = self._model, self._rows, values * point[self._columns]
        sizes = np.abs(sides) + np.bincount(
            rows, np.abs(terms) + np.abs(values) * model.units.size[self._columns], len(sides)
        )
        breach = (np.bincount(rows, terms, len(sides)) - sides) / (self._share * sizes + 1e-300)
        breach = np.where(model.table.sense == EQUAL, np.abs(breach), breach)
        is_constant = np.bincount(rows, (values != 0) & ~model.units.integer[self._columns], len(sides)) == 0
        breach[is_constant & (breach < np.where(model.table.sense == BELOW, 0.0, 1.0))] = -np.inf
        return enforced_rows(model.tree, breach) & (breach >= -1)


def _solve_face(matrix: sparse.csr_array, is_measured: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve `[H Aᵀ; A 0] [u; w] = [pull; 0]` for both pulls: `u` for the first, and `w` `[2, rows]`."""
    (m, n), lengths = matrix.shape, np.sqrt((matrix * matrix).sum(axis=1))
    matrix = sparse.diags_array(1 / lengths) @ matrix
    system = sparse.block_array([[sparse.diags_array(is_measured * 1.0), matrix.T], [matrix, None]], format="csc")
    factors = splu(sparse.csc_array(system + sparse.diags_array(_REGULARISATION * np.repeat([1.0, -1.0], [n, m]))))
    right, solution = np.vstack([pulls, np.zeros((m, 2))]), np.zeros((n + m, 2))
    for _ in range(_REFINEMENTS):
        solution += factors.solve(right - system @ solution)
    return solution[:n, 0], solution[n:].T / lengths
