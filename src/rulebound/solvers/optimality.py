"""How far answers are from the first-order conditions, variable by variable.

A test on the whole objective would let one steep price hide every other, as in `1e10·(x − 1)² + y`. Here each
variable's reduced cost is held against its own terms, or against the flattest slope that any variable has.
"""

import math

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.program import NO_HESSIAN, Instance

_FLATTEST = 1e-15  # Beside the steepest slope, a smaller one is round-off.
_DUAL_SHARE = 1e-4  # Dependent rows have huge duals that cancel, and excuse little more than their round-off.
_NEAR, _WASTE_WEIGHT = 1e-6, 30.0  # A variable that near its bound may still add much to the cost, at a steep price.
_LEAST_TOTAL = 1e-8  # Beside the steepest slope, a smaller objective is zero.
_VALLEY, _CANCELLED = 1e3, 1e-15  # The squares of a cost over its linear part; and what round-off leaves of them.


def instance_error(instance: Instance, x: np.ndarray, duals: np.ndarray) -> float:
    """The error of one answer to a scaled `instance`. Whole numbers count as fixed."""
    n, (first, second, values) = len(x), instance.hessian or NO_HESSIAN
    lower, upper = instance.lower, instance.upper
    if instance.integer is not None:
        lower, upper = (np.append(np.where(instance.integer, x, b[:n]), b[n:]) for b in (lower, upper))
    levels = instance.levels(x)[n:]
    samples = (part[None] for part in (x, duals, levels, gradient_at(instance, x), instance.entries, values))
    patterns = np.array([instance.rows, instance.columns], np.int64), np.array([first, second], np.int64)
    return float(errors(*patterns, lower, upper, *samples)[0])


def gap_share(instance: Instance, x: np.ndarray, duals: np.ndarray, least: float = _LEAST_TOTAL) -> float:
    """What an answer's reduced costs and rows leave of the duality gap, as a share of the objective's terms.

    A cone's members have one unit, however they differ in size. So the slope of a large one, as of `log(x)` at a
    million, is too flat for `instance_error` to see.
    """
    gap, total, steepest = _gap(instance, x, duals)
    total += least * steepest
    return gap / total if total else 0.0


def valley_share(instance: Instance, x: np.ndarray, duals: np.ndarray) -> float:
    """The same for a point far along a flat valley of a quadratic cost, and 0 for any other.

    Each variable's own curvature is then huge beside the slope along the valley, and `instance_error` excuses that.
    """
    first, second, values = instance.hessian or NO_HESSIAN
    squares, linear = np.abs(values * x[first] * x[second]).sum(), np.abs(instance.cost) @ np.abs(x)
    if not 0 < _VALLEY * linear < squares:
        return 0.0
    gap, total, _ = _gap(instance, x, duals)
    return max(gap - _CANCELLED * squares, 0.0) / total


def gradient_at(instance: Instance, x: np.ndarray) -> np.ndarray:
    first, second, values = instance.hessian or NO_HESSIAN
    return instance.cost + np.bincount(first, values * x[second], len(x))


def _gap(instance: Instance, x: np.ndarray, duals: np.ndarray) -> tuple[float, float, float]:
    """The duality gap, the sum of the objective's terms, and its steepest slope."""
    n, gradient = len(x), gradient_at(instance, x)
    reduced = gradient - instance.forces(duals)
    levels = instance.levels(x)
    multipliers = np.append(reduced, duals)
    room = np.abs(levels - np.where(multipliers > 0, instance.lower, instance.upper))
    room[:n] = np.minimum(room[:n], np.abs(x))
    gap = np.abs(multipliers) @ np.where(room < np.inf, room, 0.0)
    total = (np.abs(gradient) + np.abs(instance.cost)) @ np.abs(x)
    return float(gap), float(total), float(np.abs(gradient).max(initial=0.0))


def errors(
    jacobian: np.ndarray, hessian: np.ndarray, lower: np.ndarray, upper: np.ndarray, *samples: np.ndarray
) -> np.ndarray:
    """`[B]`, given the patterns `[2, entries]`, the bounds, and for each sample: x, the duals, the rows' levels, the
    objective's gradient, and the entries of the Jacobian and of the Hessian."""
    results = np.empty(len(samples[0]))
    _errors(*map(np.ascontiguousarray, (jacobian, hessian, lower, upper, *samples)), results)
    return results


@step
def _has_nan(values: np.ndarray) -> bool:
    found = False
    for value in values:
        found |= math.isnan(value)
    return found


@kernel
def _errors(
    jacobian: np.ndarray,
    hessian: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    levels: np.ndarray,
    gradient: np.ndarray,
    slopes: np.ndarray,
    curvatures: np.ndarray,
    results: np.ndarray,
) -> None:
    n, m = x.shape[1], duals.shape[1]
    reduced, terms, row_terms, influence = np.empty(n), np.empty(n), np.empty(m), np.empty(m)
    for b in range(len(x)):
        if _has_nan(x[b]) or _has_nan(duals[b]):  # Each `max` below would pass over it.
            results[b] = np.inf
            continue
        for j in range(n):
            reduced[j], terms[j] = gradient[b, j], abs(gradient[b, j])
        for e in range(hessian.shape[1]):
            if hessian[0, e] == hessian[1, e]:
                terms[hessian[0, e]] += abs(curvatures[b, e]) * max(abs(x[b, hessian[0, e]]), 1.0)
        flattest, steepest, total, noise = np.inf, 0.0, 0.0, 0.0
        for j in range(n):
            if terms[j] and lower[j] < upper[j]:
                flattest, steepest = min(flattest, terms[j] if gradient[b, j] else np.inf), max(steepest, terms[j])
                total += terms[j] * max(abs(x[b, j]), 1.0)
                noise = max(noise, _FLATTEST * abs(gradient[b, j]))
        flattest = max(flattest, noise)

        for i in range(m):
            row_terms[i], influence[i] = 1.0, 0.0
        for e in range(jacobian.shape[1]):
            i, j = jacobian[0, e], jacobian[1, e]
            reduced[j] -= slopes[b, e] * duals[b, i]
            terms[j] += _DUAL_SHARE * abs(slopes[b, e] * duals[b, i])
            row_terms[i] += abs(slopes[b, e] * x[b, j])
        error, wasted, paid = 0.0, 0.0, flattest
        for j in range(n):
            terms[j] = max(min(terms[j], steepest), flattest) if lower[j] < upper[j] else np.inf
            room = x[b, j] - lower[j] if reduced[j] > 0 else upper[j] - x[b, j]
            error = max(error, min(abs(reduced[j]) / terms[j], room / max(abs(x[b, j]), 1.0)))
            if lower[j] < upper[j]:
                wasted += abs(reduced[j]) * room if room < _NEAR else 0.0
                paid += abs(gradient[b, j] * x[b, j])
        error = max(error, _WASTE_WEIGHT * wasted / paid)
        for e in range(jacobian.shape[1]):
            i, j = jacobian[0, e], jacobian[1, e]
            influence[i] = max(influence[i], abs(slopes[b, e] * duals[b, i]) / terms[j])
        for i in range(m):
            if lower[n + i] < upper[n + i]:
                room = levels[b, i] - lower[n + i] if duals[b, i] > 0 else upper[n + i] - levels[b, i]
                error = max(error, min(influence[i], room / row_terms[i]))
            if total:  # The row's share of the duality gap.
                bound = lower[n + i] if duals[b, i] > 0 else upper[n + i]
                if abs(bound) < np.inf:
                    error = max(error, abs(duals[b, i] * (levels[b, i] - bound)) / total)
        results[b] = error
