"""One sample that the first solver has left open: what each attempt has said of it, and its best checked answer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.programs.program import Answer
from rulebound.programs.scaling import Scaling
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers import optimality
from rulebound.solvers.interface import DOUBTFUL, Solution, Solver
from rulebound.solvers.task import Task

# Whether the points `[len(samples), n]` of these samples obey the model as it was written. It may first round
# them, in place, as they are to be returned.
Checker = Callable[[Any, np.ndarray], np.ndarray]

_REJECTED = "its answer did not pass the check against the model"


class Case:
    """The answer so far is written into row `place` of `solution`, which by default is that of the `sample`."""

    def __init__(self, sample: int, theta: np.ndarray, check: Checker, solution: Solution, place: int | None = None):
        self.sample, self.theta, self._check, self._solution = sample, theta, check, solution
        self._place = sample if place is None else place
        self.votes: dict[int, list[str]] = defaultdict(list)
        self.answerers: set[str] = set()  # The solvers that have said anything but UNKNOWN.
        self.seen: np.ndarray | None = None  # The last point that a solver gave, in the program's units.
        self.attempts = 0
        self.solver: Solver | None = None  # The one that gave the answer, if that was in the third step.
        self.has_point = self.is_done = self.has_been_answered = False
        self.error, self._message = np.inf, ""

    def afresh(self) -> "Case":
        """The same sample, with nothing known and an answer of its own."""
        case = Case(self.sample, self.theta, self._check, self._solution.take([self._place]), 0)
        case.has_been_answered = True
        return case

    def adopt(self, other: "Case") -> None:
        """Take over the answer of a case that began `afresh` and is done, if it leaves next to no duality gap.

        Units that were made for a far larger point, as on the way along an endless curve, let any small point pass.
        """
        assert other.solver is not None
        task = other.solver.task
        scaled = other._solution.in_units(Scaling(1 / task.scaling.units, 1 / task.scaling.objective))
        x, duals = scaled.x[0], scaled.duals[0]
        if not optimality.gap_share(task.instance(self.theta, x, duals), x, duals, least=0.0) <= task.tolerance:
            return
        for field, new in zip(self._solution.arrays, other._solution.arrays, strict=True):
            field[self._place] = new[0]
        self.has_point, self.is_done, self.error, self.solver = True, True, other.error, other.solver

    def review(self, solver: Solver, found: Solution) -> int:
        """Take in one answer, in the solver's units, and return its status."""
        status, task = int(found.status[0]), solver.task
        self.attempts += 1
        self._message = found.messages.get(0, self._message)
        if status != UNKNOWN:
            self.has_been_answered = True
            self.answerers.add(solver.name)
        if status == INFEASIBLE or (status == UNBOUNDED and not task.is_relaxed):
            self.votes[status].append(solver.name)
        if status <= FEASIBLE:
            is_unverified = status == OPTIMAL and task.program.cones and not solver.is_library
            if is_unverified and not _error(task, self.theta, found.x[0], found.duals[0]) <= task.tolerance:
                found = found._replace(status=np.array([DOUBTFUL]))  # The kernel's tolerances go by the whole point.
            self._offer(task, found)
            if not self.is_done and task.program.is_curved and (polished := _polished(task, self.theta, found)):
                self._offer(task, polished)
        return status

    def fail(self, status: int, message: str = "") -> None:
        for field in self._solution.arrays:
            field[self._place] = 0
        self._solution.status[self._place] = status
        self._solution.messages[self._place] = message or self._message
        if self._solution.jacobian is not None:
            self._solution.jacobian[self._place] = 0.0

    def _offer(self, task: Task, found: Solution) -> None:
        """Keep an answer that passes the check, unless it is DOUBTFUL and no nearer to optimal than the last."""
        answer = found.in_units(task.scaling)
        self.seen = answer.x[0]
        if not self._check([self.sample], answer.x)[0]:
            self._message = _REJECTED
            return
        error = 0.0
        if found.status[0] == DOUBTFUL:
            error = _error(task, self.theta, found.x[0], found.duals[0])
        if self.has_point and found.status[0] == DOUBTFUL and not error < self.error:
            return
        self.has_point, self.is_done, self.error = True, found.status[0] != DOUBTFUL, error
        for field, new in zip(self._solution.arrays, answer.arrays, strict=True):
            field[self._place] = new[0]
        if not self.is_done:
            self._solution.status[self._place] = FEASIBLE
        if self._solution.jacobian is not None:
            self._solution.jacobian[self._place] = np.nan
        self._solution.messages[self._place] = self._message


def _error(task: Task, theta: np.ndarray, x: np.ndarray, duals: np.ndarray) -> float:
    return task.error(task.instance(theta, x, duals), x, duals)


def _polished(task: Task, theta: np.ndarray, found: Solution) -> Solution | None:
    from rulebound.solvers.faces import polish

    answer = Answer(OPTIMAL, found.x[0], found.duals[0], found.stiffness[0])
    better = polish(task.instance(theta, answer.x, answer.duals), answer)
    if better is None:
        return None
    status = np.array([OPTIMAL if _error(task, theta, better.x, better.duals) <= task.tolerance else DOUBTFUL])
    x, duals = better.x[None], better.duals[None]
    return Solution(status, x, duals, better.stiffness[None], task.read(theta[None], x, duals), None, found.messages)
