"""Terms as CasADi expressions, for derivatives and compiled evaluation. Importing this module loads CasADi."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import casadi

from rulebound.modeling.terms import Apply, Atom, Term, atoms_of

# The other functions have the same name in CasADi.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "max": lambda *args: functools.reduce(casadi.fmax, args),
    "undefined": lambda value: casadi.logic_not(casadi.fabs(value) < casadi.inf),
    "or_zero": lambda value: casadi.if_else(casadi.fabs(value) < casadi.inf, value, 0),
    "norm": lambda *args: casadi.norm_2(casadi.vertcat(*args)),
}


def to_casadi(terms: Iterable[Term], values: Mapping[Any, Any]) -> Any:
    """A column `SX` of `terms`. `values` gives a scalar `SX` for every symbol, and may replace other atoms too."""
    terms = list(terms)
    known: dict[Atom, Any] = dict(values)

    def lower(term: Term) -> Any:
        parts = [known[atom] if value == 1 else value * known[atom] for atom, value in term.coefficients.items()]
        return functools.reduce(operator.add, parts if parts and not term.constant else [*parts, term.constant])

    atoms = [atom for atom in atoms_of(terms) if isinstance(atom, Apply)]
    needed = {atom for term in terms for atom in term.coefficients}
    for atom in reversed(atoms):
        if atom in needed and atom not in known:
            needed.update(inner for arg in atom.args for inner in arg.coefficients)
    for atom in atoms:
        if atom in needed and atom not in known:
            function = _FUNCTIONS.get(atom.op) or getattr(casadi, atom.op)
            known[atom] = function(*map(lower, atom.args))
    return casadi.vertcat(casadi.SX(0, 1), *map(lower, terms))
