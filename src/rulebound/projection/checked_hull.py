"""A lifted hull with its answers checked against the bounds and constraints, which are all that a hull promises."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import EQUAL, Table, TableBuilder, residuals
from rulebound.programs.tree import Node
from rulebound.projection.audit import Audit
from rulebound.projection.batches import (
    BY_FALLBACK,
    ProjectionBatch,
    as_projections,
    keep_predictions,
    replace_samples,
    settle,
)
from rulebound.projection.fallback import Fallback
from rulebound.projection.hulls.blocks import HullBlock
from rulebound.projection.hulls.direct import copy_closed
from rulebound.projection.hulls.solver import LiftedSolver
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.recovery import CheckedSearch
from rulebound.solvers.search.batch import DOUBTFUL, STATUS_BITS
from rulebound.solvers.search.rows import ROW_TOLERANCE
from rulebound.solvers.search.solver import Projections

_MOST_MENDED = 1e-6  # Of the point's size. The interior-point method may be off by a tenth of this.
_WITNESS_NODES = 1000  # Any point that obeys the rules is a witness, so its search may stop early.


class CheckedHull:
    """Has the interface of `CheckedSearch`. A sample's face ends with the shift of each row that has parameters."""

    def __init__(self, model: NumericModel, options: Options, blocks: Sequence[HullBlock], direct: Table) -> None:
        self._model, self._audit = model, Audit(model, direct, np.unique(direct.owners()).tolist())
        self._keeps_obedient = not options.regularises_copies
        self._shifted = np.array([row for row in model.table.varying_rows() if model.table.columns_of(row)], np.int64)
        table = model.table.with_shifts(self._shifted, model.parameters.width + model.num_outputs)
        self._solver = LiftedSolver(dataclasses.replace(model, table=table), options, blocks, direct)
        self._fallback = Fallback(model, self._audit, self._solver.lift_sample)
        self.face_shape, self.face_dtype = (self._solver.face_size + len(self._shifted),), np.float64

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        found = self._attempt(batch, np.zeros((len(predictions), len(self._shifted))))
        if len(self._shifted) and found.statuses.any():
            self._forgive(batch, found, self._whole_search)
            self._forgive(batch, found, self._base_search)
        if self._keeps_obedient:
            obeys = self._whole_audit.obeys(predictions, features, precision)
            keep_predictions(batch, found, np.flatnonzero(obeys & (found.statuses == OPTIMAL)))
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
        faces, shifts = np.split(found.faces, [self._solver.face_size], axis=1)
        inputs, width = np.hstack([features, predictions, shifts]), features.shape[1]
        has_point, by_fallback = found.statuses <= FEASIBLE, faces[:, 0] == BY_FALLBACK
        pulled = self._solver.pull_back(np.flatnonzero(has_point & ~by_fallback), inputs, faces, gradients)
        for b in np.flatnonzero(has_point & by_fallback):
            pulled[b] = self._fallback.pull_back(inputs[b], found.points[b], gradients[b])
        return pulled[:, width : width + predictions.shape[1]].copy(), pulled[:, :width].copy()

    def _attempt(self, batch: ProjectionBatch, shifts: np.ndarray) -> Projections:
        faces = np.zeros((len(shifts), *self.face_shape))
        faces[:, self._solver.face_size :] = shifts
        inputs = np.hstack([batch.features, batch.predictions, shifts])
        points, statuses = self._solver.solve(inputs, faces[:, : self._solver.face_size])
        found = as_projections(points, self._model, batch.is_single)._replace(faces=faces, statuses=statuses)
        if self._audit.mark(found, batch.features, batch.precision):
            self._mend(batch, found)
        is_open = (statuses & STATUS_BITS == UNKNOWN) | self._solver.is_far_off(inputs, points)
        if is_open.any():
            self._hand_over(batch, found, inputs, np.flatnonzero(is_open))
            faces[:, self._solver.face_size :] = shifts
        return found

    def _hand_over(self, batch: ProjectionBatch, found: Projections, inputs: np.ndarray, samples: np.ndarray) -> None:
        """Give samples to the other solvers, each about its nearest point that obeys the rules, or the constraints."""
        some = batch.some(samples)._replace(is_single=False)
        witnesses, nearest = (search.solve(*some)[0].points for search in (self._whole_search, self._base_search))
        found.statuses[samples] = UNKNOWN
        for b, witness, origin in zip(samples, witnesses, nearest, strict=True):
            has_witness = np.isfinite(witness).all()
            self._fallback.solve(batch, found, b, inputs[b], witness if has_witness else np.nan_to_num(origin))
            if has_witness and found.statuses[b] == INFEASIBLE:
                found.statuses[b] = UNKNOWN

    def _mend(self, batch: ProjectionBatch, found: Projections) -> None:
        """Put the points that miss a constraint by the method's error onto it."""
        samples = np.flatnonzero((found.statuses == UNKNOWN | DOUBTFUL) & np.isfinite(found.points).all(axis=1))
        if len(samples):
            rough, scale = found.points[samples], self._model.units.scale
            mended = self._base_search.solve(*batch.some(samples)._replace(predictions=rough))[0]
            sizes = np.maximum(np.abs(rough), self._model.units.size) / scale
            is_near = (np.abs(mended.points - rough) / scale).max(axis=1) <= _MOST_MENDED * sizes.max(axis=1)
            replace_samples(found, samples, mended._replace(faces=found.faces[samples]), is_near)
            self._audit.mark(found, batch.features, batch.precision)

    def _forgive(self, batch: ProjectionBatch, found: Projections, search: CheckedSearch) -> None:
        """Where `search` finds a point only within the data's rounding, shift the rows to it, and solve again."""
        samples = np.flatnonzero((found.statuses >= INFEASIBLE) & (found.statuses <= UNKNOWN))
        if not len(samples):
            return
        some = batch.some(samples)
        witness = search.solve(*some._replace(is_single=False))[0]
        table = self._model.table
        off = residuals(table, self._shifted, witness.points, some.features)[0]
        off = np.where(table.sense[self._shifted] == EQUAL, off, np.maximum(off, 0.0))
        sizes, rounding = np.abs(witness.points) + self._model.units.floor, np.abs(some.features) * some.noise()
        data_alone = table._replace(data=np.zeros(len(table.data)), weight=np.abs(table.weight))
        allowed = residuals(data_alone, self._shifted, sizes, rounding)[1]
        allowed += ROW_TOLERANCE * residuals(table, self._shifted, sizes, some.features)[1]
        shifts = np.where(np.abs(off) <= allowed, off, 0.0)
        is_shifted = (witness.statuses <= FEASIBLE) & shifts.any(axis=1)
        if is_shifted.any():
            other = self._attempt(some.some(is_shifted), shifts[is_shifted])
            replace_samples(found, samples[is_shifted], other)

    @functools.cached_property
    def _whole_audit(self) -> Audit:
        return Audit(self._model)

    @functools.cached_property
    def _whole_search(self) -> CheckedSearch:
        model = self._model
        return CheckedSearch(model, model.table, model.everything, self._whole_audit, max_nodes=_WITNESS_NODES)

    @functools.cached_property
    def _base_search(self) -> CheckedSearch:
        builder = TableBuilder()
        rows = [copy_closed(self._model.table, row, builder) for row in self._model.always.rows]
        table = builder.build()
        return CheckedSearch(self._model, table, Node(rows), Audit(self._model, table))
