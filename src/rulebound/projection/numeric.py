"""A model as arrays and trees of row numbers: built once, and all that the formulations read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rulebound.modeling.formulas import AtLeast, Formula, Row, format_formula
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, apply, atoms_of, linear_form
from rulebound.modeling.text import format_term
from rulebound.programs.table import AT_MOST, BELOW, EQUAL, Entry, Linear, Table, TableBuilder
from rulebound.programs.tree import Node, Tree, conjunction, flatten
from rulebound.projection.features import Features
from rulebound.projection.linear import pieces_of, split_maxima
from rulebound.solvers.search import breach
from rulebound.solvers.search.rows import Units

if TYPE_CHECKING:
    from rulebound.projection.model import DisjunctiveModel

_SENSES = {"<=": AT_MOST, "<": BELOW, "==": EQUAL}
_LEEWAY, _WHOLE_LEEWAY = 1e-10, 1e-3  # An output is never off by more than this share of its bounds, or if whole, of 1.
_PARTIAL = ("div", "pow", "log", "sqrt", "asin", "acos")  # Functions that have no value for some finite parameters.
_SIGNS = {code: sign for sign, code in _SENSES.items()}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NumericModel:
    """A snapshot of a `DisjunctiveModel`. Bounds, constraints and rules are all rows of `table`."""

    names: tuple[str, ...]
    units: Units
    lower: np.ndarray
    upper: np.ndarray
    table: Table
    bounds: Node
    constraints: dict[str, Node]
    rules: dict[str, Node]
    features: Features
    feature_names: tuple[str, ...]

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
    def tree(self) -> Tree:
        return flatten([self.everything])

    def measure(self, points: np.ndarray, features: np.ndarray, *, choices: bool = False) -> tuple[np.ndarray, ...]:
        """For each sample: the worst breach of a row, that row, and, if asked for, each rule's first true child."""
        rules = np.flatnonzero(self.tree.parent == 0)[1 : None if choices else 1]
        results = np.empty(len(points)), np.empty(len(points), np.int64), np.empty((len(points), len(rules)), np.int64)
        breach.measure(self.table, self.tree, rules, points, features, *results)
        return results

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
        if self.features.shapes:
            shapes = [f"{name}{list(shape) if shape else ''}" for name, shape in self.features.shapes.items()]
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
        table, term = self.table, self._term(row)
        for pieces in table.maxima(row):
            term += apply("max", *map(self._term, pieces))
        leading = [value for atom, value in term.coefficients.items() if atom.degree or not term.degree]
        return Row(
            term, _SIGNS[table.sense[row]], flipped=table.sense[row] != EQUAL and bool(leading) and leading[0] < 0
        )

    def _term(self, row: int) -> Term:
        outputs, features = self._symbols
        weights, side = self.table.linear(row)

        def number(entry: Entry) -> Term:
            constant, slopes = entry if isinstance(entry, tuple) else (entry, {})
            return Term({features[feature]: slope for feature, slope in slopes.items()}, constant)

        return sum((number(weight) * Term({outputs[i]: 1.0}) for i, weight in weights.items()), -number(side))

    @functools.cached_property
    def _symbols(self) -> tuple[list[Atom], list[Atom]]:
        outputs: list[Atom] = [Symbol(name, None, 0, decision=True) for name in self.names]
        return outputs, [Symbol(name, None, 0, decision=False) for name in self.feature_names]


class _Compiler:
    """Turns formulas into nodes, and their rows into a table."""

    def __init__(self, parameters: list[Atom]) -> None:
        self.builder = TableBuilder()
        self.features = {atom: position for position, atom in enumerate(parameters)}
        self._guards: dict[Atom, tuple[Atom, Term] | None] = {}
        self._needed: dict[Atom, Term] = {}  # The current row's functions that may have no value, each with a flag.

    def node(self, formula: Formula) -> Node:
        if isinstance(formula, Row):
            self._needed = {}
            rows = self._rows(formula)
            return Node(
                rows + [self.builder.add(({}, self._entry(-flag)), AT_MOST) for flag in list(self._needed.values())]
            )
        assert isinstance(formula, AtLeast)
        children = [self.node(child) for child in formula.children]
        return (
            conjunction(children) if formula.count == len(children) != 1 else Node((), max(formula.count, 0), children)
        )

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
        weights = {self._feature(atom): value for atom, value in term.coefficients.items()}
        return (term.constant, weights) if weights else term.constant

    def _feature(self, atom: Atom) -> int:
        """Where a function has no value it counts as zero, and its row gets a second one that then cannot hold."""
        if isinstance(atom, Apply) and atom.op != "undefined":
            if atom not in self._guards:
                alone = Term({atom: 1.0})
                is_partial = any(map(_is_partial, atoms_of([alone])))
                self._guards[atom] = (Apply("or_zero", (alone,)), apply("undefined", alone)) if is_partial else None
            if guard := self._guards[atom]:
                atom, self._needed[guard[0]] = guard
        return self.features.setdefault(atom, len(self.features))


def _is_partial(atom: Atom) -> bool:
    if not isinstance(atom, Apply) or atom.op not in _PARTIAL:
        return False
    last = atom.args[-1]
    is_harmless = last.is_constant and (atom.op == "div" or (last.constant > 0 and last.constant.is_integer()))
    return not is_harmless


def compile_model(model: DisjunctiveModel) -> NumericModel:
    symbols = [atom for value in model.parameters.values() for term in value.terms.flat for atom in term.coefficients]
    compiler = _Compiler(symbols)
    bounds = [
        compiler.builder.add(({output: sign}, sign * bound), AT_MOST)
        for sign, side in ((-1.0, model.lower), (1.0, model.upper))
        for output, bound in enumerate(side.tolist())
        if abs(bound) < np.inf
    ]
    constraints = {name: compiler.node(formula) for name, formula in model.constraints.items()}
    rules = {name: compiler.node(formula) for name, formula in model.rules.items()}
    table, atoms = compiler.builder.build(), list(compiler.features)
    return NumericModel(
        names=model.names,
        units=_units(model, table),
        lower=model.lower,
        upper=model.upper,
        table=table,
        bounds=Node(bounds),
        constraints=constraints,
        rules=rules,
        features=Features(
            {name: value.shape for name, value in model.parameters.items()}, symbols, atoms[len(symbols) :]
        ),
        feature_names=tuple(format_term(Term({atom: 1.0})) for atom in atoms),
    )


def _units(model: DisjunctiveModel, table: Table) -> Units:
    """Strict margins assume that an output is as large as its scale, or less if its bounds or the model are small."""
    weights = np.abs(table.data[: len(table.column)]) * model.scale[table.column]
    lengths = np.bincount(np.repeat(np.arange(table.num_rows), np.diff(table.start)), weights, table.num_rows)
    extent = np.abs(table.data[len(table.column) :][lengths > 0] / lengths[lengths > 0]).max(initial=0)
    sizes = model.scale * min(extent or 1.0, 1.0)
    reach = np.maximum(np.abs(model.lower), np.abs(model.upper))
    reach[reach == 0] = np.inf
    leeway = np.minimum(_LEEWAY * reach, np.where(model.integer, _WHOLE_LEEWAY, np.inf))
    return Units(
        model.scale.copy(), np.where(model.integer, 1.0, np.minimum(sizes, reach)), model.integer.copy(), leeway
    )
