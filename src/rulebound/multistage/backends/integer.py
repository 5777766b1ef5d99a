"""The back end for linear stages with integer variables or rules."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rulebound.errors import ModelError, SolverError
from rulebound.modeling.terms import Term, weighted_sum
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.backends.linear import LinearBackend
from rulebound.multistage.backends.rules import without_rules
from rulebound.multistage.backends.window import Backend, Inputs, Solved, Window
from rulebound.multistage.model.form import StageForm
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.interface import WarmStart


class IntegerBackend(Backend):
    """Writes the rules as rows, and leaves the result to a `LinearBackend`.

    Its solvers solve again with the integers fixed, which gives the duals, and by default the gradients.
    """

    def __init__(self, window: Window, solver: str | None) -> None:
        super().__init__(window)
        self._solver, self._forms = solver, tuple(without_rules(form) for form in window.forms)
        try:
            self._nominal = self._reaches(window.nominal)
        except ModelError:  # Some term is unbounded, through an earlier stage or an uncertain coefficient.
            self._forms = tuple(without_rules(form, probes=False) for form in window.forms)
            self._nominal = self._reaches(window.nominal)
        if window.integers == "ignored":
            self._exact = self._relaxed
        else:
            self._exact = LinearBackend(replace(window, forms=self._forms), solver, self._nominal)
        self.seconds = self._exact.seconds * (1 + sum(len(form.given) for form in self._forms))

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        reaches = self._reaches(inputs)
        relaxed = functools.cache(lambda: self._relaxed.solve(inputs, None, gradient, reaches))
        exact = self._exact.solve(inputs, warm_start, gradient, reaches)
        return _IntegerSolved(self._forms, exact, relaxed, self.window.integers == "relaxed")

    def fingerprint(self) -> str:
        return self._exact.fingerprint()

    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        return self._exact.explain(inputs, status, first_stage, self._reaches(inputs))

    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        self._exact.write(inputs, file, self._reaches(inputs))

    @functools.cached_property
    def _relaxed(self) -> LinearBackend:
        relaxed = {form: form.relaxed() for form in set(self._forms)}
        window = replace(self.window, forms=tuple(relaxed[form] for form in self._forms), solver_options={})
        return LinearBackend(window, self._solver, self._nominal)

    @functools.cached_property
    def _prober(self) -> LinearBackend:
        """Finds reaches: the relaxation without targets, which maximises the term whose reach is passed as 1."""
        probes = {}
        for form in set(self._forms):
            selectors = form.parameters[len(form.parameters) - len(form.given) :]
            terms = [Term({selector: 1.0}) * term for selector, term in zip(selectors, form.given, strict=True)]
            cost = weighted_sum([-1.0] * len(terms), terms)
            probes[form] = form.relaxation.variant(cost=cost, parameters=form.parameters)
        forms, free = tuple(probes[form] for form in self._forms), np.zeros_like(self.window.penalty)
        window = replace(self.window, forms=forms, discount=1.0, penalty=free, solver_options={})
        return LinearBackend(window, None, self._zeros(1))

    def _zeros(self, count: int) -> list[np.ndarray]:
        return [np.zeros((count, len(form.thresholds) + len(form.given))) for form in self._forms]

    def _reaches(self, inputs: Inputs) -> list[np.ndarray]:
        """For each stage, the values `[B, p]` of the parameters that its rules added, as `RuleForm` lists them.

        First comes a flag for each threshold, set if the state is known to have passed it. Then, for each term whose
        big-M depends on the inputs, comes its *reach*: its largest value over the relaxation, which takes a solve.
        """
        if not any(form.thresholds or form.given for form in self._forms):
            return []
        count, warm_start = len(inputs.incoming), None
        selectors, reaches = self._zeros(count), self._zeros(count)
        passed = self._forms[0].passed_thresholds(inputs.incoming, inputs.uncertainty[:, 0])
        reaches[0][:, : passed.shape[1]] = passed
        for j, form in enumerate(self._forms):
            for place, term in enumerate(form.given, len(form.thresholds)):
                selectors[j][:, place] = 1.0
                solved = self._prober.solve(inputs, warm_start, False, selectors)
                selectors[j][:, place] = 0.0
                if (solved.status == UNBOUNDED).any():
                    raise ModelError(
                        f"a rule needs an upper bound on {shorten(format_term(term))}, and the stage's other "
                        "constraints give none. Declare its variables with bounds that they never need to pass."
                    )
                if (solved.status == UNKNOWN).any():
                    raise SolverError(
                        f"the largest value of {shorten(format_term(term))}, which a rule needs, could not be found. "
                        "Declare its variables with bounds that they never need to pass."
                    )
                warm_start = solved.take_warm_start()
                reaches[j][:, place] = np.where(solved.status == OPTIMAL, -solved.cost[:, j], 0.0)
        return reaches


class _IntegerSolved(Solved):
    """The integer solution. Fixed integers can hide a state's price, so the relaxation's counts if it is larger."""

    def __init__(
        self, forms: tuple[StageForm, ...], exact: Solved, relaxed: Callable[[], Solved], relax_gradients: bool
    ) -> None:
        self._forms, self._exact, self._relaxed, self._relax_gradients = forms, exact, relaxed, relax_gradients
        self.status, self.states, self.cost = exact.status, exact.states, exact.cost
        self.warm_start = exact.take_warm_start()

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return self._exact.values(j, columns)

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        return self._exact.duals(j, rows)

    def state_prices(self) -> np.ndarray:
        fixed, relaxed = self._exact.state_prices(), self._relaxed().state_prices()
        return np.where(np.abs(fixed) > np.abs(relaxed), fixed, relaxed)

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        padded = {
            j: np.pad(gradient, ((0, 0), (0, len(self._forms[j].columns) - gradient.shape[1])))
            for j, gradient in (values or {}).items()
        }
        incoming, targets = (self._relaxed() if self._relax_gradients else self._exact).pull_back(states, cost, padded)
        solved = self.status <= FEASIBLE
        return incoming * solved[:, None], targets * solved[:, None, None]

    def message(self, sample: int) -> str:
        return self._exact.message(sample)
