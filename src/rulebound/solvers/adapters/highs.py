"""HiGHS as a solver."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound._runtime.tasks import share_out
from rulebound.programs.program import BASIC, Answer, Program
from rulebound.solvers.adapters.answers import gather, verified
from rulebound.solvers.interface import Solution, Solver, WarmStart
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.task import Task

_THREADED_ENTRIES = 200  # On a smaller program a library solve is mostly Python, and threads only queue for the GIL.
_ACCURATE = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-9}  # As in the simplex.
_PRIMAL_SIMPLEX = {"simplex_strategy": 4}  # From a feasible basis it takes a third of the dual's pivots.


class HighsSolver(Solver):
    """For linear and mixed-integer programs, sample by sample.

    A start has each sample's basis as "sides", or as "feasible_sides" if that is known to be primal feasible. A cold
    solve starts from the basis of the nominal one.
    """

    name, is_library = "highs", True

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        entries, self._is_integer = len(task.program.rows), task.program.integer.any()
        self._threads = None if entries >= _THREADED_ENTRIES or self._is_integer else 1
        self._options = {**_ACCURATE, **options}
        self._highs = Highs(self._options)
        self.seconds = (2e-4 + 5e-7 * entries) * (60 if self._is_integer else 1)

    @staticmethod
    def takes(program: Program) -> bool:
        return not program.is_curved and program.rules is None

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        if not start:
            highs, sides = self._highs, np.tile(self._nominal_sides, (len(theta), 1))
        elif "feasible_sides" in start:
            highs, sides = self._primal_highs, start["feasible_sides"]
        else:
            highs, sides = self._highs, start["sides"]
        answers: list[Any] = [None] * len(theta)

        def solve_one(_: int, b: int) -> None:
            instance = self.task.program.at(theta[b])
            status, x, duals, sides[b], message = highs.solve(instance, sides[b])
            stiffness = np.where(sides[b] == BASIC, 0.0, np.inf)
            answers[b] = verified(self.task, Answer(status, x, duals, stiffness, message), instance)

        share_out(solve_one, len(theta), self._threads)
        return gather(self.task, theta, answers)._replace(start={"sides": sides})

    @functools.cached_property
    def _primal_highs(self) -> Highs:
        return Highs({**_PRIMAL_SIMPLEX, **self._options})

    @functools.cached_property
    def _nominal_sides(self) -> np.ndarray:
        if self._is_integer:  # A search takes no basis.
            return np.zeros(len(self.task.program.lower), np.int8)
        return self._highs.solve(self.task.program.at(self.task.nominal)).sides
