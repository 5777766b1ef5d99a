"""The kernel that projects a batch: it loads each sample, and searches its parts one after another."""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import fetch_add
from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING
from rulebound.programs.status import FEASIBLE, INFEASIBLE, INVALID_INPUT, OPTIMAL, UNKNOWN
from rulebound.programs.table import BELOW, FIRST_PIECE, fill, full_residual
from rulebound.solvers.outputs import is_valid
from rulebound.solvers.search import domains, lagrangian
from rulebound.solvers.search.answer import SampleAnswer, record_single
from rulebound.solvers.search.branching import obeys_part
from rulebound.solvers.search.domains import LOWER, UPPER
from rulebound.solvers.search.face import RELATIVE_TOLERANCE, ActiveSet
from rulebound.solvers.search.nodes import Search, explore
from rulebound.solvers.search.plan import SearchPlan
from rulebound.solvers.search.rows import (
    RIVAL_ROUNDING,
    ROW_TOLERANCE,
    Sample,
    bound_leeway,
    has_whole_sum,
    is_interval,
    least_limit,
    margin_for,
    normalise,
    rival_accuracy,
    weigh_data,
)
from rulebound.solvers.search.state import require, undo
from rulebound.solvers.search.symmetry import link_orbits

UNFINISHED = -1
# Flags that are added to a status: rounding may have changed the answer; the prediction obeys a strict row, but is
# inside its margin.
DOUBTFUL, IN_MARGIN = 8, 16
STATUS_BITS = DOUBTFUL - 1

UNLIMITED = 2**62
_L1_WEIGHT = 2.0**24  # Of the L1 norm against the Euclidean term that breaks its ties, for a model of size one.
_FARTHEST_TARGET = 1024.0  # Times the largest limit, or the largest target that is inside its box.
_WIDENINGS = 8  # Of the strict margins, after which a sample is given up.
_ROUGHLY = 1e-6  # Of its terms: a strict row that is farther from its limit than this is outside any margin.
_ENOUGH = 0.5  # Of the margin that a row's terms call for.
_ONLY_MARGINS = 1e3 * ACCURACY  # Of its size. A smaller answer may owe itself to the strict margins.
_TINY = 1e-2  # Of its size. Where no output comes to this, the sizes say nothing of the sample's units.


@dataclass
class Worker:
    """All that one thread needs."""

    plan: SearchPlan
    search: Search
    is_l1: bool
    max_nodes: int
    plain_nodes: int  # A part that has a Lagrangian bound is first searched this far without it.
    leeway: np.ndarray  # `bound_leeway` of each variable, in the plan's order.
    shortfall: np.ndarray  # [1]: by how much the last sample's ½‖y − ŷ‖², or its L1 distance, may exceed the least.
    is_loaded: bool = False
    has_empty_domain: bool = False  # Among the constant ones.
    is_doubtful: bool = False
    smallest: float = math.inf  # Of the limits that are not zero, in the current sample,
    largest: float = 0.0
    constant_smallest: float = math.inf  # and in the constant rows.
    constant_largest: float = 0.0


@step
def _load_row(worker: Worker, row: int) -> None:
    sample = worker.search.state.sample
    if sample.table.sense[row] < FIRST_PIECE:
        normalise(sample, row, 0.0)
        size = min(abs(sample.rows.low[row]), abs(sample.rows.high[row]))
        if 0 < size < np.inf:
            worker.smallest, worker.largest = min(worker.smallest, size), max(worker.largest, size)


@step
def _load_constants(worker: Worker) -> None:
    """Load all rows and domains at zero features."""
    plan, state, sample = worker.plan, worker.search.state, worker.search.state.sample
    worker.smallest, worker.largest = np.inf, 0.0
    for slot in sample.table.slot:
        sample.data[slot] = sample.table.data[slot]
    for row in range(len(sample.table.sense)):
        _load_row(worker, row)
    num_empty = 0
    for variable, output in enumerate(plan.order):
        worker.leeway[variable] = bound_leeway(sample, output)
        num_empty += not domains.build(state.domains, sample.rows, variable)
    for variable in plan.varying_domains:
        num_empty -= state.domains.stop[variable] == state.domains.first[variable]
    worker.constant_smallest, worker.constant_largest = worker.smallest, worker.largest
    worker.is_loaded, worker.has_empty_domain = True, num_empty > 0


