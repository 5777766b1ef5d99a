"""The exact search as a solver of any program whose objective is a weighted distance."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.as_table import add_sides
from rulebound.programs.program import Program
from rulebound.programs.status import FEASIBLE, UNKNOWN
from rulebound.programs.table import FIRST_PIECE, TableBuilder
from rulebound.programs.tree import Node, conjunction
from rulebound.solvers import interface
from rulebound.solvers.interface import Adjoint, Solution, Solver, WarmStart
from rulebound.solvers.search.batch import DOUBTFUL, STATUS_BITS
from rulebound.solvers.search.rows import Tolerances
from rulebound.solvers.search.solver import DEFAULT_MAX_NODES, Attempt, ExactSolver, Projections
from rulebound.solvers.search.units import find_units
from rulebound.solvers.task import Task

_QUICK_ENTRIES, _MOST_ENTRIES = 100_000, 4_000_000  # Of its dense factorisation, in variables × rows.
_SECONDS_AN_ENTRY = 2e-8


class SearchSolver(Solver):
    """For a Hessian that is constant, diagonal and positive, with any rules and whole numbers."""

    name = "search"

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        program, builder = task.program, TableBuilder()
        (m, n), self._curvature = program.shape, _diagonal(program)
        if program.rules is not None:
            rules = program.rules.table
            for row in np.flatnonzero(rules.sense < FIRST_PIECE).tolist():
                maxima = [list(map(rules.linear, pieces)) for pieces in rules.maxima(row)]
                builder.add(rules.linear(row), rules.sense[row], maxima)
        self._sides = add_sides(program, builder)
        # A further feature shifts each bound, so that the backward pass gives the duals too.
        table = builder.build().with_shifts(self._sides.row, len(task.nominal))
        root = conjunction([Node(self._sides.row.tolist()), program.rules.root if program.rules else Node()])
        units = find_units(table, self._curvature**-0.5, program.integer, np.full(n, -np.inf), np.full(n, np.inf))
        self._solver = ExactSolver(table, root, units, max_nodes=options.get("max_nodes", DEFAULT_MAX_NODES))
        self._attempt, self.seconds = Attempt(Tolerances()), _SECONDS_AN_ENTRY * n * (m + 1) * min(n, m + 1)

    @staticmethod
    def takes(program: Program) -> bool:
        (m, n), hessian = program.shape, program.hessian
        if hessian is None or program.smooth is not None or program.hessian_varies or n * min(n, m) > _MOST_ENTRIES:
            return False
        return bool((hessian.rows == hessian.columns).all() and (_diagonal(program) > 0).all())

    @staticmethod
    def is_slow_on(program: Program) -> bool:
        return program.shape[1] * min(program.shape) > _QUICK_ENTRIES

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        program, (predictions, features, found) = self.task.program, self._project(theta)
        status, x = found.statuses.astype(np.int64) & STATUS_BITS, np.nan_to_num(found.points)
        is_doubtful = (found.statuses & DOUBTFUL) > 0
        status[is_doubtful] = np.where(status <= FEASIBLE, interface.DOUBTFUL, UNKNOWN)[is_doubtful]
        duals = self._adjoint(predictions, features, found, self._curvature * (x - predictions)).bounds
        stiffness = np.where((duals != 0) | (program.lower == program.upper), np.inf, 0.0)
        return Solution(
            status=status,
            x=x,
            duals=duals[:, x.shape[1] :],
            stiffness=stiffness,
            outputs=self.task.readout.at(theta, x),
            jacobian=None,
            messages={},
        )

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        if self.task.program.rules is None:
            return super().pull_back(theta, solution, cotangent)
        return self._adjoint(*self._project(theta), cotangent)  # Only its own faces know which rules are active.

    def _project(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, Projections]:
        predictions = np.ascontiguousarray(-self.task.program.cost.at(theta) / self._curvature)
        features = np.hstack([theta, np.zeros((len(theta), len(self._sides.row)))])
        return predictions, features, self._solver.solve(predictions, features, self._attempt, round_too=False)

    def _adjoint(
        self, predictions: np.ndarray, features: np.ndarray, found: Projections, cotangent: np.ndarray
    ) -> Adjoint:
        found = found._replace(statuses=found.statuses & STATUS_BITS)
        pulled = self._solver.pull_back(predictions, features, found, np.ascontiguousarray(cotangent), to_features=True)
        bounds = np.zeros((len(features), len(self.task.program.lower)))
        np.add.at(bounds.T, self._sides.place, (pulled[1][:, len(self.task.nominal) :] * self._sides.sign).T)
        return Adjoint(bounds=bounds, cost=-pulled[0] / self._curvature)


def _diagonal(program: Program) -> np.ndarray:
    assert program.hessian is not None
    return np.bincount(program.hessian.rows, program.hessian.entries.base, program.shape[1])
