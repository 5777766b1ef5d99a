"""Use a Lagrangian bound's reduced costs: fix choices that cost too much to change, branch, and guess an answer."""

import math

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.domains import LOWER, NO_ROW, UPPER, gap_beside
from rulebound.solvers.search.lagrangian import LagrangianDual
from rulebound.solvers.search.separable import ALL_CONDITIONS, CONDITIONS
from rulebound.solvers.search.state import BAN, NO_MOVE, OPEN, REQUIRE, Move, NodeState, play, require, tighten
from rulebound.solvers.search.subproblems import Subproblems, has_open_mode, minimise_variable

_SHUFFLE = 40503  # Scatters equally close calls, so that an orbit is split near its middle, not at one end.


@step
def _other_choice(state: NodeState, dual: LagrangianDual, i: int, option: int) -> tuple[Move, int, float]:
    """The move that keeps one aspect of a variable's choice, the kind that changes it, and the change's extra cost.

    Options `LOWER` and `UPPER` cross the gap on that side; the others count or stop counting a condition.
    """
    lower, upper, may_count, must_count = state.face.lower[i], state.face.upper[i], ALL_CONDITIONS, 0
    keep, change = Move(NO_MOVE, 0, 0.0, 0.0), NO_MOVE
    if option <= UPPER:
        middle = gap_beside(state.domains, state.offset + i, dual.point[i], option) if i < state.num_gapped else upper
        if lower < middle < upper:
            keep, change = Move(option, i, middle, 0.0), 1 - option
            lower, upper = (lower, middle) if option == LOWER else (middle, upper)
    else:
        node, bit = dual.subproblems.separable.condition[state.offset + i, option - 2], 1 << (option - 2)
        if node >= 0 and state.decision[node] == OPEN:
            if dual.counted[i] & bit:
                keep, change, may_count = Move(REQUIRE, node, 0.0, 0.0), BAN, ALL_CONDITIONS - bit
            else:
                keep, change, must_count = Move(BAN, node, 0.0, 0.0), REQUIRE, bit
    if change == NO_MOVE:
        return keep, change, 0.0
    cost, value, _ = minimise_variable(state, dual.subproblems, i, lower, upper, may_count, must_count)
    if value == dual.point[i] and cost < np.inf:  # Only not counting a condition that holds, which decides nothing.
        return keep, NO_MOVE, 0.0
    return keep, change, max(cost - dual.cost[i], 0.0)


@step
def _other_mode(state: NodeState, subproblems: Subproblems, node: int) -> tuple[Move, int, float]:
    """As `_other_choice`, for a box of a mode rule that was not the cheapest."""
    rule = state.tree.parent[node]
    if not subproblems.separable.is_mode_rule[rule] or state.missing[rule] <= 0 or state.decision[node] != OPEN:
        return Move(NO_MOVE, 0, 0.0, 0.0), NO_MOVE, 0.0
    extra = subproblems.mode_cost[node] - subproblems.mode_cost[rule]
    return Move(BAN, node, 0.0, 0.0), NO_MOVE if node == subproblems.mode[rule] else REQUIRE, extra


@step
def fix_by_reduced_cost(state: NodeState, dual: LagrangianDual, bound: float, cutoff: float) -> tuple[bool, Move, Move]:
    """Keep each choice whose change would lift `bound` to `cutoff`, and branch on the one that is cheapest to change.

    Returns whether a point may be left, and the two sides of the branch, of kind `NO_MOVE` if no choice is open.
    """
    first = second = Move(NO_MOVE, 0, 0.0, bound)
    closest, subproblems, size = (np.inf, 0), dual.subproblems, state.face.basis.size
    for subject in range(size + state.tree.end[state.root] - state.root):  # The variables, then the nodes.
        num_options = 1
        if subject < size:
            num_options = 0 if has_open_mode(state, subproblems, subject) else 2 + CONDITIONS
        for option in range(num_options):
            if subject < size:
                keep, change, extra = _other_choice(state, dual, subject, option)
            else:
                keep, change, extra = _other_mode(state, subproblems, state.root + subject - size)
            if change == NO_MOVE:
                continue
            if bound + extra >= cutoff:
                if not play(state, keep):
                    return False, first, second
            elif (extra, (subject * _SHUFFLE) & 0xFFFF) < closest:
                closest = (extra, (subject * _SHUFFLE) & 0xFFFF)
                first = Move(keep.kind, keep.subject, keep.value, bound)
                second = Move(change, keep.subject, keep.value, bound + extra)
    return True, first, second


@step
def fingerprint(state: NodeState, dual: LagrangianDual) -> float:
    """A number that differs between guesses."""
    total = 0.0
    for i in range(state.face.basis.size):
        gap = gap_beside(state.domains, state.offset + i, dual.point[i], UPPER) if i < state.num_gapped else 0.0
        rule = dual.subproblems.separable.mode_rule[state.offset + i]
        mode = dual.subproblems.mode[rule] if has_open_mode(state, dual.subproblems, i) else 0
        total += ((gap if math.isfinite(gap) else 0.0) + dual.counted[i] + mode) * (1 + ((i * _SHUFFLE) & 0xFFFF))
    return total


@step
def guess(state: NodeState, dual: LagrangianDual) -> bool:
    """Commit every variable to the mode, the interval and the conditions that it chose at the best multipliers."""
    for i in range(state.face.basis.size):
        if has_open_mode(state, dual.subproblems, i):
            mode = dual.subproblems.mode[dual.subproblems.separable.mode_rule[state.offset + i]]
            if not play(state, Move(REQUIRE, mode, 0.0, 0.0)):
                return False
        if i < state.num_gapped:
            for side in (LOWER, UPPER):
                middle = gap_beside(state.domains, state.offset + i, dual.point[i], side)
                if not tighten(state, i, side, middle, NO_ROW):
                    return False
        for k in range(CONDITIONS):
            node = dual.subproblems.separable.condition[state.offset + i, k]
            if dual.counted[i] >> k & 1 and state.decision[node] == OPEN and not require(state, node):
                return False
    return True
