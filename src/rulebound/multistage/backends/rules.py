"""A stage's rules as rows over extra binary columns.

A row that a rule may waive becomes `term <= M · waived`, where the big-M is the term's largest value over the
stage's relaxation. If that depends on the incoming state or the uncertainty, it is found anew for each solve.
"""

import weakref
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, apply, is_maximum, linear_form, weighted_sum
from rulebound.multistage.backends.linear_stage import LinearStage
from rulebound.multistage.model.form import STRICT_MARGIN, Origin, StageForm
from rulebound.multistage.model.stage import Domain
from rulebound.programs.program import Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.solvers.certificates import descent_direction
from rulebound.solvers.libraries.highs import Highs

# Each big-M exceeds its term by these, relative and absolute, so that a waived row never takes a dual or a gradient.
_PADDING = 1e-4, 1e-6


class RuleForm(StageForm):
    """A linear `StageForm` without rules. Its first columns, rows and parameters are those of the form it came from.

    Attributes:
        relaxation: that form without its rules and integers, but with the bounds that the rules imply.
        given: for each further parameter, what it stands for: the largest value of a term over the relaxation, or, for
            a row without decisions, 0 if it holds and 1 if it does not.
    """

    def __init__(self, form: StageForm) -> None:
        self._copy(form)
        self.rules, self.given = [], list[Term | Row]()
        lower, upper = form.lower.copy(), form.upper.copy()
        for rule in form.rules:
            for symbol, (least, most) in _implied_bounds(rule.formula).items():
                j = form.position[symbol]
                lower[j], upper[j] = max(lower[j], least), min(upper[j], most)
        self.relaxation = form.variant(rules=[], integer=np.zeros_like(form.integer), lower=lower, upper=upper)
        if form.rules:
            certain = [row for row in form.rows if all(_is_column(atom) for atom in row.term.coefficients)]
            self._certain, self._whole = self._program(certain), self._program(form.rows)
            self._whole.lower[: form.state_size] = self._whole.upper[: form.state_size] = 0
            self._reaches: dict[frozenset, Term] = {}
        for self._rule in form.rules:
            self._require(self._rule.formula, Term({}))
        self._freeze()

    def _require(self, formula: Formula, waived: Term) -> None:
        """Add rows by which `formula` holds unless `waived`, which is 0 or 1, is 1."""
        if isinstance(formula, Row):
            self._require_row(formula, waived)
            return
        assert isinstance(formula, AtLeast)
        count, children = formula.count, formula.children
        if count > len(children):
            self._append(-waived + 1.0, "<=")
        elif count == len(children):
            for child in children:
                self._require(child, waived)
        elif count > 0:
            # A waived child may hold all the same, so exactly `count` can be in force. Each has a column of its own:
            # in `M · (1 − column)`, round-off of the size of M would be left in a row that is in force.
            waivers = [self._column("waived", Domain(0.0, 1.0, integer=True)) for _ in children]
            self._append(weighted_sum([1.0] * len(waivers), waivers) - waived * count - (len(children) - count), "==")
            for child, waiver in zip(children, waivers, strict=True):
                self._require(child, waiver)

    def _require_row(self, row: Row, waived: Term) -> None:
        if np.isinf(row.term.constant):
            self._append((-waived + 1.0) * float(row.term.constant > 0 or row.sense == "=="), "<=")
            return
        if not row.term.degree:
            self._append(self._parameter(row) - waived, "<=")
            return
        margin = STRICT_MARGIN * max(1.0, abs(row.term.constant)) if row.sense == "<" else 0.0
        for term in (row.term, -row.term) if row.sense == "==" else (row.term + margin,):
            reach = self._reach(term)
            if not reach.is_constant or reach.constant > 0:
                padded = reach + apply("max", reach, -reach) * _PADDING[0] + _PADDING[1]
                self._append(self._lift(term) - padded * waived, "<=")

    def _reach(self, term: Term) -> Term:
        """An upper bound on `term` over the relaxation, in terms of parameters."""
        coefficients, reach = linear_form(term)
        for atom in [atom for atom in coefficients if isinstance(atom, Apply) and is_maximum(atom)]:
            reach += coefficients.pop(atom) * apply("max", *map(self._reach, atom.args))
        key = frozenset(
            (atom, weight.constant if weight.is_constant else weight) for atom, weight in coefficients.items()
        )
        if key not in self._reaches:
            self._reaches[key] = self._linear_reach(coefficients)
        return reach + self._reaches[key]

    def _linear_reach(self, coefficients: dict[Any, Term]) -> Term:
        certain = all(weight.is_constant for weight in coefficients.values())
        places, cost = [self.position[symbol] for symbol in coefficients], np.zeros_like(self._certain.cost)
        cost[places] = [-weight.constant if weight.is_constant else -1.0 for weight in coefficients.values()]
        answer = Highs().solve(self._certain._replace(cost=cost))
        if certain and answer.status in (OPTIMAL, INFEASIBLE):  # With no point at all, any number will do.
            return Term({}, float(-cost @ answer.x))
        direction = descent_direction(self._whole._replace(cost=cost))
        for j in places if certain else ():
            if direction[j] * cost[j] < 0:
                raise unbounded_error(self._rule, self.columns[j].name, "an upper" if direction[j] > 0 else "a lower")
        return self._parameter(sum((Term({symbol: 1.0}) * weight for symbol, weight in coefficients.items()), Term({})))

    def _parameter(self, meaning: Term | Row) -> Term:
        self.given.append(meaning)
        self.parameters.append(Symbol(f"given{len(self.given)}", None, len(self.parameters), decision=False))
        return Term({self.parameters[-1]: 1.0})

    def _append(self, term: Term, sense: str) -> None:
        self.rows.append(Row(term, sense))
        self.origins.append(self._rule)

    def _program(self, rows: list[Row]) -> Instance:
        """The relaxation with these rows alone. Only the signs of its uncertain data mean anything."""
        stage = LinearStage(self.relaxation.variant(rows=rows, cost=Term({})), reduce=False)
        return stage.family.at(np.ones(stage.width))


