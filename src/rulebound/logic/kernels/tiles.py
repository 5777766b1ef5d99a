"""Moving a tile of samples between a strided matrix and rows, which hold one feature each and a sample to a lane."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step


class Matrix(NamedTuple):
    """`[samples, features]` in memory that the caller keeps alive. One compiled kernel then serves every layout.

    Strides count elements and are not negative. The dtype is that of the rows that it is copied to or from.
    """

    address: int | np.intp
    samples: int
    features: int
    sample_stride: int
    feature_stride: int


@step(forceinline=True)
def span(matrix: Matrix) -> int:
    """The elements from the first to the last."""
    return (matrix.samples - 1) * matrix.sample_stride + (matrix.features - 1) * matrix.feature_stride + 1


@step
def load_tile(matrix: Matrix, first: int, rows: np.ndarray, row: int) -> None:
    """Copy the samples from `first` on to the rows from `row` on. Lanes past the last sample get zero."""
    data, lanes = simd.array_at(matrix.address, span(matrix), rows), simd.lanes(rows)
    count, start = min(lanes, matrix.samples - first), first * matrix.sample_stride
    if count == lanes and matrix.sample_stride == 1:
        for feature in range(matrix.features):
            simd.store(rows, row + feature, simd.load_at(data, start + feature * matrix.feature_stride))
    elif count == lanes and matrix.sample_stride == 0:  # What `sum().backward()` sends.
        for feature in range(matrix.features):
            simd.store(rows, row + feature, simd.splat(rows, data[feature * matrix.feature_stride]))
    elif count == lanes and matrix.feature_stride == 1 and matrix.features >= lanes:
        if matrix.sample_stride == matrix.features:
            for line in range(matrix.features):
                simd.touch(data, start + line * lanes)  # Memory arrives faster in order than down the columns.
        for block in range(0, matrix.features, lanes):
            feature = min(block, matrix.features - lanes)  # The last block overlaps the one before.
            simd.transpose(data, start + feature, matrix.sample_stride, rows, (row + feature) * lanes, lanes)
    else:
        for feature in range(matrix.features):
            simd.store(rows, row + feature, simd.splat(rows, 0))
            for lane in range(count):
                source = start + lane * matrix.sample_stride + feature * matrix.feature_stride
                rows[(row + feature) * lanes + lane] = data[np.uintp(source)]


@step
def store_tile(rows: np.ndarray, row: int, matrix: Matrix, first: int) -> None:
    """The reverse of `load_tile`."""
    data, lanes = simd.array_at(matrix.address, span(matrix), rows), simd.lanes(rows)
    count, start = min(lanes, matrix.samples - first), first * matrix.sample_stride
    if count == lanes and matrix.sample_stride == 1:
        for feature in range(matrix.features):
            simd.store_at(data, start + feature * matrix.feature_stride, simd.load(rows, row + feature))
    elif count == lanes and matrix.feature_stride == 1 and matrix.features >= lanes:
        for block in range(0, matrix.features, lanes):
            feature = min(block, matrix.features - lanes)
            simd.transpose(rows, (row + feature) * lanes, lanes, data, start + feature, matrix.sample_stride)
    else:
        for feature in range(matrix.features):
            for lane in range(count):
                target = start + lane * matrix.sample_stride + feature * matrix.feature_stride
                data[np.uintp(target)] = rows[(row + feature) * lanes + lane]


@step(forceinline=True)
def clear_rows(rows: np.ndarray, row: int, count: int) -> None:
    for offset in range(count):
        simd.store(rows, row + offset, simd.splat(rows, 0))
