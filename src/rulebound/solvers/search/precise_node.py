"""The dual active-set method of Goldfarb and Idnani in decimal arithmetic, with digits enough for any scaling."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

DIGITS = 120
ZERO = Decimal(0)
# The data came in float64. A row holds within their rounding, and rows that cancel to within it are dependent.
_DATA_ROUNDING = Decimal("1e-15")
_CANCELLED = Decimal("1e-14")
_NOISE = Decimal("1e-70")  # Of this arithmetic.


class OutOfWork(Exception):
    """The budget is spent."""


class Budget:
    """Counts multiplications, which unlike time are the same on every run."""

    def __init__(self, work: int) -> None:
        self.left = work

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise OutOfWork


class Piece(NamedTuple):
    """`Σ weight · u[column] − side`."""

    weights: dict[int, Decimal]
    side: Decimal

    def at(self, point: Any) -> Decimal:
        return sum((weight * point[column] for column, weight in self.weights.items()), -self.side)


class Inequality(NamedTuple):
    """`linear + Σ max(pieces) <= 0`, which stands for `row` of a table, or for none if that is negative."""

    linear: Piece
    maxima: list[list[Piece]]
    row: int

    def tangent(self, point: Any) -> Piece:
        weights, side = self.linear
        for pieces in self.maxima:
            highest = max(pieces, key=lambda piece: piece.at(point))
            weights = weights | {i: weights.get(i, ZERO) + weight for i, weight in highest.weights.items()}
            side += highest.side
        return Piece(weights, side)

    def excess(self, point: Any) -> Decimal:
        """The squared distance to the tangent, or zero if the row holds."""
        tangent = self.tangent(point)
        off = tangent.at(point)
        if off <= 0:
            return ZERO
        terms = sum((abs(weight * point[i]) for i, weight in tangent.weights.items()), abs(tangent.side))
        squares = sum((weight * weight for weight in tangent.weights.values()), ZERO)
        if not squares:
            return Decimal("inf")
        return off * off / squares if off > _DATA_ROUNDING * terms and off * off > _NOISE**2 * squares else ZERO


class _Active(NamedTuple):
    """An active row, with its step of the Gram-Schmidt process: `normal = rest + Σ along[j] · rest of row j`."""

    row: int
    normal: np.ndarray
    rest: np.ndarray
    squares: Decimal
    along: list[Decimal]


class PreciseNode:
    """The nearest point to `target` under the rows mended so far."""

    def __init__(self, target: np.ndarray, budget: Budget) -> None:
        self.target, self.point, self._budget = target, target, budget
        self.active: list[_Active] = []
        self._multipliers: list[Decimal] = []

    def copy(self) -> "PreciseNode":
        other = PreciseNode(self.target, self._budget)
        other.point, other.active, other._multipliers = self.point, list(self.active), list(self._multipliers)
        return other

    @property
    def squared_distance(self) -> Decimal:
        move = self.point - self.target
        return move @ move

    def excesses(self, rows: Iterable[Inequality]) -> list[Decimal]:
        rows = list(rows)
        self._budget.spend(sum(10 + len(row.linear.weights) + 20 * sum(map(len, row.maxima)) for row in rows))
        return [row.excess(self.point) for row in rows]

    def solve(self, rows: list[Inequality], cutoff: Decimal) -> bool:
        """Mend broken rows. Returns whether they leave a point whose squared distance is below `cutoff`."""
        while self.squared_distance < cutoff:
            excesses = self.excesses(rows)
            if not any(excesses):
                return True
            if not self._enter(rows[excesses.index(max(excesses))]):
                break
        return False

    def _enter(self, row: Inequality) -> bool:
        tangent, normal, multiplier = row.tangent(self.point), np.full(len(self.point), ZERO), ZERO
        normal[list(tangent.weights)] = list(tangent.weights.values())
        while True:
            entering = self._split(row.row, normal)
            rates = self._rates(entering.along)
            is_dependent = self._is_dependent(entering, rates)
            steps = [
                (own / rate, j) for j, (own, rate) in enumerate(zip(self._multipliers, rates, strict=True)) if rate > 0
            ]
            if not is_dependent:
                steps.append((tangent.at(self.point) / entering.squares, -1))
            if not steps:
                return False
            step, leaving = min(steps)
            if not is_dependent:
                self.point = self.point - step * entering.rest
            self._multipliers = [own - step * rate for own, rate in zip(self._multipliers, rates, strict=True)]
            multiplier += step
            if leaving < 0:
                self.active.append(entering)
                self._multipliers.append(multiplier)
                return True
            self._drop(leaving)

    def _split(self, row: int, normal: np.ndarray) -> _Active:
        used = np.flatnonzero(normal)
        along = [normal[used] @ other.rest[used] / other.squares for other in self.active] if len(used) else []
        rest = normal
        for share, other in zip(along, self.active, strict=False):
            if share:
                rest = rest - share * other.rest
        self._budget.spend(len(used) * len(along) + len(normal) * (2 + sum(map(bool, along))))
        return _Active(row=row, normal=normal, rest=rest, squares=rest @ rest, along=along or [ZERO] * len(self.active))

    def _rates(self, along: list[Decimal]) -> list[Decimal]:
        """A vector's coordinates in the active normals. Those that are only noise become zero."""
        rates = list(along)
        for j in reversed(range(len(rates))):
            for earlier, share in enumerate(self.active[j].along if rates[j] else ()):
                rates[earlier] -= share * rates[j]
        self._budget.spend(len(rates) ** 2 // 2)
        noise = _NOISE * max(map(abs, rates), default=ZERO)
        return [rate if abs(rate) > noise else ZERO for rate in rates]

    def _is_dependent(self, entering: _Active, rates: list[Decimal]) -> bool:
        squares = entering.normal @ entering.normal
        if entering.squares <= _NOISE * squares:
            return True
        if entering.squares > _CANCELLED * squares:
            return False
        parts = (abs(rate * other.normal) for rate, other in zip(rates, self.active, strict=True) if rate)
        terms: Any = sum(parts, abs(entering.normal))
        return bool((abs(entering.rest) <= _CANCELLED * terms).all())

    def _drop(self, position: int) -> None:
        later, self.active = self.active[position + 1 :], self.active[:position]
        del self._multipliers[position]
        for other in later:
            self.active.append(self._split(other.row, other.normal))
