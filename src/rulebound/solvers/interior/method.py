"""Minimise `½ xᵀP x + q·x` subject to `A x + s = b`, with `s = 0` in equalities and `s >= 0` in the other rows.

The unknowns are one vector `w = (x, z)`, with z the rows' multipliers, and the data one system `K w + s = (−q, b)`.
A small proximal term in each Newton step keeps it solvable where neither x nor z is unique, and biases nothing.
The steps are Mehrotra's ("On the implementation of a primal-dual interior point method", 1992).
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import load, splat, store, to_bits, where
from rulebound.solvers.interior.ldl import (
    LANES,
    LaneFactor,
    LanePattern,
    factorise,
    new_factor,
    new_lanes,
    solve,
    subtract_product,
)

# All of these assume data scaled to size one.
_PROXIMAL = 1e-8  # The factorisation loses as many digits as this has, which later steps win back.
# A proximal term, and how far towards the boundary a step goes, for each attempt. Long steps can circle far from
# the central path; and nearly parallel rows have huge multipliers, which a larger term holds back.
ATTEMPTS = ((_PROXIMAL, 0.995), (_PROXIMAL, 0.8), (1e-11, 0.995), (1e-14, 0.995))
_POLISH_STEPS, _ADJOINT_STEPS = 2, 4  # Each gains about six digits.
_POLISHES = 4
_POLISHED = 1e-11  # The residual at which a polished point is taken.
_TOLERANCE = 1e-12  # On the residuals.
_GAP_WEIGHT = 1e3  # The mean product of slack and multiplier must be this much smaller, to tell which of them is zero.
ACCEPTABLE = 1e-7  # Where rounding stops progress sooner.
_MAX_ITERATIONS, _PATIENCE = 150, 5
_RELEASED = 1e40  # The compliance of a row that is not active.


class LaneSystem(NamedTuple):
    factor: LaneFactor
    sign: np.ndarray  # 1 for a variable and -1 for a row.
    inequalities: np.ndarray
    curvature: np.ndarray  # The diagonal of K.
    side: np.ndarray
    point: np.ndarray
    slack: np.ndarray  # In the order of `inequalities`, as are the next two.
    slack_move: np.ndarray
    aim: np.ndarray  # What each product of slack and multiplier should become.
    residual: np.ndarray
    move: np.ndarray
    diagonal: np.ndarray
    best: np.ndarray  # The best point so far, with zero multipliers on the rows that are not active.
    error: np.ndarray  # Of that point.


def new_system(pattern: LanePattern, sign: np.ndarray, inequalities: np.ndarray) -> LaneSystem:
    whole = ("curvature", "side", "point", "residual", "move", "diagonal", "best")
    lanes: dict[str, Any] = {name: new_lanes(len(sign)) for name in whole}
    lanes |= {name: new_lanes(len(inequalities)) for name in ("slack", "slack_move", "aim")}
    return LaneSystem(new_factor(pattern), sign, inequalities, error=new_lanes(1), **lanes)


@step(forceinline=True)
def _larger(left: Any, right: Any) -> Any:
    return where(right > left, right, left)


@step(forceinline=True)
def _size(value: Any) -> Any:
    return _larger(value, splat(value, 0) - value)


@step
def _set_diagonal(system: LaneSystem, proximal: float) -> None:
    for k in range(len(system.sign)):
        store(system.diagonal, k, load(system.curvature, k) + splat(system.side, proximal * system.sign[k]))


@step
def _start(system: LaneSystem) -> None:
    """Solve with every inequality as a spring of unit stiffness, then move slacks and multipliers off zero."""
    one = splat(system.side, 1)
    _set_diagonal(system, _PROXIMAL)
    for k in system.inequalities:
        store(system.diagonal, k, load(system.diagonal, k) - one)
    for k in range(len(system.sign)):
        store(system.point, k, load(system.side, k))
    factorise(system.factor, system.diagonal, system.sign, _PROXIMAL)
    solve(system.factor, system.point)
    shift = splat(one, 0.1)
    for k in system.inequalities:
        shift = _larger(shift, _size(load(system.point, k)))
    for position, k in enumerate(system.inequalities):
        multiplier = load(system.point, k)
        store(system.slack, position, shift + _larger(splat(one, 0) - multiplier, splat(one, 0)))
        store(system.point, k, shift + _larger(multiplier, splat(one, 0)))


@step
def _measure(system: LaneSystem) -> tuple[Any, Any]:
    """Set `residual`, and return the error and the mean product of slack and multiplier."""
    subtract_product(system.factor, system.curvature, system.point, system.side, system.residual)
    gap = worst = splat(system.side, 0)
    largest = splat(gap, 1)
    for position, k in enumerate(system.inequalities):
        store(system.residual, k, load(system.residual, k) - load(system.slack, position))
        gap += load(system.slack, position) * load(system.point, k)
    for k in range(len(system.sign)):
        worst = _larger(worst, _size(load(system.residual, k)))
        if system.sign[k] > 0:
            largest = _larger(largest, _size(load(system.point, k)))
    gap /= splat(gap, max(len(system.inequalities), 1))
    return _larger(gap * splat(gap, _GAP_WEIGHT), worst / largest), gap


@step
def _newton(system: LaneSystem) -> Any:
    """Set the moves towards `aim`, and return the reciprocal of the longest step that keeps everything positive."""
    for k in range(len(system.sign)):
        store(system.move, k, load(system.residual, k))
    for position, k in enumerate(system.inequalities):
        wanted = load(system.aim, position) / load(system.point, k) - load(system.slack, position)
        store(system.slack_move, position, wanted)
        store(system.move, k, load(system.move, k) - wanted)
    solve(system.factor, system.move)
    speed = zero = splat(system.side, 0)
    for position, k in enumerate(system.inequalities):
        slack, growth = load(system.slack, position), load(system.move, k) / load(system.point, k)
        slack_move = load(system.slack_move, position) - slack * growth
        store(system.slack_move, position, slack_move)
        speed = _larger(speed, _larger(zero - growth, zero - slack_move / slack))
    return speed


@step
def _iterate(system: LaneSystem, gap: Any, is_moving: Any, proximal: float, to_boundary: float) -> None:
    zero, one = splat(gap, 0), splat(gap, 1)
    _set_diagonal(system, proximal)
    for position, k in enumerate(system.inequalities):
        store(system.diagonal, k, load(system.diagonal, k) - load(system.slack, position) / load(system.point, k))
        store(system.aim, position, zero)
    factorise(system.factor, system.diagonal, system.sign, proximal)
    length, predicted = one / _larger(one, _newton(system)), zero
    for position, k in enumerate(system.inequalities):
        slack = load(system.slack, position) + length * load(system.slack_move, position)
        predicted += slack * (load(system.point, k) + length * load(system.move, k))
    share = predicted / (gap * splat(gap, max(len(system.inequalities), 1)))
    for position, k in enumerate(system.inequalities):
        second_order = length * load(system.slack_move, position) * load(system.move, k)
        store(system.aim, position, share * share * share * gap - second_order)
    length = one / _larger(one, _newton(system) / splat(gap, to_boundary))
    for k in range(len(system.sign)):
        store(system.point, k, load(system.point, k) + where(is_moving, length * load(system.move, k), zero))
    for position in range(len(system.inequalities)):
        slack_move = where(is_moving, length * load(system.slack_move, position), zero)
        store(system.slack, position, load(system.slack, position) + slack_move)


@step
def _keep(system: LaneSystem, is_better: Any) -> None:
    for k in range(len(system.sign)):
        store(system.best, k, where(is_better, load(system.point, k), load(system.best, k)))
    for position, k in enumerate(system.inequalities):
        is_idle = is_better & (load(system.slack, position) > load(system.point, k))
        store(system.best, k, where(is_idle, splat(system.side, 0), load(system.best, k)))


@step
def _solve_on_face(system: LaneSystem, steps: int) -> None:
    """Move `point` towards the nearest solution with the active rows of `best` held as equalities, and no others."""
    zero = splat(system.side, 0)
    for k in system.inequalities:
        store(system.curvature, k, where(load(system.best, k) > zero, zero, splat(zero, -_RELEASED)))
    _set_diagonal(system, _PROXIMAL)
    factorise(system.factor, system.diagonal, system.sign, _PROXIMAL)
    for _ in range(steps):
        subtract_product(system.factor, system.curvature, system.point, system.side, system.move)
        solve(system.factor, system.move)
        for k in range(len(system.sign)):
            store(system.point, k, load(system.point, k) + load(system.move, k))
    for k in system.inequalities:
        store(system.curvature, k, zero)


@step
def _polish(system: LaneSystem, is_rough: Any) -> Any:
    """Land exactly on the face, if that is feasible; else add the rows that it breaks. Returns the lanes still rough.

    Where a slack and its multiplier both vanish, as for an input on the boundary, the iterations reach only the square
    root of their tolerance.
    """
    zero = worst = splat(system.side, 0)
    largest = splat(zero, 1)
    for k in range(len(system.sign)):
        store(system.point, k, load(system.best, k))
        largest = _larger(largest, _size(load(system.best, k))) if system.sign[k] > 0 else largest
    _solve_on_face(system, _POLISH_STEPS)
    subtract_product(system.factor, system.curvature, system.point, system.side, system.residual)
    tolerance = splat(zero, _POLISHED) * largest
    for k in system.inequalities:
        slack, is_idle = load(system.residual, k), load(system.best, k) == zero
        store(system.residual, k, where(is_idle & (slack > zero), zero, slack))
        is_broken = is_rough & is_idle & (zero - slack > tolerance)
        store(system.best, k, where(is_broken, tolerance, load(system.best, k)))
    for k in range(len(system.sign)):
        worst = _larger(worst, _size(load(system.residual, k)))
    is_exact = is_rough & (tolerance > worst)
    for k in range(len(system.sign)):
        if system.sign[k] > 0:
            store(system.best, k, where(is_exact, load(system.point, k), load(system.best, k)))
    return is_rough & ~is_exact


@step
def minimise(system: LaneSystem, proximal: float, to_boundary: float) -> None:
    """Set `best` and `error`. A lane stops by its own progress, so its answer does not depend on the others."""
    _start(system)
    zero, least = splat(system.side, 0), splat(system.side, np.inf)
    idle, is_moving = zero, zero == zero
    for _ in range(_MAX_ITERATIONS):
        error, gap = _measure(system)
        is_better = is_moving & (least > error)
        idle = where(least * splat(zero, 0.9) > error, zero, idle + splat(zero, 1))
        least = where(is_better, error, least)
        if to_bits(is_better & (splat(zero, ACCEPTABLE) > error)):
            _keep(system, is_better)
        patience = where(least > splat(zero, ACCEPTABLE), splat(zero, 4 * _PATIENCE), splat(zero, _PATIENCE))
        is_moving = is_moving & (least > splat(zero, _TOLERANCE)) & (patience > idle)
        if not to_bits(is_moving):
            break
        _iterate(system, gap, is_moving, proximal, to_boundary)
    store(system.error, 0, least)
    is_rough = splat(zero, ACCEPTABLE) > least
    for _ in range(_POLISHES):
        if to_bits(is_rough):
            is_rough = _polish(system, is_rough)


@step
def solve_adjoint(system: LaneSystem) -> None:
    """Set `point` to the solution of `K point = side` on the face of `best`."""
    for k in range(LANES * len(system.sign)):
        system.point[k] = 0.0
    _solve_on_face(system, _ADJOINT_STEPS)
