"""Projection onto a hull that has lifted blocks."""

import itertools
from collections.abc import Sequence

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.programs.status import Status
from rulebound.programs.table import FIRST_PIECE, Table, fill, full_residual
from rulebound.projection.hulls.blocks import HullBlock
from rulebound.projection.hulls.lifted import Lifter
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.interior.batch import LaneProgram
from rulebound.solvers.interior.solver import InteriorMethod
from rulebound.solvers.outputs import MAX_INPUT
from rulebound.solvers.search.feasibility import Feasibility, RowSets

_ON_BOUND = 1e-14  # An output this near a bound, as a share of the point's size, is put on it.
_BLURRED = 1e-3  # Of a row's distance from the origin.
_ACTIVE = 1e-13  # Of a row's terms.


class LiftedSolver:
    """`direct` holds the rows that the other blocks put on the outputs. A sample's inputs are the model's features, the
    prediction, and any further features of its table."""

    def __init__(self, model: NumericModel, options: Options, blocks: Sequence[HullBlock], direct: Table) -> None:
        self._model, self._options, self._blocks = model, options, blocks
        self._origin = np.clip(0.0, model.lower, model.upper)
        self._direct = direct
        self._direct_feasibility = Feasibility(direct, model.units, np.unique(direct.owners()).tolist())
        self._interior = InteriorMethod(self._lift(self._origin), model.num_outputs)

        # An empty piece would still add its unbounded directions, so those that parameters may empty are tested.
        varying = set(model.table.varying_rows().tolist())
        pieces = [(block, piece) for block in blocks for piece in block.pieces]
        self._doubtful = np.array([not varying.isdisjoint(block.always + piece) for block, piece in pieces])
        self._sets = RowSets.of([piece for _, piece in itertools.compress(pieces, self._doubtful)])
        self._block_start = np.cumsum([0, *(len(block.pieces) for block in blocks[:-1])])
        self._feasibility = Feasibility(model.table, model.units, model.always.rows)
        self._num_groups = 1 + 2 * len(pieces)
        self.face_size = self._num_groups + self._interior.size

    def _lift(self, origin: np.ndarray) -> LaneProgram:
        model, direct, lifter = self._model, self._direct, Lifter(self._model, self._options, origin)
        covered = set().union(*(block.always for block in self._blocks))
        lifter.add_rows(model.table, (row for row in model.always.rows if row not in covered))
        lifter.add_rows(direct, np.unique(direct.owners()).tolist())
        for block in self._blocks:
            lifter.add_block(block)
        return lifter.build(set().union(*(block.outputs for block in self._blocks)))

    def lift_sample(self, origin: np.ndarray, inputs: np.ndarray) -> tuple[LaneProgram, np.ndarray]:
        """The program about another origin, and which of its columns are of pieces that are empty for this sample."""
        program = self._lift(origin)
        return program, self._group_sizes(inputs[None])[0, program.group] == 0

    def is_far_off(self, inputs: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Whether most of some output's rows pass so near a point, beside the origin, that their detail is lost."""
        return _find_far_off(self._model.table, self._origin, points, inputs)

    def solve(self, inputs: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points and the statuses. Fills in `faces`, and clears the inputs that are not valid."""
        model = self._model
        is_valid = (np.abs(inputs) <= MAX_INPUT).all(axis=1)
        inputs[~is_valid] = 0
        sizes = self._group_sizes(inputs)
        statuses = np.where(sizes[:, 0] > 0, Status.OPTIMAL, Status.INFEASIBLE)
        statuses[~is_valid] = Status.INVALID_INPUT
        faces[:, : self._num_groups] = sizes
        states = faces[:, self._num_groups :]
        points, is_solved = self._interior.solve(
            np.flatnonzero(statuses == Status.OPTIMAL), inputs, sizes, states, np.empty((len(inputs), 0))
        )
        statuses[(statuses == Status.OPTIMAL) & ~is_solved] = Status.UNKNOWN
        near = _ON_BOUND * np.minimum(sizes[:, :1] * model.units.scale, model.upper - model.lower)
        points = self._origin + points * model.units.scale
        points = np.where(
            points < model.lower + near, model.lower, np.where(points > model.upper - near, model.upper, points)
        )
        points[~is_solved] = np.nan
        return points, statuses.astype(np.int8)

    def pull_back(self, solved: np.ndarray, inputs: np.ndarray, faces: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """The gradient in the inputs, zero but for the `solved` samples."""
        sizes, states = faces[:, : self._num_groups].copy(), faces[:, self._num_groups :]
        return self._interior.pull_back(solved, inputs, sizes, states, gradients * self._model.units.scale)

    def _group_sizes(self, inputs: np.ndarray) -> np.ndarray:
        """For each sample, the size of each of the lifter's groups of columns; all zero if it plainly has no point."""
        model = self._model
        targets = inputs[:, model.parameters.width :][:, : model.num_outputs] / model.units.scale
        has_point = np.ones((len(inputs), len(self._doubtful)), bool)
        has_point[:, self._doubtful], size = self._feasibility.check(self._sets, targets, inputs)
        size *= np.logical_or.reduceat(has_point, self._block_start, axis=1).all(axis=1)
        if self._direct.num_rows:
            size *= self._direct_feasibility.check(RowSets.of([]), targets, inputs)[1] > 0
        sizes = np.empty((len(inputs), self._num_groups))
        sizes[:, 0], sizes[:, 1::2], sizes[:, 2::2] = size, size[:, None] * has_point, has_point
        return sizes


@kernel
def _find_far_off(table: Table, origin: np.ndarray, points: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Each row that is not active votes, for each of its outputs, on whether it is blurred."""
    data, votes, result = table.data.copy(), np.empty(len(origin)), np.zeros(len(points), np.bool_)
    from_origin = np.empty(len(table.sense))
    for b, point in enumerate(points):
        if b == 0 or len(table.slot):
            fill(table, inputs[b], data)
            for row in range(len(table.sense)):
                from_origin[row] = abs(full_residual(table, data, row, origin)[0])
        votes[:] = 0
        for row in range(len(table.sense)):
            off, terms = full_residual(table, data, row, point)
            if table.sense[row] < FIRST_PIECE and abs(off) > _ACTIVE * terms:
                for entry in range(table.start[row], table.start[table.stop[row]]):
                    votes[table.column[entry]] += 1 if abs(off) < _BLURRED * from_origin[row] else -1
        result[b] = votes.max() > 0
    return result
