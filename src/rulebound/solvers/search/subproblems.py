"""With a multiplier on each row that couples variables, the problem falls apart into one easy choice a variable.

Counting a condition earns its counter's multiplier. The variables of a mode rule choose one of its boxes together.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.domains import crosses, neighbours
from rulebound.solvers.search.face import cost
from rulebound.solvers.search.rows import add_to, is_interval
from rulebound.solvers.search.separable import ALL_CONDITIONS, CONDITIONS, Separable
from rulebound.solvers.search.state import BANNED, OPEN, NodeState
from rulebound.solvers.vectors import clear


class Subproblems(NamedTuple):
    """The current multipliers, as each variable of one part sees them."""

    separable: Separable
    row_multiplier: np.ndarray
    node_multiplier: np.ndarray  # What each counted condition of a counter earns.
    slope: np.ndarray  # [variable]: Σ multiplier·coefficient.
    kink: np.ndarray  # [variable]: where its maximum bends, and the slopes before and after.
    interval: np.ndarray  # [variable, k]: where a condition may be counted.
    box: np.ndarray  # Scratch: [variable, side].
    mode_cost: np.ndarray  # For each child of a mode rule, its least Lagrangian cost; for the rule, the least of those.
    mode: np.ndarray  # For each mode rule, its cheapest child.


def new_subproblems(separable: Separable, size: int) -> Subproblems:
    num_nodes = len(separable.is_counter)
    return Subproblems(
        separable=separable,
        row_multiplier=np.zeros(len(separable.row)),
        node_multiplier=np.zeros(num_nodes),
        slope=np.zeros(size),
        kink=np.zeros((size, 3)),
        interval=np.zeros((size, CONDITIONS, 2)),
        box=np.zeros((size, 2)),
        mode_cost=np.zeros(num_nodes),
        mode=np.zeros(num_nodes, np.int64),
    )


@step
def load_node(state: NodeState, subproblems: Subproblems) -> None:
    """Read the current node's kinks and conditions."""
    rows, tree = state.sample.rows, state.tree
    for i in range(state.face.basis.size):
        piece = subproblems.separable.kink[state.offset + i, 1]
        if piece >= 0:
            first = rows.value[rows.start[piece]] if is_interval(rows, piece) else 0.0
            second = rows.value[rows.start[piece + 1]] if is_interval(rows, piece + 1) else 0.0
            bend = (rows.high[piece] - rows.high[piece + 1]) / (first - second) if first != second else 0.0
            subproblems.kink[i, 0] = bend
            subproblems.kink[i, 1], subproblems.kink[i, 2] = min(first, second), max(first, second)
        for k in range(CONDITIONS):
            node = subproblems.separable.condition[state.offset + i, k]
            if node >= 0:
                low, high = -np.inf, -np.inf if state.decision[node] == BANNED else np.inf
                if state.decision[node] == OPEN:
                    for row in tree.row[tree.row_start[node] : tree.row_start[node + 1]]:
                        low, high = max(low, rows.low[row]), min(high, rows.high[row])
                subproblems.interval[i, k, 0], subproblems.interval[i, k, 1] = low, high


@step
def set_multipliers(
    state: NodeState, subproblems: Subproblems, subjects: np.ndarray, multipliers: np.ndarray, count_weight: float
) -> None:
    """Each of `subjects` is a row, or ~node for a counter."""
    clear(subproblems.slope, state.face.basis.size)
    for k in range(len(subjects)):
        if subjects[k] >= 0:
            subproblems.row_multiplier[subjects[k]] = multipliers[k]
            add_to(subproblems.slope, state.sample.rows, subjects[k], multipliers[k])
        else:
            subproblems.node_multiplier[~subjects[k]] = multipliers[k] * count_weight


@step(forceinline=True)
def _lowest_point(center: float, bend: float, jump: float, other_bend: float, other_jump: float) -> float:
    """The minimiser of `½(x − center)²` plus two terms `jump·max(x − bend, 0)`."""
    if bend > other_bend:
        bend, jump, other_bend, other_jump = other_bend, other_jump, bend, jump
    return min(center, max(bend, min(center - jump, max(other_bend, center - jump - other_jump))))


