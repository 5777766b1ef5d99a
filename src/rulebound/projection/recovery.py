"""The exact search with its answers checked, and the further ways in which a sample is solved when one fails."""

import copy
import dataclasses
import math
from typing import Any

import numpy as np

from rulebound.programs.margins import DOUBLE_ROUNDING, SINGLE_ROUNDING
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import BELOW, Table
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.audit import Audit
from rulebound.projection.batches import (
    BY_FALLBACK,
    ProjectionBatch,
    keep_predictions,
    replace_samples,
    round_inside,
    settle,
)
from rulebound.projection.fallback import Fallback
from rulebound.projection.hulls.lifted import Lifter
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.interior.batch import LaneProgram
from rulebound.solvers.search.batch import DOUBTFUL, IN_MARGIN, STATUS_BITS
from rulebound.solvers.search.rows import Tolerances
from rulebound.solvers.search.solver import Attempt, ExactSolver, Projections

FIRST_ATTEMPTS = [Attempt(Tolerances(rounding=rounding)) for rounding in (DOUBLE_ROUNDING, SINGLE_ROUNDING)]

# A model with no point is tried with its rows giving way by this share of what the check allows. If that leaves a
# point, smaller shares are tried in turn, so that the answer is off by little more than it must be.
MOST_FORGIVENESS = 0.9
FOR_FLOAT64 = [{"grain": 1e-11}, {"forgiveness": 1e-5}, {"forgiveness": 1e-3}, {"forgiveness": 0.05}]
_FOR_ROUNDED_DATA = [{"forgiveness": share, "spares_exact": True} for share in (0.1, 0.3, MOST_FORGIVENESS)]
THINNER_MARGINS = (0.25, 1e-4)  # For a set that is thinner than its strict margins.


