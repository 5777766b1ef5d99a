"""The dense and the sparse method as one solver of convex programs."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.affine import are_shared
from rulebound.programs.cones import SECOND_ORDER
from rulebound.programs.program import Program
from rulebound.solvers.convex.balance import find_balance
from rulebound.solvers.convex.dense import DenseMethod, Reduction
from rulebound.solvers.convex.layout import lay_out
from rulebound.solvers.convex.sparse import SparseMethod, sparse_seconds
from rulebound.solvers.interface import Adjoint, Solution, Solver, WarmStart
from rulebound.solvers.task import Task

_DENSE_NUMBERS, _DENSE_GROWTH = 100_000, 8  # The dense method may hold so many numbers, and so many for each entry.
_WORTH_REDUCING = 16  # Fewer samples do not pay for setting the dense method up for their matrices.
_LANES_GAIN = 2.0  # The sparse method is fast only in lanes, so the dense one is chosen even if this much slower.


class ConvexSolver(Solver):
    """For a convex quadratic objective, linear rows and second-order cones. Its answers lie exactly on their faces."""

    name, gives_verdicts, cone_kinds = "convex", False, (SECOND_ORDER,)

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        layout = lay_out(task.program, len(task.nominal))
        self._balance = find_balance(layout)
        self._layout = layout = self._balance.layout if self._balance else layout
        self._nominal = self._extended(task.nominal[None])
        read = np.unique(np.append(layout.matrix.data.indices, layout.hessian.data.indices))
        self._in_matrices = read[read > 0].astype(np.uint64) - 1  # The parameters in the matrix and the Hessian.
        self._shape, self._dense = task.program.shape, self._dense_method()
        self._last: tuple[bytes | None, Reduction | None] = None, None
        self.seconds = self._method(self._nominal).seconds

    @staticmethod
    def takes(program: Program) -> bool:
        return program.is_curved and program.smooth is None and program.rules is None and not program.integer.any()

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        status, x, duals, stiffness, _ = self.answers(np.ascontiguousarray(theta))
        return Solution(status, x, duals, stiffness, self.task.readout.at(theta, x), None, {})

    def answers(self, theta: np.ndarray, steps_inside: bool = False) -> tuple[np.ndarray, ...]:
        """The first four fields of `solve`'s result. With `steps_inside` the fifth `[B, n]` has moves into the active
        rows that outweigh rounding to float32."""
        (m, n), count, theta = self._shape, len(theta), self._extended(theta)
        status, x = np.empty(count, np.int64), np.empty((count, n))
        moves = np.zeros((count, n if steps_inside else 0))
        arrays = status, x, np.zeros((count, m)), np.zeros((count, n + m)), moves
        self._method(theta).solve(theta, *arrays)
        return arrays

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        return self.adjoint(*(np.ascontiguousarray(array, float) for array in (theta, *solution[1:4], cotangent)))

    def adjoint(self, theta: np.ndarray, *arrays: np.ndarray) -> Adjoint:
        """`pull_back`, from contiguous points, duals, stiffness and cotangent."""
        parts = np.zeros(arrays[2].shape), np.empty(arrays[0].shape), np.zeros(len(theta), bool)
        self._method(theta).pull_back(theta, *arrays, *parts)  # It reads no side, so none is moved.
        return Adjoint(*parts)

    def pull_back_duals(self, theta: np.ndarray, solution: Solution, weights: np.ndarray) -> Adjoint:
        parts = np.zeros(solution.stiffness.shape), np.empty(solution.x.shape), np.zeros(len(theta), bool)
        arrays = (np.ascontiguousarray(array, float) for array in (self._extended(theta), *solution[1:4], weights))
        self._sparse.pull_back_duals(*arrays, *parts)
        if len(rough := np.flatnonzero(parts[2])):
            parts[0][rough], parts[1][rough], _ = super().pull_back_duals(
                theta[rough], solution.take(rough), weights[rough]
            )
        return Adjoint(*parts[:2])

    def _extended(self, theta: np.ndarray) -> np.ndarray:
        return self._balance.extend(theta) if self._balance else theta

    def _method(self, theta: np.ndarray) -> SparseMethod | Reduction:
        """The dense method, if it suits and the samples share their matrices. Both find the same points."""
        if self._dense is None:
            return self._sparse
        key = b""
        if len(self._in_matrices):
            if not are_shared(theta, self._in_matrices):
                return self._sparse
            key = theta[0, self._in_matrices].tobytes()
        last = self._last
        if key != last[0]:
            if key and len(theta) < _WORTH_REDUCING:
                return self._sparse
            last = self._last = key, self._dense.reduce(theta[0])
        return last[1] or self._sparse

    @functools.cached_property
    def _sparse(self) -> SparseMethod:
        return SparseMethod(self._layout, self.task.program.cones, self._nominal[0])

    def _dense_method(self) -> DenseMethod | None:
        layout = self._layout
        if self.task.program.cones:
            return None
        dense, entries = DenseMethod(layout), len(layout.matrix.rows) + len(layout.hessian.rows)
        if dense.numbers > _DENSE_NUMBERS + _DENSE_GROWTH * entries:
            return None
        least = sparse_seconds(layout.size, entries, entries**2 / layout.size / 2)  # It spares the analysis.
        is_faster = dense.seconds < _LANES_GAIN * least or dense.seconds < _LANES_GAIN * self._sparse.seconds
        return dense if is_faster else None
