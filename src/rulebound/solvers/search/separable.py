"""Which of a model's rules a Lagrangian bound can use. Besides linear rows and domains, there are three kinds:

- a row that sums `abs` or `maximum` terms of single variables, each a *kink*;
- a *counter*, a counting rule whose conditions are intervals of single variables;
- a *mode rule*, a choice among boxes over variables that no other such rule has, as for a unit with several outputs.
"""

from typing import NamedTuple

import numpy as np

from rulebound.programs.table import Table
from rulebound.programs.tree import RuleTree

MAX_MULTIPLIERS = 32  # The bound's cost grows steeply with their number. Further rows are left out, which weakens it.
MAX_COUNTERS = 16
CONDITIONS = 2  # On one variable; `exactly` needs two.
ALL_CONDITIONS = 2**CONDITIONS - 1
_MIN_COUNTED = 5  # A rule with fewer children is quicker to branch on.


class Separable(NamedTuple):
    """The structure that separates once its rows are dualised. Variables are in the plan's order."""

    row: np.ndarray  # Flags.
    is_counter: np.ndarray  # Flags for nodes.
    condition: np.ndarray  # [variable, k]: a child of a counter, or -1.
    kink: np.ndarray  # [variable]: a row with a maximum of this variable, and its first piece; or -1.
    is_mode_rule: np.ndarray  # Flags for nodes.
    mode_rule: np.ndarray  # [variable]: its mode rule, or -1.
    member_start: np.ndarray  # Node v, if a mode rule, has the variables member[member_start[v]:member_start[v + 1]].
    member: np.ndarray


def find_separable(table: Table, tree: RuleTree, roots: list[int], position: np.ndarray) -> Separable:
    """`position` maps outputs to the plan's order."""
    found = Separable(
        row=table.stop == np.arange(table.num_rows) + 1,
        is_counter=np.zeros(len(tree.need), np.int8),
        condition=np.full((len(position), CONDITIONS), -1),
        kink=np.full((len(position), 2), -1),
        is_mode_rule=np.zeros(len(tree.need), np.int8),
        mode_rule=np.full(len(position), -1),
        member_start=np.empty(0),
        member=np.empty(0),
    )
    for root in roots:
        for row in tree.row[tree.row_start[root] : tree.row_start[root + 1]]:
            if not found.row[row]:
                _claim_kinks(table, row, position, found)
        rules = [node for node in range(root + 1, tree.end[root]) if tree.parent[node] == root]
        counters = 0
        for rule in rules:
            if counters < MAX_COUNTERS and _MIN_COUNTED <= tree.width[rule] == tree.end[rule] - rule - 1:
                counters += _claim_conditions(table, tree, rule, position, found)
        for rule in rules:
            if tree.need[rule] == 1 and tree.width[rule] == tree.end[rule] - rule - 1 and not found.is_counter[rule]:
                _claim_modes(table, tree, rule, position, found)
    member = np.argsort(found.mode_rule, kind="stable")
    return found._replace(
        member_start=found.mode_rule[member].searchsorted(np.arange(len(tree.need) + 1)), member=member
    )


def _claim_modes(table: Table, tree: RuleTree, rule: int, position: np.ndarray, found: Separable) -> None:
    rows = tree.row[tree.row_start[rule] : tree.row_start[tree.end[rule]]]
    if any(table.start[row + 1] > table.start[row] + 1 or table.stop[row] > row + 1 for row in rows):
        return
    if tree.need[rule + 1 : tree.end[rule]].any():
        return
    variables = position[[output for row in rows for output in table.columns_of(row)]]
    if (found.mode_rule[variables] < 0).all() and (found.condition[variables] < 0).all():
        found.mode_rule[variables], found.is_mode_rule[rule] = rule, True


def _claim_kinks(table: Table, row: int, position: np.ndarray, found: Separable) -> None:
    firsts = [pieces[0] for pieces in table.maxima(row) if len(pieces) == 2]
    if row + 1 + 2 * len(firsts) != table.stop[row]:
        return
    supports = [set(table.columns_of(piece) + table.columns_of(piece + 1)) for piece in firsts]
    if all(len(support) == 1 for support in supports):
        variables = position[[support.pop() for support in supports]]
        if len(set(variables)) == len(variables) and (found.kink[variables, 0] < 0).all():
            found.kink[variables, 0], found.kink[variables, 1], found.row[row] = row, firsts, True


def _claim_conditions(table: Table, tree: RuleTree, rule: int, position: np.ndarray, found: Separable) -> bool:
    condition = found.condition.copy()
    for child in range(rule + 1, tree.end[rule]):
        rows = tree.row[tree.row_start[child] : tree.row_start[child + 1]]
        support = {column for row in rows for column in table.columns_of(row)}
        if len(support) != 1 or tree.need[child] or (table.stop[rows] > rows + 1).any():
            return False
        slots = condition[position[support.pop()]]
        if slots[-1] >= 0:
            return False
        slots[np.argmin(slots)] = child
    found.condition[:], found.is_counter[rule] = condition, True
    return True
