"""Proves terms convex, by the rules of disciplined convex programming."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rulebound.modeling.formulas import Row
from rulebound.modeling.terms import Apply, Symbol, Term, are_equal, linear_form, sole_atom

_SEMIDEFINITE = 1e-12  # A negative eigenvalue this small, beside a unit diagonal, is round-off.


class ConvexityProver:
    """Proves terms convex between `lower` and `upper`, at each of `count` samples of the parameters.

    `position` has the places of the decisions, and `values` gives a term without decisions as `[count]`.
    """

    def __init__(
        self,
        position: Mapping[Symbol, int],
        lower: np.ndarray,
        upper: np.ndarray,
        values: Callable[[Term], np.ndarray],
        count: int,
    ) -> None:
        self._position, self._lower, self._upper = position, lower, upper
        self._evaluate, self._count = values, count

    def is_convex_row(self, row: Row) -> bool:
        return row.term.degree <= 1 or (row.sense != "==" and self.is_convex(row.term))

    def is_convex(self, term: Term) -> bool:
        products: list[Any] = []
        for weights, atom in self._curved_atoms(term, np.ones(self._count)):
            if atom.op == "mul" and atom.degree == 2:
                products.append((weights, *atom.args))
            elif atom.op == "pow" and atom.degree == 2:
                products.append((weights, atom.args[0], atom.args[0]))
            elif not all(self._is_convex_atom(atom, sign) for sign in (1, -1) if (sign * weights > 0).any()):
                return False
        return self._is_semidefinite(products)

    def _curved_atoms(self, term: Term, weights: np.ndarray) -> Iterator[tuple[np.ndarray, Apply]]:
        """The atoms that are not linear, with their factors at each outcome."""
        for atom, weight in term.coefficients.items():
            if not isinstance(atom, Apply) or atom.degree <= 1:
                continue
            if atom.op in ("mul", "div") and not atom.args[1].degree:
                factor = self._values(atom.args[1]) ** (1 if atom.op == "mul" else -1)
                yield from self._curved_atoms(atom.args[0], weights * weight * factor)
            elif atom.op == "mul" and not atom.args[0].degree:
                yield from self._curved_atoms(atom.args[1], weights * weight * self._values(atom.args[0]))
            else:
                yield weights * weight, atom

    def _is_convex_atom(self, atom: Apply, sign: int) -> bool:
        """Whether `sign` times `atom` is convex."""
        first, last = atom.args[0], atom.args[-1]
        if atom.op == "exp":
            return sign > 0 and self.is_convex(first)
        if atom.op in ("log", "sqrt"):
            return sign < 0 and self.is_convex(-first)
        if atom.op == "norm":
            return sign > 0 and all(arg.degree <= 1 for arg in atom.args)
        if atom.op == "pow" and not first.degree:
            return sign > 0 and last.degree <= 1 and bool((self._values(first) > 0).all())
        if atom.op == "pow" and last.is_constant:
            return self._is_convex_power(first, last.constant, sign)
        if atom.op == "div" and last.degree <= 1 and self._is_nonnegative(last):
            if not first.degree:
                return bool((sign * self._values(first) >= 0).all())
            are_squares = all(
                isinstance(part, Apply) and part.op == "pow" and part.degree == 2 and sign * weight > 0
                for part, weight in first.coefficients.items()
            )
            return are_squares and sign * first.constant >= 0  # Quadratic over linear.
        if atom.op == "mul":
            return sign > 0 and (self._is_perspective(first, last) or self._is_perspective(last, first))
        return False

    def _is_convex_power(self, base: Term, exponent: float, sign: int) -> bool:
        if 0 < exponent < 1:
            return sign < 0 and self.is_convex(-base)
        if base.degree > 1:
            is_nonnegative = (_only(base, "norm") or _only(base, "exp")) is not None
            return sign > 0 and exponent > 1 and is_nonnegative and self.is_convex(base)
        is_odd_or_pole = exponent.is_integer() and (exponent < 0 or exponent % 2 == 1)
        return sign > 0 and (not is_odd_or_pole or self._is_nonnegative(base))

    def _is_perspective(self, factor: Term, other: Term) -> bool:
        """Whether the product is `x log x`, or `x log(x / y)` or `y exp(x / y)` with `y >= 0`, for linear x, y."""
        if factor.degree != 1:
            return False
        if logarithm := _only(other, "log"):
            if ratio := _only(logarithm.args[0], "div"):
                above, below = ratio.args
                return are_equal(above, factor) and below.degree <= 1 and self._is_nonnegative(below)
            return are_equal(logarithm.args[0], factor)
        exponential = _only(other, "exp")
        ratio = _only(exponential.args[0], "div") if exponential else None
        if ratio is None:
            return False
        above, below = ratio.args
        return above.degree <= 1 and are_equal(below, factor) and self._is_nonnegative(factor)

    def _is_nonnegative(self, term: Term) -> bool:
        coefficients, offset = linear_form(term)
        least = self._values(offset)
        for symbol, coefficient in coefficients.items():
            weights, j = self._values(coefficient), self._position[symbol]  # type: ignore[index]
            least = least + weights * np.where(weights > 0, self._lower[j], np.where(weights < 0, self._upper[j], 0.0))
        return bool((least >= 0).all())

    def _is_semidefinite(self, products: list[tuple[np.ndarray, Term, Term]]) -> bool:
        if all(are_equal(left, right) and (weights >= 0).all() for weights, left, right in products):
            return True
        places: dict[Any, int] = {}
        cells, entries = [], []
        for weights, *factors in products:
            left, right = (
                [(places.setdefault(s, len(places)), self._values(c)) for s, c in linear_form(factor)[0].items()]
                for factor in factors
            )
            cells += [(i, j) for i, _ in left for j, _ in right]
            entries += [weights * a * b for _, a in left for _, b in right]
        for values in np.unique(np.array(entries), axis=1).T:
            hessian = np.zeros((len(places), len(places)))
            np.add.at(hessian, tuple(np.transpose(cells)), values)
            hessian += hessian.T
            size = np.sqrt(np.abs(np.diag(hessian)))
            if hessian[size == 0].any():
                return False
            size[size == 0] = 1.0
            if np.linalg.eigvalsh(hessian / np.outer(size, size))[0] < -_SEMIDEFINITE * len(size):
                return False
        return True

    def _values(self, term: Term) -> np.ndarray:
        """`[count]`, of a term without decisions."""
        if term.is_constant:
            return np.full(self._count, term.constant)
        return self._evaluate(term)


def _only(term: Term, op: str) -> Apply | None:
    """The atom that `term` is, if it is a plain `op`."""
    atom = sole_atom(term)
    return atom if isinstance(atom, Apply) and atom.op == op else None
