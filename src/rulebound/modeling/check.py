"""The one check of an answer: against the model as written, in the user's units.

It reads formulas, and shares nothing with presolve, scaling or any solver. Eight samples share each vector.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct
from rulebound.modeling.allowances import spread
from rulebound.modeling.checklist import AT_MOST, BELOW, EQUAL, Checklist, write_checklist
from rulebound.modeling.features import load_precisions
from rulebound.modeling.formulas import Formula
from rulebound.modeling.precision import DOUBLE, UNIFORM, compiled_data_rounding
from rulebound.modeling.recipe import CONSTANT_TOLERANCE, Recipe, compute
from rulebound.modeling.terms import Atom

TOLERANCE = 1e-10  # A row holds within this share of its terms.
NOTHING, DOMAIN = -1, -2  # In place of a broken formula: none; or a bound, a whole number or a number that is NaN.

_LANES = 8
_ALL = 2**_LANES - 1  # A bit for each lane.
_LONG_ROW = 16  # Entries. From here on it pays to look at a row's value first, and at its leeway only if need be.
_NO_CULPRITS = np.empty(0, np.int64)


class Check:
    """Whether points obey `formulas` of any degree, their bounds, and whole numbers.

    `decisions` are symbols in the order of a point, or a dict from symbols to their places in it.
    """

    def __init__(
        self,
        decisions: Sequence[Atom] | Mapping[Atom, int],
        parameters: Sequence[Atom],
        formulas: Sequence[Formula],
        lower: np.ndarray,
        upper: np.ndarray,
        integer: np.ndarray,
    ) -> None:
        places = dict(decisions) if isinstance(decisions, Mapping) else {atom: j for j, atom in enumerate(decisions)}
        places |= {atom: len(lower) + k for k, atom in enumerate(parameters)}
        self.__setstate__(write_checklist(places, len(lower) + len(parameters), formulas, lower, upper, integer))

    def __getstate__(self) -> Any:
        return self.checklist

    def __setstate__(self, checklist: Checklist) -> None:
        self.checklist, self.struct = checklist, Struct(checklist)

    def passes(
        self,
        points: np.ndarray,
        parameters: np.ndarray,
        sizes: np.ndarray,
        precision: int | np.ndarray = DOUBLE,
        rounding: float = 0.0,
        tolerance: float = TOLERANCE,
        nonlinear_tolerance: float = TOLERANCE,
        culprits: np.ndarray = _NO_CULPRITS,
    ) -> np.ndarray:
        """`[B]`, whether each of `points[B, n]` obeys the model at `parameters[B, P]`. A strict row holds strictly.

        Args:
            sizes: `[n]`. In the terms of a row, each variable counts as at least this large.
            precision: the dtype that the parameters came in, as for `Features`. Rows allow for its rounding.
            rounding: a further share of its own size by which each variable may be off, as after rounding to float32.
            tolerance, nonlinear_tolerance: the shares of their terms within which linear and other rows hold.
            culprits: `[B]` int64, if given, receives the place of the first broken formula, `DOMAIN` or `NOTHING`.
        """
        results = np.empty(len(points), np.bool_)
        check_batch(
            self.struct,
            np.ascontiguousarray(points, np.float64),
            np.ascontiguousarray(parameters, np.float64),
            sizes,
            precision if isinstance(precision, np.ndarray) else UNIFORM[precision],
            float(rounding),
            float(tolerance),
            float(nonlinear_tolerance),
            results,
            culprits,
        )
        return results


class Lanes(NamedTuple):
    """Eight samples. The arrays of floats are `[register, lane]`."""

    values: np.ndarray
    allowed: np.ndarray  # How far each value may be off in a linear row,
    loose: np.ndarray  # and in another.
    floors: np.ndarray
    precisions: np.ndarray
    holds: np.ndarray  # For each item, a bit for each lane.


def new_lanes(checklist: Checklist) -> Lanes:
    """For `passes_alone`, with parameters in float64."""
    recipe = checklist.recipe
    count = recipe.num_given + len(recipe.operation)
    values, allowed = np.zeros((count, _LANES)), np.zeros((count, _LANES))
    loose = floors = allowed  # Only functions use these two.
    if len(recipe.operation):
        loose, floors = np.zeros((count, _LANES)), np.zeros((count, _LANES))
    holds = np.zeros(len(checklist.sense) + len(checklist.need), np.int64)
    return Lanes(values, allowed, loose, floors, np.full(count, DOUBLE, np.int8), holds)


@step(forceinline=True)
def _bits(mask: Any) -> Any:
    return np.int64(simd.to_bits(mask))


@step(forceinline=True)
def _magnitude(vector: Any) -> Any:
    zero = simd.splat(vector, 0.0)
    return simd.where(zero > vector, zero - vector, vector)


@step
def _load(batch: np.ndarray, first: int, used: int, width: int, values: np.ndarray, register: int) -> None:
    """Put `batch[first : first + used, :width]` into the lanes of the registers from `register` on."""
    whole, stride = width - width % _LANES if used == _LANES else 0, batch.shape[1]
    for j in range(0, whole, _LANES):
        simd.transpose(batch, first * stride + j, stride, values, (register + j) * _LANES, _LANES)
    for lane in range(used):
        sample = batch[first + lane]
        for j in range(np.uint64(whole), np.uint64(width)):
            values[np.uint64(register) + j, np.uint64(lane)] = sample[j]


@step
def _allow(
    checklist: Checklist, lanes: Lanes, sizes: np.ndarray, rounding: float, tolerance: float, allowed: np.ndarray
) -> None:
    """Set how far each decision and parameter may be off."""
    values = lanes.values
    for j in range(len(sizes)):
        own, least = _magnitude(simd.load(values, j)), simd.splat(values, sizes[j])
        counted = simd.where(own > least, own, least)
        simd.store(allowed, j, simd.splat(values, tolerance) * counted + simd.splat(values, rounding) * own)
    for k in range(len(sizes), checklist.recipe.num_given):
        share = tolerance + compiled_data_rounding(lanes.precisions[k]) if tolerance else 0.0
        simd.store(allowed, k, simd.splat(values, share) * _magnitude(simd.load(values, k)))


@step
def _apply_functions(
    checklist: Checklist, lanes: Lanes, sizes: np.ndarray, tolerance: float, nonlinear_tolerance: float, used: int
) -> None:
    recipe = checklist.recipe
    for k in range(recipe.num_given):
        floor = simd.splat(lanes.values, sizes[k]) if k < len(sizes) else _magnitude(simd.load(lanes.values, k))
        simd.store(lanes.floors, k, floor)
    for lane in range(used):
        compute(recipe, lanes.values, lanes.precisions, lane)
        spread(recipe, lanes.values, lanes.allowed, lanes.floors, lane, tolerance)
        if checklist.has_nonlinear:
            spread(recipe, lanes.values, lanes.loose, lanes.floors, lane, nonlinear_tolerance)


@step
def _in_domain(checklist: Checklist, lanes: Lanes, tolerance: float) -> int:
    """The lanes whose decisions are finite, within their bounds, and whole where they must be."""
    values, mask = lanes.values, _ALL
    for j in range(len(checklist.lower)):
        value, allowed = simd.load(values, j), simd.load(lanes.allowed, j)
        is_above = allowed >= simd.splat(values, checklist.lower[j]) - value
        is_below = allowed >= value - simd.splat(values, checklist.upper[j])
        mask &= _bits(is_above & is_below & (simd.splat(values, np.inf) > _magnitude(value)))
    for j in checklist.whole:
        for lane in range(_LANES):
            mask &= ~(np.int64(abs(values[j, lane] - np.rint(values[j, lane])) > tolerance) << lane)
    return mask


@step
def _has_room(recipe: Recipe, term: int, values: np.ndarray, used: int) -> bool:
    """Whether a term is negative in every lane that is used, so that its leeway need not be found."""
    first, stop = recipe.start[term], recipe.start[term + 1]
    one, other = simd.splat(values, recipe.constant[term]), simd.splat(values, 0.0)
    for entry in range(first + 1, stop, 2):  # Two sums overlap.
        one += simd.splat(values, recipe.weight[entry - 1]) * simd.load(values, recipe.register[entry - 1])
        other += simd.splat(values, recipe.weight[entry]) * simd.load(values, recipe.register[entry])
    if (stop - first) % 2:
        one += simd.splat(values, recipe.weight[stop - 1]) * simd.load(values, recipe.register[stop - 1])
    unused = (_ALL << used) & _ALL
    return (_bits(simd.splat(values, 0.0) > one + other) | unused) == _ALL


@step
def _judge_rows(checklist: Checklist, lanes: Lanes, tolerance: float, nonlinear_tolerance: float, used: int) -> None:
    recipe, values = checklist.recipe, lanes.values
    zero, first_row = simd.splat(values, 0.0), recipe.first[len(recipe.operation)]
    for row in range(len(checklist.sense)):
        term, is_nonlinear = first_row + row, checklist.is_nonlinear[row]
        is_plain = checklist.sense[row] == AT_MOST and checklist.product_start[row] == checklist.product_start[row + 1]
        is_long = recipe.start[term + 1] - recipe.start[term] >= _LONG_ROW
        if is_long and is_plain and tolerance and _has_room(recipe, term, values, used):
            lanes.holds[row] = _ALL
            continue
        allowed = lanes.loose if is_nonlinear else lanes.allowed
        constant = recipe.constant[term]
        value, leeway = zero, simd.splat(values, (nonlinear_tolerance if is_nonlinear else tolerance) * abs(constant))
        for entry in range(recipe.start[term], recipe.start[term + 1]):
            register, weight = recipe.register[entry], recipe.weight[entry]
            value += simd.splat(values, weight) * simd.load(values, register)
            leeway += simd.splat(values, abs(weight)) * simd.load(allowed, register)
        coefficients = zero
        for k in range(checklist.product_start[row], checklist.product_start[row + 1]):
            parameter, decision = checklist.factors[k, 0], checklist.factors[k, 1]
            weight = checklist.product_weight[k]
            coefficient = simd.splat(values, weight) * simd.load(values, parameter)
            variable = simd.load(values, decision)
            value += coefficient * variable
            coefficients += _magnitude(coefficient)
            leeway += _magnitude(coefficient) * simd.load(allowed, decision)
            leeway += simd.splat(values, abs(weight)) * simd.load(allowed, parameter) * _magnitude(variable)
        if checklist.may_vanish[row] and tolerance:
            for register in recipe.register[recipe.start[term] : recipe.start[term + 1]]:
                if register >= recipe.num_given:
                    coefficients += simd.load(lanes.floors, register)
            leeway += simd.where(coefficients == zero, simd.splat(values, CONSTANT_TOLERANCE), zero)
        value += simd.splat(values, constant)
        if checklist.sense[row] == BELOW:
            lanes.holds[row] = simd.to_bits(zero > value)
        elif checklist.sense[row] == EQUAL:
            lanes.holds[row] = simd.to_bits(leeway - _magnitude(value) >= zero)
        else:
            lanes.holds[row] = simd.to_bits(leeway - value >= zero)


@step
def _judge_nodes(checklist: Checklist, lanes: Lanes) -> None:
    holds, zero, one = lanes.holds, simd.splat(lanes.values, 0.0), simd.splat(lanes.values, 1.0)
    for node in range(len(checklist.need)):
        first, stop, count = checklist.child_start[node], checklist.child_start[node + 1], checklist.need[node]
        if count == 1:
            mask = 0
            for k in range(first, stop):
                mask |= holds[checklist.child[k]]
        elif count == stop - first:
            mask = _ALL
            for k in range(first, stop):
                mask &= holds[checklist.child[k]]
        else:
            total = zero
            for k in range(first, stop):
                total += simd.where(simd.from_bits(lanes.values, holds[checklist.child[k]]), one, zero)
            mask = _bits(total >= simd.splat(lanes.values, count))
        holds[len(checklist.sense) + node] = mask


@step
def _judge(
    checklist: Checklist, lanes: Lanes, sizes: np.ndarray, shares: tuple[float, float, float], used: int
) -> tuple[int, int]:
    """The lanes that are in their domain, and those that pass."""
    rounding, tolerance, nonlinear_tolerance = shares
    _allow(checklist, lanes, sizes, rounding, tolerance, lanes.allowed)
    if checklist.has_nonlinear:
        _allow(checklist, lanes, sizes, rounding, nonlinear_tolerance, lanes.loose)
    if checklist.has_functions and len(checklist.recipe.operation):
        _apply_functions(checklist, lanes, sizes, tolerance, nonlinear_tolerance, used)
    _judge_rows(checklist, lanes, tolerance, nonlinear_tolerance, used)
    _judge_nodes(checklist, lanes)
    passing = in_domain = _in_domain(checklist, lanes, tolerance)
    for root in checklist.roots:
        passing &= lanes.holds[root]
    return in_domain, passing


@step
def passes_alone(
    checklist: Checklist,
    lanes: Lanes,
    point: np.ndarray,
    parameters: np.ndarray,
    sizes: np.ndarray,
    shares: tuple[float, float, float],
) -> bool:
    """`Check.passes` for one sample, allocating nothing. `shares` are the rounding and the two tolerances."""
    for k in range(checklist.recipe.num_given):
        lanes.values[k, 0] = point[k] if k < len(point) else parameters[k - len(point)]
    return _judge(checklist, lanes, sizes, shares, 1)[1] & 1 == 1


@step
def _culprit(checklist: Checklist, lanes: Lanes, lane: int) -> int:
    for place in range(len(checklist.roots)):
        if not lanes.holds[checklist.roots[place]] >> lane & 1:
            return place
    return NOTHING


@step(_nrt=True)
def check_points(
    checklist: Checklist,
    points: np.ndarray,
    parameters: np.ndarray,
    sizes: np.ndarray,
    precision: np.ndarray,
    rounding: float,
    tolerance: float,
    nonlinear_tolerance: float,
    results: np.ndarray,
    culprits: np.ndarray,
) -> int:
    """`Check.passes`, for kernels too. Returns how many points fail."""
    recipe, width, failures = checklist.recipe, len(checklist.lower), 0
    assert points.shape[1] == len(sizes) == width and len(parameters) == len(points)
    assert parameters.shape[1] >= recipe.num_given - width  # Any further columns are ignored.
    assert len(precision) in (1, recipe.num_given - width) and len(culprits) in (0, len(points))
    shares = rounding, tolerance, nonlinear_tolerance
    count = recipe.num_given + len(recipe.operation)
    memory = np.zeros((4 if len(recipe.operation) else 2, count, _LANES))
    lanes = Lanes(
        values=memory[0],
        allowed=memory[1],
        loose=memory[-2],
        floors=memory[-1],
        precisions=np.full(count, DOUBLE, np.int8),
        holds=np.empty(len(checklist.sense) + len(checklist.need), np.int64),
    )
    load_precisions(recipe, precision, width, lanes.precisions)
    for first in range(0, len(points), _LANES):
        used = min(_LANES, len(points) - first)
        _load(points, first, used, width, lanes.values, 0)
        _load(parameters, first, used, recipe.num_given - width, lanes.values, width)
        in_domain, passing = _judge(checklist, lanes, sizes, shares, used)
        for lane in range(used):
            results[first + lane] = passing >> lane & 1
            failures += not results[first + lane]
            if len(culprits):
                culprits[first + lane] = _culprit(checklist, lanes, lane) if in_domain >> lane & 1 else DOMAIN
    return failures


check_batch = kernel(check_points.py_func)
