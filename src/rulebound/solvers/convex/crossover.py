"""From a guess of the tight limits to the exact optimum, by a primal-dual active-set method.

Each round solves with the active limits as equalities. It then takes up all that are broken, and lets go of all that
pull. A point that needs neither meets the conditions of optimality. Dependent rows do no harm: the proximal term keeps
their multipliers near the interior point's, which are positive.
"""

from typing import Any

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import where
from rulebound.solvers.convex import cones
from rulebound.solvers.convex.lanes import add_to, bits_of, get, larger, mask_of, number, put, put_where, smaller
from rulebound.solvers.convex.ldl import factorise, solve, subtract_product
from rulebound.solvers.convex.system import (
    EVERY_LANE,
    FLATTEST,
    LENGTH,
    PROXIMAL,
    STEEPEST,
    System,
    level_of,
    multiplier_of,
    set_diagonal,
)
from rulebound.solvers.outputs import INSIDE

# Residuals, as shares of the point's size: enough; enough if no more can be had; and that of a face with no point.
_EXACT, _ACCEPTABLE, _CLASHING = 1e-13, 1e-10, 1e-3
_CURVED = 1e-6  # Until then, each step on a cone's surface is worth a new factorisation.
_OUTLIER = 1e-2  # The largest variable or multiplier counts for only this share: other rows' terms may be far smaller.
_BROKEN = 1e-12  # Of the point's size.
_ROUND_OFF, _OF_STEEPEST, _OF_FLATTEST = 1e-14, 1e-10, 1e-8  # Shares of the objective's slopes, for `least_multiplier`.
_PROVED = 1e-7  # Of the flattest slope: reduced costs that are off by less show an optimum.
_ROUNDS, _COLD_ROUNDS = 12, 24
_ADJOINT_STEPS, _ADJOINT_EXACT = 12, 1e-11


@step(forceinline=True)
def least_multiplier(system: System) -> Any:
    """A smaller multiplier is zero. It goes by the flattest slope, which one steep cost must not hide."""
    steepest, flattest = get(system.measures, STEEPEST), get(system.measures, FLATTEST)
    return larger(_ROUND_OFF * steepest, smaller(_OF_STEEPEST * steepest, _OF_FLATTEST * flattest))


@step
def _hold(system: System) -> None:
    """Put `face` on the active limits."""
    limits, sides, zero = system.limits, system.sides, number(system.side, 0.0)
    for v in range(len(sides.nodes)):
        k, bits, level = sides.nodes[v], 0, zero
        for q in range(sides.start[v], sides.start[v + 1]):
            sides.is_active[q] &= ~bits
            bits |= sides.is_active[q]
            level = where(mask_of(system.side, sides.is_active[q]), limits.sign[q] * get(system.bound, q), level)
        system.is_held[k] = bits
        if system.factor.sign[k] > 0:
            put_where(system.face, k, mask_of(system.side, bits), level)
        else:
            put(system.side, k, level)
            put_where(system.face, k, ~mask_of(system.side, bits), zero)


@step
def _solve_on_face(system: System, is_new: bool) -> None:
    """For `move`, in place. Unless the face `is_new`, the last factorisation serves."""
    if is_new:
        one = number(system.side, 1.0)
        set_diagonal(system, system.is_held, one)
        factorise(system.factor, (PROXIMAL * one, PROXIMAL * one), system.move)
    else:
        solve(system.factor, system.move)


@step
def measure(system: System) -> tuple[Any, Any, Any, Any]:
    """Set `residual`, and in `move` the part of it that should be zero. Returns the largest of that in the rows and in
    the variables, and the largest variable and multiplier."""
    subtract_product(system.factor, system.curvature, system.face, system.side, system.residual)
    rows = columns = size = dual = zero = number(system.side, 0.0)
    for k in range(len(system.is_held)):
        is_held, residual = mask_of(system.side, system.is_held[k]), get(system.residual, k)
        if system.factor.sign[k] > 0:
            residual = where(is_held, zero, residual)
            columns, size = larger(columns, abs(residual)), larger(size, abs(get(system.face, k)))
        else:
            residual = where(is_held, residual, zero)
            rows, dual = larger(rows, abs(residual)), larger(dual, abs(get(system.face, k)))
        put(system.move, k, residual)
    return rows, columns, size, dual


@step
def _step(system: System, lanes: Any, is_new: bool) -> Any:
    """Returns the lanes whose step was finite."""
    _solve_on_face(system, is_new)
    total = number(system.side, 0.0)
    for k in range(len(system.is_held)):
        total = total + get(system.move, k)
        put_where(system.face, k, lanes, get(system.face, k) + get(system.move, k))
    return lanes & (abs(total) < np.inf)


@step
def _review(system: System, lanes: Any, room: Any, slope: Any) -> tuple[Any, Any]:
    """Change the active limits, and return how many were taken up and how many let go.

    Where a node's two limits coincide, the other takes over from one that pulls.
    """
    limits, sides, zero = system.limits, system.sides, number(system.side, 0.0)
    taken = dropped = zero
    for v in range(len(sides.nodes)):
        k, pulls = sides.nodes[v], lanes & ~lanes
        level, multiplier = level_of(system, system.face, k), multiplier_of(system, k)
        for q in range(sides.start[v], sides.start[v + 1]):
            pulls = pulls | (mask_of(system.side, sides.is_active[q]) & (limits.sign[q] * multiplier < -slope))
        pulls, least = lanes & pulls, where(pulls, -room, room)
        for q in range(sides.start[v], sides.start[v + 1]):
            is_idle = lanes & mask_of(system.side, sides.is_present[q] & ~sides.is_active[q])
            is_broken = is_idle & (limits.sign[q] * level - get(system.bound, q) > least)
            sides.is_active[q] = sides.is_active[q] & ~bits_of(pulls) | bits_of(is_broken)
            taken = taken + where(is_broken, zero + 1.0, zero)
        dropped = dropped + where(pulls, zero + 1.0, zero)
    return taken, dropped


