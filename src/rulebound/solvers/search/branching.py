"""Find the rule that a node's point breaks worst, and split the node on it.

The objective grows at least as `½‖u − point‖²` from a node's solution, so the distance to a rule bounds what obeying it
costs, and the costs of rules with no variable in common add up.
"""

from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.tree import kth_smallest, needed_child
from rulebound.solvers.search.domains import LOWER, UPPER, crosses, neighbours, prefers_below
from rulebound.solvers.search.face import excess, tolerance
from rulebound.solvers.search.rows import is_interval
from rulebound.solvers.search.state import BAN, NO_MOVE, OPEN, REQUIRE, REQUIRED, Move, NodeState, require


@dataclass
class Scan:
    """The rules and gaps that a point breaks."""

    support: np.ndarray  # For each node, a bit for each of its variables, modulo 64.
    distance: np.ndarray  # For each node, a lower bound on how far the point is from it.
    scratch: np.ndarray
    inner_scratch: np.ndarray
    broken: np.ndarray  # A node, or ~variable for a gap.
    broken_distance: np.ndarray
    num_broken: int


def new_scan(support: np.ndarray, size: int) -> Scan:
    count = len(support)
    return Scan(
        support=support,
        distance=np.zeros(count),
        scratch=np.zeros(count),
        inner_scratch=np.zeros(count),
        broken=np.zeros(count + size, np.int64),
        broken_distance=np.zeros(count + size),
        num_broken=0,
    )


@step(forceinline=True)
def _distance_to_rows(state: NodeState, node: int, point: np.ndarray) -> float:
    tree, rows, face, distance = state.tree, state.sample.rows, state.face, 0.0
    for k in range(tree.row_start[node], tree.row_start[node + 1]):
        row = tree.row[k]
        off = excess(face, rows, row, point)
        if is_interval(rows, row) and off:
            variable = rows.column[rows.start[row]]
            if crosses(rows.low[row], face.upper[variable]) or crosses(face.lower[variable], rows.high[row]):
                return np.inf
        distance = max(distance, off)
    return distance


@step(forceinline=True)
def _distance_to(state: NodeState, scan: Scan, top: int, point: np.ndarray) -> float:
    tree = state.tree
    if not tree.need[top]:
        return _distance_to_rows(state, top, point)
    for node in range(tree.end[top] - 1, top - 1, -1):
        scan.distance[node] = _distance_to_rows(state, node, point)
        if tree.need[node]:
            scan.distance[node] = max(scan.distance[node], needed_child(tree, node, scan.distance, scan.inner_scratch))
    return scan.distance[top]


@step
def _examine(state: NodeState, scan: Scan, node: int, point: np.ndarray) -> tuple[float, float, int]:
    """The distance to a required node; the distance if its nearest broken child is banned; and that child."""
    missing, num_open, num_holding, nearest = state.missing[node], 0, 0, -1
    child, least, second = node + 1, np.inf, np.inf
    while child < state.tree.end[node]:
        if state.decision[child] == OPEN:
            distance = scan.scratch[num_open] = _distance_to(state, scan, child, point)
            num_open, num_holding = num_open + 1, num_holding + (distance == 0)
            if num_holding == missing:
                return 0.0, 0.0, -1
            distance = distance or np.inf
            nearest = child if distance < least else nearest
            least, second = min(least, distance), min(second, max(least, distance))
        child = state.tree.end[child]
    if missing - num_holding == 1:
        return least, second, nearest
    return kth_smallest(scan.scratch, num_open, missing), kth_smallest(scan.scratch, num_open, missing + 1), nearest


@step
def obeys_part(state: NodeState, scan: Scan, point: np.ndarray) -> bool:
    """Whether a point of the domains obeys the part's rows and rules."""
    tree, rule = state.tree, state.root + 1
    if _distance_to_rows(state, state.root, point):
        return False
    while rule < tree.end[state.root] and not _distance_to(state, scan, rule, point):
        rule = tree.end[rule]
    return rule == tree.end[state.root]


@step
def _has_equality(state: NodeState, node: int) -> bool:
    tree, rows, found = state.tree, state.sample.rows, False
    for row in tree.row[tree.row_start[node] : tree.row_start[tree.end[node]]]:
        found = found or rows.low[row] == rows.high[row]
    return found


