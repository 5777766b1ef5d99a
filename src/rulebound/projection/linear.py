"""Rows that a table takes: linear in the decisions, or convex sums of `abs` and `maximum`."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression, as_expression, as_numbers
from rulebound.modeling.formulas import MAX_DEPTH, Row
from rulebound.modeling.terms import Apply, Symbol, Term, atoms_of, is_maximum, maxima_are_convex, sum_of
from rulebound.modeling.text import shorten

MAX_PIECES = 100_000  # In one row, once maxima inside maxima are multiplied out.
_SENSES = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}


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
        _check_sense(sense)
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
            left = sum_of([weight * Term({_output(index): 1.0}) for index, weight in enumerate(weights)])
        else:
            used = np.flatnonzero(weights)
            left = Term(dict(zip(map(_output, used.tolist()), weights[used].tolist(), strict=True)))
        term = side.item() - left if sense == ">=" else left - side.item()
        super().__init__(term, "==" if sense == "==" else "<=", flipped=sense == ">=")
        self.width = len(weights)


def _check_sense(sense: Any) -> None:
    if not isinstance(sense, str) or sense not in _SENSES:
        raise ModelError(f'the sense of a LinearConstraint must be "<=", ">=" or "==", but is {sense!r}')


def compare(left: Expression, sense: Any, right: Any) -> Any:
    _check_sense(sense)
    return _SENSES[sense](left, right)


def check_maxima(term: Term, whole: object, *, is_equality: bool = False) -> None:
    """Refuse a term that is to be small, unless it rises with each of its maxima."""
    if any(map(is_maximum, atoms_of([term]))) and (is_equality or not maxima_are_convex(term)):
        raise ModelError(
            f"{shorten(repr(whole))} is not convex in its `abs` or `maximum`. Here these may only be made small, with "
            "positive constant weights. Move any other factor inside, or let a model.variable stand for one: "
            "model.add(v == abs(y))."
        )


def check_row(row: Row, in_rule: bool) -> None:
    """Refuse a row with functions in it that no solver takes."""
    if in_rule and row.term.degree > 1:
        raise ModelError(f"{shorten(repr(row))} is nonlinear in the decisions, and the rows of a rule must be linear")
    check_maxima(row.term, row, is_equality=row.sense == "==")
    depth: dict[Any, int] = {}
    count: dict[Any, int] = {}
    for atom in filter(is_maximum, atoms_of([row.term])):
        assert isinstance(atom, Apply)
        inner = [list(filter(is_maximum, arg.coefficients)) for arg in atom.args]
        depth[atom] = 1 + max(map(depth.__getitem__, itertools.chain(*inner)), default=0)
        count[atom] = sum(math.prod(map(count.__getitem__, maxima)) for maxima in inner)
        if depth[atom] > MAX_DEPTH or count[atom] > MAX_PIECES:
            text = shorten(repr(row))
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
