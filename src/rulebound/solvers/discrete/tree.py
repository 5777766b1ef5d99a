"""Depth-first branch and bound on the dense dual simplex, with pseudo-costs and reduced-cost fixing.

Every variable and row has finite bounds. So any duals give a bound, and a node is pruned only by one that is worked out
afresh from the matrix. The search can be paused at any pivot.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.program import AT_LOWER, BASIC
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, add_row, make_basis, price, refactor, settle
from rulebound.solvers.simplex.method import leave, place
from rulebound.solvers.vectors import copy, dot

FINISHED, PAUSED, FAILED, _PRUNED = range(10, 14)
_ZERO = 1e-9  # For values, and for costs, which are scaled to about one.
_DUAL_ZERO = 1e-12  # For reduced costs.
_WHOLE = 1e-7  # A value this near a whole number is not branched on.
_MAX_AGE = 2000  # Updates of the inverse.
_FIRST_RESTART, _RESTART_GROWTH, _RESTART_BELOW = 30, 3, 0.1  # Nodes, and a share of the tree.
_STORE_BYTES = 2**25  # Of saved bases, for one thread.

# A child that is still to be searched. `share` is its part of the whole tree, were that balanced.
_CHILD = np.dtype(
    [(name, "i8") for name in ("variable", "is_up", "num_changes")]
    + [(name, "f8") for name in ("value", "bound", "share")]
)
REPORT = np.dtype([(name, "f8") for name in ("status", "cost", "bound", "explored", "work", "nodes")])
_CHANGE = np.dtype([("variable", "i8"), ("lower", "f8"), ("upper", "f8")])


class TreeBatch(NamedTuple):
    """Each is `[B, ...]`, and as in `Tree`."""

    cost: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    offset: np.ndarray
    grain: np.ndarray


@dataclass
class Tree:
    lp: Lp
    basis: Basis
    scratch: Scratch
    saved: Basis  # Of each waiting child's parent, for as many as fit, along a further axis.
    is_whole: np.ndarray
    reduced: np.ndarray  # As worked out from the matrix.
    best: np.ndarray
    # [down or up, n + 1]: the rises of the bound, for each unit of a branch; last, for all variables,
    gains: np.ndarray
    counts: np.ndarray  # and how many were seen.
    stack: np.ndarray  # `stack[depth]` is the current node.
    trail: np.ndarray
    depth: int = 0
    num_changes: int = 0
    is_alive: bool = True
    offset: float = 0.0
    gap: float = 0.0
    grain: float = 0.0  # Two costs are equal, or differ by this much.
    best_cost: float = math.inf
    cutoff: float = math.inf
    explored: float = 0.0  # The shares of the nodes that are closed.
    num_nodes: int = 0
    next_restart: int = 0
    work: float = 0.0


def new_tree(lp: Lp, is_whole: np.ndarray) -> Tree:
    n, size = len(is_whole), len(lp.cost)
    basis, m = make_basis(size - n, n), size - n
    levels = min(n, _STORE_BYTES // (8 * m * m + 20 * size))
    return Tree(
        lp=lp,
        basis=basis,
        scratch=Scratch(np.zeros(m), np.zeros(size), np.zeros(size, np.uint32), np.zeros(0), np.zeros(0)),
        saved=Basis(*(np.empty((levels, *part.shape), part.dtype) for part in basis)),
        is_whole=is_whole,
        reduced=np.zeros(size),
        best=np.zeros(n),
        gains=np.zeros((2, n + 1)),
        counts=np.zeros((2, n + 1)),
        stack=np.zeros(2 * n + 64, _CHILD),
        trail=np.zeros(4 * n + 64, _CHANGE),
    )


@step
def _transfer(tree: Tree, level: int, is_saving: bool) -> None:
    """Save the basis, or bring it back."""
    basis, saved, m = tree.basis, tree.saved, len(tree.basis.basic)
    if level >= len(saved.age):
        return
    tree.work += 0.15 * m * m
    if is_saving:
        for i in range(m):
            copy(saved.inverse[level, i], basis.inverse[i], m)
            saved.basic[level, i] = basis.basic[i]
        for j in range(len(basis.side)):
            saved.side[level, j], saved.values[level, j] = basis.side[j], basis.values[j]
            saved.reduced[level, j] = basis.reduced[j]
        saved.age[level, 0] = basis.age[0]
    else:
        for i in range(m):
            copy(basis.inverse[i], saved.inverse[level, i], m)
            basis.basic[i] = saved.basic[level, i]
        for j in range(len(basis.side)):
            basis.side[j], basis.values[j] = saved.side[level, j], saved.values[level, j]
            basis.reduced[j] = saved.reduced[level, j]
        basis.age[0] = saved.age[level, 0]


@step(fastmath={"reassoc", "contract"})
def _steepest(tree: Tree) -> int:
    """The position of the basic variable that is furthest outside its bounds, by dual steepest edge; or −1."""
    lp, basis, m = tree.lp, tree.basis, len(tree.basis.basic)
    norms, n, num_tight = tree.scratch.column, len(tree.best), 0
    for position in range(m):
        norms[position] = basis.basic[position] >= n  # A loose row's column of the inverse is a unit vector.
    for i in range(m):
        if basis.side[n + i] != BASIC:
            column, num_tight = basis.inverse[i], num_tight + 1
            for position in range(m):
                norms[position] += column[position] * column[position]
    tree.work += 0.3 * m * num_tight + 3 * len(lp.cost) + 0.3 * len(lp.entries)
    worst, chosen = 0.0, -1
    for position in range(m):
        j = basis.basic[position]
        violation = max(lp.lower[j] - basis.values[j], basis.values[j] - lp.upper[j])
        if violation > _ZERO and violation * violation > worst * norms[position]:
            worst, chosen = violation * violation / norms[position], position
    return chosen


@step
def _proved_bound(tree: Tree) -> float:
    lp, reduced, n, bound = tree.lp, tree.reduced, len(tree.best), tree.offset
    copy(reduced, lp.cost, len(reduced))
    for i in range(len(tree.basis.basic)):
        if tree.basis.reduced[n + i] != 0.0:
            add_row(lp, i, -tree.basis.reduced[n + i], reduced)
    for j in range(len(reduced)):
        bound += min(reduced[j] * lp.lower[j], reduced[j] * lp.upper[j])
    return bound


@step
def _relax(tree: Tree, max_work: float) -> int:
    """Solve the current node's relaxation, unless its bound passes the cutoff first."""
    lp, basis, size = tree.lp, tree.basis, len(tree.lp.cost)
    for attempt in range(3):
        if attempt or basis.age[0] > _MAX_AGE:
            refactor(lp, basis, tree.scratch.column)
            price(lp, basis)
        place(basis, lp.lower, lp.upper, _DUAL_ZERO)
        settle(lp, basis, tree.scratch.column)
        tree.work += 3 * len(lp.entries) + 6 * size
        for _ in range(2 * size):
            if tree.offset + dot(lp.cost, basis.values, size) >= tree.cutoff and _proved_bound(tree) >= tree.cutoff:
                return _PRUNED
            position = _steepest(tree)
            if position < 0:
                return OPTIMAL
            if tree.work > max_work:
                return PAUSED
            status = leave(lp, basis, tree.scratch, (lp.lower, lp.upper), position, (_ZERO, _DUAL_ZERO))
            if status == INFEASIBLE:
                return _PRUNED
            if status == UNKNOWN:
                break
    return FAILED


