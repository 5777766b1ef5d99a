"""A linear stage as a family of programs, whose parameters are the uncertainties and the functions of them it uses."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.terms import FUNCTIONS, Apply, Atom, Symbol, Term, atoms_of, linear_form
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.model.form import StageForm
from rulebound.programs.presolve import presolve
from rulebound.programs.program import Affine, Program

_ON_ARRAYS: dict[str, Callable[..., Any]] = FUNCTIONS | {
    "max": lambda *args: functools.reduce(np.maximum, args),
    "norm": lambda *args: functools.reduce(np.hypot, args, 0.0),
}


class LinearStage:
    """The rows and cost of a linear `StageForm`, presolved unless `reduce` is false. Its rules are not included.

    `family` keeps the incoming and outgoing states as its first columns. `primal` and `dual` recover the form's
    columns and rows from the family's, and `offset` `[1]` is the part of the cost that no decision affects.
    """

    def __init__(self, form: StageForm, *, reduce: bool = True) -> None:
        self._uncertainties = form.parameters
        self._places: dict[Atom, int] = {symbol: place for place, symbol in enumerate(form.parameters)}
        self.lower, self.upper, n = form.lower, form.upper, len(form.columns)
        entries: list[Term] = []
        cells, limits = [], []
        for i, row in enumerate(form.rows):
            coefficients, offset = linear_form(row.term)
            cells += [(i, form.position[symbol]) for symbol in coefficients]  # type: ignore[index]
            entries += coefficients.values()
            limits.append(-offset)
        coefficients, offset = linear_form(form.cost)
        right = self._affine([Term({})] * n + limits)
        equal = np.array([row.sense == "==" for row in form.rows], bool)
        rows, columns = np.array(cells, int).reshape(-1, 2).T
        whole = Program(
            rows,
            columns,
            self._affine(entries),
            np.concatenate([form.lower, np.where(equal, right.base[n:], -np.inf)]),
            np.concatenate([form.upper, right.base[n:]]),
            right._replace(base=np.zeros_like(right.base)),
            self._affine([coefficients.get(symbol) or Term({}) for symbol in form.columns]),
            form.integer,
        )
        self.family, constant, self.primal, self.dual = presolve(whole, 2 * form.state_size, reduce=reduce)
        self.offset = self._affine([offset + constant])
        self.width = len(self._places)

    def parameters(self, uncertainty: np.ndarray) -> np.ndarray:
        """The family's parameters `[B, width]` from uncertainties `[B, W]`."""
        if self.width == len(self._uncertainties):
            return uncertainty
        return evaluate([Term({atom: 1.0}) for atom in self._places], self._uncertainties, uncertainty)

    def _affine(self, terms: list[Term]) -> Affine:
        slopes = [
            (i, self._places.setdefault(atom, len(self._places)), weight)
            for i, term in enumerate(terms)
            for atom, weight in term.coefficients.items()
        ]
        return Affine.of([term.constant for term in terms], slopes)


def evaluate(terms: list[Term], symbols: list[Symbol], uncertainty: np.ndarray) -> np.ndarray:
    """`[B, len(terms)]`: terms without decisions, where `symbols` have the values `uncertainty` `[B, W]`."""
    known: dict[Atom, Any] = dict(zip(symbols, uncertainty.T, strict=True))

    def value(term: Term) -> Any:
        return sum((weight * known[atom] for atom, weight in term.coefficients.items()), term.constant)

    values = np.empty((len(uncertainty), len(terms)))
    with np.errstate(all="ignore"):
        for atom in atoms_of(terms):
            if isinstance(atom, Apply):
                known[atom] = _ON_ARRAYS[atom.op](*map(value, atom.args))
        for place, term in enumerate(terms):
            values[:, place] = value(term)
    for sample, place in np.argwhere(~np.isfinite(values))[:1]:
        text = shorten(format_term(terms[place]))
        raise ModelError(f"{text} is not finite for the uncertainties {uncertainty[sample]}; check the scenarios")
    return values


_presolved: "weakref.WeakKeyDictionary[StageForm, LinearStage]" = weakref.WeakKeyDictionary()


def presolved(form: StageForm) -> LinearStage:
    """The form's `LinearStage`, built once."""
    if form not in _presolved:
        _presolved[form] = LinearStage(form)
    return _presolved[form]
