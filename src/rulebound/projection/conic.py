"""A form whose rows are linear, cones or convex quadratics, and whose cost is at most quadratic, as a `Program`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.form import FormBuilder, Origin, size_of
from rulebound.modeling.formulas import Row
from rulebound.modeling.linear_program import Places, linear_program
from rulebound.modeling.memberships import Membership
from rulebound.modeling.quadratic import Product, expand, split_quadratic, square_roots
from rulebound.modeling.terms import Apply, Atom, Term, apply, has_decisions, has_functions, substitute
from rulebound.programs.affine import Affine
from rulebound.programs.cones import SECOND_ORDER, Cone
from rulebound.programs.program import Program
from rulebound.projection.forms import ModelForm

_SHORT_SQUARE = 6  # A longer term gets a column of its own before it is squared, which keeps the Hessian sparse.
_ZERO = Term({})


class NotConic(Exception):
    """The form has some other function."""


class ConicWriter:
    """`program` has the form's columns and rows first. `rates` has, for a row that was rescaled, what its dual must be
    multiplied by."""

    def __init__(self, form: ModelForm, places: Places, cones: Sequence[Membership]) -> None:
        self._builder, self._cones, self._tips = FormBuilder(form), list[Cone](), dict[Atom, Term]()
        self.rates: dict[int, Term] = {}
        for i, row in enumerate(form.rows):
            if has_functions(row.term) and row.term.degree > 1:
                if row.sense == "==":
                    raise NotConic
                self._builder.rows[i] = Row(self._linear_row(row.term, i), "<=", row.flipped)
        for kind, members, power in cones:
            self._add_cone(kind, list(members), power)
        products, cost = split_quadratic(self._without_norms(form.cost))
        products = list(map(self._shortened, products))
        form = self._builder.build(ModelForm, cost=cost)
        self.program: Program = replace(linear_program(form, places)[0], cones=tuple(self._cones))
        if products:
            hessian, slopes = expand(products, form.position, len(form.columns), places)
            both = Affine.stack([self.program.cost, slopes])
            cost_vector = both.scatter(np.tile(np.arange(len(form.columns)), 2), len(form.columns))
            self.program = replace(self.program, hessian=hessian, cost=cost_vector)

    def _linear_row(self, term: Term, row: int) -> Term:
        """A linear term that can be at most zero where `term` is."""
        products, rest = split_quadratic(self._without_norms(term))
        if not products:
            return rest
        if (roots := square_roots(products)) is None:
            raise NotConic
        if not has_decisions(rest):
            radius = apply("sqrt", apply("max", -rest, _ZERO))
            self.rates[row] = Term({}, 0.5) / radius if radius.coefficients or radius.constant else _ZERO
            return self._tip(roots) - radius + apply("max", rest, _ZERO)
        size = size_of(rest, self._builder.sizes)
        total = self._builder.column("squares", Domain(), size)
        self._add_cone(SECOND_ORDER, [total + size, total - size, *(root * (2 * size**0.5) for root in roots)])
        return rest + total

    def _without_norms(self, term: Term) -> Term:
        """`term` with the tip of a cone in place of each norm. What is left must be at most quadratic."""
        if term.degree <= 2:
            return term
        for atom, weight in term.coefficients.items():
            if atom.degree <= 2:
                continue
            if not (isinstance(atom, Apply) and atom.op == "norm" and weight > 0):
                raise NotConic
            if atom not in self._tips:
                self._tips[atom] = self._tip(list(atom.args))
        return substitute(term, self._tips)

    def _tip(self, entries: list[Term]) -> Term:
        return self._add_cone(SECOND_ORDER, [None, *entries])[0]

    def _add_cone(self, kind: str, members: list[Term | None], power: float = 0.0) -> list[Term]:
        """Each member gets a column of its own, which is free where it is None."""
        first = len(self._builder.columns)
        columns = [self._copy(member) for member in members]
        self._cones.append(Cone(kind, len(self._builder.rows), first + np.arange(len(members)), power))
        self._require(_ZERO, "<=")
        return columns

    def _copy(self, term: Term | None) -> Term:
        column = self._builder.column("copy", Domain(), 1.0)
        if term is not None:
            if term.degree > 1:
                raise NotConic
            self._require(term - column, "==")
        return column

    def _require(self, term: Term, sense: str) -> None:
        row = Row(term, sense)
        self._builder.append(row, Origin(None, row))

    def _shortened(self, product: Product) -> Product:
        if len(product.left.coefficients) <= _SHORT_SQUARE or not product.is_square:
            return product
        column = self._copy(product.left)
        return Product(product.factor, column, column)