@step
def _restrict(tree: Tree, j: int, lower: float, upper: float) -> None:
    change = tree.trail[tree.num_changes]
    change["variable"], change["lower"], change["upper"] = j, tree.lp.lower[j], tree.lp.upper[j]
    tree.num_changes += 1
    tree.lp.lower[j], tree.lp.upper[j] = lower, upper


@step
def _undo(tree: Tree, num_changes: int) -> None:
    while tree.num_changes > num_changes:
        tree.num_changes -= 1
        change = tree.trail[tree.num_changes]
        tree.lp.lower[change["variable"]], tree.lp.upper[change["variable"]] = change["lower"], change["upper"]


@step
def _enter(tree: Tree) -> None:
    """Bring the bounds to the node at `stack[depth]`."""
    lp, node = tree.lp, tree.stack[tree.depth]
    _undo(tree, node["num_changes"])
    j, below = node["variable"], np.floor(node["value"])
    _restrict(tree, j, below + 1 if node["is_up"] else lp.lower[j], lp.upper[j] if node["is_up"] else below)


@step
def _fix_by_reduced_cost(tree: Tree, room: float) -> None:
    lp = tree.lp
    for j in range(len(tree.best)):
        if abs(tree.reduced[j]) > room and tree.is_whole[j] and lp.lower[j] < lp.upper[j]:
            value = lp.lower[j] if tree.reduced[j] > 0 else lp.upper[j]
            _restrict(tree, j, value, value)


