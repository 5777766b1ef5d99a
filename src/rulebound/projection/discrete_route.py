"""The route for tightly coupled rules and whole numbers: the discrete solvers, and the search around them."""

import dataclasses
import functools
import math
import time
from typing import NamedTuple

import numpy as np

from rulebound._runtime.tasks import share_out
from rulebound._runtime.threads import thread_count
from rulebound.programs.margins import DOUBLE_ROUNDING, SINGLE_ROUNDING
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import BELOW
from rulebound.projection.audit import Audit
from rulebound.projection.batches import ProjectionBatch, as_projections, replace_samples, round_between, settle
from rulebound.projection.discrete_costs import Costs
from rulebound.projection.face_gradient import FaceGradient
from rulebound.projection.general import ProgramRoute
from rulebound.projection.limits import counted_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.recovery import CheckedSearch
from rulebound.solvers.discrete.budget import Budget, Limits, is_within
from rulebound.solvers.discrete.encoding import fixed_at, shaping_slots
from rulebound.solvers.discrete.problem import Samples
from rulebound.solvers.discrete.rule_rows import Unsuitable
from rulebound.solvers.discrete.solver import DiscreteSolver
from rulebound.solvers.search.batch import MAX_INPUT, UNLIMITED
from rulebound.solvers.search.solver import Projections

_DEFAULT_WORK = 5e9
_GOOD_GAP = 0.01  # By default, a model too large to be proved optimal stops early within this.
_SEARCHABLE = 100  # Outputs. The search often proves a model this small, whatever its rules are.
_SMALL = 60  # Outputs or rules. With fewer, and continuous rows, the search is quickest.
_MANY_LINKS = 10  # The search prices fewer rows between short blocks itself.
_NEEDS_A_START = 150  # Where there are no blocks, the search may need help to find any point among so many.
_GLANCE = 3_000_000  # The search's work, where it goes first,
_SECOND_OPINION = 50_000_000  # and where it looks for a point that rounding or a strict margin has hidden.
_BLOCK_WORK = 3e7, 8e7  # Where the search follows, and by default otherwise.
_CLOSING = 0.02  # The share of `max_seconds` that is kept for checking the answer.
_LEAST_NOISE = 1e-13
_NEAR = 1e-5  # In scales: an answer this near its prediction may be that prediction, moved by a strict margin.
_CACHED_SOLVERS = 8


class _Job(NamedTuple):
    """One sample, as a batch of one. `found` is a view of the whole batch's answers."""

    batch: ProjectionBatch
    found: Projections
    budget: Budget


def _beats_the_rest(model: NumericModel, solver: DiscreteSolver) -> bool:
    """Whether a model gains by the discrete solvers, against the search or the general route alone."""
    if not model.is_plain:
        return solver.is_linear or (solver.has_long_blocks and model.num_outputs > _SEARCHABLE)
    size = max(model.num_outputs, len(model.rules))
    if solver.is_linear:
        return size >= _SMALL or not solver.problem.is_linked.any()
    if solver.blocks is None:
        return size >= _NEEDS_A_START
    return model.num_outputs >= _SMALL and (solver.has_long_blocks or solver.num_linking >= _MANY_LINKS)


