"""A linear stage as a family of programs, whose parameters are the uncertainties and the functions of them it uses."""

import functools
from dataclasses import replace

import numpy as np

from rulebound.modeling.terms import Atom, Term, linear_form
from rulebound.multistage.backends.parameters import Parameters
from rulebound.multistage.model.form import StageForm
from rulebound.programs.affine import Affine
from rulebound.programs.presolve import presolve
from rulebound.programs.program import Program
from rulebound.programs.scaling import row_sizes


class LinearStage:
    """The rows and cost of a linear `StageForm`, presolved unless `reduce` is false. Its rules are not included.

    `family` keeps the incoming and outgoing states as its first columns. `primal` and `dual` recover the form's
    columns and rows from the family's, and `offset` `[1]` is the part of the cost that no decision affects.
    """

    def __init__(self, form: StageForm, *, reduce: bool = True) -> None:
        self._symbols = form.parameters
        self._places: dict[Atom, int] = {symbol: place for place, symbol in enumerate(form.parameters)}
        n = len(form.columns)
        lower, upper = np.where(form.integer, [np.ceil(form.lower), np.floor(form.upper)], [form.lower, form.upper])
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
            rows=rows,
            columns=columns,
            entries=self._affine(entries),
            lower=np.concatenate([lower, np.where(equal, right.base[n:], -np.inf)]),
            upper=np.concatenate([upper, right.base[n:]]),
            shift=right._replace(base=np.zeros_like(right.base)),
            cost=self._affine([coefficients.get(symbol) or Term({}) for symbol in form.columns]),
            integer=form.integer,
        )
        sizes = np.append(form.sizes, row_sizes(whole.at(np.zeros(len(self._places))), form.sizes))
        reduction = presolve(replace(whole, sizes=sizes), 2 * form.state_size, reduce=reduce)
        self.family, constant, self.primal, self.dual = reduction
        self.primal.keep_within(lower, upper)
        self.offset = self._affine([offset + constant])
        self.width = len(self._places)

    @functools.cached_property
    def parameters(self) -> Parameters:
        """Gives the family's parameters `[B, width]`."""
        return Parameters(self._symbols, list(self._places)[len(self._symbols) :])

    def _affine(self, terms: list[Term]) -> Affine:
        slopes = [
            (i, self._places.setdefault(atom, len(self._places)), weight)
            for i, term in enumerate(terms)
            for atom, weight in term.coefficients.items()
        ]
        return Affine.of([term.constant for term in terms], slopes)


def presolved(form: StageForm) -> LinearStage:
    """The form's `LinearStage`, built once."""
    return form.derive(LinearStage)
