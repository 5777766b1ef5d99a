"""The route for tightly coupled rules and whole numbers: a quick pass over the batch, then sample by sample."""

import functools

import numpy as np

from rulebound._runtime import clock
from rulebound._runtime.tasks import share_out
from rulebound._runtime.threads import thread_count
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.costs import LinearCost
from rulebound.projection.discrete_sample import Pursuit
from rulebound.projection.discrete_tools import SEARCHABLE, Tools
from rulebound.projection.face_gradient import FaceGradient
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.discrete.budget import Budget
from rulebound.solvers.discrete.solver import DiscreteSolver
from rulebound.solvers.outputs import MAX_INPUT
from rulebound.solvers.search.solver import Projections

_SMALL = 60  # Outputs or rules. With fewer, and continuous rows, the search is quickest.
_MANY_LINKS = 10  # With fewer rows between short blocks, the search relaxes them itself.
_NEEDS_A_START = 150  # Where there are no blocks, the search may need help to find any point among so many choices.
_GLANCE = 3e6  # The search's work on each sample in the quick pass,
_GLANCE_A_SECOND = 1e8  # and at most this for each second allowed.
_NEAR = 1e-5  # In scales: an answer this near its prediction may be that prediction, moved by a strict margin.


def _beats_the_rest(model: NumericModel, solver: DiscreteSolver) -> bool:
    """Whether a model gains by the discrete solvers, against the search or the general route alone."""
    if not model.is_plain:
        return solver.is_linear or solver.blocks is not None
    size = max(model.num_outputs, len(model.rules))
    if solver.is_linear:
        return size >= _SMALL or not solver.problem.is_linked.any()
    if solver.blocks is None:
        return size >= _NEEDS_A_START
    return model.num_outputs >= _SMALL and (solver.has_long_blocks or solver.num_linking >= _MANY_LINKS)


class DiscreteRoute:
    """A `Route` whose faces are bounds, as in `Tools`."""

    face_shape, face_dtype = (1,), np.float64

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        is_untimed = tools.options.max_seconds is None
        self._is_prepared = [is_untimed, is_untimed]  # For float64, and for float32.
        self._model, self._audit, self._is_whole = tools.model, tools.audit, tools.model.units.integer.all()

    @staticmethod
    def of(model: NumericModel, options: Options) -> "DiscreteRoute | None":
        """None if another route does as well, or the objective is not linear."""
        objective = LinearCost.of(model)
        if objective is None and not model.is_linear:
            return None
        tools = Tools(model, options, objective)
        solver = tools.solver_for(np.ones(model.parameters.width), False)
        is_useful = len(tools.slots) > 0 if solver is None else _beats_the_rest(model, solver)
        return DiscreteRoute(tools) if is_useful else None

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        is_usual = np.abs(np.hstack([predictions, features])).max(axis=1) <= MAX_INPUT
        if not self._is_prepared[is_single] and is_usual.any():
            self._prepare(batch.some(np.flatnonzero(is_usual)[:1]))
        start, found = clock.now(), None
        if len(is_usual) and is_usual.all():
            found = self._solve_together(batch)
        found = found or self.tools.no_answers(batch)
        if found.statuses.any():
            self._solve_apart(batch, found, is_usual, (clock.now() - start) / len(is_usual))
        if self.tools.objective is None and not self._is_whole:
            self._keep_obedient(batch, found)
        return found, not found.statuses.any()

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        n, width = predictions.shape[1], features.shape[1] if to_features else 0
        pulled = np.zeros(predictions.shape), np.zeros((len(features), width))
        if not self._is_whole:
            targets = np.pad(predictions, ((0, 0), (0, self._model.num_columns - n)))
            for b in np.flatnonzero(found.statuses <= FEASIBLE):
                own = self._gradient.pull_back(targets[b], features[b], found.points[b], gradients[b], to_features)
                pulled[0][b], pulled[1][b] = own[0][:n], own[1][:width]
        return pulled

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B]`, on the distance, or on the objective to be minimised."""
        reached = self.tools.reached(found.points, predictions, features)
        return np.where(found.statuses == OPTIMAL, reached, found.faces[:, 0])

    def _prepare(self, batch: ProjectionBatch) -> None:
        """Compile the model and its kernels before any sample's clock starts."""
        tools, nothing = self.tools, batch.some(np.zeros(0, int))
        if (solver := tools.solver_for(batch.features[0], batch.is_single)) is not None:
            solver.prepare(tools.samples(solver, batch))
        if tools.is_searchable(None if len(tools.slots) else solver):
            tools.search.solve(*nothing)
        if tools.is_provable(solver):
            tools.general.solve(*nothing)
        self._audit.mark(tools.no_answers(nothing), nothing.features, batch.precision)
        self._is_prepared[batch.is_single] = True

    def _solve_together(self, batch: ProjectionBatch) -> Projections | None:
        """What is quick enough to be done for the whole batch in one call. The rest is `UNKNOWN`."""
        tools = self.tools
        solver = None if len(tools.slots) else tools.solver_for(batch.features[0], batch.is_single)
        if tools.is_searchable(solver) and (solver is not None or self._model.num_outputs <= SEARCHABLE):
            other, _ = tools.search.within(int(min(_GLANCE, _GLANCE_A_SECOND * tools.limits.seconds))).solve(*batch)
            found = tools.no_answers(batch)
            other = other._replace(faces=found.faces)
            replace_samples(found, np.arange(len(other.statuses)), other, other.statuses == OPTIMAL)
            return found
        if solver is None or not solver.is_quick:
            return None
        samples = tools.samples(solver, batch)
        x, cells, is_solved = solver.solve_quickly(samples, tools.limits)
        return tools.checked(solver, batch, samples, x, cells, np.where(is_solved, OPTIMAL, UNKNOWN))

    def _solve_apart(self, batch: ProjectionBatch, found: Projections, is_usual: np.ndarray, spent: float) -> None:
        samples, budgets = np.flatnonzero(found.statuses), list[Budget]()

        def pursue(_: int, k: int) -> None:
            one, budget = samples[k : k + 1], Budget(self.tools.limits, clock.now() - spent)
            budgets.append(budget)
            other = Pursuit(self.tools, batch.some(one), budget).run(bool(is_usual[one[0]]))
            replace_samples(found, one, other)

        def stop() -> None:
            for budget in budgets:
                budget.is_cancelled = True

        share_out(pursue, len(samples), stop=stop if min(len(samples), thread_count()) > 1 else None)

    def _keep_obedient(self, batch: ProjectionBatch, found: Projections) -> None:
        """A prediction that obeys the rules is its own answer, though it is inside a strict margin, or a row rounds."""
        n, scale = self._model.num_outputs, self._model.units.scale
        is_near = np.abs(found.points[:, :n] - batch.predictions) <= _NEAR * (scale[:n] + np.abs(batch.predictions))
        if len(samples := np.flatnonzero(is_near.all(axis=1))):
            kept = np.hstack([batch.predictions[samples], found.points[samples, n:]])
            obeys = self._audit.obeys(kept, batch.features[samples], batch.precision)
            found.points[samples[obeys]], found.statuses[samples[obeys]] = kept[obeys], OPTIMAL
            found.rounded[samples[obeys]] = kept[obeys, : found.rounded.shape[1]]

    @functools.cached_property
    def _gradient(self) -> FaceGradient:
        return FaceGradient(self._model, self.tools.is_measured, self.tools.is_l1)
