"""The exact search with its answers checked, and the further ways in which a sample is solved when one fails."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.modeling.precision import data_rounding
from rulebound.programs.margins import DOUBLE_ROUNDING, SINGLE_ROUNDING
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import BELOW, Table
from rulebound.programs.tree import Node
from rulebound.projection.audit import Audit
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.search.batch import DOUBTFUL, IN_MARGIN, STATUS_BITS, UNLIMITED
from rulebound.solvers.search.rows import Tolerances
from rulebound.solvers.search.solver import Attempt, ExactSolver, Projections

FIRST_ATTEMPTS = [Attempt(Tolerances(rounding=rounding)) for rounding in (DOUBLE_ROUNDING, SINGLE_ROUNDING)]

# A model with no point is tried with its rows giving way by this share of what the check allows. If that leaves a
# point, smaller shares are tried in turn, so that the answer is off by little more than it must be.
_MOST_FORGIVENESS = 0.9
_FOR_FLOAT64 = [{"grain": 1e-11}, {"forgiveness": 1e-5}, {"forgiveness": 1e-3}, {"forgiveness": 0.05}]
_FOR_ROUNDED_DATA = [{"forgiveness": 0.1}, {"forgiveness": 0.3}]
_THINNER_MARGINS = (0.25, 1e-4)  # For a set that is thinner than its strict margins.


class Batch(NamedTuple):
    """`precision` has the code of the dtype that each parameter's entries came in, or one code for all."""

    predictions: np.ndarray
    features: np.ndarray
    precision: np.ndarray
    is_single: bool  # Whether the answers are returned in float32.

    def some(self, samples: np.ndarray) -> "Batch":
        return self._replace(predictions=self.predictions[samples], features=self.features[samples])

    def noise(self) -> np.ndarray:
        """For each feature, the share of itself by which it may be off. Functions count as the coarsest parameter."""
        given = np.array([data_rounding(code) for code in range(self.precision.max() + 1)])[self.precision]
        return np.pad(given, (0, max(self.features.shape[1] - len(given), 0)), constant_values=given.max())


def replace_samples(found: Projections, samples: np.ndarray, other: Projections, chosen: np.ndarray) -> None:
    """`other` is for `samples` of `found`. Take over those of it that are `chosen`."""
    for old, new in zip(found, other, strict=True):
        old[samples[chosen]] = new[chosen]


def round_inside(points: np.ndarray, model: NumericModel) -> np.ndarray:
    """In float32, on the allowed side of the bounds where there is one."""
    with np.errstate(over="ignore"):
        rounded, lower, upper = points.astype(np.float32), model.lower, model.upper
        other = np.nextafter(rounded, np.where(rounded < points, np.inf, -np.inf).astype(np.float32))
    return np.where(((rounded < lower) | (rounded > upper)) & (lower <= other) & (other <= upper), other, rounded)


def settle(found: Projections) -> None:
    """Drop the flags, and the points of samples that have none."""
    found.statuses[:] &= STATUS_BITS
    found.points[found.statuses > FEASIBLE] = found.rounded[found.statuses > FEASIBLE] = np.nan


