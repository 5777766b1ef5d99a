"""One sample's rows in the search's coordinates: variables divided by their scale, and rows of length one."""

import math
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.table import BELOW, EQUAL, NEXT_PIECE, Table, holds_at_zero

# A strict row is tightened by this share of its terms' sizes: eight times the spacing of float32.
STRICT_MARGIN = 1e-6
# Whole numbers do not round, so a row of them need only clear the search's own tolerance.
_INTEGER_MARGIN = 2e-10
_LONG_ROW = 8


class Rows(NamedTuple):
    """`low <= value·u + Σ max(pieces) <= high`, laid out as in `Table`, with columns counted within each part.

    A row on one variable has the value 1, and so is an interval. One that never holds has `high = -inf`.
    """

    start: np.ndarray
    column: np.ndarray
    sense: np.ndarray
    stop: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    leeway: np.ndarray  # The most that a row may be off, however large the rest of the point is.
    run: np.ndarray  # For a long row of consecutive columns, which vector instructions can take, the first; else -1.


class Units(NamedTuple):
    """For each output: its scale, the least size that strict margins assume, whether it is a whole number, and
    the most that it may be off: a small share of its bounds, or of one if it is whole."""

    scale: np.ndarray
    size: np.ndarray
    integer: np.ndarray
    leeway: np.ndarray


class Sample(NamedTuple):
    """The rows as written, for the current sample, and as the search sees them."""

    table: Table
    units: Units
    data: np.ndarray
    limit: np.ndarray  # Each right-hand side, less its margin if the row is strict.
    rows: Rows
    scratch: np.ndarray  # Zero between uses.


def new_sample(table: Table, units: Units, column: np.ndarray) -> Sample:
    count = table.num_rows
    breaks = np.cumsum(np.diff(column.astype(np.int64), prepend=0) != 1)
    run, is_long = np.full(count, -1), np.diff(table.start) >= _LONG_ROW
    first, last = table.start[:-1][is_long], table.start[1:][is_long] - 1
    run[is_long] = np.where(breaks[first] == breaks[last], column[first].astype(np.int64), -1)
    low, high, leeway = np.zeros((3, count))
    rows = Rows(table.start, column, table.sense, table.stop, np.zeros(len(column)), low, high, leeway, run)
    return Sample(table, units, table.data.copy(), np.zeros(count), rows, np.zeros(len(units.scale)))


@step
def margin_share(sample: Sample, row: int) -> float:
    """The margin that a strict row needs, as a share of its terms' sizes."""
    table, share = sample.table, _INTEGER_MARGIN
    for entry in range(table.start[row], table.start[table.stop[row]]):
        share = share if sample.units.integer[table.column[entry]] else STRICT_MARGIN
    return share


@step
def _margin(sample: Sample, row: int, size: float) -> float:
    table, least = sample.table, 0.0
    for entry in range(table.start[row], table.start[table.stop[row]]):
        least += abs(sample.data[entry]) * sample.units.size[table.column[entry]]
    return STRICT_MARGIN * least + margin_share(sample, row) * max(size, abs(sample.data[len(table.column) + row]))


@step(fastmath={"reassoc"})
def _length(sample: Sample, row: int) -> float:
    """The row's length, or with maxima a bound on it whichever pieces are highest."""
    table, total = sample.table, 0.0
    first, last = table.start[row], table.start[table.stop[row]]
    if table.stop[row] == row + 1:
        for entry in range(first, last):
            total += (sample.data[entry] * sample.units.scale[table.column[entry]]) ** 2
        return math.sqrt(total)
    for entry in range(first, last):
        sample.scratch[table.column[entry]] += abs(sample.data[entry])
    for entry in range(first, last):
        column = table.column[entry]
        total += (sample.scratch[column] * sample.units.scale[column]) ** 2
        sample.scratch[column] = 0.0
    return math.sqrt(total)


