"""A primal-dual barrier method, after Wächter and Biegler (2006), for programs that are solved again and again.

It has Ipopt's steps, barrier schedule and test of progress, and none of its rescues. What it saves is the set-up and
the pivoting of a general sparse solver, which are nearly all of Ipopt's time on a small program. A point is OPTIMAL
only if it meets the first-order conditions; anything else is UNKNOWN, and belongs with a library solver.

Each inequality has a slack `r` with `g(x) − r = 0`, so that all of `[x, r]` have simple bounds.
"""

from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.programs.tape import play
from rulebound.solvers.barrier.kkt import System, factor_convex, solve_refined

FIRST_BARRIER, _LAST_BARRIER = 0.1, 2e-13  # For a program whose rows and objective have slopes near one.
_TOLERANCE = 1e-9  # On the first-order conditions, relative to their terms.
_POLISHED = 1e-12  # Short of this, one more step is taken: it is cheap, and keeps finite differences clean.
_ACCEPTABLE, _PATIENCE = 1e-7, 5  # This error will do after so many tries: degenerate multipliers only creep.
_CENTRED = 10.0  # The barrier falls once the error is within this many times its weight.
_PUSH = 0.01  # How far inside its bounds a variable starts, relative to their size.
_MAX_ITERATIONS = 200
_MAX_HALVINGS = 12
_MAX_FORCED = 8  # Steps that are taken although they make no progress.
_PROGRESS = 1e-5  # Of the rows' breach: the least by which a step must lower that, or the objective.
_MAX_GROWTH = 1e4  # Of the rows' breach, in a step that lowers the objective.
_NOISE = 1e-6  # A step that changes the objective by less cannot be judged, and is taken if the rows nearly hold.
_DAMPING = 0.1  # Times the barrier, a price on each gap, so that a variable with one bound does not drift away from it.
_DIVERGED = 1e15
_DRIFT = 1e10  # A bound's multiplier stays within this factor of barrier over gap.


@dataclass
class Iterate:
    """One thread's work space. Side 0 is the lower bound, and side 1 the upper one."""

    system: System
    levels: np.ndarray  # [n + m]: x, then r.
    gaps: np.ndarray  # [n + m, 2]: the distance to each bound, kept apart so that a tiny one keeps its digits.
    multipliers: np.ndarray  # [n + m, 2]: the bounds' multipliers; zero where there is none, or the variable is given.
    slope: np.ndarray  # [n + m]: the Lagrangian's gradient, without the bounds' part.
    size: np.ndarray  # [n + m]: the size of the terms in each variable's slope, and in each row.
    move: np.ndarray  # [n + m]
    trial: np.ndarray  # [1 + m]: the objective and the rows at a trial point.
    barrier: float = 0.0
    curvature: float = 0.0  # What the last step added to the Hessian. At a minimum, that is nothing.


def make_iterate(system: System) -> Iterate:
    size = len(system.right)
    trial = np.zeros(1 + len(system.at.rows))
    (levels, slope, sizes, move), (gaps, multipliers) = np.zeros((4, size)), np.zeros((2, size, 2))
    return Iterate(system, levels, gaps, multipliers, slope, sizes, move, trial)


@step
def _start_inside(it: Iterate, i: int, value: float) -> None:
    lower, upper = it.system.nlp.lower[i], it.system.nlp.upper[i]
    for side, bound in enumerate((lower, upper)):
        it.multipliers[i, side] = lower < upper and abs(bound) < np.inf
        if it.multipliers[i, side]:
            push = _PUSH * min(max(1.0, abs(bound)), upper - lower)
            value = min(value, upper - push) if side else max(value, lower + push)
    it.levels[i], it.gaps[i, 0], it.gaps[i, 1] = value, value - lower, upper - value


@step
def _start(it: Iterate, barrier: float) -> None:
    system, n = it.system, len(it.system.at.gradient)
    for j in range(n):
        _start_inside(it, j, system.point[j])
        system.point[j] = it.levels[j]
    play(system.nlp.values, system.point, system.registers, it.trial)
    for i in range(n, len(it.levels)):
        _start_inside(it, i, it.trial[1 + i - n] if system.nlp.lower[i] < 0 else 0.0)
        system.point[i] = it.multipliers[i, 1]
    it.barrier, system.shift = barrier, 0.0


