"""The back end for linear stages."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rulebound.multistage.backends.linear_window import LinearWindow
from rulebound.multistage.backends.window import Backend, Inputs, Solved, Window, passes
from rulebound.multistage.model.form import StageForm
from rulebound.programs.program import FIXED
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.adapters.simplex import SimplexSolver
from rulebound.solvers.chain import Chain
from rulebound.solvers.interface import Solution, WarmStart
from rulebound.solvers.rescaling import Rounding
from rulebound.solvers.simplex.batch import MAX_ROWS

_SMALL = 1e-6  # The simplex loses too many digits of data below this share of their rows.
_MAX_ADOPTED_ROWS = 64  # A larger basis takes longer to factorise than a cold start takes.
_STALE = 2**30  # A basis of this age is factorised and priced afresh.


class LinearSolved(Solved):
    """`solution` is that of `chain` at `theta`. `columns` may have each stage's values, if they are known."""

    def __init__(
        self, linear: LinearWindow, chain: Chain, theta: np.ndarray, solution: Solution, columns: Sequence[np.ndarray]
    ) -> None:
        self._linear, self._chain, self._theta, self._columns = linear, chain, theta, columns
        self._solution = Solution(*solution[:-2], start=None, rescaled=solution.rescaled)
        self.warm_start = solution.start
        (k, n), outputs = linear.outgoing.shape, solution.outputs
        self.status, self.cost = solution.status, outputs[:, k * n :]
        self.states = linear.cleaned(outputs[:, : k * n].reshape(len(theta), k, n), linear.state_round_off)

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return (self._columns[j] if self._columns else self._linear.values(j, self._solution.x))[:, columns]

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        linear = self._linear
        return linear.stages[j].dual.apply(self._solution.duals / linear.weights[j], linear.rows[j])[:, rows]

    def state_prices(self) -> np.ndarray:
        linear, n = self._linear, self.states.shape[2]
        prices = np.empty_like(self.states)
        for j, stage in enumerate(linear.stages):
            family, theta = stage.family, self._theta[:, linear.starts[j] : linear.starts[j + 1]]
            used = family.columns < n
            duals = self._solution.duals[:, linear.rows[j][family.rows[used]]] / linear.weights[j]
            prices[:, j] = family.cost.at(theta)[:, :n]
            np.subtract.at(prices[:, j].T, family.columns[used], (duals * family.entries.at(theta)[:, used]).T)
        return prices

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        (count, k, n), jacobian = states.shape, self._solution.jacobian
        outputs = np.concatenate([states.reshape(count, k * n), cost], axis=1)
        if jacobian is None or not jacobian.size or values:
            gradient = self._pull_back_slowly(np.arange(count), outputs, values or {})
        else:
            gradient = (jacobian @ outputs[:, :, None])[:, :, 0]
            if self._solution.messages and len(slow := np.flatnonzero(np.isnan(jacobian[:, 0, 0]))):
                gradient[slow] = self._pull_back_slowly(slow, outputs[slow], {})
        return gradient[:, :n], gradient[:, n:].reshape(count, k, n)

    def message(self, sample: int) -> str:
        return self._solution.messages.get(sample, "")

    def _pull_back_slowly(
        self, samples: np.ndarray, outputs: np.ndarray, values: Mapping[int, np.ndarray]
    ) -> np.ndarray:
        """Through each sample's own factorisation, where the solver has left no Jacobian."""
        linear, theta, solution = self._linear, self._theta[samples], self._solution.take(samples)
        readout, cotangent = linear.readout, np.zeros(solution.x.shape)
        np.add.at(cotangent.T, readout.column, (readout.weights.at(theta) * outputs[:, readout.output]).T)
        for j, of_stage in values.items():
            cotangent[:, linear.columns[j]] += linear.stages[j].primal.pull_back(of_stage[samples])
        bounds = self._chain.pull_back(theta, solution, cotangent).bounds
        return linear.family.shift.pull_back(bounds, theta.shape[1])[:, : linear.inputs]


