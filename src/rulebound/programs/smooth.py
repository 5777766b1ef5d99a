"""The smooth functions of a program, put together from blocks that are differentiated once however often they repeat.

    minimise f(x, weights)  subject to  lower <= [x, g(x)] <= upper

A variable whose bounds are equal is *given*, which is how parameters enter. A *point* is `[x, y, weights]`, where `y`
are the multipliers of the Lagrangian `f + y·g`. Importing this module loads CasADi.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import casadi
import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.tape import Call, Tape, record

QUADRATIC, CONIC, NONLINEAR = "quadratic", "conic", "nonlinear"  # The first two are convex.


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


class Functions:
    """Blocks joined into `f` and `g`, with `shape` `(m, n)`.

    `jacobian` and `hessian` are `[2, entries]`: the row and column of each number in `Outputs`.
    """

    def __init__(self, parts: Sequence[Placed], shape: tuple[int, int]) -> None:
        self.shape = m, n = shape
        self.jacobian = np.hstack([(p.rows[p.block.jacobian[0]], p.variables[p.block.jacobian[1]]) for p in parts])
        self.hessian = np.hstack([part.variables[part.block.hessian] for part in parts])
        sizes = np.array([(p.block.jacobian.shape[1], p.block.hessian.shape[1], p.block.notes) for p in parts])
        self._ends = np.cumsum([1, m, n, *sizes.sum(0)]).tolist()
        self.size, self.notes = self._ends[-1], self._ends[-1] - self._ends[-2]
        self.values: list[Call] = []
        self.derivatives: list[Call] = []
        for (block, variables, rows, weights), own, ends in zip(parts, sizes, sizes.cumsum(0), strict=True):
            gather, scatter = np.concatenate([variables, n + rows, n + m + weights]), np.concatenate([[0], 1 + rows])
            spans = [start + np.arange(end - k, end) for start, k, end in zip(self._ends[2:], own, ends, strict=False)]
            self.values.append(Call(block.values, gather, scatter))
            scatter = np.concatenate([scatter, 1 + m + variables[: block.varying], *spans])
            self.derivatives.append(Call(block.derivatives, gather, scatter))

    @functools.cached_property
    def tapes(self) -> tuple[Tape, Tape]:
        """Of the values, and of all `Outputs`."""
        return record(self.values), record(self.derivatives)

    def split(self, outputs: np.ndarray) -> Outputs:
        """Views of `outputs` `[..., size]`."""
        return Outputs(*(outputs[..., start:end] for start, end in zip([0, *self._ends], self._ends, strict=False)))


class Smooth(NamedTuple):
    """A program's smooth functions.

    Attributes:
        weights: on the parts of `f`.
        start: `[n]`, where solves start, or NaN for the solver's own choice.
        cones: the rows that stand for second-order cones, each with its variables `t, s…`. Such a row is
            `Σ s² / t − t <= 0`, which is smooth and convex while `t` is positive.
        kind: QUADRATIC, CONIC or NONLINEAR.
        is_curved: `[m]`, the rows that are not linear.
        is_penalty: `[n]`, the variables whose price is a penalty, which may be far above the costs.
        units, objective: the program's variables and rows `[n + m]`, and its objective, in those of `functions`.
    """

    functions: Functions
    weights: np.ndarray
    start: Affine
    cones: Sequence[tuple[int, np.ndarray]]
    kind: str
    is_curved: np.ndarray
    is_penalty: np.ndarray
    units: np.ndarray
    objective: float = 1.0

    def scaled(self, units: np.ndarray, objective: float) -> "Smooth":
        start = self.start.times(1 / units[: len(self.start.base)])
        return self._replace(start=start, units=self.units * units, objective=self.objective * objective)

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """What turns a point into that of `functions`, and their `Outputs` into the program's, notes aside."""
        functions, objective = self.functions, self.objective
        columns, rows = np.split(self.units, [functions.shape[1]])
        point = np.concatenate([columns, objective / rows, np.ones(len(self.weights))])
        outputs = Outputs(
            objective=np.array([1 / objective]),
            rows=1 / rows,
            gradient=columns / objective,
            jacobian=columns[functions.jacobian[1]] / rows[functions.jacobian[0]],
            hessian=columns[functions.hessian].prod(0) / objective,
            notes=np.ones(functions.notes),
        )
        return point, np.concatenate(outputs)
