"""The one way through: scale a program, pick a solver, check each answer, and solve again what fails.

1. The fastest solver takes the whole batch. An answer that passes the caller's check is done.
2. The other solvers take what is left, and a point that nearly passes is polished.
3. Each sample that is still left is scaled by its own data, and then offered to every solver again.

INFEASIBLE and UNBOUNDED stand only once two solvers have said so, and two further scalings have not overturned that.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.programs.program import NO_READOUT, Answer, Program, Readout
from rulebound.programs.scaling import Scaling
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers import optimality
from rulebound.solvers.choose import choose
from rulebound.solvers.interface import DOUBTFUL, Adjoint, Solution, Solver, WarmStart
from rulebound.solvers.rescaling import rescaled_tasks, widened
from rulebound.solvers.task import Task

# Whether the points `[len(samples), n]` of these samples obey the model as it was written. It may first round
# them, in place, as they are to be returned.
Checker = Callable[[Any, np.ndarray], np.ndarray]

_ALL = slice(None)
_REJECTED = "its answer did not pass the check against the model"


class Chain:
    """Solves `program`, whose parameters are typically near `nominal`. Calls from several threads are safe.

    `solver` names the one to go first, with its `options`. Unless it gives a wrong answer or a verdict, no other is
    asked.
    """

    def __init__(
        self,
        program: Program,
        nominal: np.ndarray,
        *,
        readout: Readout = NO_READOUT,
        solver: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.program, self._readout, self._name, self._options = program, readout, solver, dict(options or {})
        kind = next(choose(program, solver), None)
        if kind is None or solver not in (None, kind.name):
            raise ModelError(
                f'the solver "{solver}" cannot take this model' if solver else "no solver takes this model"
            )
        self.first = self._make(kind, Task(program, nominal, readout))
        self._others: dict[type[Solver], Solver] = {}

    def solve(
        self,
        theta: np.ndarray,
        check: Checker,
        start: WarmStart | None = None,
        inputs: int = 0,
        rounding: np.ndarray | None = None,
    ) -> Solution:
        """Solve at each row of `theta` `[B, p]`, in the program's units. Every point has passed `check`.

        `start` and `inputs` are as in `Solver.solve`. `rounding` `[p]` is the share by which each parameter may be
        off: a sample that is infeasible by less is solved to within that.
        """
        found = self.first.solve(theta, start, inputs)
        solution = found.in_units(self.first.task.scaling)
        passed = check(_ALL, solution.x)
        if np.count_nonzero(solution.status) or np.count_nonzero(passed) < len(passed):
            self._mend(theta, check, found, solution, passed, rounding)
        return solution

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        """The gradient of `cotangent · x` in the program's data; zero for a sample with no point."""
        (units, objective), n = self.first.task.scaling, self.program.shape[1]
        solved = np.flatnonzero(solution.status <= FEASIBLE)
        scaled = solution.take(solved).in_units(Scaling(1 / units, 1 / objective))
        pulled = self.first.pull_back(theta[solved], scaled, cotangent[solved] * units[:n])
        adjoint = Adjoint(np.zeros(solution.stiffness.shape), np.zeros(solution.x.shape))
        adjoint.bounds[solved], adjoint.cost[solved] = pulled.bounds / units, pulled.cost * (units[:n] / objective)
        return adjoint

    def pull_back_to_parameters(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> np.ndarray:
        """`[B, p]`: the gradient of `cotangent · x` in θ."""
        program, x, width = self.program, solution.x, theta.shape[1]
        bounds, cost = self.pull_back(theta, solution, cotangent)
        gradient = program.shift.pull_back(bounds, width) + program.cost.pull_back(cost, width)
        if len(program.entries.index):
            rows, columns = program.rows, program.columns
            in_entries = -bounds[:, x.shape[1] + rows] * x[:, columns] - solution.duals[:, rows] * cost[:, columns]
            gradient += program.entries.pull_back(in_entries, width)
        if program.hessian is not None and len(program.hessian.entries.index):
            rows, columns, entries = program.hessian
            gradient += entries.pull_back(cost[:, rows] * x[:, columns], width)
        return gradient

    @functools.cached_property
    def _kinds(self) -> list[type[Solver]]:
        return list(choose(self.program, self._name))

    def _make(self, kind: type[Solver], task: Task) -> Solver:
        return kind(task, self._options if kind.name == self._name else {})

    def _mend(
        self,
        theta: np.ndarray,
        check: Checker,
        found: Solution,
        solution: Solution,
        passed: np.ndarray,
        rounding: np.ndarray | None,
    ) -> None:
        """Write better answers into `solution`, for the samples that the first solver has left open."""
        is_done = passed & ((found.status == OPTIMAL) | (found.status == FEASIBLE))
        cases = [_Case(b, theta[b], check, solution) for b in np.flatnonzero(~is_done).tolist()]
        found = found.take([case.sample for case in cases])
        for k, case in enumerate(cases):
            case.review(self.first, found.take([k]))
        for kind in self._kinds[1:]:
            if left := [case for case in cases if self._goes_on(case, kind) and not case.verdict(self._needed)]:
                if kind not in self._others:
                    self._others[kind] = self._make(kind, self.first.task)
                found = self._others[kind].solve(np.array([case.theta for case in left]))
                for k, case in enumerate(left):
                    case.review(self._others[kind], found.take([k]))
        for case in cases:
            if not case.is_done:
                self._settle(case, rounding)

    @functools.cached_property
    def _needed(self) -> int:
        """How many solvers must agree on a verdict. Where only one takes the program, it must agree with itself."""
        return min(2, sum(kind.gives_verdicts for kind in self._kinds))

    def _goes_on(self, case: "_Case", kind: type[Solver]) -> bool:
        if case.is_done:
            return False
        if self._name is None or case.has_been_answered:
            return True
        return kind.name == self._name and not self._options  # The options may hold a limit, which it has reached.

    def _try(self, case: "_Case", program: Program) -> int:
        """The third step. Returns the verdict, or UNKNOWN. Libraries go first, being built to withstand more."""
        kinds, agreed = self._kinds if self._name else [*self._kinds[1:], self._kinds[0]], 0
        for task in rescaled_tasks(program, case.theta, self._readout, lambda: case.seen):
            for kind in (kind for kind in kinds if self._goes_on(case, kind) and kind.takes(program)):
                solver = self._make(kind, task)
                if case.review(solver, solver.solve(case.theta[None])) == case.verdict(self._needed):
                    agreed += 1
                    break
            if case.is_done or agreed == 2:
                break
        return case.verdict(1) or UNKNOWN

    def _settle(self, case: "_Case", rounding: np.ndarray | None) -> None:
        status = self._try(case, self.program)
        if case.has_point:
            return
        if status != INFEASIBLE and (status == UNBOUNDED or self._name is None):
            # A ray proves nothing without a point to start from, and an objective can lead a solver astray.
            search = case.afresh()
            verdict = self._try(search, self.program.without_objective())
            status = status if search.has_point else verdict
        if status != UNBOUNDED and rounding is not None and rounding.any():
            case.votes.clear()
            self._try(case, widened(self.program, case.theta, rounding))
        if not case.has_point:
            case.fail(status)


class _Case:
    """One sample's way through the solvers. Its best checked answer so far is written into `solution`."""

    def __init__(self, sample: int, theta: np.ndarray, check: Checker, solution: Solution, place: int | None = None):
        self.sample, self.theta, self._check, self._solution = sample, theta, check, solution
        self._place = sample if place is None else place
        self.votes: dict[int, list[str]] = defaultdict(list)
        self.seen: np.ndarray | None = None  # The last point that a solver gave, in the program's units.
        self.has_point = self.is_done = self.has_been_answered = False
        self._error, self._message = np.inf, ""

    def afresh(self) -> "_Case":
        """The same sample, with nothing known and an answer of its own."""
        case = _Case(self.sample, self.theta, self._check, self._solution.take([self._place]), 0)
        case.has_been_answered = True
        return case

    def verdict(self, solvers: int) -> int | None:
        """The status that two attempts, by so many different solvers, have agreed on."""
        for status, names in self.votes.items():
            if len(names) >= 2 and len(set(names)) >= solvers and not (status == INFEASIBLE and self.has_point):
                return status
        return None

    def review(self, solver: Solver, found: Solution) -> int:
        """Take in one answer, in the solver's units, and return its status."""
        status, task = int(found.status[0]), solver.task
        self._message = found.messages.get(0, self._message)
        self.has_been_answered |= status != UNKNOWN
        if status == INFEASIBLE or (status == UNBOUNDED and not task.is_relaxed):
            self.votes[status].append(solver.name)
        if status <= FEASIBLE:
            self._offer(task, found)
            if not self.is_done and task.program.is_curved and (polished := _polished(task, self.theta, found)):
                self._offer(task, polished)
        return status

    def fail(self, status: int) -> None:
        for field in self._solution.arrays:
            field[self._place] = 0
        self._solution.status[self._place] = status
        self._solution.messages[self._place] = self._message

    def _offer(self, task: Task, found: Solution) -> None:
        answer = found.in_units(task.scaling)
        self.seen = answer.x[0]
        if not self._check([self.sample], answer.x)[0]:
            self._message = _REJECTED
            return
        error = 0.0
        if found.status[0] == DOUBTFUL:
            error = _error(task, self.theta, found.x[0], found.duals[0])
        if self.has_point and not error < self._error:
            return
        self.has_point, self.is_done, self._error = True, found.status[0] != DOUBTFUL, error
        for field, new in zip(self._solution.arrays, answer.arrays, strict=True):
            field[self._place] = new[0]
        if not self.is_done:
            self._solution.status[self._place] = FEASIBLE
        if self._solution.jacobian is not None:
            self._solution.jacobian[self._place] = np.nan
        self._solution.messages[self._place] = self._message


def _error(task: Task, theta: np.ndarray, x: np.ndarray, duals: np.ndarray) -> float:
    return optimality.instance_error(task.instance(theta, x, duals), x, duals)


def _polished(task: Task, theta: np.ndarray, found: Solution) -> Solution | None:
    from rulebound.solvers.faces import polish

    answer = Answer(OPTIMAL, found.x[0], found.duals[0], found.stiffness[0])
    better = polish(task.instance(theta, answer.x, answer.duals), answer)
    if better is None:
        return None
    status = np.array([OPTIMAL if _error(task, theta, better.x, better.duals) <= task.tolerance else DOUBTFUL])
    x, duals = better.x[None], better.duals[None]
    return Solution(status, x, duals, better.stiffness[None], task.read(theta[None], x, duals), None, found.messages)
