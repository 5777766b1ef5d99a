"""A first point of a 0-1 program without a linear program: fix and propagate, with backtracking, then single flips."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from rulebound._runtime.jit import kernel, step

_ZERO = 1e-12  # Within which a row holds. Its largest entry is one.
_OPEN = -1


@dataclass
class Dive:
    first_in_row: np.ndarray
    row_column: np.ndarray
    row_value: np.ndarray
    first_in_column: np.ndarray
    column_row: np.ndarray
    column_value: np.ndarray
    value: np.ndarray  # 0, 1 or `_OPEN`.
    room: np.ndarray  # [2, m]: how far each row's least value is below its high side, and its greatest above its low.
    trail: np.ndarray  # The fixed columns, in order.
    decisions: np.ndarray  # [n, 2]: for each choice that may be taken back, its place in the order and on the trail.
    num_fixed: int = 0
    work: int = 0


def new_dive(matrix: sparse.csr_array) -> Dive:
    """The largest entry of each row must be one."""
    (m, n), by_column = matrix.shape, matrix.tocsc()
    return Dive(
        first_in_row=matrix.indptr.astype(np.int32),
        row_column=matrix.indices.astype(np.int32),
        row_value=matrix.data.copy(),
        first_in_column=by_column.indptr.astype(np.int32),
        column_row=by_column.indices.astype(np.int32),
        column_value=by_column.data,
        value=np.zeros(n, np.int64),
        room=np.zeros((2, m)),
        trail=np.zeros(n, np.int64),
        decisions=np.zeros((n, 2), np.int64),
    )


@step
def _charge(dive: Dive, j: int, sign: float) -> None:
    """Take the room that a column's value uses, or give it back."""
    for entry in range(dive.first_in_column[j], dive.first_in_column[j + 1]):
        a = dive.column_value[entry]
        dive.room[int((a > 0) != (dive.value[j] == 1)), dive.column_row[entry]] -= sign * abs(a)


@step
def _fix(dive: Dive, j: int, value: int) -> None:
    dive.value[j], dive.trail[dive.num_fixed] = value, j
    dive.num_fixed += 1
    _charge(dive, j, 1.0)


@step
def _propagate_row(dive: Dive, row: int) -> bool:
    for side in range(2):
        if dive.room[side, row] < -_ZERO:
            return False
        if dive.room[side, row] < 1 - _ZERO:
            dive.work += dive.first_in_row[row + 1] - dive.first_in_row[row]
            for entry in range(dive.first_in_row[row], dive.first_in_row[row + 1]):
                j, a = dive.row_column[entry], dive.row_value[entry]
                if dive.value[j] == _OPEN and abs(a) > dive.room[side, row] + _ZERO:
                    _fix(dive, j, int((a > 0) == (side == 1)))
    return True


@step
def _propagate(dive: Dive, place: int) -> bool:
    """Follow up the trail from `place` on. Returns whether no row is broken."""
    while place < dive.num_fixed:
        j = dive.trail[place]
        for entry in range(dive.first_in_column[j], dive.first_in_column[j + 1]):
            dive.work += 2
            if not _propagate_row(dive, dive.column_row[entry]):
                return False
        place += 1
    return True


@step
def _flip_if_possible(dive: Dive, j: int) -> None:
    for _ in range(2):
        _charge(dive, j, -1.0)
        dive.value[j] = 1 - dive.value[j]
        _charge(dive, j, 1.0)
        holds = True
        for row in dive.column_row[dive.first_in_column[j] : dive.first_in_column[j + 1]]:
            holds &= min(dive.room[0, row], dive.room[1, row]) >= -_ZERO
        if holds:
            return


@kernel(_nrt=False)
def find_point(
    dive: Dive,
    cost: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    order: np.ndarray,
    wish: np.ndarray,
    max_work: int,
) -> bool:
    """Give the columns in `order` their `wish`, where the rows allow. The point is left in `value`."""
    n, depth, place, is_sound = len(cost), 0, 0, True
    dive.num_fixed = dive.work = 0
    for row in range(len(lower) - n):
        dive.room[0, row], dive.room[1, row] = upper[n + row], -lower[n + row]
        for a in dive.row_value[dive.first_in_row[row] : dive.first_in_row[row + 1]]:
            dive.room[int(a > 0), row] += abs(a)
    for j in range(n):
        dive.value[j] = _OPEN
        if lower[j] == upper[j]:
            _fix(dive, j, int(lower[j]))
    for row in range(len(lower) - n):
        is_sound = is_sound and _propagate_row(dive, row)
    is_sound = is_sound and _propagate(dive, 0)
    while dive.num_fixed < n or not is_sound:
        if is_sound:
            while dive.value[order[place]] != _OPEN:
                place += 1
            mark, value = dive.num_fixed, wish[order[place]]
            dive.decisions[depth, 0], dive.decisions[depth, 1] = place, mark
            depth += 1
        elif not depth or dive.work >= max_work:
            return False
        else:
            depth -= 1
            place, mark = dive.decisions[depth, 0], dive.decisions[depth, 1]
            value = 1 - wish[order[place]]
            while dive.num_fixed > mark:
                dive.num_fixed -= 1
                _charge(dive, dive.trail[dive.num_fixed], -1.0)
                dive.value[dive.trail[dive.num_fixed]] = _OPEN
        _fix(dive, order[place], value)
        is_sound = _propagate(dive, mark)
    for j in order:
        if cost[j] * (2 * dive.value[j] - 1) > 0 and lower[j] < upper[j]:
            _flip_if_possible(dive, j)
    return True