@step
def _load(worker: Worker, features: np.ndarray) -> bool:
    """Bring the rows and domains to a sample. Returns whether each variable has some value that it may take."""
    plan, state = worker.plan, worker.search.state
    if state.sample.tolerances.forgiveness or state.sample.tolerances.grain:
        weigh_data(state.sample, features)
    if not worker.is_loaded:
        _load_constants(worker)
    has_values = not worker.has_empty_domain
    if len(plan.varying_rows):
        worker.smallest, worker.largest = worker.constant_smallest, worker.constant_largest
        fill(state.sample.table, features, state.sample.data)
        for row in plan.varying_rows:
            _load_row(worker, row)
        for variable in plan.varying_domains:
            has_values &= domains.build(state.domains, state.sample.rows, variable)
    return has_values


@step
def _bring_targets_near(face: ActiveSet, largest_limit: float, largest: float) -> float:
    """In L1, how far a target is outside its box changes no answer, but a mask of −1e9 would take the others' digits.

    Returns the largest target.
    """
    reach = largest_limit
    for i in range(face.basis.size):
        reach = max(reach, abs(face.origin[i]))
    if not 0 < _FARTHEST_TARGET * reach < largest:
        return largest
    for i in range(face.basis.size):
        face.target[i] = min(max(face.target[i], -_FARTHEST_TARGET * reach), _FARTHEST_TARGET * reach)
    return _FARTHEST_TARGET * reach


@step
def _enter(worker: Worker, answer: SampleAnswer, part: np.void) -> None:
    """Set a part's target, box and scale."""
    state, face = worker.search.state, worker.search.state.face
    size, offset, largest = part["size"], part["offset"], 0.0
    for i in range(size):
        variable, output = offset + i, worker.plan.order[offset + i]
        first = state.domains.intervals[state.domains.first[variable]]
        last = state.domains.intervals[state.domains.stop[variable] - 1]
        lower, upper, target = first["low"], last["high"], answer.prediction[output] / state.sample.units.scale[output]
        face.lower[i], state.source[LOWER, i] = lower, first["low_row"]
        face.upper[i], state.source[UPPER, i] = upper, last["high_row"]
        face.target[i], face.origin[i] = target, min(max(target, lower), upper)
        face.leeway[i] = worker.leeway[variable]
        largest = max(largest, abs(target))
    face.basis.size, face.unit = size, min(largest, worker.smallest)
    if worker.search.has_extras and worker.is_l1:
        largest = _bring_targets_near(face, worker.largest, largest)
        face.kink = _L1_WEIGHT * 2.0 ** math.ceil(math.log2(max(largest, worker.largest) or 1.0))


@step
def _snaps_into_place(search: Search, answer: SampleAnswer, size: int) -> bool:
    """Whether moving each variable to its nearest allowed value is enough, in which case that is the answer."""
    state, face = search.state, search.state.face
    for i in range(size):
        face.point[i] = record_single(state, answer, state.offset + i)
    answer.active[state.offset], face.length, face.slack = -1, 0.0, -np.inf  # That is, with no tolerance.
    return obeys_part(state, search.scan, face.point)


@step
def _search_part(worker: Worker, answer: SampleAnswer, part: np.void, is_dualised: bool, hard_limit: int) -> None:
    search, state = worker.search, worker.search.state
    search.is_dualised = state.uses_symmetry = is_dualised
    state.face.num_enforced = 0
    if search.has_extras and is_dualised:
        for i in range(part["size"]):
            state.next_in_orbit[LOWER, i] = state.next_in_orbit[UPPER, i] = -1
        lagrangian.begin(state, search.dual)
        for k in range(part["family"], part["family_stop"]):
            link_orbits(state, worker.plan.families, k)
    if require(state, state.root):
        explore(search, answer, worker.max_nodes, hard_limit)
    undo(state, 0)


