"""A model as arrays and trees of row numbers: built once, and all that the formulations read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.formulas import AtLeast, Formula, Row, format_formula
from rulebound.modeling.precision import data_rounding
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, apply, has_decisions, linear_form, weighted_sum
from rulebound.programs.table import AT_MOST, BELOW, EQUAL, Entry, Linear, Table, TableBuilder
from rulebound.programs.tree import Node, RuleTree, conjunction, flatten
from rulebound.projection.linear import pieces_of, split_maxima
from rulebound.projection.parameters import ParameterLayout
from rulebound.projection.statement import ModelStatement
from rulebound.solvers.search import breach
from rulebound.solvers.search.rows import Units
from rulebound.solvers.search.units import find_units

_SENSES = {"<=": AT_MOST, "<": BELOW, "==": EQUAL}
_SIGNS = {code: sign for sign, code in _SENSES.items()}
_FORGIVEN = 1e-9  # Of a row's terms, when asking which alternative a computed point meets.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NumericModel:
    """A snapshot of a `DisjunctiveModel`. Bounds, constraints and rules are all rows of `table`."""

    statement: ModelStatement
    names: tuple[str, ...]
    units: Units
    lower: np.ndarray
    upper: np.ndarray
    table: Table
    bounds: Node
    constraints: dict[str, Node]
    rules: dict[str, Node]
    parameters: ParameterLayout
    conditions: dict[int, Row]  # What was written for each row on parameters alone, which the table has as a flag.

    @property
    def num_outputs(self) -> int:
        return len(self.names)

    @functools.cached_property
    def always(self) -> Node:
        """The bounds and constraints."""
        return conjunction([self.bounds, *self.constraints.values()])

    @property
    def everything(self) -> Node:
        """The whole model, with each rule as one child."""
        return Node(self.always.rows, len(self.rules), list(self.rules.values()))

    @functools.cached_property
    def tree(self) -> RuleTree:
        return flatten([self.everything])

    def measure(
        self, points: np.ndarray, features: np.ndarray, choices_at: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        """For each sample: the worst breach of a row, and that row. Given the parameters' precision as `choices_at`,
        rounding is forgiven, and the third result is each rule's first true child."""
        rules, share = np.flatnonzero(self.tree.parent == 0)[1:], 0.0
        if choices_at is None:
            rules = rules[:0]
        else:
            share = _FORGIVEN + max(map(data_rounding, set(choices_at.tolist())))
        results = np.empty(len(points)), np.empty(len(points), np.int64), np.empty((len(points), len(rules)), np.int64)
        breach.measure(self.table, self.tree, rules, share, points, features, *results)
        return results

    def check_width(self, shape: Sequence[int]) -> None:
        if not shape or shape[-1] != len(self.names):
            raise ModelError(
                f"the input has shape {tuple(shape)}, but its last axis must hold the {len(self.names)} outputs"
            )

    def format(self, node: Node) -> str:
        """A node in the notation of the modelling language."""
        return format_formula(self._formula(node))

    def __deepcopy__(self, memo: object) -> NumericModel:
        return self

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"outputs ({self.num_outputs}):"
        for name, low, high, scale, whole in zip(
            self.names, self.lower, self.upper, self.units.scale, self.units.integer, strict=True
        ):
            notes = ", integer" * bool(whole) + f", scale {scale:.10g}" * bool(scale != 1)
            yield f"  {low:.10g} <= {name} <= {high:.10g}{notes}"
        if self.parameters.shapes:
            shapes = [f"{name}{list(shape) if shape else ''}" for name, shape in self.parameters.shapes.items()]
            yield f"parameters: {', '.join(shapes)}"
        for title, statements in (("constraints", self.constraints), ("rules", self.rules)):
            yield f"{title} ({len(statements)}):"
            yield from (f"  {name}: {self.format(node)}" for name, node in statements.items())

    def _formula(self, node: Node) -> Formula:
        parts: list[Formula] = [self._row(row) for row in node.rows]
        if node.need:
            parts.append(AtLeast(node.need, map(self._formula, node.children)))
        return AtLeast(len(parts), parts)

    def _row(self, row: int) -> Row:
        return self.conditions[row] if row in self.conditions else row_of(self.table, row, *self._symbols)

    @functools.cached_property
    def _symbols(self) -> tuple[list[Atom], list[Term]]:
        outputs: list[Atom] = [Symbol(name, None, 0, decision=True) for name in self.names]
        return outputs, [Term({Symbol(name, None, 0, decision=False): 1.0}) for name in self.parameters.names]


