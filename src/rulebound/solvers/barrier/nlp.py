"""Smooth nonlinear programs, put together from blocks that are differentiated once however often they repeat.

    minimise f(x, weights)  subject to  lower <= [x, g(x)] <= upper

Each row is `g == 0` or `g <= 0`. A variable whose bounds are equal is *given*: it keeps the value that it has in the
starting point, whatever those bounds are, which is how parameters enter. A *point* is `[x, y, weights]`, where `y`
are the multipliers of the Lagrangian `f + y·g`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import casadi
import numpy as np

from rulebound.programs.program import Instance
from rulebound.solvers.barrier.tape import Call


class Block:
    """A part of `f` and some rows, as `SX` expressions of the symbols `x`, `y` and `weights`.

    Derivatives cover the first `varying` elements of `x`. `notes` are further outputs for the caller's own use.
    """

    def __init__(self, x: Any, y: Any, weights: Any, varying: int, f: Any, g: Any, notes: Any) -> None:
        point, moving = casadi.vertcat(x, y, weights), x[:varying, 0]
        jacobian, hessian = casadi.jacobian(g, moving), casadi.tril(casadi.hessian(f + casadi.dot(y, g), moving)[0])
        self.varying, self.notes = varying, notes.numel()
        self.jacobian, self.hessian = (
            np.array(matrix.sparsity().get_triplet(), int).reshape(2, -1) for matrix in (jacobian, hessian)
        )
        self.values = _function(point, [f, g])
        self.derivatives = _function(
            point, [f, g, casadi.gradient(f, moving), *jacobian.nonzeros(), *hessian.nonzeros(), notes]
        )


def _function(point: Any, outputs: list[Any]) -> Any:
    return casadi.Function("block", [point], [casadi.densify(casadi.vertcat(*outputs))], {"cse": True})


class Placed(NamedTuple):
    """A block, and where its variables, rows and weights lie among the program's."""

    block: Block
    variables: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


class Outputs(NamedTuple):
    """A program's functions at a point, as parts of one vector, or of each row of a matrix."""

    objective: np.ndarray  # [1]
    rows: np.ndarray  # [m]
    gradient: np.ndarray  # [n]
    jacobian: np.ndarray
    hessian: np.ndarray  # Of the Lagrangian: one triangle, in which a place may occur more than once.
    notes: np.ndarray


class Nlp:
    """`jacobian` and `hessian` are `[2, entries]`: the row and column of each number in `Outputs`.

    `cones` lists the rows that stand for second-order cones, each with its variables `t, s…`. Such a row is
    `Σ s² / t − t <= 0`, which is smooth and convex while `t` is positive.
    """

    def __init__(
        self,
        parts: Sequence[Placed],
        lower: np.ndarray,
        upper: np.ndarray,
        cones: Sequence[tuple[int, np.ndarray]] = (),
    ) -> None:
        self.lower, self.upper, self.cones = lower, upper, list(cones)
        m = sum(len(part.rows) for part in parts)
        self.shape = m, n = m, len(lower) - m
        self.weights = sum(len(part.weights) for part in parts)
        self.jacobian = np.hstack([(p.rows[p.block.jacobian[0]], p.variables[p.block.jacobian[1]]) for p in parts])
        self.hessian = np.hstack([part.variables[part.block.hessian] for part in parts])
        sizes = np.array([(p.block.jacobian.shape[1], p.block.hessian.shape[1], p.block.notes) for p in parts])
        self._ends = np.cumsum([1, m, n, *sizes.sum(0)]).tolist()
        self.size = self._ends[-1]
        self.values: list[Call] = []
        self.derivatives: list[Call] = []
        for (block, variables, rows, weights), own, ends in zip(parts, sizes, sizes.cumsum(0), strict=True):
            gather, scatter = np.concatenate([variables, n + rows, n + m + weights]), np.concatenate([[0], 1 + rows])
            spans = [start + np.arange(end - k, end) for start, k, end in zip(self._ends[2:], own, ends, strict=False)]
            self.values.append(Call(block.values, gather, scatter))
            scatter = np.concatenate([scatter, 1 + m + variables[: block.varying], *spans])
            self.derivatives.append(Call(block.derivatives, gather, scatter))

    def split(self, outputs: np.ndarray) -> Outputs:
        """Views of `outputs` `[..., size]`."""
        return Outputs(*(outputs[..., start:end] for start, end in zip([0, *self._ends], self._ends, strict=False)))

    def program(self, point: np.ndarray, outputs: Outputs) -> Instance:
        """The quadratic program that agrees with this one at `point`, up to the rows' curvature. `y` must be zero."""
        (m, n), (rows, columns), (first, second) = self.shape, self.jacobian, self.hessian
        x, order, mirrored = point[:n], np.argsort(rows, kind="stable"), first != second
        hessian = tuple(
            np.concatenate([own, other[mirrored]])
            for own, other in ((first, second), (second, first), (outputs.hessian, outputs.hessian))
        )
        given = self.lower[:n] == self.upper[:n]
        shift = np.bincount(rows, outputs.jacobian * x[columns], m) - outputs.rows
        lower, upper = (np.concatenate([np.where(given, x, b[:n]), b[n:] + shift]) for b in (self.lower, self.upper))
        cost = outputs.gradient - np.bincount(hessian[0], hessian[2] * x[hessian[1]], n)
        return Instance(rows[order], columns[order], outputs.jacobian[order], lower, upper, cost, None, hessian)  # type: ignore[arg-type]
