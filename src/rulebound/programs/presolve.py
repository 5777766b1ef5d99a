"""Shrinks a family of linear programs once, in ways that hold for every member, and maps answers back.

A variable is eliminated through an equality that implies its bounds, rows that the variables' bounds imply are dropped,
and a variable left in no row is set to its cheaper bound. Only data that no parameter touches take part.
"""

from typing import NamedTuple

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.programs.recovery import Recovery

_MAX_FILL = 200  # New entries that one elimination may create.
_MIN_PIVOT = 1e-3  # Relative to its row; a smaller one would amplify round-off.
_CANCELLED = 1e-13  # A difference this small, relative to its terms, is an exact zero.


class Reduction(NamedTuple):
    """A smaller family, the constant that its cost lacks, and how to recover the first one's solution and duals."""

    family: Program
    constant: float
    primal: Recovery
    dual: Recovery


# An equation that gives one unknown: `Σ coefficients[k] · unknown[k] = right`.
_Equation = tuple[int, dict[int, float], float]


class _Presolver:
    def __init__(self, family: Program) -> None:
        m, n = family.shape
        self.family, self.n = family, n
        self.lower, self.upper, self.cost = family.lower.copy(), family.upper.copy(), family.cost.base.copy()
        self.sizes: list[float] = [1.0] * n if family.sizes is None else family.sizes.tolist()
        self.constant, self.has_integers = 0.0, bool(family.integer.any())
        self.rows: dict[int, dict[int, float]] = {i: {} for i in range(m)}
        self.columns: dict[int, set[int]] = {j: set() for j in range(n)}
        for i, j, value in zip(family.rows.tolist(), family.columns.tolist(), family.entries.base, strict=True):
            self.rows[i][j] = value
            self.columns[j].add(i)
        self.moving = np.zeros(n + m, bool)
        varying = family.entries.index
        for index in (family.shift.index, family.cost.index, family.columns[varying], n + family.rows[varying]):
            self.moving[index] = True
        self.varying = set(zip(family.rows[varying].tolist(), family.columns[varying].tolist(), strict=True))
        self.primal: list[_Equation] = []
        self.dual: list[_Equation] = []

    def pivot_row(self, j: int) -> int | None:
        """The shortest constant equality through which variable `j` can be eliminated."""
        usable = [
            (len(self.rows[i]), i)
            for i in self.columns[j]
            if self.lower[self.n + i] == self.upper[self.n + i]
            and not self.moving[self.n + i]
            and (len(self.rows[i]) - 1) * (len(self.columns[j]) - 1) <= _MAX_FILL
            and len(self.rows[i]) <= _MAX_FILL
            and self.rows[i][j] != 0
            and abs(self.rows[i][j]) * self.sizes[j] >= _MIN_PIVOT * self.largest_term(i)
            and self.is_free(i, j)
        ]
        return min(usable)[1] if usable else None

    def largest_term(self, i: int) -> float:
        return max([abs(value) * self.sizes[j] for j, value in self.rows[i].items()])

    def is_free(self, i: int, j: int) -> bool:
        """Whether the equality `i`, with the other variables' bounds, keeps variable `j` within its own."""
        if np.isinf(self.lower[j]) and np.isinf(self.upper[j]):
            return True
        if self.has_integers:  # A variable that a rule turns off must be exactly on its bound.
            return False
        ends = [(self.lower[self.n + i] - rest) / self.rows[i][j] for rest in self.activity(i, without=j)]
        return min(ends) >= self.lower[j] and max(ends) <= self.upper[j]

    def activity(self, i: int, without: int = -1) -> tuple[float, float]:
        """The least and the most that a row's terms can add up to."""
        terms = [(j, a) for j, a in self.rows[i].items() if j != without]
        if any(self.moving[j] for j, _ in terms):
            return -np.inf, np.inf
        ends = [(a * self.lower[j], a * self.upper[j]) for j, a in terms if a]
        return sum(map(min, ends)), sum(map(max, ends))

    def eliminate(self, pivot: int, j: int) -> None:
        row, right = self.rows[pivot], self.lower[self.n + pivot]
        self.primal.append((j, row, right))
        self.dual.append((pivot, {i: self.rows[i][j] for i in self.columns[j]}, self.cost[j]))
        self.drop(pivot)
        for i in sorted(self.columns.pop(j)):
            factor = self.rows[i].pop(j) / row[j]
            self.lower[self.n + i] -= factor * right
            self.upper[self.n + i] -= factor * right
            for k in row.keys() - {j}:
                self.rows[i][k] = _difference(self.rows[i].get(k, 0.0), factor * row[k])
                self.columns[k].add(i)
                if self.rows[i][k] == 0 and (i, k) not in self.varying:
                    del self.rows[i][k]
                    self.columns[k].remove(i)
        factor = self.cost[j] / row[j]
        self.constant += factor * right
        for k, value in row.items():
            self.cost[k] = _difference(self.cost[k], factor * value)

    def is_implied(self, i: int) -> bool:
        least, most = self.activity(i)
        return not self.moving[self.n + i] and least >= self.lower[self.n + i] and most <= self.upper[self.n + i]

    def settle(self, j: int) -> None:
        """Remove a variable that is in no row, unless its cost falls without limit."""
        cost = self.cost[j]
        value = self.lower[j] if cost > 0 else self.upper[j] if cost < 0 else np.clip(0.0, self.lower[j], self.upper[j])
        if np.isfinite(value) and self.lower[j] <= self.upper[j]:
            self.primal.append((j, {j: 1.0}, value))
            self.constant += cost * value
            del self.columns[j]

    def drop(self, i: int) -> None:
        for j in self.rows.pop(i):
            self.columns[j].remove(i)

    def result(self) -> Reduction:
        family, (m, n) = self.family, self.family.shape
        rows, columns = np.array(list(self.rows), int), np.array(list(self.columns), int)
        kept = np.concatenate([columns, n + rows])
        places = np.full(n + m, -1)
        places[kept] = np.arange(len(kept))
        cells = {(i, j): value for i, row in self.rows.items() for j, value in row.items()}
        entry = {cell: e for e, cell in enumerate(cells)}
        varying = family.entries.index
        moved = [entry[cell] for cell in zip(family.rows[varying], family.columns[varying], strict=True)]
        cell_rows, cell_columns = np.array(list(cells), int).reshape(-1, 2).T
        reduced = Program(
            rows=places[n + cell_rows] - len(columns),
            columns=places[cell_columns],
            entries=Affine(np.array(list(cells.values()), float), np.array(moved, np.int64), *family.entries[2:]),
            lower=self.lower[kept],
            upper=self.upper[kept],
            shift=family.shift.scatter(places, len(kept)),
            cost=family.cost._replace(base=self.cost).scatter(places[:n], len(columns)),
            integer=family.integer[columns],
            sizes=None if family.sizes is None else family.sizes[kept],
        )
        return Reduction(reduced, self.constant, _recovery(self.primal, columns, n), _recovery(self.dual, rows, m))


