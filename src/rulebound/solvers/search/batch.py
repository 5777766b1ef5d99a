"""The kernel that projects a batch: it loads each sample, and searches its parts one after another."""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import fetch_add
from rulebound.programs.status import FEASIBLE, INFEASIBLE, INVALID_INPUT, OPTIMAL, UNKNOWN
from rulebound.programs.table import FIRST_PIECE, fill, full_residual
from rulebound.solvers.search import domains, lagrangian
from rulebound.solvers.search.answer import Answer, record_single
from rulebound.solvers.search.branching import obeys_part
from rulebound.solvers.search.domains import LOWER, UPPER
from rulebound.solvers.search.nodes import Search, explore
from rulebound.solvers.search.plan import Plan
from rulebound.solvers.search.rows import margin_share, normalise
from rulebound.solvers.search.state import require, undo
from rulebound.solvers.search.twins import link

UNFINISHED = -1

MAX_INPUT = 1e100  # Squares and products of larger numbers could overflow.
_L1_WEIGHT = 2.0**24  # Of the L1 norm against the Euclidean term that breaks its ties, for a model of size one.
_WIDENINGS = 8
_ROUNDING_RISK = 0.25  # Of the margin that a row's terms call for: twice the spacing of float32.


@dataclass
class Worker:
    """All that one thread needs."""

    plan: Plan
    search: Search
    is_l1: bool
    max_nodes: int
    plain_nodes: int  # A part that can be priced is first searched this far without.
    is_loaded: bool = False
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
def _load(worker: Worker, features: np.ndarray) -> None:
    """Bring the rows and domains to a sample. The constant ones are loaded once, at zero features."""
    plan, state = worker.plan, worker.search.state
    if not worker.is_loaded:
        for row in range(len(state.sample.table.sense)):
            _load_row(worker, row)
        for variable in range(len(plan.order)):
            domains.build(state.domains, state.sample.rows, variable)
        worker.is_loaded, worker.constant_smallest, worker.constant_largest = True, worker.smallest, worker.largest
    if len(plan.varying_rows):
        worker.smallest, worker.largest = worker.constant_smallest, worker.constant_largest
        fill(state.sample.table, features, state.sample.data)
        for row in plan.varying_rows:
            _load_row(worker, row)
        for variable in plan.varying_domains:
            domains.build(state.domains, state.sample.rows, variable)


@step
def _enter(worker: Worker, answer: Answer, part: np.void) -> None:
    """Set a part's target, box and scale."""
    state, face = worker.search.state, worker.search.state.face
    face.basis.size, largest = part["size"], 0.0
    for i in range(face.basis.size):
        variable = state.offset + i
        first = state.domains.intervals[state.domains.first[variable]]
        last = state.domains.intervals[state.domains.stop[variable] - 1]
        face.lower[i], state.source[LOWER, i] = first["low"], first["low_row"]
        face.upper[i], state.source[UPPER, i] = last["high"], last["high_row"]
        face.target[i] = answer.prediction[answer.order[variable]] / state.sample.units.scale[answer.order[variable]]
        face.origin[i] = min(max(face.target[i], face.lower[i]), face.upper[i])
        face.leeway[i] = (
            state.sample.units.leeway[answer.order[variable]] / state.sample.units.scale[answer.order[variable]]
        )
        largest = max(largest, abs(face.target[i]))
    face.unit = min(largest, worker.smallest)
    if worker.is_l1:
        face.kink = _L1_WEIGHT * 2.0 ** math.ceil(math.log2(max(largest, worker.largest) or 1.0))


@step
def _snaps_into_place(search: Search, answer: Answer, size: int) -> bool:
    """Whether moving each variable to its nearest allowed value is enough, in which case that is the answer."""
    state, face = search.state, search.state.face
    for i in range(size):
        face.point[i] = record_single(state, answer, state.offset + i)
    answer.active[state.offset], face.length, face.slack = -1, 0.0, -np.inf  # That is, with no tolerance.
    return obeys_part(state, search.scan, face.point)


