"""The back end for quadratic, conic and nonlinear stages."""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from rulebound.modeling.terms import Term
from rulebound.multistage.backends.smooth_solved import SmoothSolved
from rulebound.multistage.backends.smooth_window import SmoothWindow
from rulebound.multistage.backends.window import Backend, Inputs, Solved, Window, passes
from rulebound.programs.status import INFEASIBLE
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.chain import Chain
from rulebound.solvers.interface import WarmStart

_SMALL = 1e-3  # An interior-point method loses too many digits of data below this share of their rows.


class SmoothBackend(Backend):
    """All solvers' answers are differentiated alike, through the program's own KKT system."""

    def __init__(self, window: Window, solver: str | None) -> None:
        super().__init__(window)
        self.smooth = smooth = SmoothWindow(window)
        self._nlp = Nlp(smooth.program)
        nominal = smooth.parameters(window.nominal)[0]
        self._chain = Chain(smooth.program, nominal, solver=solver, options=window.solver_options)
        self._linear = all(form.is_linear for form in set(window.forms))  # Then only an L2 penalty is curved.
        self.suffix = ".lp" if self._linear else ".mof.json"
        self.seconds = self._chain.first.seconds
        self.is_global = all(form.is_conic for form in set(smooth.forms))

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        smooth, theta = self.smooth, self.smooth.parameters(inputs)

        def obeys(samples: Any, x: np.ndarray) -> np.ndarray:
            results = [
                passes(form, x[:, smooth.columns[j][: len(form.columns)]], inputs.uncertainty[samples, j])
                for j, form in enumerate(self.window.forms)
            ]
            return functools.reduce(np.logical_and, results)

        def check(samples: Any, x: np.ndarray) -> np.ndarray:
            found = x[:, smooth.outgoing]
            smooth.settle(x)
            passed = obeys(samples, x)
            if passed.all():
                return passed
            smooth.unsettle(x, found, np.flatnonzero(~passed))  # A target may lie just out of reach.
            return obeys(samples, x)

        rounding = functools.partial(self.window.rounding, inputs, smooth.is_uncertain)
        is_unusual = self.window.is_unusual(inputs, _SMALL)
        solution = self._chain.solve(theta, check, warm_start, rounding=rounding, is_unusual=is_unusual)
        return SmoothSolved(smooth, self._nlp, self._chain, theta, solution)

    def fingerprint(self) -> str:
        return f"{self._chain.first.fingerprint()} {self._chain.first.task.scaling.units.sum()}"

    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        from rulebound.multistage.backends.diagnosis import explain_linear
        from rulebound.multistage.backends.smooth_diagnosis import explain_smooth

        forms = self.window.forms
        if self._linear:
            return explain_linear(self.window, inputs, status, first_stage)
        if status == INFEASIBLE and all(form.constraint_degree <= 1 for form in set(forms)):
            costless = replace(self.window, forms=tuple(form.variant(cost=Term({})) for form in forms))
            return explain_linear(costless, inputs, status, first_stage)
        theta = self.smooth.parameters(inputs)[0]
        return explain_smooth(self.smooth, self._chain.first.task.nlp, theta, status, first_stage)

    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        from rulebound.multistage.backends.diagnosis import write_linear
        from rulebound.multistage.backends.writer import write_window

        (write_linear if self._linear else write_window)(self.window, inputs, file)