def _difference(left: float, right: float) -> float:
    return 0.0 if abs(left - right) <= _CANCELLED * abs(left) else left - right


def _recovery(equations: list[_Equation], kept: np.ndarray, size: int) -> Recovery:
    """Solve the equations, last first, for their unknowns in terms of the kept ones. Any other unknown is zero."""
    known = {index: {place: 1.0} for place, index in enumerate(kept.tolist())}
    offset = np.zeros(size)
    for unknown, coefficients, right in reversed(equations):
        weights: dict[int, float] = {}
        offset[unknown] = right / coefficients[unknown]
        for other in coefficients.keys() - {unknown}:
            factor = coefficients[other] / coefficients[unknown]
            offset[unknown] -= factor * offset[other]
            for place, weight in known.get(other, {}).items():
                weights[place] = weights.get(place, 0.0) - factor * weight
        known[unknown] = weights
    return Recovery([known.get(index, {}) for index in range(size)], offset, len(kept))


def presolve(family: Program, protected: int, *, reduce: bool = True) -> Reduction:
    """Reduce `family`, leaving its first `protected` variables in their places. `reduce=False` changes nothing."""
    presolver, n = _Presolver(family), family.shape[1]
    if reduce:
        unbounded = np.isinf(family.lower[:n]) & np.isinf(family.upper[:n])
        plain = (protected + np.flatnonzero((~family.integer & ~presolver.moving[:n])[protected:])).tolist()
        for j in sorted(plain, key=lambda j: not unbounded[j]):
            if (pivot := presolver.pivot_row(j)) is not None:
                presolver.eliminate(pivot, j)
        for i in [i for i in presolver.rows if presolver.is_implied(i)]:
            presolver.drop(i)
        for j in plain:
            if presolver.columns.get(j) == set():
                presolver.settle(j)
    return presolver.result()
