"""The interior-point method as a solver of convex quadratic programs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.as_table import add_sides, entries_of
from rulebound.programs.program import Answer, Program
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.programs.table import AT_MOST, TableBuilder
from rulebound.solvers.adapters.answers import gather
from rulebound.solvers.interface import Solution, Solver, WarmStart
from rulebound.solvers.interior.batch import LaneProgram
from rulebound.solvers.interior.solver import InteriorMethod
from rulebound.solvers.task import Task


class InteriorSolver(Solver):
    """For a constant Hessian. Eight samples share each vector instruction."""

    name, gives_verdicts = "interior", False

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        program, builder, n = task.program, TableBuilder(), task.program.shape[1]
        assert program.hessian is not None
        builder.add((dict(enumerate(entries_of(program.cost))), 0.0), AT_MOST)
        self._sides = add_sides(program, builder)
        rows, columns, entries = program.hessian
        places, inverse = np.unique((rows * n + columns)[rows <= columns], return_inverse=True)
        lanes = LaneProgram(
            table=builder.build(),
            group=np.zeros(n, np.int64),
            cap=np.full(n, np.inf),
            hessian_row=places // n,
            hessian_column=places % n,
            hessian_value=np.bincount(inverse, entries.base[rows <= columns], len(places)).astype(float),
            nudge=np.zeros(n),
        )
        self._method = InteriorMethod(lanes, n)
        self.seconds = self._method.seconds

    @staticmethod
    def takes(program: Program) -> bool:
        is_quadratic = program.hessian is not None and not program.hessian_varies and program.smooth is None
        return is_quadratic and program.rules is None and not program.integer.any()

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        program, count, sides = self.task.program, len(theta), self._sides
        states = np.zeros((count, 1 + self._method.size))[:, 1:]  # Strided, as a hull's are, so one kernel serves both.
        multipliers = np.zeros((count, self._method.program.table.num_rows))
        inputs_and_sizes = np.ascontiguousarray(theta), np.ones((count, 1))
        x, is_solved = self._method.solve(np.arange(count), *inputs_and_sizes, states, multipliers)
        duals = np.zeros((count, len(program.lower)))
        np.add.at(duals.T, sides.place, -(multipliers[:, sides.row] * sides.sign).T)
        stiffness = np.where((duals != 0) | (program.lower == program.upper), np.inf, 0.0)
        answers = [
            Answer(
                status=OPTIMAL if is_solved[b] else UNKNOWN,
                x=x[b],
                duals=duals[b, x.shape[1] :],
                stiffness=stiffness[b],
            )
            for b in range(count)
        ]
        return gather(self.task, theta, answers, self.task.instances(theta))
