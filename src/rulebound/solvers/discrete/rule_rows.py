"""Write rules as rows on steps (Plaisted and Greenbaum's encoding), with big-Ms where rows are no literals."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.programs.tree import Node
from rulebound.solvers.discrete.cells import Cells, Cut, Literal, literal
from rulebound.solvers.discrete.sides import Sides, activity_range

# A constant, and steps with their weights. It is 0 or 1, and where it is 1 some condition holds.
Indicator = tuple[float, list[tuple[int, float]]]
_ALWAYS: Indicator = (1.0, [])
_NEVER: Indicator = (0.0, [])
_FALSE: Literal = (0, (np.inf, 1), True)  # The first variable is above infinity.


class Unsuitable(Exception):
    """The model has no form that these solvers take."""


class RuleRow(NamedTuple):
    """`sign · (row of the table) + steps <= high`; with a sign of zero, the steps alone."""

    row: int
    sign: float
    steps: list[tuple[int, float]]
    high: float


class RuleRows:
    """The cells that `rules` call for, and the rows that say them.

    Variables are added after the table's: a flag for each row of `flags`, which has no variables and varies, and a
    selector for each alternative that is no interval. Each of `switched` is a row on a binary and one other variable.
    """

    def __init__(
        self, sides: Sides, integer: np.ndarray, rules: Sequence[Node], flags: np.ndarray, switched: np.ndarray
    ) -> None:
        self._sides, self._is_whole = sides, integer.tolist() + [True] * len(flags)
        self._literals: dict[int, list[Literal] | None] = {}
        self._read_literals(rules, flags)
        rules = [*rules, *itertools.chain(*map(self._clauses, switched.tolist()))]
        cuts = defaultdict[int, set[Cut]](set)
        for variable, cut, _ in itertools.chain(*filter(None, self._literals.values())):
            cuts[variable].add(cut)
        bounds = zip(sides.lower.tolist() + [0.0] * len(flags), sides.upper.tolist() + [1.0] * len(flags), strict=True)
        self.cells = [Cells(*ends, self._is_whole[j], cuts.get(j, ())) for j, ends in enumerate(bounds)]
        coupling = [rule for rule in rules if not self._narrows_cells(rule)]
        if not all(cells.between for cells in self.cells):
            raise Unsuitable
        self._first_step = [0, *itertools.accumulate(len(cells.between) - 1 for cells in self.cells)]
        self._intervals: dict[tuple[int, ...], Indicator | None] = {}
        self.rows: list[RuleRow] = []
        for rule in coupling:
            self._require(rule, _ALWAYS)

    def matrices(self) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
        """The rows on the table's variables and on the steps, and their upper sides."""
        count, pairs = len(self.rows), np.array([pair for row in self.rows for pair in row.steps]).reshape(-1, 2)
        starts = np.cumsum([0, *(len(row.steps) for row in self.rows)])
        on_steps = sparse.csr_array((pairs[:, 1], pairs[:, 0].astype(int), starts), (count, self._first_step[-1]))
        on_steps.sum_duplicates()
        on_steps.eliminate_zeros()
        sources, signs, highs = np.array([(row.row, row.sign, row.high) for row in self.rows]).reshape(-1, 3).T
        picks = sparse.csr_array((signs, sources.astype(int), np.arange(count + 1)), (count, len(self._sides.length)))
        return picks @ self._sides.matrix, on_steps, highs

    def _read_literals(self, rules: Sequence[Node], flags: np.ndarray) -> None:
        """What each row comes to: a list of literals that must all hold, or None if it is on several variables."""
        sides, size = self._sides, self._sides.matrix.shape[1]
        start, column, weight = (
            part.tolist() for part in (sides.matrix.indptr, sides.matrix.indices, sides.matrix.data)
        )
        low, high = sides.low.tolist(), sides.high.tolist()
        holds = sides.holds_when_empty(np.arange(len(low)), sides.low, sides.high)
        self._literals |= {row: [(size + k, (0.0, 1), True)] for k, row in enumerate(flags.tolist())}
        for row in {row for rule in rules for row in rule.all_rows()}.difference(self._literals):
            entry, length = start[row], start[row + 1] - start[row]
            if length == 1:
                j, a = column[entry], weight[entry]
                limits = [(a, high[row])]
                if low[row] > -np.inf:
                    limits.append((-a, -low[row]))
                self._literals[row] = [literal(j, *limit, self._is_whole[j]) for limit in limits]
            elif length:
                self._literals[row] = None
            else:
                self._literals[row] = [] if holds[row] else [_FALSE]

    def _clauses(self, row: int) -> list[Node]:
        """For each value of a row's binary: it has the other value, or the row's other variable obeys its limit."""
        sides, clauses = self._sides, []
        entries = slice(*sides.matrix.indptr[row : row + 2])
        terms = zip(sides.matrix.indices[entries].tolist(), sides.matrix.data[entries].tolist(), strict=True)
        (j, a), (binary, b) = sorted(terms, key=lambda term: self._is_whole[term[0]])
        for value in (0, 1):
            limits = [
                (sign * a, sign * (side - b * value)) for sign, side in ((1, sides.high[row]), (-1, sides.low[row]))
            ]
            other, obeys = -len(self._literals) - 1, -len(self._literals) - 2  # Numbers that no row has.
            self._literals[other] = [(binary, (0.0, 1), value == 0)]
            self._literals[obeys] = [literal(j, weight, float(side), False) for weight, side in limits if side < np.inf]
            clauses.append(Node((), 1, [Node([other]), Node([obeys])]))
        return clauses

    def _narrows_cells(self, rule: Node) -> bool:
        """Apply a rule if it is on one variable alone."""
        variable = None
        for row in rule.all_rows():
            if (literals := self._literals[row]) is None:
                return False
            if literals and variable not in (None, literals[0][0]):
                return False
            variable = literals[0][0] if literals else variable
        if variable is not None:
            self.cells[variable].keep(functools.partial(self._holds, rule))
        return variable is not None

    def _holds(self, node: Node, start: Cut) -> bool:
        for row in node.rows:
            for _, cut, is_above in self._literals[row] or ():
                if (start >= cut) != is_above:
                    return False
        return not node.need or sum(self._holds(child, start) for child in node.children) >= node.need

    def _interval(self, node: Node) -> Indicator | None:
        """The indicator of a node that confines one variable to an interval."""
        if node.need:
            return None
        if (key := tuple(node.rows)) not in self._intervals:
            groups = [self._literals[row] for row in key]
            literals = [*itertools.chain(*filter(None, groups))]
            is_simple = None not in groups and len({variable for variable, _, _ in literals}) <= 1
            self._intervals[key] = self._indicator_of(literals) if is_simple else None
        return self._intervals[key]

    def _indicator_of(self, literals: list[Literal]) -> Indicator:
        if not literals:
            return _ALWAYS
        cells, offset = self.cells[literals[0][0]], self._first_step[literals[0][0]] - 1
        first, stop = 0, len(cells.between)
        for _, cut, is_above in literals:
            count = cells.count_below(cut)
            first, stop = (max(first, count), stop) if is_above else (first, min(stop, count))
        if first >= stop:
            return _NEVER
        steps = [(offset + first, 1.0)] if first > 0 else []
        if stop < len(cells.between):
            steps.append((offset + stop, -1.0))
        return float(first == 0), steps

    def _indicator(self, node: Node) -> Indicator:
        if (interval := self._interval(node)) is not None:
            return interval
        selector: Indicator = (0.0, [(self._first_step[-1], 1.0)])
        self.cells.append(Cells(0.0, 1.0, True, ()))
        self._first_step.append(self._first_step[-1] + 1)
        self._require(node, selector)
        return selector

    def _require(self, node: Node, where: Indicator) -> None:
        """Add rows by which `node` holds where the indicator is 1."""
        for row in node.rows:
            if (interval := self._interval(Node([row]))) is None:
                self._require_row(row, where)
            else:
                self._count([interval], 1, where)
        if where is _ALWAYS and node.need == 1 and len(node.children) == 2:  # One selector serves, or none.
            first, second = sorted(node.children, key=lambda child: self._interval(child) is None)
            constant, steps = self._indicator(first)
            if self._interval(second) is None:
                self._require(second, (1 - constant, [(step, -weight) for step, weight in steps]))
            else:
                self._count([(constant, steps), self._indicator(second)], 1, where)
        elif node.need:
            self._count([self._indicator(child) for child in node.children], node.need, where)

    def _count(self, indicators: list[Indicator], need: int, where: Indicator) -> None:
        if sum(indicator == _ALWAYS for indicator in indicators) < need and where != _NEVER:
            steps = [(step, -weight) for _, own in indicators for step, weight in own]
            steps += [(step, need * weight) for step, weight in where[1]]
            self.rows.append(RuleRow(0, 0.0, steps, sum(constant for constant, _ in indicators) - need * where[0]))

    def _require_row(self, row: int, where: Indicator) -> None:
        least, most = self._ranges
        for sign, side, reach in ((1.0, self._sides.high[row], most[row]), (-1.0, -self._sides.low[row], -least[row])):
            if reach > side and where != _NEVER:
                big_m = reach - side if where[1] else 0.0
                if big_m == np.inf:
                    raise Unsuitable
                steps = [(step, big_m * weight) for step, weight in where[1]]
                self.rows.append(RuleRow(row, sign, steps, side + big_m * (1 - where[0])))

    @functools.cached_property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray]:
        ends = [cells.ends() for cells in self.cells[: self._sides.matrix.shape[1]]]
        return activity_range(self._sides.matrix, *np.array([(own[0][0], own[-1][1]) for own in ends]).T)
