"""Projection onto a box under rows that share no output: simplices, budgets, top-k, halfspaces, or no row at all.

Each row is a continuous quadratic knapsack problem. Its answer is `clip(ŷ − multiplier · scale² · weight)`, and the
multiplier is the root of a falling, piecewise linear function. Newton's method finds it (Cominetti, Mascarenhas and
Silva, "A Newton's method for the continuous quadratic knapsack problem", 2014). A point of that form is the nearest
as soon as the row holds, so the check of the rows is also a proof.
"""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import EQUAL, Table, fill, pull_back
from rulebound.solvers.outputs import INSIDE, LONGEST_STEP, is_valid, round_within

_LANES = 8
_STEPS = 60  # Newton's method takes about ten. The rest is for bisection.
_ROUNDING = 2.0**-52
_FAR = 1e5  # A move that is this many times as large as the row's terms leaves too few digits.


@dataclass
class Knapsacks:
    """One thread's workspace. Its variables are the outputs in the order of `knapsack_order`.

    Group k has the variables start[k]:start[k + 1] and the row row[k]. A last group with row -1 holds any others.
    """

    table: Table
    start: np.ndarray
    row: np.ndarray
    entry: np.ndarray  # For each variable in a row, its entry in the table.
    bound_row: np.ndarray  # The rows on one output,
    bound_variable: np.ndarray  # and their variables.
    weights_vary: bool
    bounds_vary: bool
    data: np.ndarray
    data_gradient: np.ndarray
    square: np.ndarray  # Of the scale. This and the rest have a vector's room at their ends.
    weight: np.ndarray
    direction: np.ndarray  # `square · weight`
    lower: np.ndarray
    upper: np.ndarray
    target: np.ndarray
    is_loaded: bool = False


def knapsack_order(table: Table, size: int) -> np.ndarray | None:
    """The outputs row by row, and then those in no row. None if two rows share one, or a bound's coefficient varies."""
    lengths = np.diff(table.start)
    rows = np.arange(table.num_rows).repeat(lengths)
    is_shared, in_coefficients = lengths[rows] > 1, table.slot[table.slot < len(rows)]
    if np.bincount(table.column[is_shared], minlength=1).max() > 1 or not is_shared[in_coefficients].all():
        return None
    if not (lengths.all() and table.data[: len(rows)][~is_shared].all()):
        return None
    owner = np.full(size, table.num_rows)
    owner[table.column[is_shared]] = rows[is_shared]
    return np.argsort(owner, kind="stable")


def new_knapsacks(table: Table, order: np.ndarray, scale: np.ndarray) -> Knapsacks:
    lengths, variable = np.diff(table.start), np.argsort(order)
    rows, bound_rows = np.flatnonzero(lengths > 1), np.flatnonzero(lengths == 1)
    entries = np.flatnonzero((lengths > 1).repeat(lengths))
    group_sizes, group_rows = lengths[rows].tolist(), rows.tolist()
    if len(entries) < len(order):
        group_sizes.append(len(order) - len(entries))
        group_rows.append(-1)
    weight, direction, lower, upper, target = np.zeros((5, len(order) + _LANES))
    return Knapsacks(
        table=table,
        start=np.cumsum([0, *group_sizes], dtype=np.int64),
        row=np.array(group_rows, np.int64),
        entry=entries[np.argsort(variable[table.column[entries]])],
        bound_row=bound_rows,
        bound_variable=variable[table.column[table.start[bound_rows]]],
        weights_vary=bool((table.slot < len(table.column)).any()),
        bounds_vary=bool(np.isin(table.slot, len(table.column) + bound_rows).any()),
        data=table.data.copy(),
        data_gradient=np.zeros(len(table.data)),
        square=np.append(scale[order] ** 2, np.zeros(_LANES)),
        weight=weight,
        direction=direction,
        lower=lower,
        upper=upper,
        target=target,
    )


@step(forceinline=True)
def _bound(own: Knapsacks, row: int) -> tuple[float, float]:
    """The coefficient of a row on one output, and the value that it limits the output to."""
    coefficient = own.data[own.table.start[row]]
    return coefficient, own.data[len(own.table.column) + row] / coefficient + 0.0


