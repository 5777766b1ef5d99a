"""Products of small dense matrices and vectors, in explicit vectors: LLVM's own loops are slow to start and to end."""

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import add_sums, load, splat, store
from rulebound.solvers.convex.lanes import LANES
from rulebound.solvers.vectors import add_scaled, dot


@step(fastmath={"contract"})
def multiply(matrix: np.ndarray, count: int, vector: np.ndarray, out: np.ndarray) -> None:
    """`out = matrix[:count] @ vector`, four rows at a time."""
    size, whole, blocks = matrix.shape[1], count - count % 4, matrix.shape[1] // LANES
    for i in range(0, whole, 4):
        p = q = r = s = 0.0
        for j in range(blocks * LANES, size):
            p, q = p + matrix[i, j] * vector[j], q + matrix[i + 1, j] * vector[j]
            r, s = r + matrix[i + 2, j] * vector[j], s + matrix[i + 3, j] * vector[j]
        out[i], out[i + 1], out[i + 2], out[i + 3] = p, q, r, s
        if blocks:
            a = b = c = d = splat(vector, 0.0)
            for j in range(blocks):
                own = load(vector, j)
                a, b = a + load(matrix[i], j) * own, b + load(matrix[i + 1], j) * own
                c, d = c + load(matrix[i + 2], j) * own, d + load(matrix[i + 3], j) * own
            add_sums(out, i, a, b, c, d)
    for i in range(whole, count):
        out[i] = dot(matrix[i], vector, size)


@step(fastmath={"contract"})
def add_rows(matrix: np.ndarray, count: int, weights: np.ndarray, sign: float, out: np.ndarray) -> None:
    """`out += sign · weights @ matrix[:count]`."""
    size, whole, blocks = matrix.shape[1], count - count % 4, matrix.shape[1] // LANES
    for i in range(0, whole, 4):
        p, q, r, s = sign * weights[i], sign * weights[i + 1], sign * weights[i + 2], sign * weights[i + 3]
        for j in range(blocks):
            total = load(out, j) + splat(out, p) * load(matrix[i], j) + splat(out, q) * load(matrix[i + 1], j)
            store(out, j, total + splat(out, r) * load(matrix[i + 2], j) + splat(out, s) * load(matrix[i + 3], j))
        for j in range(blocks * LANES, size):
            out[j] += (p * matrix[i, j] + q * matrix[i + 1, j]) + (r * matrix[i + 2, j] + s * matrix[i + 3, j])
    for i in range(whole, count):
        add_scaled(out, sign * weights[i], matrix[i], size)
