"""Depth-first branch and bound over one part of one sample."""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.structs import Flag
from rulebound.solvers.search.active_set import SOLVED, STALLED, solve
from rulebound.solvers.search.answer import SampleAnswer, record_part
from rulebound.solvers.search.branching import Scan, choose, commit, worst_rule
from rulebound.solvers.search.face import reset, transfer
from rulebound.solvers.search.fixing import fingerprint, fix_by_reduced_cost, guess
from rulebound.solvers.search.lagrangian import LagrangianDual, adopt_rows, maximise
from rulebound.solvers.search.proofs import proves_optimal
from rulebound.solvers.search.state import BAN, NO_MOVE, REQUIRE, Move, NodeState, play, undo

# A point counts as nearer only if it gains this share of the distance, or of its own length if that is less.
_OPTIMALITY_GAP = 1e-10
_ROUNDING = 4e-15

# A move that is still to be searched, and how to return to its parent. A `snapshot` of -1 means solving afresh.
PENDING = np.dtype(
    [
        *[(name, "i8") for name in ("kind", "subject", "num_changes", "num_enforced", "snapshot", "store_used")],
        *[(name, "f8") for name in ("value", "bound")],
    ]
)


@dataclass
class Search:
    state: NodeState
    scan: Scan
    dual: LagrangianDual
    stack: np.ndarray
    store: np.ndarray  # Snapshots of the pending moves' parents, for as many as fit.
    max_work: np.ndarray  # [1], for one sample. A search that has no point by then may take as much again.
    max_gap: float  # A node must promise this share of the distance.
    has_extras: Flag  # Whether long and strict rows, maxima, L1 and Lagrangian bounds are compiled in: half the code.
    first_work: int = 0  # The count when this sample began.
    best: float = math.inf  # The objective at the best point so far,
    lowest: float = math.inf  # the least bound of any node that was given up,
    node_bound: float = 0.0  # and a bound for the current node.
    depth: int = 0
    store_used: int = 0
    num_nodes: int = 0
    cutoff: float = math.inf  # A node is worth searching only if its bound is below this,
    margin: float = 0.0  # which is this far below the best point so far.
    is_dualised: bool = False  # Whether nodes get a Lagrangian bound.
    is_guessing: bool = False  # A guess is followed straight down; the moves pending above it cover the rest.
    last_guess: float = math.nan
    pause: int = 0  # Where multipliers bound no better than the plain way, they rest for this many nodes, doubling.
    next_dualised: int = 0
    is_doubtful: bool = False  # Whether some node was lost to rounding, or the best one failed its proof.


@step
def _accept(search: Search, answer: SampleAnswer) -> None:
    face = search.state.face
    squared = moved = 0.0  # A variable at its origin adds no rounding to the value, however far off its target is.
    for i in range(face.basis.size):
        square = (face.point[i] - face.target[i]) ** 2
        squared += square
        moved += square if face.point[i] != face.origin[i] else 0.0
    if not proves_optimal(face, search.state.sample.rows, math.sqrt(squared)):
        search.is_doubtful = True
    distance = math.sqrt(moved)
    search.margin = distance * (_OPTIMALITY_GAP * min(distance, face.length) + _ROUNDING * face.length)
    if face.kink:  # The Euclidean term only breaks ties within a node, and is not worth a search.
        search.margin += 0.5 * moved + _OPTIMALITY_GAP * face.value + _ROUNDING * face.kink * face.length
    spared = search.max_gap * (face.value if face.kink else (1 - 0.5 * search.max_gap) * squared)
    search.best, search.cutoff = face.value, face.value - max(search.margin, spared)
    if search.state.has_sharp_rules:
        commit(search.state, search.scan)
    record_part(search.state, answer)


@step
def _postpone(search: Search, move: Move) -> None:
    state = search.state
    if move.bound >= search.cutoff or search.is_guessing:
        return
    if search.depth == len(search.stack):
        state.is_complete = False
        return
    pending = search.stack[search.depth]
    search.depth += 1
    pending["kind"], pending["subject"], pending["value"], pending["bound"] = move
    pending["num_changes"], pending["num_enforced"] = state.num_changes, state.face.num_enforced
    end = transfer(state.face, search.store, search.store_used, True)
    pending["store_used"], pending["snapshot"] = search.store_used, search.store_used if end >= 0 else -1
    search.store_used = max(search.store_used, end)


