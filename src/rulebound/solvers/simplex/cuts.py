"""The simplex method with cuts that are added lazily.

A program's last column θ stands for a convex function of `n` of its other columns, which a pool of cuts describes. At
most `n + 1` cuts hold a vertex in place, so the program has only a few rows for them, its *slots*. A violated cut takes
over a slot that is not binding, which changes one row of the inverse and keeps the basis dual feasible.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.program import BASIC
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, add_scaled
from rulebound.solvers.simplex.branch_and_bound import (
    MAX_DEPTH,
    MAX_NODES,
    Tree,
    backtrack,
    branch,
    keep_root,
    most_fractional,
    objective,
)
from rulebound.solvers.simplex.method import NEW_BOUNDS, NEW_MATRIX, iterate, solve, tolerance_for

BLOCK = 128  # Cuts that are weighed together, in the first-level cache.
_VIOLATED = 1e-10  # Relative to θ and its unit.
_ROUNDS_PER_SLOT = 30  # More mean that the same cuts are taking turns.
_IGNORED = 1e150  # As θ, it satisfies every cut that has θ in it.


class Cuts(NamedTuple):
    """Cut `k` says `table[:n, k] · x + table[n, k] <= table[n + 1, k] · θ`, in the user's units."""

    table: np.ndarray  # [n + 2, capacity]
    size: int


class Slots(NamedTuple):
    """How cuts enter one program, whose columns `n` to `2n` are their `x` and whose last rows are the slots."""

    units: np.ndarray  # [n + 1], of x and θ.
    loaded: np.ndarray  # [slots], the turn at which each got its cut.
    point: np.ndarray  # [n], work space.
    block: np.ndarray  # [BLOCK], work space.


@step(fastmath=True)
def _most_violated(cuts: Cuts, point: np.ndarray, height: float, least: float, block: np.ndarray) -> int:
    """The cut that `(point, height)` violates most, and by more than `least`, or −1."""
    n, chosen = len(point), -1
    for start in range(0, cuts.size, BLOCK):
        stop = min(start + BLOCK, cuts.size)
        excess, intercepts, weights = block[: stop - start], cuts.table[n, start:stop], cuts.table[n + 1, start:stop]
        for k in range(len(excess)):
            excess[k] = intercepts[k] - weights[k] * height
        for j in range(n):
            add_scaled(excess, point[j], cuts.table[j, start:stop])
        above = 0
        for k in range(len(excess)):
            above += excess[k] > least
        if above:
            for k in range(len(excess)):
                if excess[k] > least:
                    least, chosen = excess[k], start + k
    return chosen


@step
def _separate(lp: Lp, basis: Basis, slots: Slots, cuts: Cuts) -> int:
    """The cut that the basis's point violates most, or −1."""
    n, column = len(slots.point), len(basis.side) - len(basis.basic) - 1
    for j in range(n):
        slots.point[j] = basis.values[n + j] * slots.units[j]
    height = basis.values[column] * slots.units[n]
    least = _VIOLATED * (abs(height) + slots.units[n])
    return _most_violated(cuts, slots.point, height if lp.cost[column] else _IGNORED, least, slots.block)


@step
def _oldest_idle_slot(basis: Basis, slots: Slots) -> tuple[int, int]:
    """A slot that is not binding, or −1, and the next turn."""
    first, chosen, turn = len(basis.side) - len(slots.loaded), -1, 0
    for slot in range(len(slots.loaded)):
        turn = max(turn, slots.loaded[slot] + 1)
        if basis.side[first + slot] == BASIC and (chosen < 0 or slots.loaded[slot] < slots.loaded[chosen]):
            chosen = slot
    return chosen, turn


