"""One sample of a tightly coupled model, on its way through the solvers that may help it."""

import dataclasses
import math

import numpy as np

from rulebound._runtime import clock
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.discrete_tools import Tools
from rulebound.solvers.discrete.budget import Budget, is_within
from rulebound.solvers.discrete.problem import Outcome, Samples
from rulebound.solvers.discrete.solver import DiscreteSolver
from rulebound.solvers.search.batch import UNLIMITED
from rulebound.solvers.search.solver import DEFAULT_MAX_WORK, Projections

_BEFORE_BIG_MS = 1e9, 0.4  # The search's work, and its share of the time, before rules become big-Ms.
_SECOND_OPINION = 5e7  # Its work where it looks for a point that a strict margin has hidden.
_BLOCK_WORK_BEFORE_SEARCH = 3e7  # For the blocks, where the search or the general route follows,
_DEFAULT_BLOCK_WORK = 5e7  # and under the default limits where neither does.
_BLOCK_WORK_A_SECOND = 4e8
_BEFORE_ANY_POINT = 0.7  # The search's share of the time, if a linear program can still look for a point after it.
_LEFT_FOR_GENERAL = 0.4  # Of the time. The general route takes half of it, however late it starts.
_ANY_GAP = 0.2  # Where a linear program only looks for a point, its own cost hardly matters.
_LEAST_NOISE = 1e-13  # Even data in float64 may be off by this share.


class Pursuit:
    """`batch` has one sample. `found` is its best answer so far, with its best bound."""

    def __init__(self, tools: Tools, batch: ProjectionBatch, budget: Budget) -> None:
        self._tools, self._batch, self._budget = tools, batch, budget
        self.found, self._reached, self._bound = tools.no_answers(batch), math.inf, tools.as_reported(-math.inf)

    def run(self, is_usual: bool) -> Projections:
        """Inputs that are not usual are infinite, NaN or huge, which the general routes know what to do with."""
        solver = self._tools.solver_for(self._batch.features[0], self._batch.is_single) if is_usual else None
        is_searchable = self._tools.is_searchable(solver)
        is_backed = is_searchable or self._tools.is_provable(solver)
        if solver is not None and solver.is_linear:
            if is_searchable and solver.problem.has_big_ms:
                self._search(*_BEFORE_BIG_MS)
            if not self._is_settled:
                self._solve_linear(solver, self._budget)
        elif solver is not None:
            self._approximate(solver, is_searchable)
        if solver is not None and self._status == INFEASIBLE:
            self._forgive(solver)
        if self._status == UNKNOWN and (solver is None or solver.is_linear or not is_backed):
            self._fall_back()
        self.found.faces[0, 0] = math.inf if self._status == INFEASIBLE else min(self._bound, self._reached)
        return self.found

    @property
    def _status(self) -> int:
        return int(self.found.statuses[0])

    @property
    def _is_settled(self) -> bool:
        if self._status == FEASIBLE:
            return is_within(self._reached, self._bound, self._tools.options.max_gap or 0.0)
        return self._status != UNKNOWN

    def _approximate(self, solver: DiscreteSolver, is_searchable: bool) -> None:
        """For a squared distance: the blocks' Lagrangian relaxation, and then the search or the general route.

        If no point has turned up, a linear program looks for any.
        """
        limits, is_provable = self._budget.limits, self._tools.is_provable(solver)
        if solver.blocks is not None:
            work = _DEFAULT_BLOCK_WORK if limits.good_gap else math.inf
            if is_searchable or is_provable:
                work = min(_BLOCK_WORK_BEFORE_SEARCH, _BLOCK_WORK_A_SECOND * limits.seconds)
            samples = self._tools.samples(solver, self._batch)
            self._take(solver, samples, solver.blocks.solve(samples.at(0), self._budget, work))
            if self._status == UNKNOWN:  # There may be no point, which the search is slow to prove.
                self._solve_linear(solver, self._for_any_point())
        if is_searchable and not self._is_settled:
            self._search(share=1.0 if self._status == FEASIBLE else _BEFORE_ANY_POINT)
        elif is_provable and not self._is_settled:
            self._fall_back()
        if self._status == UNKNOWN and solver.blocks is None:
            self._solve_linear(solver, self._for_any_point())

    def _forgive(self, solver: DiscreteSolver) -> None:
        """Look for a point that only the data's rounding, or a strict margin, rules out."""
        if self._batch.features.size:
            budget = self._budget if solver.is_linear else self._for_any_point()
            self._solve_linear(solver, budget, 0.5 * self._batch.noise() + _LEAST_NOISE)
        if self._status == INFEASIBLE and self._tools.is_strict and self._tools.model.is_plain:
            self._search(_SECOND_OPINION)

    def _fall_back(self) -> None:
        """The route that the model would have without the discrete solvers."""
        if self._tools.model.is_plain:
            self._search()
        elif not self._budget.is_spent and self._budget.seconds_left >= _LEFT_FOR_GENERAL * self._budget.limits.seconds:
            other, _ = self._tools.general.solve(*self._batch)
            self._adopt(other, self._tools.general.lower_bounds(*self._batch[:2], other)[0])

    def _solve_linear(self, solver: DiscreteSolver, budget: Budget, noise: np.ndarray | None = None) -> None:
        samples = self._tools.samples(solver, self._batch, noise)
        self._take(solver, samples, solver.solve_linear(samples.at(0), budget))

    def _search(self, work: float = math.inf, share: float = 1.0) -> None:
        budget = self._budget
        if budget.seconds_left > 0 and not budget.is_cancelled:
            work = min(work, DEFAULT_MAX_WORK if budget.limits.work < math.inf else UNLIMITED)
            search = self._tools.search.within(int(work), clock.now() + share * budget.seconds_left)
            other, _ = search.solve(*self._batch)
            self._adopt(other, search.bound_of(self._batch.predictions, other))

    def _take(self, solver: DiscreteSolver, samples: Samples, outcome: Outcome) -> None:
        other = self._tools.no_answers(self._batch)
        if outcome.x is not None and outcome.cell is not None:
            status = np.array([OPTIMAL if is_within(outcome.cost, outcome.bound) else FEASIBLE])
            other = self._tools.checked(solver, self._batch, samples, outcome.x[None], outcome.cell[None], status)
        elif outcome.bound == math.inf:
            other.statuses[0] = INFEASIBLE
        self._adopt(other, self._tools.as_reported(outcome.bound))

    def _adopt(self, other: Projections, bound: float) -> None:
        """A checked point outweighs any verdict that there is none, and the bounds that led to that."""
        status = int(other.statuses[0])
        reached = self._tools.reached(other.points, *self._batch[:2])[0] if status <= FEASIBLE else math.inf
        if reached < self._reached or status == OPTIMAL or self._status == UNKNOWN:
            self.found, self._reached = other._replace(faces=self.found.faces), reached
        self._bound = self._tools.as_reported(-math.inf) if status == INFEASIBLE else max(self._bound, bound)

    def _for_any_point(self) -> Budget:
        limits = dataclasses.replace(self._budget.limits, gap=_ANY_GAP)
        return dataclasses.replace(self._budget, limits=limits, work=0.0)