@step(fastmath={"reassoc"})
def _leeway(sample: Sample, row: int) -> float:
    """Outputs of very different sizes may share a part, and a row on the small ones must hold at their size."""
    table, total, finest = sample.table, 0.0, np.inf
    for entry in range(table.start[row], table.start[table.stop[row]]):
        if sample.data[entry]:
            own = abs(sample.data[entry]) * sample.units.leeway[table.column[entry]]
            total, finest = total + own, min(finest, own) if sample.units.integer[table.column[entry]] else finest
    return min(total or np.inf, finest)


@step
def normalise(sample: Sample, row: int, size: float) -> None:
    """Update one row from `sample.data`. `size` is that of its terms at the answer, where known, and else 0."""
    table, rows, data = sample.table, sample.rows, sample.data
    sides = data[len(table.column) :]
    length, limit, sense = _length(sample, row), sides[row], table.sense[row]
    is_plain = table.stop[row] == row + 1
    if length == 0 and is_plain:
        rows.low[row], rows.high[row] = -np.inf, np.inf if holds_at_zero(sense, limit) else -np.inf
        length = 1.0
    else:
        if sense == BELOW and math.isfinite(limit):
            limit -= _margin(sample, row, size)
        length = length or 1.0
        rows.high[row] = limit / length
        rows.low[row] = rows.high[row] if sense == EQUAL else -np.inf
        if is_interval(rows, row) and data[table.start[row]] < 0:
            rows.low[row], rows.high[row], length = -rows.high[row], -rows.low[row], -length
    sample.limit[row] = limit
    factor = 1 / length
    rows.leeway[row] = _leeway(sample, row) * abs(factor)
    for entry in range(table.start[row], table.start[table.stop[row]]):
        rows.value[entry] = data[entry] * sample.units.scale[table.column[entry]] * factor
    if is_interval(rows, row):
        rows.value[table.start[row]] = np.sign(rows.value[table.start[row]])
    for piece in range(row + 1, table.stop[row]):
        rows.high[piece] = sides[piece] / length


@step(forceinline=True)
def is_interval(rows: Rows, row: int) -> bool:
    return rows.start[row + 1] - rows.start[row] == 1 and rows.stop[row] == row + 1


@step(fastmath={"reassoc", "contract"})
def _dense_product(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    value = size = 0.0
    values, part = rows.value[rows.start[row] : rows.start[row + 1]], point[rows.run[row] :]
    for k in range(len(values)):
        value += values[k] * part[k]
        size += abs(values[k] * part[k])
    return value, size


@step(forceinline=True)
def _product(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    if rows.run[row] >= 0:
        return _dense_product(rows, row, point)
    value = size = 0.0
    for entry in range(rows.start[row], rows.start[row + 1]):
        term = rows.value[entry] * point[rows.column[entry]]
        value += term
        size += abs(term)
    return value, size


@step(forceinline=True)
def add_to(vector: np.ndarray, rows: Rows, row: int, factor: float) -> None:
    """`vector += factor * a`, without the row's maxima."""
    for entry in range(rows.start[row], rows.start[row + 1]):
        vector[rows.column[entry]] += factor * rows.value[entry]


@step
def add_maxima(rows: Rows, row: int, point: np.ndarray, normal: np.ndarray) -> tuple[float, float]:
    """The sum of a row's maxima at `point`, and its size.

    Given a `normal` that is not empty, adds their highest pieces to it, and sums only those pieces' constants.
    """
    total = total_size = 0.0
    piece, stop = row + 1, rows.stop[row]
    while piece < stop:
        best, highest, best_size = -1, -np.inf, 0.0
        while best < 0 or (piece < stop and rows.sense[piece] == NEXT_PIECE):
            value, size = _product(rows, piece, point)
            if best < 0 or value - rows.high[piece] > highest:
                best, highest, best_size = piece, value - rows.high[piece], size + abs(rows.high[piece])
            piece += 1
        if len(normal):
            add_to(normal, rows, best, 1.0)
            highest = -rows.high[best]
        total, total_size = total + highest, total_size + best_size
    return total, total_size


@step(forceinline=True)
def activity(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    """The row's left side at `point`, and the sum of its terms' sizes."""
    value, size = _product(rows, row, point)
    if rows.stop[row] > row + 1:
        extra, extra_size = add_maxima(rows, row, point, point[:0])
        return value + extra, size + extra_size
    return value, size
