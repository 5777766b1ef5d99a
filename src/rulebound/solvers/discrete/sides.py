"""A table's rows for a batch: closed sides, strict margins included, and bounds from the rows on one variable."""

import numpy as np
from scipy import sparse

from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING, strict_margin
from rulebound.programs.table import BELOW, EQUAL, Table

_NEARLY_WHOLE = 1e-12
_VANISHED = 1e-15  # A row with no variables holds within this.
_PROPAGATIONS = 3


def round_inwards(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest whole number in each interval, forgiving its last digits."""
    with np.errstate(invalid="ignore"):
        up, down = (np.where(np.isinf(end), 0.0, _NEARLY_WHOLE * (1 + np.abs(end))) for end in (high, low))
    return np.ceil(low - down) + 0.0, np.floor(high + up) + 0.0


def activity_range(matrix: sparse.csr_array, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each row over a box."""
    rows, ends = entry_rows(matrix), np.sort(matrix.data * [lower[matrix.indices], upper[matrix.indices]], axis=0)
    return np.bincount(rows, ends[0], matrix.shape[0]) + 0.0, np.bincount(rows, ends[1], matrix.shape[0]) + 0.0


def entry_rows(matrix: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def largest_entries(matrix: sparse.csr_array) -> np.ndarray:
    """For each row; 1 for an empty one."""
    largest = np.zeros(matrix.shape[0])
    np.maximum.at(largest, entry_rows(matrix), np.abs(matrix.data))
    return np.where(largest > 0, largest, 1.0)


class Sides:
    """The rows of a table without maxima, whose coefficients are constant, as `low <= matrix x <= high`.

    Args:
        always: the rows that must hold. Those on one variable become bounds.
        size, rounding: as for `strict_margin`.
    """

    def __init__(
        self, table: Table, always: np.ndarray, integer: np.ndarray, size: np.ndarray, rounding: float
    ) -> None:
        count, entries = table.num_rows, len(table.column)
        self.matrix = sparse.csr_array((table.data[:entries], table.column, table.start), (count, len(size)), copy=True)
        self.matrix.eliminate_zeros()
        self.length, self.sense, self._integer = np.diff(self.matrix.indptr), table.sense, integer
        self._side, self._table, self._slot_row = table.data[entries:], table, table.slot - entries
        self.varies = np.bincount(self._slot_row, minlength=count) > 0
        rows, weights, is_whole = entry_rows(self.matrix), self.matrix.data, integer[self.matrix.indices]
        self._has_whole_sum = np.bincount(rows, ~is_whole | (weights != np.rint(weights)), count) == 0
        self._rounding = np.where(np.bincount(rows, ~is_whole, count) > 0, rounding, DOUBLE_ROUNDING)
        self._reach, self._terms = abs(self.matrix) @ size, np.zeros(count)
        self.low, self.high = self._closed(np.arange(count), self._side)

        self.lower, self.upper = np.full(len(size), -np.inf), np.full(len(size), np.inf)
        singles = always[(self.length[always] == 1) & ~self.varies[always]]
        self.tighten(self.lower, self.upper, singles, self.low[singles], self.high[singles])
        self._propagate(always[(self.length[always] > 1) & ~self.varies[always]])
        extent = np.maximum(*(np.where(np.isfinite(end), np.abs(end), size) for end in (self.lower, self.upper)))
        self._terms = np.where(self.length > 1, abs(self.matrix) @ extent, 0.0)
        self.low, self.high = self._closed(np.arange(count), self._side)

    def at(self, rows: np.ndarray, features: np.ndarray, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """`[B, rows]`, twice. Given each feature's `noise`, as a share of itself, closed rows give way by so much."""
        table, terms = self._table, self._table.weight * features[:, self._table.feature]
        sums = np.zeros((2, table.num_rows, len(features)))
        np.add.at(sums[0], self._slot_row, terms.T)
        low, high = self._closed(rows, self._side[rows] + sums[0, rows].T)
        if noise is None:
            return low, high
        np.add.at(sums[1], self._slot_row, (np.abs(terms) * noise[table.feature]).T)
        give = sums[1, rows].T * ((self.sense[rows] != BELOW) & (self.length[rows] > 0))
        return low - give, high + give

    def holds_when_empty(self, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (low <= _VANISHED) & (high >= -_VANISHED * (self.sense[rows] != BELOW))

    def tighten(
        self, lower: np.ndarray, upper: np.ndarray, rows: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> None:
        """Narrow `[..., n]` bounds by rows on one variable, whose sides are `[..., rows]`."""
        weights, variables = (part[self.matrix.indptr[rows]] for part in (self.matrix.data, self.matrix.indices))
        self._narrow(lower, upper, variables, low / weights, high / weights, weights > 0)

    def _narrow(
        self,
        lower: np.ndarray,
        upper: np.ndarray,
        variables: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        is_in_order: np.ndarray,
    ) -> None:
        ends = np.where(is_in_order, first, second) + 0.0, np.where(is_in_order, second, first) + 0.0
        least, most = np.where(self._integer[variables], round_inwards(*ends), ends)
        np.maximum.at(lower.T, variables, least.T)
        np.minimum.at(upper.T, variables, most.T)

    def _closed(self, rows: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sense, high = self.sense[rows], side
        if BELOW in sense:
            terms = np.maximum(np.abs(side) + self._terms[rows], 2 * np.abs(side))
            margin = strict_margin(self._reach[rows], terms, self._rounding[rows], ACCURACY)
            inside = np.where(self._has_whole_sum[rows], np.ceil(side) - 1, side - margin)
            high = np.where(sense == BELOW, inside, side)
        return np.where(sense == EQUAL, side, -np.inf), high

    def _propagate(self, rows: np.ndarray) -> None:
        """Give variables the bounds that rows imply, where they have none."""
        equal = rows[self.sense[rows] == EQUAL]
        matrix = sparse.vstack([self.matrix[rows], -self.matrix[equal]], format="csr")
        high, owner, weights = np.r_[self.high[rows], -self.low[equal]], entry_rows(matrix), matrix.data
        for _ in range(_PROPAGATIONS):
            lower, upper = self.lower[matrix.indices], self.upper[matrix.indices]
            least = weights * np.where(weights > 0, lower, upper)
            is_open, finite = np.isinf(least), np.where(np.isinf(least), 0.0, least)
            others = np.bincount(owner, finite, len(high))[owner] - finite
            is_new = np.isinf(np.where(weights > 0, upper, lower))
            is_new &= np.bincount(owner, is_open, len(high))[owner] == is_open
            limits = ((high[owner] - others) / weights)[is_new]
            limits += np.sign(weights[is_new]) * _NEARLY_WHOLE * np.abs(others / weights)[is_new]
            endless = np.copysign(np.inf, -weights[is_new])
            self._narrow(self.lower, self.upper, matrix.indices[is_new], endless, limits, weights[is_new] > 0)
