"""`StageForm`: a stage frozen into numbered columns and rows, from which its programs are made."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.check import Check
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.expressions import Expression
from rulebound.modeling.formulas import Formula, Row, format_formula
from rulebound.modeling.terms import (
    Apply,
    Atom,
    Symbol,
    Term,
    apply,
    atoms_of,
    has_decisions,
    is_maximum,
    weighted_sum,
)
from rulebound.modeling.text import shorten
from rulebound.multistage.model.sizes import size_of, size_of_data, stage_sizes
from rulebound.multistage.model.stage import Constraint, Domain, Stage
from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING, strict_margin
from rulebound.programs.program import INFINITE

T = TypeVar("T")
Form = TypeVar("Form", bound="StageForm")

# A stage's solvers hold a linear row less closely than the projection's search, and others less closely still.
LINEAR_ACCURACY, LOOSE_ACCURACY = 10 * ACCURACY, 100 * ACCURACY
_ROUNDING = 256 * DOUBLE_ROUNDING  # The simplex lets round-off pile up that far.


class Origin(NamedTuple):
    """What the user wrote: the constraint's name, if any, and the part of it in question."""

    name: str | None
    formula: Formula

    def __str__(self) -> str:
        text = shorten(format_formula(self.formula), 80)
        return f'"{self.name}" ({text})' if self.name else text


