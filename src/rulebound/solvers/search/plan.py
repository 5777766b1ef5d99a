"""What the search works out once for a model: its independent parts, each variable's domain, and how to bound them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.programs.components import connected
from rulebound.programs.table import BELOW, EQUAL, Table
from rulebound.programs.tree import Node, RuleTree, conjunction, flatten, offsets
from rulebound.solvers.search.domains import Clauses
from rulebound.solvers.search.rows import Units
from rulebound.solvers.search.separable import Separable, find_separable
from rulebound.solvers.search.symmetry import Families, FamilyFinder

_MAX_DOMAIN_GROWTH = 1000  # A one-variable rule stays a tree if its normal form has this many more disjuncts than rows.
_MIN_CHOICES = 4  # With fewer choices than this, plain branching is always quick.

# A part's variables are offset:offset + size in the plan's order, and its `Families` are family:family_stop.
_PART_FIELDS = ("offset", "size", "num_gapped", "rank", "root", "family", "family_stop")
_PART_FLAGS = ("may_snap", "is_dualised", "has_sharp_rules")
PART = np.dtype([(name, "i8") for name in _PART_FIELDS + _PART_FLAGS])

Clause = Sequence[Sequence[int]]


class SearchPlan(NamedTuple):
    order: np.ndarray  # The outputs: first the `num_single` that share no row with another, then part by part.
    num_single: int
    parts: np.ndarray
    column: np.ndarray  # The table's columns, counted within each part.
    tree: RuleTree
    support: np.ndarray
    clauses: Clauses
    separable: Separable
    families: Families
    varying_rows: np.ndarray
    varying_domains: np.ndarray
    strict_rows: np.ndarray


def make_plan(table: Table, rules: Node, units: Units) -> SearchPlan:
    clauses, coupling = _separate(table, conjunction([rules]), len(units.scale))
    groups = [
        (set().union(*(coupling[k][0] for k in group)), conjunction(coupling[k][1] for k in group))
        for group in connected([support for support, _ in coupling])
    ]
    is_gapped = [bool(whole) or len(own) > 1 for whole, own in zip(units.integer, clauses, strict=True)]
    members = [sorted(outputs, key=lambda output: (not is_gapped[output], output)) for outputs, _ in groups]
    singles = sorted(set(range(len(clauses))).difference(*members))
    order = np.array([*singles, *itertools.chain(*members)], np.int64)
    position, local = np.argsort(order), np.zeros(len(order), np.uint32)
    tree = flatten(root for _, root in groups)
    roots = np.flatnonzero(tree.parent == np.arange(len(tree.parent))).tolist()
    flat_clauses = _flatten_clauses([clauses[output] for output in order])
    separable = find_separable(table, tree, roots, position)
    finder = FamilyFinder(table, tree, flat_clauses, separable, units)

    parts, offset = np.zeros(len(groups), PART), len(singles)
    for k, (outputs, root) in enumerate(zip(members, roots, strict=True)):
        size, rules = len(outputs), groups[k][1]
        local[outputs] = np.arange(size)
        num_gapped = sum(is_gapped[output] for output in outputs)
        num_modes = separable.is_mode_rule[root : tree.end[root]].sum()
        num_choices = num_gapped + num_modes + (separable.condition[offset : offset + size] >= 0).sum()
        num_inseparable = len(rules.children) - num_modes - separable.is_counter[root : tree.end[root]].sum()
        is_dualised = num_choices >= max(_MIN_CHOICES, num_inseparable)
        family = len(finder.found)
        if is_dualised:
            finder.add_part(root, outputs, offset)
        rank = min(size, table.most_active(np.fromiter(rules.all_rows(), np.int64)))
        may_snap = num_gapped > 0 and EQUAL not in table.sense[list(rules.rows)]
        in_rules = tree.row[tree.row_start[root + 1] : tree.row_start[tree.end[root]]]
        is_sharp = ((table.start[in_rules + 1] - table.start[in_rules] == 1) | (table.sense[in_rules] == EQUAL)).any()
        parts[k] = (offset, size, num_gapped, rank, root, family, len(finder.found), may_snap, is_dualised, is_sharp)
        offset += size

    varying = table.varying_rows()
    row_owner = np.repeat(np.arange(len(order)), np.diff(_offsets_of_rows(flat_clauses)))
    return SearchPlan(
        order=order,
        num_single=len(singles),
        parts=parts,
        column=local[table.column],
        tree=tree,
        support=_supports(table, tree, local),
        clauses=flat_clauses,
        separable=separable,
        families=finder.families(),
        varying_rows=varying,
        varying_domains=np.unique(row_owner[np.isin(flat_clauses.row, varying)]),
        strict_rows=np.flatnonzero(table.sense == BELOW),
    )


def _separate(table: Table, rules: Node, size: int) -> tuple[list[list[Clause]], list[tuple[set[int], Node]]]:
    """Each variable's clauses, the first being its bounds; and the other rows and rules, each with its variables."""
    start, stop, column = table.start.tolist(), table.stop.tolist(), table.column.tolist()
    bounds: list[list[int]] = [[] for _ in range(size)]
    clauses: list[list[Clause]] = [[[rows]] for rows in bounds]
    coupling = []
    for rule in [*(Node([row]) for row in rules.rows), *rules.children]:
        rows = list(rule.all_rows())
        support = {output for row in rows for output in column[start[row] : start[stop[row]]]}
        is_simple = len(support) == 1 and all(stop[row] == row + 1 for row in rows)
        if is_simple and not rule.need:
            bounds[support.pop()] += rows
        elif is_simple and rule.dnf_size()[0] <= len(rows) + _MAX_DOMAIN_GROWTH:
            clauses[support.pop()].append(rule.disjuncts())
        else:
            coupling.append((support, rule))
    return clauses, coupling


def _flatten_clauses(by_variable: list[list[Clause]]) -> Clauses:
    clauses = [*itertools.chain(*by_variable)]
    starts = [np.cumsum([0, *map(len, groups)], dtype=np.int64) for groups in (by_variable, clauses)]
    return Clauses(starts[0], starts[1], *offsets([*itertools.chain(*clauses)]))


def _offsets_of_rows(clauses: Clauses) -> np.ndarray:
    return clauses.row_start[clauses.disjunct_start[clauses.clause_start]]


def _supports(table: Table, tree: RuleTree, local: np.ndarray) -> np.ndarray:
    bits = np.int64(1) << (local[table.column] & 63).astype(np.int64)
    owner = np.repeat(table.owners(), np.diff(table.start))
    of_row, support = np.zeros(table.num_rows, np.int64), np.zeros(len(tree.need), np.int64)
    np.bitwise_or.at(of_row, owner, bits)
    np.bitwise_or.at(support, np.repeat(np.arange(len(support)), np.diff(tree.row_start)), of_row[tree.row])
    for node in range(len(support) - 1, -1, -1):
        support[tree.parent[node]] |= support[node]
    return support