@step
def _require_holding(state: NodeState, scan: Scan, node: int, with_equality: bool) -> None:
    child = node + 1
    while state.missing[node] > 0 and child < state.tree.end[node]:
        is_next = state.decision[child] == OPEN and _has_equality(state, child) == with_equality
        if is_next and not _distance_to(state, scan, child, state.face.point):
            require(state, child)
        child = state.tree.end[child]


@step
def commit(state: NodeState, scan: Scan) -> None:
    """Require alternatives that hold at the node's point, so that the answer can be put exactly on their bounds.

    Those with an equality come last, since they confine the gradient.
    """
    tree, node, uses_symmetry = state.tree, state.root + 1, state.uses_symmetry
    state.uses_symmetry = False
    while node < tree.end[state.root]:
        if state.decision[node] == REQUIRED:
            _require_holding(state, scan, node, False)
            _require_holding(state, scan, node, True)
            node += 1
        else:
            node = tree.end[node]
    state.uses_symmetry = uses_symmetry


@step(forceinline=True)
def _note(scan: Scan, broken: int, distance: float) -> None:
    scan.broken[scan.num_broken], scan.broken_distance[scan.num_broken] = broken, distance
    scan.num_broken += 1


@step
def worst_rule(state: NodeState, scan: Scan, point: np.ndarray, skip: np.ndarray) -> tuple[float, float, int, int]:
    """`_examine` of the node that `point` is farthest from, and that node. `skip`, unless empty, flags some to pass."""
    worst, node = (0.0, 0.0, -1, -1), state.root + 1
    while node < state.tree.end[state.root]:
        if state.decision[node] != REQUIRED:
            node = state.tree.end[node]
            continue
        is_untouched = state.missing[node] == state.tree.need[node]
        if state.missing[node] > 0 and not (len(skip) and skip[node]):
            distance, other, child = _examine(state, scan, node, point)
            if distance > 0:
                _note(scan, node, distance)
            if distance > worst[0]:
                worst = (distance, other, child, node)
        node = state.tree.end[node] if is_untouched else node + 1
    return worst


@step
def _worst_gap(state: NodeState, scan: Scan) -> tuple[float, float, int, int]:
    """For the variable deepest in a gap: its distances to either edge, itself, and the bound to try first."""
    face, worst = state.face, (0.0, 0.0, -1, 0)
    for i in range(state.num_gapped):
        value = face.point[i]
        if face.lower[i] < value < face.upper[i]:
            below, above = neighbours(state.domains, state.offset + i, value)
            distance = min(value - below, above - value)
            if distance > tolerance(face, abs(value), face.leeway[i]):
                _note(scan, ~i, distance)
                if distance > worst[0]:
                    side = UPPER if prefers_below(state.domains, state.offset + i, value, below, above) else LOWER
                    worst = (distance, max(value - below, above - value), i, side)
    return worst


@step
def _cost_of_others(scan: Scan, chosen: int) -> float:
    """Twice the least cost of those broken rules that share no variable with `chosen` or with each other."""
    in_rules = scan.support[chosen] if chosen >= 0 else 0
    in_any, total = in_rules if chosen >= 0 else 1 << (~chosen & 63), 0.0
    for k in range(scan.num_broken):
        broken = scan.broken[k]
        support = scan.support[broken] if broken >= 0 else 1 << (~broken & 63)
        if broken != chosen and not support & (in_any if broken >= 0 else in_rules):
            total += scan.broken_distance[k] ** 2
            in_any |= support
            in_rules |= support if broken >= 0 else 0
    return total


@step
def choose(state: NodeState, scan: Scan) -> tuple[Move, Move]:
    """The two sides of the next branch, nearer first; their kind is `NO_MOVE` if the point obeys every rule."""
    face = state.face
    scan.num_broken = 0
    gap, wider, variable, side = _worst_gap(state, scan)
    distance, other, child, node = worst_rule(state, scan, face.point, state.decision[:0])
    if not scan.num_broken:
        return Move(NO_MOVE, 0, 0.0, face.value), Move(NO_MOVE, 0, 0.0, np.inf)
    base = face.value + 0.5 * _cost_of_others(scan, ~variable if gap >= distance else node)
    if gap >= distance:
        value = face.point[variable]
        return Move(side, variable, value, base + 0.5 * gap**2), Move(1 - side, variable, value, base + 0.5 * wider**2)
    return Move(REQUIRE, child, 0.0, base + 0.5 * distance**2), Move(BAN, child, 0.0, base + 0.5 * other**2)
