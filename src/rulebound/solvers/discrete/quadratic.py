"""The best point within chosen cells: a separable quadratic program over a box and sparse rows, solved in its dual.

Given the rows' multipliers, each variable is its own minimiser, clipped to the box. The multipliers rise by turns one
at a time (Hildreth's method), and together by a semi-smooth Newton step. The dual value only rises, so a choice that
cannot beat the best so far is dropped early, as is one with no point.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from rulebound._runtime.jit import kernel, step

_ROUNDS = 60
_CG_STEPS = 200
_DAMPING = 1e-9  # Of a row's own curvature: rows may be dependent.
_SLACK = 1e-12  # Of a row's terms.
_CONVERGED, _EXACT = 1e-13, 1e-16  # Of a row's terms: the residual that ends a solve, and one that no step can better.
_NO_LOSS = 1e-14  # Of the dual value: a step that loses less does so by rounding.
_BEYOND_BOX = 1.01  # Times the cost of the box's farthest corner. A dual value above that shows that there is no point.
_PRESOLVES, _TRIALS = 4, 16


@dataclass
class Quadratic:
    """Minimise `Σ ½ weight (x − target)²` where `lower <= x <= upper` and `low <= rows x <= high`."""

    start: np.ndarray
    column: np.ndarray
    value: np.ndarray
    weight: np.ndarray
    target: np.ndarray
    lower: np.ndarray  # Narrowed by a solve.
    upper: np.ndarray
    x: np.ndarray
    wish: np.ndarray  # x before it is clipped.
    scratch: np.ndarray
    kept_start: np.ndarray  # The rows that are left with two free variables or more, on those alone.
    kept_column: np.ndarray
    kept_value: np.ndarray
    kept_push: np.ndarray  # Each value over its variable's weight.
    low: np.ndarray
    high: np.ndarray
    terms: np.ndarray
    multiplier: np.ndarray
    source: np.ndarray  # Which of all rows each kept one is.
    tight: np.ndarray
    vectors: np.ndarray  # For conjugate gradients.
    num_kept: int = 0
    work: float = 0.0


def new_quadratic(rows: sparse.csr_array, weight: np.ndarray) -> Quadratic:
    (m, n), start, column = rows.shape, rows.indptr.astype(np.int32), rows.indices.astype(np.int32)
    return Quadratic(
        start=start,
        column=column,
        value=rows.data.copy(),
        weight=weight,
        **{name: np.zeros(n) for name in ("target", "lower", "upper", "x", "wish", "scratch")},  # type: ignore[arg-type]
        kept_start=start.copy(),
        kept_column=column.copy(),
        kept_value=rows.data.copy(),
        kept_push=rows.data.copy(),
        **{name: np.zeros(m) for name in ("low", "high", "terms", "multiplier")},  # type: ignore[arg-type]
        source=np.zeros(m, np.int32),
        tight=np.zeros(m, np.int32),
        vectors=np.zeros((5, m)),
    )


@step
def _presolve(qp: Quadratic, low: np.ndarray, high: np.ndarray) -> int:
    """Turn rows with one free variable into bounds, and keep those with more. Returns how many variables that fixed,
    or −1 if a row cannot hold."""
    qp.num_kept = num_fixed = 0
    qp.work += 2 * len(qp.value)
    for row in range(len(low)):
        first = stop = qp.kept_start[qp.num_kept]
        fixed = least = most = terms = 0.0
        for entry in range(qp.start[row], qp.start[row + 1]):
            j, a = qp.column[entry], qp.value[entry]
            if qp.lower[j] == qp.upper[j]:
                fixed, terms = fixed + a * qp.lower[j], terms + abs(a * qp.lower[j])
            else:
                least += min(a * qp.lower[j], a * qp.upper[j])
                most += max(a * qp.lower[j], a * qp.upper[j])
                qp.kept_column[stop], qp.kept_value[stop], qp.kept_push[stop] = j, a, a / qp.weight[j]
                stop += 1
        floor, ceiling, slack = low[row] - fixed, high[row] - fixed, _SLACK * (1 + terms)
        if least > ceiling + slack or most < floor - slack:
            return -1
        if least >= floor and most <= ceiling:
            continue
        if stop == first + 1:
            j, a = qp.kept_column[first], qp.kept_value[first]
            qp.lower[j] = min(max(qp.lower[j], min(floor / a, ceiling / a)), qp.upper[j])
            qp.upper[j] = max(min(qp.upper[j], max(floor / a, ceiling / a)), qp.lower[j])
            num_fixed += qp.lower[j] == qp.upper[j]
        elif stop > first:
            k = qp.num_kept
            qp.low[k], qp.high[k], qp.terms[k], qp.multiplier[k] = floor, ceiling, 1 + terms, 0.0
            qp.num_kept, qp.kept_start[k + 1], qp.source[k] = k + 1, stop, row
    return num_fixed


@step(forceinline=True)
def _measure(qp: Quadratic, row: int, shift: float) -> tuple[float, float, float]:
    """If a row's multiplier grew by `shift`: its activity, the rate at which that falls, and the highest such rate."""
    activity = rate = most = 0.0
    for entry in range(qp.kept_start[row], qp.kept_start[row + 1]):
        j, own = qp.kept_column[entry], qp.kept_value[entry] * qp.kept_push[entry]
        wish = qp.wish[j] - shift * qp.kept_push[entry]
        activity += qp.kept_value[entry] * min(max(wish, qp.lower[j]), qp.upper[j])
        rate, most = rate + own * (qp.lower[j] < wish < qp.upper[j]), most + own
    return activity, rate, most


