"""Units for smooth stages in which values and slopes are near one, as interior-point tolerances assume.

Units are powers of two, so that changing to them and back rounds nothing.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import casadi
import numpy as np
from scipy import sparse

from rulebound.multistage.backends.smooth_stage import SmoothForm

_ORDINARY = 32.0  # A size between this and its inverse needs no unit; any other is brought to the nearer of them.
_PASSES = 4  # So many rows away from the data, sizes are still known.
_OFF_ZERO = 0.01  # Variables start about here unless told otherwise, since zero is a pole or a saddle of so much.
_TIP = 5e-10  # The least that a norm's bound can be, since it is a divisor. This is within the solvers' tolerances.
_MAX_ROW_FACTOR = 1e4  # A row that is flat in one place need not be so elsewhere.


class Scales(NamedTuple):
    units: np.ndarray  # [columns]
    factors: np.ndarray  # [rows], which bring each row's largest slope to one.
    slope: float  # The cost's largest slope or curvature.
    domains: np.ndarray  # [3, columns]: lower, upper and start, in `units`. A state's start may be NaN.


def find_scales(samples: Mapping[SmoothForm, np.ndarray], incoming: np.ndarray) -> dict[SmoothForm, Scales]:
    """Scales for forms that share their states, from one value of each form's uncertainties and of the state."""
    functions, n = {form: _derivatives(form) for form in samples}, len(incoming)
    sizes = {form: _sizes(form, functions[form], incoming, samples[form]) for form in samples}
    state_sizes = np.max([size[n : 2 * n] for size in sizes.values()], axis=0)
    scales = {}
    for form, size in sizes.items():
        size[: 2 * n] = np.tile(state_sizes, 2)
        units = np.exp2(np.round(np.log2(size / np.clip(size, 1 / _ORDINARY, _ORDINARY))))
        scales[form] = _scales(form, functions[form], units, incoming, samples[form])
    return scales


def pushed_inside(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    push = _OFF_ZERO * np.minimum(1.0, upper - lower)
    return np.clip(values, lower + push, upper - push)


def _derivatives(form: SmoothForm) -> Any:
    x, w, cost, rows = form.expressions
    hessian, gradient = casadi.hessian(cost, x)
    return casadi.Function("derivatives", [x, w], [rows, casadi.jacobian(rows, x), gradient, hessian])


def _magnitudes(matrix: Any) -> sparse.coo_array:
    rows, columns = np.array(matrix.sparsity().get_triplet(), int).reshape(2, -1)
    return sparse.coo_array((np.nan_to_num(np.abs(matrix.nonzeros()), posinf=0.0), (rows, columns)), matrix.shape)


def _sizes(form: SmoothForm, function: Any, incoming: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    """How large each column is likely to be: as large as the other terms in its linear rows, within its bounds.

    A loose limit says nothing, and nor does a small sample of an uncertainty: only bounds can make a size small.
    """
    n, origin = form.state_size, np.zeros(len(form.columns))
    sizes = np.abs(np.nan_to_num(form.start))
    sizes[: 2 * n] = np.maximum(sizes[: 2 * n], np.tile(np.abs(incoming), 2))
    values, jacobian = function(origin, uncertainty)[:2]
    values, slopes = np.nan_to_num(values.full().ravel(), posinf=0.0, neginf=0.0), _magnitudes(jacobian)
    kept = np.array([row.term.degree <= 1 for row in form.rows], bool)[slopes.row] & (slopes.data > 0)
    rows, columns, slopes = slopes.row[kept], slopes.col[kept], slopes.data[kept]
    equal = np.array([row.sense == "==" for row in form.rows], bool)
    constants, known = np.where(equal, np.abs(values), np.maximum(values, 0)), sizes.copy()
    reach = np.maximum(np.abs(form.lower), np.abs(form.upper))
    reach[:n] = np.maximum(reach[n : 2 * n], np.abs(incoming))

    def implied(terms: np.ndarray, row_sizes: np.ndarray) -> np.ndarray:
        """For each column, the least size at which it would match the largest of `terms` in one of its rows."""
        row_sizes, least = row_sizes.copy(), np.full_like(sizes, np.inf)
        np.maximum.at(row_sizes, rows, terms)
        np.minimum.at(least, columns, np.where(row_sizes[rows] > 0, row_sizes[rows] / slopes, np.inf))
        return least

    for _ in range(_PASSES):
        unbounded = np.isinf(reach)
        settled = equal & (np.bincount(rows, unbounded[columns], len(equal)) == 1)  # Such a row bounds its one.
        bounded_terms = slopes * np.where(unbounded, 0.0, reach)[columns]
        reach = np.where(unbounded, implied(bounded_terms, np.where(settled, constants, np.inf)), reach)
        sizes = np.minimum(
            np.fmax(known, np.nan_to_num(implied(slopes * sizes[columns], constants), posinf=0.0)), reach
        )
    sizes = np.where(reach > 0, np.minimum(np.maximum(sizes, 1.0), reach), 1.0)
    while unequal := [members for _, members in form.cones if np.ptp(sizes[members])]:
        for members in unequal:  # A cone is a cone only if its members have one unit.
            sizes[members] = sizes[members].max()
    return sizes


def _scales(
    form: SmoothForm, function: Any, units: np.ndarray, incoming: np.ndarray, uncertainty: np.ndarray
) -> Scales:
    n, tips = form.state_size, [members[0] for _, members in form.cones]
    lower, upper, start = form.lower / units, form.upper / units, form.start / units
    lower[tips], start[tips] = _TIP, 1.0
    typical = np.where(np.isnan(start), np.append(np.tile(incoming, 2), units[2 * n :]) / units, start)
    _, jacobian, gradient, hessian = map(
        _magnitudes, function(pushed_inside(typical, lower, upper) * units, uncertainty)
    )
    steepest = np.zeros(len(form.rows))
    np.maximum.at(steepest, jacobian.row, jacobian.data * units[jacobian.col])
    factors = np.minimum(1 / np.where(steepest > 0, steepest, 1.0), _MAX_ROW_FACTOR / units.min(initial=1.0))
    factors[[row for row, _ in form.cones]] = 1 / units[tips]
    slopes = np.append(gradient.data * units[gradient.row], hessian.data * units[hessian.row] * units[hessian.col])
    default = np.clip(_OFF_ZERO * (1 + np.arange(len(units)) * 0.618 % 1), lower, upper)
    default[: 2 * n] = np.nan
    start = np.where(lower == upper, lower, np.where(np.isnan(start), default, start))
    return Scales(units, factors, slopes.max(initial=0.0), np.array([lower, upper, start]))
