"""A model's formulas as the plain arrays that the check reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.structs import Flag
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.recipe import Recipe, write_recipe
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, has_functions

AT_MOST, BELOW, EQUAL = range(3)
_SENSES = {"<=": AT_MOST, "<": BELOW, "==": EQUAL}


class Checklist(NamedTuple):
    """A model as plain arrays. Its items are the rows, and then the "at least" nodes, each after its children."""

    recipe: Recipe  # Its results are the rows, less their products. The decisions have the first registers.
    sense: np.ndarray
    is_nonlinear: np.ndarray
    may_vanish: np.ndarray  # Whether all of a row's coefficients are parameters.
    product_start: np.ndarray  # Row r also has the products product_start[r]:product_start[r + 1],
    factors: np.ndarray  # [products, 2], each of a parameter and a decision,
    product_weight: np.ndarray
    need: np.ndarray  # Node v needs need[v] of the items child[child_start[v]:child_start[v + 1]].
    child_start: np.ndarray
    child: np.ndarray
    roots: np.ndarray  # The item of each formula.
    lower: np.ndarray
    upper: np.ndarray
    whole: np.ndarray  # The decisions that are whole numbers.
    has_nonlinear: bool
    has_functions: Flag  # Whether the recipe may have operations.


def write_checklist(
    places: dict[Atom, int],
    num_given: int,
    formulas: Sequence[Formula],
    lower: np.ndarray,
    upper: np.ndarray,
    integer: np.ndarray,
) -> Checklist:
    """`places` has the register of each decision and parameter, of which there are `num_given`."""
    rows: list[Row] = []
    counts: list[int] = []
    children: list[list[int]] = []

    def item(formula: Formula) -> int:
        """A row's number, or the complement of a node's."""
        if isinstance(formula, Row):
            rows.append(formula)
            return len(rows) - 1
        assert isinstance(formula, AtLeast)
        members = [item(child) for child in formula.children]
        if formula.count == len(members) == 1:
            return members[0]
        children.append(members)
        counts.append(formula.count)
        return ~(len(counts) - 1)

    def numbers(items: list[int]) -> np.ndarray:
        array = np.array(items, np.int64)
        return np.where(array < 0, len(rows) + ~array, array)

    roots = list(map(item, map(Resolver(), formulas)))
    terms = [row.term for row in rows]
    products: list[tuple[int, int, int, float]] = []
    is_nonlinear, may_vanish = np.zeros((2, len(rows)), bool)
    for r in [r for r, term in enumerate(terms) if has_functions(term)]:
        is_nonlinear[r] = terms[r].degree > 1
        terms[r], own = _split_products(terms[r])
        products += [(r, places[parameter], places[decision], weight) for parameter, decision, weight in own]
        may_vanish[r] = rows[r].term.degree == 1 and not any(map(_has_own_coefficient, terms[r].coefficients))
    table = np.array(sorted(products, key=lambda product: product[0]), np.float64).reshape(-1, 4)
    recipe = write_recipe(places, num_given, terms)[0]
    return Checklist(
        recipe=recipe,
        sense=np.array([_SENSES[row.sense] for row in rows], np.int8),
        is_nonlinear=is_nonlinear,
        may_vanish=may_vanish,
        product_start=table[:, 0].searchsorted(np.arange(len(rows) + 1)),
        factors=table[:, 1:3].astype(np.uint32, order="C"),
        product_weight=table[:, 3].copy(),
        need=np.array(counts, np.int64),
        child_start=np.cumsum([0, *map(len, children)], dtype=np.int64),
        child=numbers([member for members in children for member in members]),
        roots=numbers(roots),
        lower=np.array(lower, np.float64),
        upper=np.array(upper, np.float64),
        whole=np.flatnonzero(integer),
        has_nonlinear=bool(is_nonlinear.any()),
        has_functions=Flag(len(recipe.operation) > 0),
    )


def _split_products(term: Term) -> tuple[Term, list[tuple[Atom, Atom, float]]]:
    """Take out each product of one parameter and one decision, which vectors can do."""
    rest, products = {}, []
    for atom, weight in term.coefficients.items():
        factors = _symbol_factors(atom)
        if factors:
            (parameter, left), (decision, right) = factors[::-1] if factors[0][0].degree else factors
            products.append((parameter, decision, weight * left * right))
        else:
            rest[atom] = weight
    return Term(rest, term.constant), products


def _symbol_factors(atom: Atom) -> list[tuple[Atom, float]]:
    """The two symbols, with their weights, if `atom` is a parameter times a decision; otherwise none."""
    if not (isinstance(atom, Apply) and atom.op == "mul" and atom.degree == 1):
        return []
    left, right = atom.args
    factors = [*left.coefficients.items(), *right.coefficients.items()]
    if left.constant or right.constant or len(factors) != 2:
        return []
    return factors if all(type(symbol) is Symbol for symbol, _ in factors) else []


def _has_own_coefficient(atom: Atom) -> bool:
    return atom.degree > 0 and not (isinstance(atom, Apply) and atom.op == "mul")
