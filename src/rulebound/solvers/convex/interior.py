"""Mehrotra's interior-point method ("On the implementation of a primal-dual interior point method", 1992).

It goes only as far as it takes to tell which limits are tight. Limits are eliminated, so they add only to the diagonal.
"""

from typing import Any

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import where
from rulebound.solvers.convex import cones
from rulebound.solvers.convex.lanes import add_to, bits_of, get, larger, mask_of, number, put, put_where, root, smaller
from rulebound.solvers.convex.ldl import factorise, solve, subtract_product
from rulebound.solvers.convex.system import (
    DUAL,
    FLATTEST,
    LENGTH,
    PROXIMAL,
    STEEPEST,
    System,
    level_of,
    set_diagonal,
)

_TO_BOUNDARY = 0.995
_TRUSTED_STEP = 0.4  # After a shorter predictor, its second-order term would throw the corrector off.
_MAX_ITERATIONS = 60  # For one approach.
_SHORT_STEP, _PATIENCE = 0.02, 8.0  # After so many such steps, there is probably no point.
_BOLDNESS = 2.0  # A start that is too far inside costs less than one that is too near.
_USUAL_RATE = 4.0  # Of duals to lengths, in a program that is scaled for its sample.
_RUNAWAY = 1e5  # A gap that has grown so much comes from duals that head for a proof of infeasibility.
_SHORTEST = 1e-3
_WEAKEST = 1e-60  # The weight of a row whose limits are all absent.


@step
def _go_to_lowest(system: System) -> tuple[Any, Any]:
    """Put each variable where the objective alone would. Returns the mean curvature, and a start's least length."""
    zero = number(system.side, 0.0)
    flattest, steepest, total, count = zero + np.inf, zero, zero, zero
    least = zero + (_SHORTEST if system.is_separable and not len(system.cones.row) else 1.0)
    for k in range(len(system.is_equal)):
        curvature, pull = get(system.curvature, k), get(system.side, k)
        if system.factor.sign[k] < 0 or system.is_equal[k]:
            put(system.point, k, zero)
            continue
        is_curved, slope = curvature > 0.0, abs(pull) + curvature
        put(system.point, k, where(is_curved, pull / curvature, zero) if system.is_separable else zero)
        flattest, steepest = where(slope > 0.0, smaller(flattest, slope), flattest), larger(steepest, slope)
        total, count = total + curvature, count + where(is_curved, zero + 1.0, zero)
        least = where(~is_curved & (slope > 0.0), zero + 1.0, least)
    steepest = where(steepest > 0.0, steepest, zero + 1.0)
    put(system.measures, FLATTEST, smaller(steepest, flattest))
    put(system.measures, STEEPEST, steepest)
    return total / larger(zero + 1.0, count), least


@step
def start(system: System) -> None:
    """Start from the lowest point within the bounds, as far inside each limit as that is typically outside."""
    limits, sides, point, zero = system.limits, system.sides, system.point, number(system.side, 0.0)
    one = zero + 1.0
    curvature, least = _go_to_lowest(system)
    for q in range(limits.inequalities, len(limits.node)):
        put(point if system.factor.sign[limits.node[q]] > 0 else system.side, limits.node[q], get(system.bound, q))
    squares = count = zero
    for q in range(limits.inequalities):
        k = limits.node[q]
        if system.factor.sign[k] > 0:
            excess = limits.sign[q] * get(point, k) - get(system.bound, q)
            is_tight = mask_of(point, sides.is_present[q]) & (excess > 0.0)
            sides.is_tight[q] = bits_of(is_tight)
            put_where(point, k, is_tight, limits.sign[q] * get(system.bound, q))
            squares, count = squares + where(is_tight, excess * excess, zero), count + where(is_tight, one, zero)
        else:
            put(system.side, k, zero)
    length = smaller(one, root(squares / larger(one, count)))
    subtract_product(system.factor, system.curvature, point, system.side, system.residual)
    squares = count = zero
    for q in range(len(limits.node)):
        k = limits.node[q]
        if system.factor.sign[k] < 0:
            excess = (limits.sign[q] * level_of(system, point, k) - get(system.bound, q)) * system.reach[k]
            is_tight = abs(excess) > 0.0
            if q < limits.inequalities:
                is_tight = mask_of(point, sides.is_present[q]) & (excess > 0.0)
                sides.is_tight[q] = bits_of(is_tight)
            squares, count = squares + where(is_tight, excess * excess, zero), count + where(is_tight, one, zero)
    length = larger(least, _BOLDNESS * larger(length, root(squares / larger(one, count))))
    squares = count = zero
    for k in system.variables:
        if not system.is_equal[k]:
            pull = get(system.residual, k)
            squares, count = squares + pull * pull, count + where(abs(pull) > PROXIMAL, one, zero)
    dual = larger(length * curvature, root(squares / larger(one, count)))
    dual = where(dual > 0.0, dual, one)
    put(system.measures, LENGTH, length)
    put(system.measures, DUAL, dual)
    for q in range(limits.inequalities):
        k, is_present = limits.node[q], mask_of(point, sides.is_present[q])
        slack = larger(length, get(system.bound, q) - limits.sign[q] * level_of(system, point, k))
        put(sides.slack, q, where(is_present, slack, one))
        put(sides.dual, q, where(is_present, length * dual / slack, zero))
        if system.factor.sign[k] < 0:
            add_to(point, k, limits.sign[q] * get(sides.dual, q))
    cones.start(system)


