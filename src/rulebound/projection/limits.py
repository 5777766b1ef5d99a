"""The search under the options `max_nodes`, `max_gap` and `max_seconds`."""

import math

import numpy as np

from rulebound._runtime import clock
from rulebound._runtime.tasks import share_out
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.projection.audit import Audit
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.recovery import CheckedSearch
from rulebound.solvers.search.batch import UNLIMITED
from rulebound.solvers.search.solver import DEFAULT_MAX_NODES, DEFAULT_MAX_WORK, Projections

_GLANCE = 200_000  # Work for each sample of a batch, before any is given a timer, which costs about as much.


def counted_search(model: NumericModel, options: Options, audit: Audit) -> CheckedSearch:
    """The search with all limits but that on time. A limit that the user sets replaces the default ones."""
    is_default = options.has_default_limits
    return CheckedSearch(
        model,
        model.table,
        model.everything,
        audit,
        options.norm,
        max_nodes=options.max_nodes or (DEFAULT_MAX_NODES if is_default else UNLIMITED),
        max_work=DEFAULT_MAX_WORK if is_default else UNLIMITED,
        max_gap=options.max_gap or 0.0,
    )


def limited_search(model: NumericModel, options: Options, audit: Audit) -> "CheckedSearch | TimedSearch":
    search = counted_search(model, options, audit)
    return search if options.max_seconds is None else TimedSearch(search, options.max_seconds)


class TimedSearch:
    """The search with a time limit for each sample. A face is the search's, and then the bound, or NaN if untimed."""

    def __init__(self, search: CheckedSearch, seconds: float) -> None:
        self._search, self._seconds = search, seconds
        self.face_shape, self.face_dtype = (math.prod(search.face_shape) + 1,), np.float64

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        self._search.solve(*batch.some(np.zeros(0, int)))  # Kernels are loaded before the clock starts.
        start = clock.now()
        found, is_optimal = self._search.within(_GLANCE).solve(*batch)
        bounds = np.full(len(predictions), np.nan)
        samples = np.flatnonzero((found.statuses == FEASIBLE) | (found.statuses == UNKNOWN))
        seconds = self._seconds - (clock.now() - start) / max(len(predictions), 1)

        def pursue(_: int, k: int) -> None:
            search, one = self._search.within(deadline=clock.now() + seconds), samples[k : k + 1]
            other, _ = search.solve(*batch.some(one))
            bounds[one] = search.bound_of(predictions[one], other)
            replace_samples(found, one, other, (other.statuses <= FEASIBLE) | (found.statuses[one] == UNKNOWN))

        if not is_optimal:
            share_out(pursue, len(samples))
        faces = np.column_stack([found.faces.reshape(len(bounds), self.face_shape[0] - 1), bounds])
        return found._replace(faces=faces), bool((found.statuses == OPTIMAL).all())

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        faces = found.faces[:, :-1].astype(self._search.face_dtype).reshape(-1, *self._search.face_shape)
        return self._search.pull_back(predictions, features, found._replace(faces=faces), gradients, to_features)

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        as_proved = found._replace(statuses=np.where(found.statuses == FEASIBLE, OPTIMAL, found.statuses))
        distances = self._search.lower_bounds(predictions, features, as_proved)
        return np.where(found.statuses <= FEASIBLE, np.fmin(distances, found.faces[:, -1]), distances)
