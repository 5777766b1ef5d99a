"""Two routes for one model: a quick one, and a sure one for the samples that it leaves open."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rulebound.programs.status import INFEASIBLE, INVALID_INPUT, OPTIMAL
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.routes import Route
from rulebound.solvers.search.solver import Projections


class InTurn:
    """Both have flat faces of float64. Here a face is either's, padded, and then whether it is the second's."""

    face_dtype = np.float64

    def __init__(self, first: Route, second: Route) -> None:
        self._routes = first, second
        self.face_shape = (max(first.face_shape[0], second.face_shape[0]) + 1,)

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        found = self._solve(0, batch)
        if len(left := np.flatnonzero((found.statuses != OPTIMAL) & (found.statuses != INVALID_INPUT))):
            replace_samples(found, left, self._solve(1, batch.some(left)))
        return found, not found.statuses.any()

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        pulled = np.zeros(predictions.shape), np.zeros(features.shape)
        for route, own, some in self.parts(found):
            pulled[0][own], pulled[1][own] = route.pull_back(
                predictions[own], features[own], some, gradients[own], True
            )
        return pulled

    def pull_back_objective(
        self, predictions: np.ndarray, features: np.ndarray, found: Projections
    ) -> tuple[np.ndarray, np.ndarray]:
        pulled = np.zeros(predictions.shape), np.zeros(features.shape)
        for route, own, some in self.parts(found):
            pulled[0][own], pulled[1][own] = route.pull_back_objective(predictions[own], features[own], some)
        return pulled

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        return np.where(found.statuses == INFEASIBLE, np.inf, -np.inf)

    def parts(self, found: Projections) -> Iterator[tuple[Any, np.ndarray, Projections]]:
        """Each route that has answered, its samples, and its answers."""
        for turn, route in enumerate(self._routes):
            if len(own := np.flatnonzero(found.faces[:, -1] == turn)):
                some = Projections(*(field[own] for field in found))
                yield route, own, some._replace(faces=some.faces[:, : route.face_shape[0]].copy())

    def _solve(self, turn: int, batch: ProjectionBatch) -> Projections:
        found, faces = self._routes[turn].solve(*batch)[0], np.zeros((len(batch.features), *self.face_shape))
        faces[:, : found.faces.shape[1]], faces[:, -1] = found.faces, turn
        return found._replace(faces=faces)
