"""Ipopt as a solver."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.program import Answer, Program
from rulebound.programs.status import OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.adapters.barrier import LocalSolver, Run
from rulebound.solvers.interface import WarmStart
from rulebound.solvers.libraries.workers import Spread
from rulebound.solvers.task import Task

_SET_UP_SECONDS, _TIMES_THE_BARRIER = 2e-3, 6.0


class IpoptSolver(LocalSolver):
    """For programs with smooth functions. Each sample starts from its own last answer, and cold if that fails."""

    name, is_library = "ipopt", True

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        from rulebound.solvers.libraries.ipopt import Ipopt

        super().__init__(task, options)
        self.seconds = _SET_UP_SECONDS + _TIMES_THE_BARRIER * task.batch_nlp.seconds
        self._ipopt = Spread(Ipopt(task.nlp, options), self.seconds)

    @staticmethod
    def takes(program: Program) -> bool:
        return program.smooth is not None

    def run(self, starts: np.ndarray, start: WarmStart | None = None, barrier: float | None = None) -> Run:
        from rulebound.solvers.barrier.batch import Solutions

        nlp, (m, n), count = self.task.nlp, self.task.nlp.shape, len(starts)
        warm = [start["point"][b] if start and start["solved"][b] else None for b in range(count)]
        if barrier is not None:  # A warm start has a small barrier.
            warm = [np.stack([point[: n + m], np.zeros(n + m)]) for point in starts]
        points, stiffness, ends = starts.copy(), np.zeros((count, n + m)), np.zeros((count, 2, n + m))
        status, messages = np.zeros(count, np.int64), {}
        for b, (answer, end) in enumerate(self._ipopt.solve_all(list(zip(starts, warm, strict=True)))):
            status[b] = self._status(answer, starts[b])
            points[b, :n], points[b, n : n + m] = answer.x, -answer.duals
            stiffness[b], ends[b], messages[b] = answer.stiffness, end, answer.message
        curvature, solved = np.zeros(count), status == OPTIMAL
        if nlp.smooth.kind == "nonlinear":
            no_gradient = np.zeros((solved.sum(), n))
            curvature[solved] = self.task.batch_nlp.pull_back(points[solved], stiffness[solved], no_gradient)[2]
        found = Solutions(status, points, stiffness, np.hstack(nlp.evaluate(points)), curvature)
        return Run(found, messages, {"point": ends, "solved": solved})

    def _status(self, answer: Answer, start: np.ndarray) -> int:
        """Ipopt creeps along a ray if the cost is not convex elsewhere, and gives up before it calls that unbounded."""
        if answer.status != UNKNOWN:
            return answer.status
        from rulebound.solvers.libraries.ipopt import linear_descent

        point = np.append(answer.x, start[len(answer.x) :])
        return UNBOUNDED if linear_descent(self.task.nlp, point).any() else UNKNOWN
