"""Whether the answers to a lowered model may be returned, judged by the model as it was written."""

from typing import TYPE_CHECKING

import numpy as np

from rulebound.modeling.check import Check
from rulebound.modeling.memberships import MembershipCheck
from rulebound.programs.status import OPTIMAL, has_point
from rulebound.projection.audit import LAST_DIGITS, OUTPUT_ROUNDING
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.chains import needs_branching
from rulebound.projection.thresholds import Thresholds

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered

NONLINEAR_TOLERANCE = 1e-8  # Of a row's terms. Linear rows hold to the check's own 1e-10.
NEAR, _WITHIN_TOLERANCE = 1e-3, 1e-10  # In scales: an answer this near its prediction may be that prediction.
_ON_NO_LIMIT = 1e30  # A point this far out has stopped only at what stands in for an infinite limit.


class Acceptance:
    """Points are the model's columns. An `x` has the program's, which begin with those."""

    def __init__(self, lowered: "Lowered") -> None:
        model, written = lowered.model, lowered.model.statement
        self._lowered, self._model = lowered, model
        formulas, symbols = [*written.constraints.values(), *written.rules.values()], written.parameter_symbols
        self._check = Check(written.outputs, symbols, formulas, model.lower, model.upper, written.integer)
        self._cones = MembershipCheck([*written.columns, *symbols], written.cones) if written.cones else None
        self.thresholds, self._whole = Thresholds(model), np.flatnonzero(written.integer)
        self.is_strict = any(row.sense == "<" for formula in formulas for row in formula.rows())
        self._always_snaps = needs_branching(lowered.program)
        self._may_run_off = model.parameters.open_sides.any() and not lowered.program.is_curved

    def passes(self, batch: ProjectionBatch, points: np.ndarray, rounded: np.ndarray | None = None) -> np.ndarray:
        """Whether points obey the model as they would be returned: in float32 as `rounded`, if that is given."""
        features, returned, rounding = batch.features, points, 0.0
        if batch.is_single:
            rounding = OUTPUT_ROUNDING
            returned = self.thresholds.rounded(points, features) if rounded is None else rounded
        sizes = self._model.units.floor
        passes = self._check.passes(
            returned, features, sizes, batch.precision, rounding, nonlinear_tolerance=NONLINEAR_TOLERANCE
        )
        if self._cones is None:
            return passes
        values = np.hstack([points, features[:, : self._lowered.num_given]])
        return passes & self._cones.passes(values, NONLINEAR_TOLERANCE + batch.noise().max(initial=0.0))

    def tidy_and_check(self, whole_batch: ProjectionBatch, samples: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A chain's `Checker`, given the batch. It puts points on the bounds and whole numbers that they just miss."""
        model, batch = self._model, whole_batch.some(samples)
        points = x[:, : model.num_columns]
        np.minimum(np.maximum(points, model.lower, out=points), model.upper, out=points)
        if len(self._whole):
            points[:, self._whole] = np.rint(points[:, self._whole])
        if self._always_snaps or batch.is_single:
            self.thresholds.snap(points, batch.features)
        passes = self.passes(batch, points) & self._lowered.pays_for(x, batch.features)
        # The simplex method takes an infinite limit for a far one, and may end on it.
        return passes & (np.abs(x).max(axis=1) < _ON_NO_LIMIT) if self._may_run_off else passes

    def keep_obedient(self, batch: ProjectionBatch, points: np.ndarray, statuses: np.ndarray) -> np.ndarray:
        """A prediction that obeys the model is its own answer, bit for bit. Returns those samples."""
        model, n, none = self._model, self._model.num_outputs, np.zeros(0, np.int64)
        if model.statement.objective is not None or model.statement.soft:
            return none
        moves = (np.abs(points[:, :n] - batch.predictions) / model.units.scale[:n]).max(axis=1)
        samples = np.flatnonzero((moves <= NEAR) & has_point(statuses))
        if not len(samples):
            return none
        near = batch.some(samples)
        kept = np.hstack([near.predictions, points[samples, n:]])
        obeys = self._check.passes(kept, near.features, np.zeros(kept.shape[1]), near.precision, LAST_DIGITS, 0.0, 0.0)
        if kept.shape[1] > n:  # Then its rows can hold only as closely as the variables were found.
            is_inside = ((model.lower <= kept) & (kept <= model.upper)).all(axis=1)
            obeys |= is_inside & (moves[samples] <= _WITHIN_TOLERANCE) & self.passes(near, kept)
        points[samples[obeys]], statuses[samples[obeys]] = kept[obeys], OPTIMAL
        return samples[obeys]
