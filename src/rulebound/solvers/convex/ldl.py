"""`L D Lᵀ` of a sparse quasi-definite matrix, which needs no pivoting, by panels of columns and across lanes."""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.convex.lanes import add_to, get, larger, new_lanes, number, put
from rulebound.solvers.convex.panels import WIDEST, Plan


class Factor(NamedTuple):
    plan: Plan
    sign: np.ndarray  # Of each pivot.
    matrix: np.ndarray  # As `Plan.source` numbers it. An infinite diagonal holds its unknown at zero.
    lower: np.ndarray  # L·D
    inverse: np.ndarray  # Of D.
    packed: np.ndarray  # A panel of L·D by pairs of rows, with a pair's two entries of each column side by side,
    scaled: np.ndarray  # and one such pair of L.


def new_factor(plan: Plan, sign: np.ndarray, matrix: np.ndarray, width: int) -> Factor:
    counts = len(plan.rows), len(sign), WIDEST * (int(np.diff(plan.start).max(initial=0)) + 1), 2 * WIDEST
    return Factor(plan, sign, matrix, *(new_lanes(count, width) for count in counts))


@step(forceinline=True)
def _update_by_column(factor: Factor, k: int) -> None:
    plan, lower, inverse = factor.plan, factor.lower, -get(factor.inverse, k)
    first, count = plan.start[k] + 1, plan.start[k + 1] - plan.start[k] - 1
    for j in range(count):
        value, row, own = get(lower, first + j), plan.rows[first + j], plan.lists[first + j]
        multiplier, end = value * inverse, plan.start[row + 1]
        add_to(lower, plan.start[row], multiplier * value)
        for i in range(j + 1, count):
            add_to(lower, end - plan.back[own + i], multiplier * get(lower, first + i))


@step
def _update_by_panel(factor: Factor, begin: int, width: int) -> None:
    """Two rows by two columns at a time, which keeps the sums in registers."""
    plan, lower, packed, scaled = factor.plan, factor.lower, factor.packed, factor.scaled
    first = plan.start[begin + width - 1] + 1
    count = plan.start[begin + width] - first
    for c in range(width):
        tail = plan.start[begin + c + 1] - count
        for i in range(0, count, 2):  # Past the last row lies the next column's diagonal, and its sums are dropped.
            put(packed, i * width + 2 * c, get(lower, tail + i))
            put(packed, i * width + 2 * c + 1, get(lower, tail + i + 1))
    for j in range(0, count, 2):
        k = min(j + 1, count - 1)
        for c in range(width):
            inverse = -get(factor.inverse, begin + c)
            put(scaled, 2 * c, get(packed, j * width + 2 * c) * inverse)
            put(scaled, 2 * c + 1, get(packed, j * width + 2 * c + 1) * inverse)
        left, right = plan.rows[first + j], plan.rows[first + k]
        left_end, right_end = plan.start[left + 1], plan.start[right + 1]
        left_list, right_list = plan.lists[first + j], plan.lists[first + k]
        for i in range(j, count, 2):
            top_left = top_right = bottom_left = bottom_right = number(lower, 0.0)
            for c in range(width):
                top, bottom = get(packed, i * width + 2 * c), get(packed, i * width + 2 * c + 1)
                one, other = get(scaled, 2 * c), get(scaled, 2 * c + 1)
                top_left, top_right = top_left + top * one, top_right + top * other
                bottom_left, bottom_right = bottom_left + bottom * one, bottom_right + bottom * other
            if i == j:
                add_to(lower, plan.start[left], top_left)
            else:
                add_to(lower, left_end - plan.back[left_list + i], top_left)
                add_to(lower, right_end - plan.back[right_list + i], top_right)
            if i + 1 < count:
                add_to(lower, left_end - plan.back[left_list + i + 1], bottom_left)
                add_to(lower, plan.start[right] if i == j else right_end - plan.back[right_list + i + 1], bottom_right)


@step(forceinline=True)
def _assemble(factor: Factor, begin: int, stop: int) -> None:
    for place in range(factor.plan.start[begin], factor.plan.start[stop]):
        put(factor.lower, place, get(factor.matrix, factor.plan.source[place]))


@step(forceinline=True)
def _eliminate(factor: Factor, k: int, vector: np.ndarray) -> None:
    value = -get(vector, k) * get(factor.inverse, k)
    for place in range(factor.plan.start[k] + 1, factor.plan.start[k + 1]):
        add_to(vector, factor.plan.rows[place], get(factor.lower, place) * value)


@step
def factorise(factor: Factor, floors: tuple[Any, Any], vector: np.ndarray) -> None:
    """Factorise, and solve for `vector` in place, whose first half is done while each column is in the cache.

    Where rounding takes a pivot below its floor in size, that is used. The first floor is for positive pivots.
    """
    plan, lower = factor.plan, factor.lower
    _assemble(factor, plan.untouched, len(factor.sign))
    for panel in range(len(plan.panels) - 1):
        begin, stop = plan.panels[panel], plan.panels[panel + 1]
        if begin < plan.untouched:
            _assemble(factor, begin, stop)
        shared = plan.start[stop] - plan.start[stop - 1] - 1
        for k in range(begin, stop):
            floor = floors[0] if factor.sign[k] > 0 else floors[1]
            inverse = factor.sign[k] / larger(floor, abs(get(lower, plan.start[k])))
            put(factor.inverse, k, inverse)
            _eliminate(factor, k, vector)
            for place in range(plan.start[k] + 1, plan.start[k + 1] - shared):
                multiplier, offset = -get(lower, place) * inverse, plan.start[plan.rows[place]] - place
                for other in range(place, plan.start[k + 1]):
                    add_to(lower, other + offset, multiplier * get(lower, other))
        if stop - begin == 1:
            _update_by_column(factor, begin)
        else:
            _update_by_panel(factor, begin, stop - begin)
    _substitute(factor, vector)


@step
def solve(factor: Factor, vector: np.ndarray) -> None:
    """In place."""
    for k in range(len(factor.sign)):
        _eliminate(factor, k, vector)
    _substitute(factor, vector)


@step
def _substitute(factor: Factor, vector: np.ndarray) -> None:
    plan, lower = factor.plan, factor.lower
    for k in range(len(factor.sign) - 1, -1, -1):
        total, other, place = get(vector, k), number(vector, 0.0), plan.start[k + 1] - 1
        while place > plan.start[k] + 1:  # The last rows were solved first, and two sums overlap.
            other = other - get(lower, place) * get(vector, plan.rows[place])
            total = total - get(lower, place - 1) * get(vector, plan.rows[place - 1])
            place -= 2
        if place > plan.start[k]:
            other = other - get(lower, place) * get(vector, plan.rows[place])
        put(vector, k, (total + other) * get(factor.inverse, k))


@step
def subtract_product(
    factor: Factor, diagonal: np.ndarray, vector: np.ndarray, side: np.ndarray, out: np.ndarray
) -> None:
    """`out = side − matrix @ vector`, with `diagonal` in place of the matrix's own."""
    plan, size = factor.plan, len(factor.sign)
    for k in range(size - 1, -1, -1):
        here = -get(vector, k)
        total = get(side, k) + get(diagonal, k) * here
        for entry in range(plan.entry_start[k], plan.entry_start[k + 1]):
            row, value = plan.entry_rows[entry], get(factor.matrix, size + entry)
            total = total - value * get(vector, row)
            add_to(out, row, value * here)
        put(out, k, total)
