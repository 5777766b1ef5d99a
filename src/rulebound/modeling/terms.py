"""Scalar terms: a constant plus a weighted sum of atoms, where an atom is a symbol or a function of terms.

Linear rows, by far the most common, are thus plain dictionaries, and the structure of the others stays visible.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError

_LONG = 16  # A term with more atoms is added in one call, where it can be.
_REMEMBERED_STEPS = 12  # Of a `DataTerm`. Longer chains would hold on to memory, and overflow the stack of `pickle`.

# What each function does to numbers. `max` and `norm` take any number of arguments.
FUNCTIONS: dict[str, Callable[..., float]] = {
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": lambda *values: max(values),
    "norm": math.hypot,
    "undefined": lambda value: float(not math.isfinite(value)),
    "or_zero": lambda value: value if math.isfinite(value) else 0.0,
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan")},
}


class Symbol:
    """One scalar unknown: a decision, or a parameter that is known before each solve.

    `owner` is a token of the model that declared it, and `index` is its position there, as that model counts.
    """

    __module__ = "rulebound.stored"
    __slots__ = ("degree", "index", "name", "owner")

    def __init__(self, name: str, owner: object, index: int, *, decision: bool) -> None:
        self.name, self.owner, self.index = name, owner, index
        self.degree: float = int(decision)


class Apply:
    """One of `FUNCTIONS`, applied to terms. A `max` has the degree of its pieces, so 1 if they are linear."""

    __module__ = "rulebound.stored"
    __slots__ = ("args", "degree", "op")

    def __init__(self, op: str, args: tuple[Term, ...]) -> None:
        self.op, self.args = op, args
        degrees = [arg.degree for arg in args]
        self.degree: float = math.inf
        if op == "mul":
            self.degree = sum(degrees)
        elif op == "max" or not any(degrees) or (op == "div" and not degrees[1]):
            self.degree = max(degrees)
        elif op == "pow" and args[1].is_constant and args[1].constant.is_integer() and args[1].constant > 0:
            self.degree = degrees[0] * args[1].constant


Atom = Symbol | Apply
_ONLY_SYMBOLS = frozenset([Symbol])


class Term:
    """`constant + Σ coefficient · atom`. It is never changed once built, and holds no zero coefficient."""

    __module__ = "rulebound.stored"
    __slots__ = ("coefficients", "constant")

    def __init__(self, coefficients: dict[Atom, float], constant: float = 0.0) -> None:
        self.coefficients, self.constant = coefficients, constant

    @property
    def degree(self) -> float:
        """The degree in the decisions: 0 for a function of parameters alone, infinite if not a polynomial."""
        return max([atom.degree for atom in self.coefficients], default=0)

    @property
    def is_constant(self) -> bool:
        return not self.coefficients

    def __add__(self, other: Term | float) -> Term:
        return _plus(self, 1.0, other if isinstance(other, Term) else as_term(other))

    def __sub__(self, other: Term | float) -> Term:
        return _plus(self, -1.0, other if isinstance(other, Term) else as_term(other))

    def __neg__(self) -> Term:
        return self * -1.0

    def __mul__(self, other: Term | float) -> Term:
        other = as_term(other)
        if other.is_constant:
            return weighted_sum((other.constant,), (self,))
        return other * self if self.is_constant else apply("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        other = as_term(other)
        if not other.is_constant:
            return apply("div", self, other)
        if other.constant == 0:
            raise ModelError("an expression is divided by zero")
        divisor = other.constant
        is_power_of_two = abs(math.frexp(divisor)[0]) == 0.5
        if self.coefficients and not self.degree and not is_power_of_two:
            return apply("div", self, other)  # `p / 49 >= 1` must hold at 49, which a rounded reciprocal would miss.
        quotients = {atom: value / divisor for atom, value in self.coefficients.items() if value / divisor}
        return Term(quotients, self.constant / divisor)

    def __pow__(self, other: Term | float) -> Term:
        other = as_term(other)
        if other.is_constant and other.constant in (0, 1):
            return self if other.constant else as_term(1.0)
        return apply("pow", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


def _remembering(op: str, function: Callable[[Term, Term], Term], *, reflected: bool = False) -> Any:
    def method(self: DataTerm, other: Term | float) -> Term:
        other = as_term(other)
        left, right = (other, self) if reflected else (self, other)
        result = function(left, right)
        if result.is_constant or has_decisions(other):
            return result
        depth = 1 + max(self.depth, other.depth if isinstance(other, DataTerm) else 0)
        return DataTerm(result, (op, left, right), depth) if depth <= _REMEMBERED_STEPS else DataTerm(result)

    return method


class DataTerm(Term):
    """A term of parameters alone, which remembers the `last_step` that made it: an operation and its two operands.

    `p + 0.2 <= 0.3` and `p <= 0.1` are the same row, but round differently, and a condition is judged as written.
    """

    __module__ = "rulebound.stored"
    __slots__ = ("depth", "last_step")

    def __init__(self, term: Term, last_step: tuple[str, Term, Term] | None = None, depth: int = 0) -> None:
        self.coefficients, self.constant = term.coefficients, term.constant
        self.last_step, self.depth = last_step, depth

    __add__, __radd__ = _remembering("add", Term.__add__), _remembering("add", Term.__add__, reflected=True)
    __sub__, __rsub__ = _remembering("sub", Term.__sub__), _remembering("sub", Term.__sub__, reflected=True)
    __mul__, __rmul__ = _remembering("mul", Term.__mul__), _remembering("mul", Term.__mul__, reflected=True)
    __truediv__ = _remembering("div", Term.__truediv__)


def has_decisions(term: Term) -> bool:
    for atom in term.coefficients:  # noqa: SIM110  (a generator takes three times as long on a short row)
        if atom.degree:
            return True
    return False


def is_plain_sum(term: Term) -> bool:
    """Whether `term` is a constant plus multiples of one or more decisions, as most rows are."""
    for atom in term.coefficients:
        if type(atom) is not Symbol or not atom.degree:
            return False
    return bool(term.coefficients)


def has_functions(term: Term) -> bool:
    """Whether `term` is more than a sum of symbols. It takes no step in Python for each of them."""
    return not _ONLY_SYMBOLS.issuperset(map(type, term.coefficients))


def as_term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term({}, float(value))


def _plus(left: Term, sign: float, right: Term) -> Term:
    """`left + sign · right`. Most of writing a model is this, with a number or a few new symbols on the right."""
    ours, theirs, constant = left.coefficients, right.coefficients, left.constant + sign * right.constant + 0.0
    if not theirs:
        return Term(ours, constant)
    coefficients = ours.copy()
    for atom, value in theirs.items():
        if atom in ours or len(theirs) > _LONG:
            return weighted_sum((1.0, sign), (left, right))
        coefficients[atom] = sign * value
    return Term(coefficients, constant)


def weighted_sum(weights: Iterable[float], terms: Iterable[Term]) -> Term:
    """`Σ weight · term`, in time linear in the terms' sizes."""
    coefficients: dict[Atom, float] = {}
    constant = 0.0
    for weight, term in zip(weights, terms):  # noqa: B905  (the keyword costs a fifth of the time)
        if not weight:
            continue
        if term.constant:
            constant += weight * term.constant
        if weight == 1 and not coefficients:
            coefficients = term.coefficients.copy()
            continue
        if len(term.coefficients) > _LONG and coefficients.keys().isdisjoint(term.coefficients.keys()):
            coefficients.update(zip(term.coefficients, map(float(weight).__mul__, term.coefficients.values())))  # noqa: B905
            continue
        for atom, value in term.coefficients.items():
            if total := coefficients.get(atom, 0.0) + weight * value:
                coefficients[atom] = total
            else:
                coefficients.pop(atom, None)
    return Term(coefficients, constant)


