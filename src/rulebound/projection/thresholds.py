"""Rows on a single column, which an answer must meet exactly, whether they are constraints or parts of rules."""

import numpy as np
from scipy import sparse

from rulebound.programs.table import AT_MOST, EQUAL
from rulebound.projection.batches import round_between, round_inside
from rulebound.projection.numeric import NumericModel

_NEAR = 2e-10  # Of a column's size, or of the threshold. A strict row's margin is larger.


class Thresholds:
    """Each is `sign · column <= limit`, where the limit may depend on the features."""

    def __init__(self, model: NumericModel) -> None:
        table, rows = model.table, np.arange(model.table.num_rows)
        is_single = (np.diff(table.start) == 1) & (table.stop == rows + 1) & np.isin(table.sense, (AT_MOST, EQUAL))
        rows = rows[is_single & (rows >= len(model.bounds.rows)) & ~np.isin(table.start[:-1], table.slot)]
        equal = rows[table.sense[rows] == EQUAL]
        weights = np.append(table.data[table.start[rows]], -table.data[table.start[equal]])
        rows = np.append(rows, equal)  # An equality is a threshold from each side.
        self._model, self._columns, self._signs = model, table.column[table.start[rows]], np.sign(weights)
        self._divisors = np.abs(weights) * np.repeat([1.0, -1.0], [len(rows) - len(equal), len(equal)])
        slopes = sparse.csr_array(
            (table.weight, (table.slot, table.feature)), (len(table.data), model.parameters.width)
        )
        self._sides, self._slopes = table.data[len(table.column) + rows], slopes[len(table.column) + rows]

    def __len__(self) -> int:
        return len(self._columns)

    def snap(self, points: np.ndarray, features: np.ndarray) -> None:
        """Put the points that miss a threshold by a solver's error onto it."""
        if len(self._columns):
            limits = self._limits(features)
            off = points[:, self._columns] * self._signs - limits
            room = _NEAR * (self._model.units.size[self._columns] + 1e-3 * np.abs(limits))
            samples, rows = np.nonzero((off > 0) & (off <= room))
            points[samples, self._columns[rows]] = limits[samples, rows] * self._signs[rows] + 0.0

    def rounded(self, points: np.ndarray, features: np.ndarray) -> np.ndarray:
        """In float32, on the allowed side of the bounds, and of each threshold that holds, where there is room."""
        if not len(self._columns):
            return round_inside(points, self._model)
        limits = self._limits(features)
        with np.errstate(over="ignore"):
            values = points[:, self._columns] * self._signs
            spacing = np.spacing(np.abs(values).astype(np.float32))
        samples, rows = np.nonzero((values <= limits) & (values > limits - spacing))
        sides = np.repeat(np.array([-self._model.lower, self._model.upper])[:, None], len(points), axis=1)
        np.minimum.at(sides, ((self._signs[rows] > 0).astype(int), samples, self._columns[rows]), limits[samples, rows])
        lower, upper = -sides[0], sides[1]
        return np.where(lower == upper, round_inside(points, self._model), round_between(points, lower, upper))

    def _limits(self, features: np.ndarray) -> np.ndarray:
        sides = (self._slopes @ features.T).T + self._sides if self._slopes.nnz else self._sides[None]
        return np.broadcast_to(sides / self._divisors, (len(features), len(self._divisors)))
