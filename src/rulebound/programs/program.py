"""Linear and quadratic programs as arrays, and families of them whose data are affine in a parameter vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# Where a variable or row rests in a basis. At a bound, the value is also the direction in which it may move.
BASIC, AT_LOWER, AT_UPPER, FREE, FIXED = 0, 1, -1, 2, 3

INFINITE = 1e20  # Modelling tools write bounds from this size on for infinity, and HiGHS reads them so.
_SCALING_PASSES = 4  # Geometric scaling has all but converged by then.


class Instance(NamedTuple):
    """Minimise `cost·x + ½ xᵀ hessian x` subject to `lower <= [x, A x] <= upper`.

    `A` has `entries` at (`rows`, `columns`), sorted by row, with no place given twice. The bounds list the `n`
    variables and then the `m` rows. `hessian` is `(rows, columns, values)` of a whole symmetric matrix.
    """

    rows: np.ndarray
    columns: np.ndarray
    entries: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    cost: np.ndarray
    integer: np.ndarray | None = None
    hessian: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lower) - len(self.cost), len(self.cost)


class Vertex(NamedTuple):
    """A simplex method's answer to a `Instance`; its arrays are meaningful only if `status` is OPTIMAL."""

    status: int
    x: np.ndarray
    duals: np.ndarray  # [m], the derivatives of the optimum in the rows' bounds.
    sides: np.ndarray  # [n + m], the basis.
    message: str = ""


class Answer(NamedTuple):
    """An interior-point method's answer. In place of a basis, `stiffness` `[n + m]` says how firmly each variable and
    row is held by its bounds: multiplier over slack, or infinity for an equality.
    """

    status: int
    x: np.ndarray
    duals: np.ndarray
    stiffness: np.ndarray
    message: str = ""


class Affine(NamedTuple):
    """A vector that depends on parameters θ: `base`, plus `slope[e] · θ[parameter[e]]` at each `index[e]`."""

    base: np.ndarray
    index: np.ndarray  # type: ignore[assignment]  # Hides tuple.index, which nobody needs here.
    parameter: np.ndarray
    slope: np.ndarray

    @staticmethod
    def of(base: Sequence[float] | np.ndarray, slopes: Sequence[tuple[int, int, float]] = ()) -> "Affine":
        """From a base and `(index, parameter, slope)` triples."""
        index, parameter, slope = np.array(slopes, dtype=float).reshape(-1, 3).T
        return Affine(np.array(base, dtype=float), index.astype(np.int64), parameter.astype(np.int64), slope.copy())

    @staticmethod
    def stack(parts: Sequence["Affine"]) -> "Affine":
        """The parts end to end."""
        starts = np.cumsum([0] + [len(part.base) for part in parts])
        moved = [part._replace(index=part.index + start) for part, start in zip(parts, starts, strict=False)]
        return Affine(*(np.concatenate(field) for field in zip(*moved, strict=True)))

    def at(self, theta: np.ndarray) -> np.ndarray:
        """The vector at `theta` `[..., p]`."""
        result = np.tile(self.base, (*theta.shape[:-1], 1))
        np.add.at(result.T, self.index, (theta[..., self.parameter] * self.slope).T)
        return result

    def times(self, factor: np.ndarray | float) -> "Affine":
        factors = np.broadcast_to(factor, self.base.shape)
        return self._replace(base=self.base * factors, slope=self.slope * factors[self.index])

    def scatter(self, places: np.ndarray, size: int) -> "Affine":
        """A vector of `size` to which element `i` is added at `places[i]`, or left out where that is negative."""
        kept, moving = places >= 0, places[self.index] >= 0
        base = np.bincount(places[kept], self.base[kept], size).astype(float)
        return Affine(base, places[self.index[moving]], self.parameter[moving], self.slope[moving])


@dataclass(frozen=True)
class Program:
    """A `Instance` for each parameter vector. `shift` `[n + m]` moves both bounds of a variable or row."""

    rows: np.ndarray
    columns: np.ndarray
    entries: Affine
    lower: np.ndarray
    upper: np.ndarray
    shift: Affine
    cost: Affine
    integer: np.ndarray
    hessian: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lower) - len(self.integer), len(self.integer)

    def at(self, theta: np.ndarray) -> Instance:
        shift = self.shift.at(theta)
        integer = self.integer if self.integer.any() else None
        entries, cost = self.entries.at(theta), self.cost.at(theta)
        return Instance(
            self.rows, self.columns, entries, self.lower + shift, self.upper + shift, cost, integer, self.hessian
        )

    def scaled(self, units: np.ndarray) -> "Program":
        """The same programs with each variable and row `[n + m]` measured in the given units."""
        n = self.shape[1]
        hessian = self.hessian
        if hessian is not None:
            hessian = (*hessian[:2], hessian[2] * units[hessian[0]] * units[hessian[1]])
        return replace(
            self,
            entries=self.entries.times(units[self.columns] / units[n + self.rows]),
            lower=self.lower / units,
            upper=self.upper / units,
            shift=self.shift.times(1 / units),
            cost=self.cost.times(units[:n]),
            hessian=hessian,
        )


def balancing_units(program: Instance) -> np.ndarray:
    """Units `[n + m]` for the variables and rows that bring the matrix's entries close to one.

    They are powers of two, so scaling rounds nothing. Integer variables keep their unit.
    """
    m, n = program.shape
    present = program.entries != 0
    rows, columns = program.rows[present], program.columns[present]
    size = np.log2(np.abs(program.entries[present]))
    per_row, per_column = (np.maximum(np.bincount(index, minlength=k), 1) for index, k in ((rows, m), (columns, n)))
    row_unit, column_unit = np.zeros(m), np.zeros(n)
    for _ in range(_SCALING_PASSES):
        row_unit = np.bincount(rows, size + column_unit[columns], m) / per_row
        column_unit = np.bincount(columns, row_unit[rows] - size, n) / per_column
        if program.integer is not None:
            column_unit[program.integer] = 0
    return np.exp2(np.round(np.concatenate([column_unit, row_unit])))
