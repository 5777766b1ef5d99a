"""A quick way through the check for one sample of a model that is only linear rows: it passes no point that fails.

The check has eight samples to a vector. Here a vector runs along a row, and a row gets only the part of its leeway that
comes from its variables. A point that does not pass goes on to the check.
"""

import math
from typing import NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.modeling.checklist import BELOW, EQUAL, Checklist
from rulebound.programs.runs import find_runs

_LANES = 8
_SHARE = 0.5  # Of its leeway: the rest covers the two orders of summation.


class Screen(NamedTuple):
    """Row r is `constant[r]` plus the stretches `start[r]:start[r + 1]` of three kinds, in the checklist's terms."""

    applies: bool
    is_equality: np.ndarray
    constant: np.ndarray
    start: np.ndarray  # [rows + 1, 3]
    shift: np.ndarray  # Parameters alone,
    shift_weight: np.ndarray
    runs: np.ndarray  # runs of decisions: the first weight, the first decision and the length,
    run_weight: np.ndarray
    products: np.ndarray  # and runs of products: the first parameter, the first decision and the length.
    product_weight: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def write_screen(checklist: Checklist) -> Screen:
    recipe, width, count = checklist.recipe, len(checklist.lower), len(checklist.sense)
    is_conjunction = (checklist.need == np.diff(checklist.child_start)).all()
    applies = is_conjunction and not (len(recipe.operation) or len(checklist.whole) or BELOW in checklist.sense)
    starts = recipe.start[recipe.first[-1] :]
    row, register = np.repeat(np.arange(count), np.diff(starts)), recipe.register[starts[0] :].astype(np.int64)
    weight, is_decision = recipe.weight[starts[0] :], register < width
    firsts, lengths = find_runs((row[is_decision], 0), (register[is_decision], 1))
    product_row = np.repeat(np.arange(count), np.diff(checklist.product_start))
    parameter, decision = checklist.factors.astype(np.int64).T
    heads, sizes = find_runs((product_row, 0), (parameter, 1), (decision, 1), (checklist.product_weight, 0))
    owners = row[~is_decision], row[is_decision][firsts], product_row[heads]
    return Screen(
        applies=bool(applies),
        is_equality=checklist.sense == EQUAL,
        constant=recipe.constant[recipe.first[-1] :].copy(),
        start=np.stack([owner.searchsorted(np.arange(count + 1)) for owner in owners], axis=1),
        shift=(register[~is_decision] - width).astype(np.uint64),
        shift_weight=weight[~is_decision],
        runs=np.stack([firsts, register[is_decision][firsts], lengths], axis=1).astype(np.uint64),
        run_weight=weight[is_decision],
        products=np.stack([parameter[heads] - width, decision[heads], sizes], axis=1).astype(np.uint64),
        product_weight=checklist.product_weight[heads],
        lower=checklist.lower,
        upper=checklist.upper,
    )


@step(fastmath={"contract"}, forceinline=True)
def _along(weights: np.ndarray, run: np.ndarray, values: np.ndarray, in_size: bool) -> float:
    first, start, length = np.int64(run[0]), np.int64(run[1]), np.int64(run[2])
    if length >= _LANES and not in_size:
        # The first vector leaves out the lanes that the later ones, which are counted from the end, cover.
        head = simd.from_bits(values, (1 << (length & _LANES - 1)) - 1)
        sums = simd.where(head, simd.load_at(weights, first) * simd.load_at(values, start), simd.splat(values, 0.0))
        for j in range(length & _LANES - 1, length, _LANES):
            sums += simd.load_at(weights, first + j) * simd.load_at(values, start + j)
        return simd.total(sums)
    total = 0.0
    for k in range(run[2]):
        term = weights[run[0] + k] * values[run[1] + k]
        total += abs(term) if in_size else term
    return total


@step(forceinline=True)
def _decisions(screen: Screen, row: int, values: np.ndarray, parameters: np.ndarray, in_size: bool) -> float:
    """The sum of a row's terms in the decisions at `values`, or of those terms' sizes."""
    total = 0.0
    for k in range(screen.start[row, 1], screen.start[row + 1, 1]):
        total += _along(screen.run_weight, screen.runs[k], values, in_size)
    for k in range(screen.start[row, 2], screen.start[row + 1, 2]):
        weight = abs(screen.product_weight[k]) if in_size else screen.product_weight[k]
        total += weight * _along(parameters, screen.products[k], values, in_size)
    return total


@step
def passes(screen: Screen, point: np.ndarray, parameters: np.ndarray, allowed: np.ndarray) -> bool:
    """Whether a point surely passes the check, which lets each of its entries be off by `allowed`."""
    is_inside = screen.applies
    for j in range(len(screen.lower)):
        is_inside &= (screen.lower[j] <= point[j]) & (point[j] <= screen.upper[j]) & math.isfinite(point[j])
    if not is_inside:
        return False
    for row in range(len(screen.constant)):
        value = _decisions(screen, row, point, parameters, False) + screen.constant[row]
        for k in range(screen.start[row, 0], screen.start[row + 1, 0]):
            value += screen.shift_weight[k] * parameters[screen.shift[k]]
        if screen.is_equality[row]:
            value = abs(value)
        if not (value <= 0 or value <= _SHARE * _decisions(screen, row, allowed, parameters, True)):
            return False
    return True