@step
def _weigh(system: System, proximal: Any) -> Any:
    """Set the diagonal, and in `residual` the predictor's right side. Returns the sum of slacks times duals.

    From a limited row's side, `_follow` reads how far its level moves.
    """
    limits, sides, matrix = system.limits, system.sides, system.factor.matrix
    subtract_product(system.factor, system.curvature, system.point, system.side, system.residual)
    gap, zero = cones.weigh(system, proximal), number(matrix, 0.0)
    for v in range(len(sides.nodes)):
        k = sides.nodes[v]
        level, weight, push = level_of(system, system.point, k), zero + _WEAKEST, zero
        for q in range(sides.start[v], sides.start[v + 1]):
            slack, dual = get(sides.slack, q), get(sides.dual, q)
            inverse, miss = 1.0 / slack, where(dual > 0.0, limits.sign[q] * level - get(system.bound, q) + slack, zero)
            put(sides.inverse, q, inverse)
            put(sides.miss, q, miss)
            gap, weight = gap + slack * dual, weight + dual * inverse
            push = push + limits.sign[q] * (dual * inverse * miss)
        if system.factor.sign[k] > 0:
            put(matrix, k, get(system.curvature, k) + weight + proximal)
            add_to(system.residual, k, -push)
        else:
            compliance = 1.0 / weight
            put(matrix, k, -compliance)
            put(system.residual, k, (get(system.point, k) - push) * compliance)
    return gap


@step
def _follow(system: System, is_corrected: bool) -> tuple[Any, Any]:
    """Set the limits' moves from `move`. Returns one over the longest step, and the sum of the moves' products.

    After the predictor, `dual_move` holds those products. The corrector finds its pull on each limit there.
    """
    limits, sides = system.limits, system.sides
    speed, products = cones.follow(system, is_corrected)
    for v in range(len(sides.nodes)):
        k = sides.nodes[v]
        move = get(system.move, k)
        if system.factor.sign[k] < 0:
            move = get(system.residual, k) - move * get(system.factor.matrix, k)
        for q in range(sides.start[v], sides.start[v + 1]):
            dual, slack_move = get(sides.dual, q), -get(sides.miss, q) - limits.sign[q] * move
            growth = where(dual > 0.0, slack_move * get(sides.inverse, q), dual)
            dual_move = -dual - dual * growth
            if is_corrected:
                dual_move = dual_move + get(sides.dual_move, q)
                speed = larger(larger(speed, -growth), -dual_move / dual)
                put(sides.slack_move, q, slack_move)
                put(sides.dual_move, q, dual_move)
            else:
                speed, products = larger(larger(speed, -growth), growth + 1.0), products + slack_move * dual_move
                put(sides.dual_move, q, slack_move * dual_move)
    return speed, products


