"""Sparse rows whose numbers are affine in a vector of per-sample features."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step

# A row's sense. A row may add maxima to its left side: their pieces are the rows that follow it.
AT_MOST, BELOW, EQUAL, FIRST_PIECE, NEXT_PIECE = range(5)

# A number, or a constant and the weight of each feature that is added to it.
Entry = float | tuple[float, Mapping[int, float]]
Linear = tuple[Mapping[int, Entry], Entry]


def scaled(entry: Entry, factor: float) -> Entry:
    if isinstance(entry, tuple):
        return entry[0] * factor, {feature: weight * factor for feature, weight in entry[1].items()}
    return entry * factor


def combined(entries: Sequence[Entry]) -> Entry:
    """The sum."""
    total, weights = 0.0, Counter[int]()
    for entry in entries:
        total += entry[0] if isinstance(entry, tuple) else entry
        weights.update(entry[1] if isinstance(entry, tuple) else ())
    return (total, weights) if weights else total


class Table(NamedTuple):
    """Rows `a·y + Σ max(pieces) (sense) b`, where a piece `a'·y − b'` is stored like a row."""

    start: np.ndarray  # Row r has the entries start[r]:start[r + 1].
    column: np.ndarray
    sense: np.ndarray
    stop: np.ndarray  # Row r has the pieces r + 1:stop[r].
    data: np.ndarray  # The coefficients of all entries, then the right-hand sides of all rows, at zero features.
    slot: np.ndarray  # data[slot[k]] grows by weight[k] * features[feature[k]].
    feature: np.ndarray
    weight: np.ndarray

    @property
    def num_rows(self) -> int:
        return len(self.sense)

    def columns_of(self, row: int) -> list[int]:
        """The variables in a row and its pieces, possibly with repeats."""
        return self.column[self.start[row] : self.start[self.stop[row]]].tolist()

    def at(self, features: np.ndarray) -> np.ndarray:
        """`data` for one sample."""
        return self.data + np.bincount(self.slot, self.weight * features[self.feature], len(self.data))

    def linear(self, row: int) -> Linear:
        """A row or piece as `TableBuilder.add` takes it."""
        first, stop = self.start[row], self.start[row + 1]
        slots = [*range(first, stop), len(self.column) + row]
        entries: list[Entry] = self.data[slots].tolist()
        if len(self.slot):
            for k, (begin, end) in enumerate(self.slot.searchsorted(np.add(slots, [[0], [1]])).T.tolist()):
                if begin < end:
                    weights = zip(self.feature[begin:end].tolist(), self.weight[begin:end].tolist(), strict=True)
                    entries[k] = float(self.data[slots[k]]), dict(weights)
        return dict(zip(self.column[first:stop].tolist(), entries, strict=False)), entries[-1]

    def maxima(self, row: int) -> list[range]:
        """The pieces of each of a row's maxima."""
        firsts = [piece for piece in range(row + 1, self.stop[row]) if self.sense[piece] == FIRST_PIECE]
        return [range(*ends) for ends in itertools.pairwise([*firsts, self.stop[row]])]

    def interval(self, row: int) -> tuple[int, float, float] | None:
        """The variable and the closed interval of a constant row on one variable, or None for another kind of row."""
        first = self.start[row]
        if self.stop[row] > row + 1 or self.start[row + 1] != first + 1 or not self.data[first]:
            return None
        bound, is_equal = float(self.data[len(self.column) + row] / self.data[first]), self.sense[row] == EQUAL
        low = bound if is_equal or self.data[first] < 0 else -np.inf
        return int(self.column[first]), low, bound if is_equal or self.data[first] > 0 else np.inf

    def most_active(self, rows: np.ndarray) -> int:
        """How many of `rows`, bounds aside, can be active at once. One with maxima may be so once for each piece."""
        is_bound = (self.stop[rows] == rows + 1) & (self.start[rows + 1] - self.start[rows] <= 1)
        return int((self.stop[rows] - rows)[~is_bound].sum())

    def owners(self) -> np.ndarray:
        """For each row, itself; for each piece, its row."""
        return np.maximum.accumulate(np.where(self.sense < FIRST_PIECE, np.arange(self.num_rows), 0))

    def varying_rows(self) -> np.ndarray:
        """The rows that depend on the features, themselves or through a piece."""
        owners = self.owners()
        return np.unique(np.concatenate([np.repeat(owners, np.diff(self.start)), owners])[self.slot])

    def with_shifts(self, rows: np.ndarray, first_feature: int) -> "Table":
        """The table with a further feature, from `first_feature` on, added to the right-hand side of each of `rows`."""
        slot = np.concatenate([self.slot, len(self.column) + rows])
        feature = np.concatenate([self.feature, first_feature + np.arange(len(rows))])
        order = np.argsort(slot, kind="stable")
        return self._replace(
            slot=slot[order], feature=feature[order], weight=np.r_[self.weight, np.ones(len(rows))][order]
        )


