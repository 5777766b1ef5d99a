"""Symmetry. An orbit is a set of variables that a sample's rules cannot tell apart, such as identical generators.

Swapping two of an orbit's values keeps a point feasible, so some nearest point ranks them as the prediction does. A
search may then pass an upper bound on to those predicted lower, and a lower bound to those predicted higher.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.table import Table
from rulebound.programs.tree import RuleTree, offsets
from rulebound.solvers.search.domains import LOWER, UPPER, Clauses
from rulebound.solvers.search.rows import Units
from rulebound.solvers.search.separable import Separable
from rulebound.solvers.search.state import NodeState


class Families(NamedTuple):
    """Variables that differ only in numbers that come with each sample. Those whose numbers agree are an orbit."""

    start: np.ndarray
    member: np.ndarray  # Counted within its part.
    slot_start: np.ndarray  # Variable v of the plan has its numbers in data[slot[slot_start[v]:slot_start[v + 1]]].
    slot: np.ndarray


class FamilyFinder:
    """Groups variables by a description of everything that the model says about them."""

    def __init__(self, table: Table, tree: RuleTree, clauses: Clauses, separable: Separable, units: Units) -> None:
        self._table, self._tree, self._clauses, self._separable, self._units = table, tree, clauses, separable, units
        self._numbers: list[Hashable] = table.data.tolist()
        for slot, feature, weight in zip(table.slot.tolist(), table.feature, table.weight, strict=True):
            self._numbers[slot] = (self._numbers[slot], feature, weight)
        self._slots: list[list[int]] = [[] for _ in units.scale]
        self.found: list[list[int]] = []

    def add_part(self, root: int, outputs: Sequence[int], offset: int) -> None:
        """`outputs` are the part's variables, from `offset` in the plan."""
        table, tree = self._table, self._tree
        variable = {output: offset + local for local, output in enumerate(outputs)}
        traits: dict[int, list[Hashable]] = {output: [] for output in outputs}
        for node in range(root, tree.end[root]):
            rows = tree.row[tree.row_start[node] : tree.row_start[node + 1]].tolist()
            if self._separable.is_counter[tree.parent[node]]:
                # A condition may come to hold its variable in place, so an orbit's have the same parameters too.
                output = next(filter(None, map(table.columns_of, rows)))[0]
                traits[output].append((tree.parent[node], self._describe(rows, None)))
                continue
            for row in rows:
                for entry in range(table.start[row], table.start[row + 1]):
                    output = int(table.column[entry])
                    traits[output].append((row, self._number(entry, variable[output])))
                for pieces in table.maxima(row):
                    for output in {output for piece in pieces for output in table.columns_of(piece)}:
                        is_own = self._separable.row[row]
                        traits[output].append((row, self._describe(pieces, variable[output]) if is_own else output))
        groups = defaultdict(list)
        for local, output in enumerate(outputs):
            kind = tuple(values[output] for values in self._units)
            groups[kind, tuple(traits[output]), self._domain(offset + local)].append(local)
        self.found += [members for members in groups.values() if len(members) > 1]

    def families(self) -> Families:
        return Families(*offsets(self.found), *offsets(self._slots))

    def _number(self, slot: int, variable: int | None) -> Hashable:
        """A constant; or, for a number that varies, a blank that is filled in for each sample."""
        if variable is None or isinstance(self._numbers[slot], float):
            return self._numbers[slot]
        self._slots[variable].append(slot)
        return None

    def _describe(self, rows: Sequence[int], variable: int | None) -> Hashable:
        """Rows on one variable, without that variable's name."""
        table = self._table
        slots = [(len(table.column) + row, *range(table.start[row], table.start[row + 1])) for row in rows]
        return tuple(table.sense[list(rows)]), tuple(tuple(self._number(k, variable) for k in own) for own in slots)

    def _domain(self, variable: int) -> Hashable:
        clause_start, disjunct_start, row_start, row = self._clauses
        return tuple(
            tuple(
                self._describe(row[row_start[k] : row_start[k + 1]].tolist(), variable)
                for k in range(*disjunct_start[clause : clause + 2])
            )
            for clause in range(*clause_start[variable : variable + 2])
        )


@step
def _difference(state: NodeState, families: Families, left: int, right: int) -> float:
    """Between the first of two relatives' numbers that differ; zero within an orbit."""
    data, first, other = state.sample.data, state.offset + left, families.slot_start[state.offset + right]
    for k in range(families.slot_start[first], families.slot_start[first + 1]):
        if data[families.slot[k]] != data[families.slot[other]]:
            return data[families.slot[k]] - data[families.slot[other]]
        other += 1
    return 0.0


@step
def link_orbits(state: NodeState, families: Families, family: int) -> None:
    """Sort a family into orbits by falling prediction (Shell's method), and chain them in `state.next_in_orbit`."""
    members = families.member[families.start[family] : families.start[family + 1]]
    target, stride = state.face.target, len(members)
    while stride > 1:
        stride = max(int(stride / 2.3), 1)
        for k in range(stride, len(members)):
            member, at = members[k], k
            while at >= stride:
                other = members[at - stride]
                order = _difference(state, families, other, member) or target[other] - target[member] or member - other
                if order > 0:
                    break
                members[at], at = other, at - stride
            members[at] = member
    for k in range(1, len(members)):
        if not _difference(state, families, members[k - 1], members[k]):
            state.next_in_orbit[UPPER, members[k - 1]] = members[k]
            state.next_in_orbit[LOWER, members[k]] = members[k - 1]
