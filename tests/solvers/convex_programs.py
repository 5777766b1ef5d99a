"""Seeded convex programs of several kinds, with θ as their cost and a shift of their rows."""

import numpy as np
from scipy import sparse

from rulebound.programs.affine import Affine
from rulebound.programs.cones import SECOND_ORDER, Cone
from rulebound.programs.program import Hessian, Program

KINDS = ("distance", "coupled", "flat", "degenerate", "linear", "conic")


def random_program(kind, rng, n=14, m=12, density=0.4):
    """Some rows are equalities, some parallel and some on one variable; `centre` is inside."""
    matrix = rng.normal(size=(m, n)) * (rng.random((m, n)) < density)
    if kind == "degenerate":
        matrix = np.sign(matrix)
        matrix[2] = matrix[0] + matrix[1]
    matrix[-1], matrix[-2], matrix[-3] = -2 * matrix[-4], 3 * np.eye(n)[0], matrix[-4]
    centre = np.zeros(n) if kind == "degenerate" else rng.normal(size=n)
    levels = np.r_[centre, matrix @ centre]
    lower, upper = (levels + sign * rng.choice([0.3, 1, np.inf], n + m) for sign in (-1, 1))
    if kind in ("flat", "linear", "conic"):
        lower[:n], upper[:n] = np.maximum(lower[:n], centre - 2), np.minimum(upper[:n], centre + 2)
    if kind == "degenerate":
        lower[rng.random(n + m) < 0.6] = 0.0
    for place in (1, n, n + 1, n + 2):
        lower[place] = upper[place] = levels[place]
    root = rng.normal(size=(n, n)) * (rng.random((n, n)) < density) * (kind == "coupled")
    curvature = rng.uniform(0.5, 3, n) * {"flat": np.arange(n) % 2, "linear": 0, "conic": rng.integers(2)}.get(kind, 1)
    hessian, cones = sparse.coo_array(root @ root.T + np.diag(curvature)), []
    for size in (1, 2, 5) if kind == "conic" else ():
        (rows, width), tie = matrix.shape, rng.normal(size=(1 + size, n))
        offsets = tie @ centre - np.r_[rng.uniform(0.1, 1), np.zeros(size)]
        matrix = np.pad(matrix, ((0, size + 2), (0, size + 1)))
        matrix[rows:-1, :n], matrix[rows:-1, width:] = tie, -np.eye(size + 1)
        lower = np.r_[lower[:width], np.full(size + 1, -np.inf), lower[width:], offsets, -np.inf]
        upper = np.r_[upper[:width], np.full(size + 1, np.inf), upper[width:], offsets, 0.0]
        cones.append(Cone(SECOND_ORDER, len(matrix) - 1, width + np.arange(size + 1)))
    (rows, columns), width = np.nonzero(matrix), matrix.shape[1]
    return Program(
        rows=rows,
        columns=columns,
        entries=Affine.of(matrix[rows, columns]),
        lower=lower,
        upper=upper,
        shift=Affine.of(np.zeros(len(lower)), [(width + i, n + i, 0.01) for i in range(m) if kind != "degenerate"]),
        cost=Affine.of(np.zeros(width), [(j, j, 2.0) for j in range(n)]),
        integer=np.zeros(width, bool),
        hessian=Hessian(hessian.row.astype(int), hessian.col.astype(int), Affine.of(hessian.data)),
        cones=tuple(cones),
    )