@step
def _load(own: Knapsacks, features: np.ndarray) -> None:
    fill(own.table, features, own.data)
    if own.weights_vary or not own.is_loaded:
        for i in range(len(own.entry)):
            own.weight[i] = own.data[own.entry[i]]
            own.direction[i] = own.square[i] * own.weight[i]
    if own.bounds_vary or not own.is_loaded:
        for i in range(len(own.lower)):
            own.lower[i], own.upper[i] = -np.inf, np.inf
        for k in range(len(own.bound_row)):
            row, i = own.bound_row[k], own.bound_variable[k]
            coefficient, bound = _bound(own, row)
            if coefficient > 0 or own.table.sense[row] == EQUAL:
                own.upper[i] = min(own.upper[i], bound)
            if coefficient < 0 or own.table.sense[row] == EQUAL:
                own.lower[i] = max(own.lower[i], bound)
    own.is_loaded = True


@step(forceinline=True)
def _clip(value: float, lower: float, upper: float) -> float:
    value = lower if value < lower else value
    return upper if value > upper else value


@step(forceinline=True)
def _evaluate(own: Knapsacks, first: int, stop: int, multiplier: float) -> tuple[float, float, float]:
    """At a multiplier: the row's left side, the rate at which that falls, and the sum of its terms' sizes."""
    zero, factor = simd.splat(own.target, 0.0), simd.splat(own.target, multiplier)
    height, slope, terms = zero, zero, zero
    for i in range(first, stop, _LANES):
        is_own = simd.from_bits(own.target, (1 << min(stop - i, _LANES)) - 1)
        weight, direction = simd.where(is_own, simd.load_at(own.weight, i), zero), simd.load_at(own.direction, i)
        lower, upper = simd.load_at(own.lower, i), simd.load_at(own.upper, i)
        ideal = simd.load_at(own.target, i) - factor * direction
        value = simd.where(lower > ideal, lower, ideal)
        value = simd.where(value > upper, upper, value)
        term = weight * value
        height += term
        terms += simd.where(zero > term, zero - term, term)
        slope += simd.where(value == ideal, weight * direction, zero)
    return simd.total(height), simd.total(slope), simd.total(terms)


@step
def _past_next_kink(own: Knapsacks, first: int, stop: int, multiplier: float, excess: float) -> float:
    """Where every variable is on a bound: Newton's step from where the first leaves it. NaN if none ever does."""
    sign, nearest, result = math.copysign(1.0, excess), np.inf, np.nan
    for i in range(first, stop):
        ideal, falls = own.target[i] - multiplier * own.direction[i], sign * own.direction[i] > 0
        gap = ideal - own.upper[i] if falls else own.lower[i] - ideal
        if gap > 0 and own.lower[i] < own.upper[i] and gap / abs(own.direction[i]) < nearest:
            nearest = gap / abs(own.direction[i])
            result = multiplier + sign * nearest + excess / (own.weight[i] * own.direction[i])
    return result


@step(forceinline=True)
def _find_multiplier(own: Knapsacks, first: int, stop: int, row: int) -> tuple[float, float, float]:
    """The multiplier, or NaN; a last step that is too small to add to it; and one that outweighs float32's rounding."""
    side, is_equality = own.data[len(own.table.column) + row], own.table.sense[row] == EQUAL
    share = _ROUNDING * (4 + 0.25 * math.sqrt(stop - first))
    multiplier, low, high = 0.0, -np.inf, np.inf
    for _ in range(_STEPS):
        height, slope, terms = _evaluate(own, first, stop, multiplier)
        excess, terms, move = height - side, terms + abs(side), abs(multiplier) * slope
        if not multiplier and (abs(excess) <= share * terms or (excess < 0 and not is_equality)):
            return 0.0, 0.0, 0.0
        if abs(excess) <= share * (terms + move):
            if move > _FAR * terms > 0:
                break
            if not slope:
                return multiplier, 0.0, 0.0
            return multiplier, excess / slope, 0.0 if is_equality else INSIDE * (terms - abs(side)) / slope
        low, high = (multiplier, high) if excess > 0 else (low, multiplier)
        if slope:
            multiplier += excess / slope
        elif math.isinf(high - low):  # Going twice as far each time crosses many kinks in few steps.
            multiplier += _past_next_kink(own, first, stop, multiplier, excess)
        if not low < multiplier < high:
            multiplier = 0.5 * (low + high)
        if not math.isfinite(multiplier):
            break
    return np.nan, 0.0, 0.0


