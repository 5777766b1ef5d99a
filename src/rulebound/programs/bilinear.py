"""The gradient of `leftᵀ M right` in θ, for a matrix M that is affine in θ."""

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.programs.affine import Affine
from rulebound.programs.runs import find_runs


class Bilinear:
    """M has `entries` at `rows` and `columns`. With `is_symmetric`, so must be the sum of the products.

    Its slopes are kept in runs, along which the parameter and the column rise by one, as in a dense parameter's row.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, entries: Affine, is_symmetric: bool = False) -> None:
        rows, columns = rows[entries.index], columns[entries.index]
        if is_symmetric:
            rows, columns = np.minimum(rows, columns), np.maximum(rows, columns)
        order = np.lexsort((columns, rows, entries.parameter))
        places = np.array([entries.parameter, rows, columns], np.int64)[:, order]
        firsts = np.flatnonzero(np.diff(places, prepend=-1).any(axis=0))
        target, rows, columns = places[:, firsts]
        self._slope = np.add.reduceat(entries.slope[order], firsts)
        if is_symmetric:
            is_turned = np.append((np.diff(columns) == 0) & (np.diff(rows) == 1), False)
            rows, columns = np.where(is_turned, columns, rows), np.where(is_turned, rows, columns)
        start, _ = find_runs((target, 1), (rows, 0), (columns, 1))
        runs = np.append(start, len(target)), target[start], rows[start], columns[start]
        self._runs = [part.astype(np.uint64) for part in runs]

    def pull_back(self, total: np.ndarray, *vectors: np.ndarray) -> None:
        """Add to `total` `[B, p]` the gradient of two such products, from the left and the right vectors of each."""
        _add_runs(total, self._slope, *self._runs, *(np.ascontiguousarray(own, np.float64) for own in vectors))


@kernel(_nrt=False, fastmath={"contract"})
def _add_runs(
    total: np.ndarray,
    slope: np.ndarray,
    start: np.ndarray,
    target: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    other_left: np.ndarray,
    other_right: np.ndarray,
) -> None:
    for b in range(len(total)):
        out, first, second = total[b], right[b], other_right[b]
        for run in range(len(target)):
            e, k, j = start[run], target[run], columns[run]
            weight, other_weight = left[b, rows[run]], other_left[b, rows[run]]
            for step in range(start[run + 1] - e):
                out[k + step] += slope[e + step] * (weight * first[j + step] + other_weight * second[j + step])
