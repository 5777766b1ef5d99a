"""Write down a point in the user's units, with the face that it lies on, which is all that the gradient needs."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.outputs import AT_PREDICTION, FREE, INSIDE, LONGEST_STEP, round_within
from rulebound.solvers.search.domains import LOWER, NO_ROW, UPPER, locate, nearest
from rulebound.solvers.search.face import excess, load_normal, tolerance
from rulebound.solvers.search.qr import append_if_independent, move_rows
from rulebound.solvers.search.rows import activity
from rulebound.solvers.search.state import NodeState
from rulebound.solvers.vectors import add_scaled, clear, copy, dot


class SampleAnswer(NamedTuple):
    """One sample's input and results. The first three follow the outputs' order, and the last two the plan's."""

    order: np.ndarray
    prediction: np.ndarray
    point: np.ndarray
    rounded: np.ndarray  # The point in float32, or empty.
    pins: np.ndarray
    active: np.ndarray  # From each part's offset: its active rows, then -1 if there is room.


@step
def _write(
    state: NodeState, answer: SampleAnswer, variable: int, value: float, row: int, box: tuple[float, float], move: float
) -> None:
    """A value on a row is worked out from that row as written.

    In float32 it stays within its interval and the bounds in `box`, and `move` is added first if they allow it.
    """
    sample, output = state.sample, answer.order[variable]
    scale, prediction = sample.units.scale[output], answer.prediction[output]
    if sample.units.integer[output]:
        result = np.rint(value * scale) + 0.0  # Adding zero turns -0 into 0.
    elif row >= 0 and not sample.give[row]:
        result = sample.limit[row] / sample.data[sample.table.start[row]] + 0.0
    else:
        result = prediction if value == prediction / scale else value * scale
    if not sample.units.integer[output]:  # A row's limit may lie past a bound by its last digit.
        result = min(max(result, sample.units.lower[output]), sample.units.upper[output])
    answer.point[output] = result
    if len(answer.rounded):
        here = state.domains.intervals[locate(state.domains, variable, value)]
        lower, upper = max(box[0], here["low"]) * scale, min(box[1], here["high"]) * scale
        move = 0.0 if sample.units.integer[output] else move * scale
        answer.rounded[output] = round_within(result, move, lower, upper)


@step
def record_single(state: NodeState, answer: SampleAnswer, variable: int) -> float:
    """The answer for a variable that only its domain confines. Returns it in the search's units."""
    output = answer.order[variable]
    target = answer.prediction[output] / state.sample.units.scale[output]
    value, row, is_isolated = nearest(state.domains, variable, target)
    _write(state, answer, variable, value, row, (-np.inf, np.inf), 0.0)
    answer.pins[variable] = row if is_isolated or value != target else FREE
    return value


@step
def _step_inside(state: NodeState) -> bool:
    """Set `face.push` to a step into the active inequalities that outweighs rounding to float32, if there is room."""
    face, basis, rows = state.face, state.face.basis, state.sample.rows
    for j in range(basis.rank):
        row = int(face.row[j])
        basis.along[j] = -INSIDE * activity(rows, row, face.point)[1] if rows.low[row] == -np.inf else 0.0
    clear(face.push, basis.size)
    move_rows(basis, face.push)
    copy(face.normal, face.point, basis.size)
    add_scaled(face.normal, 1.0, face.push, basis.size)
    has_room = dot(face.push, face.push, basis.size) <= (LONGEST_STEP * face.length) ** 2
    for row in face.enforced[: face.num_enforced]:
        has_room = has_room and not excess(face, rows, row, face.normal)
    for i in range(basis.size):
        has_room = has_room and (not face.push[i] or face.lower[i] <= face.normal[i] <= face.upper[i])
    return has_room


@step
def record_part(state: NodeState, answer: SampleAnswer) -> None:
    """The current node's point, as the answer for its part. Spoils the node's factorisation."""
    face, basis, rows = state.face, state.face.basis, state.sample.rows
    for row in face.enforced[: face.num_enforced]:  # An equality that held from the start still confines the point.
        if rows.low[row] > -np.inf and not _is_active(state, row):
            load_normal(face, rows, row, 1.0)
            if append_if_independent(basis, face.normal):
                face.row[basis.rank - 1] = row
    steps_inside = len(answer.rounded) > 0 and basis.rank > 0 and _step_inside(state)
    for i in range(basis.size):
        lower, upper, row = face.lower[i], face.upper[i], NO_ROW
        value, is_isolated = min(max(face.point[i], lower), upper), lower == upper
        if abs(value - face.point[i]) > 2 * tolerance(face, abs(value), face.leeway[i]):
            value, is_isolated = face.point[i], False  # A committed bound, held only within tolerance, crossed a gap.
        if value == upper and (lower < upper or face.force[i] >= 0):
            row = state.source[UPPER, i]
        elif value == lower:
            row = state.source[LOWER, i]
        if i < state.num_gapped and not is_isolated:
            value, edge, is_isolated = nearest(state.domains, state.offset + i, value)
            row = edge if edge >= 0 else row
        _write(state, answer, state.offset + i, value, row, (lower, upper), face.push[i] if steps_inside else 0.0)
        if is_isolated or (not basis.free[i] and not lower < value < upper):
            answer.pins[state.offset + i] = row
        else:
            answer.pins[state.offset + i] = FREE if basis.free[i] else AT_PREDICTION
    for j in range(min(basis.rank + 1, basis.size)):
        answer.active[state.offset + j] = face.row[j] if j < basis.rank else -1


@step(forceinline=True)
def _is_active(state: NodeState, row: int) -> bool:
    for j in range(state.face.basis.rank):  # noqa: SIM110  (Numba has no generators)
        if state.face.row[j] == row:
            return True
    return False
