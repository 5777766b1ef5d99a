"""A node's Lagrangian bound: the most, over all multipliers, that the `subproblems` can cost.

It sees the gaps and counting rules that the node's own solve relaxes. The bound is concave in the multipliers, with
corners, and is maximised by the level method (Lemaréchal, Nemirovskii and Nesterov, "New variants of bundle methods",
1995): move to the nearest multipliers at which every tangent found so far reaches a chosen level. That is itself a
projection, so `active_set` solves it.
"""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.active_set import SOLVED, solve
from rulebound.solvers.search.face import ActiveSet, cost, new_face, reset
from rulebound.solvers.search.rows import Rows, activity
from rulebound.solvers.search.separable import ALL_CONDITIONS, CONDITIONS, MAX_MULTIPLIERS, Separable
from rulebound.solvers.search.state import NodeState
from rulebound.solvers.search.subproblems import (
    Subproblems,
    choose_modes,
    load_node,
    minimise_variable,
    new_subproblems,
    set_multipliers,
)
from rulebound.solvers.vectors import add_scaled, clear, copy, dot

_TANGENTS, _TANGENTS_PER_MULTIPLIER = 16, 12
_PRECISION = 0.02  # Stop when the bound is known to within this share of its distance from the cutoff.
_BLIND_PRECISION = 1e-4  # Or, with no cutoff yet, of its size.
_ROUNDING = 1e-15  # Of each dualised row's terms, taken off the bound so that large multipliers leave it valid.
_HEADROOM = 1e-6  # Of the dearest point's cost. A bound that only rounding lifts above that proves nothing.


@dataclass
class LagrangianDual:
    subproblems: Subproblems
    subject: np.ndarray  # What each multiplier is on: a row, or ~node for a counter.
    count: int
    count_weight: float  # A length that puts a counter's excess on the scale of a row's.
    multipliers: np.ndarray  # The best so far; the next node starts from them.
    trial: np.ndarray
    floor: np.ndarray  # Each multiplier is at least this, and at most `cap`.
    cap: np.ndarray
    point: np.ndarray  # Each variable's cheapest choice at the last multipliers: where,
    cost: np.ndarray  # its Lagrangian cost,
    counted: np.ndarray  # and its conditions.
    face: ActiveSet  # Its variables are changes of the multipliers, and its rows the tangents.
    tangents: Rows
    intercept: np.ndarray
    steepness: np.ndarray


def new_dual(separable: Separable, size: int, allowance: np.ndarray, most: int = MAX_MULTIPLIERS) -> LagrangianDual:
    """`most` limits the number of multipliers, and with it the memory."""
    count = _TANGENTS + _TANGENTS_PER_MULTIPLIER * most + 1
    tangents = Rows(
        start=np.zeros(count + 1, np.int64),
        column=np.zeros(count * most, np.uint32),
        sense=np.zeros(count, np.int8),
        stop=np.arange(count) + 1,
        value=np.zeros(count * most),
        low=np.full(count, -np.inf),
        high=np.zeros(count),
        leeway=np.full(count, np.inf),
        run=np.full(count, -1),
    )
    face = new_face(most, most, count, allowance)
    face.enforced[:] = np.arange(count)
    return LagrangianDual(
        subproblems=new_subproblems(separable, size),
        subject=np.zeros(most, np.int64),
        count=0,
        count_weight=0.0,
        multipliers=np.zeros(most),
        trial=np.zeros(most),
        floor=np.zeros(most),
        cap=np.zeros(most),
        point=np.zeros(size),
        cost=np.zeros(size),
        counted=np.zeros(size, np.int64),
        face=face,
        tangents=tangents,
        intercept=np.zeros(count),
        steepness=np.zeros(count),
    )


@step
def _multiplier_of(dual: LagrangianDual, subject: int) -> int:
    """The position of a subject's multiplier, which is added if it is new; -1 if there is no room."""
    for k in range(dual.count):
        if dual.subject[k] == subject:
            return k
    if dual.count == len(dual.subject):
        return -1
    dual.subject[dual.count], dual.multipliers[dual.count] = subject, 0.0
    dual.count += 1
    return dual.count - 1


@step
def begin(state: NodeState, dual: LagrangianDual) -> None:
    """Start a part with multipliers on its counters alone."""
    dual.count, dual.count_weight = 0, 0.0
    for i in range(state.face.basis.size):
        row = dual.subproblems.separable.kink[state.offset + i, 0]
        if row >= 0:
            dual.subproblems.row_multiplier[row] = 0.0
    for node in range(state.root, state.tree.end[state.root]):
        if dual.subproblems.separable.is_counter[node]:
            _multiplier_of(dual, ~node)


@step
def adopt_rows(state: NodeState, dual: LagrangianDual) -> None:
    """Dualise the rows that are active at this node from now on, starting from the root's own multipliers."""
    face, rows, is_root = state.face, state.sample.rows, dual.count_weight == 0
    for j in range(face.basis.rank):
        row = int(face.row[j])
        k = _multiplier_of(dual, row) if dual.subproblems.separable.row[row] else -1
        if k >= 0 and is_root:
            is_reversed = rows.low[row] > -np.inf and activity(rows, row, face.basis.normals[j])[0] < 0
            dual.multipliers[k] += -face.multiplier[j] if is_reversed else face.multiplier[j]


@step
def _limit_multipliers(state: NodeState, dual: LagrangianDual) -> None:
    """An inequality's multiplier is not negative, and a row that this node does not enforce has none."""
    face = state.face
    for k in range(dual.count):
        subject = dual.subject[k]
        dual.floor[k], dual.cap[k] = 0.0, np.inf if subject < 0 else 0.0
        for row in face.enforced[: face.num_enforced]:
            if row == subject:
                dual.floor[k], dual.cap[k] = -np.inf if state.sample.rows.low[row] > -np.inf else 0.0, np.inf
        dual.multipliers[k] = min(max(dual.multipliers[k], dual.floor[k]), dual.cap[k])


