"""A `Problem` as a mixed-integer linear program. Its columns are the steps, and the variables that need more."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.programs.program import Instance
from rulebound.solvers.discrete.problem import Problem, Samples
from rulebound.solvers.discrete.sides import activity_range, entry_rows, largest_entries, round_inwards


class LinearSamples(NamedTuple):
    """Minimise `cost·z + offset` where `lower <= [z, matrix z] <= upper`. Each is `[B, ...]`, or for one sample."""

    cost: np.ndarray
    offset: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    best_in_cell: np.ndarray  # The cheapest value in each cell.

    def at(self, sample: int) -> "LinearSamples":
        return LinearSamples(*(field[sample] for field in self))

    def some(self, samples: np.ndarray) -> "LinearSamples":
        """A copy."""
        return LinearSamples(*(field[samples] for field in self))


class LinearForm:
    """Exact if `problem.is_linear`. Otherwise a linked variable's square is replaced by its absolute value."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._linked = problem, np.flatnonzero(problem.is_linked)
        self._measured = np.flatnonzero(problem.weight[self._linked])  # These get a column for each way to move.
        self._steps, self._step_owner = problem.step_cell, problem.owner[problem.step_cell]
        self._first = problem.first_cell[:-1]
        self._rank = self._steps - self._first[self._step_owner]
        self._sum_steps = self._by_variable(np.ones(len(self._steps)))
        num_steps, num_linked, num_measured = len(self._steps), len(self._linked), len(self._measured)

        lowest, rises = self._staircase(problem.cell_low, problem.is_pointwise)
        self._shift = problem.on_variables @ lowest
        main = [problem.on_variables @ rises + problem.on_steps, problem.on_variables[:, self._linked]]
        extra, low, high = self._cell_rows()
        moves, own = sparse.eye_array(num_measured), sparse.eye_array(num_linked, format="csr")[self._measured]
        parts = [[*main, None, None], [*extra, None, None], [None, own, -moves, moves]]
        self.matrix = sparse.csr_array(sparse.block_array(parts, format="csr"))
        self.matrix.eliminate_zeros()
        self._rows, self._row_unit = entry_rows(self.matrix), largest_entries(self.matrix)
        self.matrix.data /= self._row_unit[self._rows]
        self.integer = np.r_[np.ones(num_steps, bool), problem.integer[self._linked], np.zeros(2 * num_measured, bool)]
        is_broken = ~self.integer[self.matrix.indices] | (self.matrix.data != np.rint(self.matrix.data))
        self._has_whole_sum = np.bincount(self._rows, is_broken, len(self._row_unit)) == 0
        self._cell_sides = low, high
        self._sides_vary = problem.row_varies.any() or num_measured > 0
        self._constant_sides = self._sides(problem.low[None], problem.high[None], np.zeros((1, num_measured)))
        self._reach = activity_range(self.matrix, np.zeros(len(self.integer)), np.ones(len(self.integer)))
        rising, falling = self.matrix.maximum(0), self.matrix.minimum(0)
        self._extremes = sparse.block_array([[rising, falling], [falling, rising]], format="csr")

    def _by_variable(self, values: np.ndarray) -> sparse.csr_array:
        shape = self._problem.size, len(values)
        return sparse.csr_array((values, (self._step_owner, np.arange(len(values)))), shape)

    def _staircase(self, ends: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """For the chosen variables, `ends` at the variable's cell as a constant plus a matrix times the steps."""
        ends = np.where(chosen[self._problem.owner], ends, 0.0)
        return ends[self._first], self._by_variable(ends[self._steps] - ends[self._steps - 1])

    def _cell_rows(self) -> tuple[list[sparse.csr_array], np.ndarray, np.ndarray]:
        """Steps rise in order, and keep a linked variable in its cell."""
        problem, count = self._problem, len(self._steps)
        is_spaced = (problem.cell_low[self._steps] - problem.cell_low[self._steps - 1]) == 1
        is_special = ~is_spaced | (np.bincount(problem.on_steps.indices, minlength=count) > 0)
        needs_order = (self._sum_steps @ is_special > 0) | ~problem.is_pointwise  # Else convex costs keep it.
        later, steps = np.flatnonzero((self._rank > 1) & needs_order[self._step_owner]), sparse.eye_array(count).tocsr()
        is_split = problem.is_linked & (np.diff(problem.first_cell) > 1)
        (lowest, low_rises), (highest, high_rises) = (
            self._staircase(ends, is_split) for ends in (problem.cell_low, problem.cell_high)
        )
        own = sparse.eye_array(problem.size, format="csr")[is_split][:, self._linked]
        free = np.full(is_split.sum(), np.inf)
        on_steps = sparse.vstack([steps[later] - steps[later - 1], -low_rises[is_split], -high_rises[is_split]])
        on_linked = sparse.vstack([sparse.csr_array((len(later), len(self._linked))), own, own])
        low = np.r_[np.full(len(later), -np.inf), lowest[is_split], -free]
        return [on_steps, on_linked], low, np.r_[np.zeros(len(later)), free, highest[is_split]]

    def _sides(self, low: np.ndarray, high: np.ndarray, targets: np.ndarray) -> np.ndarray:
        sides = [
            np.hstack([given - self._shift, np.broadcast_to(own, (len(given), len(own))), targets]) / self._row_unit
            for given, own in zip((low, high), self._cell_sides, strict=True)
        ]
        return np.where(self._has_whole_sum, round_inwards(*sides), sides)

    def load(self, samples: Samples) -> LinearSamples:
        problem, owner, count = self._problem, self._problem.owner, len(samples.target)
        (m, n), num_steps, linked = self.matrix.shape, len(self._steps), self._linked
        low, high = problem.boxes(samples)
        best = np.minimum(np.maximum(self._free_minimisers(samples)[:, owner], low), high)
        if problem.integer[~problem.is_pointwise].any():
            best = np.where(problem.integer[owner], np.rint(best), best)
        cost, (lower, upper) = np.empty((count, n)), np.zeros((2, count, n + m))
        upper[:, :num_steps] = 1.0
        if problem.bounds_vary.any():
            lower[:, :num_steps] = samples.lower[:, self._step_owner] > problem.cell_high[self._steps - 1]
            upper[:, :num_steps] = samples.upper[:, self._step_owner] >= problem.cell_low[self._steps]
            best = np.where(low > high, np.clip(best, problem.cell_low, problem.cell_high), best)
        if len(linked):
            best[:, problem.is_linked[owner]] = 0.0  # They have columns of their own, and may have no best value.
        lowest = problem.costs(best[:, self._first], samples)
        targets = samples.target[:, linked[self._measured]]
        if len(linked):
            lowest[:, linked] = 0.0
            columns, measured = slice(num_steps, num_steps + len(linked)), linked[self._measured]
            cost[:, columns], cost[:, columns.stop :] = samples.slope[:, linked], np.tile(self._move_costs(measured), 2)
            lower[:, columns], upper[:, columns] = samples.lower[:, linked], samples.upper[:, linked]
            room = np.hstack([samples.upper[:, measured] - targets, targets - samples.lower[:, measured]])
            upper[:, columns.stop : n] = np.maximum(room, 0.0)
        cost[:, :num_steps] = problem.rises(best[:, self._steps - 1], best[:, self._steps], samples, self._step_owner)
        sides = self._sides(samples.low, samples.high, targets) if self._sides_vary else self._constant_sides
        lower[:, n:], upper[:, n:] = sides
        return LinearSamples(cost, lowest.sum(axis=1) + samples.constant, lower, upper, best)

    def _move_costs(self, variables: np.ndarray) -> np.ndarray:
        """What a unit of distance from the target costs. For a square, it only stands in."""
        weight = self._problem.weight
        return weight[variables] if self._problem.is_l1 else 0.25 * np.sqrt(weight[variables] * weight.max())

    def _free_minimisers(self, samples: Samples) -> np.ndarray:
        """Where each variable would cost least, with no bounds."""
        problem, slope = self._problem, samples.slope
        if not problem.has_slope.any():
            return samples.target
        with np.errstate(divide="ignore", invalid="ignore"):
            if problem.is_l1:
                shift = np.where(np.abs(slope) > problem.weight, slope * np.inf, 0.0)
            else:
                shift = slope / problem.weight
        return samples.target - np.where(slope == 0, 0.0, shift)

    def boxed(self, sample: LinearSamples) -> tuple[np.ndarray, np.ndarray]:
        """The bounds `[B, n + m]`, with those that rows lack put out of their reach."""
        n, (least, most) = len(self.integer), self._reach
        if len(self._linked):
            ends = np.hstack([sample.lower[:, :n], sample.upper[:, :n]]).T
            least, most = np.split((self._extremes @ ends).T, 2, axis=1)
        lower, upper = sample.lower.copy(), sample.upper.copy()
        np.maximum(lower[..., n:], np.floor(least) - 1, out=lower[..., n:])
        np.minimum(upper[..., n:], np.ceil(most) + 1, out=upper[..., n:])
        return lower, upper

    def instance(self, sample: LinearSamples) -> Instance:
        matrix = self.matrix
        return Instance(self._rows, matrix.indices, matrix.data, sample.lower, sample.upper, sample.cost, self.integer)

    def read(self, z: np.ndarray, samples: LinearSamples) -> tuple[np.ndarray, np.ndarray]:
        """The variables and their cells, from columns `[..., n]` that are whole where they must be."""
        num_steps = len(self._steps)
        cell = self._first + (self._sum_steps @ z[..., :num_steps].T).T.astype(int)
        x = np.take_along_axis(samples.best_in_cell, cell, axis=-1)
        if len(self._linked):
            own, problem = cell[..., self._linked], self._problem
            values = z[..., num_steps : num_steps + len(self._linked)]
            x[..., self._linked] = np.clip(values, problem.cell_low[own], problem.cell_high[own])
        return x, cell