@step
def _resume(search: Search) -> bool:
    state = search.state
    search.depth -= 1
    pending = search.stack[search.depth]
    undo(state, pending["num_changes"])
    state.face.num_enforced, search.store_used = pending["num_enforced"], pending["store_used"]
    search.is_guessing, search.node_bound = False, pending["bound"]
    if pending["snapshot"] >= 0:
        transfer(state.face, search.store, pending["snapshot"], False)
    else:
        reset(state.face)
    return play(state, Move(pending["kind"], pending["subject"], pending["value"], pending["bound"]))


@step
def _branch_by_multipliers(search: Search, first: Move, second: Move) -> bool:
    """Bound the node by multipliers, and go on to a guess or a child. `first` and `second` are the plain choice."""
    state, dual, num_changes = search.state, search.dual, search.state.num_changes
    bound = maximise(state, dual, search.cutoff, 0.5 * search.margin, first.bound - state.face.value)
    if bound >= search.cutoff:
        return False
    search.node_bound = max(search.node_bound, bound)
    if bound < first.bound - search.margin:
        search.pause = 2 * search.pause + 1
        search.next_dualised = search.num_nodes + search.pause
        _postpone(search, second)
        return play(state, first)
    search.pause //= 2
    is_alive, keep, change = fix_by_reduced_cost(state, dual, bound, search.cutoff)
    if not is_alive:
        return False
    search.scan.num_broken = 0
    child = worst_rule(state, search.scan, dual.point, dual.subproblems.separable.is_counter)[2]
    if child >= 0:  # The multipliers know nothing of this rule, so no other branch would lift the bound for it.
        first, second = Move(REQUIRE, child, 0.0, bound), Move(BAN, child, 0.0, bound)
    elif keep.kind != NO_MOVE:
        first, second = keep, change
    elif state.num_changes > num_changes:
        return True
    _postpone(search, second)
    mark = fingerprint(state, dual)
    if mark == search.last_guess:
        return play(state, first)
    _postpone(search, first)
    search.last_guess, search.is_guessing = mark, True
    return guess(state, dual)


@step
def _visit(search: Search, answer: SampleAnswer) -> bool:
    """Solve the current node, and move to a child if it has one worth searching."""
    state = search.state
    search.num_nodes += 1
    state.face.work += 50 + 10 * (state.face.basis.size + state.tree.end[state.root] - state.root)
    outcome = solve(state.face, state.sample.rows, search.cutoff)
    if outcome != SOLVED:
        if outcome == STALLED:
            search.is_doubtful, search.lowest = True, min(search.lowest, search.node_bound)
        return False
    search.node_bound = max(search.node_bound, state.face.value)
    if search.has_extras and search.is_dualised:
        adopt_rows(state, search.dual)
    first, second = choose(state, search.scan)
    if first.kind == NO_MOVE:
        _accept(search, answer)
    if first.bound >= search.cutoff or first.kind == NO_MOVE:
        return False
    is_due = not search.is_guessing and search.num_nodes >= search.next_dualised
    if search.has_extras and search.is_dualised and is_due:
        return _branch_by_multipliers(search, first, second)
    _postpone(search, second)
    return play(state, first)


@step
def _give_up(search: Search, is_alive: bool) -> None:
    """Note the least bound of all that is still open. Of nodes that found no room, nothing is known."""
    if not search.state.is_complete:
        search.lowest = 0.0
    if is_alive:
        search.lowest = min(search.lowest, search.node_bound)
    for k in range(search.depth):
        search.lowest = min(search.lowest, search.stack[k]["bound"])
    search.state.is_complete = False


@step
def explore(search: Search, answer: SampleAnswer, soft_limit: int, hard_limit: int) -> None:
    """Search from the current node, keeping any earlier answer that is as good. Sets `state.is_complete`.

    A dive may run past `soft_limit` nodes, so that a small limit still tends to end with a point.
    """
    state, face = search.state, search.state.face
    search.depth, search.store_used, search.is_guessing, search.last_guess = 0, 0, False, math.nan
    state.is_complete = is_alive = True
    search.pause = search.next_dualised = 0
    search.lowest, search.node_bound = np.inf, 0.0
    reset(face)
    while True:
        while not is_alive and search.depth and search.stack[search.depth - 1]["bound"] >= search.cutoff:
            search.depth -= 1
        if not (is_alive or search.depth):
            if not state.is_complete:
                _give_up(search, False)
            return
        work = face.work - search.first_work
        is_spent = (work if search.cutoff < np.inf else work // 2) > search.max_work[0] or face.work > face.allowance[0]
        if is_spent or search.num_nodes >= (hard_limit if is_alive else soft_limit):
            _give_up(search, is_alive)
            return
        is_alive = _visit(search, answer) if is_alive else _resume(search)
