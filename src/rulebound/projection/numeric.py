"""A model as arrays and trees of row numbers: built once, and all that the formulations read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.features import Features
from rulebound.modeling.formulas import AtLeast, Formula, Row, conjuncts, format_formula
from rulebound.modeling.linear_program import Places, split_linear
from rulebound.modeling.precision import data_rounding
from rulebound.modeling.terms import (
    Apply,
    Atom,
    Symbol,
    Term,
    apply,
    atoms_of,
    has_decisions,
    has_functions,
    is_plain_sum,
    weighted_sum,
)
from rulebound.modeling.text import format_term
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
_FAR_SMALLER = 100.0  # A variable gets a scale below one only if its rows make it this many times smaller.
_FORGIVEN = 1e-9  # Of a row's terms, when asking which alternative a computed point meets.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NumericModel:
    """A snapshot of a `DisjunctiveModel`. Bounds, hard linear constraints and rules are all rows of `table`.

    The table, the units and the bounds cover all columns: the outputs, which have `names`, and then the variables.
    """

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
    curved: dict[str, list[Row]]  # The rows of each constraint that are not linear, and so are not in the table.
    sources: dict[str, list[int]]  # For each row of a constraint's node, the place of the row that was written for it.

    @property
    def num_columns(self) -> int:
        return len(self.lower)

    @property
    def is_curved(self) -> bool:
        """Whether some hard constraint is missing from the table."""
        return bool(self.curved or self.statement.cones)

    @property
    def is_linear(self) -> bool:
        """Whether the table is the whole model, and the objective is the outputs' distance."""
        return not (self.is_curved or self.statement.soft) and self.statement.objective is None

    @property
    def is_plain(self) -> bool:
        """Whether it is linear and has only outputs, as the search and the hulls need."""
        return self.is_linear and self.num_columns == self.num_outputs

    @property
    def has_choices(self) -> bool:
        """Whether it has rules or whole numbers."""
        return bool(self.rules or self.always.need or self.units.integer.any())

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

    def distance(self, points: np.ndarray, predictions: np.ndarray, norm: str) -> np.ndarray:
        moves = (points[:, : self.num_outputs] - predictions) / self.units.scale[: self.num_outputs]
        return np.linalg.norm(moves, 1 if norm == "l1" else 2, axis=1)

    def objective(self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray, norm: str) -> np.ndarray:
        """`[B]`, with the prices of soft constraints. It is NaN where the point is."""
        columns = points[:, list(self.statement.outputs.values())]
        values = self._objective_terms.evaluate(np.hstack([columns, features[:, : self.parameters.num_given]]))[:, 0]
        if self.statement.objective is None:
            distances = self.distance(points, predictions, norm)
            values += distances if norm == "l1" else distances**2 / 2
        return np.where(np.isnan(points[:, 0]), np.nan, values)

    def objective_slopes(
        self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray, norm: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The partial derivatives of `objective` in its three arrays."""
        columns, given, n = list(self.statement.outputs.values()), self.parameters.num_given, self.num_outputs
        values = np.hstack([points[:, columns], features[:, :given]])
        slopes = self._objective_terms.pull_back(values, np.ones((len(points), 1)))
        to_points, to_predictions, to_features = (np.zeros(own.shape) for own in (points, predictions, features))
        np.add.at(to_points.T, columns, slopes[:, : len(columns)].T)
        to_features[:, :given] = slopes[:, len(columns) :]
        if self.statement.objective is None:
            moves = (predictions - points[:, :n]) / self.units.scale[:n]
            to_predictions = (np.sign(moves) if norm == "l1" else moves) / self.units.scale[:n]
            to_points[:, :n] -= to_predictions
        return to_points, to_predictions, to_features

    @functools.cached_property
    def _objective_terms(self) -> Features:
        """Any objective as written, plus the cost of each soft row's breach."""
        written, weights, terms = self.statement, [1.0], [self.statement.objective or Term({})]
        for formula, prices in written.soft.values():
            weights += (-prices if written.maximizes else prices).tolist()
            terms += [apply("max", row.term, -row.term if row.sense == "==" else Term({})) for row in formula.rows()]
        return Features([*written.outputs, *written.parameter_symbols], [weighted_sum(weights, terms)])

    def measure(
        self, points: np.ndarray, features: np.ndarray, choices_at: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        """For each sample: the worst breach of a row, and that row. Given the parameters' precision as `choices_at`,
        rounding is forgiven, and the third result is each rule's first true child."""
        if choices_at is None:
            rules, share = np.zeros(0, np.int64), 0.0
        else:
            rules = np.flatnonzero(self.tree.parent == 0)[1:]  # The root is its own parent.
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
        written = self.statement
        for j, symbol in enumerate(written.columns):
            if j == 0:
                yield f"outputs ({self.num_outputs}):"
            elif j == self.num_outputs:
                yield f"variables ({self.num_columns - j}):"
            name = self.names[j] if j < self.num_outputs else symbol.name
            notes = ", integer" if self.units.integer[j] else ""
            if written.scale[j] != 1:
                notes += f", scale {written.scale[j]:.10g}"
            yield f"  {self.lower[j]:.10g} <= {name} <= {self.upper[j]:.10g}{notes}"
        if self.parameters.shapes:
            shapes = [f"{name}{list(shape) if shape else ''}" for name, shape in self.parameters.shapes.items()]
            yield f"parameters: {', '.join(shapes)}"
        for title, statements in (("constraints", self.constraints), ("rules", self.rules)):
            yield f"{title} ({len(statements)}):"
            for name, node in statements.items():
                text = format_formula(written.constraints[name]) if name in self.curved else self.format(node)
                yield f"  {name}: {text}"
        if written.soft:
            yield f"soft constraints ({len(written.soft)}):"
        for name, (formula, prices) in written.soft.items():
            price = prices[0] if len(set(prices.tolist())) == 1 else prices.tolist()
            yield f"  {name}: {format_formula(formula)}, at a price of {price}"
        if written.objective is not None:
            yield f"{'maximise' if written.maximizes else 'minimise'} {format_term(written.objective)}"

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
        outputs += self.statement.columns[self.num_outputs :]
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


class Compiler:
    """Turns linear formulas into nodes, and their rows into a table. A decision's column is its `index`."""

    def __init__(self, features: Places) -> None:
        self.builder, self.features = TableBuilder(), features
        self.conditions: dict[int, Row] = {}
        self._resolver = Resolver()

    def node(self, formula: Formula, in_rule: bool = False) -> Node:
        if isinstance(formula, AtLeast):
            in_rule = in_rule or formula.count != len(formula.children)
            return counting(formula.count, [self.node(child, in_rule) for child in formula.children])
        assert isinstance(formula, Row)
        if is_plain_sum(term := formula.term):
            columns = {atom.index: weight for atom, weight in term.coefficients.items()}  # type: ignore[union-attr]
            return Node([self.builder.add((columns, -1.0 * term.constant), _SENSES[formula.sense])])
        resolved = self._resolver(formula, in_rule=in_rule)
        if isinstance(resolved, AtLeast):
            return counting(resolved.count, [Node(self._rows(row)) for row in resolved.rows()])
        assert isinstance(resolved, Row)
        rows = self._rows(resolved)
        if resolved is not formula and not has_decisions(formula.term):
            self.conditions[rows[0]] = formula
        return Node(rows)

    def _rows(self, row: Row) -> list[int]:
        sense = _SENSES[row.sense]
        if not has_functions(row.term):
            return [self.builder.add(self.linear(row.term), sense)]
        linear, maxima = split_maxima(row.term)
        if len(maxima) <= 1:  # One maximum is limited by limiting each of its pieces.
            return [self.builder.add(self.linear(piece), sense) for piece in pieces_of(row.term)]
        return [self.builder.add(self.linear(linear), sense, [list(map(self.linear, pieces)) for pieces in maxima])]

    def linear(self, term: Term) -> Linear:
        """`term <= 0`, without maxima, as a table has it."""
        columns, offset = split_linear(term)
        entries = [self._entry(weight) if isinstance(weight, Term) else weight for weight in columns.values()]
        return dict(zip([atom.index for atom in columns], entries, strict=True)), self._entry(offset, -1.0)  # type: ignore[union-attr]

    def _entry(self, term: Term, sign: float = 1.0) -> Entry:
        weights = {self.features[atom]: sign * value for atom, value in term.coefficients.items()}
        return (sign * term.constant, weights) if weights else sign * term.constant


def counting(count: int, children: list[Node]) -> Node:
    """The node that holds where at least `count` of `children` do."""
    need = min(max(count, 0), len(children) + 1)  # Any more is as impossible, and would size arrays.
    return conjunction(children) if count == len(children) != 1 else Node((), need, children)


def compile_model(model: ModelStatement) -> NumericModel:
    symbols = model.parameter_symbols
    compiler = Compiler(Places(symbols))
    bounds = [
        compiler.builder.add(({output: sign}, sign * bound), AT_MOST)
        for sign, side in ((-1.0, model.lower), (1.0, model.upper))
        for output, bound in enumerate(side.tolist())
        if abs(bound) < np.inf
    ]
    constraints, curved, sources = {}, dict[str, list[Row]](), dict[str, list[int]]()
    for name, formula in model.constraints.items():
        nodes, sources[name] = [], []
        for place, part in enumerate(conjuncts(formula)):
            if isinstance(part, Row) and _is_curved(part):
                curved.setdefault(name, []).append(part)
            else:
                nodes.append(compiler.node(part))
                sources[name] += [place for _ in nodes[-1].all_rows()]
        constraints[name] = conjunction(nodes)
    rules = {name: compiler.node(formula) for name, formula in model.rules.items()}
    table, shapes = compiler.builder.build(), {name: value.shape for name, value in model.parameters.items()}
    functions = list(compiler.features)[len(symbols) :]
    others = [row for rows in curved.values() for row in rows]
    others += [row for formula, _ in model.soft.values() for row in formula.rows()]
    return NumericModel(
        statement=model,
        names=model.names,
        units=find_units(table, _scales(model, table), model.integer, model.lower, model.upper),
        lower=model.lower,
        upper=model.upper,
        table=table,
        bounds=Node(bounds),
        constraints=constraints,
        rules=rules,
        parameters=ParameterLayout(shapes, symbols, functions, _open_sides(model, table, functions, others)),
        conditions=compiler.conditions,
        curved=curved,
        sources=sources,
    )


def _scales(model: ModelStatement, table: Table) -> np.ndarray:
    """A variable has no scale of its own. It counts as one in size, unless most of its rows make it far smaller."""
    scales, n = model.scale.copy(), len(model.names)
    rows, weights = np.arange(table.num_rows).repeat(np.diff(table.start)), np.abs(table.data[: len(table.column)])
    is_variable = (table.column >= n) & ~model.integer[table.column]
    others = np.abs(table.data[len(table.column) :])
    np.maximum.at(others, rows[~is_variable], (weights * scales[table.column])[~is_variable])
    tells = is_variable & (weights > 0) & (others[rows] > 0)
    columns, sizes = table.column[tells], others[rows[tells]] / weights[tells]
    order = np.lexsort((sizes, columns))
    known, firsts, counts = np.unique(columns[order], return_index=True, return_counts=True)
    scales[known] = np.minimum(_FAR_SMALLER * sizes[order][firsts + (counts - 1) // 2], 1.0)
    return scales


def _is_curved(row: Row) -> bool:
    return has_functions(row.term) and row.term.degree > 1


def _open_sides(model: ModelStatement, table: Table, functions: list[Atom], others: list[Row]) -> np.ndarray:
    """For each parameter's entry, the sign of the infinity that it may be, since that only loosens inequalities; or 0.

    `functions` are the table's further features, and `others` the rows that it lacks.
    """
    places = Places(model.parameter_symbols)
    can_rise, can_fall = np.ones((2, len(places) + len(functions)), bool)
    is_limit = np.append(np.zeros(len(table.column), bool), table.sense <= BELOW)[table.slot]
    can_rise[table.feature[~is_limit | (table.weight < 0)]] = False
    can_fall[table.feature[~is_limit | (table.weight > 0)]] = False
    # A limit on parameters alone, such as a row of zeros, has become a flag.
    flags = dict.fromkeys(atom for atom in functions if isinstance(atom, Apply) and atom.op == "far_above")
    others = [*others, *(Row(flag.args[0], "<=") for flag in flags)]
    hidden = [Term({atom: 1.0 for atom in functions if atom not in flags}), model.objective or Term({})]
    hidden += [member for cone in model.cones for member in cone.members]
    for row in others:
        for atom, weight in row.term.coefficients.items():
            if atom in places and row.sense != "==":
                (can_rise if weight > 0 else can_fall)[places[atom]] = False
            elif not (isinstance(atom, Symbol) and atom.degree):
                hidden.append(Term({atom: 1.0}))
    closed = [places[atom] for atom in atoms_of(hidden) if atom in places]
    can_rise[closed] = can_fall[closed] = False
    return (can_rise.astype(np.int8) - can_fall)[: len(places)]
