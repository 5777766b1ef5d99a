"""Write down a solved `Polytope` in the user's units, with its face as the search would, for the search's gradient."""

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.dense.basis import inner
from rulebound.solvers.dense.method import Polytope, come_back, worst_row
from rulebound.solvers.dense.rows import LANES, first_slot, side
from rulebound.solvers.outputs import FREE, INSIDE, LONGEST_STEP, round_within


@step(forceinline=True)
def _bound(polytope: Polytope, row: int) -> tuple[float, float]:
    """The coefficient of a row on one variable, and the value that it limits the variable to."""
    weight = polytope.rows.data[first_slot(polytope.rows, row) + polytope.rows.only_column[row] * LANES]
    return weight, side(polytope.rows, row) / weight + 0.0


@step
def record(polytope: Polytope, prediction: np.ndarray, point: np.ndarray, pins: np.ndarray, active: np.ndarray) -> None:
    """A value on a bound is worked out from that row as written, and none is past one."""
    rows, count = polytope.rows, 0
    for i in range(polytope.size):
        point[i] = prediction[i] if polytope.point[i] == polytope.target[i] else polytope.point[i] * rows.scale[i]
        pins[i], polytope.lower[i], polytope.upper[i] = FREE, -np.inf, np.inf
    for position in range(polytope.basis.rank):
        row = polytope.active[position]
        if rows.only_column[row] < 0:
            active[count] = rows.table_row[row]
            count += 1
        else:
            point[rows.only_column[row]], pins[rows.only_column[row]] = _bound(polytope, row)[1], rows.table_row[row]
    if count < polytope.size:
        active[count] = -1
    for row in rows.intervals:
        i, (weight, bound) = rows.only_column[row], _bound(polytope, row)
        if weight > 0 or (weight < 0 and rows.is_equality[row]):
            point[i], polytope.upper[i] = min(point[i], bound), min(polytope.upper[i], bound)
        if weight < 0 or (weight > 0 and rows.is_equality[row]):
            point[i], polytope.lower[i] = max(point[i], bound), max(polytope.lower[i], bound)


@step
def _step_inside(polytope: Polytope, push: np.ndarray) -> bool:
    """Set `push` to a step into the active inequalities that outweighs rounding to float32, if there is room."""
    basis, rows = polytope.basis, polytope.rows
    for position in range(basis.rank):
        row, terms = polytope.active[position], 0.0
        if rows.only_column[row] < 0 and not rows.is_equality[row]:
            for i in range(polytope.size):
                terms += abs(polytope.normals[position * basis.head * LANES + i] * polytope.point[i])
        polytope.excess[position] = INSIDE * terms
    for i in range(basis.head * LANES):
        push[i] = -0.0
    come_back(polytope, push)
    for i in range(polytope.size):
        polytope.normal[i] = polytope.point[i] + push[i]
    longest = LONGEST_STEP**2 * inner(polytope.point, 0, polytope.point, basis.head)
    return inner(push, 0, push, basis.head) <= longest and worst_row(polytope, polytope.normal) < 0


@step
def record_rounded(polytope: Polytope, point: np.ndarray, pins: np.ndarray, rounded: np.ndarray) -> None:
    """The `point` that was just recorded, in float32 and on the allowed side of its rows."""
    push = polytope.basis.spare
    steps_inside = polytope.basis.rank > 0 and _step_inside(polytope, push)
    for i in range(polytope.size):
        move = push[i] * polytope.rows.scale[i] if steps_inside and pins[i] == FREE else 0.0
        rounded[i] = round_within(point[i], move, polytope.lower[i], polytope.upper[i])
