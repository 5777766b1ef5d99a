"""The batched simplex as a solver."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.program import Program
from rulebound.solvers.interface import Solution, Solver, WarmStart
from rulebound.solvers.simplex.batch import MAX_ROWS, BatchSimplex
from rulebound.solvers.task import Task


class SimplexSolver(Solver):
    """For small linear and mixed-integer programs. It checks its own duals, and gives Jacobians."""

    name = "simplex"

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        self._simplex = BatchSimplex(task.program, task.readout, task.nominal)
        self.seconds = 3e-7 + 1.5e-8 * len(task.program.rows) * max(1.0, task.program.shape[0] / 100)

    @staticmethod
    def takes(program: Program) -> bool:
        return not program.is_curved and program.rules is None and program.shape[0] <= MAX_ROWS

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        results, bases = self._simplex.solve(theta, start, inputs)
        return Solution(*results, {}, bases)

    def fingerprint(self) -> str:
        return self._simplex.fingerprint()