@step
def cross_over(system: System, lanes: Any, is_cold: bool) -> tuple[Any, Any]:
    """Returns the lanes whose `face` is now optimal, and those of them in which even the flattest slope shows that.

    With no interior point to go by, `is_cold`, it goes on only if it starts by mostly taking limits up, as in pooling.
    """
    sides, bits, zero = system.sides, bits_of(lanes), number(system.side, 0.0)
    for k in range(len(system.is_held)):
        put_where(system.face, k, lanes, get(system.point, k))
    for q in range(system.limits.inequalities):
        sides.is_active[q] = sides.is_active[q] & ~bits | sides.is_tight[q] & bits
    cones.guess(system, lanes)
    done = proved = lanes & ~lanes
    has_changed, is_bent = lanes, False
    last_error = last_changes = zero + np.inf
    for count in range(_COLD_ROUNDS if is_cold else _ROUNDS):
        if bits_of(has_changed):
            _hold(system)
            cones.touch(system)
            measure(system)
        lanes = _step(system, lanes, bits_of(has_changed) != 0 or is_bent)
        cones.touch(system)
        rows, columns, size, dual = measure(system)
        size, dual = (
            larger(get(system.measures, LENGTH), _OUTLIER * size),
            larger(get(system.measures, STEEPEST), _OUTLIER * dual),
        )
        error = larger(rows / size, columns / dual)
        if not len(system.cones.row):
            lanes = lanes & (error < _CLASHING)
        is_slow = error > 0.5 * last_error
        is_settled = (error < _EXACT) | (is_slow & (error < _ACCEPTABLE))
        noise = where(is_settled, zero, 10.0 * error)
        room, slope = larger(zero + _BROKEN, noise) * size, larger(least_multiplier(system), noise * dual)
        taken, dropped = _review(system, lanes, room, slope)
        has_changed, is_wrong = cones.review(system, lanes, room, slope)
        changes, lanes = taken + dropped, lanes & ~is_wrong
        has_changed = has_changed | (changes > 0.0)
        is_optimal = lanes & is_settled & ~has_changed
        done = done | is_optimal
        proved = proved | (is_optimal & (larger(columns, slope) < _PROVED * get(system.measures, FLATTEST)))
        is_lost = dropped > 0.25 * taken + 3.0 if is_cold and not count else changes > last_changes + 3.0
        lanes = lanes & ~is_optimal & ~is_lost & (has_changed | ~is_slow)
        if not bits_of(lanes):
            break
        has_changed, last_changes = has_changed & lanes, where(has_changed, changes, last_changes)
        last_error = where(has_changed, zero + np.inf, error)
        is_bent = len(system.cones.row) > 0 and bits_of(lanes & (error > _CURVED)) != 0
    return done, proved


@step
def step_inside(system: System) -> bool:
    """Set `move` to a step into the rows that have duals, which outweighs rounding to float32. False if none has."""
    limits, plan, terms, size = system.limits, system.factor.plan, system.residual, len(system.is_held)
    least, zero, wanted = least_multiplier(system), number(system.side, 0.0), 0
    for q in range(limits.inequalities):
        wanted |= system.sides.is_active[q] if limits.needs_room[q] else 0
    if not wanted:
        return False
    for k in range(size):
        put(terms, k, zero)
        put(system.move, k, zero)
    for k in range(size):
        for entry in range(plan.entry_start[k], plan.entry_start[k + 1]):
            other, value = plan.entry_rows[entry], get(system.factor.matrix, size + entry)
            add_to(terms, k, abs(value * get(system.face, other)))
            add_to(terms, other, abs(value * get(system.face, k)))
    for q in range(limits.inequalities):
        if limits.needs_room[q]:
            k = limits.node[q]
            has_multiplier = mask_of(terms, system.sides.is_active[q]) & (limits.sign[q] * get(system.face, k) > least)
            put_where(system.move, k, has_multiplier, -INSIDE * limits.sign[q] * get(terms, k))
    _solve_on_face(system, True)
    return True


@step
def solve_adjoint(system: System, size: Any) -> Any:
    """Bring `face` to the solution of `K · face = side`, leaving the variables that are held where they are.

    `move` has the residual, and `size` is that of the data. Returns the lanes that have not come there.
    """
    response = error = zero = number(system.side, 0.0)
    last, lanes = zero + np.inf, mask_of(system.side, EVERY_LANE)
    for count in range(_ADJOINT_STEPS):
        _step(system, lanes, count == 0)
        rows, columns, length, dual = measure(system)
        error, response = larger(rows, columns), larger(length, dual)
        lanes, last = lanes & (error > _ADJOINT_EXACT * size) & (error < 0.9 * last), error
        if not bits_of(lanes):
            break
    return error > _ADJOINT_EXACT * size + _EXACT * response