@step(forceinline=True)
def _shift(qp: Quadratic, row: int, shift: float) -> None:
    qp.multiplier[row] += shift
    for entry in range(qp.kept_start[row], qp.kept_start[row + 1]):
        qp.wish[qp.kept_column[entry]] -= shift * qp.kept_push[entry]


@step(forceinline=True)
def _residual(qp: Quadratic, row: int, activity: float) -> float:
    """The dual's slope along a row's multiplier, which is positive on the high side."""
    if qp.multiplier[row] == 0:
        return activity - min(max(activity, qp.low[row]), qp.high[row])
    return activity - (qp.high[row] if qp.multiplier[row] > 0 else qp.low[row])


@step
def _ascend_row(qp: Quadratic, row: int) -> float:
    """Maximise over one multiplier, as far as zero, by a safeguarded Newton's method. Returns how far off it was."""
    activity, rate, most = _measure(qp, row, 0.0)
    off = _residual(qp, row, activity)
    error = abs(off) / (qp.terms[row] + abs(activity))
    if error < _EXACT:
        return error
    sign, side, near, length = np.sign(off), activity - off, 0.0, 0.0
    far = end = abs(qp.multiplier[row]) if qp.multiplier[row] * off < 0 else np.inf
    for _ in range(12):
        length += sign * off / rate if rate else sign * off / most + 3 * length * np.sign(sign * off)
        if not near < length < far:
            length = far if far == end and length >= far else 0.5 * (near + far)
        activity, rate, most = _measure(qp, row, sign * length)
        off = activity - side
        if abs(off) < 1e-3 * error * qp.terms[row] or (length == end and sign * off > 0):
            near = length
            break
        near, far = (length, far) if sign * off > 0 else (near, length)
    _shift(qp, row, sign * near)
    return error


@step
def _dual_value(qp: Quadratic) -> float:
    """Also sets `x`."""
    total = 0.0
    for j in range(len(qp.x)):
        x = qp.x[j] = min(max(qp.wish[j], qp.lower[j]), qp.upper[j])
        total += qp.weight[j] * (0.5 * (x - qp.target[j]) ** 2 + (qp.target[j] - qp.wish[j]) * x)
    for row in range(qp.num_kept):
        if qp.multiplier[row] != 0:
            total -= qp.multiplier[row] * (qp.high[row] if qp.multiplier[row] > 0 else qp.low[row])
    qp.work += 2 * len(qp.x)
    return total


