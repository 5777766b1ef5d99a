"""Logical formulas over rows. A formula is a tree of `AtLeast` nodes with `Row` leaves; negation goes to the leaves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.terms import Term
from rulebound.modeling.text import Namer, format_term, own_name, shorten

MAX_DEPTH = 64  # Keeps every walk over a formula, `deepcopy` included, inside Python's recursion limit.
MAX_ROWS = 1_000_000  # In one formula, counting a shared part each time that it appears.


class Condition:
    """Something that holds or not once the decisions and parameters are known."""

    __slots__ = ()
    __array_ufunc__ = None

    def __bool__(self) -> NoReturn:
        raise ModelError(
            "a constraint has no truth value while the model is being built, so Python's `or`, `and`, `not`, `if` and "
            "chained comparisons would drop half of it. Write (a) | (b), (a) & (b), ~(a), rb.implies(a, b), and "
            "(0 <= y) & (y <= 1) for 0 <= y <= 1. For `any` and `in` there is rb.any_of, and for `max` rb.maximum."
        )

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Condition | bool) and other is not self:
            raise ModelError("`==`, `!=` and `^` do not join conditions; write rb.iff(a, b) or ~rb.iff(a, b)")
        return other is self

    def __xor__(self, other: Any) -> bool:
        return self == other

    __hash__ = object.__hash__

    def __add__(self, other: Any = None) -> NoReturn:
        raise ModelError("conditions are not numbers; count them with rb.at_most, rb.at_least or rb.exactly")

    __radd__ = __mul__ = __rmul__ = sum = __add__

    def __or__(self, other: Any) -> Condition:
        return _join(self, other, disjunction=True)

    def __ror__(self, other: Any) -> Condition:
        return _join(other, self, disjunction=True)

    def __and__(self, other: Any) -> Condition:
        return _join(self, other, disjunction=False)

    def __rand__(self, other: Any) -> Condition:
        return _join(other, self, disjunction=False)

    def __invert__(self) -> Formula:
        raise NotImplementedError

    def __repr__(self) -> str:
        return format_formula(as_formula(self))


class Formula(Condition):
    """One condition. `depth` and `size` measure its tree, in levels and in rows."""

    __slots__ = ("_negation", "depth", "size")

    depth: int
    size: int
    _negation: Formula | None

    def __invert__(self) -> Formula:
        if self._negation is None:
            self._negation = self._negate()
            self._negation._negation = self
        return self._negation

    def _negate(self) -> Formula:
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        """The leaves, left to right."""
        raise NotImplementedError


class Row(Formula):
    """`term <= 0`, `term < 0` or `term == 0`.

    `term` is the left side minus the right side as written, or, if `flipped` (for `>=` and `>`), the reverse.
    """

    __module__ = "rulebound.stored"
    __slots__ = ("flipped", "sense", "term")

    def __init__(self, term: Term, sense: str, flipped: bool = False) -> None:
        if not math.isfinite(sum(term.coefficients.values(), term.constant)):
            if math.isnan(term.constant) or not all(map(math.isfinite, term.coefficients.values())):
                raise ModelError(f"{shorten(format_term(term))} holds NaN or an infinite coefficient; check its data")
            term = Term({}, term.constant) if math.isinf(term.constant) else term
        self.term, self.sense, self.flipped = term, sense, flipped
        self.depth, self.size, self._negation = 0, 1, None

    def _negate(self) -> Formula:
        if self.sense == "==":
            return AtLeast(1, [NegatedRow(self.term, "<"), NegatedRow(-self.term, "<", flipped=True)])
        kind = Row if isinstance(self, NegatedRow) else NegatedRow
        return kind(-self.term, "<" if self.sense == "<=" else "<=", not self.flipped)

    def rows(self) -> Iterator[Row]:
        yield self


class NegatedRow(Row):
    """The opposite of a row as written. Where a function of parameters has no value that row fails, so this holds."""

    __module__ = "rulebound.stored"
    __slots__ = ()


class AtLeast(Formula):
    """At least `count` of `children` hold: "or" if `count` is 1, and "and" if it is their number."""

    __module__ = "rulebound.stored"
    __slots__ = ("children", "count")

    def __init__(self, count: int, children: Iterable[Formula]) -> None:
        self.count, self.children = count, tuple(children)
        depth = size = 0
        for child in self.children:
            size += child.size or 1
            if child.depth > depth:
                depth = child.depth
        self.depth, self.size, self._negation = depth + 1, size, None
        if self.depth > MAX_DEPTH or self.size > MAX_ROWS:
            raise ModelError(
                f"a rule may nest {MAX_DEPTH} levels deep and hold {MAX_ROWS:,} rows, but this one has {self.depth} "
                f"levels and {self.size:,} rows. Split it into several rules."
            )

    def _negate(self) -> Formula:
        return AtLeast(len(self.children) - self.count + 1, [~child for child in self.children])

    def rows(self) -> Iterator[Row]:
        if self.depth == 1:
            return iter(self.children)  # type: ignore[arg-type]
        return itertools.chain.from_iterable(child.rows() for child in self.children)


class Comparisons(Condition):
    """An array of conditions, from comparing arrays. Added, it means `whole`; counted, it means `items` one by one."""

    __module__ = "rulebound.stored"
    __slots__ = ("items", "whole")

    def __init__(self, items: np.ndarray, whole: Formula | None = None) -> None:
        self.items = items
        self.whole = AtLeast(items.size, items.flat) if whole is None else whole

    def __len__(self) -> int:
        return len(self.items)

    def any(self) -> Formula:
        return AtLeast(1, self.items.flat)

    def all(self) -> Formula:
        return self.whole

    def __getitem__(self, index: Any) -> Condition:
        items = self.items[index]
        return Comparisons(items) if isinstance(items, np.ndarray) else items

    def __invert__(self) -> Formula:
        if self.items.size == 1:
            return ~self.items.item()
        raise ModelError(
            "negating a vector comparison, as `~`, `implies` and `iff` do, could mean the whole or each row. Write "
            "~rb.all_of(w == 0) for the whole, or [~(x == 0) for x in w] for each row."
        )


def as_formula(value: Any) -> Formula:
    """`value` as one formula. A list or a vector comparison means all of its members."""
    if isinstance(value, Formula):
        return value
    if isinstance(value, Comparisons):
        return value.whole
    if isinstance(value, bool | np.bool_):
        return AtLeast(0 if value else 1, ())
    if is_collection(value):
        members = [as_formula(member) for member in value]
        return members[0] if len(members) == 1 else AtLeast(len(members), members)
    raise ModelError(f"expected a constraint such as y[0] <= 1, but got {shorten(repr(value))}")


def is_collection(value: Any) -> bool:
    """Whether `value` is a list, a generator or the like, as opposed to a condition or an expression."""
    return isinstance(value, Sequence | Iterator | np.ndarray) and not isinstance(value, str | bytes)


def conjuncts(formula: Formula) -> Iterator[Formula]:
    """The parts of `formula` that must all hold, with nested "and" nodes opened."""
    if isinstance(formula, AtLeast) and formula.count == len(formula.children):
        for child in formula.children:
            yield from conjuncts(child)
    else:
        yield formula


def _join(left: Any, right: Any, *, disjunction: bool) -> Condition:
    """`left | right` or `left & right`, flattening chains. The result is a vector if an operand is."""
    if type(left) is Row and type(right) is Row:
        return AtLeast(1 if disjunction else 2, (left, right))
    children: list[Formula] = []
    for side in map(as_formula, (left, right)):
        if isinstance(side, AtLeast) and side.count == (1 if disjunction else len(side.children)):
            children += side.children
        else:
            children.append(side)
    whole = AtLeast(1 if disjunction else len(children), children)
    if not (isinstance(left, Comparisons) or isinstance(right, Comparisons)):
        return whole
    vectors = [side for side in (left, right) if isinstance(side, Comparisons) and side.items.size != 1]
    if disjunction and len(vectors) == 2:
        raise ModelError(
            "`|` between two vector comparisons is ambiguous. Write rb.all_of(w == 0) | rb.all_of(w >= 0.02) for one "
            "choice about the whole vector, or [(x == 0) | (x >= 0.02) for x in w] for one choice a row."
        )
    if not vectors or vectors[0].items.shape != vectors[-1].items.shape:
        return whole
    items = np.empty(vectors[0].items.shape, object)
    for index in np.ndindex(items.shape):
        pair = [side.items[index] if any(side is v for v in vectors) else side for side in (left, right)]
        items[index] = _join(pair[0], pair[1], disjunction=disjunction)
    return Comparisons(items, whole)


def format_formula(formula: Formula, name: Namer = own_name) -> str:
    """`formula` in the notation that builds it."""
    if isinstance(formula, Row):
        return _format_row(formula, name)
    assert isinstance(formula, AtLeast)
    parts = [format_formula(child, name) for child in formula.children]
    if not parts:
        return str(formula.count <= 0)
    if formula.count in (1, len(parts)):
        operator = " | " if formula.count == 1 else " & "
        return parts[0] if len(parts) == 1 else operator.join(f"({part})" for part in parts)
    return f"at_least({formula.count}, [{', '.join(parts)}])"


def _format_row(row: Row, name: Namer) -> str:
    """Decisions go on the left, or parameters if there are none."""
    term = -row.term if row.flipped else row.term
    has_decisions = term.degree > 0
    left = Term({atom: value for atom, value in term.coefficients.items() if atom.degree or not has_decisions})
    sense = row.sense.replace("<", ">") if row.flipped else row.sense
    return f"{format_term(left, name)} {sense} {format_term(left - term, name)}"
