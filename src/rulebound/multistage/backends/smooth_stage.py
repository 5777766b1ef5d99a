"""A quadratic, conic or nonlinear stage: its structure, and its functions as a block of a program."""

import functools
from dataclasses import dataclass, field
from typing import Any

import casadi
import numpy as np

from rulebound.modeling.cones import ConeWriter
from rulebound.modeling.form import FormBuilder
from rulebound.modeling.formulas import Row
from rulebound.modeling.lowering import to_casadi
from rulebound.modeling.terms import Atom, Symbol, Term
from rulebound.multistage.backends.parameters import Parameters
from rulebound.multistage.model.form import StageForm
from rulebound.programs.semidefinite import is_semidefinite
from rulebound.programs.smooth import Block


@dataclass(eq=False, repr=False)
class SmoothForm(StageForm):
    """A `StageForm` whose convex norms have become cones. Its first columns and rows are those that it had.

    Attributes:
        cones: for each, its row and its columns, as in `Smooth.cones`.
        conditions: functions of the uncertainties that only `Features` can evaluate. They follow those as parameters.
    """

    cones: list[tuple[int, np.ndarray]] = field(kw_only=True)
    conditions: list[Atom] = field(kw_only=True)

    @functools.cached_property
    def features(self) -> Parameters:
        return Parameters(self.parameters[: len(self.parameters) - len(self.conditions)], self.conditions)

    @functools.cached_property
    def is_conic(self) -> bool:
        """Whether the cost is convex and at most quadratic, and every row is linear or a cone."""
        cones = {row for row, _ in self.cones}
        if self.cost.degree > 2 or any(row.term.degree > 1 for i, row in enumerate(self.rows) if i not in cones):
            return False
        x, _, cost, _ = self.expressions
        hessian = casadi.hessian(cost, x)[0]
        return hessian.is_constant() and is_semidefinite(casadi.DM(hessian).sparse())

    @functools.cached_property
    def expressions(self) -> tuple[Any, Any, Any, Any]:
        """The columns, the uncertainties, the cost and the rows, in CasADi's `SX`."""
        x, w = casadi.SX.sym("x", len(self.columns)), casadi.SX.sym("w", len(self.parameters))
        symbols = dict(zip([*self.columns, *self.parameters], [*x.nonzeros(), *w.nonzeros()], strict=True))
        lowered = to_casadi([self.cost, *(row.term for row in self.rows)], symbols)
        return x, w, lowered[0], lowered[1:, 0]

    def block(self, penalty: np.ndarray, penalty_l2: np.ndarray) -> Block:
        """The stage's functions, and `outgoing − over + under == target` for L1 penalties.

        Its variables are the columns, `over`, `under`, the targets and the parameters; its weights are those of the
        cost and of the penalties. Its notes are the cost, and the Lagrangian's slope in the incoming state.
        """
        columns, w, cost, rows = self.expressions
        n, priced = self.state_size, np.flatnonzero(penalty).tolist()
        over, under = casadi.SX.sym("over", len(priced)), casadi.SX.sym("under", len(priced))
        targets, weights = casadi.SX.sym("target", n), casadi.SX.sym("weight", 2)
        miss = columns[n : 2 * n, 0] - targets
        penalties = casadi.dot(casadi.DM(penalty[priced]), over + under) + casadi.dot(casadi.DM(penalty_l2), miss**2)
        f = weights[0] * cost + weights[1] * penalties
        g = casadi.vertcat(rows, miss[priced, 0] - over + under)
        x, y = casadi.vertcat(columns, over, under, targets, w), casadi.SX.sym("y", g.numel())
        notes = casadi.vertcat(cost, casadi.gradient(f + casadi.dot(y, g), columns[:n, 0]))
        return Block(x, y, weights, x.numel() - w.numel(), f, g, notes)


def with_cones(form: StageForm) -> SmoothForm:
    """The form's `SmoothForm`, built once."""
    return form.derive(_write_cones)


def _write_cones(form: StageForm) -> SmoothForm:
    writer = ConeWriter(FormBuilder(form), 2 * form.state_size)  # The states' units are settled with other stages.
    parameters, conditions = list(form.parameters), list[Atom]()
    cost = writer.with_cones(form.cost, None)
    for i, row in enumerate(form.rows):
        if row.term.coefficients and not row.term.degree:
            conditions += row.term.coefficients
            symbols = [Symbol("condition", None, len(parameters), decision=False) for _ in row.term.coefficients]
            parameters += symbols
            term = Term(dict(zip(symbols, row.term.coefficients.values(), strict=True)), row.term.constant)
            writer.builder.rows[i] = Row(term, row.sense, row.flipped)
        elif row.sense == "<=":
            writer.builder.rows[i] = Row(writer.with_cones(row.term, form.origins[i]), "<=", row.flipped)
    return writer.builder.build(SmoothForm, cost=cost, parameters=parameters, cones=writer.cones, conditions=conditions)
