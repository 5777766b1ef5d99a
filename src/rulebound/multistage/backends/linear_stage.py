"""A linear stage as a family of programs, whose parameters are the uncertainties and the functions of them it uses."""

import functools
from dataclasses import replace

import numpy as np

from rulebound.modeling.linear_program import Places, linear_program
from rulebound.multistage.backends.parameters import Parameters
from rulebound.multistage.model.form import StageForm
from rulebound.programs.presolve import presolve
from rulebound.programs.scaling import row_sizes


class LinearStage:
    """The rows and cost of a linear `StageForm`, presolved unless `reduce` is false. Its rules are not included.

    `family` keeps the incoming and outgoing states as its first columns. `primal` and `dual` recover the form's
    columns and rows from the family's, and `offset` `[1]` is the part of the cost that no decision affects.
    """

    def __init__(self, form: StageForm, *, reduce: bool = True) -> None:
        self._symbols, self._places = form.parameters, Places(form.parameters)
        (whole, offset), n = linear_program(form, self._places), len(form.columns)
        lower, upper = whole.lower[:n].copy(), whole.upper[:n].copy()
        sizes = np.append(form.sizes, row_sizes(whole.at(np.zeros(len(self._places))), form.sizes))
        reduction = presolve(replace(whole, sizes=sizes), 2 * form.state_size, reduce=reduce)
        self.family, constant, self.primal, self.dual = reduction
        self.primal.keep_within(lower, upper)
        self.offset = self._places.affine([offset + constant])
        self.width = len(self._places)

    @functools.cached_property
    def parameters(self) -> Parameters:
        """Gives the family's parameters `[B, width]`."""
        return Parameters(self._symbols, list(self._places)[len(self._symbols) :])


def presolved(form: StageForm) -> LinearStage:
    """The form's `LinearStage`, built once."""
    return form.derive(LinearStage)
