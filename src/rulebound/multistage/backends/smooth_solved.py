"""A batch of solved smooth windows, in the stages' own units, with their derivatives."""

from collections.abc import Mapping

import numpy as np

from rulebound.errors import SolverError
from rulebound.multistage.backends.smooth_window import SmoothWindow
from rulebound.multistage.backends.window import Inputs, Solved
from rulebound.programs.program import Answer
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.barrier.batch import BatchNlp, Solutions
from rulebound.solvers.barrier.nlp import Outputs

_MET = 1e-9  # An interior point this close to its target, relative to its size or to 1, has met it.


class SmoothSolved(Solved):
    """`answers` has the samples that a library solved."""

    def __init__(
        self,
        smooth: SmoothWindow,
        batch: BatchNlp,
        inputs: Inputs,
        solutions: Solutions,
        outputs: Outputs,
        answers: dict[int, Answer],
    ) -> None:
        self._smooth, self._batch, self._answers = smooth, batch, answers
        self.status, self._points, self._stiffness = solutions
        self._solved = np.flatnonzero(self.status == OPTIMAL)
        nlp, outgoing, targets = smooth.nlp, smooth.outgoing, inputs.targets / smooth.state_units
        self._rows = slice(nlp.shape[1], sum(nlp.shape))
        self._weights = self._points[:, self._rows.stop :: 2]  # [B, k], on each stage's cost.
        states = self._points[:, outgoing]
        met = np.abs(states - targets) <= _MET * np.maximum(np.abs(targets), 1.0)
        states = np.clip(np.where(met, targets, states), nlp.lower[outgoing], nlp.upper[outgoing])
        self._points[:, outgoing], self.states = states, states * smooth.state_units
        self.cost = np.where(self.status[:, None] == OPTIMAL, self._notes(outputs)[:, :, 0], 0.0)

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return self._points[:, self._smooth.columns[j][columns]] * self._smooth.scales[j].units[columns]

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        multipliers = self._points[:, self._rows][:, self._smooth.rows[j][rows]]
        return -multipliers * self._smooth.scales[j].factors[rows] / self._weights[:, j, None]

    def state_prices(self) -> np.ndarray:
        # Where multipliers are not unique, a barrier's may be huge. The optimum's sensitivity gives small ones.
        points, prices = self._points[self._solved], np.zeros_like(self.states)
        gradient = self._batch.evaluate(points).gradient
        points[:, self._rows] = -self._batch.pull_back(points, self._stiffness[self._solved], gradient)[:, self._rows]
        prices[self._solved] = (
            self._notes(self._batch.evaluate(points))[:, :, 1:] / self._weights[self._solved, :, None]
        )
        return prices / self._smooth.state_units

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        smooth, solved = self._smooth, self._solved
        points = self._points[solved]
        weighted = points.copy()
        weighted[:, self._rows.stop :: 2], weighted[:, self._rows.stop + 1 :: 2] = cost[solved], 0.0
        cotangents = self._batch.evaluate(weighted).gradient
        cotangents[:, smooth.outgoing] += states[solved] * smooth.state_units
        for j, of_stage in (values or {}).items():
            width = of_stage.shape[1]
            cotangents[:, smooth.columns[j][:width]] += of_stage[solved] * smooth.scales[j].units[:width]
        gradients = np.zeros_like(self._stiffness)
        gradients[solved] = self._batch.pull_back(points, self._stiffness[solved], cotangents)
        incoming, targets = gradients[:, : states.shape[2]], gradients[:, smooth.targets]
        if np.isnan(targets).any() and np.isfinite(states).all() and np.isfinite(cost).all():
            raise SolverError(
                "a stage's solution has no finite derivative, as at sqrt(0); bound its variables away from there"
            )
        return incoming / smooth.state_units, targets / smooth.state_units

    def message(self, sample: int) -> str:
        return self._answers[sample].message

    def _notes(self, outputs: Outputs) -> np.ndarray:
        k, n = self._smooth.outgoing.shape
        return outputs.notes.reshape(len(outputs.notes), k, 1 + n)
