"""A stage's rules as rows over extra binary columns.

A row that a rule may waive becomes `term <= M · waived`, where the big-M is the term's largest value over the
stage's relaxation. If that depends on the incoming state or the uncertainty, it is found anew for each solve. A term
with no largest value gets an M that solvers read as infinite: they keep it out of the matrix, and branch on its switch.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rulebound.modeling.check import TOLERANCE
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.declarations import Domain
from rulebound.modeling.features import Features
from rulebound.modeling.form import LOOSE_ACCURACY, FormBuilder, Origin, size_of
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import (
    Apply,
    Atom,
    Symbol,
    Term,
    apply,
    atoms_of,
    is_maximum,
    linear_form,
    sum_of,
)
from rulebound.multistage.backends.linear_stage import LinearStage
from rulebound.multistage.model.form import StageForm
from rulebound.programs.program import Instance
from rulebound.programs.scaling import find_scaling
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.solvers.libraries.certificates import descent_direction
from rulebound.solvers.libraries.highs import Highs

# Each big-M exceeds its term by these shares of itself and of the term's size, so that a waived row never takes a dual
# or a gradient.
_RELATIVE_PADDING, _ABSOLUTE_PADDING = 1e-4, 1e-4
_ENDLESS = 1e30  # Times the term's size.
_ROUND_OFF = TOLERANCE / 2  # Of a state's size. Up to there, the check still takes the opposite row to hold.


@dataclass(eq=False, repr=False)
class RuleForm(StageForm):
    """A linear `StageForm` without rules. Its first columns, rows and parameters are those of the form it came from.

    Attributes:
        relaxation: that form without its rules and integers, but with the bounds that the rules imply.
        thresholds: the terms of the strict rows on the incoming state alone. Each has a further parameter, which is
            1 where the row is known to hold and so needs no margin, and else 0.
        given: for each parameter after those, the term whose largest value over the relaxation it stands for.
        endless: the rows whose big-M is infinite, each with its switch.
    """

    relaxation: StageForm = field(kw_only=True)
    thresholds: list[Term] = field(kw_only=True)
    given: list[Term] = field(kw_only=True)
    endless: dict[int, Term] = field(kw_only=True)

    def relaxed(self) -> "RuleForm":
        """Without whole numbers. The least fraction of a switch then waives an endless row."""
        rows = [Row(self.endless[i] - 2.0, "<=") if i in self.endless else row for i, row in enumerate(self.rows)]
        return self.variant(integer=np.zeros_like(self.integer), written=[], rows=rows)

    def passed_thresholds(self, incoming: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
        """`[B, thresholds]`. A state that is past one by no more than a solver's round-off has not passed it."""
        if not self.thresholds:
            return np.zeros((len(incoming), 0))
        values = self.derive(_threshold_values).evaluate(np.hstack([incoming, uncertainty]))
        return 1.0 * (values < 0)


def _threshold_values(form: Any) -> Features:
    symbols = [*form.columns[: form.state_size], *form.relaxation.parameters]
    own = [Term({atom: a for atom, a in term.coefficients.items() if atom.degree}) for term in form.thresholds]
    margins = [_ROUND_OFF * size_of(term, form.atom_sizes) for term in own]
    return Features(symbols, [term + margin for term, margin in zip(form.thresholds, margins, strict=True)])


class _Endless(Exception):
    """A term has no largest value."""


def without_rules(form: StageForm, *, probes: bool = True) -> RuleForm:
    """The form's `RuleForm`, built once. Without `probes`, a big-M that would be found for each solve is infinite."""
    return form.derive(_write_rules if probes else _write_rules_without_probes)


def _write_rules_without_probes(form: StageForm) -> RuleForm:
    return _write_rules(form, probes=False)


def _write_rules(form: StageForm, *, probes: bool = True) -> RuleForm:
    resolver = Resolver()
    formulas = [resolver(rule.formula, in_rule=True) for rule in form.rules]
    writer = _Writer(form, [row.term for formula in formulas for row in formula.rows() if row.sense == "<"], probes)
    for rule, formula in zip(form.rules, formulas, strict=True):
        writer.require(formula, Term({}), rule)
    return writer.builder.build(
        RuleForm,
        rules=[],
        parameters=writer.parameters,
        relaxation=writer.relaxation,
        thresholds=list(writer.passed),
        given=writer.given,
        endless=writer.endless,
    )


