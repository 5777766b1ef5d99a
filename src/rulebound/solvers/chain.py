"""The one way through: scale a program, pick a solver, check each answer, and solve again what fails.

1. The fastest solver takes the whole batch. An answer that passes the caller's check is done.
2. The other solvers take what is left, and a point that nearly passes is polished.
3. Each sample that is still left is scaled by its own data, and then offered to every solver again.

INFEASIBLE and UNBOUNDED stand only with a certificate, or once two solvers have said so and other units have not
overturned that.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.programs.program import NO_READOUT, Program, Readout
from rulebound.programs.scaling import Scaling
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.case import Case, Checker
from rulebound.solvers.choose import choose
from rulebound.solvers.interface import Adjoint, Solution, Solver, WarmStart
from rulebound.solvers.refuting import Refuter
from rulebound.solvers.rescaling import Rounding, as_written, convexified, rescaled_tasks, widened
from rulebound.solvers.task import Task

_ALL = slice(None)
_BOOSTS = 3
_FAR_FROM_OPTIMAL = 1e-2  # Short of this error, a point that is not proved optimal is returned as FEASIBLE.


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
        # OPTIMAL is zero. Counting is far quicker than `any` on a small batch, and nearly all batches end here.
        if np.count_nonzero(solution.status) or np.count_nonzero(passed) < len(passed):
            is_done = passed & ((found.status == OPTIMAL) | (found.status == FEASIBLE))
            cases = [Case(b, theta[b], check, solution) for b in np.flatnonzero(~is_done).tolist()]
            cases = self._without_refuted(cases, found, rounding)
            self._ask_others([case for case in cases if is_unusual is None or not is_unusual[case.sample]], found)
            for case in cases:
                if not case.is_done:
                    self._settle(case, rounding)
            solution = solution._replace(rescaled={case.sample: case.solver for case in cases if case.solver})
        return solution

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        """The gradient of `cotangent · x` in the program's data; zero for a sample with no point."""
        adjoint, n = Adjoint(np.zeros(solution.stiffness.shape), np.zeros(solution.x.shape)), self.program.shape[1]
        for solver, samples, _, _, pulled in self._pull_back_in_units(theta, solution, cotangent):
            units, objective = solver.task.scaling
            adjoint.bounds[samples] = pulled.bounds / units
            adjoint.cost[samples] = pulled.cost * (units[:n] / objective)
        return adjoint

    def pull_back_to_parameters(
        self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray, is_objective: bool = False
    ) -> np.ndarray:
        """`[B, p]`: the gradient of `cotangent · x` in θ. A rough one takes the far slower `Solver.refine`."""
        gradient = np.zeros(theta.shape)
        for solver, samples, scaled, weights, adjoint in self._pull_back_in_units(theta, solution, cotangent):
            arrays = theta[samples], scaled.x, scaled.duals, scaled.stiffness, weights
            solver.refine(adjoint, *arrays, is_objective=is_objective)
            total = solver.task.program.pull_back(
                scaled.x, scaled.duals, adjoint.bounds, adjoint.cost, gradient[samples]
            )
            if samples is not _ALL:
                gradient[samples] = total
        return gradient

    def pull_back_duals(self, theta: np.ndarray, solution: Solution, weights: np.ndarray) -> np.ndarray:
        """`[B, p]`: the gradient of `weights · duals` in θ."""
        gradient, n = np.zeros(theta.shape), self.program.shape[1]
        for solver, samples, scaled in self._in_units(solution):
            units, objective = solver.task.scaling
            bounds, cost, _ = solver.pull_back_duals(theta[samples], scaled, weights[samples] * (objective / units[n:]))
            gradient[samples] = solver.task.program.pull_back(scaled.x, scaled.duals, bounds, cost, gradient[samples])
        return gradient

    def _pull_back_in_units(
        self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray
    ) -> Iterator[tuple[Solver, Any, Solution, np.ndarray, Adjoint]]:
        """`_in_units`, with the cotangent in those units and its adjoint."""
        for solver, samples, scaled in self._in_units(solution):
            weights = cotangent[samples] * solver.task.scaling.units[: self.program.shape[1]]
            yield solver, samples, scaled, weights, solver.pull_back(theta[samples], scaled, weights)

    def _in_units(self, solution: Solution) -> Iterator[tuple[Solver, Any, Solution]]:
        """For each solver that has units of its own: its samples that have points, and their answers in those units."""
        is_usual = solution.status <= FEASIBLE
        groups: list[tuple[Solver, Any]] = [(own, [b]) for b, own in solution.rescaled.items() if is_usual[b]]
        is_usual[list(solution.rescaled)] = False
        groups.append((self.first, _ALL if is_usual.all() else np.flatnonzero(is_usual)))
        for solver, samples in groups:
            units, objective = solver.task.scaling
            own = solution if samples is _ALL else solution.take(samples)
            yield solver, samples, own.in_units(Scaling(1 / units, 1 / objective))

    @functools.cached_property
    def _kinds(self) -> list[type[Solver]]:
        return list(choose(self.program, self._name))

    def _make(self, kind: type[Solver], task: Task) -> Solver:
        return kind(task, self._options if kind.name == self._name else {})

    def refutes(self, theta: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """`[B]`: whether a certificate shows that there is no point, even with each parameter off by its share."""
        if not len(self.program.rows):
            return np.zeros(len(theta), bool)
        return np.array([found is not None for found in self._refuter.refute(theta, shares)], bool)

    @functools.cached_property
    def _refuter(self) -> Refuter:
        return Refuter(self.first.task.program, self.first.task.nominal)

    def _without_refuted(
        self, cases: list[Case], found: Solution, rounding: Callable[[int], Rounding | None] | None
    ) -> list[Case]:
        """A certificate is far quicker than the libraries' verdicts on a curved program with linear rows."""
        if self.first.gives_verdicts:
            return cases
        rooms = {
            case: rounding(case.sample) if rounding else None for case in cases if found.status[case.sample] == UNKNOWN
        }
        shares = {
            case: room.shares.max() if room else 0.0
            for case, room in rooms.items()
            if not (room and room.amounts.any())
        }
        if not shares:
            return cases
        is_refuted = self.refutes(np.array([case.theta for case in shares]), np.array(list(shares.values())))
        refuted = set(itertools.compress(shares, is_refuted))
        for case in refuted:
            case.fail(INFEASIBLE)
        return [case for case in cases if case not in refuted]

    def _ask_others(self, cases: list[Case], found: Solution) -> None:
        """The second step, after the first solver has `found` what it did."""
        for case in cases:
            case.review(self.first, found.take([case.sample]))
        for kind in sorted(self._kinds[1:], key=lambda kind: kind.is_slow_on(self.program)):
            if left := [case for case in cases if self._goes_on(case, kind) and not self._verdict(case)]:
                if kind not in self._others:
                    self._others[kind] = self._make(kind, self.first.task)
                found = self._others[kind].solve(np.array([case.theta for case in left]))
                for k, case in enumerate(left):
                    if not (self.program.is_curved and self.first.task.is_far(found.x[k : k + 1])[0]):
                        case.review(self._others[kind], found.take([k]))

    @functools.cached_property
    def _judge(self) -> str:
        """The solver without whose word no verdict stands: the library that is meant for such a program."""
        kinds = [kind for kind in choose(self.program) if kind.gives_verdicts]
        return min(kinds, key=lambda kind: not kind.is_library).name

    def _verdict(self, case: Case, *, at_last: bool = False) -> int | None:
        """The status that two solvers agree on. Where only one gives verdicts, or `at_last`, two attempts will do.

        The judge must be among them, unless `at_last` it has found nothing at all and two others agree.
        """
        needed = 1 if at_last else min(2, sum(kind.gives_verdicts for kind in self._kinds))
        for status, names in case.votes.items():
            is_agreed = len(names) >= 2 and len(set(names)) >= needed and self._judge in names
            is_agreed |= at_last and len(set(names)) >= 2 and self._judge not in case.answerers
            if is_agreed and not (status == INFEASIBLE and case.has_point):
                return status
        return None

    def _goes_on(self, case: Case, kind: type[Solver]) -> bool:
        if case.is_done:
            return False
        if self._name is None or case.has_been_answered:
            return True
        return kind.name == self._name and not (self._options and case.attempts)  # They may hold a limit that it met.

    def _try(self, case: Case, program: Program, is_equivalent: bool = False) -> int:
        """The third step. Returns the verdict, or UNKNOWN. Gradients may go through an equivalent `program`."""
        kinds, agreed = self._in_third_step, 0
        for task in rescaled_tasks(program, case.theta, self._readout, lambda: case.seen):
            for kind in (kind for kind in kinds if self._goes_on(case, kind) and kind.takes(program)):
                solver, error = self._make(kind, task), case.error
                status = case.review(solver, solver.solve(case.theta[None]))
                if case.error < error and (is_equivalent or program is self.program):
                    case.solver = solver
                if status == self._verdict(case):
                    agreed += 1
                    break
            if case.is_done or agreed == 2:
                break
        return self._verdict(case, at_last=True) or UNKNOWN

    def _try_boosted(self, case: Case) -> None:
        """The third step again, with the cones rewritten to suit the last point that was seen, or any point."""
        from rulebound.programs.boosting import boosted

        if (point := case.seen) is None:
            search = case.afresh()
            self._try(search, self.program.without_objective())
            point = search.seen
        for _ in range(_BOOSTS):
            if case.is_done or point is None or not (found := boosted(self.program, point, len(case.theta))):
                return
            trial = case.afresh()
            self._try(trial, found[0], is_equivalent=True)
            point = None if trial.seen is None else found[1] @ trial.seen
            if trial.is_done:
                case.adopt(trial)

    def _settle(self, case: Case, rounding: Callable[[int], Rounding | None] | None) -> None:
        if self._is_plainly_infeasible(case):
            status = INFEASIBLE
        elif self.program.hessian is not None and rounding and (room := rounding(case.sample)):
            status = self._try(case, convexified(self.program, case.theta, room))
        else:
            status = self._try(case, self.program)
        if self.program.cones and status == UNKNOWN:
            self._try_boosted(case)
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
            if status == UNKNOWN and search.has_point and self._has_ray(case.theta):
                status = UNBOUNDED
        if status != UNBOUNDED and rounding and (room := rounding(case.sample)):
            case.votes.clear()
            self._try(case, widened(self.program, case.theta, room))
        if not case.has_point:
            case.fail(status)

    def _is_plainly_infeasible(self, case: Case) -> bool:
        """Whether two solvers agree on that, and one also says so of the program as written."""
        if case.seen is not None or len(set(case.votes[INFEASIBLE])) < 2 or self._verdict(case) != INFEASIBLE:
            return False
        return self._unscaled.solve(case.theta[None]).status[0] == INFEASIBLE

    @functools.cached_property
    def _unscaled(self) -> Solver:
        kind = next(kind for kind in self._in_third_step if kind.gives_verdicts)
        return self._make(kind, as_written(self.program, self.first.task.nominal, self._readout))

    @property
    def _in_third_step(self) -> list[type[Solver]]:
        """Libraries go first, being built to withstand more."""
        return self._kinds if self._name else sorted(self._kinds, key=lambda kind: not kind.is_library)

    def _has_ray(self, theta: np.ndarray) -> bool:
        """Whether the cost falls for ever along a line that nothing curves in."""
        from rulebound.solvers.libraries.certificates import descent_direction

        if self.program.cones:
            return False
        task = Task(self.program, self.first.task.nominal, drop_far_bounds=False)
        if self.program.smooth is None:
            return self.program.rules is None and bool(descent_direction(task.instance(theta)).any())
        from rulebound.solvers.libraries.ipopt import linear_descent

        return bool(linear_descent(task.nlp, task.nlp.inside(task.nlp.starts(theta[None])[0])).any())
