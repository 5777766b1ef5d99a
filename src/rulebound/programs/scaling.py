"""The units in which solvers see a program, so that one set of tolerances serves every model.

Units are powers of two, so that changing to them and back rounds nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.programs.program import Instance
from rulebound.programs.sizes import find_sizes

_ALIKE = 4.0  # Sizes this near the median one share its unit, so that a network's matrix keeps its ones.
_ORDINARY = 32.0  # In a curved program, a size between this and its inverse needs no unit.
_LOOSE = 1e2  # In a curved program no row has more room than this at the origin, which a barrier would have to cross.
_EMPTY_ROW = 2.0**-17  # Solvers hold a row to about 1e-10 of its unit, and one without variables must hold to 1e-15.
_CHEAPEST, _DEAREST = 1e-3, 1e13  # The costs of a linear program lie between these, as far as they can.
_REACH = 3  # So many rows away, a curved variable still sizes a flat one.
_STEEPEST, _STEEPEST_PENALTY = 10.0, 1e4  # The slopes of a curved objective, and of its penalties.


class Scaling(NamedTuple):
    """A variable, a row and the objective are the solver's numbers times these."""

    units: np.ndarray  # [n + m]
    objective: float


def find_scaling(instance: Instance, sizes: np.ndarray) -> Scaling:
    """For a linear program, given its typical `instance` and the `sizes` `[n + m]` of its variables and rows.

    A row's size is the least unit that it may have, and may be zero.
    """
    n = len(instance.cost)
    is_whole = np.zeros(n, bool) if instance.integer is None else instance.integer
    usual = _power_of_two(np.median(sizes[:n][~is_whole])) if not is_whole.all() else 1.0
    columns = np.where(is_whole, 1.0, _power_of_two(sizes[:n] / np.clip(sizes[:n] / usual, 1 / _ALIKE, _ALIKE)))
    rows = np.maximum(row_sizes(instance, columns), sizes[n:] / _ALIKE)
    slopes = np.abs(instance.cost) * columns
    cheapest, dearest = slopes.min(initial=np.inf, where=slopes > 0), slopes.max(initial=0.0)
    objective = max(min(np.sqrt(cheapest * dearest), cheapest / _CHEAPEST), dearest / _DEAREST) if dearest else 1.0
    return _scaling(columns, rows, objective)


def curved_units(sizes: np.ndarray, cones: Sequence[np.ndarray], *, is_quadratic: bool) -> np.ndarray:
    """`[n]`: the units of a curved program's variables. A cone is a cone only if its members have one unit.

    Only in a quadratic program have all rows had their say in the sizes, so that small ones can be taken as they are.
    """
    sizes = sizes.copy()
    while unequal := [members for members in cones if np.ptp(sizes[members])]:
        for members in unequal:
            sizes[members] = sizes[members].max()
    return _power_of_two(sizes / np.clip(sizes, 1.0 if is_quadratic else 1 / _ORDINARY, _ORDINARY))