@step
def _linearise(it: Iterate) -> float:
    """Evaluate the derivatives, and return the largest relative breach of a row or of stationarity."""
    system, n = it.system, len(it.system.at.gradient)
    nlp, point = system.nlp, system.point
    play(nlp.derivatives, point, system.registers, system.outputs)
    for i in range(len(it.slope)):
        it.slope[i] = system.at.gradient[i] if i < n else -point[i]
        it.size[i] = abs(it.slope[i]) if i < n else 0.0
    for e in range(len(system.at.jacobian)):
        i, j = nlp.couples[0, e], nlp.couples[1, e]
        it.slope[j] += system.entries[e] * point[i]
        it.size[j] += abs(system.entries[e] * point[i])
        it.size[i] += abs(system.entries[e] * point[j])
    error = total = 0.0
    for i in range(len(it.slope)):
        if nlp.lower[i] < nlp.upper[i]:
            size = it.size[i] if i < n else abs(point[i])
            error = max(error, abs(it.slope[i] - it.multipliers[i, 0] + it.multipliers[i, 1]) / max(1.0, size))
            total += abs(it.slope[i]) + abs(it.levels[i])
        if i >= n:  # Rows are held to an absolute tolerance until round-off forbids it.
            error = max(error, abs(system.at.rows[i - n] - it.levels[i]) / max(1.0, 1e-4 * it.size[i]))
            total += abs(system.at.rows[i - n])
    return error if total < _DIVERGED and abs(system.outputs[0]) < np.inf else np.inf


@step
def _off_centre(it: Iterate) -> float:
    worst = 0.0
    for i in range(len(it.levels)):
        for side in range(2):
            if it.multipliers[i, side]:
                worst = max(worst, abs(it.multipliers[i, side] * it.gaps[i, side] - it.barrier))
    return worst


@step
def _set_system(it: Iterate) -> None:
    """Set the stiffnesses and the right side, and add the barrier's gradient to `slope`."""
    system, n = it.system, len(it.system.at.gradient)
    for i in range(len(it.levels)):
        stiffness = 0.0 if system.nlp.lower[i] < system.nlp.upper[i] else np.inf
        for side in range(2):
            if it.multipliers[i, side]:
                stiffness += it.multipliers[i, side] / it.gaps[i, side]
                it.slope[i] += (2 * side - 1) * it.barrier * (1 / it.gaps[i, side] - _DAMPING)
        system.stiffness[i] = stiffness
        if i < n:
            system.right[i] = -it.slope[i] if stiffness < np.inf else 0.0
        else:
            system.right[i] = it.levels[i] - system.at.rows[i - n] - it.slope[i] / stiffness


@step(forceinline=True)
def _multiplier_move(it: Iterate, i: int, side: int) -> float:
    multiplier = it.multipliers[i, side]
    return (it.barrier + (2 * side - 1) * multiplier * it.move[i]) / it.gaps[i, side] - multiplier


@step
def _longest_steps(it: Iterate) -> tuple[float, float]:
    """Set `move`, and return the shares of it, and of the multipliers' move, that keep both positive."""
    system, n = it.system, len(it.system.at.gradient)
    primal = dual = 0.0
    for i in range(len(it.levels)):
        it.move[i] = system.solution[i] if i < n else (system.solution[i] - it.slope[i]) / system.stiffness[i]
        if system.stiffness[i] == np.inf:
            it.move[i] = 0.0
        for side in range(2):
            if it.multipliers[i, side]:
                primal = max(primal, (2 * side - 1) * it.move[i] / it.gaps[i, side])
                dual = max(dual, -_multiplier_move(it, i, side) / it.multipliers[i, side])
    reach = max(0.99, 1 - it.barrier)
    return min(1.0, reach / primal), min(1.0, reach / dual)


