"""The one way through: scale a program, pick a solver, check each answer, and solve again what fails.

1. The fastest solver takes the whole batch. An answer that passes the caller's check is done.
2. The other solvers take what is left, and a point that nearly passes is polished.
3. Each sample that is still left is scaled by its own data, and then offered to every solver again.

INFEASIBLE and UNBOUNDED stand only once two solvers have said so, and other units have not overturned that.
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
from rulebound.solvers.rescaling import Rounding, as_written, rescaled_tasks, widened
from rulebound.solvers.task import Task

# Whether the points `[len(samples), n]` of these samples obey the model as it was written. It may first round
# them, in place, as they are to be returned.
Checker = Callable[[Any, np.ndarray], np.ndarray]

_ALL = slice(None)
_FAR_FROM_OPTIMAL = 1e-2  # Short of this error, a point that is not proved optimal is returned as FEASIBLE.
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
        rounding: Callable[[int], Rounding | None] | None = None,
        is_unusual: np.ndarray | None = None,
    ) -> Solution:
        """Solve at each row of `theta` `[B, p]`, in the program's units. Every point has passed `check`.

        `start` and `inputs` are as in `Solver.solve`. A sample that is infeasible by no more than the `rounding` of
        its parameters is solved to within that. One that `is_unusual` `[B]` may be far smaller than the program's
        sizes, where tolerances would swallow it, and goes straight to the third step.
        """
        found = self.first.solve(theta, start, inputs)
        solution = found.in_units(self.first.task.scaling)
        passed = check(_ALL, solution.x)
        if self.program.is_curved:
            is_far = self.first.task.is_far(found.x)
            is_unusual = is_far if is_unusual is None else is_far | is_unusual
        if is_unusual is not None:
            passed &= ~is_unusual
        if np.count_nonzero(solution.status) or np.count_nonzero(passed) < len(passed):
            is_done = passed & ((found.status == OPTIMAL) | (found.status == FEASIBLE))
            cases = [_Case(b, theta[b], check, solution) for b in np.flatnonzero(~is_done).tolist()]
            self._ask_others([case for case in cases if is_unusual is None or not is_unusual[case.sample]], found)
            for case in cases:
                if not case.is_done:
                    self._settle(case, rounding)
            solution = solution._replace(rescaled={case.sample: case.solver for case in cases if case.solver})
        return solution

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        """The gradient of `cotangent · x` in the program's data; zero for a sample with no point."""
        adjoint, n = Adjoint(np.zeros(solution.stiffness.shape), np.zeros(solution.x.shape)), self.program.shape[1]
        is_usual = solution.status <= FEASIBLE
        groups = [(solver, np.array([b])) for b, solver in solution.rescaled.items() if is_usual[b]]
        is_usual[list(solution.rescaled)] = False
        for solver, samples in [(self.first, np.flatnonzero(is_usual)), *groups]:
            units, objective = solver.task.scaling
            scaled = solution.take(samples).in_units(Scaling(1 / units, 1 / objective))
            pulled = solver.pull_back(theta[samples], scaled, cotangent[samples] * units[:n])
            adjoint.bounds[samples] = pulled.bounds / units
            adjoint.cost[samples] = pulled.cost * (units[:n] / objective)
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

    def _ask_others(self, cases: list["_Case"], found: Solution) -> None:
        """The second step, after the first solver has `found` what it did."""
        for case in cases:
            case.review(self.first, found.take([case.sample]))
        for kind in self._kinds[1:]:
            if left := [case for case in cases if self._goes_on(case, kind) and not case.verdict(self._needed)]:
                if kind not in self._others:
                    self._others[kind] = self._make(kind, self.first.task)
                found = self._others[kind].solve(np.array([case.theta for case in left]))
                for k, case in enumerate(left):
                    if not (self.program.is_curved and self.first.task.is_far(found.x[k : k + 1])[0]):
                        case.review(self._others[kind], found.take([k]))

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
        """The third step. Returns the verdict, or UNKNOWN."""
        kinds, agreed = self._in_third_step, 0
        for task in rescaled_tasks(program, case.theta, self._readout, lambda: case.seen):
            for kind in (kind for kind in kinds if self._goes_on(case, kind) and kind.takes(program)):
                solver, error = self._make(kind, task), case.error
                status = case.review(solver, solver.solve(case.theta[None]))
                if case.error < error and program is self.program:
                    case.solver = solver
                if status == case.verdict(self._needed):
                    agreed += 1
                    break
            if case.is_done or agreed == 2:
                break
        return case.verdict(1) or UNKNOWN

    def _settle(self, case: "_Case", rounding: Callable[[int], Rounding | None] | None) -> None:
        status = INFEASIBLE if self._is_plainly_infeasible(case) else self._try(case, self.program)
        if case.has_point:
            if not case.is_done and (status == UNBOUNDED or self._has_ray(case.theta)):
                case.fail(UNBOUNDED)
            elif case.error > _FAR_FROM_OPTIMAL:
                case.fail(UNKNOWN, "no solver came near an optimum; there may be none")
            return
        if status != INFEASIBLE and (status == UNBOUNDED or self._name is None):
            # A ray proves nothing without a point to start from, and an objective can lead a solver astray.
            search = case.afresh()
            verdict = self._try(search, self.program.without_objective())
            status = status if search.has_point else verdict
        if status != UNBOUNDED and rounding and (room := rounding(case.sample)):
            case.votes.clear()
            self._try(case, widened(self.program, case.theta, room))
        if not case.has_point:
            case.fail(status)

    def _is_plainly_infeasible(self, case: "_Case") -> bool:
        """Whether two solvers agree on that, and one also says so of the program as written."""
        if case.seen is not None or len(set(case.votes[INFEASIBLE])) < 2:
            return False
        return self._unscaled.solve(case.theta[None]).status[0] == INFEASIBLE

    @functools.cached_property
    def _unscaled(self) -> Solver:
        kind = next(kind for kind in self._in_third_step if kind.gives_verdicts)
        return self._make(kind, as_written(self.program, self.first.task.nominal, self._readout))

    @property
    def _in_third_step(self) -> list[type[Solver]]:
        """Libraries go first, being built to withstand more."""
        return self._kinds if self._name else [*self._kinds[1:], self._kinds[0]]

    def _has_ray(self, theta: np.ndarray) -> bool:
        """Whether the cost falls for ever along a line that nothing curves in."""
        from rulebound.solvers.libraries.certificates import descent_direction

        task = Task(self.program, self.first.task.nominal, drop_far_bounds=False)
        if self.program.smooth is None:
            return self.program.rules is None and descent_direction(task.instance(theta)).any()
        from rulebound.solvers.libraries.ipopt import linear_descent

        return linear_descent(task.nlp, task.nlp.inside(task.nlp.starts(theta[None])[0])).any()


