"""`Program`, which is all that a solver sees of a model, and `Instance`, its numbers for one sample."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.bilinear import Bilinear
from rulebound.programs.cones import Cone, touch

if TYPE_CHECKING:
    from rulebound.programs.smooth import Smooth
    from rulebound.programs.table import Table
    from rulebound.programs.tree import Node

# Where a variable or row rests in a basis. At a bound, the value is also the direction in which it may move.
BASIC, AT_LOWER, AT_UPPER, FREE, FIXED = 0, 1, -1, 2, 3

INFINITE = 1e20  # Modelling tools write bounds from this size on for infinity, and HiGHS reads them so.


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

    def levels(self, x: np.ndarray) -> np.ndarray:
        """`[x, A x]`, which the bounds limit."""
        return np.append(x, np.bincount(self.rows, self.entries * x[self.columns], self.shape[0]))

    def forces(self, duals: np.ndarray) -> np.ndarray:
        """`Aᵀ duals`: the part of the objective's gradient that the rows bear."""
        return np.bincount(self.columns, self.entries * duals[self.rows], len(self.cost))


class Vertex(NamedTuple):
    """A simplex method's answer to an `Instance`; its arrays are meaningful only if `status` is OPTIMAL."""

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


class Hessian(NamedTuple):
    """A whole symmetric matrix. A place may be given more than once."""

    rows: np.ndarray
    columns: np.ndarray
    entries: Affine


class Rules(NamedTuple):
    """Further rows over the same variables and parameters, and the tree that says which of them must hold."""

    table: "Table"
    root: "Node"


class Readout(NamedTuple):
    """Linear functions of a solution: `offset`, plus `weights[e] · x[column[e]]` at each `output[e]`."""

    output: np.ndarray
    column: np.ndarray
    weights: Affine
    offset: Affine

    def at(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`[B, outputs]` from `theta` `[B, p]` and `x` `[B, n]`."""
        outputs = self.offset.at(theta)
        if len(self.output):
            np.add.at(outputs.T, self.output, (self.weights.at(theta) * x[:, self.column]).T)
        return outputs


NO_HESSIAN = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)  # Stands in for that of an `Instance`.
NO_READOUT = Readout(np.zeros(0, np.int64), np.zeros(0, np.int64), Affine.of([]), Affine.of([]))


@dataclass(frozen=True)
class Program:
    """An `Instance` for each parameter vector θ.

    Attributes:
        shift: `[n + m]`, moves both bounds of a variable or row.
        sizes: `[n + m]`, how large each variable and row is likely to be, where the model knows; a row's may be zero.
        smooth: functions that are added to the objective and to the rows.
        cones: never together with `smooth`, which has its own.
    """

    rows: np.ndarray
    columns: np.ndarray
    entries: Affine
    lower: np.ndarray
    upper: np.ndarray
    shift: Affine
    cost: Affine
    integer: np.ndarray
    hessian: Hessian | None = None
    sizes: np.ndarray | None = None
    smooth: "Smooth | None" = None
    rules: Rules | None = None
    cones: tuple[Cone, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lower) - len(self.integer), len(self.integer)

    @property
    def is_curved(self) -> bool:
        return self.hessian is not None or self.smooth is not None or bool(self.cones)

    @property
    def hessian_varies(self) -> bool:
        """Whether there is a Hessian that depends on θ."""
        return self.hessian is not None and len(self.hessian.entries.index) > 0

    def at(self, theta: np.ndarray) -> Instance:
        """One sample's numbers, without the smooth functions, the cones and the rules."""
        shift, hessian = self.shift.at(theta), self.hessian
        lower, upper = self.lower + shift, self.upper + shift
        return Instance(
            rows=self.rows,
            columns=self.columns,
            entries=self.entries.at(theta),
            lower=np.where((lower <= -INFINITE) & (upper == np.inf), -np.inf, lower),
            upper=np.where((upper >= INFINITE) & (lower == -np.inf), np.inf, upper),
            cost=self.cost.at(theta),
            integer=self.integer if self.integer.any() else None,
            hessian=hessian and (hessian.rows, hessian.columns, hessian.entries.at(theta)),
        )

    def touching(self, theta: np.ndarray, x: np.ndarray, duals: np.ndarray) -> Instance:
        """`at`, with each cone replaced by what touches it at an answer."""
        instance = self.at(theta)
        rows, hessian = [instance[:3]], [instance.hessian or NO_HESSIAN]
        for cone in self.cones:
            members = cone.members
            if (surface := touch(cone, x[members])) is None:
                instance.lower[members[x[members] == 0]] = instance.upper[members[x[members] == 0]] = 0.0
                continue
            rows.append((np.full(len(members), cone.row), members, surface.normal))
            multiplier = max(-duals[cone.row], 0.0)
            hessian.append((members[surface.rows], members[surface.columns], multiplier * surface.curvature))
        first, second, entries = map(np.concatenate, zip(*rows, strict=True))
        order = np.argsort(first, kind="stable")
        curvature: Any = tuple(map(np.concatenate, zip(*hessian, strict=True)))
        return instance._replace(rows=first[order], columns=second[order], entries=entries[order], hessian=curvature)

    def pull_back(
        self, x: np.ndarray, duals: np.ndarray, bounds: np.ndarray, cost: np.ndarray, total: np.ndarray
    ) -> np.ndarray:
        """Add to `total` `[B, p]` the gradient in θ, given answers and the gradients in their bounds and their cost."""
        self.cost.pull_back(cost, total.shape[1], self.shift.pull_back(bounds, total.shape[1], total))
        if len(self.entries.index):
            self._in_rows.pull_back(total, -bounds[:, x.shape[1] :], x, -duals, cost)
        if self.hessian_varies:
            self._in_hessian.pull_back(total, cost / 2, x, x, cost / 2)
        return total

    @functools.cached_property
    def _in_rows(self) -> Bilinear:
        return Bilinear(self.rows, self.columns, self.entries)

    @functools.cached_property
    def _in_hessian(self) -> Bilinear:
        assert self.hessian is not None
        return Bilinear(*self.hessian, is_symmetric=True)

    def scaled(self, units: np.ndarray, objective: float = 1.0) -> "Program":
        """The same program with each variable and row `[n + m]`, and the objective, measured in the given units."""
        n, hessian = self.shape[1], self.hessian
        if hessian is not None:
            factors = units[hessian.rows] * units[hessian.columns] / objective
            hessian = hessian._replace(entries=hessian.entries.times(factors))
        rules = self.rules
        if rules is not None:
            factors = np.append(units[rules.table.column], np.ones(rules.table.num_rows))
            data, weight = rules.table.data * factors, rules.table.weight * factors[rules.table.slot]
            rules = rules._replace(table=rules.table._replace(data=data, weight=weight))
        return replace(
            self,
            entries=self.entries.times(units[self.columns] / units[n + self.rows]),
            lower=self.lower / units,
            upper=self.upper / units,
            shift=self.shift.times(1 / units),
            cost=self.cost.times(units[:n] / objective),
            hessian=hessian,
            sizes=None if self.sizes is None else self.sizes / units,
            smooth=self.smooth and self.smooth.scaled(units, objective),
            rules=rules,
        )

    def without_objective(self) -> "Program":
        """The program of finding any point."""
        smooth = self.smooth and self.smooth._replace(weights=np.zeros_like(self.smooth.weights))
        hessian = self.hessian and self.hessian._replace(entries=self.hessian.entries.times(0.0))
        return replace(self, cost=self.cost.times(0.0), hessian=hessian, smooth=smooth)