class DiscreteRoute:
    """A face is a sample's proved bound, on its distance or on the objective to be minimised; NaN if it is optimal."""

    face_shape, face_dtype = (1,), np.float64

    def __init__(self, model: NumericModel, options: Options) -> None:
        self._model, self._options, self._costs = model, options, Costs(model, options.norm)
        self._rules, self._is_strict = model.everything, BELOW in model.table.sense
        self._audit, self._is_prepared = Audit(model), [options.max_seconds is None] * 2
        self._slots = shaping_slots(model.table, self._rules)
        self._solvers: dict[tuple[bool, bytes], DiscreteSolver | None] = {}
        is_default = options.max_nodes is None and options.max_seconds is None
        self._limits = Limits(
            nodes=options.max_nodes or math.inf,
            work=_DEFAULT_WORK if is_default else math.inf,
            seconds=(1 - _CLOSING) * (options.max_seconds or math.inf),
            gap=self._costs.share_for(options.max_gap or 0.0),
            good_gap=self._costs.share_for(_GOOD_GAP) if is_default and options.max_gap is None else 0.0,
        )

    @staticmethod
    def of(model: NumericModel, options: Options) -> "DiscreteRoute | None":
        """None if another route does as well."""
        try:
            route = DiscreteRoute(model, options)
        except Unsuitable:
            return None
        solver = route._solver_for(np.ones(model.parameters.width), False)
        return route if (len(route._slots) if solver is None else _beats_the_rest(model, solver)) else None

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch, count = ProjectionBatch(predictions, features, precision, is_single), len(predictions)
        points, statuses = np.full((count, self._model.num_columns), np.nan), np.full(count, UNKNOWN, np.int8)
        rounded = np.full((count, points.shape[1] * is_single), np.nan, np.float32)
        found = Projections(points, rounded, np.full((count, 1), np.nan), statuses)
        is_usual = (np.abs(predictions) <= MAX_INPUT).all(axis=1) & (np.abs(features) <= MAX_INPUT).all(axis=1)
        if not self._is_prepared[is_single] and is_usual.any():
            self._prepare(batch.some(np.flatnonzero(is_usual)[:1]))
        start = time.perf_counter()
        if count and is_usual.all() and not len(self._slots):
            self._solve_together(batch, found)
        if statuses.any():
            samples, budgets = np.flatnonzero(statuses), list[Budget]()
            spent = (time.perf_counter() - start) / count

            def work(_: int, k: int) -> None:
                one, budget = slice(samples[k], samples[k] + 1), Budget(self._limits, time.perf_counter() - spent)
                budgets.append(budget)
                job = _Job(batch.some(one), Projections(*(field[one] for field in found)), budget)  # type: ignore[arg-type]
                self._solve_sample(job) if is_usual[one][0] else self._ask_general(job)

            def stop() -> None:
                for budget in budgets:
                    budget.is_cancelled = True

            share_out(work, len(samples), stop=stop if min(len(samples), thread_count()) > 1 else None)
            settle(found)
        if self._is_strict and self._costs.is_distance:
            self._keep_obedient(batch, found)
        return found, not statuses.any()

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        n, pulled = (
            predictions.shape[1],
            (np.zeros(predictions.shape), np.zeros(features.shape)[:, : None if to_features else 0]),
        )
        if not self._model.units.integer.all():
            targets = np.pad(predictions, ((0, 0), (0, self._model.num_columns - n)))
            for b in np.flatnonzero(found.statuses <= FEASIBLE):
                own = self._gradient.pull_back(targets[b], features[b], found.points[b], gradients[b], to_features)
                pulled[0][b], pulled[1][b] = own[0][:n], own[1][: pulled[1].shape[1]]
        return pulled

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B]`, on the distance, or on the objective to be minimised."""
        bounds = np.where(
            found.statuses == OPTIMAL, self._costs.reached(found.points, predictions, features), found.faces[:, 0]
        )
        return np.where(np.isnan(bounds), self._costs.as_reported(-np.inf), bounds)

    def _prepare(self, batch: ProjectionBatch) -> None:
        """Compile the model and its kernels before any sample's clock starts."""
        solver, nothing = self._solver_for(batch.features[0], batch.is_single), batch.some(np.zeros(0, int))
        if solver is not None:
            solver.prepare(self._samples(solver, batch))
        if self._is_searchable(solver):
            self._search.solve(*nothing)
        none = as_projections(np.zeros((0, self._model.num_columns)), self._model, batch.is_single)
        self._audit.mark(none, nothing.features, batch.precision)
        self._is_prepared[batch.is_single] = True

    def _solve_together(self, batch: ProjectionBatch, found: Projections) -> None:
        """What is quick enough to be done for the whole batch in one call."""
        solver = self._solver_for(batch.features[0], batch.is_single)
        if solver is not None and solver.is_network:
            samples = self._samples(solver, batch)
            x, cells, is_solved = solver.solve_flows(samples)
            self._write(solver, samples, x, cells, found)
            found.statuses[is_solved] = OPTIMAL
            self._audit.mark(found, batch.features, batch.precision)
            settle(found)
        elif self._is_searchable(solver):
            other, _ = self._search.within(int(min(_GLANCE, 1e8 * self._limits.seconds))).solve(*batch)
            replace_samples(
                found, np.arange(len(other.statuses)), other._replace(faces=found.faces), other.statuses == OPTIMAL
            )

    def _solve_sample(self, job: _Job) -> None:
        solver, budget, status = (
            self._solver_for(job.batch.features[0], job.batch.is_single),
            job.budget,
            job.found.statuses,
        )
        is_searchable = self._is_searchable(solver)
        if solver is not None and (solver.is_linear or solver.blocks):
            self._attempt(job, solver, is_searchable)
            if self._is_content(job) or (status[0] == FEASIBLE and (solver.is_linear or not is_searchable)):
                return
        if is_searchable and status[0] != INFEASIBLE:
            self._ask_search(job, share=0.4 if solver is not None and status[0] > FEASIBLE else 1.0)
        if solver is not None and not solver.is_linear and status[0] == UNKNOWN:
            self._attempt(job._replace(budget=self._for_any_point(budget)), solver, False, is_linear=True)
        if solver is not None and status[0] == INFEASIBLE and job.batch.features.size:
            lenient = job if solver.is_linear else job._replace(budget=self._for_any_point(budget))
            self._attempt(lenient, solver, False, is_linear=True, noise=0.5 * job.batch.noise() + _LEAST_NOISE)
        if status[0] == UNKNOWN and not is_searchable and not budget.is_spent:
            self._ask_general(job)
        elif status[0] == INFEASIBLE and self._is_strict and self._model.is_plain:
            self._ask_search(job, most_work=_SECOND_OPINION)

    def _attempt(
        self,
        job: _Job,
        solver: DiscreteSolver,
        is_brief: bool,
        is_linear: bool = False,
        noise: np.ndarray | None = None,
    ) -> None:
        """Solve by blocks, or else as a linear program, and keep what passes the check."""
        samples, budget, found = self._samples(solver, job.batch, noise), job.budget, job.found
        if solver.blocks is not None and not is_linear:
            most_work = _BLOCK_WORK[1] if budget.limits.good_gap else math.inf
            outcome = solver.blocks.solve(
                samples.at(0), budget, min(_BLOCK_WORK[0], 4e8 * budget.limits.seconds) if is_brief else most_work
            )
        else:
            outcome = solver.solve_linear(samples.at(0), budget)
        found.statuses[0] = INFEASIBLE if outcome.bound == np.inf else UNKNOWN
        if outcome.x is not None and outcome.cell is not None:
            self._write(solver, samples, outcome.x[None], outcome.cell[None], found)
            found.statuses[0] = OPTIMAL if is_within(outcome.cost, outcome.bound) else FEASIBLE
            self._audit.mark(found, job.batch.features, job.batch.precision)
            settle(found)
        known = -np.inf if found.faces[0, 0] == np.inf else found.faces[0, 0]
        found.faces[0, 0] = np.fmax(known, self._costs.as_reported(outcome.bound))

    def _ask_search(self, job: _Job, share: float = 1.0, most_work: float = math.inf) -> None:
        budget = job.budget
        if budget.is_cancelled or budget.seconds_left <= 0:
            return
        work = min(share * budget.limits.work / 2.5, most_work, UNLIMITED)
        search = self._search.within(int(work), time.perf_counter() + max(share, 0.7) * budget.seconds_left)
        other, _ = search.solve(*job.batch)
        self._adopt(job, other, search.bound_of(job.batch.predictions, other))

    def _ask_general(self, job: _Job) -> None:
        """The route that the model would have without this one."""
        if self._model.is_plain:
            self._ask_search(job)
        else:
            self._adopt(job, self._general.solve(*job.batch)[0], -np.inf)

    def _adopt(self, job: _Job, other: Projections, bound: float) -> None:
        """Take another route's answer, if it is better."""
        found, inputs = job.found, job.batch[:2]
        old, new = (np.nan_to_num(self._costs.reached(own.points, *inputs)[0], nan=np.inf) for own in (found, other))
        if new < old or other.statuses[0] == OPTIMAL or (found.statuses[0] == UNKNOWN):
            found.points[:], found.rounded[:], found.statuses[:] = other.points, other.rounded, other.statuses
        if bound < np.inf or found.statuses[0] == INFEASIBLE:
            found.faces[0, 0] = bound if found.faces[0, 0] > min(old, new) else np.fmax(found.faces[0, 0], bound)

    def _is_content(self, job: _Job) -> bool:
        if job.found.statuses[0] != FEASIBLE:
            return bool(job.found.statuses[0] == OPTIMAL)
        reached = self._costs.reached(job.found.points, *job.batch[:2])[0]
        return job.budget.is_content(self._costs.of(reached), self._costs.of(job.found.faces[0, 0]))

    @staticmethod
    def _for_any_point(budget: Budget) -> Budget:
        return dataclasses.replace(budget, limits=dataclasses.replace(budget.limits, gap=0.2), work=0.0)

    def _samples(self, solver: DiscreteSolver, batch: ProjectionBatch, noise: np.ndarray | None = None) -> Samples:
        return solver.encoding.samples(*self._costs.at(batch.predictions, batch.features), batch.features, noise)

    def _write(
        self, solver: DiscreteSolver, samples: Samples, x: np.ndarray, cells: np.ndarray, found: Projections
    ) -> None:
        found.points[:] = solver.encoding.restore(x)
        if found.rounded.shape[1]:
            low, high = (
                np.maximum(solver.problem.cell_low[cells], samples.lower),
                np.minimum(solver.problem.cell_high[cells], samples.upper),
            )
            found.rounded[:] = round_between(found.points, solver.encoding.restore(low), solver.encoding.restore(high))

    def _keep_obedient(self, batch: ProjectionBatch, found: Projections) -> None:
        """A prediction that obeys the rules is its own answer, though it is inside a strict margin."""
        n, scale = self._model.num_outputs, self._model.units.scale
        is_near = np.abs(found.points[:, :n] - batch.predictions) <= _NEAR * (scale[:n] + np.abs(batch.predictions))
        if len(samples := np.flatnonzero(is_near.all(axis=1))):
            kept = np.hstack([batch.predictions[samples], found.points[samples, n:]])
            obeys = self._audit.obeys(kept, batch.features[samples], batch.precision)
            found.points[samples[obeys]], found.statuses[samples[obeys]] = kept[obeys], OPTIMAL
            found.rounded[samples[obeys]] = kept[obeys, : found.rounded.shape[1]]

    def _is_searchable(self, solver: DiscreteSolver | None) -> bool:
        """Whether the search stands a chance of proving what the discrete solvers cannot, or of being quicker."""
        if solver is None or not self._model.is_plain:
            return self._model.is_plain
        if not solver.problem.is_linked.any():
            return False
        return self._model.num_outputs <= _SEARCHABLE or not (solver.is_linear or solver.has_long_blocks)

    def _solver_for(self, features: np.ndarray, is_single: bool) -> DiscreteSolver | None:
        """Parameters in a coefficient, or in a rule's side, decide the cells. Each set of them has its own solver."""
        table = self._model.table
        values = table.at(features)[self._slots] if len(self._slots) else features[:0]
        if (key := (is_single and self._is_strict, values.tobytes())) not in (solvers := self._solvers):
            table, rounding = fixed_at(table, self._slots, values), SINGLE_ROUNDING if key[0] else DOUBLE_ROUNDING
            try:
                solver = DiscreteSolver(
                    table, self._rules, self._costs.variables, is_l1=self._costs.is_l1, rounding=rounding
                )
            except Unsuitable:
                solver = None
            solvers = self._solvers = dict([*solvers.items(), (key, solver)][-_CACHED_SOLVERS:])
        return solvers[key]

    @functools.cached_property
    def _search(self) -> CheckedSearch:
        return counted_search(self._model, self._options, self._audit)

    @functools.cached_property
    def _general(self) -> ProgramRoute:
        return ProgramRoute(self._model, self._options)

    @functools.cached_property
    def _gradient(self) -> FaceGradient:
        return FaceGradient(self._model, self._costs.is_measured, self._costs.is_l1)
