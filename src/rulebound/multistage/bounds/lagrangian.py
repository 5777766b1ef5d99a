"""Cuts for stages with integers, whose optimum is not convex in the incoming state.

For any multipliers π, the least of `cost − π · z` over all incoming states `z` is the intercept of a valid cut with
slope π. The relaxation's slope gives the strengthened Benders cut of Zou, Ahmed and Sun (2019), and Polyak's steps
towards the integer optimum lead on from there, towards the convex envelope. At a corner of the states' box, as every
binary state is, no step undoes an earlier one, so they end at an exact cut. Where the states are in bits, what is still
missing is added at that one state, as in the cut of Laporte and Louveaux (1993).
"""

import time

import numpy as np

from rulebound.multistage.bounds.stages import StageSolver
from rulebound.programs.recourse import Functions, Tasks
from rulebound.programs.status import OPTIMAL

_TIGHT = 1e-7  # A plane within this share of the optimum's size has reached it.
_STEPS_INSIDE, _STEPS_AT_CORNER = 6, 40
_HASTE = 1.15  # At a corner too long a step does no harm, so each is longer than the one before.


def plane_heights(planes: np.ndarray, states: np.ndarray) -> np.ndarray:
    """`[B]`: each of `planes` `[B, n + 1]`, which are slopes and then an intercept, at its one of `states` `[B, n]`."""
    return np.einsum("bi,bi->b", planes[:, :-1], states) + planes[:, -1]


def tighten(
    solver: StageSolver,
    functions: Functions,
    tasks: Tasks,
    planes: np.ndarray,
    optimum: np.ndarray,
    deadline: float,
) -> list[np.ndarray]:
    """From the relaxations' `planes` `[B, n + 1]`, sets of higher ones. The last is the highest.

    `optimum` `[B]` is what they would reach at the tasks' states if they were exact.
    """
    states, n, box = tasks.lower, tasks.lower.shape[1], solver.box
    bits = solver.setting.bits
    # Steps are taken in the states' units, and leave the multipliers of bits as they are.
    moving = np.append(1 / solver.setting.units[:-1], np.zeros(bits.count))
    best, reached = planes.copy(), plane_heights(planes, states)
    tolerance = _TIGHT * np.maximum(np.abs(optimum), np.abs(reached))
    pending = np.flatnonzero(optimum - reached > tolerance)
    at_corner = ((states <= box.lower) | (states >= box.upper) | (moving == 0)).all(1)
    multipliers, length, strengthened = planes[:, :n].copy(), np.ones(len(planes)), best
    for turn in range(_STEPS_INSIDE if bits.is_exact else _STEPS_AT_CORNER):
        if not len(pending) or time.perf_counter() > deadline:
            break
        free = Tasks.within(tasks.parameters[pending], tasks.function[pending], box.lower, box.upper)
        answers = solver.solve(functions, free._replace(rewards=multipliers[pending], whole=True))
        solved = answers.status == OPTIMAL
        height = np.where(solved, answers.value + np.einsum("bi,bi->b", multipliers[pending], states[pending]), -np.inf)
        higher = height > reached[pending]
        reached[pending[higher]] = height[higher]
        best[pending[higher]] = np.column_stack([multipliers[pending], answers.value])[higher]
        if turn == 0:
            strengthened = best.copy()

        length[pending] *= np.where(at_corner[pending], _HASTE, np.where(higher | (turn == 0), 1.0, 0.5))
        away = (states[pending] - answers.incoming) * moving
        distance, shortfall = np.square(away).sum(1), optimum[pending] - height
        going = solved & (shortfall > tolerance[pending]) & (distance > _TIGHT)
        going &= at_corner[pending] | (turn + 1 < _STEPS_INSIDE)
        pending = pending[going]
        multipliers[pending] += (length[pending] * shortfall[going] / distance[going])[:, None] * away[going] * moving
    if not bits.is_exact:
        return [strengthened, best]
    return [strengthened, best, best + np.maximum(optimum - reached, 0.0)[:, None] * bits.peaks(states)]
