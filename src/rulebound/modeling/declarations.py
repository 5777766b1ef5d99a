"""What `variable`, `add` and `minimize` take, in a stage and in a projection's model alike."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression, as_expression, as_numbers
from rulebound.modeling.formulas import Comparisons, Formula, Row, conjuncts
from rulebound.modeling.terms import Symbol, Term
from rulebound.modeling.text import format_term, shorten
from rulebound.programs.program import INFINITE


class Domain(NamedTuple):
    """What a scalar decision may be, and where a nonlinear solver starts it (NaN if it has no preference)."""

    lower: float = -np.inf
    upper: float = np.inf
    integer: bool = False
    start: float = np.nan


Domain.__module__ = "rulebound.stored"


class Constraint(NamedTuple):
    """One call of `add`: rows and rules that must all hold, laid out in `shape`."""

    name: str | None
    parts: list[Formula]
    shape: tuple[int, ...]
    prices: np.ndarray | None


Constraint.__module__ = "rulebound.stored"


def read_domains(name: str, declared: Expression, lower: Any, upper: Any, integer: Any, start: Any) -> list[Domain]:
    """For each entry of `declared`. A bound that is an expression is left to the caller, who adds it as rows."""
    fields = []
    for field, value, default in zip(Domain._fields, (lower, upper, integer, start), Domain(), strict=True):
        if value is None or (isinstance(value, Expression) and field in ("lower", "upper")):
            fields.append([default] * declared.size)
        else:
            fields.append(_spread(value, declared.shape, f'{field} of "{name}"').tolist())
    lowers, uppers, *others = fields
    domains = list(map(Domain, map(_as_limit, lowers), map(_as_limit, uppers), *others))
    for symbol, domain in zip(symbols_in([declared]), domains, strict=True):
        if domain.lower > domain.upper or domain.lower == np.inf or domain.upper == -np.inf:
            raise ModelError(f'"{symbol.name}" has no value between lower={domain.lower} and upper={domain.upper}')
    return domains


def read_constraint(given: Any, formula: Formula, name: str | None, soft: Any) -> Constraint:
    """`formula` is what was `given`, as one formula."""
    parts = list(conjuncts(formula))
    shape: tuple[int, ...] = () if isinstance(formula, Row) else (len(parts),)
    if isinstance(given, Comparisons) and given.items.size == len(parts):
        shape = given.items.shape
    if soft is None:
        return Constraint(name, parts, shape, None)
    prices = _spread(soft, shape, "the price of a soft constraint")
    if not np.all((prices > 0) & np.isfinite(prices)) or isinstance(soft, bool):
        raise ModelError(f"soft must be a positive, finite price for each unit of breach, but is {soft!r}")
    if not all(isinstance(part, Row) for part in parts):
        raise ModelError("a rule has no size of breach, so it cannot be soft; only comparisons can")
    return Constraint(name, parts, shape, prices)


def read_cost(cost: Any) -> Term:
    expression = as_expression(cost)
    if expression.size != 1:
        raise ModelError(f"a cost must be a scalar, but has shape {expression.shape}; use .sum()")
    term = expression.terms.item()
    if not np.isfinite([term.constant, *term.coefficients.values()]).all():
        raise ModelError(f"the cost {shorten(format_term(term))} holds NaN or infinity; check its data")
    return term


def symbols_in(declared: Iterable[Expression]) -> list[Symbol]:
    """The symbols of expressions as they were declared, end to end."""
    return [next(iter(term.coefficients)) for expression in declared for term in expression.terms.flat]


def _as_limit(bound: float) -> float:
    return bound if abs(bound) < INFINITE else bound * np.inf


def _spread(value: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """`value` for each element of `shape`, flat."""
    numbers = as_numbers(value, what)
    try:
        return np.broadcast_to(numbers, shape).ravel()
    except ValueError:
        raise ModelError(f"{what} has shape {numbers.shape}, which does not fit {shape}") from None
