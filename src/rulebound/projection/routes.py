"""What every way of solving a model offers to a `Projector`."""

from typing import Any, Protocol

import numpy as np

from rulebound.solvers.search.solver import Projections


class Route(Protocol):
    """Solves batches of one model. No point leaves it unchecked, and threads may share it.

    All that it keeps of a sample, for the backward pass or a result's fields, is in `Projections.faces`, which is
    `[B, *face_shape]` of `face_dtype`.
    """

    @property
    def face_shape(self) -> tuple[int, ...]: ...

    @property
    def face_dtype(self) -> Any: ...

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        """The answers to a `ProjectionBatch`, and whether all are `OPTIMAL`."""

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions and, if asked for, the features; zero where a sample has no point."""