class CheckedSearch:
    """Projects onto `rules`, which are rows of `table`. No point leaves it that `audit` has not passed."""

    def __init__(
        self, model: NumericModel, table: Table, rules: Node, audit: Audit, norm: str = "l2", max_nodes: int = UNLIMITED
    ) -> None:
        self._model, self._audit = model, audit
        self._solver = ExactSolver(table, rules, model.units, norm=norm, max_nodes=max_nodes)
        self._has_strict_rows = BELOW in table.sense
        self.face_shape, self.face_dtype = self._solver.face_shape, self._solver.face_dtype
        self.pull_back = self._solver.pull_back

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        """The answers to a `Batch`, and whether all are `OPTIMAL`."""
        found = self._solver.solve(predictions, features, FIRST_ATTEMPTS[is_single], is_single)
        if not self._audit.mark(found, features, precision, True):
            return found, True
        batch = Batch(predictions, features, precision, is_single)
        self._keep_obedient(batch, found)
        self._resolve_doubts(batch, found, FIRST_ATTEMPTS[is_single])
        self._forgive(batch, found)
        if self._has_strict_rows:
            for margin in _THINNER_MARGINS:
                self._try_where_unsolved(batch, found, margin=margin, is_tight=True)
        settle(found)
        return found, not found.statuses.any()

    def _attempt(self, batch: Batch, **changes: float) -> Projections:
        tolerances = dataclasses.replace(FIRST_ATTEMPTS[batch.is_single].tolerances, **changes)  # type: ignore[arg-type]
        attempt = Attempt(tolerances, batch.noise())
        found = self._search(batch, attempt)
        self._resolve_doubts(batch, found, attempt)
        return found

    def _search(self, batch: Batch, attempt: Attempt) -> Projections:
        found = self._solver.solve(batch.predictions, batch.features, attempt, batch.is_single)
        self._audit.mark(found, batch.features, batch.precision, is_close=not attempt.tolerances.is_lenient)
        found.statuses[:] &= ~IN_MARGIN
        return found

    def _search_tightly(self, batch: Batch, attempt: Attempt) -> Projections:
        return self._search(batch, attempt._replace(tolerances=dataclasses.replace(attempt.tolerances, is_tight=True)))

    def _search_precisely(self, batch: Batch, attempt: Attempt) -> Projections:
        found = self._solver.solve_precisely(batch.predictions, batch.features, attempt)
        found.statuses[found.statuses == UNKNOWN] |= DOUBTFUL
        if batch.is_single:
            found = found._replace(rounded=round_inside(found.points, self._model))
        self._audit.mark(found, batch.features, batch.precision, is_close=not attempt.tolerances.is_lenient)
        return found

    def _resolve_doubts(self, batch: Batch, found: Projections, attempt: Attempt) -> None:
        """A sample keeps the first answer that is beyond doubt, or else the first point that passed the check."""
        for method in (self._search_tightly, self._search_precisely):
            samples = np.flatnonzero(found.statuses & DOUBTFUL)
            if not len(samples):
                return
            other = method(batch.some(samples), attempt)
            has_point, gets_point = (
                part & STATUS_BITS <= FEASIBLE for part in (found.statuses[samples], other.statuses)
            )
            is_better = np.where(has_point, other.statuses == OPTIMAL, gets_point | (other.statuses == INFEASIBLE))
            replace_samples(found, samples, other, is_better)
        found.statuses[found.statuses == INFEASIBLE | DOUBTFUL] = UNKNOWN | DOUBTFUL

    def _keep_obedient(self, batch: Batch, found: Projections) -> None:
        """A prediction that obeys the rules is its own answer, though it is inside a strict margin."""
        samples = np.flatnonzero(found.statuses & IN_MARGIN)
        found.statuses[:] &= ~IN_MARGIN
        if len(samples):
            samples = samples[self._audit.obeys(*batch.some(samples)[:3])]
        if len(samples):
            closed = self._solver.solve(*batch.some(samples)[:2], Attempt(Tolerances(margin=0.0)), False)
            found.faces[samples] = closed.faces
            keep_predictions(batch, found, samples[closed.statuses & STATUS_BITS <= FEASIBLE])

    def _forgive(self, batch: Batch, found: Projections) -> None:
        """Solve the samples that have no point only because of rounding."""
        samples = _unsolved(found)
        if not len(samples):
            return
        widest = self._attempt(batch.some(samples), forgiveness=_MOST_FORGIVENESS)
        found.statuses[samples[widest.statuses == INFEASIBLE]] = INFEASIBLE
        hopeful = samples[widest.statuses != INFEASIBLE]
        for changes in _FOR_ROUNDED_DATA if batch.noise().any() else _FOR_FLOAT64:
            self._try_where_unsolved(batch, found, hopeful, **changes)
        is_needed = np.isin(samples, _unsolved(found)) & (widest.statuses & STATUS_BITS <= FEASIBLE)
        replace_samples(found, samples, widest, is_needed)

    def _try_where_unsolved(
        self, batch: Batch, found: Projections, among: np.ndarray | None = None, **changes: float
    ) -> None:
        samples = _unsolved(found) if among is None else np.intersect1d(_unsolved(found), among)
        if len(samples):
            other = self._attempt(batch.some(samples), **changes)
            replace_samples(found, samples, other, other.statuses & STATUS_BITS <= FEASIBLE)


def keep_predictions(batch: Batch, found: Projections, samples: Sequence[int] | np.ndarray) -> None:
    found.points[samples], found.statuses[samples] = batch.predictions[samples], OPTIMAL
    if batch.is_single:
        found.rounded[samples] = batch.predictions[samples]


def _unsolved(found: Projections) -> np.ndarray:
    """The samples with no point, except those that ran out of nodes."""
    return np.flatnonzero((found.statuses == INFEASIBLE) | (found.statuses == UNKNOWN | DOUBTFUL))