@step
def _project_part(worker: Worker, answer: Answer, part: np.void) -> int:
    plan, search, state = worker.plan, worker.search, worker.search.state
    state.offset, state.root, state.num_gapped = part["offset"], part["root"], part["num_gapped"]
    if part["may_snap"] and _snaps_into_place(search, answer, part["size"]):
        return OPTIMAL
    _enter(worker, answer, part)
    search.num_nodes, search.cutoff, search.margin, state.is_complete = 0, np.inf, 0.0, True
    for phase in range(1 + part["is_priced"]):
        search.is_priced = state.has_twins = phase == 1
        state.face.num_enforced, state.has_sharp_rules = 0, part["has_sharp_rules"] > 0
        if search.is_priced:
            for i in range(part["size"]):
                state.twin[LOWER, i] = state.twin[UPPER, i] = -1
            lagrangian.begin(state, search.dual)
            for k in range(part["family"], part["family_stop"]):
                link(state, plan.families, k)
        if require(state, state.root):
            explore(search, answer, worker.max_nodes, worker.plain_nodes if phase < part["is_priced"] else 2**62)
        undo(state, 0)
        if state.is_complete:
            return OPTIMAL if search.cutoff < np.inf else INFEASIBLE
    return FEASIBLE if search.cutoff < np.inf else UNKNOWN


@step
def _project_parts(worker: Worker, answer: Answer) -> int:
    plan, state, status = worker.plan, worker.search.state, OPTIMAL
    for variable in range(len(plan.order)):
        if state.domains.stop[variable] == state.domains.first[variable]:
            return INFEASIBLE
    for variable in range(plan.num_single):
        record_single(state, answer, variable)
    for k in range(len(plan.parts)):
        outcome = _project_part(worker, answer, plan.parts[k])
        if outcome == INFEASIBLE:
            return INFEASIBLE
        status = max(status, outcome)
    return status


@step
def _widen_margins(worker: Worker, answer: Answer) -> bool:
    """If rounding the answer to float32 could break a strict row, fit all margins to its size and return true."""
    sample, point, is_at_risk = worker.search.state.sample, answer.point, False
    for row in worker.plan.strict_rows:
        value, size = full_residual(sample.table, sample.data, row, point)
        margin = sample.data[len(sample.table.column) + row] - sample.limit[row]
        is_at_risk = is_at_risk or max(margin, abs(value)) < _ROUNDING_RISK * margin_share(sample, row) * size
    for row in worker.plan.strict_rows if is_at_risk else worker.plan.strict_rows[:0]:
        normalise(sample, row, full_residual(sample.table, sample.data, row, point)[1])
    return is_at_risk


@step
def _is_valid(values: np.ndarray) -> bool:
    is_valid = True
    for k in range(len(values)):
        is_valid &= abs(values[k]) <= MAX_INPUT
    return is_valid


@step
def _project_safely(worker: Worker, answer: Answer) -> int:
    """Project, and again with wider margins for as long as rounding could break a strict row."""
    status = _project_parts(worker, answer)
    if status > FEASIBLE or not len(worker.plan.strict_rows):
        return status
    for attempt in range(_WIDENINGS + 1):
        if status > FEASIBLE or not _widen_margins(worker, answer):
            break
        status = _project_parts(worker, answer) if attempt < _WIDENINGS else UNKNOWN
    for row in worker.plan.strict_rows:
        normalise(worker.search.state.sample, row, 0.0)
    return status


@step
def _project_sample(worker: Worker, answer: Answer, features: np.ndarray) -> int:
    worker.search.state.face.work += 20 * len(answer.point)
    status = INVALID_INPUT
    if _is_valid(answer.prediction) and _is_valid(features):
        _load(worker, features)
        status = _project_safely(worker, answer)
    if status > FEASIBLE:
        for output in range(len(answer.point)):
            answer.point[output] = np.nan
        for output in range(len(answer.rounded)):
            answer.rounded[output] = np.nan
    return status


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
    grain: int,
    patience: int,
) -> None:
    """Project the `UNFINISHED` samples, taking `grain` at a time from a queue that threads share, if any.

    Stops between samples once its work passes `patience`, and within one once it passes the worker's allowance.
    """
    face, first = worker.search.state.face, fetch_add(queue, grain) if len(queue) else 0
    face.work = 0
    while first < len(predictions):
        for b in range(first, min(first + grain, len(predictions))):
            if face.work > patience:
                return
            if statuses[b] == UNFINISHED:
                answer = Answer(worker.plan.order, predictions[b], points[b], rounded[b], faces[b, 0], faces[b, 1])
                status = _project_sample(worker, answer, features[b])
                if face.work > face.allowance[0]:
                    return
                statuses[b] = status
        first = fetch_add(queue, grain) if len(queue) else len(predictions)