class LinearBackend(Backend):
    """`reaches` are the parameters that each stage's rules have added, here at the window's nominal inputs.

    Where the window is too large for the simplex but its stages are not, that first solves them one by one. Together
    their bases are a feasible one for the window, and close to optimal wherever the targets are followed.
    """

    def __init__(self, window: Window, solver: str | None = None, reaches: Sequence[np.ndarray] = ()) -> None:
        super().__init__(window)
        self.linear = linear = LinearWindow(window)
        nominal, options = linear.parameters(window.nominal, reaches)[0], window.solver_options
        self._chain = Chain(linear.family, nominal, readout=linear.readout, solver=solver, options=options)
        self.seconds = self._chain.first.seconds
        self._stages: dict[StageForm, LinearBackend] = {}
        self._central_start: WarmStart | None = None
        tallest = max(stage.family.shape[0] for stage in linear.stages) + window.forms[0].state_size
        only_stages_fit = tallest <= MAX_ROWS < linear.family.shape[0]
        if solver is None and only_stages_fit and not (linear.family.integer.any() or reaches):
            for j, form in enumerate(window.forms):
                if form not in self._stages:
                    alone = _stage_inputs(window.nominal, j, window.nominal.incoming)
                    self._stages[form] = LinearBackend(replace(window, forms=(form,), nominal=alone))

    def solve(
        self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool, reaches: Sequence[np.ndarray] = ()
    ) -> Solved:
        linear, forms = self.linear, self.window.forms
        theta = linear.parameters(inputs, reaches)
        checked: list[list[np.ndarray]] = []

        def check(samples: Any, x: np.ndarray) -> np.ndarray:
            columns = [linear.values(j, x) for j in range(len(linear.stages))]
            checked.append(columns)
            results = [passes(form, columns[j], inputs.uncertainty[samples, j]) for j, form in enumerate(forms)]
            return functools.reduce(np.logical_and, results)

        def rounding(sample: int) -> Rounding | None:
            return self.window.rounding(inputs, linear.amplification(theta[sample]), sample)

        start, is_unusual = self._start(inputs, warm_start), self.window.is_unusual(inputs, _SMALL)
        solution = self._chain.solve(theta, check, start, linear.inputs if gradient else 0, rounding, is_unusual)
        is_kept = len(checked) == len(theta) == 1  # A controller asks for the values next; a long rollout rarely does.
        solved = LinearSolved(linear, self._chain, theta, solution, checked[0] if is_kept else ())
        if self._stages:
            solved.warm_start = None
        return solved

    def start_near(self, centre: Inputs) -> None:
        if not (self.linear.family.integer.any() or self.window.solver_options):
            found = self._chain.first.solve(self.linear.parameters(centre), self._start(centre, None))
            self._central_start = found.start if found.status[0] == OPTIMAL else None

    def adopt(self, other: Backend, warm_start: WarmStart) -> WarmStart | None:
        """Stages that differ only in their numbers, as the months of a year do, pass their bases on."""
        if not isinstance(other, LinearBackend) or self._pattern is None or self._pattern != other._pattern:
            return None
        warm_start["age"][:] = _STALE
        return warm_start

    @functools.cached_property
    def _pattern(self) -> bytes | None:
        family, solver = self.linear.family, self._chain.first
        if not isinstance(solver, SimplexSolver) or family.shape[0] > _MAX_ADOPTED_ROWS:
            return None
        parts = np.array(family.shape), family.rows, family.columns, family.lower == family.upper
        return b"".join(part.tobytes() for part in parts)

    def fingerprint(self) -> str:
        return self._chain.first.fingerprint()

    def explain(self, inputs: Inputs, status: int, first_stage: int, reaches: Sequence[np.ndarray] = ()) -> str:
        from rulebound.multistage.backends.diagnosis import explain_linear

        return explain_linear(self.window, inputs, status, first_stage, reaches)

    def write(self, inputs: Inputs, file: str | os.PathLike, reaches: Sequence[np.ndarray] = ()) -> None:
        from rulebound.multistage.backends.diagnosis import write_linear

        write_linear(self.window, inputs, file, reaches)

    def _start(self, inputs: Inputs, warm_start: WarmStart | None) -> WarmStart | None:
        if self._central_start:
            return {name: array.repeat(len(inputs.incoming), 0) for name, array in self._central_start.items()}
        return {"feasible_sides": self._stagewise_sides(inputs)} if self._stages else warm_start

    def _stagewise_sides(self, inputs: Inputs) -> np.ndarray:
        state, bases, previous = inputs.incoming, None, None
        parts = [np.full(state.shape, FIXED, np.int8)]
        for j, form in enumerate(self.window.forms):
            stage, n = self._stages[form], state.shape[1]
            theta = stage.linear.parameters(_stage_inputs(inputs, j, state))
            guess = stage._chain.first.solve(theta, bases if form is previous else None)
            state, bases, previous = guess.outputs[:, :n], guess.start, form
            parts.append(bases["side"][:, n:].copy())  # type: ignore[index]
        sides = np.empty((len(state), len(self.linear.stage_of)), np.int8)
        sides[:, np.argsort(self.linear.stage_of, kind="stable")] = np.concatenate(parts, axis=1)
        return sides


def _stage_inputs(inputs: Inputs, j: int, incoming: np.ndarray) -> Inputs:
    return Inputs(incoming, inputs.targets[:, j : j + 1], inputs.uncertainty[:, j : j + 1])