@step
def _apply_curvature(qp: Quadratic, count: int, vector: np.ndarray, result: np.ndarray) -> None:
    """`result` = the dual's curvature on the tight rows, times `vector`."""
    for k in range(count):
        for entry in range(qp.kept_start[qp.tight[k]], qp.kept_start[qp.tight[k] + 1]):
            j = qp.kept_column[entry]
            qp.scratch[j] += vector[k] * qp.kept_push[entry] * (qp.lower[j] < qp.wish[j] < qp.upper[j])
    for k in range(count):
        total = _DAMPING * qp.vectors[4, k] * vector[k]
        for entry in range(qp.kept_start[qp.tight[k]], qp.kept_start[qp.tight[k] + 1]):
            total += qp.kept_value[entry] * qp.scratch[qp.kept_column[entry]]
        result[k] = total
    for k in range(count):
        for entry in range(qp.kept_start[qp.tight[k]], qp.kept_start[qp.tight[k] + 1]):
            qp.scratch[qp.kept_column[entry]] = 0.0
        qp.work += 4 * (qp.kept_start[qp.tight[k] + 1] - qp.kept_start[qp.tight[k]]) + 10


@step
def _newton_direction(qp: Quadratic) -> int:
    """List the tight rows, and leave their step in `vectors[0]`, by preconditioned conjugate gradients."""
    move, residual, direction, product = qp.vectors[0], qp.vectors[1], qp.vectors[2], qp.vectors[3]
    diagonal, count, norm = qp.vectors[4], 0, 0.0
    for row in range(qp.num_kept):
        if qp.multiplier[row] != 0 or qp.low[row] == qp.high[row]:
            activity, rate, _ = _measure(qp, row, 0.0)
            if rate:
                qp.tight[count], move[count], residual[count] = row, 0.0, _residual(qp, row, activity)
                diagonal[count], direction[count] = rate, residual[count] / rate
                norm, count = norm + residual[count] * direction[count], count + 1
    enough = 1e-10 * norm
    for _ in range(min(_CG_STEPS, 2 * count)):
        if norm <= enough:
            break
        _apply_curvature(qp, count, direction, product)
        curvature = 0.0
        for k in range(count):
            curvature += direction[k] * product[k]
        length, before, norm = norm / curvature, norm, 0.0
        for k in range(count):
            move[k], residual[k] = move[k] + length * direction[k], residual[k] - length * product[k]
            norm += residual[k] ** 2 / diagonal[k]
        for k in range(count):
            direction[k] = residual[k] / diagonal[k] + norm / before * direction[k]
    return count


@step
def _newton_step(qp: Quadratic, value: float) -> float:
    """Take as much of the step as lifts the dual value, and return that. No inequality's multiplier passes zero."""
    count, length = _newton_direction(qp), 1.0
    move, origin = qp.vectors[0], qp.vectors[1]
    for k in range(count):
        origin[k] = qp.multiplier[qp.tight[k]]
    for trial in range(_TRIALS):
        if trial == _TRIALS - 1:  # No step has helped, so go back.
            length = 0.0
        for k in range(count):
            row, wanted = qp.tight[k], origin[k] + length * move[k]
            if wanted * origin[k] < 0 and qp.low[row] < qp.high[row]:
                wanted = 0.0
            _shift(qp, row, wanted - qp.multiplier[row])
            qp.multiplier[row] = wanted
        reached = _dual_value(qp)
        if reached >= value - _NO_LOSS * abs(value):
            break
        length *= 0.25
    return reached


@kernel(_nrt=False)
def minimise(qp: Quadratic, low: np.ndarray, high: np.ndarray, cutoff: float) -> tuple[bool, float, int]:
    """Whether `x` is the optimum, found before the cost passed `cutoff`; the work; and how many rows were kept."""
    qp.work = 0.0
    for _ in range(_PRESOLVES):
        num_fixed = _presolve(qp, low, high)
        if num_fixed < 0:
            return False, qp.work, 0
        if not num_fixed:
            break
    ceiling = 0.0
    for j in range(len(qp.x)):
        if qp.lower[j] > qp.upper[j]:
            return False, qp.work, 0
        qp.wish[j] = qp.target[j]
        ceiling += 0.5 * qp.weight[j] * max(qp.target[j] - qp.lower[j], qp.upper[j] - qp.target[j]) ** 2
    cutoff = min(cutoff, _BEYOND_BOX * ceiling)
    for _ in range(_ROUNDS):
        error = 0.0
        for row in range(qp.num_kept):
            error = max(error, _ascend_row(qp, row))
        qp.work += 10 * qp.kept_start[qp.num_kept]
        value = _dual_value(qp)
        if not value <= cutoff:
            break
        if error < _CONVERGED:
            return True, qp.work, qp.num_kept
        if not _newton_step(qp, value) <= cutoff:
            break
    return False, qp.work, 0
