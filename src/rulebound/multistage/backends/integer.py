"""The back end for linear stages with integer variables or rules."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import Row
from rulebound.modeling.terms import Symbol, Term, weighted_sum
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.backends.linear_stage import evaluate
from rulebound.multistage.backends.rules import without_rules
from rulebound.multistage.backends.window import Backend, Inputs, Solved, WarmStart, Window
from rulebound.multistage.model.form import StageForm
from rulebound.programs.status import OPTIMAL, UNBOUNDED

_ROUND_OFF = 1e-10  # A tenth of the solvers' tolerance.
_HOLDS = {"<=": np.less_equal, "<": np.less, "==": np.equal}


class IntegerBackend(Backend):
    """Writes the rules as rows, and leaves the result to the linear back end that `linear` makes for a window.

    That one solves again with the integers fixed, which gives the duals, and by default the gradients.
    """

    def __init__(self, window: Window, linear: Callable[[Window], Backend]) -> None:
        super().__init__(window)
        self._linear, self._forms = linear, [without_rules(form) for form in window.forms]
        self._width = max(len(form.parameters) for form in self._forms)
        self._reaches = [
            (j, place)
            for j, form in enumerate(self._forms)
            for place, meaning in enumerate(form.given, window.nominal.uncertainty.shape[2])
            if isinstance(meaning, Term)
        ]
        padded = {form: form.variant(parameters=self._padded(form.parameters)) for form in set(self._forms)}
        forms = tuple(padded[form] for form in self._forms)
        self._window = replace(window, forms=forms, nominal=self._complete(window.nominal))
        self._exact = self._relaxed if window.integers == "ignored" else linear(self._window)
        self.seconds = self._exact.seconds * (1 + len(self._reaches))

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        complete = self._complete(inputs)
        relaxed = functools.cache(lambda: self._relaxed.solve(complete, None, gradient))
        exact = self._exact.solve(complete, warm_start, gradient)
        return _IntegerSolved(self._window.forms, exact, relaxed, self.window.integers == "relaxed")

    def fingerprint(self) -> str:
        return self._exact.fingerprint()

    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        return self._exact.explain(self._complete(inputs), status, first_stage)

    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        self._exact.write(self._complete(inputs), file)

    @functools.cached_property
    def _relaxed(self) -> Backend:
        relaxed = {form: form.variant(integer=np.zeros_like(form.integer)) for form in set(self._window.forms)}
        return self._linear(replace(self._window, forms=tuple(relaxed[form] for form in self._window.forms)))

    @functools.cached_property
    def _prober(self) -> Backend:
        """The relaxation without targets. A one in the place of a term's big-M makes minus that term the cost."""
        probes = {}
        for form in set(self._forms):
            selectors = form.parameters[len(form.relaxation.parameters) :]
            pairs = zip(selectors, form.given, strict=True)
            terms = [Term({selector: 1.0}) * term for selector, term in pairs if isinstance(term, Term)]
            cost = weighted_sum([-1.0] * len(terms), terms)
            probes[form] = form.relaxation.variant(cost=cost, parameters=self._padded(form.parameters))
        forms, free = tuple(probes[form] for form in self._forms), np.zeros_like(self.window.penalty)
        nominal = self._widened(self.window.nominal)
        return self._linear(replace(self.window, forms=forms, discount=1.0, penalty=free, nominal=nominal))

    def _complete(self, inputs: Inputs) -> Inputs:
        """`inputs` with the parameters that the rules added after each stage's uncertainties."""
        first = inputs.uncertainty.shape[2]
        if first == self._width:
            return inputs
        complete, warm_start = self._widened(inputs), None
        for j, form in enumerate(self._forms):
            for place, row in enumerate(form.given, first):
                if isinstance(row, Row):
                    value = evaluate([row.term], form.parameters[:first], inputs.uncertainty[:, j])[:, 0]
                    complete.uncertainty[:, j, place] = ~_HOLDS[row.sense](value, 0.0)
        for j, place in self._reaches:
            probe = self._widened(inputs)
            probe.uncertainty[:, j, place] = 1.0
            solved = self._prober.solve(probe, warm_start, False)
            if (solved.status == UNBOUNDED).any():
                term = self._forms[j].given[place - first]
                assert isinstance(term, Term)
                raise ModelError(
                    f"a rule needs an upper bound on {shorten(format_term(term))}, and the stage's other constraints "
                    "give none. Declare its variables with bounds that they never need to pass."
                )
            warm_start = solved.warm_start
            complete.uncertainty[:, j, place] = np.where(solved.status == OPTIMAL, -solved.cost[:, j], 0.0)
        return complete

    def _widened(self, inputs: Inputs) -> Inputs:
        count, length, width = inputs.uncertainty.shape
        zeros = np.zeros((count, length, self._width - width))
        return inputs._replace(uncertainty=np.concatenate([inputs.uncertainty, zeros], 2))

    def _padded(self, parameters: list[Symbol]) -> list[Symbol]:
        return parameters + [Symbol("unused", None, k, decision=False) for k in range(len(parameters), self._width)]


class _IntegerSolved(Solved):
    """The integer solution. Fixed integers can hide a state's price, so the relaxation's counts if it is larger."""

    def __init__(
        self, forms: tuple[StageForm, ...], exact: Solved, relaxed: Callable[[], Solved], relax_gradients: bool
    ) -> None:
        self._forms, self._exact, self._relaxed, self._relax_gradients = forms, exact, relaxed, relax_gradients
        self.status, self.states, self.cost = exact.status, _cleaned(exact.states), exact.cost
        self.warm_start, exact.warm_start = exact.warm_start, None

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return _cleaned(self._exact.values(j, columns))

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
        solved = self.status == OPTIMAL
        return incoming * solved[:, None], targets * solved[:, None, None]

    def message(self, sample: int) -> str:
        return self._exact.message(sample)


def _cleaned(values: np.ndarray) -> np.ndarray:
    """A unit that is off must read exactly zero, even where a balance rather than its switch has settled it."""
    return np.where(np.abs(values) <= _ROUND_OFF, 0.0, values)
