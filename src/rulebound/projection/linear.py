"""Rows that a projection takes: linear in the outputs, or convex sums of `abs` and `maximum`."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_expression, as_numbers
from rulebound.modeling.formulas import MAX_DEPTH, Row
from rulebound.modeling.terms import Apply, Symbol, Term, atoms_of, is_maximum, maxima_are_convex, weighted_sum
from rulebound.modeling.text import shorten

MAX_PIECES = 100_000  # In one row, once maxima inside maxima are multiplied out.
_SENSES = ("<=", ">=", "==")


@functools.cache
def _output(index: int) -> Symbol:
    """Stands for the output at `index` of whichever model a row is added to."""
    return Symbol(f"y[{index}]", None, index, decision=True)


class LinearConstraint(Row):
    """`a·y (sense) b`, with one coefficient for each output and a sense of "<=", ">=" or "==".

    `a` and `b` may hold parameters. It combines with `|`, `&` and `~` as a comparison does.
    """

    __module__ = "rulebound"
    __slots__ = ("width",)

    def __init__(self, a: Any, sense: str | None, b: Any) -> None:
        if not isinstance(sense, str) or sense not in _SENSES:
            raise ModelError(f'the sense of a LinearConstraint must be "<=", ">=" or "==", but is {sense!r}')
        try:
            weights = as_numbers(a)
        except ModelError:  # Either it holds expressions, or this raises the same error.
            weights = as_expression(a).terms
        side = as_expression(b).terms
        if weights.ndim != 1 or side.size != 1:
            raise ModelError(
                f"a LinearConstraint takes a vector and a number, not shapes {weights.shape}, {side.shape}"
            )
        if weights.dtype == object:
            products = [weight * Term({_output(index): 1.0}) for index, weight in enumerate(weights)]
            left = weighted_sum([1.0] * len(products), products)
        else:
            used = np.flatnonzero(weights)
            left = Term(dict(zip(map(_output, used.tolist()), weights[used].tolist(), strict=True)))
        term = side.item() - left if sense == ">=" else left - side.item()
        super().__init__(term, "==" if sense == "==" else "<=", flipped=sense == ">=")
        self.width = len(weights)


def check_linear(row: Row) -> None:
    """Refuse a row that the projection cannot take."""
    text = shorten(repr(row)) if row.term.degree > 1 or any(map(is_maximum, atoms_of([row.term]))) else ""
    if row.term.degree > 1:
        raise ModelError(f"{text} is nonlinear in the outputs. Only functions of parameters may be nonlinear.")
    if not text:
        return
    if row.sense == "==" or not maxima_are_convex(row.term):
        raise ModelError(
            f"{text} is not convex: `abs` and `maximum` may only be limited from above, with positive constant weights "
            "(a condition, or a negated rule, counts as its opposite). Write the cases out, as in (y <= -1) | (y >= 1)."
        )
    depth: dict[Any, int] = {}
    count: dict[Any, int] = {}
    for atom in filter(is_maximum, atoms_of([row.term])):
        assert isinstance(atom, Apply)
        inner = [list(filter(is_maximum, arg.coefficients)) for arg in atom.args]
        depth[atom] = 1 + max(map(depth.__getitem__, itertools.chain(*inner)), default=0)
        count[atom] = sum(math.prod(map(count.__getitem__, maxima)) for maxima in inner)
        if depth[atom] > MAX_DEPTH or count[atom] > MAX_PIECES:
            raise ModelError(f"{text} nests maxima past {MAX_DEPTH} levels or {MAX_PIECES:,} pieces; use one maximum")


def split_maxima(term: Term) -> tuple[Term, list[list[Term]]]:
    """A convex term as `linear + Σ max(pieces)`, with every piece linear."""
    linear = Term({atom: value for atom, value in term.coefficients.items() if not is_maximum(atom)}, term.constant)
    maxima = [
        [piece for arg in atom.args for piece in pieces_of(arg * weight)]
        for atom, weight in term.coefficients.items()
        if isinstance(atom, Apply) and is_maximum(atom)
    ]
    return linear, maxima


def pieces_of(term: Term) -> list[Term]:
    """Linear terms whose maximum is the convex `term`."""
    linear, maxima = split_maxima(term)
    return [sum(picks, linear) for picks in itertools.product(*maxima)]