class _Writer:
    """Adds the rules' rows to `builder`, and collects the fields of the `RuleForm`."""

    def __init__(self, form: StageForm, strict: list[Term], probes: bool) -> None:
        self._probes, self.builder = probes, FormBuilder(form)
        self.parameters = list(form.parameters)
        self.given: list[Term] = []
        self.endless: dict[int, Term] = {}
        later = set(form.columns[form.state_size :])
        thresholds = [term for term in strict if term.degree and later.isdisjoint(atoms_of([term]))]
        self.passed = {term: self._parameter("passed") for term in dict.fromkeys(thresholds)}
        lower, upper = form.lower.copy(), form.upper.copy()
        for rule in form.rules:
            for symbol, (least, most) in _implied_bounds(rule.formula).items():
                if (j := form.position[symbol]) >= form.state_size:
                    lower[j], upper[j] = max(lower[j], least), min(upper[j], most)
        lower, upper = np.minimum(lower, upper), np.maximum(lower, upper)  # Rounding may cross two that meet.
        continuous = np.zeros_like(form.integer)
        self.relaxation = form.variant(rules=[], written=[], integer=continuous, lower=lower, upper=upper)
        if form.rules:
            certain = [row for row in form.rows if all(_is_column(atom) for atom in row.term.coefficients)]
            self._certain, self._whole = self._instance(certain), self._instance(form.rows)
            self._whole.lower[: form.state_size] = self._whole.upper[: form.state_size] = 0
            self._reaches: dict[frozenset, Term] = {}

    def require(self, formula: Formula, waived: Term, rule: Origin) -> None:
        """Add rows by which `formula` holds unless `waived`, which is 0 or 1, is 1."""
        if isinstance(formula, Row):
            self._require_row(formula, waived, rule)
            return
        assert isinstance(formula, AtLeast)
        count, children = formula.count, formula.children
        if count > len(children):
            self.builder.append(Row(-waived + 1.0, "<="), rule)
        elif count == len(children):
            for child in children:
                self.require(child, waived, rule)
        elif count > 0:
            # A waived child may hold all the same, so exactly `count` can be in force. Each has a column of its own:
            # in `M · (1 − column)`, round-off of the size of M would be left in a row that is in force.
            waivers = [self.builder.column("waived", Domain(0.0, 1.0, integer=True), 1.0) for _ in children]
            total = sum_of(waivers)
            self.builder.append(Row(total - waived * count - (len(children) - count), "=="), rule)
            for child, waiver in zip(children, waivers, strict=True):
                self.require(child, waiver, rule)

    def _require_row(self, row: Row, waived: Term, rule: Origin) -> None:
        if not row.term.degree:  # It is 1 where the condition fails, and else 0.
            self.builder.append(Row(row.term - waived, "<="), rule)
            return
        term = self.builder.tightened(row.term, LOOSE_ACCURACY) if row.sense == "<" else row.term
        if row.sense == "<" and row.term in self.passed:
            term -= (term - row.term) * self.passed[row.term]
        for side in (term, -term) if row.sense == "==" else (term,):
            if not self._follows_from_bounds(side):
                size, lifted = size_of(side, self.builder.sizes), self.builder.lift(side)
                try:
                    reach = self._reach(side) * (1 + _RELATIVE_PADDING)
                    big_m = apply("max", reach, Term({})) + _ABSOLUTE_PADDING * size
                except _Endless:
                    big_m = Term({}, _ENDLESS * size)
                    if waived.degree:
                        self.endless[len(self.builder.rows)] = waived
                self.builder.append(Row(lifted - big_m * waived, "<="), rule)

    def _follows_from_bounds(self, term: Term) -> bool:
        """Whether the declared bounds make `term <= 0` hold. Those that the rules imply hold only through such rows."""
        form, most = self.builder.form, term.constant
        for atom, weight in term.coefficients.items():
            if not _is_column(atom):
                return False
            most += weight * (form.upper if weight > 0 else form.lower)[form.position[atom]]  # type: ignore[index]
        return most <= 0

    def _reach(self, term: Term) -> Term:
        """An upper bound on `term` over the relaxation, in terms of parameters."""
        coefficients, reach = linear_form(term)
        for atom in [atom for atom in coefficients if isinstance(atom, Apply) and is_maximum(atom)]:
            reach += coefficients.pop(atom) * apply("max", *(self._reach(piece) for piece in atom.args))
        key = frozenset(
            (atom, weight.constant if weight.is_constant else weight) for atom, weight in coefficients.items()
        )
        if key not in self._reaches:
            self._reaches[key] = self._linear_reach(coefficients)
        return reach + self._reaches[key]

    def _linear_reach(self, coefficients: dict[Any, Term]) -> Term:
        form, certain = self.relaxation, all(weight.is_constant for weight in coefficients.values())
        places, cost = [form.position[symbol] for symbol in coefficients], np.zeros(len(form.columns))
        cost[places] = [-weight.constant if weight.is_constant else -1.0 for weight in coefficients.values()]
        cost *= self._units
        unit = np.abs(cost).max(initial=0.0) or 1.0
        answer = Highs().solve(self._certain._replace(cost=cost / unit))
        if certain and answer.status in (OPTIMAL, INFEASIBLE):  # With no point at all, any number will do.
            return Term({}, float(-cost @ answer.x))
        if not self._probes or (certain and descent_direction(self._whole._replace(cost=cost / unit)) @ cost < 0):
            raise _Endless
        self.given.append(sum((Term({symbol: 1.0}) * weight for symbol, weight in coefficients.items()), Term({})))
        return self._parameter("reach")

    def _parameter(self, name: str) -> Term:
        self.parameters.append(Symbol(f"{name}{len(self.parameters)}", None, len(self.parameters), decision=False))
        return Term({self.parameters[-1]: 1.0})

    def _instance(self, rows: list[Row]) -> Instance:
        """The scaled relaxation with these rows alone. Only the signs of its uncertain data mean anything."""
        stage = LinearStage(self.relaxation.variant(rows=rows, cost=Term({})), reduce=False)
        program, theta = stage.family, np.ones(stage.width)
        units = find_scaling(program.at(theta), program.sizes).units  # type: ignore[arg-type]
        self._units = units[: program.shape[1]]
        return program.scaled(units).at(theta)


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
