"""`StageForm`: a stage frozen into numbered columns and rows, which is all that solvers see of it."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression
from rulebound.modeling.formulas import Formula, Row, format_formula
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, atoms_of, is_maximum, weighted_sum
from rulebound.modeling.text import shorten
from rulebound.multistage.model.stage import Constraint, Domain, Stage
from rulebound.programs.program import INFINITE

# `a < b` means `a <= b − margin`, relative to the row's constant if that is above one. It is ten times the
# tolerance within which solvers take a number for an integer.
STRICT_MARGIN = 1e-5


class Origin(NamedTuple):
    """What the user wrote: the constraint's name, if any, and the part of it in question."""

    name: str | None
    formula: Formula

    def __str__(self) -> str:
        text = shorten(format_formula(self.formula), 80)
        return f'"{self.name}" ({text})' if self.name else text


class StageForm:
    """A snapshot of a `Stage`. Soft constraints, and `abs` and `maximum` outside rules, have become extra columns.

    Attributes:
        columns: the decisions: `n` incoming states, `n` outgoing ones, then the rest. `position` inverts the list.
        lower, upper, integer, start: arrays over the columns. Incoming states are unbounded; `start` may be NaN.
        parameters: the `W` uncertainties, in the order of a scenario.
        rows: `term <= 0` or `term == 0`, of any degree, with their `origins`.
        rules: the constraints that are not single rows, as written.
        cost: a term of any degree.
        steered: `[n]`, whether each state has a target.
        variables, constraints: the columns, or rows, that go by each name, in the name's shape.
        breaches: for each soft constraint, the columns whose sum is its breach.
    """

    def __init__(self, stage: Stage) -> None:
        states = stage.states.values()
        self.state_shapes = {state.name: state.outgoing.shape for state in states}
        self.uncertainty_shapes = {name: value.shape for name, value in stage.uncertainties.items()}
        self.steered = np.array([state.target for state in states for _ in range(state.outgoing.size)], bool)
        self.parameters = _symbols(stage.uncertainties.values())
        decisions = {state.name: state.outgoing for state in states} | stage.variables
        self.columns = _symbols([*(state.incoming for state in states), *decisions.values()])
        self.position = {symbol: j for j, symbol in enumerate(self.columns)}
        self.variables = {
            name: np.reshape([self.position[symbol] for symbol in _symbols([value])], value.shape)
            for name, value in decisions.items()
        }
        self.rows: list[Row] = []
        self.origins: list[Origin] = []
        self.rules: list[Origin] = []
        self.constraints: dict[str, np.ndarray] = {}
        self.breaches: dict[str, list[int]] = {}
        self._domains = [stage.domains[symbol] for symbol in self.columns]
        self._epigraphs: dict[Atom, Term] = {}
        costs = [self._lift(stage.cost)]
        for constraint in stage.constraints:
            costs += self._add(constraint)
        self.cost = weighted_sum([1.0] * len(costs), costs)
        self._freeze()

    @property
    def state_size(self) -> int:
        return len(self.steered)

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

    def variant(self, **changes: Any) -> "StageForm":
        """A copy with some attributes replaced."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _copy(self, form: "StageForm") -> None:
        """Become a copy of `form` that a subclass may add to."""
        vars(self).update({name: copy.copy(value) for name, value in vars(form).items()})

    def _freeze(self) -> None:
        self.lower, self.upper, integer, self.start = np.array(self._domains, float).reshape(-1, 4).T.copy()
        self.integer = integer > 0

    def _add(self, constraint: Constraint) -> list[Term]:
        """Add a constraint's rows and rules, and return the costs of breaking them."""
        places, costs = [], []
        for k, part in enumerate(constraint.parts):
            origin = Origin(constraint.name, part)
            if not isinstance(part, Row):
                self.rules.append(origin)
                continue
            term = self._lift(part.term)
            if abs(term.constant) >= INFINITE:
                if term.constant > 0 or part.sense == "==":
                    raise ModelError(f"the constraint {origin} can never hold; check its infinite bound")
                term = Term({}, -1.0)
            if part.sense == "<":
                term += STRICT_MARGIN * max(1.0, abs(term.constant))
            if constraint.prices is not None:
                for sign in (1.0, -1.0) if part.sense == "==" else (1.0,):
                    self.breaches.setdefault(str(constraint.name), []).append(len(self.columns))
                    breach = self._column("breach", Domain(lower=0.0))
                    term -= breach * sign
                    costs.append(breach * constraint.prices[k])
            places.append(len(self.rows))
            self.rows.append(Row(term, "==" if part.sense == "==" else "<=", part.flipped))
            self.origins.append(origin)
        if constraint.name is not None and len(places) == len(constraint.parts):
            self.constraints[constraint.name] = np.array(places, int).reshape(constraint.shape)
        return costs

    def _column(self, name: str, domain: Domain) -> Term:
        symbol = Symbol(f"{name}{len(self.columns)}", None, len(self.columns), decision=True)
        self.position[symbol] = len(self.columns)
        self.columns.append(symbol)
        self._domains.append(domain)
        return Term({symbol: 1.0})

    def _lift(self, term: Term) -> Term:
        """`term` with each convex `max` replaced by a column that is at least each of its pieces."""
        if not any(map(is_maximum, term.coefficients)):
            return term
        for atom in atoms_of([term]):
            if isinstance(atom, Apply) and is_maximum(atom) and atom not in self._epigraphs:
                self._epigraphs[atom] = self._column("maximum", Domain())
                for piece in atom.args:
                    self.rows.append(Row(self._substitute(piece) - self._epigraphs[atom], "<="))
                    self.origins.append(Origin(None, Row(piece - Term({atom: 1.0}), "<=")))
        return self._substitute(term)

    def _substitute(self, term: Term) -> Term:
        parts = [self._epigraphs.get(atom) or Term({atom: 1.0}) for atom in term.coefficients]
        return weighted_sum(term.coefficients.values(), parts) + term.constant


def _symbols(declared: Iterable[Expression]) -> list[Symbol]:
    return [next(iter(term.coefficients)) for expression in declared for term in expression.terms.flat]
