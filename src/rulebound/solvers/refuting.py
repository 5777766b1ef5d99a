"""Farkas certificates: sums of rows that no point within the bounds can meet.

One comes from the duals of the program that makes the worst breach least, in about the time of one solve. It is then
checked by plain arithmetic, so it stands whichever solver found it.
"""

from typing import NamedTuple

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.program import Hessian, Program
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.choose import choose
from rulebound.solvers.task import Task

_STIFF = 2.0**-5  # An equality gives way by this share of what a limit does, since a limit is likelier to be at fault.
_MARGIN = 1e-7  # Of a certificate's terms. What misses by less is left to the solvers.
_ROUND_OFF, _REACH = 1e-10, 1e8  # What is left of the sum's largest term; it must not count within so many units.
_NO_WEIGHT = 1e-9  # Of the largest weight.


class Certificate(NamedTuple):
    """Which rows are in the sum, and for each variable the bound that takes part: −1, 1, or 0 for none."""

    rows: np.ndarray
    sides: np.ndarray


class Refuter:
    """For the linear rows and the bounds of `program`, which should be scaled. Its other parts are left out.

    The sum is usually one from which no row can be dropped. It comes from an elastic program: each finite side of a
    row becomes `±row − give · t <= ±side`, and `t²` is minimised.
    """

    def __init__(self, program: Program, nominal: np.ndarray) -> None:
        (m, n), lower, upper = program.shape, program.lower, program.upper
        halves = [(sign, np.flatnonzero(sign * bound[n:] < np.inf)) for sign, bound in ((1.0, upper), (-1.0, lower))]
        self._sources, self._height = np.concatenate([rows for _, rows in halves]), m
        rows, columns, entries, shifts, count = [], [], [], [], 0
        for sign, chosen in halves:
            places = np.full(m, -1)
            places[chosen] = np.arange(len(chosen))
            is_kept = places[program.rows] >= 0
            rows.append(count + places[program.rows[is_kept]])
            columns.append(program.columns[is_kept])
            entries.append(
                program.entries.scatter(np.where(is_kept, is_kept.cumsum() - 1, -1), is_kept.sum()).times(sign)
            )
            shifts.append(program.shift.scatter(np.append(np.full(n, -1), places), len(chosen)).times(sign))
            count += len(chosen)
        give = np.where(lower[n + self._sources] == upper[n + self._sources], _STIFF, 1.0)
        all_rows = np.concatenate([*rows, np.arange(count)])
        order = np.argsort(all_rows, kind="stable")
        self._elastic = Program(
            rows=all_rows[order],
            columns=np.concatenate([*columns, np.full(count, n)]).astype(np.int64)[order],
            entries=Affine.stack([*entries, Affine.of(-give)]).scatter(np.argsort(order), len(order)),
            lower=np.concatenate([lower[:n], np.full(1 + count, -np.inf)]),
            upper=np.concatenate([upper[:n], [np.inf], upper[n + halves[0][1]], -lower[n + halves[1][1]]]),
            shift=Affine.stack([program.shift.scatter(np.append(np.arange(n), np.full(m, -1)), n + 1), *shifts]),
            cost=Affine.of(np.zeros(n + 1)),
            integer=np.zeros(n + 1, bool),
            hessian=Hessian(np.array([n]), np.array([n]), Affine.of([1.0])),
            sizes=np.append(np.ones(n + 1), np.zeros(count)),
        )
        self._solver = next(choose(self._elastic))(Task(self._elastic, nominal), {})

    def refute(self, theta: np.ndarray, shares: np.ndarray) -> list[Certificate | None]:
        """For each sample. A certificate holds even if each parameter is off by the sample's share `[B]` of itself."""
        found = self._solver.solve(theta).in_units(self._solver.task.scaling)
        return [
            self._verified(theta[b], found.x[b], found.duals[b], shares[b]) if status == OPTIMAL else None
            for b, status in enumerate(found.status)
        ]

    def refute_by_simplex(self, theta: np.ndarray) -> Certificate | None:
        """For one sample. It is slower, but ends at a vertex even where several conflicts are equally bad."""
        from rulebound.solvers.libraries.highs import Highs

        instance, n = self._elastic.at(theta), self._elastic.shape[1] - 1
        instance.lower[n], instance.cost[n] = 0.0, 1.0
        found = Highs().solve(instance._replace(hessian=None))
        return self._verified(theta, found.x, found.duals, 0.0) if found.status == OPTIMAL else None

    def _verified(self, theta: np.ndarray, x: np.ndarray, duals: np.ndarray, share: float) -> Certificate | None:
        """The sum that `duals` weigh, if its least value over the bounds is above its side by more than any error."""
        rows, columns, entries, lower, upper, *_ = self._elastic.at(theta)
        n, shift = len(x) - 1, self._elastic.shift
        weights = np.where(upper[n + 1 :] < np.inf, np.maximum(-duals, 0.0), 0.0)
        if not weights.any():
            return None
        products = entries * weights[rows] * (columns < n)
        forces = np.bincount(columns, products, n + 1)[:n]
        sides = -np.sign(forces) * (np.abs(forces) > _ROUND_OFF * np.abs(products).max())
        ends = forces[sides != 0] * np.where(sides > 0, upper[:n], lower[:n])[sides != 0]
        if not np.isfinite(ends).all():
            return None
        limits = weights[weights > 0] * upper[n + 1 :][weights > 0]
        multipliers = np.concatenate([np.abs(forces * sides), [0.0], weights])
        moving = multipliers[shift.index] @ np.abs(shift.slope * theta[shift.parameter])
        terms = np.abs(ends).sum() + np.abs(limits).sum() + moving
        sizes = np.abs(products) @ np.maximum(np.abs(x), 1.0)[columns]
        doubt = _MARGIN * (terms + sizes) + _REACH * np.abs(forces[sides == 0]).sum()
        entries_vary = len(self._elastic.entries.index) > 0
        doubt += 2 * share * (terms + sizes if entries_vary else terms)
        if not ends.sum() - limits.sum() > doubt:
            return None
        is_used = np.bincount(self._sources, weights, self._height) > _NO_WEIGHT * weights.max()
        return Certificate(is_used, sides * (np.abs(forces) > _NO_WEIGHT * np.abs(products).max()))
