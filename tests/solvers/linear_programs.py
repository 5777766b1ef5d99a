"""Seeded random linear programs, and SciPy's verdict on them."""

import numpy as np
from scipy.optimize import linprog

from rulebound.programs.affine import Affine
from rulebound.programs.program import Instance, Program
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED

KINDS = ("plain", "degenerate", "badly scaled", "wild")


def random_program(rng, kind):
    """A program, and the same one before it was badly scaled. Wild ones are often infeasible or unbounded."""
    m, n = rng.integers(1, 25), rng.integers(1, 30)
    whole = kind in ("degenerate", "wild")
    draw = (lambda *shape: rng.integers(-2, 3, shape).astype(float)) if whole else (lambda *s: rng.normal(size=s))
    matrix = draw(m, n) * (rng.random((m, n)) < rng.uniform(0.15, 0.9))
    if kind == "degenerate" and m > 2:
        matrix[-1] = matrix[0] + matrix[1]
    point = draw(n)
    centre = np.concatenate([point, matrix @ point]) + (kind == "wild") * draw(n + m) * (rng.random(n + m) < 0.1)
    below, above = (np.abs(draw(n + m)) * (rng.random(n + m) < 0.7) for _ in range(2))
    lower = np.where(rng.random(n + m) < 0.3, -np.inf, centre - below)
    upper = np.where(rng.random(n + m) < 0.3, np.inf, centre + above)
    cost = draw(n)
    if kind != "wild":  # Plant a dual feasible point.
        duals = np.clip(draw(n + m), np.where(upper < np.inf, -9, 0), np.where(lower > -np.inf, 9, 0))
        duals *= rng.random(n + m) < 0.6
        cost = duals[:n] + matrix.T @ duals[n:]
    rows, columns = np.nonzero(matrix)
    plain = Instance(rows, columns, matrix[rows, columns], lower, upper, cost)
    if kind != "badly scaled":
        return plain, plain
    return as_family(plain).scaled(10 ** rng.uniform(-5, 5, n + m)).at(np.zeros(0)), plain


def as_family(program, shifts=(), costs=(), entries=()):
    """A family around `program`; the keywords list (index, parameter, slope)."""
    return Program(
        program.rows,
        program.columns,
        Affine.of(program.entries, entries),
        program.lower,
        program.upper,
        Affine.of(np.zeros(len(program.lower)), shifts),
        Affine.of(program.cost, costs),
        np.zeros(len(program.cost), bool),
    )


def dense(program):
    matrix = np.zeros(program.shape)
    matrix[program.rows, program.columns] = program.entries
    return matrix


def verdict(program):
    """The status and the optimum."""
    n, matrix = len(program.cost), dense(program)
    rows, limits = np.vstack([matrix, -matrix]), np.concatenate([program.upper[n:], -program.lower[n:]])
    finite, bounds = np.isfinite(limits), np.column_stack([program.lower[:n], program.upper[:n]])
    result = linprog(program.cost, rows[finite], limits[finite], bounds=bounds)
    if result.status == 0:
        return OPTIMAL, result.fun
    feasible = linprog(np.zeros(n), rows[finite], limits[finite], bounds=bounds).status == 0
    return UNBOUNDED if feasible else INFEASIBLE, None


def dual_bound(program, duals):
    """The bound on the optimum that these duals prove."""
    multipliers = np.concatenate([program.cost - dense(program).T @ duals, duals])
    multipliers[np.abs(multipliers) < 1e-8] = 0
    active = multipliers != 0
    return multipliers[active] @ np.where(multipliers > 0, program.lower, program.upper)[active]