@step
def _learn(tree: Tree, bound: float) -> None:
    """Note how much the current node's branch has lifted the bound."""
    node = tree.stack[tree.depth]
    if node["variable"] >= 0 and bound < np.inf:
        move = abs(np.floor(node["value"]) + node["is_up"] - node["value"])
        for j in (node["variable"], len(tree.best)):
            tree.gains[node["is_up"], j] += max(bound - node["bound"], 0.0) / move
            tree.counts[node["is_up"], j] += 1


@step(forceinline=True)
def _pseudo_cost(tree: Tree, j: int, is_up: int) -> float:
    last = len(tree.best)
    usual = (tree.gains[is_up, last] + 1e-3) / (tree.counts[is_up, last] + 1e-3)
    return (tree.gains[is_up, j] + 0.5 * usual) / (tree.counts[is_up, j] + 0.5)


@step
def _choose(tree: Tree) -> int:
    """The fractional variable whose two branches promise the most, or −1."""
    highest, chosen = -1.0, -1
    for j in tree.basis.basic:
        if j < len(tree.best) and tree.is_whole[j]:
            part = tree.basis.values[j] - np.floor(tree.basis.values[j])
            if _WHOLE < part < 1 - _WHOLE:
                score = (part * _pseudo_cost(tree, j, 0) + 1e-6) * ((1 - part) * _pseudo_cost(tree, j, 1) + 1e-6)
                if score > highest:
                    highest, chosen = score, j
    return chosen


@step
def _accept(tree: Tree, bound: float) -> bool:
    """Keep the node's point. Returns whether it obeys the rows, and meets the node's bound."""
    lp, values, n = tree.lp, tree.basis.values, len(tree.best)
    is_sound = settle(lp, tree.basis, tree.scratch.column) < _WHOLE
    cost, size = tree.offset, 0.0
    for j in range(n):
        value = np.rint(values[j]) if tree.is_whole[j] else values[j]
        cost, size = cost + lp.cost[j] * value, size + abs(lp.cost[j] * value)
    if is_sound and cost < tree.best_cost:
        for j in range(n):
            tree.best[j] = np.rint(values[j]) if tree.is_whole[j] else values[j]
        tree.best_cost, tree.cutoff = cost, cost - max(tree.gap * abs(cost), tree.grain * (1 - 1e-6))
    return is_sound and cost - bound <= _ZERO * (1 + size)


@step
def _branch(tree: Tree, j: int, bound: float) -> None:
    share, value = 0.5 * tree.stack[tree.depth]["share"], tree.basis.values[j]
    goes_up = value - np.floor(value) > 0.3  # A variable that rises settles more rows than one that falls.
    _transfer(tree, tree.depth, True)
    for k in range(2):
        child = tree.stack[tree.depth + k]
        child["variable"], child["is_up"], child["num_changes"] = j, goes_up == (k == 1), tree.num_changes
        child["value"], child["bound"], child["share"] = value, bound, share
    tree.depth += 1
    _enter(tree)


@step
def _visit(tree: Tree, max_work: float) -> int:
    """Solve the current node. Returns OPTIMAL if the search has moved on to a child."""
    status = _relax(tree, max_work)
    if status in (PAUSED, FAILED):
        return status
    tree.num_nodes += 1
    bound = _proved_bound(tree) if status == OPTIMAL else tree.cutoff
    _learn(tree, bound)
    if bound >= tree.cutoff:
        return _PRUNED
    j = _choose(tree)
    if j < 0:
        return _PRUNED if _accept(tree, bound) else FAILED
    if tree.depth + 2 > len(tree.stack) or tree.num_changes + len(tree.best) + 2 > len(tree.trail):
        return FAILED
    _fix_by_reduced_cost(tree, tree.cutoff - bound)
    _branch(tree, j, bound)
    return OPTIMAL


