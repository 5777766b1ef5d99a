"""Models that have an algorithm of their own: a box under rows that share no output, and outputs in order."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.status import INFEASIBLE
from rulebound.programs.table import AT_MOST, EQUAL, Table
from rulebound.projection.audit import Audit
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.convex import convex_route
from rulebound.projection.limits import counted_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route
from rulebound.solvers import isotonic, knapsacks
from rulebound.solvers.search.solver import Projections

_WORTH_SHARING = 4e-4  # Seconds.


class _Method(NamedTuple):
    find_order: Callable[[Table, int], np.ndarray | None]  # In which it takes the outputs; None if it cannot.
    new_workspace: Callable[[Table, np.ndarray, np.ndarray], Any]
    project: Callable[..., None]
    pull_back: Callable[..., None]
    seconds: float  # For each output of each sample.


_METHODS = (
    _Method(knapsacks.knapsack_order, knapsacks.new_knapsacks, knapsacks.project_batch, knapsacks.pull_batch, 2e-9),
    _Method(isotonic.chain_order, isotonic.new_chains, isotonic.project_batch, isotonic.pull_batch, 8e-9),
)


def shortcut_route(model: NumericModel, options: Options) -> Route | None:
    if (options.formulation, options.norm) != ("exact", "l2") or not model.is_plain or model.has_choices:
        return None
    if np.isin(model.table.sense, (AT_MOST, EQUAL)).all():
        for method in _METHODS:
            if (order := method.find_order(model.table, model.num_outputs)) is not None:
                return Shortcut(model, options, method, order)
    return None


class Shortcut:
    """A `Route` that keeps no faces, since a point shows its own. A general route gets the samples that fail."""

    face_shape, face_dtype = (0,), np.int32

    def __init__(self, model: NumericModel, options: Options, method: _Method, order: np.ndarray) -> None:
        self._model, self._options, self._method, self._order = model, options, method, order
        self._positions = None if (np.diff(order) == 1).all() else np.argsort(order)
        self._audit, self._workspaces = Audit(model), Spares[Struct]()

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        count, size = predictions.shape
        points, rounded = np.empty((count, size)), np.zeros((count, size if is_single else 0), np.float32)
        statuses = np.empty(count, np.int8)
        self._run(self._method.project, self._in_order(predictions), features, points, rounded, statuses)
        faces = np.empty((count, 0), np.int32)
        found = Projections(self._as_outputs(points), self._as_outputs(rounded), faces, statuses)
        if not self._audit.mark(found, features, precision, is_close=True):
            return found, True
        samples = statuses.nonzero()[0]
        failed = ProjectionBatch(predictions, features, precision, is_single).some(samples)
        other, is_optimal = self._general.solve(*failed)
        replace_samples(found, samples, other._replace(faces=faces[samples]))
        return found, is_optimal

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        results = np.empty(predictions.shape), np.zeros((len(features), features.shape[1] if to_features else 0))
        predictions, points, gradients = map(self._in_order, (predictions, found.points, gradients))
        self._run(self._method.pull_back, predictions, features, points, found.statuses, gradients, *results)
        return self._as_outputs(results[0]), results[1]

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """For the samples that are not `OPTIMAL`."""
        return np.where(found.statuses == INFEASIBLE, np.inf, 0.0)

    @functools.cached_property
    def _general(self) -> Route:
        return convex_route(self._model, self._options) or counted_search(self._model, self._options, self._audit)

    def _run(self, kernel: Callable[..., None], *arrays: np.ndarray) -> None:
        count, size = arrays[0].shape
        seconds = self._method.seconds * size
        if count * seconds < _WORTH_SHARING or count == 1:
            own = self._workspaces.take(self._new_workspace)
            kernel(own, *arrays)
            self._workspaces.give_back(own)
            return

        def run_some(own: Struct, some: slice) -> None:
            kernel(own, *[array[some] for array in arrays])

        run_batch(run_some, count, self._workspaces, self._new_workspace, seconds=seconds)

    def _new_workspace(self) -> Struct:
        return Struct(self._method.new_workspace(self._model.table, self._order, self._model.units.scale))

    def _in_order(self, values: np.ndarray) -> np.ndarray:
        return values if self._positions is None else values.take(self._order, axis=1)

    def _as_outputs(self, values: np.ndarray) -> np.ndarray:
        return values if self._positions is None or not values.shape[1] else values.take(self._positions, axis=1)
