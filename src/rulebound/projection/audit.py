"""The check of a batch of projections against the model as written."""

from collections.abc import Iterable

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.modeling.check import TOLERANCE, Check, check_points
from rulebound.modeling.checklist import Checklist
from rulebound.modeling.formulas import Formula, Row, conjuncts
from rulebound.modeling.terms import has_decisions
from rulebound.programs.status import FEASIBLE, UNKNOWN
from rulebound.programs.table import Table
from rulebound.projection.numeric import NumericModel, row_of
from rulebound.solvers.search.batch import DOUBTFUL, IN_MARGIN, STATUS_BITS
from rulebound.solvers.search.rows import FIRST_TOLERANCE
from rulebound.solvers.search.solver import Projections

# A float32 output is rounded to the allowed side of its bounds, and steps inside its rows: a spacing for each.
OUTPUT_ROUNDING = 2 * float(np.finfo(np.float32).eps)
LAST_DIGITS = 1e-15  # A few spacings of float64: all that a point may be off, if it is to obey as it is.


class Audit:
    """Checks points against the whole model.

    For a hull, `rows` of the table `hull` take the place of the rules, and strict constraints count as closed.
    """

    def __init__(self, model: NumericModel, hull: Table | None = None, rows: Iterable[int] = ()) -> None:
        written = model.statement
        formulas = list(written.constraints.values())
        if hull is None:
            formulas += written.rules.values()
        else:
            symbols = list(written.outputs)[: model.num_outputs], model.parameters.terms
            formulas = [*_closed(formulas), *(row_of(hull, row, *symbols) for row in rows)]
        domain = written.lower, written.upper, written.integer
        self.check = Check(written.outputs, written.parameter_symbols, formulas, *domain)
        floor, self._no_sizes = model.units.floor, np.zeros(model.num_columns)
        close = model.units.close_floor * (TOLERANCE / FIRST_TOLERANCE)
        self.standards = (floor, TOLERANCE), (close, FIRST_TOLERANCE)  # Sizes and tolerance, by `is_close`.

    def mark(self, found: Projections, features: np.ndarray, precision: np.ndarray, is_close: bool = False) -> int:
        """Make each point that fails, as it would be returned, `UNKNOWN` and `DOUBTFUL`.

        With `is_close`, rows are held closer, since 1e-10 of a time stamp or of a default scale may be a lot.
        Returns how many samples are not plainly `OPTIMAL`.
        """
        points, rounding = found.points, 0.0
        if found.rounded.shape[1]:
            points, rounding = found.rounded.astype(np.float64), OUTPUT_ROUNDING
        sizes, tolerance = self.standards[is_close]
        return _mark(self.check.struct, points, features, sizes, precision, rounding, tolerance, found.statuses)

    def obeys(self, points: np.ndarray, features: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Whether given points obey the model as they are, to the last digits of float64."""
        return self.check.passes(points, features, self._no_sizes, precision, LAST_DIGITS, 0.0)


def _closed(formulas: Iterable[Formula]) -> list[Formula]:
    rows = [part for formula in formulas for part in conjuncts(formula) if isinstance(part, Row)]
    return [Row(row.term, "<=") if row.sense == "<" and has_decisions(row.term) else row for row in rows]


@kernel
def _mark(
    checklist: Checklist,
    points: np.ndarray,
    features: np.ndarray,
    sizes: np.ndarray,
    precision: np.ndarray,
    rounding: float,
    tolerance: float,
    statuses: np.ndarray,
) -> int:
    passes, count = np.empty(len(points), np.bool_), 0
    check_points(
        checklist, points, features, sizes, precision, rounding, tolerance, tolerance, passes, np.empty(0, np.int64)
    )
    for b in range(len(points)):
        if statuses[b] & STATUS_BITS <= FEASIBLE and not passes[b]:
            statuses[b] = UNKNOWN | DOUBTFUL | statuses[b] & IN_MARGIN
        count += statuses[b] != 0
    return count
