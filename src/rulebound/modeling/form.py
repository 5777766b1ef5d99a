"""`Form`: a stage or a projection frozen into numbered columns and rows, from which its programs are made."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.declarations import Constraint, Domain
from rulebound.modeling.formulas import Formula, Row, format_formula
from rulebound.modeling.terms import (
    Apply,
    Atom,
    Symbol,
    Term,
    apply,
    atoms_of,
    has_decisions,
    has_functions,
    is_maximum,
    substitute,
)
from rulebound.modeling.text import shorten
from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING, strict_margin
from rulebound.programs.program import INFINITE

Source = TypeVar("Source", bound="Form")
Built = TypeVar("Built", bound="Form")

# A program's solvers hold a linear row less closely than the projection's search, and others less closely still.
LINEAR_ACCURACY, LOOSE_ACCURACY = 10 * ACCURACY, 100 * ACCURACY
_ROUNDING = 256 * DOUBLE_ROUNDING  # The simplex lets round-off pile up that far.


class Origin(NamedTuple):
    """What the user wrote: the constraint's name, if any, and the part of it in question."""

    name: str | None
    formula: Formula

    def __str__(self) -> str:
        text = shorten(format_formula(self.formula), 80)
        return f'"{self.name}" ({text})' if self.name else text


Origin.__module__ = "rulebound.stored"


@dataclass(eq=False, repr=False)
class Form:
    """Soft constraints, and `abs` and `maximum` outside rules, have become extra columns.

    Attributes:
        columns: the decisions. `position` inverts the list.
        lower, upper, integer, start: arrays over the columns. `start` may be NaN.
        atom_sizes: how large each column and each function is likely to be. `sizes` has those of the columns.
        parameters: the symbols that are known before each solve.
        rows: `term <= 0` or `term == 0`, of any degree, with their `origins`. Strict ones have their margins.
        rules: the constraints that are not single rows, as written.
        written: what an answer is checked against: the hard constraints as written, and the rows of extra columns.
        cost: a term of any degree.
        variables, constraints: the columns, or rows, that go by each name, in the name's shape.
        breaches: for each soft constraint, the columns whose sum is its breach.
    """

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

    @functools.cached_property
    def position(self) -> dict[Symbol, int]:
        return {symbol: j for j, symbol in enumerate(self.columns)}

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([self.atom_sizes[symbol] for symbol in self.columns], float)

    @functools.cached_property
    def constraint_degree(self) -> float:
        """The highest degree of any row in the decisions."""
        return max((row.term.degree for row in self.rows), default=0)

    @property
    def is_linear(self) -> bool:
        """Whether the rows and the cost are linear. There may still be integers and rules."""
        return max(self.constraint_degree, self.cost.degree) <= 1

    @property
    def is_discrete(self) -> bool:
        """Whether there are integers or rules."""
        return bool(self.rules or self.integer.any())

    def variant(self, **changes: Any) -> Self:
        """A copy with some attributes replaced."""
        return dataclasses.replace(self, **changes)


class FormBuilder(Generic[Source]):
    """Adds columns and rows to those of `form`, which stays as it is.

    Strict rows get a margin for this share of `rounding` in their answers.
    """

    def __init__(self, form: Source, rounding: float = _ROUNDING) -> None:
        self._rounding = rounding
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
        if not has_functions(term) or not any(map(is_maximum, term.coefficients)):
            return term
        for atom in atoms_of([term]):
            if isinstance(atom, Apply) and is_maximum(atom) and atom not in self._epigraphs:
                size = max(size_of(piece, self.sizes) for piece in atom.args)
                self._epigraphs[atom] = self.column("maximum", Domain(), size)
                for piece in atom.args:
                    row = Row(substitute(piece, self._epigraphs) - self._epigraphs[atom], "<=")
                    self.append(row, Origin(None, Row(piece - Term({atom: 1.0}), "<=")))
                    self.definitions.append(row)
        return substitute(term, self._epigraphs)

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
        reach, accuracy = size_of(own, self.sizes), max(accuracy, self._rounding)
        sides = (data + strict_margin(reach, side + offsets, self._rounding, accuracy) for side in (data, -data))
        return own + apply("max", *sides)

    def build(self, kind: type[Built], **changes: Any) -> Built:
        """The form with what was added, and with `changes`."""
        lower, upper, integer, start = np.array(self._domains, float).reshape(-1, 4).T.copy()
        names = [field.name for field in dataclasses.fields(kind) if hasattr(self.form, field.name)]
        fields = {name: getattr(self.form, name) for name in names}
        fields |= {"columns": self.columns, "rows": self.rows, "origins": self.origins, "atom_sizes": self.sizes}
        fields |= {"lower": lower, "upper": upper, "integer": integer > 0, "start": start}
        return kind(**fields | changes)


def add_constraint(builder: FormBuilder, resolver: Resolver, constraint: Constraint) -> list[Term]:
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
        return flag.term - 0.5, "<="  # A flag is 0 or 1, so no solver's tolerance can change the verdict.
    term = builder.lift(row.term)
    if row.sense == "<":
        term = builder.tightened(term, LINEAR_ACCURACY if term.degree <= 1 else LOOSE_ACCURACY)
    return term, "==" if row.sense == "==" else "<="


def size_of(term: Term, sizes: Mapping[Atom, float]) -> float:
    """The sum of the sizes of the parts of `term` that hold decisions."""
    return sum([abs(weight) * sizes.get(atom, 1.0) for atom, weight in term.coefficients.items() if atom.degree])


def size_of_data(term: Term, sizes: Mapping[Atom, float]) -> float:
    """The same for a term without decisions."""
    parts = [abs(weight) * sizes.get(atom, 1.0) for atom, weight in term.coefficients.items()]
    return abs(term.constant) + sum(parts)