@step
def _project_part(worker: Worker, answer: SampleAnswer, part: np.void) -> int:
    search, state = worker.search, worker.search.state
    state.offset, state.root, state.num_gapped = part["offset"], part["root"], part["num_gapped"]
    if part["may_snap"] and _snaps_into_place(search, answer, part["size"]):
        return OPTIMAL
    _enter(worker, answer, part)
    search.num_nodes, search.cutoff, search.margin = 0, np.inf, 0.0
    state.is_complete, state.has_sharp_rules = True, part["has_sharp_rules"] > 0
    search.is_doubtful = state.face.is_ill_conditioned = False
    _search_part(worker, answer, part, False, worker.plain_nodes if part["is_dualised"] else UNLIMITED)
    if search.has_extras and part["is_dualised"] and not state.is_complete:
        _search_part(worker, answer, part, True, UNLIMITED)
    # `max_gap` may have pruned a better point.
    is_spared = search.max_gap > 0 and search.num_nodes > 1 and search.cutoff < np.inf
    if search.cutoff < np.inf and (is_spared or search.is_doubtful or not state.is_complete):
        excess, kink = search.best - max(min(search.lowest, search.cutoff), 0.0), state.face.kink
        worker.shortfall[0] += (excess + 0.5 * (search.best / kink) ** 2) / kink if kink else excess
    if state.is_complete:
        # One node's proof is checked, but the bounds that pruned others are not.
        worker.is_doubtful |= search.is_doubtful or (state.face.is_ill_conditioned and search.num_nodes > 1)
        if not (search.is_doubtful or is_spared):
            return OPTIMAL if search.cutoff < np.inf else INFEASIBLE
    return FEASIBLE if search.cutoff < np.inf else UNKNOWN


@step
def _project_parts(worker: Worker, answer: SampleAnswer) -> int:
    plan, state, status = worker.plan, worker.search.state, OPTIMAL
    worker.shortfall[0] = 0.0
    for variable in range(plan.num_single):
        record_single(state, answer, variable)
    for k in range(len(plan.parts)):
        outcome = _project_part(worker, answer, plan.parts[k])
        if outcome == INFEASIBLE:
            return INFEASIBLE
        status = max(status, outcome)
    return status


@step
def _widen_margins(worker: Worker, answer: SampleAnswer) -> bool:
    """If rounding the answer could break a strict row, fit all margins to its size and return true."""
    sample, point, is_at_risk = worker.search.state.sample, answer.point, False
    for row in worker.plan.strict_rows:
        if not is_interval(sample.rows, row):
            value, terms = full_residual(sample.table, sample.data, row, point)
            margin = sample.data[len(sample.table.column) + row] - sample.limit[row]
            if abs(value) < _ROUGHLY * terms + margin:
                is_at_risk |= max(margin, abs(value)) < _ENOUGH * margin_for(sample, row, terms)
    if is_at_risk:
        for row in worker.plan.strict_rows:
            normalise(sample, row, full_residual(sample.table, sample.data, row, point)[1])
    return is_at_risk


@step
def _is_in_margin(worker: Worker, prediction: np.ndarray) -> bool:
    """Whether the prediction obeys some strict row too narrowly, though none so narrowly that float32 sees a tie."""
    sample, is_inside = worker.search.state.sample, False
    for row in worker.plan.strict_rows:
        value, terms = full_residual(sample.table, sample.data, row, prediction)
        side = sample.data[len(sample.table.column) + row]
        if not 0 < -value < _ROUGHLY * terms + 2 * (side - sample.limit[row]) or has_whole_sum(sample, row):
            continue
        if -value < 2 * margin_for(sample, row, terms):
            if sample.tolerances.rounding > DOUBLE_ROUNDING and np.float32(side + value) == np.float32(side):
                return False
            is_inside |= value > sample.limit[row] - side or not is_interval(sample.rows, row)
    return is_inside


@step
def _extent(sample: Sample, answer: SampleAnswer) -> float:
    """The largest share of its size that any output comes to, before or after. Whole numbers have no units."""
    before = after = 0.0
    for output in range(len(answer.point)):
        if not sample.units.integer[output]:
            before = max(before, abs(answer.prediction[output]) / sample.units.size[output])
            after = max(after, abs(answer.point[output]) / sample.units.size[output])
    return max(before, after if after > _ONLY_MARGINS else least_limit(sample))


@step
def _project_safely(worker: Worker, answer: SampleAnswer, features: np.ndarray) -> int:
    """Project; again with finer margins if the sample is tiny; and with wider ones for as long as rounding could
    break a strict row."""
    sample = worker.search.state.sample
    widenings = 0
    status = _project_parts(worker, answer)
    while status <= FEASIBLE:
        extent = _extent(sample, answer)
        if sample.tolerances.extent == 1 and 0 < extent < _TINY:
            sample.tolerances.extent, worker.is_loaded = extent, False
            _load(worker, features)
        elif _widen_margins(worker, answer):
            widenings += 1
        else:
            break
        status = _project_parts(worker, answer) if widenings <= _WIDENINGS else UNKNOWN
    if widenings:
        for row in worker.plan.strict_rows:
            normalise(sample, row, 0.0)
    return status


