"""From a table and its rules to a `Problem`, from a batch to its `Samples`, and from a point back."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.programs.table import Table
from rulebound.programs.tree import Node, conjunction
from rulebound.solvers.discrete.problem import Problem, Samples
from rulebound.solvers.discrete.rule_rows import RuleRows
from rulebound.solvers.discrete.sides import Sides, entry_rows, largest_entries


class Variables(NamedTuple):
    """What is known of a table's variables, in its own units. The first three are as in `Problem`."""

    weight: np.ndarray
    has_slope: np.ndarray
    integer: np.ndarray
    size: np.ndarray  # For strict margins,
    scale: np.ndarray  # and for a variable that has no finite range.


def shaping_slots(table: Table, rules: Node) -> np.ndarray:
    """The places in `table.data` that vary and decide the cells or the matrix. An `Encoding` needs them constant."""
    entries, slots = len(table.column), np.unique(table.slot)
    is_free = np.diff(table.start) == 0
    is_free[list(conjunction([rules]).rows)] = True
    return slots[~np.r_[np.zeros(entries, bool), is_free][slots]]


def fixed_at(table: Table, slots: np.ndarray, values: np.ndarray) -> Table:
    """The table with these values in `slots`, whatever the features are."""
    data, stays = table.data.copy(), ~np.isin(table.slot, slots)
    data[slots] = values
    return table._replace(data=data, slot=table.slot[stays], feature=table.feature[stays], weight=table.weight[stays])


def _power_of_two(values: np.ndarray) -> np.ndarray:
    return np.exp2(np.rint(np.log2(values)))


class Encoding:
    """Variables and rows are scaled by powers of two, so that a value on a threshold comes back exactly."""

    def __init__(self, table: Table, rules: Node, variables: Variables, *, is_l1: bool, rounding: float) -> None:
        root, self._width = conjunction([rules]), len(variables.integer)
        always = np.unique(np.array(root.rows, int))
        self._sides = sides = Sides(table, always, variables.integer, variables.size, rounding)
        self._flags = np.flatnonzero(sides.varies & (sides.length == 0))
        self._singles = always[sides.varies[always] & (sides.length[always] == 1)]
        general = always[sides.length[always] > 1]
        is_switched = self._find_switched(general, root, variables.integer)
        conditions = [Node([row]) for row in always[sides.length[always] == 0].tolist()]
        written = RuleRows(sides, variables.integer, [*root.children, *conditions], self._flags, general[is_switched])
        general, size = general[~is_switched], len(written.cells)

        ends = np.array([end for cells in written.cells for end in cells.ends()]).T
        first_cell = np.cumsum([0, *(len(cells.between) for cells in written.cells)])
        integer = np.pad(variables.integer, (0, size - self._width), constant_values=True)
        self._lower, self._upper = ends[0, first_cell[:-1]], ends[1, first_cell[1:] - 1]
        width = (self._upper - self._lower)[: self._width]
        unit = np.where((width > 0) & (width < np.inf), np.minimum(width, 1e6 * variables.scale), variables.scale)
        self.unit = np.where(integer, 1.0, _power_of_two(np.pad(unit, (0, size - self._width), constant_values=1.0)))

        rule_rows, on_steps, highs = written.matrices()
        on_variables = sparse.vstack([sides.matrix[general], rule_rows], format="csr")
        on_variables.resize((on_variables.shape[0], size))
        on_variables.data *= self.unit[on_variables.indices]
        on_steps = sparse.vstack([sparse.csr_array((len(general), on_steps.shape[1])), on_steps], format="csr")
        row_unit = _power_of_two(largest_entries(on_variables))
        for matrix in (on_variables, on_steps):
            matrix.data /= row_unit[entry_rows(matrix)]
        self._moving = np.flatnonzero(sides.varies[general])
        self._varying, self._row_unit = np.r_[general[self._moving], self._singles, self._flags], row_unit[self._moving]
        moved = np.r_[sides.matrix[self._singles].indices, self._width + np.arange(len(self._flags))]
        cell_unit = np.repeat(self.unit, np.diff(first_cell))
        self.problem = Problem(
            weight=np.pad(variables.weight, (0, size - self._width)) * self.unit ** (1 if is_l1 else 2),
            is_l1=is_l1,
            integer=integer,
            first_cell=first_cell,
            cell_low=ends[0] / cell_unit,
            cell_high=ends[1] / cell_unit,
            is_open=ends[2:] > 0,
            on_variables=on_variables,
            on_steps=on_steps,
            low=np.r_[sides.low[general], np.full(len(highs), -np.inf)] / row_unit,
            high=np.r_[sides.high[general], highs] / row_unit,
            row_varies=np.isin(np.arange(len(row_unit)), self._moving),
            bounds_vary=np.isin(np.arange(size), moved),
            has_slope=np.pad(variables.has_slope, (0, size - self._width)),
        )
        self._constants = self._lower / self.unit, self._upper / self.unit, self.problem.low, self.problem.high

    def _find_switched(self, general: np.ndarray, root: Node, integer: np.ndarray) -> np.ndarray:
        """The rows that tie a continuous variable to a binary, if that variable is in no other kind of row."""
        sides, matrix = self._sides, self._sides.matrix[general]
        is_binary, rows = integer & (sides.lower == 0) & (sides.upper == 1), entry_rows(matrix)
        binaries, wholes = (np.bincount(rows, kind[matrix.indices], len(general)) for kind in (is_binary, integer))
        is_pair = (sides.length[general] == 2) & (binaries == 1) & (wholes == 1) & ~sides.varies[general]
        if not is_pair.any():
            return is_pair
        is_other = sides.length > 1
        is_other[general[is_pair]] = False
        is_linked = (np.bincount(sides.matrix[is_other].indices, minlength=len(integer)) > 0) & ~integer
        return is_pair & (np.bincount(rows, is_linked[matrix.indices], len(general)) == 0)

    def samples(
        self,
        targets: np.ndarray,
        slopes: np.ndarray,
        constants: np.ndarray,
        features: np.ndarray,
        noise: np.ndarray | None = None,
    ) -> Samples:
        """`targets` and `slopes` `[B, k]` are for the first k variables. `noise` is as for `Sides.at`."""
        count, size = len(features), len(self.unit)
        lower, upper, low, high = (np.repeat(part[None], count, axis=0) for part in self._constants)
        if len(self._varying):
            places = np.cumsum([len(self._moving), len(self._singles)])
            rows, singles, flags = np.split(np.array(self._sides.at(self._varying, features, noise)), places, axis=2)
            low[:, self._moving], high[:, self._moving] = rows / self._row_unit
            lower[:], upper[:] = self._lower, self._upper
            self._sides.tighten(lower, upper, self._singles, *singles)
            own = slice(self._width, self._width + len(self._flags))
            upper[:, own] = np.minimum(upper[:, own], self._sides.holds_when_empty(self._flags, *flags))
            lower, upper = lower / self.unit, upper / self.unit
        target, slope = np.zeros((2, count, size))
        target[:, : targets.shape[1]] = targets / self.unit[: targets.shape[1]]
        slope[:, : slopes.shape[1]] = slopes * self.unit[: slopes.shape[1]]
        return Samples(lower, upper, low, high, target, slope, constants)

    def restore(self, values: np.ndarray) -> np.ndarray:
        """The table's variables, in its units."""
        return np.add((values * self.unit)[..., : self._width], 0.0, order="C")