class CheckedSearch:
    """Projects onto `rules`, which are rows of `table`. No point leaves it that `audit` has not passed.

    `limits` are those of `ExactSolver`.
    """

    def __init__(
        self, model: NumericModel, table: Table, rules: Node, audit: Audit, norm: str = "l2", **limits: Any
    ) -> None:
        self._model, self.audit = model, audit
        self.solver = ExactSolver(table, rules, model.units, norm=norm, **limits)
        self._table, self._rules, self._norm = table, conjunction([rules]), norm
        self.fallback = None if self._rules.need or model.units.integer.any() else Fallback(model, audit, self._lift)
        self.has_strict_rows = BELOW in table.sense
        self.face_shape, self.face_dtype = self.solver.face_shape, self.solver.face_dtype

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        """The answers to a `ProjectionBatch`, and whether all are `OPTIMAL`. `export.sample` retries in this order."""
        found = self.solver.solve(predictions, features, FIRST_ATTEMPTS[is_single], is_single)
        if not self.audit.mark(found, features, precision, True):
            return found, True
        batch = ProjectionBatch(predictions, features, precision, is_single)
        self._keep_obedient(batch, found)
        self._resolve_doubts(batch, found, FIRST_ATTEMPTS[is_single])
        self._forgive(batch, found)
        if self.has_strict_rows:
            for margin in THINNER_MARGINS:
                self._try_where_unsolved(batch, found, _unsolved(found), batch.noise(), margin=margin)
        if self.fallback is not None:
            for b in np.flatnonzero(found.statuses > (OPTIMAL | DOUBTFUL)).tolist():
                inputs = np.append(features[b], predictions[b])
                self.fallback.solve(batch, found, b, inputs, np.clip(0.0, self._model.lower, self._model.upper))
        settle(found)
        return found, not found.statuses.any()

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions and, if asked for, the features; zero where a sample has no point."""
        pulled = self.solver.pull_back(predictions, features, found, gradients, to_features=to_features)
        if self.fallback is not None and self.fallback.has_answered:
            for b in np.flatnonzero((found.faces[:, 0, 0] == BY_FALLBACK) & (found.statuses <= FEASIBLE)):
                own = self.fallback.pull_back(np.append(features[b], predictions[b]), found.points[b], gradients[b])
                pulled[0][b], pulled[1][b] = own[features.shape[1] :], own[: pulled[1].shape[1]]
        return pulled

    def within(self, work: int | None = None, deadline: float = math.inf) -> "CheckedSearch":
        """See `ExactSolver.within`."""
        other = copy.copy(self)
        other.solver = self.solver.within(work, deadline)
        return other

    def bound_of(self, predictions: np.ndarray, found: Projections) -> float:
        """A lower bound on the distance, after `within(...).solve` on one sample."""
        order, shortfall = 1 if self._norm == "l1" else 2, max(self.solver.shortfalls or [math.inf])
        if found.statuses[0] > FEASIBLE:
            return math.inf if found.statuses[0] == INFEASIBLE else 0.0
        distance = float(self._model.distance(found.points, predictions, self._norm)[0])
        if found.statuses[0] == OPTIMAL:
            return distance
        is_sure = shortfall > 0 and len(self.solver.shortfalls or ()) == 1  # A further attempt means doubt.
        return max(distance**order - order * shortfall, 0.0) ** (1 / order) if is_sure else 0.0

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B]`, proved lower bounds on the distances. The limits are counted, so a search that met one repeats."""
        bounds = self._model.distance(found.points, predictions, self._norm)
        bounds[found.statuses == INFEASIBLE], bounds[found.statuses == UNKNOWN] = np.inf, 0.0
        for b in np.flatnonzero(found.statuses == FEASIBLE):
            again, one = self.within(), slice(b, b + 1)
            other = again.solver.solve(predictions[one], features[one], FIRST_ATTEMPTS[False], False)
            is_sure = not other.statuses[0] & DOUBTFUL
            settle(other)
            bounds[b] = min(bounds[b], again.bound_of(predictions[one], other)) if is_sure else 0.0
        return bounds

    def _lift(self, origin: np.ndarray, inputs: np.ndarray) -> tuple[LaneProgram, np.ndarray]:
        lifter = Lifter(self._model, Options(norm=self._norm), origin)
        lifter.add_rows(self._table, self._rules.rows)
        return lifter.build(set()), np.zeros(0, bool)

    def _attempt(self, batch: ProjectionBatch, noise: np.ndarray, **changes: float) -> Projections:
        tolerances = dataclasses.replace(FIRST_ATTEMPTS[batch.is_single].tolerances, **changes)  # type: ignore[arg-type]
        attempt = Attempt(tolerances, noise)
        found = self._search(batch, attempt)
        self._resolve_doubts(batch, found, attempt)
        return found

    def _search(self, batch: ProjectionBatch, attempt: Attempt) -> Projections:
        found = self.solver.solve(batch.predictions, batch.features, attempt, batch.is_single)
        self.audit.mark(found, batch.features, batch.precision, is_close=not attempt.tolerances.is_lenient)
        found.statuses[:] &= ~IN_MARGIN
        return found

    def _search_tightly(self, batch: ProjectionBatch, attempt: Attempt) -> Projections:
        return self._search(batch, attempt._replace(tolerances=dataclasses.replace(attempt.tolerances, is_tight=True)))

    def _search_precisely(self, batch: ProjectionBatch, attempt: Attempt) -> Projections:
        found = self.solver.solve_precisely(batch.predictions, batch.features, attempt)
        found.statuses[found.statuses == UNKNOWN] |= DOUBTFUL
        if batch.is_single:
            found = found._replace(rounded=round_inside(found.points, self._model))
        self.audit.mark(found, batch.features, batch.precision, is_close=not attempt.tolerances.is_lenient)
        return found

    def _resolve_doubts(self, batch: ProjectionBatch, found: Projections, attempt: Attempt) -> None:
        """A sample keeps the first answer that is beyond doubt, or else the first point that passed the check."""
        for method in (self._search_tightly, self._search_precisely):
            samples = np.flatnonzero(found.statuses & DOUBTFUL)
            if not len(samples):
                return
            other = method(batch.some(samples), attempt)
            has_point = found.statuses[samples] & STATUS_BITS <= FEASIBLE
            gets_point = other.statuses & STATUS_BITS <= FEASIBLE
            is_better = np.where(has_point, other.statuses == OPTIMAL, gets_point | (other.statuses == INFEASIBLE))
            replace_samples(found, samples, other, is_better)
        found.statuses[found.statuses == INFEASIBLE | DOUBTFUL] = UNKNOWN | DOUBTFUL

    def _keep_obedient(self, batch: ProjectionBatch, found: Projections) -> None:
        """A prediction that obeys the rules is its own answer, though it is inside a strict margin."""
        samples = np.flatnonzero(found.statuses & IN_MARGIN)
        found.statuses[:] &= ~IN_MARGIN
        if len(samples):
            samples = samples[self.audit.obeys(*batch.some(samples)[:3])]
        if len(samples):
            closed = self.solver.solve(*batch.some(samples)[:2], Attempt(Tolerances(margin=0.0)), False)
            found.faces[samples] = closed.faces
            keep_predictions(batch, found, samples[closed.statuses & STATUS_BITS <= FEASIBLE])

    def _forgive(self, batch: ProjectionBatch, found: Projections) -> None:
        """Solve the samples that have no point only because of rounding."""
        samples, noise, layout = _unsolved(found), batch.noise(), self._model.parameters
        if len(samples) and noise.any() and self.has_strict_rows and not self._rules.need:
            closed = self.solver.solve(*batch.some(samples)[:2], Attempt(Tolerances(margin=0.0)), False)
            is_tie = closed.statuses & ~IN_MARGIN == OPTIMAL  # As in `y < p` with `y >= p`, which no rounding excuses.
            self._give_way(batch, found, samples[is_tie], np.zeros_like(noise))
            samples = samples[~is_tie]
        self._give_way(batch, found, samples, noise)
        if noise.any() and layout.width > layout.num_given:
            samples = np.intersect1d(samples, _unsolved(found))
            for b, own in zip(samples, batch.some(samples).noise_of_functions(layout), strict=True):
                if (own > 2 * noise).any():
                    self._give_way(batch, found, np.array([b]), np.maximum(own, noise))

    def _give_way(self, batch: ProjectionBatch, found: Projections, samples: np.ndarray, noise: np.ndarray) -> None:
        if not len(samples):
            return
        widest = self._attempt(batch.some(samples), noise, forgiveness=MOST_FORGIVENESS)
        found.statuses[samples[widest.statuses == INFEASIBLE]] = INFEASIBLE
        hopeful = samples[widest.statuses != INFEASIBLE]
        for changes in _FOR_ROUNDED_DATA if noise.any() else FOR_FLOAT64:
            self._try_where_unsolved(batch, found, hopeful, noise, **changes)
        is_needed = np.isin(samples, _unsolved(found)) & (widest.statuses & STATUS_BITS <= FEASIBLE)
        replace_samples(found, samples, widest, is_needed)

    def _try_where_unsolved(
        self, batch: ProjectionBatch, found: Projections, among: np.ndarray, noise: np.ndarray, **changes: float
    ) -> None:
        samples = np.intersect1d(_unsolved(found), among)
        if len(samples):
            other = self._attempt(batch.some(samples), noise, **changes)
            replace_samples(found, samples, other, other.statuses & STATUS_BITS <= FEASIBLE)


def _unsolved(found: Projections) -> np.ndarray:
    """The samples with no point, except those that ran out of nodes."""
    return np.flatnonzero((found.statuses == INFEASIBLE) | (found.statuses == UNKNOWN | DOUBTFUL))
