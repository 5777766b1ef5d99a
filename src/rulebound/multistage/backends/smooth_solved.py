"""A batch of solved smooth windows, with their derivatives."""

from collections.abc import Mapping

import numpy as np

from rulebound.errors import SolverError
from rulebound.multistage.backends.smooth_window import SmoothWindow
from rulebound.multistage.backends.window import Solved
from rulebound.programs.status import FEASIBLE
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.chain import Chain
from rulebound.solvers.interface import Solution


class SmoothSolved(Solved):
    """`solution` is that of `chain` at `theta`, and `nlp` evaluates the window in the stages' own units."""

    def __init__(self, smooth: SmoothWindow, nlp: Nlp, chain: Chain, theta: np.ndarray, solution: Solution) -> None:
        self._smooth, self._nlp, self._chain, self._theta = smooth, nlp, chain, theta
        self._solution, self.warm_start = solution._replace(start=None), solution.start
        self.status, self.states = solution.status, solution.x[:, smooth.outgoing]
        self.cost = self._by_stage(solution.outputs)[:, :, 0].copy()

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return self._solution.x[:, self._smooth.columns[j][columns]]

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        return self._solution.duals[:, self._smooth.rows[j][rows]] / self._smooth.weights[j]

    def state_prices(self) -> np.ndarray:
        # Where multipliers are not unique, a barrier's may be huge. The optimum's sensitivity gives small ones.
        nlp, solution = self._nlp, self._solution
        gradient = nlp.evaluate(nlp.points(solution.x, solution.duals)).gradient
        duals = self._chain.pull_back(self._theta, solution, gradient).bounds[:, nlp.shape[1] :]
        slopes = self._by_stage(nlp.evaluate(nlp.points(solution.x, duals)).notes)[:, :, 1:]
        return np.where(self.status[:, None, None] <= FEASIBLE, slopes / self._smooth.weights[:, None], 0.0)

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        smooth, nlp, solution = self._smooth, self._nlp, self._solution
        weighted, first = nlp.points(solution.x, solution.duals), sum(nlp.shape)
        weighted[:, first::2], weighted[:, first + 1 :: 2] = cost, 0.0
        cotangents = nlp.evaluate(weighted).gradient
        cotangents[:, smooth.outgoing] += states
        for j, of_stage in (values or {}).items():
            cotangents[:, smooth.columns[j][: of_stage.shape[1]]] += of_stage
        gradients = self._chain.pull_back(self._theta, solution, cotangents).bounds
        incoming, targets = gradients[:, : states.shape[2]], gradients[:, smooth.targets]
        if np.isnan(targets).any() and np.isfinite(states).all() and np.isfinite(cost).all():
            raise SolverError(
                "a stage's solution has no finite derivative, as at sqrt(0); bound its variables away from there"
            )
        return incoming, targets

    def message(self, sample: int) -> str:
        return self._solution.messages.get(sample, "")

    def _by_stage(self, notes: np.ndarray) -> np.ndarray:
        k, n = self._smooth.outgoing.shape
        return notes.reshape(len(notes), k, 1 + n)
