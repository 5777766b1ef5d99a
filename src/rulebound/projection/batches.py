"""A batch on its way through the solvers, and the bookkeeping of its answers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.modeling.precision import data_rounding
from rulebound.modeling.rounding import shares_of_functions
from rulebound.programs.status import FEASIBLE, OPTIMAL
from rulebound.projection.numeric import NumericModel
from rulebound.projection.parameters import ParameterLayout
from rulebound.solvers.search.batch import STATUS_BITS
from rulebound.solvers.search.solver import Projections

BY_FALLBACK = -9  # All over a face: the `Fallback` found this sample's point, and gives its gradient.


class ProjectionBatch(NamedTuple):
    """`precision` has the code of the dtype that each parameter's entries came in, or one code for all."""

    predictions: np.ndarray
    features: np.ndarray
    precision: np.ndarray
    is_single: bool  # Whether the answers are returned in float32.

    def some(self, samples: np.ndarray) -> "ProjectionBatch":
        return self._replace(predictions=self.predictions[samples], features=self.features[samples])

    def noise(self) -> np.ndarray:
        """For each feature, the share of itself by which it may be off. Functions count as the coarsest parameter."""
        given = np.array([data_rounding(code) for code in range(self.precision.max() + 1)])[self.precision]
        return np.pad(given, (0, max(self.features.shape[1] - len(given), 0)), constant_values=given.max())

    def noise_of_functions(self, layout: ParameterLayout) -> np.ndarray:
        """`[B, F]`: `noise` with each function's own."""
        noise, (given, functions) = self.noise(), np.split(self.features, [layout.num_given], axis=1)

        def pull_back(gradient: np.ndarray) -> np.ndarray:
            return np.hstack(layout.pull_back(self.features, np.hstack([np.zeros(given.shape), gradient])))

        own = shares_of_functions(functions, np.abs(given) * noise[: layout.num_given], pull_back)
        return np.hstack([np.broadcast_to(noise[: layout.num_given], given.shape), own])


def replace_samples(
    found: Projections, samples: np.ndarray, other: Projections, chosen: np.ndarray | slice = np.s_[:]
) -> None:
    """`other` answers `samples` of `found` anew. Copy in its answers, or only those that the mask `chosen` marks."""
    for old, new in zip(found, other, strict=True):
        old[samples[chosen]] = new[chosen]


def round_inside(points: np.ndarray, model: NumericModel) -> np.ndarray:
    """In float32, on the allowed side of the bounds where there is one."""
    return round_between(points, model.lower, model.upper)


def round_between(points: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = points.astype(np.float32)
        other = np.nextafter(rounded, np.where(rounded < points, np.inf, -np.inf).astype(np.float32))
    return np.where(((rounded < lower) | (rounded > upper)) & (lower <= other) & (other <= upper), other, rounded)


def settle(found: Projections) -> None:
    """Drop the flags, and the points of samples that have none."""
    found.statuses[:] &= STATUS_BITS
    found.points[found.statuses > FEASIBLE] = found.rounded[found.statuses > FEASIBLE] = np.nan


def keep_predictions(batch: ProjectionBatch, found: Projections, samples: Sequence[int] | np.ndarray) -> None:
    found.points[samples], found.statuses[samples] = batch.predictions[samples], OPTIMAL
    if batch.is_single:
        found.rounded[samples] = batch.predictions[samples]


def as_projections(points: np.ndarray, model: NumericModel, is_single: bool) -> Projections:
    """Points that are taken for optimal, without faces."""
    rounded = round_inside(points, model) if is_single else np.empty((len(points), 0), np.float32)
    return Projections(points=points, rounded=rounded, faces=points[:, :0], statuses=np.zeros(len(points), np.int8))
