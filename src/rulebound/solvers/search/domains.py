"""The values that each variable may take under its bounds and one-variable rules: sorted, disjoint intervals.

A search then never sees those rules. It splits a variable's range at a gap, which also serves for whole numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.solvers.search.rows import Rows

LOWER, UPPER = 0, 1
NO_ROW = -2

# Ends that cross by less than this share still meet: 3y >= 1 and y <= 1/3 may differ in the last digit.
TOUCH = 2e-15
_WHOLE = 5e-11  # A limit this near a whole number, beyond that rounding, admits the number,
_NEVER_WHOLE = 1e-3  # unless it is this far from it, as it could be for a huge one.

# Each end with the row that sets it, and the position of the interval's disjunct, which decides ties.
INTERVAL = np.dtype([("low", "f8"), ("high", "f8"), ("low_row", "i8"), ("high_row", "i8"), ("rank", "i8")])


class Clauses(NamedTuple):
    """Each variable's rules in disjunctive normal form, as three levels of offsets."""

    clause_start: np.ndarray
    disjunct_start: np.ndarray
    row_start: np.ndarray
    row: np.ndarray


class Domains(NamedTuple):
    """Variable v, in the plan's order, has the intervals first[v]:stop[v]."""

    clauses: Clauses
    grid: np.ndarray  # The variable's scale if it is a whole number, else 0.
    first: np.ndarray
    stop: np.ndarray
    intervals: np.ndarray
    union: np.ndarray  # Scratch, as is `earlier`.
    earlier: np.ndarray


def new_domains(clauses: Clauses, grid: np.ndarray) -> Domains:
    first = clauses.disjunct_start[clauses.clause_start] + np.arange(len(grid) + 1)
    union, earlier = np.zeros((2, np.diff(first).max() + 1), INTERVAL)
    intervals = np.zeros(first[-1], INTERVAL)
    return Domains(
        clauses=clauses, grid=grid, first=first, stop=first.copy(), intervals=intervals, union=union, earlier=earlier
    )


@step(forceinline=True)
def crosses(low: float, high: float) -> bool:
    """Whether `[low, high]` is empty beyond rounding."""
    return low == np.inf or high == -np.inf or low - high > TOUCH * abs(high)


@step(forceinline=True)
def _round(value: float, grid: float, side: int) -> float:
    """The nearest whole number at or below `value` (for `UPPER`), or at or above it."""
    whole, near = value * grid, np.rint(value * grid)
    if not abs(whole - near) > min(_WHOLE + TOUCH * abs(whole), _NEVER_WHOLE):
        return near / grid
    return (np.floor(whole) if side == UPPER else np.ceil(whole)) / grid


@step
def _narrow(interval: np.void, low: float, high: float, low_row: int, high_row: int) -> bool:
    """Intersect `interval` with another, and return whether anything is left."""
    if low > interval["low"]:
        interval["low"], interval["low_row"] = low, low_row
    if high < interval["high"]:
        interval["high"], interval["high_row"] = high, high_row
    if crosses(interval["low"], interval["high"]):
        return False
    interval["high"] = max(interval["high"], interval["low"])
    return True


@step
def _open(interval: np.void, rank: int) -> None:
    interval["low"], interval["high"], interval["rank"] = -np.inf, np.inf, rank
    interval["low_row"] = interval["high_row"] = NO_ROW


@step
def _unite(domains: Domains, rows: Rows, clause: int) -> int:
    """Put one clause's intervals into `domains.union`, sorted and merged, and return their number."""
    clauses, union, count = domains.clauses, domains.union, 0
    new = union[len(union) - 1]
    for disjunct in range(clauses.disjunct_start[clause], clauses.disjunct_start[clause + 1]):
        _open(new, disjunct)
        is_possible = True
        for row in clauses.row[clauses.row_start[disjunct] : clauses.row_start[disjunct + 1]]:
            is_possible = is_possible and _narrow(new, rows.low[row], rows.high[row], row, row)
        if is_possible:
            at, count = count, count + 1
            while at and union[at - 1]["low"] > new["low"]:
                union[at], at = union[at - 1], at - 1
            union[at] = new
    merged = min(count, 1)
    for at in range(1, count):
        last = union[merged - 1]
        if union[at]["low"] > last["high"]:
            union[merged], merged = union[at], merged + 1
        elif union[at]["high"] > last["high"]:
            last["high"], last["high_row"] = union[at]["high"], union[at]["high_row"]
    return merged