def row_of(table: Table, row: int, outputs: Sequence[Atom], features: Sequence[Term]) -> Row:
    """A row of a table, back in the modelling language."""

    def number(entry: Entry) -> Term:
        constant, slopes = entry if isinstance(entry, tuple) else (entry, {})
        return weighted_sum(slopes.values(), (features[feature] for feature in slopes)) + constant

    def linear(part: int) -> Term:
        weights, side = table.linear(part)
        terms = [number(weight) * Term({outputs[i]: 1.0}) for i, weight in weights.items()]
        return weighted_sum([-1.0, *[1.0] * len(terms)], [number(side), *terms])

    term = linear(row)
    for pieces in table.maxima(row):
        term += apply("max", *map(linear, pieces))
    has_outputs = has_decisions(term)
    leading = next((value for atom, value in term.coefficients.items() if atom.degree or not has_outputs), 0.0)
    return Row(term, _SIGNS[table.sense[row]], flipped=bool(table.sense[row] != EQUAL and leading < 0))


class _Compiler:
    """Turns formulas into nodes, and their rows into a table."""

    def __init__(self, parameters: list[Atom]) -> None:
        self.builder = TableBuilder()
        self.features = {atom: position for position, atom in enumerate(parameters)}
        self.conditions: dict[int, Row] = {}
        self._resolver = Resolver()

    def node(self, formula: Formula, in_rule: bool = False) -> Node:
        if isinstance(formula, AtLeast):
            in_rule = in_rule or formula.count != len(formula.children)
            return _counting(formula.count, [self.node(child, in_rule) for child in formula.children])
        assert isinstance(formula, Row)
        resolved = self._resolver(formula, in_rule=in_rule)
        if isinstance(resolved, AtLeast):
            return _counting(resolved.count, [Node(self._rows(row)) for row in resolved.rows()])
        assert isinstance(resolved, Row)
        rows = self._rows(resolved)
        if resolved is not formula and not has_decisions(formula.term):
            self.conditions[rows[0]] = formula
        return Node(rows)

    def _rows(self, row: Row) -> list[int]:
        sense = _SENSES[row.sense]
        if not any(type(atom) is Apply for atom in row.term.coefficients):
            return [self.builder.add(self._linear(row.term), sense)]
        linear, maxima = split_maxima(row.term)
        if len(maxima) <= 1:  # One maximum is limited by limiting each of its pieces.
            return [self.builder.add(self._linear(piece), sense) for piece in pieces_of(row.term)]
        return [self.builder.add(self._linear(linear), sense, [list(map(self._linear, pieces)) for pieces in maxima])]

    def _linear(self, term: Term) -> Linear:
        weights: dict[int, Entry] = {}
        for atom, value in term.coefficients.items():
            if type(atom) is not Symbol or not atom.degree:
                return self._with_parameters(term)
            weights[atom.index] = value
        return weights, -term.constant

    def _with_parameters(self, term: Term) -> Linear:
        columns, offset = linear_form(term)
        weights = {atom.index: self._entry(weight) for atom, weight in columns.items() if isinstance(atom, Symbol)}
        return weights, self._entry(-offset)

    def _entry(self, term: Term) -> Entry:
        weights = {
            self.features.setdefault(atom, len(self.features)): value for atom, value in term.coefficients.items()
        }
        return (term.constant, weights) if weights else term.constant


def _counting(count: int, children: list[Node]) -> Node:
    return conjunction(children) if count == len(children) != 1 else Node((), max(count, 0), children)


def compile_model(model: ModelStatement) -> NumericModel:
    symbols = model.parameter_symbols
    compiler = _Compiler(symbols)
    bounds = [
        compiler.builder.add(({output: sign}, sign * bound), AT_MOST)
        for sign, side in ((-1.0, model.lower), (1.0, model.upper))
        for output, bound in enumerate(side.tolist())
        if abs(bound) < np.inf
    ]
    constraints = {name: compiler.node(formula) for name, formula in model.constraints.items()}
    rules = {name: compiler.node(formula) for name, formula in model.rules.items()}
    table, shapes = compiler.builder.build(), {name: value.shape for name, value in model.parameters.items()}
    return NumericModel(
        statement=model,
        names=model.names,
        units=find_units(table, model.scale, model.integer, model.lower, model.upper),
        lower=model.lower,
        upper=model.upper,
        table=table,
        bounds=Node(bounds),
        constraints=constraints,
        rules=rules,
        parameters=ParameterLayout(shapes, symbols, list(compiler.features)[len(symbols) :]),
        conditions=compiler.conditions,
    )
