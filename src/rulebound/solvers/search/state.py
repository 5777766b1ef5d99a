"""What the search has decided on the way to the current node, and how to take it back."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.tree import RuleTree
from rulebound.solvers.search.domains import LOWER, NO_ROW, UPPER, Domains, crosses, snap
from rulebound.solvers.search.face import ActiveSet
from rulebound.solvers.search.rows import Sample, is_interval

# What is decided about a node of the tree. A banned node may still hold, but does not count towards its parent.
OPEN, REQUIRED, BANNED = range(3)

# Kinds of move, after LOWER and UPPER, which set that bound of a variable.
REQUIRE, BAN, NO_MOVE = range(2, 5)

# An earlier bound of a variable with the row that set it, or (if `side` is `REQUIRE`) a node that was open.
CHANGE = np.dtype([("side", "i8"), ("index", "i8"), ("value", "f8"), ("row", "i8")])


class Move(NamedTuple):
    """One side of a branch, and a lower bound on the objective there."""

    kind: int
    subject: int  # A variable or a node.
    value: float
    bound: float


@dataclass
class NodeState:
    """One part of one sample. Its variables count from 0 here, and from `offset` in `domains`."""

    sample: Sample
    tree: RuleTree
    domains: Domains
    face: ActiveSet
    offset: int
    root: int
    num_gapped: int  # The first variables are those whose domains may have gaps.
    source: np.ndarray  # [side, variable]: the row that sets each bound.
    next_in_orbit: np.ndarray  # [side, variable]: the next variable that shares a new bound by symmetry, or -1.
    decision: np.ndarray
    missing: np.ndarray  # How many more children each node needs.
    trail: np.ndarray
    num_changes: int
    is_complete: bool  # Whether all that was left out so far was proved to be no better.
    uses_symmetry: bool = False  # Whether `next_in_orbit` is in use.
    has_sharp_rules: bool = False  # Whether some rule has a bound or an equality.


@step
def _remember(state: NodeState, side: int, index: int, value: float, row: int) -> bool:
    if state.num_changes == len(state.trail):
        state.is_complete = False
        return False
    change = state.trail[state.num_changes]
    change["side"], change["index"], change["value"], change["row"] = side, index, value, row
    state.num_changes += 1
    return True


@step
def undo(state: NodeState, num_changes: int) -> None:
    while state.num_changes > num_changes:
        state.num_changes -= 1
        change = state.trail[state.num_changes]
        side, index = change["side"], change["index"]
        if side == REQUIRE:
            state.missing[state.tree.parent[index]] += state.decision[index] == REQUIRED
            state.decision[index] = OPEN
        else:
            (state.face.upper if side == UPPER else state.face.lower)[index] = change["value"]
            state.source[side, index] = change["row"]


@step
def tighten(state: NodeState, variable: int, side: int, value: float, row: int) -> bool:
    """Bound a variable, and its orbit on that side. This and the other moves return whether a point may be left."""
    face = state.face
    bounds, opposite, sign = (face.upper, face.lower, 1) if side == UPPER else (face.lower, face.upper, -1)
    while variable >= 0 and sign * value < sign * bounds[variable]:
        if math.isinf(value):
            return False
        value, row = snap(state.domains, state.offset + variable, side, value, row)
        if crosses(sign * opposite[variable], sign * value):
            return False
        if not _remember(state, side, variable, bounds[variable], state.source[side, variable]):
            return False
        bounds[variable], state.source[side, variable] = sign * max(sign * value, sign * opposite[variable]), row
        variable = state.next_in_orbit[side, variable] if state.uses_symmetry else -1
    return True


@step
def _enforce(state: NodeState, row: int) -> bool:
    rows, face = state.sample.rows, state.face
    if is_interval(rows, row):
        variable = np.int64(rows.column[rows.start[row]])
        for side in range(2):
            if not tighten(state, variable, side, rows.high[row] if side == UPPER else rows.low[row], row):
                return False
    elif math.isfinite(rows.high[row]):
        face.enforced[face.num_enforced] = row
        face.num_enforced += 1
    return rows.high[row] > -np.inf


@step
def require(state: NodeState, top: int) -> bool:
    """Enforce a node's rows, and likewise its children if it needs them all."""
    tree, node = state.tree, top
    while node < tree.end[top]:
        if not _remember(state, REQUIRE, node, 0.0, 0):
            return False
        state.decision[node] = REQUIRED
        state.missing[tree.parent[node]] -= 1
        for k in range(tree.row_start[node], tree.row_start[node + 1]):
            if not _enforce(state, tree.row[k]):
                return False
        node = node + 1 if tree.need[node] == tree.width[node] else tree.end[node]
    return True


@step
def _require_if_forced(state: NodeState, parent: int) -> bool:
    """Require a node's open children if it needs them all."""
    tree, spare, child = state.tree, -state.missing[parent], parent + 1
    while child < tree.end[parent] and spare <= 0:
        spare, child = spare + (state.decision[child] == OPEN), tree.end[child]
    child = parent + 1
    while child < tree.end[parent] and spare == 0:
        if state.decision[child] == OPEN and not require(state, child):
            return False
        child = tree.end[child]
    return spare >= 0


@step
def ban(state: NodeState, node: int) -> bool:
    """Leave the points where `node` holds to another branch. If it is one bound, the opposite bound says so."""
    tree, rows = state.tree, state.sample.rows
    if not _remember(state, REQUIRE, node, 0.0, 0):
        return False
    state.decision[node] = BANNED
    if not _require_if_forced(state, tree.parent[node]):
        return False
    if tree.need[node] or tree.row_start[node + 1] - tree.row_start[node] != 1:
        return True
    row = tree.row[tree.row_start[node]]
    if not is_interval(rows, row) or math.isfinite(rows.low[row]) == math.isfinite(rows.high[row]):
        return True
    side, value = (LOWER, rows.high[row]) if math.isfinite(rows.high[row]) else (UPPER, rows.low[row])
    return tighten(state, np.int64(rows.column[rows.start[row]]), side, value, NO_ROW)


@step
def play(state: NodeState, move: Move) -> bool:
    """Make a move. Reduced-cost fixing may have decided its node since the move was chosen."""
    if move.kind <= UPPER:
        return tighten(state, move.subject, move.kind, move.value, NO_ROW)
    if state.decision[move.subject] != OPEN:
        return (state.decision[move.subject] == REQUIRED) == (move.kind == REQUIRE)
    return require(state, move.subject) if move.kind == REQUIRE else ban(state, move.subject)