@step(fastmath={"reassoc"})
def _is_short(own: Knapsacks, first: int, stop: int, inward: float, point: np.ndarray) -> bool:
    """Whether adding `inward` to the multiplier moves the point by no more than `LONGEST_STEP`."""
    step_length = length = 0.0
    for i in range(np.uint64(first), np.uint64(stop)):
        is_free = (own.lower[i] < point[i]) & (point[i] < own.upper[i])
        step_length += own.weight[i] * own.direction[i] if is_free else 0.0
        length += point[i] * point[i] / own.square[i]
    return inward**2 * step_length <= LONGEST_STEP**2 * length


@step
def _round(own: Knapsacks, first: int, stop: int, inward: float, point: np.ndarray, rounded: np.ndarray) -> None:
    """In float32, on the allowed side of the bounds, and of an inequality where there is room."""
    if inward and not _is_short(own, first, stop, inward, point):
        inward = 0.0
    num_outside = 0
    for i in range(np.uint64(first), np.uint64(stop)):
        lower, upper, moved = own.lower[i], own.upper[i], point[i] - inward * own.direction[i]
        is_free = (lower < point[i]) & (point[i] < upper) & (lower < moved) & (moved < upper)
        rounded[i] = moved if is_free else point[i]
        num_outside += (rounded[i] < lower) | (rounded[i] > upper)
    if not num_outside:
        return
    for i in range(np.uint64(first), np.uint64(stop)):
        if rounded[i] < own.lower[i] or rounded[i] > own.upper[i]:
            rounded[i] = round_within(point[i], 0.0, own.lower[i], own.upper[i])


@step(forceinline=True)
def _project_sample(own: Knapsacks, prediction: np.ndarray, point: np.ndarray, rounded: np.ndarray) -> bool:
    for i in range(len(prediction)):
        own.target[i] = prediction[i]
    for k in range(len(own.row)):
        first, stop, multiplier, last_step, inward = own.start[k], own.start[k + 1], 0.0, 0.0, 0.0
        if own.row[k] >= 0:
            multiplier, last_step, inward = _find_multiplier(own, first, stop, own.row[k])
            if math.isnan(multiplier):
                return False
        for i in range(np.uint64(first), np.uint64(stop)):
            ideal = prediction[i] - multiplier * own.direction[i] - last_step * own.direction[i]
            point[i] = _clip(ideal, own.lower[i], own.upper[i])
        if len(rounded):
            _round(own, first, stop, inward, point, rounded)
    return True


@step(forceinline=True)
def _has_box(own: Knapsacks) -> bool:
    num_empty = 0
    for i in range(len(own.lower)):
        num_empty += own.lower[i] > own.upper[i]
    return not num_empty


@kernel(_nrt=False)
def project_batch(
    own: Knapsacks,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    rounded: np.ndarray,
    statuses: np.ndarray,
) -> None:
    """A sample is `OPTIMAL`, or else `UNKNOWN`: this method proves no model empty."""
    has_box = False
    for b in range(len(predictions)):
        if b == 0 or len(own.table.slot):
            _load(own, features[b])
        if b == 0 or own.bounds_vary:
            has_box = _has_box(own)
        is_solved = has_box and is_valid(predictions[b]) and is_valid(features[b])
        statuses[b] = OPTIMAL if is_solved and _project_sample(own, predictions[b], points[b], rounded[b]) else UNKNOWN


@step(forceinline=True)
def _is_free(own: Knapsacks, i: int, prediction: np.ndarray, point: np.ndarray, is_pushed: bool) -> bool:
    """A prediction that lies on its bound is free, unless the row pushes it."""
    is_inside = (own.lower[i] < point[i]) & (point[i] < own.upper[i])
    return is_inside | ((not is_pushed) & (point[i] == prediction[i]) & (own.lower[i] < own.upper[i]))


@step(fastmath={"reassoc"})
def _sum_free(
    own: Knapsacks, k: int, prediction: np.ndarray, point: np.ndarray, gradient: np.ndarray, is_pushed: bool
) -> tuple[float, float, float]:
    """Over a group's free variables: the row's slope, the gradient along its direction, and the move along it."""
    slope = along = move = 0.0
    for i in range(np.uint64(own.start[k]), np.uint64(own.start[k + 1])):
        share = 1.0 if _is_free(own, i, prediction, point, is_pushed) else 0.0
        slope += share * (own.weight[i] * own.direction[i])
        along += (gradient[i] if share else 0.0) * own.direction[i]
        move += share * (own.weight[i] * (prediction[i] - point[i]))
    return slope, along, move