def unbounded_error(rule: Origin | str, what: str, side: str) -> ModelError:
    return ModelError(
        f'the rule {rule} needs {side} bound on "{what}", and neither its own bounds nor the stage\'s other '
        "constraints give one. Declare it with a bound that it never needs to pass."
    )


def _is_column(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and atom.degree > 0


def _implied_bounds(formula: Formula) -> dict[Any, tuple[float, float]]:
    """Bounds on single decisions that hold wherever `formula` does, as 0 and 5 for `(x == 0) | (2 <= x <= 5)`."""
    if isinstance(formula, Row):
        if len(formula.term.coefficients) != 1 or not _is_column(symbol := next(iter(formula.term.coefficients))):
            return {}
        weight = formula.term.coefficients[symbol]
        limit, equal = -formula.term.constant / weight, formula.sense == "=="
        return {symbol: (limit if equal or weight < 0 else -np.inf, limit if equal or weight > 0 else np.inf)}
    assert isinstance(formula, AtLeast)
    found: dict[Any, list[tuple[float, float]]] = {}
    for child in formula.children:
        for symbol, bounds in _implied_bounds(child).items():
            found.setdefault(symbol, []).append(bounds)
    spare = len(formula.children) - formula.count  # So many children may fail, and they may be the tightest.
    return {
        symbol: (sorted(low for low, _ in bounds)[-1 - spare], sorted(high for _, high in bounds)[spare])
        for symbol, bounds in found.items()
        if 0 <= spare < len(bounds)
    }


_rule_forms: "weakref.WeakKeyDictionary[StageForm, RuleForm]" = weakref.WeakKeyDictionary()


def without_rules(form: StageForm) -> RuleForm:
    """The form's `RuleForm`, built once. Raises `ModelError` if a rule has an unbounded term."""
    if form not in _rule_forms:
        _rule_forms[form] = RuleForm(form)
    return _rule_forms[form]
