"""Terms of degree two: as a Hessian whose entries may be parameters, or as a sum of squares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound.modeling.linear_program import Places, split_linear
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, are_equal, sum_of, weighted_sum
from rulebound.programs.affine import Affine
from rulebound.programs.program import Hessian

_MOST_FACTORED = 2000  # Atoms in a form that is factorised densely.
_ROUND_OFF = 1e-13  # Of the largest eigenvalue, where the diagonal is one.


class Product(NamedTuple):
    """`factor · left · right`, where the factor has no decisions and the others are linear."""

    factor: Term
    left: Term
    right: Term

    @property
    def is_square(self) -> bool:
        return are_equal(self.left, self.right)


def split_quadratic(term: Term) -> tuple[list[Product], Term]:
    """A term of degree two at most, without maxima, as products and a linear rest."""
    products, rests, stack = [], [], [(term, Term({}, 1.0))]
    while stack:
        whole, factor = stack.pop()
        linear = {atom: weight for atom, weight in whole.coefficients.items() if atom.degree <= 1}
        rests.append(Term(linear, whole.constant) * factor)
        for atom, weight in whole.coefficients.items():
            if not isinstance(atom, Apply) or atom.degree <= 1:
                continue
            (first, last), own = atom.args, factor * weight
            if atom.op == "pow":
                products.append(Product(own, first, first))
            elif not last.degree:
                stack.append((first, own * last if atom.op == "mul" else own / last))
            elif not first.degree:
                stack.append((last, own * first))
            else:
                products.append(Product(own, first, last))
    return products, sum_of(rests)


def expand(
    products: Sequence[Product], position: Mapping[Symbol, int], width: int, places: Places
) -> tuple[Hessian, Affine]:
    """The Hessian of the products' sum, and its slopes `[width]` at zero. Its value there is left out."""
    known: dict[tuple[Atom, Atom], Atom] = {}
    totals: dict[tuple[int, int, Any], float] = defaultdict(float)

    def times(first: Any, second: Any) -> Any:
        """Of two atoms of parameters, where None stands for one."""
        if first is None or second is None:
            return first or second
        if (first, second) not in known:
            known[first, second] = known[second, first] = Apply("mul", (Term({first: 1.0}), Term({second: 1.0})))
        return known[first, second]

    def entries(term: Term) -> list[tuple[int, Any, float]]:
        """Each is a column, or -1 for none; an atom of parameters, or None; and a weight."""
        columns, offset = split_linear(term)
        own = [(position[symbol], *part) for symbol, weight in columns.items() for part in _parts(weight)]  # type: ignore[index]
        return own + [(-1, *part) for part in _parts(offset)]

    for factor, left, right in products:
        on_left = entries(left)
        on_right = on_left if left is right else entries(right)
        for outer, scale in _parts(factor):
            for i, inner, weight in on_left:
                first, size = times(outer, inner), scale * weight
                for j, second, other in on_right:
                    if i >= 0 or j >= 0:
                        totals[i, j, times(first, second)] += size * other
    table = np.array([(i, j, -1 if atom is None else places[atom]) for i, j, atom in totals], np.int64).reshape(-1, 3)
    (rows, columns, features), weights = table.T, np.array(list(totals.values()))
    is_slope = (rows < 0) | (columns < 0)
    slopes = _affine(np.maximum(rows, columns)[is_slope], features[is_slope], weights[is_slope], width)
    rows, columns, features, weights = (values[~is_slope] for values in (rows, columns, features, weights))
    cells, cell = np.unique(np.append(rows * width + columns, columns * width + rows), return_inverse=True)
    curvature = _affine(cell, np.tile(features, 2), np.tile(weights, 2), len(cells))
    return Hessian(rows=cells // width, columns=cells % width, entries=curvature), slopes


def square_roots(products: Sequence[Product]) -> list[Term] | None:
    """Linear terms whose squares sum to the products, if these are a semidefinite form with plain numbers."""
    if not all(product.factor.is_constant for product in products):
        return None
    if all(product.is_square and product.factor.constant > 0 for product in products):
        return [product.left * product.factor.constant**0.5 for product in products]
    places: dict[Any, int] = {}
    sides = [
        [[(places.setdefault(atom, len(places)), weight) for atom, weight in _parts(side)] for side in product[1:]]
        for product in products
    ]
    if len(places) > _MOST_FACTORED:
        return None
    matrix = np.zeros((len(places), len(places)))
    for product, pair in zip(products, sides, strict=True):
        (rows, left), (columns, right) = (zip(*side, strict=True) for side in pair)
        matrix[np.ix_(rows, columns)] += product.factor.constant / 2 * np.outer(left, right)
    matrix += matrix.T
    units = np.sqrt(np.abs(np.diag(matrix)))
    if matrix[units == 0].any():
        return None
    divisors = np.where(units > 0, units, 1.0)
    values, vectors = np.linalg.eigh(matrix / np.outer(divisors, divisors))
    least = _ROUND_OFF * values[-1]
    if values[0] < -least * len(values):
        return None
    atoms = [Term({}, 1.0) if atom is None else Term({atom: 1.0}) for atom in places]
    roots = (vectors[:, values > least] * np.sqrt(values[values > least]) * units[:, None]).T
    return [weighted_sum(root, atoms) for root in roots.tolist()]


def _parts(term: Term | float) -> Iterator[tuple[Any, float]]:
    """Atoms and their weights, with None for the constant."""
    if isinstance(term, Term):
        yield from term.coefficients.items()
    constant = term.constant if isinstance(term, Term) else term
    if constant:
        yield None, constant


def _affine(index: np.ndarray, features: np.ndarray, weights: np.ndarray, size: int) -> Affine:
    moves = features >= 0
    base = np.bincount(index[~moves], weights[~moves], size).astype(float)
    return Affine(base, index[moves], features[moves], weights[moves].astype(float))
