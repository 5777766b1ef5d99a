"""How large each output is taken to be, for tolerances and strict margins. Nothing here depends on an offset."""

import numpy as np

from rulebound.programs.table import Table
from rulebound.solvers.search.rows import Units

_LEEWAY, _WHOLE_LEEWAY = 1e-10, 1e-3  # An output is never off by more than this share of its bounds, or if whole, of 1.
_IMBALANCE = 1e3  # In any row, no output's size counts for more than this many times another's.
_OUTLIER = 10  # A limit this many times an output's median one is loose, and says nothing of its size.
_LEAST_FLOOR = 1e-4  # Of the scale. The only limit in a model may be one that was meant to be zero.


def find_units(table: Table, scale: np.ndarray, integer: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Units:
    """An output is as large as its scale, or less if its range, its limits or its share in a row are small."""
    width = np.where(upper > lower, upper - lower, np.inf)
    most = _balanced(table, np.minimum(scale, width))
    own, shared = _extents(table, scale)
    typical = np.minimum(most, shared)
    size = np.where(integer, 1.0, np.minimum(typical, own))
    floor = np.where(integer, np.minimum(most, 1.0), np.maximum(typical, _LEAST_FLOOR * most))
    reach = np.maximum(np.abs(lower), np.abs(upper))
    reach[reach == 0] = np.inf
    return Units(
        scale=scale.copy(),
        size=size,
        floor=floor,
        close_floor=np.minimum(floor, _IMBALANCE * size),
        finest=_finest(table, size),
        integer=integer.copy(),
        leeway=np.minimum(_LEEWAY * reach, np.where(integer, _WHOLE_LEEWAY, np.inf)),
        lower=lower.copy(),
        upper=upper.copy(),
    )


def _entries(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the column and the size of each coefficient that is not zero at zero features."""
    rows, weights = np.repeat(np.arange(table.num_rows), np.diff(table.start)), np.abs(table.data[: len(table.column)])
    return rows[weights > 0], table.column[weights > 0], weights[weights > 0]


def _balanced(table: Table, sizes: np.ndarray) -> np.ndarray:
    """A huge scale says that moving an output is cheap. It must not loosen the rows that others share with it."""
    if sizes.max() <= _IMBALANCE * sizes.min():
        return sizes
    rows, columns, weights = _entries(table)
    least_term, least_size, result = *np.full((2, table.num_rows), np.inf), sizes.copy()
    np.minimum.at(least_term, rows, weights * sizes[columns])
    np.minimum.at(least_size, rows, sizes[columns])
    np.minimum.at(result, columns, _IMBALANCE * np.maximum(least_term[rows] / weights, least_size[rows]))
    return result


def _finest(table: Table, sizes: np.ndarray) -> np.ndarray:
    rows, columns, weights = _entries(table)
    least_term, result = np.full(table.num_rows, np.inf), sizes.copy()
    np.minimum.at(least_term, rows, weights * sizes[columns])
    np.minimum.at(result, columns, least_term[rows] / weights)
    return result


def _extents(table: Table, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each output, the largest value that a limit speaks of: in its own rows, if they tell, and in the model."""
    rows, columns, weights = _entries(table)
    sides, own = np.abs(table.data[len(table.column) :]), np.zeros(len(scale))
    lengths = np.bincount(rows, weights * scale[columns], table.num_rows)
    shared = (sides[lengths > 0] / lengths[lengths > 0]).max(initial=0) or 1.0
    has_side = sides[rows] > 0
    limits, outputs = (sides[rows] / weights)[has_side], columns[has_side]
    limits = limits[np.lexsort((limits, outputs))]
    limited, counts = np.unique(outputs, return_counts=True)
    last = np.cumsum(counts) - 1
    largest, median = limits[last], limits[last - counts // 2]
    own[limited] = np.minimum(largest, _OUTLIER * median)
    is_varying = np.isin(np.repeat(table.owners(), np.diff(table.start)), table.varying_rows())
    own[table.column[is_varying]] = 0.0
    return np.where(own > 0, own, np.inf), shared * scale