@step
def _rate_at_vertex(own: Knapsacks, k: int, prediction: np.ndarray, point: np.ndarray, gradient: np.ndarray) -> float:
    """The gradient in a row's side where no variable is free: from above, or from below if the side cannot rise."""
    is_equality = own.table.sense[own.row[k]] == EQUAL
    for sign in (1.0, -1.0):
        best, rate = -np.inf if is_equality else 0.0, np.nan
        for i in range(own.start[k], own.start[k + 1]):
            can_move = point[i] < own.upper[i] if sign * own.weight[i] > 0 else point[i] > own.lower[i]
            if own.weight[i] and can_move and sign * (prediction[i] - point[i]) / own.direction[i] > best:
                best, rate = sign * (prediction[i] - point[i]) / own.direction[i], gradient[i] / own.weight[i]
        if not math.isnan(rate):
            return rate
        if not is_equality:
            break
    return 0.0


@step(forceinline=True)
def _pull_group(
    own: Knapsacks,
    k: int,
    prediction: np.ndarray,
    point: np.ndarray,
    gradient: np.ndarray,
    result: np.ndarray,
    to_data: bool,
) -> None:
    """Also leaves, if `to_data`, the gradient in the value of each variable that a bound holds in `own.target`."""
    row, slope, along, move = own.row[k], 0.0, 0.0, 0.0
    first, stop = np.uint64(own.start[k]), np.uint64(own.start[k + 1])
    if row >= 0:
        slope, along, move = _sum_free(own, k, prediction, point, gradient, True)
    is_pushed = move != 0
    if row >= 0 and not is_pushed:
        slope = 0.0
        if own.table.sense[row] == EQUAL:
            slope, along, move = _sum_free(own, k, prediction, point, gradient, False)
    rate, multiplier = (along / slope, move / slope) if slope else (0.0, 0.0)
    for i in range(first, stop):
        result[i] = gradient[i] - rate * own.weight[i] if _is_free(own, i, prediction, point, is_pushed) else 0.0
    if not to_data:
        return
    if row >= 0:
        rate = rate if slope else _rate_at_vertex(own, k, prediction, point, gradient)
        own.data_gradient[len(own.table.column) + row] = rate
        if own.weights_vary:
            for i in range(first, stop):
                own.data_gradient[own.entry[i]] = -rate * point[i] - multiplier * own.square[i] * result[i]
    if not own.bounds_vary:
        return
    for i in range(first, stop):
        own.target[i] = 0.0 if _is_free(own, i, prediction, point, is_pushed) else gradient[i] - rate * own.weight[i]


@step
def _pull_through_bounds(own: Knapsacks, prediction: np.ndarray, point: np.ndarray) -> None:
    """The first row that holds a variable gets its gradient. Of two that meet, it is the one that it presses on."""
    for k in range(len(own.bound_row)):
        row, i = own.bound_row[k], own.bound_variable[k]
        coefficient, bound = _bound(own, row)
        is_reached = point[i] >= bound == own.upper[i] if coefficient > 0 else point[i] <= bound == own.lower[i]
        is_pressed = own.lower[i] < own.upper[i] or (coefficient > 0) == (prediction[i] >= point[i])
        if (is_reached and is_pressed) or own.table.sense[row] == EQUAL:
            own.data_gradient[len(own.table.column) + row], own.target[i] = own.target[i] / coefficient, 0.0


@kernel(_nrt=False)
def pull_batch(
    own: Knapsacks,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    statuses: np.ndarray,
    gradients: np.ndarray,
    to_predictions: np.ndarray,
    to_features: np.ndarray,
) -> None:
    """Fill in `to_predictions`, and add to `to_features`, which may have width 0. The points show their own faces."""
    to_data = to_features.shape[1] > 0
    for b in range(len(predictions)):
        if b == 0 or len(own.table.slot):
            _load(own, features[b])
        if statuses[b] > FEASIBLE:
            to_predictions[b] = 0.0
            continue
        for k in range(len(own.row)):
            _pull_group(own, k, predictions[b], points[b], gradients[b], to_predictions[b], to_data)
        if to_data and own.bounds_vary:
            _pull_through_bounds(own, predictions[b], points[b])
        if to_data:
            pull_back(own.table, own.data_gradient, to_features[b])
