"""Named ways to combine conditions. `any_of` and the counting rules take a vector comparison row by row."""

import numbers
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, Comparisons, Formula, as_formula, is_collection


def all_of(*conditions: Any) -> Formula:
    """Every condition holds. Takes conditions, or one list of them."""
    return as_formula(conditions)


def any_of(*conditions: Any) -> Formula:
    """At least one condition holds. Takes conditions, or one list of them; an inner list means all of its members."""
    return AtLeast(1, _one_by_one(conditions[0] if len(conditions) == 1 else conditions))


def at_least(count: int, conditions: Any) -> Formula:
    """`count` or more of `conditions` hold."""
    return AtLeast(_checked(count), _one_by_one(conditions))


def at_most(count: int, conditions: Any) -> Formula:
    """No more than `count` of `conditions` hold: the others are false, strictly so where that is an inequality."""
    return ~at_least(_checked(count) + 1, conditions)


def exactly(count: int, conditions: Any) -> Formula:
    """`count` of `conditions` hold and the others do not."""
    members = _one_by_one(conditions)
    return all_of(at_least(count, members), at_most(count, members))


def implies(condition: Any, consequence: Any) -> Formula:
    """If `condition` holds, so does `consequence`."""
    return AtLeast(1, [_negated(condition), as_formula(consequence)])


def iff(left: Any, right: Any) -> Formula:
    """Both hold, or neither does."""
    not_left, not_right = _negated(left), _negated(right)
    return AtLeast(1, [all_of(~not_left, ~not_right), all_of(not_left, not_right)])


def _negated(condition: Any) -> Formula:
    return ~(condition if isinstance(condition, Comparisons) else as_formula(condition))


def _one_by_one(conditions: Any) -> list[Formula]:
    members: list[Formula] = []
    for member in conditions if is_collection(conditions) else [conditions]:
        members += member.items.flat if isinstance(member, Comparisons) else [as_formula(member)]
    return members


def _checked(count: Any) -> int:
    if not isinstance(count, numbers.Integral) or count < 0:
        raise ModelError(f"a counting rule needs a whole number, zero or more, but got {count!r}")
    return int(count)