@dataclass(eq=False, repr=False)
class StageForm:
    """A snapshot of a `Stage`. Soft constraints, and `abs` and `maximum` outside rules, have become extra columns.

    Attributes:
        columns: the decisions: `n` incoming states, `n` outgoing ones, then the rest. `position` inverts the list.
        lower, upper, integer, start: arrays over the columns. Incoming states are unbounded; `start` may be NaN.
        atom_sizes: how large each column and each function is likely to be. `sizes` has those of the columns.
        parameters: the `W` uncertainties, in the order of a scenario.
        rows: `term <= 0` or `term == 0`, of any degree, with their `origins`. Strict ones have their margins.
        rules: the constraints that are not single rows, as written.
        written: what an answer is checked against: the hard constraints as written, and the rows of extra columns.
        cost: a term of any degree.
        steered: `[n]`, whether each state has a target.
        variables, constraints: the columns, or rows, that go by each name, in the name's shape.
        breaches: for each soft constraint, the columns whose sum is its breach.
    """

    state_shapes: dict[str, tuple[int, ...]]
    uncertainty_shapes: dict[str, tuple[int, ...]]
    steered: np.ndarray
    parameters: list[Symbol]
    columns: list[Symbol]
    lower: np.ndarray
    upper: np.ndarray
    integer: np.ndarray
    start: np.ndarray
    atom_sizes: dict[Atom, float]
    variables: dict[str, np.ndarray]
    rows: list[Row] = dataclasses.field(default_factory=list)
    origins: list[Origin] = dataclasses.field(default_factory=list)
    rules: list[Origin] = dataclasses.field(default_factory=list)
    written: list[Formula] = dataclasses.field(default_factory=list)
    cost: Term = dataclasses.field(default_factory=lambda: Term({}))
    constraints: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    breaches: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def state_size(self) -> int:
        return len(self.steered)

    @functools.cached_property
    def position(self) -> dict[Symbol, int]:
        return {symbol: j for j, symbol in enumerate(self.columns)}

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([self.atom_sizes[symbol] for symbol in self.columns], float)

    @functools.cached_property
    def check(self) -> Check:
        """Takes the columns, and the uncertainties."""
        uncertainties = self.parameters[: sum(int(np.prod(shape)) for shape in self.uncertainty_shapes.values())]
        return Check(self.columns, uncertainties, self.written, self.lower, self.upper, self.integer)

    @functools.cached_property
    def constraint_degree(self) -> float:
        """The highest degree of any row in the decisions, of which incoming states count as some."""
        return max((row.term.degree for row in self.rows), default=0)

    @property
    def is_linear(self) -> bool:
        """Whether the rows and the cost are linear. There may still be integers and rules."""
        return max(self.constraint_degree, self.cost.degree) <= 1

    @property
    def is_discrete(self) -> bool:
        """Whether there are integers or rules."""
        return bool(self.rules or self.integer.any())

    def variant(self: Form, **changes: Any) -> Form:
        """A copy with some attributes replaced."""
        return dataclasses.replace(self, **changes)

    def derive(self, make: Callable[["StageForm"], T]) -> T:
        """`make(self)`, which is computed once and lives as long as the form does."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    @functools.cached_property
    def _derived(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


class FormBuilder:
    """Adds columns and rows to those of `form`, which stays as it is."""

    def __init__(self, form: StageForm) -> None:
        self.form, self.sizes = form, dict(form.atom_sizes)
        self.columns, self.rows, self.origins = list(form.columns), list(form.rows), list(form.origins)
        self.position = dict(form.position)
        self.definitions: list[Formula] = []  # The rows that tie the new columns to the old.
        self._domains = list(map(Domain, form.lower.tolist(), form.upper.tolist(), form.integer, form.start))
        self._epigraphs: dict[Atom, Term] = {}

    def column(self, name: str, domain: Domain, size: float) -> Term:
        symbol = Symbol(f"{name}{len(self.columns)}", None, len(self.columns), decision=True)
        self.position[symbol], self.sizes[symbol] = len(self.columns), size or 1.0
        self.columns.append(symbol)
        self._domains.append(domain)
        return Term({symbol: 1.0})

    def append(self, row: Row, origin: Origin) -> None:
        self.rows.append(row)
        self.origins.append(origin)

    def lift(self, term: Term) -> Term:
        """`term` with each convex `max` replaced by a column that is at least each of its pieces."""
        if not any(map(is_maximum, term.coefficients)):
            return term
        for atom in atoms_of([term]):
            if isinstance(atom, Apply) and is_maximum(atom) and atom not in self._epigraphs:
                size = max(size_of(piece, self.sizes) for piece in atom.args)
                self._epigraphs[atom] = self.column("maximum", Domain(), size)
                for piece in atom.args:
                    row = Row(self._substitute(piece) - self._epigraphs[atom], "<=")
                    self.append(row, Origin(None, Row(piece - Term({atom: 1.0}), "<=")))
                    self.definitions.append(row)
        return self._substitute(term)

    def tightened(self, term: Term, accuracy: float) -> Term:
        """What must be at most zero for `term < 0` to hold: `term` with its strict margin.

        Its parameters become one function of them. So they are never given room for their rounding, as others are.
        """
        own = Term({atom: weight for atom, weight in term.coefficients.items() if atom.degree})
        data, offsets = term - own, 0.0
        for atom, weight in own.coefficients.items():
            if isinstance(atom, Symbol):
                domain = self._domains[self.position[atom]]
                offsets += abs(weight) * max(domain.lower, -domain.upper, 0.0)
        reach = size_of(own, self.sizes)
        sides = (data + strict_margin(reach, side + offsets, _ROUNDING, accuracy) for side in (data, -data))
        return own + apply("max", *sides)

    def build(self, kind: type[Form], **changes: Any) -> Form:
        """The form with what was added, and with `changes`."""
        lower, upper, integer, start = np.array(self._domains, float).reshape(-1, 4).T.copy()
        fields = {field.name: getattr(self.form, field.name) for field in dataclasses.fields(StageForm)}
        fields |= {"columns": self.columns, "rows": self.rows, "origins": self.origins, "atom_sizes": self.sizes}
        return kind(**fields | {"lower": lower, "upper": upper, "integer": integer > 0, "start": start} | changes)

    def _substitute(self, term: Term) -> Term:
        parts = [self._epigraphs.get(atom) or Term({atom: 1.0}) for atom in term.coefficients]
        return weighted_sum(term.coefficients.values(), parts) + term.constant


def compile_stage(stage: Stage, incoming: Sequence[float] = (), uncertainty: Sequence[float] = ()) -> StageForm:
    """The form of `stage`. Its sizes follow the typical values of the incoming state and the uncertainty, if given."""
    form = _declarations(stage, incoming, uncertainty)
    builder, resolver = FormBuilder(form), Resolver()
    costs = [builder.lift(stage.cost)]
    for constraint in stage.constraints:
        costs += _add(builder, resolver, constraint)
    cost = weighted_sum([1.0] * len(costs), costs)
    return builder.build(StageForm, cost=cost, written=form.written + builder.definitions)


def shapes_of(stage: Stage) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """The shapes of the states, and of the uncertainties, by name."""
    states = {name: state.outgoing.shape for name, state in stage.states.items()}
    return states, {name: value.shape for name, value in stage.uncertainties.items()}


def _declarations(stage: Stage, incoming: Sequence[float], uncertainty: Sequence[float]) -> StageForm:
    """The form with no rows and no cost yet."""
    states = stage.states.values()
    decisions = {state.name: state.outgoing for state in states} | stage.variables
    parameters, entering = _symbols(stage.uncertainties.values()), _symbols(state.incoming for state in states)
    domains = {symbol: stage.domains[symbol] for symbol in entering + _symbols(decisions.values())}
    position = {symbol: j for j, symbol in enumerate(domains)}
    typical = dict.fromkeys(parameters + entering, 0.0)
    typical.update([*zip(parameters, map(float, uncertainty), strict=False), *zip(entering, incoming, strict=False)])
    rows = [row for constraint in stage.constraints for part in constraint.parts for row in part.rows()]
    lower, upper, integer, start = np.array(list(domains.values()), float).reshape(-1, 4).T.copy()
    return StageForm(
        *shapes_of(stage),
        steered=np.array([state.target for state in states for _ in range(state.outgoing.size)], bool),
        parameters=parameters,
        columns=list(domains),
        lower=lower,
        upper=upper,
        integer=integer > 0,
        start=start,
        atom_sizes=stage_sizes(domains, rows, stage.cost, typical, len(entering)),
        variables={
            name: np.reshape([position[symbol] for symbol in _symbols([value])], value.shape)
            for name, value in decisions.items()
        },
    )


def _add(builder: FormBuilder, resolver: Resolver, constraint: Constraint) -> list[Term]:
    """Add a constraint's rows and rules, and return the costs of breaking them."""
    form, places, costs = builder.form, [], []
    for k, part in enumerate(constraint.parts):
        origin = Origin(constraint.name, part)
        if constraint.prices is None:
            form.written.append(part)
        if not isinstance(part, Row):
            form.rules.append(origin)
            continue
        term, sense = _closed(builder, resolver, origin, is_soft=constraint.prices is not None)
        if constraint.prices is not None:
            size = size_of(term, builder.sizes) or size_of_data(part.term, builder.sizes)
            for sign in (1.0, -1.0) if sense == "==" else (1.0,):
                form.breaches.setdefault(str(constraint.name), []).append(len(builder.columns))
                breach = builder.column("breach", Domain(lower=0.0), size)
                term -= breach * sign
                costs.append(breach * constraint.prices[k])
            builder.definitions.append(Row(term, sense))
        places.append(len(builder.rows))
        builder.append(Row(term, sense, part.flipped), origin)
    if constraint.name is not None and len(places) == len(constraint.parts):
        form.constraints[constraint.name] = np.array(places, int).reshape(constraint.shape)
    return costs


def _closed(builder: FormBuilder, resolver: Resolver, origin: Origin, *, is_soft: bool) -> tuple[Term, str]:
    """A row as `term <= 0` or `term == 0`, with its maxima lifted."""
    row = origin.formula
    assert isinstance(row, Row)
    if abs(row.term.constant) >= INFINITE:
        if row.term.constant > 0 or row.sense == "==":
            raise ModelError(f"the constraint {origin} can never hold; check its infinite bound")
        return Term({}, -1.0), "<="
    if not is_soft and not has_decisions(row.term):
        (flag,) = resolver(row).rows()
        return flag.term - 0.5, "<="
    term = builder.lift(row.term)
    if row.sense == "<":
        term = builder.tightened(term, LINEAR_ACCURACY if term.degree <= 1 else LOOSE_ACCURACY)
    return term, "==" if row.sense == "==" else "<="


def _symbols(declared: Iterable[Expression]) -> list[Symbol]:
    return [next(iter(term.coefficients)) for expression in declared for term in expression.terms.flat]