@step
def _go_to_root(tree: Tree, bound: float) -> None:
    _undo(tree, 0)
    root = tree.stack[0]
    root["variable"], root["bound"], root["share"] = -1, bound, 1.0
    tree.depth, tree.explored, tree.is_alive = 0, 0.0, True


@step
def _consider_restart(tree: Tree) -> None:
    """The first branches were chosen blindly. If little of the tree is done, choose again with what has been learnt."""
    if tree.num_nodes >= tree.next_restart and tree.depth:
        tree.next_restart *= _RESTART_GROWTH
        if tree.explored < _RESTART_BELOW:
            _transfer(tree, 0, False)
            _go_to_root(tree, tree.stack[0]["bound"])


@step
def _begin(
    tree: Tree, cost: np.ndarray, lower: np.ndarray, upper: np.ndarray, offset: float, gap: float, grain: float
) -> None:
    """Load a sample. It starts from the rows' own basis, so that no answer depends on an earlier one."""
    lp, n = tree.lp, len(cost)
    for j in range(len(lower)):
        lp.cost[j], lp.lower[j], lp.upper[j] = cost[j] if j < n else 0.0, lower[j], upper[j]
        tree.basis.side[j], tree.basis.reduced[j] = AT_LOWER if j < n else BASIC, lp.cost[j]
    for j in range(n + 1):
        tree.gains[0, j] = tree.gains[1, j] = tree.counts[0, j] = tree.counts[1, j] = 0.0
    refactor(lp, tree.basis, tree.scratch.column)
    tree.num_changes = tree.num_nodes = 0
    _go_to_root(tree, -np.inf)
    tree.offset, tree.gap, tree.grain = offset, gap, grain
    tree.best_cost = tree.cutoff = np.inf
    tree.work, tree.next_restart = 0.0, _FIRST_RESTART


@step
def _explore(tree: Tree, max_work: float, max_nodes: float) -> tuple[int, float]:
    """Go on until the sample's work passes `max_work`: how that ended, and a bound. A dive may pass `max_nodes`."""
    status = PAUSED
    while tree.work <= max_work and (tree.is_alive or tree.num_nodes < max_nodes or not tree.depth):
        if not tree.is_alive:
            _consider_restart(tree)
        if not tree.is_alive:
            tree.explored += tree.stack[tree.depth]["share"]
            if not tree.depth:
                return FINISHED, tree.cutoff
            tree.depth -= 1
            if tree.stack[tree.depth]["bound"] >= tree.cutoff:
                continue
            _transfer(tree, tree.depth, False)
            _enter(tree)
            tree.is_alive = True
        visited = _visit(tree, max_work)
        if visited in (PAUSED, FAILED):
            status = visited
            break
        tree.is_alive = visited == OPTIMAL
    bound = tree.cutoff
    for level in range(tree.depth + tree.is_alive):
        bound = min(bound, tree.stack[level]["bound"] if tree.num_nodes else _proved_bound(tree))
    return status, bound


@kernel(_nrt=False)
def search(
    tree: Tree,
    batch: TreeBatch,
    limits: tuple[float, float, float],
    is_new: bool,
    points: np.ndarray,
    reports: np.ndarray,
) -> None:
    """Search each sample within `limits`: the gap, the work and the nodes. Unless `is_new`, go on with the last one."""
    gap, max_work, max_nodes = limits
    for b in range(len(points)):
        if is_new:
            _begin(tree, batch.cost[b], batch.lower[b], batch.upper[b], batch.offset[b], gap, batch.grain[b])
        status, bound = _explore(tree, max_work, max_nodes)
        copy(points[b], tree.best, len(tree.best))
        report = reports[b]
        report["status"], report["cost"], report["bound"] = status, tree.best_cost, bound
        report["explored"], report["work"], report["nodes"] = tree.explored, tree.work, tree.num_nodes
