"""A table's rows as a dense matrix, eight rows to a vector, so that a product with it needs no sums across lanes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.programs.runs import find_runs
from rulebound.programs.table import EQUAL, Table, fill

LANES = 8
_RELATIVE_TOLERANCE = 1e-13  # Of its right-hand side: a row that is off by less holds.


class DenseRows(NamedTuple):
    """`A y <= b`, or `=`, in the user's units. Entry `(r, j)` is in lane `r % 8` of vector `r // 8 * width + j`."""

    width: int  # The number of variables, rounded up to an even one.
    blocks: int  # Of eight rows.
    table_row: np.ndarray
    is_equality: np.ndarray
    only_column: np.ndarray  # Of a row on one variable; else -1.
    equalities: np.ndarray
    intervals: np.ndarray  # The rows on one variable, with the model's bounds last.
    runs: np.ndarray  # Stretches of a row that are a multiple of consecutive features: slot, feature and length,
    run_weight: np.ndarray  # and that multiple.
    scattered: Table  # The other numbers that vary, with their slots in `data`.
    scale: np.ndarray
    data: np.ndarray  # The matrix, and then the right-hand sides.
    loose_side: np.ndarray
    inverse_length: np.ndarray  # Of each row, in scaled variables.
    weight: np.ndarray  # The same, but zero for an active row.
    worst: np.ndarray  # From `price`, for each lane: its largest distance, and then the block of that row.
    shortlist: np.ndarray