def sum_of(terms: Sequence[Term]) -> Term:
    return weighted_sum([1.0] * len(terms), terms)


def substitute(term: Term, replacements: Mapping[Atom, Term]) -> Term:
    """`term` with some atoms of its sum replaced. The arguments of functions stay as they are."""
    parts = [replacements.get(atom) or Term({atom: 1.0}) for atom in term.coefficients]
    return weighted_sum(term.coefficients.values(), parts) + term.constant


def sole_atom(term: Term) -> Atom | None:
    """The atom that `term` is, with no weight and no constant; otherwise None."""
    if term.constant or list(term.coefficients.values()) != [1.0]:
        return None
    return next(iter(term.coefficients))


def are_equal(left: Term, right: Term) -> bool:
    return left is right or (left.constant == right.constant and left.coefficients == right.coefficients)


def apply(op: str, *args: Term) -> Term:
    """The term `op(*args)`, which is a number if the arguments are."""
    if not all(arg.is_constant for arg in args):
        atom = Apply(op, args)
        return Term({atom: 1.0}) if atom.degree else DataTerm(Term({atom: 1.0}))
    numbers = [arg.constant for arg in args]
    with np.errstate(all="ignore"):
        value = float(FUNCTIONS[op](*numbers))
    if math.isnan(value):
        raise ModelError(f"{op}({', '.join(map(str, numbers))}) is not a number")
    return as_term(value)


