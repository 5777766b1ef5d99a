"""A model as a `Program`, and what carries a sample's numbers there and back."""

import functools
from dataclasses import replace

import numpy as np
from scipy import sparse

from rulebound.errors import ModelError
from rulebound.modeling.check import Check
from rulebound.modeling.convexity import ConvexityProver
from rulebound.modeling.features import Features
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.linear_program import Places
from rulebound.modeling.precision import DOUBLE, data_rounding
from rulebound.modeling.rounding import shares_of_functions
from rulebound.modeling.terms import FUNCTIONS, Apply, Term
from rulebound.modeling.text import format_term, shorten
from rulebound.programs.program import Program, Rules
from rulebound.programs.semidefinite import SemidefiniteTest, is_semidefinite
from rulebound.programs.table import AT_MOST, EQUAL
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.conic import ConicWriter, NotConic
from rulebound.projection.forms import compile_form
from rulebound.projection.numeric import Compiler, NumericModel, counting

_PAID = 1e-7  # Of a row's terms.


class _Varies(Exception):
    """The answer depends on the parameters."""


class Lowered:
    """The first columns of `program` are the model's. Its θ is the parameters, any predictions, and then functions.

    With `is_single`, strict rows survive the rounding of the answer to float32. With `by_barrier`, cones become
    smooth rows.
    """

    def __init__(
        self, model: NumericModel, norm: str = "l2", is_single: bool = False, by_barrier: bool = False
    ) -> None:
        self.model, self.form = model, compile_form(model, norm, is_single)
        self.num_given, self.num_inputs = model.parameters.num_given, len(self.form.parameters)
        self._rates: dict[int, Term] = {}
        self._factors_by_name: dict[str, Features] = {}
        self.program = (None if by_barrier else self._conic()) or self._smooth()
        if self.form.rules:
            compiler = Compiler(self._places)
            root = conjunction(_node(compiler, rule.formula) for rule in self.form.rules)
            self.program = replace(self.program, rules=Rules(compiler.builder.build(), root))
        if self.form.is_discrete and (self.program.smooth is not None or self.program.cones):
            self._refuse_choices()
        self._factors = self._places.affine(self.form.factors) if self.form.factors else None
        is_priced = model.statement.soft or model.statement.objective is not None
        curved = [row for formula in self.form.written for row in formula.rows() if is_priced and row.term.degree > 1]
        free = np.full(len(self.form.columns), np.inf)
        self.has_curved_breaches, given = bool(curved), self.form.parameters[: self.num_given]
        self._breach_check = Check(self.form.position, given, curved, -free, free, free < 0) if curved else None  # type: ignore[arg-type]
        self.width, functions = len(self._places), list(self._places)[self.num_inputs :]
        self._functions = Features(self.form.parameters, functions) if functions else None
        hessian = self.program.hessian
        self._test = SemidefiniteTest(hessian, self.width) if hessian and self.program.hessian_varies else None

    def theta(self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """`[B, width]`, from a `ProjectionBatch`."""
        inputs = features[:, : self.num_given]
        if self.num_inputs > self.num_given:
            inputs = np.concatenate([inputs, predictions], axis=1) if self.num_given else predictions
        if self._functions is None:
            return np.ascontiguousarray(inputs)
        if len(precision) > 1:
            precision = np.append(precision, np.full(self.num_inputs - self.num_given, DOUBLE, np.int8))
        return np.concatenate([inputs, self._functions.evaluate(inputs, precision)], axis=1)

    def pull_back(self, theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a gradient in θ, those in the predictions and in the model's features."""
        inputs, model = gradient[:, : self.num_inputs], self.model
        if self._functions is not None and gradient[:, self.num_inputs :].any():
            inputs = inputs + self._functions.pull_back(theta[:, : self.num_inputs], gradient[:, self.num_inputs :])
        to_features, to_predictions = inputs[:, : self.num_given], inputs[:, self.num_given :]
        if model.parameters.width > self.num_given:
            to_features = np.hstack([to_features, np.zeros((len(theta), model.parameters.width - self.num_given))])
        return to_predictions if to_predictions.shape[1] else np.zeros((len(theta), model.num_outputs)), to_features

    def cost_slopes(self, theta: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The partial derivatives of the form's cost in its columns and in θ. Its maxima are columns, not kinks."""
        columns = list(self.form.position.values())
        slopes = self._cost.pull_back(np.hstack([x[:, columns], theta[:, : self.num_inputs]]), np.ones((len(x), 1)))
        to_x, to_theta = np.zeros((len(x), len(self.form.columns))), np.zeros(theta.shape)
        np.add.at(to_x.T, columns, slopes[:, : len(columns)].T)
        to_theta[:, : self.num_inputs] = slopes[:, len(columns) :]
        return to_x, to_theta

    @functools.cached_property
    def _cost(self) -> Features:
        return Features([*self.form.position, *self.form.parameters], [self.form.cost])

    def has_loose_columns(self, theta: np.ndarray) -> np.ndarray:
        """`[B]`: whether a part of the cost has a factor of zero, so that nothing presses its column down onto it."""
        return np.zeros(len(theta), bool) if self._factors is None else (self._factors.at(theta) == 0).any(axis=1)

    def rounding(self, theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """`[width]`: the share of itself by which each entry of one θ may be off, given the features' `noise`."""
        shares, own, inputs = np.zeros(self.width), theta[None], self.num_inputs
        shares[: self.num_given] = noise[: self.num_given] / 2

        def pull_back(gradient: np.ndarray) -> np.ndarray:
            return self.pull_back(own, np.pad(gradient, ((0, 0), (inputs, 0))))[1][:, : self.num_given]

        if shares.any() and self._functions is not None:
            errors = (np.abs(own) * shares)[:, : self.num_given]
            shares[inputs:] = shares_of_functions(own[:, inputs:], errors, pull_back)[0]
        return shares

    def duals(self, name: str, theta: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """`[B, *shape]`: the rise of the objective, as written, for a unit more on the right of a constraint."""
        places = self.form.constraints[name]
        own = self._summed(name, duals)
        values = own * np.where(own == 0, 0.0, self._dual_factors(name).evaluate(theta[:, : self.num_inputs]))
        return values.reshape(len(theta), *places.shape) + 0.0

    def pull_back_duals(
        self, name: str, theta: np.ndarray, duals: np.ndarray, gradients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """From a gradient `[B, rows]` in a constraint's duals, those in the program's duals and directly in θ."""
        rows, inputs, factors = (
            self.form.constraints[name].ravel(),
            theta[:, : self.num_inputs],
            self._dual_factors(name),
        )
        to_duals, to_theta = np.zeros(duals.shape), np.zeros(theta.shape)
        to_duals[:, rows] = gradients * np.nan_to_num(factors.evaluate(inputs), posinf=0.0, neginf=0.0)
        if further := self.form.further.get(name):
            to_duals[:, further[1]] = to_duals[:, rows[further[0]]]
        to_theta[:, : self.num_inputs] = factors.pull_back(inputs, gradients * self._summed(name, duals))
        return to_duals, to_theta

    def _summed(self, name: str, duals: np.ndarray) -> np.ndarray:
        """`[B, parts]`: the program's duals of a constraint, over all the rows that each part has become."""
        own = duals[:, self.form.constraints[name].ravel()]
        if further := self.form.further.get(name):
            np.add.at(own.T, further[0], duals[:, further[1]].T)
        return own

    def _dual_factors(self, name: str) -> Features:
        """What the program's duals are multiplied by, to be those of a constraint as it was written."""
        if name not in self._factors_by_name:
            sign, one = -1.0 if self.model.statement.maximizes else 1.0, Term({}, 1.0)
            rows = self.form.constraints[name].ravel().tolist()
            terms = [self._rates.get(i, one) * (-sign if self.form.rows[i].flipped else sign) for i in rows]
            self._factors_by_name[name] = Features(self.form.parameters, terms)
        return self._factors_by_name[name]

    def empty_rows(self, theta: np.ndarray) -> np.ndarray | None:
        """`[B, m]`: the rows whose coefficients are parameters that are all zero, as in padding; None if none is."""
        if self._row_parameters is None or (theta[:, self._row_parameters[0]] != 0).all():
            return None
        _, is_varying, reads = self._row_parameters
        return is_varying & ((reads @ np.abs(theta).T).T == 0)

    @functools.cached_property
    def _row_parameters(self) -> tuple[np.ndarray, np.ndarray, sparse.csr_array] | None:
        """One parameter of each row with no constant coefficient, which rows those are, and all that each reads."""
        entries, rows, m = self.program.entries, self.program.rows, self.program.shape[0]
        reads = sparse.csr_array((np.abs(entries.slope), (rows[entries.index], entries.parameter)), (m, self.width))
        is_varying = (np.diff(reads.indptr) > 0) & (np.bincount(rows, entries.base != 0, m) == 0)
        return (reads.indices[reads.indptr[:-1][is_varying]], is_varying, reads) if is_varying.any() else None

    def pays_for(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        """`[B]`: whether the columns of soft nonlinear rows cover their breaches. No check of the model sees that."""
        if self._breach_check is None:
            return np.ones(len(x), bool)
        points = x[:, : len(self.form.columns)]
        return self._breach_check.passes(points, features, self.form.sizes, nonlinear_tolerance=_PAID)

    def is_semidefinite(self, theta: np.ndarray, precision: np.ndarray) -> np.ndarray | None:
        """`[B]`: whether an objective is convex as far as that depends on the parameters; None if it does not."""
        results = None if self._factors is None else self._factors.at(theta).min(axis=1) >= 0
        if self._test is None:
            return results
        is_semidefinite = self._test(theta, max(data_rounding(code) for code in set(precision.tolist())))
        return is_semidefinite if results is None else results & is_semidefinite

    def is_convex(self, theta: np.ndarray, with_cost: bool = True) -> np.ndarray:
        """`[B]`: whether a program with smooth functions is proved convex."""
        if (known := self._is_always_convex[with_cost]) is not None:
            return np.full(len(theta), known)
        if self._prove(theta, with_cost):
            return np.ones(len(theta), bool)
        return np.array([len(theta) > 1 and self._prove(own[None], with_cost) for own in theta], bool)

    @functools.cached_property
    def _is_always_convex(self) -> list[bool | None]:
        results: list[bool | None] = []
        for with_cost in (False, True):
            try:
                results.append(self._prove(None, with_cost))
            except _Varies:
                results.append(None)
        return results

    def _prove(self, theta: np.ndarray | None, with_cost: bool) -> bool:
        form, values = self.form, functools.partial(self._values, theta)
        if any(row.sense == "==" and row.term.degree > 1 for row in form.rows):
            return False
        prover = ConvexityProver(form.position, form.lower, form.upper, values, 1 if theta is None else len(theta))
        with np.errstate(all="ignore"):
            return all(map(prover.is_convex_row, form.rows)) and (not with_cost or prover.is_convex(form.cost))

    def _values(self, theta: np.ndarray | None, term: Term) -> np.ndarray:
        """`[B]`, of a term without decisions that is a few steps away from θ."""
        if theta is None:
            raise _Varies
        total = np.full(len(theta), term.constant)
        for atom, weight in term.coefficients.items():
            if isinstance(atom, Apply) and atom not in self._places:
                with np.errstate(all="ignore"):
                    args = [self._values(theta, arg) for arg in atom.args]
                    total += weight * np.array(list(map(FUNCTIONS[atom.op], *args)))
            else:
                total += weight * theta[:, self._places[atom]]
        return total

    def _conic(self) -> Program | None:
        self._places = Places(self.form.parameters)
        try:
            writer = ConicWriter(self.form, self._places, self.model.statement.cones)
        except NotConic:
            return None
        hessian, n = writer.program.hessian, writer.program.shape[1]
        if hessian is not None and not writer.program.hessian_varies:
            matrix = sparse.csr_array((hessian.entries.base, (hessian.rows, hessian.columns)), (n, n))
            if not is_semidefinite(matrix):
                return None
        self._rates = writer.rates
        return writer.program

    def _smooth(self) -> Program:
        from rulebound.projection.nonlinear import smooth_program

        if self.form.is_discrete:
            self._refuse_choices()
        self._places = Places(self.form.parameters)
        return smooth_program(self.model, self.form, self._places, self.num_inputs - self.num_given)

    def _refuse_choices(self) -> None:
        form = self.form
        curved = [f"the constraint {o}" for o, row in zip(form.origins, form.rows, strict=True) if row.term.degree > 1]
        curved += [f"its {cone.kind} cone" for cone in self.model.statement.cones]
        culprit = curved[0] if curved else f"the objective {shorten(format_term(form.cost), 80)}"
        raise ModelError(
            "a model with rules or whole numbers must have linear rows, and an objective that is linear or convex "
            f"quadratic, but {culprit} is not so. Replace it with linear pieces, such as an rb.maximum of tangents. "
            "If rounding has left a constant matrix indefinite, pass it as a parameter."
        )


def _node(compiler: Compiler, formula: Formula) -> Node:
    if isinstance(formula, AtLeast):
        return counting(formula.count, [_node(compiler, child) for child in formula.children])
    assert isinstance(formula, Row)
    return Node([compiler.builder.add(compiler.linear(formula.term), EQUAL if formula.sense == "==" else AT_MOST)])