@step
def _evaluate(state: NodeState, dual: LagrangianDual, multipliers: np.ndarray) -> float:
    """The bound at `multipliers`. Leaves each variable's choice in `dual`, and a subgradient in its face's `normal`."""
    face, subproblems, slope, value = state.face, dual.subproblems, dual.face.normal, 0.0
    set_multipliers(state, subproblems, dual.subject[: dual.count], multipliers, dual.count_weight)
    clear(slope, dual.count)
    face.work += 10 * face.basis.size
    for i in range(face.basis.size):
        choice = minimise_variable(state, subproblems, i, face.lower[i], face.upper[i], ALL_CONDITIONS, 0)
        dual.cost[i], dual.point[i], dual.counted[i] = choice
        for k in range(CONDITIONS):
            if choice[2] >> k & 1:
                counter = state.tree.parent[subproblems.separable.condition[state.offset + i, k]]
                slope[_multiplier_of(dual, ~counter)] -= 1
    if not choose_modes(state, subproblems, dual.point):
        return np.inf
    for i in range(face.basis.size):
        value += cost(face, i, dual.point[i])
    for k in range(dual.count):
        subject = dual.subject[k]
        if subject < 0:
            slope[k] = dual.count_weight * (slope[k] + state.tree.need[~subject])
            size = dual.count_weight * state.tree.width[~subject]
        else:
            left, size = activity(state.sample.rows, subject, dual.point)
            slope[k] = left - (state.sample.rows.low if multipliers[k] < 0 else state.sample.rows.high)[subject]
        value += multipliers[k] * slope[k] - _ROUNDING * abs(multipliers[k]) * size
    return value


@step
def _add_tangent(dual: LagrangianDual, multipliers: np.ndarray, value: float) -> None:
    tangents, slope, count, j = dual.tangents, dual.face.normal, dual.count, dual.face.num_enforced
    dual.steepness[j] = math.sqrt(dot(slope, slope, count)) or 1.0
    dual.intercept[j] = value - dot(slope, multipliers, count)
    tangents.start[j + 1] = (j + 1) * count
    for k in range(count):
        tangents.column[j * count + k], tangents.value[j * count + k] = k, -slope[k] / dual.steepness[j]
    dual.face.num_enforced += 1


@step
def _find_trial(dual: LagrangianDual, level: float) -> bool:
    """Set `trial` to the nearest multipliers at which every tangent reaches `level`, if there are any."""
    face, tangents, count = dual.face, dual.tangents, dual.count
    for k in range(count):
        face.lower[k], face.upper[k] = dual.floor[k] - dual.multipliers[k], dual.cap[k] - dual.multipliers[k]
    for j in range(face.num_enforced):
        here = dot(tangents.value[j * count :], dual.multipliers, count)
        tangents.high[j] = (dual.intercept[j] - level) / dual.steepness[j] - here
    face.work = 0
    reset(face)
    if solve(face, tangents, np.inf) != SOLVED:
        return False
    copy(dual.trial, dual.multipliers, count)
    add_scaled(dual.trial, 1.0, face.point, count)
    for k in range(count):
        dual.trial[k] = min(max(dual.trial[k], dual.floor[k]), dual.cap[k])
    return True


@step
def _dearest_point(face: ActiveSet) -> float:
    """More than any point of the box costs: a bound above it proves that the node has no point."""
    total = 0.0
    for i in range(face.basis.size):
        if face.upper[i] - face.lower[i] == np.inf:
            return np.inf
        total += max(cost(face, i, face.lower[i]), cost(face, i, face.upper[i]))
    return total + _HEADROOM * (abs(total) + face.length**2)


@step
def maximise(state: NodeState, dual: LagrangianDual, cutoff: float, margin: float, lift: float) -> float:
    """The node's bound, or infinity once it reaches `cutoff`. Leaves `dual` at the best multipliers.

    It aims `margin` above the cutoff, since the method nears its level from below. `lift` is what the node's broken
    rules are known to cost at least, which sets the scale.
    """
    dual.count_weight = dual.count_weight or math.sqrt(2 * lift) / state.face.basis.size or 1.0
    dual.face.basis.size, dual.face.num_enforced = dual.count, 0
    load_node(state, dual.subproblems)
    _limit_multipliers(state, dual)
    best = value = _evaluate(state, dual, dual.multipliers)
    _add_tangent(dual, dual.multipliers, best)
    is_blind, ceiling = cutoff == np.inf, np.inf
    goal = _dearest_point(state.face) if is_blind else cutoff
    reach = lift + max(state.face.value - best, 0.0) if is_blind else goal + margin - best
    budget = _TANGENTS + _TANGENTS_PER_MULTIPLIER * dual.count
    for _ in range(3 * budget):
        wanted = _BLIND_PRECISION * (abs(best) + lift) if is_blind else _PRECISION * (goal - best)
        if best >= goal or ceiling - best <= wanted or dual.face.num_enforced > budget:
            break
        if not _find_trial(dual, best + reach):
            ceiling, reach = best + reach, 0.5 * reach
            continue
        value = _evaluate(state, dual, dual.trial)
        _add_tangent(dual, dual.trial, value)
        if value > best:
            best = value
            copy(dual.multipliers, dual.trial, dual.count)
            if ceiling < np.inf:
                reach = 0.5 * (ceiling - best)
            elif is_blind:
                reach *= 2
            else:
                reach = goal + margin - best
    if best >= goal:
        return np.inf
    return best if value == best else _evaluate(state, dual, dual.multipliers)
