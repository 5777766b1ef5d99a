"""Plain branch and bound over `PreciseNode`: a thousand times slower than the search, but right in any units."""

import decimal
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from rulebound.programs.components import connected
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import EQUAL, Table
from rulebound.programs.tree import Node, conjunction
from rulebound.solvers.outputs import AT_PREDICTION, FREE
from rulebound.solvers.search.domains import NO_ROW
from rulebound.solvers.search.precise_node import DIGITS, ZERO, Budget, Inequality, OutOfWork, Piece, PreciseNode
from rulebound.solvers.search.rows import Sample, Units

MAX_WORK = 5_000_000  # Multiplications a sample: a second or two.
_MAX_COUPLED = 200  # Outputs. A larger part would spend that work before it had a point.
_L1_WEIGHT = Decimal("1e25")  # Of the L1 norm against the Euclidean term that breaks its ties, for a distance of one.
_WHOLE = Decimal("1e-15")  # A number is whole within this share of itself, or of one.
_ONE, _INFINITY = Decimal(1), Decimal("inf")


class _OpenRule(NamedTuple):
    """`need` more of `children` must hold."""

    need: int
    children: tuple[Node, ...]


class _Branch(NamedTuple):
    node: PreciseNode
    rows: list[Inequality]
    choices: list[_OpenRule]


class PreciseAnswer(NamedTuple):
    """`pins` say for each output how it is held, as in `SampleAnswer`. `active` are the other rows of the face."""

    status: int
    point: np.ndarray
    pins: np.ndarray
    active: list[int]


class PreciseSearch:
    """Projects one sample at a time onto `rules`, part by part."""

    def __init__(self, table: Table, rules: Node, units: Units, is_l1: bool) -> None:
        whole = conjunction([rules])
        items = [*(Node([row]) for row in whole.rows), *whole.children]
        supports = [{output for row in item.all_rows() for output in table.columns_of(row)} for item in items]
        items += [Node()] * len(units.scale)
        supports += [{output} for output in range(len(units.scale))]
        self._is_l1 = is_l1
        self._parts = [
            (sorted(set().union(*(supports[k] for k in group))), conjunction(items[k] for k in group))
            for group in connected(supports)
        ]
        self.is_in_reach = max(len(outputs) for outputs, _ in self._parts) <= _MAX_COUPLED

    def solve(self, sample: Sample, prediction: np.ndarray) -> PreciseAnswer:
        """`sample` has been brought to the features, the margins and the tolerances."""
        answer = PreciseAnswer(status=OPTIMAL, point=prediction.copy(), pins=np.full(len(prediction), FREE), active=[])
        budget = Budget(MAX_WORK)
        try:
            with decimal.localcontext(decimal.Context(prec=DIGITS)):
                for outputs, rules in self._parts:
                    part = _PartSearch(sample, outputs, prediction, self._is_l1)
                    if (best := part.search(rules, budget)) is None:
                        return answer._replace(status=INFEASIBLE)
                    part.record(best, answer)
        except OutOfWork:
            return answer._replace(status=UNKNOWN)
        units = sample.units
        return answer._replace(point=np.where(units.integer, answer.point, answer.point.clip(units.lower, units.upper)))


