"""Safety filters: a few outputs under dense linear rows. The search gets only what the dense method cannot prove."""

import numpy as np

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.modeling.screen import write_screen
from rulebound.programs.table import AT_MOST, EQUAL
from rulebound.projection.audit import OUTPUT_ROUNDING, Audit
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.filters import LIMIT, UNCHECKED, Filter, filter_batch
from rulebound.projection.limits import counted_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.parameters import NO_LIMIT, ParameterLayout
from rulebound.projection.recovery import CheckedSearch
from rulebound.projection.routes import Route
from rulebound.solvers.dense.method import new_polytope
from rulebound.solvers.search.solver import Projections

_FEW_OUTPUTS, _MAX_OUTPUTS = 8, 256
_ZEROS_AN_ENTRY, _FREE_ZEROS = 6, 256  # With more zeros than this in the matrix, the search's sparse rows are quicker.
_WORTH_SHARING = 1e-4  # Seconds.


def suits_dense(model: NumericModel, options: Options) -> bool:
    """Where bounds are most of the rows, the search is quicker, since it takes them out of its factorisation."""
    table, size = model.table, model.num_outputs
    if (options.formulation, options.norm, options.max_seconds) != ("exact", "l2", None) or size > _MAX_OUTPUTS:
        return False
    if not model.is_plain or model.has_choices:
        return False
    lengths = np.diff(table.start)
    bounded = min(int((lengths == 1).sum()), size) if size > _FEW_OUTPUTS else 0
    return bool(
        np.isin(table.sense, (AT_MOST, EQUAL)).all()
        and (model.lower < model.upper).all()
        and np.count_nonzero(table.sense == EQUAL) <= 1 + size // 10
        and 2 * np.count_nonzero((lengths > 1) & (table.sense == AT_MOST)) >= size + bounded
        and table.num_rows * size <= (1 + _ZEROS_AN_ENTRY) * len(table.column) + _FREE_ZEROS
    )


def _seconds_a_sample(model: NumericModel) -> float:
    """A rough estimate, which only decides whether threads share a batch."""
    return 2e-10 * model.num_outputs * (model.num_outputs + 30) * (model.table.num_rows + 10)


def dense_route(model: NumericModel, options: Options) -> Route | None:
    if not suits_dense(model, options):
        return None
    search = counted_search(model, options, Audit(model))
    return DenseFirst(model, search) if search.solver.is_one_part else search


def open_limits(layout: ParameterLayout) -> np.ndarray:
    """What `close_sides` takes."""
    entries = np.flatnonzero(layout.open_sides)
    return np.array([(entry, NO_LIMIT * float(layout.open_sides[entry])) for entry in entries], LIMIT)


class DenseFirst:
    """A `Route` whose faces and gradients are those of `search`."""

    def __init__(self, model: NumericModel, search: CheckedSearch) -> None:
        self._model, self.search, self._screen = model, search, write_screen(search.audit.check.checklist)
        self.face_shape, self.face_dtype = search.face_shape, search.face_dtype
        self.pull_back, self.lower_bounds = search.pull_back, search.lower_bounds
        self._seconds = _seconds_a_sample(model)
        self._filters: Spares[Struct] = Spares()

    def new_filter(self) -> Filter:
        model, (sizes, tolerance) = self._model, self.search.audit.standards[True]
        polytope = new_polytope(model.table, model.always.rows, model.units.scale)
        returned, allowed = np.zeros((2, model.num_outputs))
        return Filter(polytope, self._screen, sizes, tolerance, OUTPUT_ROUNDING, returned, allowed)

    def _new_struct(self) -> Struct:
        return Struct(self.new_filter())

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        count, size = predictions.shape
        points, rounded = np.empty((count, size)), np.empty((count, size if is_single else 0), np.float32)
        found = Projections(points, rounded, np.empty((count, 2, size), np.int32), np.empty(count, np.int8))
        if count * self._seconds < _WORTH_SHARING or count == 1:
            own = self._filters.take(self._new_struct)
            num_open = filter_batch(own, predictions, features, *found)
            self._filters.give_back(own)
        else:

            def solve_some(own: Struct, some: slice) -> None:
                filter_batch(own, *[array[some] for array in (predictions, features, *found)])

            run_batch(solve_some, count, self._filters, self._new_struct, seconds=self._seconds)
            num_open = np.count_nonzero(found.statuses)
        if not num_open:
            return found, True
        return found, self._finish(ProjectionBatch(predictions, features, precision, is_single), found)

    def _finish(self, batch: ProjectionBatch, found: Projections) -> bool:
        """Check what the screen did not pass, and give the search what is left. Returns whether all are optimal."""
        unsolved = (found.statuses < UNCHECKED).nonzero()[0]
        if len(unsolved) < np.count_nonzero(found.statuses):
            found.statuses[:] = 0
            found.points[unsolved] = found.rounded[unsolved] = np.nan
            if not self.search.audit.mark(found, batch.features, batch.precision, is_close=True):
                return True
        samples = found.statuses.nonzero()[0]
        other, is_optimal = self.search.solve(*batch.some(samples))
        replace_samples(found, samples, other)
        return is_optimal
