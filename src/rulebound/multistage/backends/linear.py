"""Back ends for linear stages: the batched simplex and HiGHS."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rulebound._runtime.tasks import share_out
from rulebound.multistage.backends.linear_window import LinearWindow
from rulebound.multistage.backends.window import Backend, Inputs, Solved, WarmStart, Window
from rulebound.multistage.model.form import StageForm
from rulebound.programs.program import BASIC, FIXED, Vertex
from rulebound.programs.status import FEASIBLE, OPTIMAL
from rulebound.solvers.simplex.basis import Basis
from rulebound.solvers.simplex.batch import BatchSimplex, Results

_THREADED_ENTRIES = 200  # On a smaller program a library solve is mostly Python, and threads only queue for the GIL.
_PRIMAL_SIMPLEX = {"simplex_strategy": 4}  # From a feasible basis it takes a third of the dual's pivots.


class LinearSolved(Solved):
    """`results` in the columns and rows of `linear.family`. `answers` has the samples that a library solved."""

    def __init__(self, linear: LinearWindow, theta: np.ndarray, results: Results, answers: dict[int, Vertex]) -> None:
        self._linear, self._theta, self._results, self._messages = (
            linear,
            theta,
            results,
            {b: answer.message for b, answer in answers.items()},
        )
        readout, (k, n) = linear.readout, linear.outgoing.shape
        for b, answer in answers.items():
            results.status[b] = answer.status
            if answer.status in (OPTIMAL, FEASIBLE):
                results.x[b], results.duals[b], results.basic[b] = answer.x, answer.duals, answer.sides == BASIC
                results.outputs[b] = readout.offset.at(theta[b])
                np.add.at(results.outputs[b], readout.output, readout.weights.at(theta[b]) * answer.x[readout.column])
        self.status = results.status
        self.states, self.cost = results.outputs[:, : k * n].reshape(len(theta), k, n), results.outputs[:, k * n :]

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        stage = self._linear.stages[j]
        values = stage.primal.apply(self._results.x[:, self._linear.columns[j]], columns)
        return np.clip(values, stage.lower[columns], stage.upper[columns])  # Recovery rounds.

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        reduced = self._results.duals[:, self._linear.rows[j]] / self._linear.weights[j]
        return self._linear.stages[j].dual.apply(reduced, rows)

    def state_prices(self) -> np.ndarray:
        linear, n = self._linear, self.states.shape[2]
        prices = np.empty_like(self.states)
        for j, stage in enumerate(linear.stages):
            family, theta = stage.family, self._theta[:, linear.starts[j] : linear.starts[j + 1]]
            used = family.columns < n
            duals = self._results.duals[:, linear.rows[j][family.rows[used]]] / linear.weights[j]
            prices[:, j] = family.cost.at(theta)[:, :n]
            np.subtract.at(prices[:, j].T, family.columns[used], (duals * family.entries.at(theta)[:, used]).T)
        return prices

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        count, k, n = states.shape
        outputs = np.concatenate([states.reshape(count, k * n), cost], axis=1)
        if self._results.jacobian.size and not values:
            gradient, slow = (self._results.jacobian @ outputs[:, :, None])[:, :, 0], list(self._messages)
        else:
            gradient, slow = np.zeros((count, self._linear.inputs)), list(range(count))
        for b in slow:
            if self.status[b] == OPTIMAL:
                gradient[b] = self._pull_back_sample(b, outputs[b], values or {})
        return gradient[:, :n], gradient[:, n:].reshape(count, k, n)

    def message(self, sample: int) -> str:
        return self._messages[sample]

    def _pull_back_sample(self, b: int, outputs: np.ndarray, values: Mapping[int, np.ndarray]) -> np.ndarray:
        from rulebound.solvers.sensitivity import pull_back_to_bounds

        linear, theta = self._linear, self._theta[b]
        readout, shift = linear.readout, linear.family.shift
        cotangent = np.zeros(linear.family.shape[1])
        np.add.at(cotangent, readout.column, readout.weights.at(theta) * outputs[readout.output])
        for j, of_stage in values.items():
            cotangent[linear.columns[j]] += of_stage[b] @ linear.stages[j].primal.matrix
        gradient = pull_back_to_bounds(linear.family.at(theta), self._results.basic[b], cotangent)
        return np.bincount(shift.parameter, gradient[shift.index] * shift.slope, len(theta))[: linear.inputs]


class LinearBackend(Backend):
    """What the back ends of a `LinearWindow` share."""

    def __init__(self, window: Window) -> None:
        super().__init__(window)
        self.linear = LinearWindow(window)
        self.nominal = self.linear.parameters(window.nominal)[0]

    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        from rulebound.multistage.backends.diagnosis import explain_linear

        return explain_linear(self.window, inputs, status, first_stage)

    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        from rulebound.multistage.backends.diagnosis import write_linear

        write_linear(self.window, inputs, file)


class SimplexBackend(LinearBackend):
    """The batched dual simplex. HiGHS has the last word on any sample that it does not prove optimal."""

    def __init__(self, window: Window) -> None:
        super().__init__(window)
        self._simplex = BatchSimplex(self.linear.family, self.linear.readout, self.nominal)
        self.seconds = 3e-7 + 1.5e-8 * len(self.linear.family.rows) * len(window.forms)

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        theta = self.linear.parameters(inputs)
        bases = Basis(**warm_start) if warm_start else self._simplex.start(len(theta))
        results = self._simplex.solve(theta, bases, self.linear.inputs if gradient else 0)
        answers = {b: self._ask_highs(theta[b]) for b in results.status.nonzero()[0].tolist()}
        solved = LinearSolved(self.linear, theta, results, answers)
        solved.warm_start = bases._asdict()
        return solved

    def fingerprint(self) -> str:
        return self._simplex.fingerprint()

    def guess(self, inputs: Inputs, bases: Basis | None) -> tuple[np.ndarray, Basis]:
        """The outgoing states `[B, k · n]` and the bases that the simplex reaches, whether or not they are optimal."""
        bases = bases or self._simplex.start(len(inputs.incoming))
        outputs = self._simplex.solve(self.linear.parameters(inputs), bases, 0).outputs
        return outputs[:, : self.linear.outgoing.size], bases

    def _ask_highs(self, theta: np.ndarray) -> Vertex:
        from rulebound.solvers.libraries.highs import Highs

        return Highs().solve(self.linear.family.at(theta))


class HighsBackend(LinearBackend):
    """HiGHS, sample by sample, from the basis of the sample's previous window or else of the nominal one.

    With `stagewise`, the simplex first solves the stages one by one. Together their bases are a feasible one for the
    window, and close to optimal wherever the targets are followed.
    """

    def __init__(self, window: Window, *, stagewise: bool = False) -> None:
        from rulebound.solvers.libraries.highs import Highs

        super().__init__(window)
        family = self.linear.family
        self._threads = None if len(family.rows) >= _THREADED_ENTRIES or family.integer.any() else 1
        self._stages: dict[StageForm, SimplexBackend] = {}
        if stagewise and not family.integer.any():
            for j, form in enumerate(window.forms):
                if form not in self._stages:
                    nominal = _stage_inputs(window.nominal, j, window.nominal.incoming)
                    self._stages[form] = SimplexBackend(replace(window, forms=(form,), nominal=nominal))
        self._highs = Highs({**(_PRIMAL_SIMPLEX if self._stages else {}), **window.solver_options})
        self.seconds = (2e-4 + 5e-7 * len(family.rows)) * (60 if family.integer.any() else 1)

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        theta, family = self.linear.parameters(inputs), self.linear.family
        if self._stages:
            sides = self._stagewise_sides(inputs)
        else:
            sides = warm_start["sides"] if warm_start else np.tile(self._nominal_sides, (len(theta), 1))
        answers: dict[int, Vertex] = {}

        def task(_: int, b: int) -> None:
            answers[b] = self._highs.solve(family.at(theta[b]), sides[b])
            sides[b] = answers[b].sides

        share_out(task, len(theta), self._threads)
        results = Results.zeros(len(theta), family.shape, 0, len(self.linear.readout.offset.base))
        solved = LinearSolved(self.linear, theta, results, answers)
        solved.warm_start = None if self._stages else {"sides": sides}
        return solved

    def fingerprint(self) -> str:
        return f"HiGHS {self.linear.family.shape}"

    @functools.cached_property
    def _nominal_sides(self) -> np.ndarray:
        return self._highs.solve(self.linear.family.at(self.nominal)._replace(integer=None)).sides

    def _stagewise_sides(self, inputs: Inputs) -> np.ndarray:
        state, bases, previous = inputs.incoming, None, None
        parts = [np.full(state.shape, FIXED, np.int8)]
        for j, form in enumerate(self.window.forms):
            state, bases = self._stages[form].guess(
                _stage_inputs(inputs, j, state), bases if form is previous else None
            )
            parts.append(bases.side[:, state.shape[1] :].copy())
            previous = form
        sides = np.empty((len(state), len(self.linear.stage_of)), np.int8)
        sides[:, np.argsort(self.linear.stage_of, kind="stable")] = np.concatenate(parts, axis=1)
        return sides


def _stage_inputs(inputs: Inputs, j: int, incoming: np.ndarray) -> Inputs:
    return Inputs(incoming, inputs.targets[:, j : j + 1], inputs.uncertainty[:, j : j + 1])