@step
def _load(lp: Lp, basis: Basis, slots: Slots, slot: int, cuts: Cuts, cut: int) -> None:
    """Write a cut into a slot whose logical variable is basic, and renew that variable's row of the inverse."""
    n, m = len(slots.point), len(basis.basic)
    row, logical = m - len(slots.loaded) + slot, len(basis.side) - len(slots.loaded) + slot
    entries, height = lp.entries[lp.row_starts[row] : lp.row_starts[row + 1]], len(basis.side) - m - 1
    largest = 0.0
    for j in range(n):
        entries[j] = -cuts.table[j, cut] * slots.units[j]
        largest = max(largest, abs(entries[j]))
    entries[n] = cuts.table[n + 1, cut] * slots.units[n]
    size = max(entries[n], np.sqrt(entries[n] * largest)) if entries[n] else largest if largest else 1.0
    activity = 0.0
    for j in range(n + 1):
        entries[j] /= size
        activity += entries[j] * basis.values[n + j if j < n else height]
    lp.lower[logical], basis.values[logical] = cuts.table[n, cut] / size, activity

    own = 0
    while basis.basic[own] != logical:
        own += 1
    for i in range(m):
        basis.inverse[i, own] = 0.0
    basis.inverse[row, own] = -1.0
    for position in range(m):
        j = int(basis.basic[position])
        if j == height or n <= j < 2 * n:
            entry = entries[n if j == height else j - n]
            for i in range(m):
                basis.inverse[i, own] += entry * basis.inverse[i, position]
    basis.age[0] += 1


@step
def solve_with_cuts(lp: Lp, basis: Basis, scratch: Scratch, changed: int, slots: Slots, cuts: Cuts) -> int:
    """As `solve`, with all of `cuts` in force; but UNBOUNDED may only mean that the slots lack some of them."""
    status, last = solve(lp, basis, scratch, changed), -1
    is_checked, dual_zero = True, -1.0
    for _ in range(_ROUNDS_PER_SLOT * len(slots.loaded)):
        if status != OPTIMAL:
            return status
        cut = _separate(lp, basis, slots, cuts)
        if cut < 0 or cut == last:  # The second is violated within the simplex's own tolerance.
            if is_checked:
                return OPTIMAL
            age = basis.age[0]
            status, is_checked = solve(lp, basis, scratch, NEW_BOUNDS), True
            if status == OPTIMAL and basis.age[0] == age:
                return OPTIMAL
            continue
        slot, turn = _oldest_idle_slot(basis, slots)
        if slot < 0:
            break
        _load(lp, basis, slots, slot, cuts, cut)
        slots.loaded[slot], last = turn, cut
        # The checks of `solve` cost more than the pivot or two that a cut takes, so they wait for the last one.
        dual_zero = tolerance_for(lp.cost, 0.0) if dual_zero < 0 else dual_zero
        is_checked = iterate(lp, basis, scratch, (lp.lower, lp.upper), dual_zero, 0.0) != OPTIMAL
        if is_checked:
            status = solve(lp, basis, scratch, NEW_MATRIX)
    return UNKNOWN


@step
def search_with_cuts(
    lp: Lp, basis: Basis, scratch: Scratch, tree: Tree, slots: Slots, cuts: Cuts, best: np.ndarray
) -> tuple[int, float]:
    """From the relaxation's optimal basis: the integer optimum, and in `best` its first columns. Then `release`."""
    keep_root(lp, tree)
    least, depth, status = np.inf, 0, OPTIMAL
    for _ in range(MAX_NODES):
        cost, round_off = objective(lp, basis)
        j = -1
        if status == OPTIMAL and cost < least - round_off:
            j = most_fractional(lp, basis, tree)
            if j < 0:
                least = cost
                for k in range(len(best)):
                    best[k] = basis.values[k]
        if j < 0:
            depth = backtrack(lp, tree, depth)
            if depth == 0:
                return OPTIMAL if least < np.inf else INFEASIBLE, least
        elif depth < MAX_DEPTH:
            branch(lp, tree, depth, j, basis.values[j])
            depth += 1
        else:
            break
        status = solve_with_cuts(lp, basis, scratch, NEW_BOUNDS, slots, cuts)
        if status != OPTIMAL and status != INFEASIBLE:
            break
    return UNKNOWN, least