@step
def project_sample(worker: Worker, answer: SampleAnswer, features: np.ndarray) -> int:
    """Returns the status, with its flags."""
    worker.search.state.face.work += 20 * len(answer.point)
    worker.search.first_work = worker.search.state.face.work
    status, flags = INVALID_INPUT, 0
    if is_valid(answer.prediction) and is_valid(features):
        worker.is_doubtful = False
        has_values = _load(worker, features)
        if worker.search.has_extras and len(worker.plan.strict_rows):
            status = _project_safely(worker, answer, features) if has_values else INFEASIBLE
            if _is_in_margin(worker, answer.prediction):
                flags = IN_MARGIN
            tolerances = worker.search.state.sample.tolerances
            worker.is_loaded = tolerances.extent == 1  # Margins that were made for a tiny sample suit no other.
            tolerances.extent = 1.0
        else:
            status = _project_parts(worker, answer) if has_values else INFEASIBLE
        if worker.is_doubtful:
            flags += DOUBTFUL
    if status > FEASIBLE:
        for output in range(len(answer.point)):
            answer.point[output] = np.nan
        for output in range(len(answer.rounded)):
            answer.rounded[output] = np.nan
    return status + flags


@step
def set_tolerances(
    worker: Worker,
    rounding: float,
    margin: float,
    extent: float,
    is_tight: bool,
    grain: float,
    forgiveness: float,
    spares_exact: bool,
    noise: float,
    least_floor: float,
) -> None:
    """Set a worker's `Tolerances`. `noise` is the largest of any coefficient that is a feature, and `least_floor`
    the least of the outputs' floors over their scales."""
    face, tolerances = worker.search.state.face, worker.search.state.sample.tolerances
    tolerances.rounding = rounding
    tolerances.margin = margin
    tolerances.extent = extent
    tolerances.is_tight = is_tight
    tolerances.forgiveness = forgiveness
    tolerances.spares_exact = spares_exact
    tolerances.grain = grain
    face.grain = (grain + 0.5 * forgiveness * ROW_TOLERANCE) * least_floor
    face.least_share = RIVAL_ROUNDING if rival_accuracy(worker.search.state.sample) else 0.0
    face.rounds = 2 if is_tight else 20
    face.share = max(RELATIVE_TOLERANCE, 0.5 * forgiveness * (ROW_TOLERANCE + noise))
    worker.is_loaded = False


configure = kernel(set_tolerances.py_func, is_light=True, _nrt=False)


@kernel(_nrt=False)
def load_sample(sample: Sample, features: np.ndarray, point: np.ndarray) -> None:
    """Bring all rows to a sample, with the margins that `point` calls for."""
    weigh_data(sample, features)
    fill(sample.table, features, sample.data)
    for row in range(len(sample.table.sense)):
        if sample.table.sense[row] < FIRST_PIECE:
            is_strict = sample.table.sense[row] == BELOW
            normalise(sample, row, full_residual(sample.table, sample.data, row, point)[1] if is_strict else 0.0)


@kernel(_nrt=False)
def project_batch(
    worker: Worker,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    rounded: np.ndarray,
    faces: np.ndarray,
    statuses: np.ndarray,
    queue: np.ndarray,
    chunk: int,
    patience: int,
) -> bool:
    """Project the `UNFINISHED` samples, taking `chunk` at a time from a queue that threads share; or without one, all.

    Stops between samples once its work passes `patience`, and within one once it passes the worker's allowance.
    Returns whether it came to the end.
    """
    face, first = worker.search.state.face, 0
    face.work = 0
    if len(queue):
        first = fetch_add(queue, chunk)
    else:
        for b in range(len(statuses)):
            statuses[b] = UNFINISHED
    while first < len(predictions):
        for b in range(first, min(first + chunk, len(predictions))):
            if face.work > patience:
                return False
            if statuses[b] == UNFINISHED:
                answer = SampleAnswer(
                    order=worker.plan.order,
                    prediction=predictions[b],
                    point=points[b],
                    rounded=rounded[b],
                    pins=faces[b, 0],
                    active=faces[b, 1],
                )
                status = project_sample(worker, answer, features[b])
                if face.work > face.allowance[0]:
                    return False
                statuses[b] = status
        first = fetch_add(queue, chunk) if len(queue) else len(predictions)
    return True


project_small_batch = kernel(project_batch.py_func, is_light=True, _nrt=False)  # For workers with no extras.
