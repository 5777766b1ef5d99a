"""Where the entries of a sparse symmetric matrix's `L D Lᵀ` factors are."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.errors import ModelError


class Pattern(NamedTuple):
    """The entries of `L` below its diagonal, stored by columns and indexed by rows, in a fill-reducing order."""

    order: np.ndarray  # The unknown at each position.
    column_starts: np.ndarray
    column_rows: np.ndarray
    row_starts: np.ndarray
    row_columns: np.ndarray
    row_entries: np.ndarray  # Places in the storage by columns.


def analyse(size: int, rows: np.ndarray, columns: np.ndarray, most: int, remedy: str) -> tuple[Pattern, np.ndarray]:
    """The pattern for a matrix with these entries off its diagonal, and the place of each in the storage by columns.

    `most` limits the entries of `L`.
    """
    import casadi  # Slow to load, and most projections never come here.

    ones = sparse.csc_array((np.ones(len(rows)), (rows, columns)), (size, size))
    whole = sparse.csc_array(ones + ones.T + sparse.eye_array(size))
    whole.sort_indices()
    transposed, order = casadi.Sparsity(size, size, whole.indptr.tolist(), whole.indices.tolist()).ldl(True)
    if transposed.nnz() > most:
        raise ModelError(f"the solver's factors would hold {transposed.nnz():,} numbers, over its {most:,}; {remedy}")
    row_starts, row_columns = np.array(transposed.colind(), np.int64), np.array(transposed.row(), np.int64)
    keys = row_columns * size + np.repeat(np.arange(size), np.diff(row_starts))
    stored = np.sort(keys)
    position = np.argsort(order)
    first, second = position[rows], position[columns]
    places = np.searchsorted(stored, np.minimum(first, second) * size + np.maximum(first, second))
    column_starts = np.searchsorted(stored, np.arange(size + 1) * size)
    fields = order, column_starts, stored % size, row_starts, row_columns, np.searchsorted(stored, keys)
    return Pattern(*(np.array(field, np.int32) for field in fields)), places
