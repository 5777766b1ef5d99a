"""The kernel of an object file: one sample in float64, from its parameters to its checked answer.

It calls the layer's own steps, in the order of `DenseFirst.solve` and `CheckedSearch.solve`. Where those turn to the
precise search or to a library, it gives up with `UNKNOWN`.
"""

from dataclasses import dataclass

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.modeling.check import Lanes, passes_alone
from rulebound.modeling.checklist import Checklist
from rulebound.modeling.recipe import Recipe, compute, term_value
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNKNOWN
from rulebound.projection.filters import UNCHECKED, Filter, close_sides, filter_sample
from rulebound.solvers.search.answer import SampleAnswer
from rulebound.solvers.search.batch import DOUBTFUL, IN_MARGIN, STATUS_BITS, Worker, project_sample, set_tolerances

# Rows of `Deployment.attempts`. The finer ways of giving way follow, and then the thinner margins.
FIRST, CLOSED, WIDEST, FINER = range(4)
# Rows of `Deployment.points`.
BEST, FORGIVEN, RETRIED, TIGHT, NUM_POINTS = range(5)
# Rows of `Deployment.sizes` and `.shares`.
LENIENT, CLOSE, AS_GIVEN = range(3)


@dataclass
class Deployment:
    """A model, and all the room that a sample needs."""

    worker: Worker
    attempts: np.ndarray  # Records of `Tolerances`.
    first_margin: int  # The first attempt that has thinner margins.
    least_floor: float
    shrink: float  # Predictions are divided by this.
    has_filter: bool
    has_precise_search: bool
    has_fallback: bool
    filter: Filter
    functions: Recipe  # The features from the parameters, if they differ.
    registers: np.ndarray
    precisions: np.ndarray
    num_given: int
    limits: np.ndarray  # As for `close_sides`.
    checklist: Checklist
    lanes: Lanes
    sizes: np.ndarray  # As for `Check.passes`,
    shares: np.ndarray  # and its rounding and two tolerances.
    prediction: np.ndarray
    features: np.ndarray
    points: np.ndarray
    no_rounding: np.ndarray
    face: np.ndarray
    current: int = -1  # Twice the attempt that the worker is set up for, plus one if it is tight.
    has_given_up: bool = False


@step
def _load_features(own: Deployment, parameters: np.ndarray) -> None:
    recipe = own.functions
    for k in range(len(parameters)):
        own.features[k] = parameters[k]
    close_sides(own.limits, own.features)
    if len(own.features) > len(parameters):
        for k in range(len(parameters)):
            own.registers[k, 0] = own.features[k]
        compute(recipe, own.registers, own.precisions, 0)
        for k in range(len(parameters), len(own.features)):
            own.features[k] = term_value(recipe, recipe.first[len(recipe.operation)] + k, own.registers, 0)


@step
def _passes(own: Deployment, point: np.ndarray, standard: int) -> bool:
    shares = own.shares[standard, 0], own.shares[standard, 1], own.shares[standard, 2]
    return passes_alone(own.checklist, own.lanes, point, own.features, own.sizes[standard], shares)


@step(forceinline=True)
def _has_point(status: int) -> bool:
    return status & STATUS_BITS <= FEASIBLE


@step(forceinline=True)
def _is_unsolved(status: int) -> bool:
    """With no point, and not for want of nodes."""
    return status == INFEASIBLE or status == UNKNOWN | DOUBTFUL


@step
def _take(own: Deployment, slot: int, point: np.ndarray) -> None:
    for i in range(len(point)):
        own.points[slot, i] = point[i]


@step
def _search(own: Deployment, attempt: int, is_tight: bool, slot: int) -> int:
    """One unchecked solve."""
    if own.current != 2 * attempt + is_tight:
        own.current, new = 2 * attempt + is_tight, own.attempts[attempt]
        set_tolerances(
            own.worker,
            new["rounding"],
            new["margin"],
            new["extent"],
            is_tight,
            new["grain"],
            new["forgiveness"],
            False,
            0.0,
            own.least_floor,
        )
    own.worker.search.state.face.work = 0
    order, point = own.worker.plan.order, own.points[slot]
    answer = SampleAnswer(order, own.prediction, point, own.no_rounding, own.face[0], own.face[1])
    return project_sample(own.worker, answer, own.features)