def padded(count: int) -> np.ndarray:
    """Zeros, in whole aligned vectors."""
    array = simd.aligned(-(-count // LANES) * LANES, np.float64)
    array[:] = 0.0
    return array


def new_rows(table: Table, rows: Sequence[int], scale: np.ndarray) -> DenseRows:
    """`rows` of the table have no maxima, and none is strict."""
    chosen, width, blocks = np.array(rows, np.int64), len(scale) + len(scale) % 2, -(-len(rows) // LANES)
    place = np.full(table.num_rows, -1)
    place[chosen] = np.arange(len(chosen))
    owner, first_side = place.repeat(np.diff(table.start)), blocks * width * LANES
    slots = np.append((owner // LANES * width + table.column) * LANES + owner % LANES, first_side + place)
    is_used = np.append(owner, place) >= 0
    data = padded(first_side + blocks * LANES)
    data[slots[is_used]] = table.data[is_used]

    is_varying = is_used[table.slot]
    is_alone = (np.bincount(table.slot, minlength=len(table.data)) == 1) & (table.data == 0)
    in_run = is_varying & is_alone[table.slot] & (table.slot < len(table.column))
    slot, feature, weight = slots[table.slot[in_run]], table.feature[in_run], table.weight[in_run]
    firsts, lengths = find_runs((slot, LANES), (feature, 1), (weight, 0))
    rest = is_varying & ~in_run
    scattered = table._replace(
        **{name: getattr(table, name)[:0] for name in ("start", "column", "sense", "stop")},
        data=data.copy(),
        slot=slots[table.slot[rest]],
        feature=table.feature[rest],
        weight=table.weight[rest],
    )
    is_interval, only_column = np.diff(table.start)[chosen] == 1, np.full(len(chosen), -1)
    only_column[is_interval] = table.column[table.start[chosen[is_interval]]]
    scales = padded(width)
    scales[: len(scale)] = scale
    return DenseRows(
        width=width,
        blocks=blocks,
        table_row=chosen,
        is_equality=table.sense[chosen] == EQUAL,
        only_column=only_column,
        equalities=np.flatnonzero(table.sense[chosen] == EQUAL),
        intervals=np.flatnonzero(is_interval)[::-1].copy(),
        runs=np.stack([slot[firsts], feature[firsts], lengths], axis=1),
        run_weight=weight[firsts],
        scattered=scattered,
        scale=scales,
        data=data,
        loose_side=padded(len(chosen)),
        inverse_length=padded(len(chosen)),
        weight=padded(len(chosen)),
        worst=padded(2 * LANES),
        shortlist=padded(width * LANES),
    )


@step(forceinline=True)
def first_slot(rows: DenseRows, row: int) -> int:
    """Where a row starts in `data`. Its entries are `LANES` apart."""
    return (row >> 3) * rows.width * LANES + (row & 7)


@step(forceinline=True)
def side(rows: DenseRows, row: int) -> float:
    return rows.data[rows.blocks * rows.width * LANES + row]


@step
def load(rows: DenseRows, features: np.ndarray) -> None:
    """Bring the rows to a sample."""
    data, width = rows.data, rows.width
    for k in range(len(rows.run_weight)):
        slot, first, weight = rows.runs[k, 0], np.uint64(rows.runs[k, 1]), rows.run_weight[k]
        for j in range(rows.runs[k, 2]):
            data[slot + j * LANES] = weight * features[first + np.uint64(j)]
    fill(rows.scattered, features, data)
    for block in range(rows.blocks):
        even = odd = simd.splat(data, 0.0)
        for j in range(0, width, 2):
            left = simd.load(data, block * width + j) * simd.splat(data, rows.scale[j])
            right = simd.load(data, block * width + j + 1) * simd.splat(data, rows.scale[j + 1])
            even, odd = even + left * left, odd + right * right
        simd.store(rows.weight, block, even + odd)
    for row in range(len(rows.weight)):
        rows.weight[row] = rows.inverse_length[row] = 1 / np.sqrt(rows.weight[row])
        rows.loose_side[row] = side(rows, row) + _RELATIVE_TOLERANCE * abs(side(rows, row))


@step(forceinline=True)
def _distances(rows: DenseRows, matrix: np.ndarray, block: int, sides: Any, y: np.ndarray) -> Any:
    even, odd = simd.splat(y, 0.0) - sides, simd.splat(y, 0.0)
    for j in range(0, rows.width, 2):
        even += simd.load(matrix, block * rows.width + j) * simd.splat(y, y[j])
        odd += simd.load(matrix, block * rows.width + j + 1) * simd.splat(y, y[j + 1])
    return even + odd


@step(forceinline=True)
def _farthest_lane(rows: DenseRows) -> tuple[int, float]:
    best, largest = 0, rows.worst[0]
    for lane in range(1, LANES):
        best = lane if rows.worst[lane] > largest else best
        largest = max(largest, rows.worst[lane])
    return int(rows.worst[LANES + best]) * LANES + best, largest


@step
def price(rows: DenseRows, y: np.ndarray) -> tuple[int, float]:
    """The inactive row that `y` is farthest outside, and that distance in scaled variables, which may be zero."""
    farthest = found = simd.splat(y, 0.0)
    for block in range(rows.blocks):
        distance = _distances(rows, rows.data, block, simd.load(rows.loose_side, block), y)
        distance = distance * simd.load(rows.weight, block)
        is_farther = distance > farthest  # Never for the NaN of an empty row that holds.
        found = simd.where(is_farther, simd.splat(y, block), found)
        farthest = simd.where(is_farther, distance, farthest)
    simd.store(rows.worst, 0, farthest)
    simd.store(rows.worst, 1, found)
    return _farthest_lane(rows)


@step
def write_shortlist(rows: DenseRows) -> None:
    """Copy each lane's worst row at the last `price` into one block."""
    for lane in range(LANES):
        first = first_slot(rows, int(rows.worst[LANES + lane]) * LANES + lane)
        for j in range(rows.width):
            rows.shortlist[j * LANES + lane] = rows.data[first + j * LANES]


@step
def price_shortlist(rows: DenseRows, y: np.ndarray) -> tuple[int, float]:
    """As `price`, among those eight rows alone: multiple pricing, as in the simplex method."""
    simd.store(rows.worst, 0, _distances(rows, rows.shortlist, 0, simd.splat(y, 0.0), y))
    for lane in range(LANES):
        row = int(rows.worst[LANES + lane]) * LANES + lane
        rows.worst[lane] = (rows.worst[lane] - rows.loose_side[row]) * rows.weight[row] if rows.weight[row] else 0.0
    return _farthest_lane(rows)


@step(forceinline=True)
def load_normal(rows: DenseRows, row: int, normal: np.ndarray) -> float:
    """Write the row in scaled variables and of length one, and return its right-hand side."""
    first, factor = first_slot(rows, row), rows.inverse_length[row]
    for j in range(rows.width):
        normal[j] = rows.data[first + j * LANES] * rows.scale[j] * factor
    return side(rows, row) * factor