@step(forceinline=True)
def minimise_variable(
    state: NodeState, subproblems: Subproblems, i: int, lower: float, upper: float, may_count: int, must_count: int
) -> tuple[float, float, int]:
    """A variable's least Lagrangian cost in `[lower, upper]`, its place, and a bit for each condition counted."""
    face, variable, slope, bend, jump = state.face, state.offset + i, subproblems.slope[i], 0.0, 0.0
    row = subproblems.separable.kink[variable, 0]
    if row >= 0:
        multiplier, bend = subproblems.row_multiplier[row], subproblems.kink[i, 0]
        slope += multiplier * subproblems.kink[i, 1]
        jump = multiplier * (subproblems.kink[i, 2] - subproblems.kink[i, 1])
    ideal = face.target[i] - slope
    if jump or face.kink:
        ideal = _lowest_point(ideal + face.kink, bend, jump, face.target[i], 2 * face.kink)
    conditions = subproblems.separable.condition[variable]
    best = (np.inf, lower, 0)
    num_subsets = 1 if conditions[0] < 0 else 2 if conditions[1] < 0 else 4
    for counted in range(num_subsets):
        if counted & ~may_count or must_count & ~counted:
            continue
        low, high, reward = lower, upper, 0.0
        for k in range(CONDITIONS):
            if counted >> k & 1:
                low, high = max(low, subproblems.interval[i, k, 0]), min(high, subproblems.interval[i, k, 1])
                reward += subproblems.node_multiplier[state.tree.parent[conditions[k]]]
        if counted and crosses(low, high):
            continue
        below = above = min(max(ideal, low), high)
        if i < state.num_gapped and face.lower[i] < face.upper[i]:
            below, above = neighbours(state.domains, variable, below)
        for value in (below, above):
            if not (crosses(low, value) or crosses(value, high)) and abs(value) < np.inf:
                total = cost(face, i, value) + slope * value + jump * max(value - bend, 0.0) - reward
                if total <= best[0]:
                    best = (total, value, counted)
            if below == above:
                break
    return best


@step(forceinline=True)
def has_open_mode(state: NodeState, subproblems: Subproblems, i: int) -> bool:
    """Whether a variable belongs to a mode rule that is still to be decided."""
    rule = subproblems.separable.mode_rule[state.offset + i]
    return rule >= 0 and state.missing[rule] > 0


@step
def _cost_of_mode(state: NodeState, subproblems: Subproblems, child: int, point: np.ndarray) -> float:
    """The least Lagrangian cost of a mode rule's variables within one of its boxes. Writes their values to `point`."""
    tree, rows, box, total = state.tree, state.sample.rows, subproblems.box, 0.0
    start = subproblems.separable.member_start[tree.parent[child] :]
    members = subproblems.separable.member[start[0] : start[1]]
    for variable in members:
        i = variable - state.offset
        box[i, 0], box[i, 1] = state.face.lower[i], state.face.upper[i]
    for row in tree.row[tree.row_start[child] : tree.row_start[child + 1]]:
        if rows.high[row] == -np.inf:
            return np.inf
        if is_interval(rows, row):
            i = rows.column[rows.start[row]]
            box[i, 0], box[i, 1] = max(box[i, 0], rows.low[row]), min(box[i, 1], rows.high[row])
    for variable in members:
        i = variable - state.offset
        if crosses(box[i, 0], box[i, 1]):
            return np.inf
        own, point[i], _ = minimise_variable(state, subproblems, i, box[i, 0], box[i, 1], ALL_CONDITIONS, 0)
        total += own
    return total


@step
def choose_modes(state: NodeState, subproblems: Subproblems, point: np.ndarray) -> bool:
    """Put the variables of each open mode rule in its cheapest box. Returns whether each has one."""
    tree, rule = state.tree, state.root + 1
    while rule < tree.end[state.root]:
        if subproblems.separable.is_mode_rule[rule] and state.missing[rule] > 0:
            subproblems.mode_cost[rule] = np.inf
            for child in range(rule + 1, tree.end[rule]):
                own = _cost_of_mode(state, subproblems, child, point) if state.decision[child] == OPEN else np.inf
                subproblems.mode_cost[child] = own
                if own < subproblems.mode_cost[rule]:
                    subproblems.mode_cost[rule], subproblems.mode[rule] = own, child
            if subproblems.mode_cost[rule] == np.inf:
                return False
            _cost_of_mode(state, subproblems, subproblems.mode[rule], point)
        rule = tree.end[rule]
    return True