@step
def _correct(system: System, aim: Any, trust: Any) -> None:
    """Add the corrector's part to `residual`, but for the cones'."""
    limits, sides, zero = system.limits, system.sides, number(system.side, 0.0)
    for v in range(len(sides.nodes)):
        k, push = sides.nodes[v], zero
        for q in range(sides.start[v], sides.start[v + 1]):
            pull = (aim - trust * get(sides.dual_move, q)) * get(sides.inverse, q)
            pull = where(get(sides.dual, q) > 0.0, pull, zero)
            put(sides.dual_move, q, pull)
            push = push + limits.sign[q] * pull
        add_to(system.residual, k, -push if system.factor.sign[k] > 0 else push * get(system.factor.matrix, k))


@step
def _advance(system: System, lanes: Any, length: Any) -> None:
    """A limit is taken for tight if its slack shrinks faster than its dual (Tapia's indicator)."""
    sides, kept = system.sides, ~bits_of(lanes)
    for k in range(len(system.is_equal)):
        put_where(system.point, k, lanes, get(system.point, k) + length * get(system.move, k))
    for q in range(system.limits.inequalities):
        slack, dual = get(sides.slack, q), get(sides.dual, q)
        slack_move, dual_move, is_moving = get(sides.slack_move, q), get(sides.dual_move, q), lanes & (dual > 0.0)
        sides.is_tight[q] = sides.is_tight[q] & kept | bits_of(is_moving & (dual_move * slack > slack_move * dual))
        put(sides.slack, q, where(is_moving, slack + length * slack_move, slack))
        put(sides.dual, q, where(is_moving, dual + length * dual_move, dual))
    duals = system.cones.dual
    for i in range(len(system.cones.member)):
        put_where(duals, i, lanes, get(duals, i) + length * get(system.cones.dual_move, i))


@step
def _reset_move(system: System) -> None:
    for k in range(len(system.is_equal)):
        put(system.move, k, get(system.residual, k))


@step
def approach(system: System, lanes: Any, left: Any, share: float) -> tuple[Any, Any]:
    """Iterate until the gap is that `share` of the start's, and what is `left` of the start's residuals is small too.

    Each lane stops by its own progress. Returns the lanes that got there, and what is left now.
    """
    zero, moving = number(system.side, 0.0), lanes
    count, short_steps = zero + len(system.cones.row), zero
    for q in range(system.limits.inequalities):
        count = count + where(get(system.sides.dual, q) > 0.0, zero + 1.0, zero)
    count = larger(zero + 1.0, count)
    goal = share * count * get(system.measures, LENGTH) * get(system.measures, DUAL)
    cones.straighten(system)
    rate = get(system.measures, DUAL) / (_USUAL_RATE * get(system.measures, LENGTH))
    set_diagonal(system, system.is_equal, rate)
    for _ in range(_MAX_ITERATIONS):
        if not bits_of(moving):
            break
        gap = _weigh(system, PROXIMAL * rate)
        _reset_move(system)
        factorise(system.factor, (PROXIMAL * rate, PROXIMAL / rate), system.move)
        speed, products = _follow(system, False)
        length = 1.0 / larger(zero + 1.0, speed)
        ratio = smaller(zero + 1.0, 1.0 - length + length * length * products / gap)
        aim = ratio * ratio * ratio * gap / count
        trust = smaller(zero + 1.0, length * (1 / _TRUSTED_STEP))
        _correct(system, aim, trust)
        _reset_move(system)
        cones.correct(system, aim, trust)
        solve(system.factor, system.move)
        length = 1.0 / larger(zero + 1.0, _follow(system, True)[0] * (1 / _TO_BOUNDARY))
        _advance(system, moving, length)
        left = where(moving, left * (1.0 - length), left)
        short_steps = short_steps + where(length < _SHORT_STEP, zero + 1.0, zero)
        lanes = lanes & ~(moving & ~((short_steps < _PATIENCE) & (gap * share < _RUNAWAY * goal)))
        moving = moving & lanes & (((1.0 - length) * gap + length * aim * count > goal) | (left * left > share))
    return lanes & ~moving, left