class _PartSearch:
    """Its variables are the outputs over their scales, and with L1 also each one's distance from its target."""

    def __init__(self, sample: Sample, outputs: list[int], prediction: np.ndarray, is_l1: bool) -> None:
        self._sample, self._outputs, self._is_l1 = sample, outputs, is_l1
        self._place = {output: i for i, output in enumerate(outputs)}
        self._scale = [Decimal(sample.units.scale[output]) for output in outputs]
        self._target = [Decimal(prediction[output]) / self._scale[i] for i, output in enumerate(outputs)]
        self._known: dict[int, list[Inequality]] = {}

    def search(self, rules: Node, budget: Budget) -> _Branch | None:
        size, target, rows = len(self._outputs), list(self._target), self._inequalities(rules.rows)
        if self._is_l1:
            limits = (abs(row.linear.side) for row in self._inequalities(list(rules.all_rows())))
            target += [-_L1_WEIGHT * max([_ONE, *map(abs, target), *filter(Decimal.is_finite, limits)])] * size
            pieces = [
                Piece({i: sign, size + i: -_ONE}, sign * target[i]) for i in range(size) for sign in (_ONE, -_ONE)
            ]
            rows += [Inequality(piece, [], -1) for piece in pieces]
        root = PreciseNode(np.array(target, object), budget)
        pending = [_Branch(root, rows, [_OpenRule(rules.need, tuple(rules.children))])]
        best, cutoff = None, _INFINITY
        while pending:
            branch = pending.pop()
            if not branch.node.solve(branch.rows, cutoff):
                continue
            children = self._split_on_rule(branch) or self._split_on_fraction(branch)
            pending += reversed(children)
            if not children:
                best, cutoff = branch, branch.node.squared_distance
        return best

    def record(self, best: _Branch, answer: PreciseAnswer) -> None:
        table, point, size = self._sample.table, best.node.point, len(self._outputs)
        for i, output in enumerate(self._outputs):
            answer.point[output] = float(point[i] * self._scale[i])
            if self._sample.units.integer[output]:
                answer.point[output], answer.pins[output] = np.rint(answer.point[output]), NO_ROW
            elif self._is_l1 and point[size + i] <= _WHOLE**2 * max(_ONE, abs(point[i])):
                answer.pins[output] = AT_PREDICTION
        equalities = [row.row for row in best.rows if row.row >= 0 and table.sense[row.row] == EQUAL]
        for row in dict.fromkeys([*(active.row for active in best.node.active if active.row >= 0), *equalities]):
            columns = table.columns_of(row)
            if len(columns) > 1 or table.stop[row] > row + 1:
                answer.active.append(row)
            elif columns and self._sample.data[table.start[row]] and answer.pins[columns[0]] != NO_ROW:
                answer.pins[columns[0]] = row
                if not self._sample.give[row]:
                    answer.point[columns[0]] = self._sample.limit[row] / self._sample.data[table.start[row]] + 0.0

    def _piece(self, row: int, side: float) -> Piece:
        entries = slice(*self._sample.table.start[row : row + 2])
        places = map(self._place.__getitem__, self._sample.table.column[entries].tolist())
        pairs = zip(places, self._sample.data[entries].tolist(), strict=True)
        return Piece({i: Decimal(weight) * self._scale[i] for i, weight in pairs if weight}, Decimal(side))

    def _inequalities(self, rows: Sequence[int]) -> list[Inequality]:
        sample, table = self._sample, self._sample.table
        for row in set(rows).difference(self._known):
            linear = self._piece(row, sample.limit[row])
            maxima = [
                [self._piece(k, sample.data[len(table.column) + k]) for k in pieces] for pieces in table.maxima(row)
            ]
            give = Decimal(sample.give[row])
            if not (linear.weights or maxima):
                self._known[row] = [Inequality(Piece({}, -_ONE), [], row)] if sample.rows.high[row] < 0 else []
                continue
            self._known[row] = [Inequality(Piece(linear.weights, linear.side + give), maxima, row)]
            if table.sense[row] == EQUAL:
                opposite = {i: -weight for i, weight in linear.weights.items()}
                self._known[row].append(Inequality(Piece(opposite, give - linear.side), [], row))
        return [inequality for row in rows for inequality in self._known[row]]

    def _distance(self, node: PreciseNode, rule: Node) -> Decimal:
        distances = sorted(self._distance(node, child) for child in rule.children) if rule.need else []
        if rule.need > len(distances):
            needed = _INFINITY
        elif rule.need:
            needed = distances[rule.need - 1]
        else:
            needed = ZERO
        return max([needed, *node.excesses(self._inequalities(rule.rows))])

    def _split_on_rule(self, branch: _Branch) -> list[_Branch]:
        """Take the choice that is farthest from holding, and either require its nearest broken child or do without."""
        worst, found = ZERO, None
        for place, (need, children) in enumerate(branch.choices):
            distances = sorted((self._distance(branch.node, child), k) for k, child in enumerate(children))
            if need > len(children):
                return [branch._replace(rows=[Inequality(Piece({}, -_ONE), [], -1)])]
            if need > 0 and distances[need - 1][0] > worst:
                worst, found = distances[need - 1][0], (place, next(k for distance, k in distances if distance))
        if found is None:
            return []
        place, k = found
        need, children = branch.choices[place]
        child, others = children[k], children[:k] + children[k + 1 :]
        rest = branch.choices[:place] + branch.choices[place + 1 :]
        choices = [_OpenRule(need - 1, others), _OpenRule(child.need, tuple(child.children))]
        rows = branch.rows + self._inequalities(child.rows)
        with_child = _Branch(branch.node.copy(), rows, rest + [choice for choice in choices if choice.need])
        without = branch._replace(choices=[*rest, _OpenRule(need, others)])
        return [with_child, without] if need <= len(others) else [with_child]

    def _split_on_fraction(self, branch: _Branch) -> list[_Branch]:
        for i, output in enumerate(self._outputs):
            value = branch.node.point[i] * self._scale[i]
            if self._sample.units.integer[output] and abs(value - round(value)) > 4 * _WHOLE * max(_ONE, abs(value)):
                below = Decimal(math.floor(value))
                sides = [Piece({i: self._scale[i]}, below), Piece({i: -self._scale[i]}, -below - 1)]
                sides.sort(key=lambda side: side.at(branch.node.point))
                return [
                    _Branch(branch.node.copy(), [*branch.rows, Inequality(side, [], -1)], branch.choices)
                    for side in sides
                ]
        return []
