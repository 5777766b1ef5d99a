"""Depth-first branch and bound on the dual simplex, for programs with a few integer variables.

A node only moves bounds, so it costs a few pivots, where a library takes milliseconds to set up one search. There are
no cuts: a program that needs many nodes is UNKNOWN, and belongs with a library solver.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, expel_fixed
from rulebound.solvers.simplex.method import NEW_BOUNDS, NEW_COSTS, solve
from rulebound.solvers.simplex.switches import Switches, broken_switch, move_limits

MAX_NODES = 2000  # About as long as HiGHS takes for a small program of the same size.
MAX_DEPTH = 256
_WHOLE = 1e-9  # The simplex's own tolerance.
_LEAK = 1e-11  # What is left of a whole number may move a row by no more than this, which is below any margin.
_GAP = 1e-11  # Relative to the cost's terms: a node that promises no more than this is pruned.


class Tree(NamedTuple):
    """The integer variables, and one thread's work space for the path from the root to the current node."""

    integers: np.ndarray  # [q]
    best: np.ndarray  # [q], their values in the best solution so far.
    root: np.ndarray  # [q, 2], their bounds before the search.
    branched: np.ndarray  # [MAX_DEPTH], the variable that each level splits.
    before: np.ndarray  # [MAX_DEPTH, 2], its bounds before the split.
    sibling: np.ndarray  # [MAX_DEPTH, 2], its bounds in the other child, or NaN once that has been entered.


@step
def objective(lp: Lp, basis: Basis) -> tuple[float, float]:
    """The cost, and how much of it may be round-off."""
    total = size = 0.0
    for j in range(len(lp.cost)):
        total += lp.cost[j] * basis.values[j]
        size += abs(lp.cost[j] * basis.values[j])
    return total, _GAP * size


@step
def most_fractional(lp: Lp, basis: Basis, tree: Tree) -> int:
    """The integer variable that is furthest from a whole number, or −1."""
    furthest, chosen = _WHOLE, -1
    for j in tree.integers:
        value = min(max(basis.values[j], lp.lower[j]), lp.upper[j])
        if abs(value - np.rint(value)) > furthest:
            furthest, chosen = abs(value - np.rint(value)), j
    return chosen


@step
def _leaking(lp: Lp, basis: Basis, tree: Tree) -> int:
    """A nearly whole variable whose last digits a large coefficient makes count, or −1."""
    for j in tree.integers:
        rest = abs(basis.values[j] - np.rint(basis.values[j]))
        if rest:
            for e in range(lp.column_starts[j], lp.column_starts[j + 1]):
                if rest * abs(lp.entries[lp.column_entries[e]]) > _LEAK:
                    return j
    return -1


@step
def _split_point(lp: Lp, basis: Basis, j: int) -> float:
    """Where to split a variable that is not fixed, so that both children are smaller even if its value is whole."""
    return min(max(basis.values[j], lp.lower[j] + 0.25), lp.upper[j] - 0.25)


@step
def branch(lp: Lp, tree: Tree, depth: int, j: int, value: float) -> None:
    """Enter the child that is nearer to `value`, and note the other."""
    tree.branched[depth] = j
    tree.before[depth, 0] = tree.sibling[depth, 0] = lp.lower[j]
    tree.before[depth, 1] = tree.sibling[depth, 1] = lp.upper[j]
    below = np.floor(value)
    if value - below < 0.5:
        lp.upper[j], tree.sibling[depth, 0] = below, below + 1
    else:
        lp.lower[j], tree.sibling[depth, 1] = below + 1, below


@step
def backtrack(lp: Lp, tree: Tree, depth: int) -> int:
    """Enter the deepest child that is still open, and return its depth, or 0 if there is none."""
    for level in range(depth - 1, -1, -1):
        j = tree.branched[level]
        if not np.isnan(tree.sibling[level, 0]):
            lp.lower[j], lp.upper[j] = tree.sibling[level, 0], tree.sibling[level, 1]
            tree.sibling[level, 0] = np.nan
            return level + 1
        lp.lower[j], lp.upper[j] = tree.before[level, 0], tree.before[level, 1]
    return 0


@step
def _fix_best(lp: Lp, basis: Basis, scratch: Scratch, tree: Tree, switches: Switches, best: float) -> int:
    """Solve with the best integers fixed and nonbasic, so that they are exact and the basis gives derivatives."""
    for k, j in enumerate(tree.integers):
        lp.lower[j] = lp.upper[j] = tree.best[k]
    move_limits(lp, switches)
    expel_fixed(lp, basis, scratch)
    if solve(lp, basis, scratch, NEW_COSTS) != OPTIMAL:
        return UNKNOWN
    cost, round_off = objective(lp, basis)
    # A large coefficient can make much of an integer's last digits.
    return OPTIMAL if cost <= best + 1000 * round_off + _WHOLE else UNKNOWN


@step
def search(lp: Lp, basis: Basis, scratch: Scratch, tree: Tree, switches: Switches) -> int:
    """From the relaxation's optimal basis, find the integer optimum. Call `release` before the next program."""
    keep_root(lp, tree)
    best, depth, status, is_exact = np.inf, 0, OPTIMAL, False
    for _ in range(MAX_NODES):
        cost, round_off = objective(lp, basis)
        j = -1
        if status == OPTIMAL and cost < best - round_off:
            j = most_fractional(lp, basis, tree)
            if j < 0:
                j = broken_switch(lp, basis, switches)
            if j < 0:
                j = _leaking(lp, basis, tree)
            if j >= 0 and lp.lower[j] == lp.upper[j]:
                if not is_exact:  # Out of the basis, a fixed variable is exactly on its bound.
                    expel_fixed(lp, basis, scratch)
                    status, is_exact = solve(lp, basis, scratch, NEW_COSTS), True
                    if status != OPTIMAL and status != INFEASIBLE:
                        break
                    continue
                j = -1
            if j < 0:
                best = cost
                for k, whole in enumerate(tree.integers):
                    tree.best[k] = np.rint(basis.values[whole]) + 0.0
        if j < 0:
            depth = backtrack(lp, tree, depth)
            if depth == 0:
                return _fix_best(lp, basis, scratch, tree, switches, best) if best < np.inf else INFEASIBLE
        elif depth < MAX_DEPTH:
            branch(lp, tree, depth, j, _split_point(lp, basis, j))
            depth += 1
        else:
            break
        move_limits(lp, switches)
        status, is_exact = solve(lp, basis, scratch, NEW_BOUNDS), False
        if status != OPTIMAL and status != INFEASIBLE:
            break
    return UNKNOWN


@step
def keep_root(lp: Lp, tree: Tree) -> None:
    """Note the integer variables' bounds, for `release`."""
    for k, j in enumerate(tree.integers):
        tree.root[k, 0], tree.root[k, 1] = lp.lower[j], lp.upper[j]


@step
def release(lp: Lp, tree: Tree) -> None:
    """Give the integer variables back the bounds that they had before `search`."""
    for k, j in enumerate(tree.integers):
        lp.lower[j], lp.upper[j] = tree.root[k, 0], tree.root[k, 1]