class TableBuilder:
    """Collects rows one at a time."""

    def __init__(self) -> None:
        self._start = [0]
        self._column: list[int] = []
        self._sense: list[int] = []
        self._stop: list[int] = []
        self._coefficients: list[Entry] = []
        self._sides: list[Entry] = []

    def add(self, linear: Linear, sense: int, maxima: Sequence[Sequence[Linear]] = ()) -> int:
        """Add the row `a·y + Σ max(pieces) (sense) b` for `linear = (a, b)`, and return its number."""
        row = len(self._sense)
        self._column += linear[0]
        self._coefficients += linear[0].values()
        self._sides.append(linear[1])
        self._start.append(len(self._column))
        self._sense.append(sense)
        self._stop.append(row + 1 + sum(map(len, maxima)))
        for pieces in maxima:
            for position, piece in enumerate(pieces):
                self.add(piece, NEXT_PIECE if position else FIRST_PIECE)
        return row

    def build(self) -> Table:
        data = self._coefficients + self._sides
        slots: list[int] = []
        features: list[int] = []
        weights: list[float] = []
        for slot, entry in enumerate(data):
            if isinstance(entry, tuple):
                data[slot] = entry[0]
                slots += [slot] * len(entry[1])
                features += entry[1]
                weights += entry[1].values()
        return Table(
            start=np.array(self._start, np.int64),
            column=np.array(self._column, np.uint32),
            sense=np.array(self._sense, np.int8),
            stop=np.array(self._stop, np.int64),
            data=np.array(data, np.float64),
            slot=np.array(slots, np.int64),
            feature=np.array(features, np.int64),
            weight=np.array(weights, np.float64),
        )


@step
def fill(table: Table, features: np.ndarray, data: np.ndarray) -> None:
    """Bring `data`, a copy of `table.data`, to one sample's features."""
    total = 0.0
    for k in range(len(table.slot)):
        slot = table.slot[k]
        total += table.weight[k] * features[table.feature[k]]
        if k + 1 == len(table.slot) or table.slot[k + 1] != slot:
            data[slot] = table.data[slot] + total  # The constant comes last, so that `p + q <= 0.3` is as in Python.
            total = 0.0


@step
def pull_back(table: Table, data_gradient: np.ndarray, feature_gradient: np.ndarray) -> None:
    """The adjoint of `fill`. Clears the slots of `data_gradient` that it reads."""
    for k in range(len(table.slot)):
        feature_gradient[table.feature[k]] += table.weight[k] * data_gradient[table.slot[k]]
    for slot in table.slot:
        data_gradient[slot] = 0.0


@step(forceinline=True)
def residual(table: Table, data: np.ndarray, row: int, point: np.ndarray) -> tuple[float, float]:
    """`a·y − b` of one row or piece as written, and the sum of its terms' sizes."""
    side = data[len(table.column) + row]
    value, size = 0.0, abs(side)
    for entry in range(table.start[row], table.start[row + 1]):
        term = data[entry] * point[table.column[entry]]
        value += term
        size += abs(term)
    return value - side, size


@step
def highest_piece(table: Table, data: np.ndarray, first: int, point: np.ndarray) -> tuple[int, int]:
    """The piece that gives the maximum which starts at row `first`, and the row after its last piece."""
    best, highest, piece = first, residual(table, data, first, point)[0], first + 1
    while piece < len(table.sense) and table.sense[piece] == NEXT_PIECE:
        value = residual(table, data, piece, point)[0]
        if value > highest:
            best, highest = piece, value
        piece += 1
    return best, piece


@step
def full_residual(table: Table, data: np.ndarray, row: int, point: np.ndarray) -> tuple[float, float]:
    """`residual` with the row's maxima added."""
    value, size = residual(table, data, row, point)
    piece = row + 1
    while piece < table.stop[row]:
        best, piece = highest_piece(table, data, piece, point)
        extra, extra_size = residual(table, data, best, point)
        value, size = value + extra, size + extra_size
    return value, size


@kernel
def residuals(table: Table, rows: np.ndarray, points: np.ndarray, features: np.ndarray) -> np.ndarray:
    """`[2, B, rows]`: both results of `full_residual`, for each sample."""
    data, results = table.data.copy(), np.empty((2, len(points), len(rows)))
    for b in range(len(points)):
        fill(table, features[b], data)
        for k, row in enumerate(rows):
            results[0, b, k], results[1, b, k] = full_residual(table, data, row, points[b])
    return results


@step(forceinline=True)
def holds_at_zero(sense: int, side: float) -> bool:
    """Whether `0 (sense) side`, exactly."""
    return side == 0 if sense == EQUAL else side > 0 if sense == BELOW else side >= 0
