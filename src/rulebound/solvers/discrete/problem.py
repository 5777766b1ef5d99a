"""A program with rules, as cells and steps: what all solvers of this package read.

The thresholds that rules speak of cut each variable's range into cells, and a whole number with few values has a cell
for each. A step is 1 if its variable lies in a given cell or a higher one, and else 0. Rules are linear rows on steps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Samples(NamedTuple):
    """The numbers that may differ between samples, each `[B, ...]`, or without that axis for one sample."""

    lower: np.ndarray  # Of the variables,
    upper: np.ndarray
    low: np.ndarray  # and of the rows.
    high: np.ndarray
    target: np.ndarray
    slope: np.ndarray
    constant: np.ndarray  # Of a linear cost.

    def at(self, samples: int | slice | np.ndarray) -> "Samples":
        return Samples(*(field[samples] for field in self))


class Outcome(NamedTuple):
    """One sample's best point, with the cell of each variable; its cost; and a proved lower bound on any point's."""

    x: np.ndarray | None = None
    cell: np.ndarray | None = None
    cost: float = np.inf
    bound: float = -np.inf
    multipliers: np.ndarray | None = None  # Of the rows, with the cells fixed, where known.

    def merged(self, other: "Outcome") -> "Outcome":
        best = other if other.cost < self.cost else self
        return best._replace(bound=min(max(self.bound, other.bound), best.cost))


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise `Σ weight · ½(x − target)² + slope·x` where `low <= on_variables x + on_steps steps <= high`.

    With `is_l1`, `|x − target|` stands for the half square. Variable j has the cells `first_cell[j]:first_cell[j + 1]`,
    in rising order, and a step for each but the first: that of cell c has the number `c − j − 1`.
    """

    weight: np.ndarray
    is_l1: bool
    integer: np.ndarray
    first_cell: np.ndarray
    cell_low: np.ndarray
    cell_high: np.ndarray
    is_open: np.ndarray  # [2, cells]: whether the low and the high end belong to the neighbouring cell.
    on_variables: sparse.csr_array
    on_steps: sparse.csr_array
    low: np.ndarray  # Meaningful where the row does not vary.
    high: np.ndarray
    row_varies: np.ndarray
    bounds_vary: np.ndarray
    has_slope: np.ndarray

    @property
    def size(self) -> int:
        return len(self.weight)

    @cached_property
    def owner(self) -> np.ndarray:
        """The variable of each cell."""
        return np.repeat(np.arange(self.size), np.diff(self.first_cell))

    @cached_property
    def step_cell(self) -> np.ndarray:
        """The lowest cell in which each step is 1."""
        return np.delete(np.arange(len(self.owner)), self.first_cell[:-1])

    @cached_property
    def is_pointwise(self) -> np.ndarray:
        """Whether all of a variable's cells are single points."""
        return np.logical_and.reduceat(self.cell_low == self.cell_high, self.first_cell[:-1])

    @cached_property
    def is_linked(self) -> np.ndarray:
        """Whether rows speak of more than a variable's cell. If not, its cell decides its cost."""
        return (np.bincount(self.on_variables.indices, minlength=self.size) > 0) & ~self.is_pointwise

    @cached_property
    def is_big_m(self) -> np.ndarray:
        """Whether a row is on both steps and linked variables, which is how a rule switches it off."""
        return (np.diff(self.on_steps.indptr) > 0) & (abs(self.on_variables) @ self.is_linked > 0)

    @cached_property
    def has_big_ms(self) -> bool:
        return bool(self.is_big_m.any())

    @property
    def is_linear(self) -> bool:
        """Whether this is a mixed-integer linear program."""
        return self.is_l1 or not self.weight[self.is_linked].any()

    def costs(self, x: np.ndarray, samples: Samples, variables: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What it costs for each of `variables` to take its value in `x`."""
        moves = x - samples.target[..., variables]
        costs = self.weight[variables] * (np.abs(moves) if self.is_l1 else 0.5 * moves * moves)
        return costs + samples.slope[..., variables] * x if self.has_slope.any() else costs

    def rises(self, low: np.ndarray, high: np.ndarray, samples: Samples, variables: np.ndarray) -> np.ndarray:
        """The `costs` at `high` less those at `low`, in a form that a far target does not round away."""
        target = samples.target[..., variables]
        if self.is_l1:
            rises = (low + high) - 2 * np.minimum(np.maximum(target, low), high)
        else:
            rises = (high - low) * (0.5 * (low + high) - target)
        rises *= self.weight[variables]
        return rises + samples.slope[..., variables] * (high - low) if self.has_slope.any() else rises

    def boxes(self, samples: Samples, cells: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The ends of cells, within the samples' bounds. They cross where nothing of a cell is left."""
        low, high, owner = self.cell_low[cells], self.cell_high[cells], self.owner[cells]
        if not self.bounds_vary.any():
            return low, high
        return np.maximum(low, samples.lower[..., owner]), np.minimum(high, samples.upper[..., owner])