class _Case:
    """One sample's way through the solvers. Its best checked answer so far is written into `solution`."""

    def __init__(self, sample: int, theta: np.ndarray, check: Checker, solution: Solution, place: int | None = None):
        self.sample, self.theta, self._check, self._solution = sample, theta, check, solution
        self._place = sample if place is None else place
        self.votes: dict[int, list[str]] = defaultdict(list)
        self.seen: np.ndarray | None = None  # The last point that a solver gave, in the program's units.
        self.solver: Solver | None = None  # The one that gave the answer, if that was in the third step.
        self.has_point = self.is_done = self.has_been_answered = False
        self.error, self._message = np.inf, ""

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

    def fail(self, status: int, message: str = "") -> None:
        for field in self._solution.arrays:
            field[self._place] = 0
        self._solution.status[self._place] = status
        self._solution.messages[self._place] = message or self._message
        if self._solution.jacobian is not None:
            self._solution.jacobian[self._place] = 0.0

    def _offer(self, task: Task, found: Solution) -> None:
        answer = found.in_units(task.scaling)
        self.seen = answer.x[0]
        if not self._check([self.sample], answer.x)[0]:
            self._message = _REJECTED
            return
        error = 0.0
        if found.status[0] == DOUBTFUL:
            error = _error(task, self.theta, found.x[0], found.duals[0])
        if self.has_point and not error < self.error:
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