@step
def _search_and_check(own: Deployment, attempt: int, is_tight: bool, slot: int) -> int:
    status = _search(own, attempt, is_tight, slot)
    is_lenient = own.attempts[attempt]["grain"] > 0 or own.attempts[attempt]["forgiveness"] > 0
    if _has_point(status) and not _passes(own, own.points[slot], LENIENT if is_lenient else CLOSE):
        return UNKNOWN | DOUBTFUL | status & IN_MARGIN
    return status


@step
def _resolve_doubt(own: Deployment, attempt: int, status: int, slot: int) -> int:
    if status & DOUBTFUL:
        other = _search_and_check(own, attempt, True, TIGHT) & ~IN_MARGIN
        is_news = not _has_point(status) and (_has_point(other) or other == INFEASIBLE)
        if other == OPTIMAL or is_news:
            _take(own, slot, own.points[TIGHT])
            status = other
    own.has_given_up |= own.has_precise_search and status & DOUBTFUL != 0
    return UNKNOWN | DOUBTFUL if status == INFEASIBLE | DOUBTFUL else status


@step
def _attempt(own: Deployment, attempt: int, slot: int) -> int:
    return _resolve_doubt(own, attempt, _search_and_check(own, attempt, False, slot) & ~IN_MARGIN, slot)


@step
def _try_while_unsolved(own: Deployment, status: int, first: int, stop: int) -> int:
    for attempt in range(first, stop):
        if own.has_given_up or not _is_unsolved(status):
            break
        other = _attempt(own, attempt, RETRIED)
        if _has_point(other):
            _take(own, BEST, own.points[RETRIED])
            status = other
    return status


@step
def _forgive(own: Deployment, status: int) -> int:
    widest = _attempt(own, WIDEST, FORGIVEN)
    if widest == INFEASIBLE:
        return INFEASIBLE
    status = _try_while_unsolved(own, status, FINER, own.first_margin)
    if _is_unsolved(status) and _has_point(widest):
        _take(own, BEST, own.points[FORGIVEN])
        return widest
    return status


@step
def _solve(own: Deployment) -> int:
    """Leaves the answer in `points[BEST]`."""
    if own.has_filter:
        status = filter_sample(own.filter, own.prediction, own.features, own.points[BEST], own.no_rounding, own.face)
        if status == OPTIMAL or (status == UNCHECKED and _passes(own, own.points[BEST], CLOSE)):
            return OPTIMAL
    own.has_given_up, status = False, _search_and_check(own, FIRST, False, BEST)
    if status & IN_MARGIN and _passes(own, own.prediction, AS_GIVEN) and _has_point(_search(own, CLOSED, False, TIGHT)):
        _take(own, BEST, own.prediction)
        return OPTIMAL
    status = _resolve_doubt(own, FIRST, status & ~IN_MARGIN, BEST)
    if _is_unsolved(status) and not own.has_given_up:
        status = _forgive(own, status)
    status = _try_while_unsolved(own, status, own.first_margin, len(own.attempts))
    return UNKNOWN if own.has_given_up or (own.has_fallback and status > OPTIMAL | DOUBTFUL) else status & STATUS_BITS


@step
def project(own: Deployment, prediction_address: int, parameters_address: int, output_address: int) -> int:
    """What C calls."""
    size = len(own.prediction)
    prediction = simd.array_at(prediction_address, size, own.features)
    output = simd.array_at(output_address, size, own.features)
    for i in range(size):
        own.prediction[i] = prediction[i] / own.shrink
    _load_features(own, simd.array_at(parameters_address, own.num_given, own.features))
    status = _solve(own)
    for i in range(size):
        output[i] = own.points[BEST, i] if status <= FEASIBLE else np.nan
    return status
