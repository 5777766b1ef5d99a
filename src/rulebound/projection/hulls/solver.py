"""Projection onto a hull that has lifted blocks."""

import itertools
from collections.abc import Sequence

import numpy as np

from rulebound.programs.status import Status
from rulebound.programs.table import Table
from rulebound.projection.hulls.blocks import Block
from rulebound.projection.hulls.lifted import Lifter
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.interior.solver import InteriorSolver
from rulebound.solvers.search.batch import MAX_INPUT
from rulebound.solvers.search.feasibility import Feasibility, RowSets
from rulebound.solvers.search.solver import Solution

_ON_BOUND = 1e-14  # An output this near a bound, as a share of the point's size, is put on it.


class LiftedSolver:
    """Has the interface of `ExactSolver`. `direct` holds the rows that the other blocks put on the outputs."""

    def __init__(self, model: NumericModel, options: Options, blocks: Sequence[Block], direct: Table) -> None:
        self._model, lifter = model, Lifter(model, options)
        covered = set().union(*(block.always for block in blocks))
        lifter.add_rows(model.table, (row for row in model.always.rows if row not in covered))
        lifter.add_rows(direct, np.unique(direct.owners()).tolist())
        for block in blocks:
            lifter.add_block(block)
        self._interior = InteriorSolver(
            lifter.build(set().union(*(block.outputs for block in blocks))), model.num_outputs
        )
        self._origin = lifter.origin
        self._direct = direct, Feasibility(direct, model.units, np.unique(direct.owners()).tolist())

        # An empty piece would still add its unbounded directions, so those that parameters may empty are tested.
        varying = set(model.table.varying_rows().tolist())
        pieces = [(block, piece) for block in blocks for piece in block.pieces]
        self._doubtful = np.array([not varying.isdisjoint(block.always + piece) for block, piece in pieces])
        self._sets = RowSets.of([piece for _, piece in itertools.compress(pieces, self._doubtful)])
        self._block_start = np.cumsum([0, *(len(block.pieces) for block in blocks[:-1])])
        self._feasibility = Feasibility(model.table, model.units, model.always.rows)
        self._num_groups = 1 + 2 * len(pieces)
        self.face_shape, self.face_dtype = (self._num_groups + self._interior.size,), np.float64

    def solve(self, predictions: np.ndarray, features: np.ndarray, *, round_too: bool = False) -> Solution:
        model, inputs = self._model, np.hstack([features, predictions])
        is_valid = (np.abs(inputs) <= MAX_INPUT).all(axis=1)
        inputs[~is_valid] = 0
        sizes = self._group_sizes(inputs)
        statuses = np.where(
            is_valid, np.where(sizes[:, 0] > 0, Status.OPTIMAL, Status.INFEASIBLE), Status.INVALID_INPUT
        )
        faces = np.zeros((len(inputs), *self.face_shape))
        faces[:, : self._num_groups] = sizes
        states = faces[:, self._num_groups :]
        points, is_solved = self._interior.solve(np.flatnonzero(statuses == Status.OPTIMAL), inputs, sizes, states)
        for b in np.flatnonzero((statuses == Status.OPTIMAL) & ~is_solved):
            statuses[b] = Status.INFEASIBLE if self._interior.is_infeasible(inputs[b], sizes[b]) else Status.UNKNOWN
        near = _ON_BOUND * np.minimum(sizes[:, :1] * model.units.scale, model.upper - model.lower)
        points = self._origin + points * model.units.scale
        points = np.where(
            points < model.lower + near, model.lower, np.where(points > model.upper - near, model.upper, points)
        )
        points[~is_solved] = np.nan
        return Solution(points, self._rounded(points) if round_too else points[:, :0], faces, statuses.astype(np.int8))

    def _rounded(self, points: np.ndarray) -> np.ndarray:
        """In float32, on the allowed side of the bounds where there is one."""
        rounded, lower, upper = points.astype(np.float32), self._model.lower, self._model.upper
        other = np.nextafter(rounded, np.where(rounded < points, np.inf, -np.inf).astype(np.float32))
        return np.where(((rounded < lower) | (rounded > upper)) & (lower <= other) & (other <= upper), other, rounded)

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        solution: Solution,
        gradients: np.ndarray,
        *,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        solved, inputs = np.flatnonzero(solution.statuses == Status.OPTIMAL), np.hstack([features, predictions])
        sizes, states = solution.faces[:, : self._num_groups].copy(), solution.faces[:, self._num_groups :]
        pulled = self._interior.pull_back(solved, inputs, sizes, states, gradients * self._model.units.scale)
        return pulled[:, features.shape[1] :].copy(), pulled[:, : features.shape[1]].copy()

    def _group_sizes(self, inputs: np.ndarray) -> np.ndarray:
        """For each sample, the size of each of the lifter's groups of columns; all zero if it plainly has no point."""
        count = len(self._model.feature_names)
        targets, features = inputs[:, count:] / self._model.units.scale, inputs[:, :count].copy()
        has_point = np.ones((len(inputs), len(self._doubtful)), bool)
        has_point[:, self._doubtful], size = self._feasibility.check(self._sets, targets, features)
        size *= np.logical_or.reduceat(has_point, self._block_start, axis=1).all(axis=1)
        if self._direct[0].num_rows:
            size *= self._direct[1].check(RowSets.of([]), targets, features)[1] > 0
        sizes = np.empty((len(inputs), self._num_groups))
        sizes[:, 0], sizes[:, 1::2], sizes[:, 2::2] = size, size[:, None] * has_point, has_point
        return sizes