def atoms_of(terms: Iterable[Term]) -> Iterator[Atom]:
    """Every atom under `terms`, once, arguments first. Chains of any length are fine: nothing recurses."""
    seen: set[Atom] = set()
    for term in terms:
        stack = [(atom, False) for atom in reversed(term.coefficients)]
        while stack:
            atom, ready = stack.pop()
            if ready:
                yield atom
            elif atom not in seen:
                seen.add(atom)
                stack.append((atom, True))
                if isinstance(atom, Apply):
                    stack += [(inner, False) for arg in atom.args for inner in arg.coefficients]


LinearForm = tuple[dict[Atom, Term], Term]


def linear_form(term: Term) -> LinearForm:
    """Split a term of degree 0 or 1 into `Σ coefficient · column + offset`.

    A column is a decision or a `max` of terms with decisions. Coefficients and offset depend on parameters alone.
    """
    forms: dict[Atom, LinearForm] = {}

    def split(whole: Term) -> LinearForm:
        columns: dict[Atom, Term] = {}
        offset = Term({atom: value for atom, value in whole.coefficients.items() if not atom.degree}, whole.constant)
        for atom, value in whole.coefficients.items():
            if atom in forms:
                inner, rest = forms[atom]
                offset += rest * value
                for column, weight in inner.items():
                    columns[column] = weight * value + columns.get(column, 0.0)
            elif atom.degree:
                columns[atom] = columns[atom] + value if atom in columns else Term({}, value)
        return columns, offset

    products = Term({atom: 1.0 for atom in term.coefficients if atom.degree and isinstance(atom, Apply)})
    for atom in atoms_of([products]):
        if isinstance(atom, Apply) and atom.degree and atom.op != "max":
            linear, factor = atom.args if atom.args[0].degree else atom.args[::-1]
            scale = Term.__mul__ if atom.op == "mul" else Term.__truediv__
            columns, offset = split(linear)
            forms[atom] = {column: scale(weight, factor) for column, weight in columns.items()}, scale(offset, factor)
    return split(term)


def is_maximum(atom: Atom) -> bool:
    """Whether `atom` is an `abs` or `maximum` that involves decisions."""
    return isinstance(atom, Apply) and atom.op == "max" and atom.degree > 0


def is_norm(atom: Atom) -> bool:
    """Whether `atom` is a norm that involves decisions."""
    return isinstance(atom, Apply) and atom.op == "norm" and atom.degree > 0


def maxima_are_convex(term: Term) -> bool:
    """Whether every `abs` and `maximum` of decisions enters `term` only through sums with positive constant weights."""
    inner = [atom for atom in atoms_of([term]) if isinstance(atom, Apply)]
    hidden = [arg for atom in inner if not is_maximum(atom) for arg in atom.args]
    exposed = [term, *(arg for atom in inner if is_maximum(atom) for arg in atom.args)]
    return not any(map(is_maximum, atoms_of(hidden))) and all(
        value > 0 for piece in exposed for atom, value in piece.coefficients.items() if is_maximum(atom)
    )
