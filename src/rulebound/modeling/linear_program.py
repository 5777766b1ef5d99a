"""The linear rows and cost of a `Form` as a `Program`, whose parameters are symbols and functions of them."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from rulebound.modeling.form import Form
from rulebound.modeling.terms import Apply, Atom, Term, has_functions, linear_form
from rulebound.programs.affine import Affine
from rulebound.programs.program import Program

_DEGREE = operator.attrgetter("degree")


class Places(dict[Atom, int]):
    """Where each atom without decisions lies in θ. It begins with `symbols`, and gains functions as they turn up."""

    def __init__(self, symbols: Sequence[Atom]) -> None:
        super().__init__((symbol, place) for place, symbol in enumerate(symbols))

    def __missing__(self, atom: Atom) -> int:
        return self.setdefault(atom, len(self))

    def affine(self, terms: Sequence[Term | float]) -> Affine:
        base, index, parameter, slope = [], [], list[int](), list[float]()
        for i, term in enumerate(terms):
            if isinstance(term, Term):
                index += [i] * len(term.coefficients)
                parameter += map(self.__getitem__, term.coefficients)
                slope += term.coefficients.values()
            base.append(term.constant if isinstance(term, Term) else term)
        return Affine(np.array(base, float), np.array(index, np.int64), np.array(parameter, np.int64), np.array(slope))


def split_linear(term: Term) -> tuple[dict[Atom, Term] | dict[Atom, float], Term]:
    """As `linear_form`, but where all coefficients are plain numbers they stay so."""
    if has_functions(term) and any([isinstance(atom, Apply) and atom.degree for atom in term.coefficients]):
        return linear_form(term)
    degrees = list(map(_DEGREE, term.coefficients))
    if all(degrees):
        return term.coefficients, Term({}, term.constant)
    own = dict(itertools.compress(term.coefficients.items(), degrees))
    offset = term.coefficients.copy()
    for atom in own:
        del offset[atom]
    return own, Term(offset, term.constant)


def linear_program(form: Form, places: Places) -> tuple[Program, Term]:
    """The program without the form's rules, and the part of the cost that no decision affects."""
    n, position = len(form.columns), form.position.__getitem__
    lower, upper = np.where(form.integer, [np.ceil(form.lower), np.floor(form.upper)], [form.lower, form.upper])
    entries, columns, widths = list[Term | float](), list[int](), list[int]()
    limits: list[Term | float] = [0.0] * n  # The variables' bounds come first, and no parameter moves them.
    for row in form.rows:
        coefficients, offset = split_linear(row.term)
        columns += map(position, coefficients)  # type: ignore[arg-type]
        entries += coefficients.values()
        widths.append(len(coefficients))
        limits.append(offset)
    coefficients, offset = split_linear(form.cost)
    cost_columns = np.array([*map(position, coefficients)], np.int64)  # type: ignore[arg-type]
    is_equality = np.array([row.sense == "==" for row in form.rows], bool)
    right = places.affine(limits).times(-1.0)
    right.base[:] += 0.0  # No limit is minus zero.
    program = Program(
        rows=np.repeat(np.arange(len(widths)), np.array(widths, np.int64)),
        columns=np.array(columns, np.int64),
        entries=places.affine(entries),
        lower=np.concatenate([lower, np.where(is_equality, right.base[n:], -np.inf)]),
        upper=np.concatenate([upper, right.base[n:]]),
        shift=right._replace(base=np.zeros_like(right.base)),
        cost=places.affine(list(coefficients.values())).scatter(cost_columns, n),
        integer=form.integer,
    )
    return program, offset