@step
def build(domains: Domains, rows: Rows, variable: int) -> bool:
    """Intersect a variable's clauses for the current sample, and return whether anything is left."""
    result, earlier, grid = domains.intervals[domains.first[variable] :], domains.earlier, domains.grid[variable]
    _open(result[0], 0)
    count = 1
    for clause in range(domains.clauses.clause_start[variable], domains.clauses.clause_start[variable + 1]):
        for at in range(count):
            earlier[at] = result[at]
        num_earlier, num_new, left, right, count = count, _unite(domains, rows, clause), 0, 0, 0
        while left < num_earlier and right < num_new:
            old, new = earlier[left], domains.union[right]
            result[count] = new
            count += _narrow(result[count], old["low"], old["high"], old["low_row"], old["high_row"])
            left, right = (left + 1, right) if old["high"] < new["high"] else (left, right + 1)
    if grid:
        num_earlier, count = count, 0
        for at in range(num_earlier):
            low, high = _round(result[at]["low"], grid, LOWER), _round(result[at]["high"], grid, UPPER)
            _open(result[count], result[at]["rank"])
            result[count]["low"], result[count]["high"] = low, high
            count += low <= high
    domains.stop[variable] = domains.first[variable] + count
    return count > 0


@step(forceinline=True)
def locate(domains: Domains, variable: int, value: float) -> int:
    """The last interval that starts at or below `value`, or the first if there is none."""
    first, stop = domains.first[variable], domains.stop[variable]
    while stop - first > 1:
        middle = (first + stop) >> 1
        first, stop = (middle, stop) if domains.intervals[middle]["low"] <= value else (first, middle)
    return first


@step
def snap(domains: Domains, variable: int, side: int, value: float, row: int) -> tuple[float, int]:
    """Move a new bound, set by `row`, inwards to an allowed value. Returns it and the row that sets it now."""
    at = locate(domains, variable, value + TOUCH * abs(value))
    here = domains.intervals[at]
    if crosses(here["low"], value):
        return (-np.inf, NO_ROW) if side == UPPER else (here["low"], here["low_row"])
    if side == UPPER and value >= here["high"]:
        return here["high"], here["high_row"]
    if side == LOWER and value <= here["low"]:
        return here["low"], here["low_row"]
    if crosses(value, here["high"]):
        if at + 1 == domains.stop[variable]:
            return np.inf, NO_ROW
        return domains.intervals[at + 1]["low"], domains.intervals[at + 1]["low_row"]
    value = min(max(value, here["low"]), here["high"])
    return (_round(value, domains.grid[variable], side), NO_ROW) if domains.grid[variable] else (value, row)


@step(forceinline=True)
def neighbours(domains: Domains, variable: int, value: float) -> tuple[float, float]:
    """The allowed values on either side of `value`: both equal to it if it is allowed, infinite if there is none."""
    at = locate(domains, variable, value)
    here, grid = domains.intervals[at], domains.grid[variable]
    if value < here["low"]:
        return -np.inf, here["low"]
    if value > here["high"]:
        return here["high"], domains.intervals[at + 1]["low"] if at + 1 < domains.stop[variable] else np.inf
    return (_round(value, grid, UPPER), _round(value, grid, LOWER)) if grid else (value, value)


@step
def prefers_below(domains: Domains, variable: int, value: float, below: float, above: float) -> bool:
    """Whether `below` is the nearer neighbour. A tie goes to the earlier disjunct, and between numbers down."""
    if value - below != above - value:
        return value - below < above - value
    at = locate(domains, variable, below)
    return above <= domains.intervals[at]["high"] or domains.intervals[at]["rank"] <= domains.intervals[at + 1]["rank"]


@step
def nearest(domains: Domains, variable: int, value: float) -> tuple[float, int, bool]:
    """The nearest allowed value, the row that it lies on if any, and whether it is an isolated point."""
    below, above = neighbours(domains, variable, value)
    allowed = below if below == above or prefers_below(domains, variable, value, below, above) else above
    here = domains.intervals[locate(domains, variable, allowed)]
    on_top = allowed == here["high"] and (value >= allowed or allowed > here["low"])
    row = here["high_row"] if on_top else here["low_row"] if allowed == here["low"] else NO_ROW
    return allowed, row, domains.grid[variable] > 0 or here["low"] == here["high"]


@step
def gap_beside(domains: Domains, variable: int, value: float, side: int) -> float:
    """The middle of the first gap above an allowed value (for `UPPER`) or below it; infinite if there is none."""
    sign = 1 if side == UPPER else -1
    if domains.grid[variable]:
        return value + 0.5 * sign / domains.grid[variable]
    at = locate(domains, variable, value) + min(sign, 0)
    if at < domains.first[variable] or at + 1 == domains.stop[variable]:
        return sign * math.inf
    return 0.5 * (domains.intervals[at]["high"] + domains.intervals[at + 1]["low"])