def units_by_curvature(instance: Instance, cones: Sequence[np.ndarray]) -> np.ndarray | None:
    """`[n]`: units in which the objective curves alike in all variables that it curves in, if it does in any.

    A distance says more of the variables' sizes than the matrix does, whose tiny entries may make them drift by many
    orders along a chain of rows. Each other variable is sized to be on a par with the rest of its rows. Those
    that are too many rows away share one size, unless the data speak of quite another.
    """
    assert instance.hessian is not None
    (m, n), lower, upper = instance.shape, instance.lower, instance.upper
    first, second, values = instance.hessian
    steepness = np.sqrt(np.maximum(np.bincount(first, values * (first == second), n), 0.0))
    is_curved = steepness > 0
    if not is_curved.any() or not np.isfinite(steepness).all():
        return None
    sizes = np.divide(1.0, steepness, out=np.zeros(n), where=is_curved)
    entries = np.nan_to_num(np.abs(instance.entries), posinf=0.0)
    lowest = np.clip(-instance.cost * sizes**2, lower[:n], upper[:n]) * steepness
    lengths = np.bincount(instance.rows, entries * sizes[instance.columns], m)
    is_pure = np.bincount(instance.rows, entries * ~is_curved[instance.columns], m) == 0
    is_telling = (lengths > 0) & (is_pure | ~lowest.any())  # Flat variables may be what meets a row's need.
    needs = np.maximum(lower[n:], -upper[n:])[is_telling] / lengths[is_telling]
    squares = [np.square(part[part > 0]) for part in (np.abs(lowest), needs)]
    sizes *= np.sqrt(max((own.mean() for own in squares if len(own)), default=1.0))
    widths = np.where(lower < upper, upper - lower, np.inf)[:n]
    sizes = np.minimum(sizes, _ORDINARY * widths)
    for _ in range(_REACH):
        terms = row_sizes(instance, sizes)[instance.rows]
        is_next = (sizes[instance.columns] == 0) & (terms > 0) & (entries > 0)
        columns, logs = instance.columns[is_next], np.log2(terms[is_next] / entries[is_next])
        counts = np.bincount(columns, minlength=n)
        found = np.exp2(np.bincount(columns, logs, n) / np.maximum(counts, 1))
        sizes = np.where(counts > 0, np.minimum(found, widths), sizes)
    for members in cones:
        sizes[members] = sizes[members].max()
    flat = sizes[~is_curved & (sizes > 0)]
    if not sizes.all():
        own = find_sizes(instance, [members.tolist() for members in cones])[sizes == 0]
        usual = np.median(flat if len(flat) else sizes[is_curved])
        sizes[sizes == 0] = own / np.clip(own / usual, 1 / _ORDINARY, _ORDINARY)
    return _power_of_two(sizes) if np.isfinite(sizes).all() else None


def find_curved_scaling(instance: Instance, columns: np.ndarray, least: np.ndarray, penalties: np.ndarray) -> Scaling:
    """For a curved program, given the `instance` that touches it at a typical point and its variables' units.

    `least` `[m]` are the rows' least units, and `penalties` `[n]` marks the variables whose price is one.
    """
    n = len(columns)
    room = np.minimum(-instance.lower[n:], instance.upper[n:])
    rows = np.maximum(np.maximum(row_sizes(instance, columns), least), np.where(room < np.inf, room / _LOOSE, 0.0))
    slopes = np.abs(instance.cost) * columns
    if instance.hessian is not None:
        first, second, values = instance.hessian
        np.fmax.at(slopes, first, np.abs(values) * columns[first] * columns[second])
    slopes = np.where(np.isfinite(slopes) & (instance.lower[:n] < instance.upper[:n]), slopes, 0.0)
    steepest, penalty = (slopes.max(initial=0.0, where=kind) for kind in (~penalties, penalties))
    objective = max(steepest / _STEEPEST, penalty / (_STEEPEST_PENALTY if steepest else _STEEPEST)) or 1.0
    return _scaling(columns, rows, objective)


def row_sizes(instance: Instance, sizes: np.ndarray) -> np.ndarray:
    """`[m]`: each row's largest term. Whole numbers count only in rows of their own: theirs may be big-Ms."""
    terms = np.nan_to_num(np.abs(instance.entries), posinf=0.0) * sizes[instance.columns]
    largest = np.zeros((2, instance.shape[0]))
    is_whole = np.zeros(len(terms), bool) if instance.integer is None else instance.integer[instance.columns]
    np.maximum.at(largest, (is_whole.astype(np.int64), instance.rows), terms)
    return np.where(largest[0] > 0, largest[0], largest[1])


def _scaling(columns: np.ndarray, rows: np.ndarray, objective: float) -> Scaling:
    """From the variables' units, and the sizes of the rows and the objective."""
    row_units = _power_of_two(np.where(rows > 0, rows, _EMPTY_ROW))
    return Scaling(units=np.append(columns, row_units), objective=float(_power_of_two(objective)))


def _power_of_two(values: np.ndarray | float) -> np.ndarray:
    return np.exp2(np.round(np.log2(values)))