@step
def _barrier_change(it: Iterate, length: float) -> float:
    change, product = 0.0, 1.0
    for i in range(len(it.levels)):
        for side in range(2):
            if it.multipliers[i, side]:
                product *= 1 - (2 * side - 1) * length * it.move[i] / it.gaps[i, side]
                change += (2 * side - 1) * length * it.move[i] * _DAMPING
        if not 1e-100 < product < 1e100:  # One logarithm serves many factors.
            change, product = change + np.log(product), 1.0
    return -it.barrier * (change + np.log(product))


@step
def _search_line(it: Iterate, longest: float) -> float:
    """The first of `longest`, its half, … at which the rows or the barrier objective improve, or 0."""
    system, n = it.system, len(it.system.at.gradient)
    objective, before, length = system.outputs[0], 0.0, longest
    for i in range(n, len(it.levels)):
        before += abs(system.at.rows[i - n] - it.levels[i])
    for _ in range(_MAX_HALVINGS):
        for j in range(n):
            system.point[j] = it.levels[j] + length * it.move[j]
        play(system.nlp.values, system.point, system.registers, it.trial)
        breach, change = 0.0, it.trial[0] - objective + _barrier_change(it, length)
        for i in range(n, len(it.levels)):
            breach += abs(it.trial[1 + i - n] - it.levels[i] - length * it.move[i])
        repairs = before > _NOISE and breach <= (1 - _PROGRESS * length) * before
        descends = change <= -_PROGRESS * before and breach <= _MAX_GROWTH * max(1.0, before)
        settled = abs(change) <= _NOISE * max(1.0, abs(objective)) and breach <= _NOISE**0.5
        if (repairs or descends or settled) and abs(change) < np.inf:
            return length
        length /= 2
    return 0.0


@step
def _advance(it: Iterate, primal: float, dual: float) -> None:
    system, n = it.system, len(it.system.at.gradient)
    for i in range(len(it.levels)):
        for side in range(2):
            if it.multipliers[i, side]:
                multiplier = it.multipliers[i, side] + dual * _multiplier_move(it, i, side)
                it.gaps[i, side] -= (2 * side - 1) * primal * it.move[i]
                central = it.barrier / it.gaps[i, side]
                it.multipliers[i, side] = min(max(multiplier, central / _DRIFT), central * _DRIFT)
        it.levels[i] += primal * it.move[i]
        if i < n and it.move[i]:
            it.levels[i] = min(max(it.levels[i], system.nlp.lower[i]), system.nlp.upper[i])
        if i < n:
            system.point[i] = it.levels[i]
        else:  # An inequality's multiplier is its slack's, which keeps a convex program's Hessian convex.
            system.point[i] = it.multipliers[i, 1] or system.point[i] + primal * system.solution[i]


@step
def solve(it: Iterate, barrier: float) -> int:
    """Solve from `system.point`, which becomes the answer, with its `outputs` and `stiffness`."""
    _start(it, barrier)
    forced = close = 0
    for _ in range(_MAX_ITERATIONS):
        error = _linearise(it)
        if error == np.inf:
            break
        while it.barrier > _LAST_BARRIER and max(error, _off_centre(it)) <= max(_CENTRED * it.barrier, _ACCEPTABLE):
            it.barrier = max(_LAST_BARRIER, min(0.2 * it.barrier, it.barrier**1.5))
        _set_system(it)
        if it.barrier == _LAST_BARRIER and error <= _ACCEPTABLE and _off_centre(it) <= _CENTRED * it.barrier:
            if error <= _POLISHED or close >= (1 if error <= _TOLERANCE else _PATIENCE):
                return OPTIMAL
            close += 1
        it.curvature = factor_convex(it.system)
        if it.curvature == np.inf:
            break
        solve_refined(it.system, 1)
        longest, dual = _longest_steps(it)
        primal = _search_line(it, longest)
        if primal == 0:
            forced += 1
        if forced > _MAX_FORCED:
            break
        _advance(it, primal or longest, dual)
    return UNKNOWN
