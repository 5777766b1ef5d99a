"""The backward pass. Near its input, a projection is the orthogonal one onto the face where it landed."""

from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.status import FEASIBLE
from rulebound.programs.table import Table, fill, full_residual, highest_piece, pull_back, residual
from rulebound.solvers.outputs import AT_PREDICTION, FREE
from rulebound.solvers.search.plan import SearchPlan
from rulebound.solvers.search.qr import ActiveQR, append_if_independent, new_qr, solve_rates, split
from rulebound.solvers.vectors import add_scaled, clear, copy

_TIE = 1e-10  # Pieces of a maximum are equal if they differ by less than this share of their row's terms.


@dataclass
class BackwardSpace:
    """One thread's workspace. Each equation of a face is a signed sum of the table's rows, its terms."""

    table: Table
    scale: np.ndarray
    order: np.ndarray
    column: np.ndarray
    parts: np.ndarray
    data: np.ndarray
    data_gradient: np.ndarray
    basis: ActiveQR
    normal: np.ndarray
    pull: np.ndarray  # In the plan's order: the incoming gradient, then what the equations leave of it.
    weight: np.ndarray  # For each equation, the gradient in its right-hand side.
    term_start: np.ndarray
    term_row: np.ndarray
    term_sign: np.ndarray
    num_terms: int = 0


def new_backward_space(table: Table, scale: np.ndarray, plan: SearchPlan) -> BackwardSpace:
    size, rank = (int(plan.parts[name].max(initial=0)) for name in ("size", "rank"))
    return BackwardSpace(
        table=table,
        scale=scale,
        order=plan.order,
        column=plan.column,
        parts=plan.parts,
        data=table.data.copy(),
        data_gradient=np.zeros(len(table.data)),
        basis=new_qr(size, rank),
        normal=np.zeros(size),
        pull=np.zeros(len(scale)),
        weight=np.zeros(rank + 1),
        term_start=np.zeros(rank + 2, np.int64),
        term_row=np.zeros(3 * table.num_rows, np.int64),
        term_sign=np.zeros(3 * table.num_rows),
    )


@step(forceinline=True)
def _add_term(adjoint: BackwardSpace, row: int, sign: float) -> None:
    adjoint.term_row[adjoint.num_terms], adjoint.term_sign[adjoint.num_terms] = row, sign
    adjoint.num_terms += 1


@step
def _close_equation(adjoint: BackwardSpace) -> None:
    """Add the equation of the latest terms to the basis, or drop it if the others imply it."""
    table, basis, first = adjoint.table, adjoint.basis, adjoint.term_start[adjoint.basis.rank]
    clear(adjoint.normal, basis.size)
    for k in range(first, adjoint.num_terms):
        for entry in range(table.start[adjoint.term_row[k]], table.start[adjoint.term_row[k] + 1]):
            value = adjoint.term_sign[k] * adjoint.data[entry] * adjoint.scale[table.column[entry]]
            adjoint.normal[adjoint.column[entry]] += value
    if append_if_independent(basis, adjoint.normal):
        adjoint.term_start[basis.rank] = adjoint.num_terms
    else:
        adjoint.num_terms = first


@step
def _add_row(adjoint: BackwardSpace, row: int, point: np.ndarray) -> None:
    """An active row with maxima gives an equation for each tie between pieces, and one with the highest pieces."""
    table, data, piece = adjoint.table, adjoint.data, row + 1
    tie = _TIE * full_residual(table, data, row, point)[1] if piece < table.stop[row] else 0.0
    while piece < table.stop[row]:
        first = piece
        best, piece = highest_piece(table, data, first, point)
        for other in range(first, piece):
            if other != best and residual(table, data, best, point)[0] - residual(table, data, other, point)[0] <= tie:
                _add_term(adjoint, best, 1.0)
                _add_term(adjoint, other, -1.0)
                _close_equation(adjoint)
    _add_term(adjoint, row, 1.0)
    piece = row + 1
    while piece < table.stop[row]:
        best, piece = highest_piece(table, data, piece, point)
        _add_term(adjoint, best, 1.0)
    _close_equation(adjoint)


@step
def _factorise(adjoint: BackwardSpace, pins: np.ndarray, active: np.ndarray, point: np.ndarray) -> None:
    basis = adjoint.basis
    basis.size, basis.rank, adjoint.num_terms = len(pins), 0, 0
    for i in range(basis.size):
        basis.free[i] = pins[i] == FREE
    for j in range(basis.size):
        if active[j] < 0:
            break
        is_new = True
        if adjoint.table.stop[active[j]] > active[j] + 1:  # A row with maxima may be active several times.
            for earlier in range(j):
                is_new = is_new and active[earlier] != active[j]
        if is_new:
            _add_row(adjoint, np.int64(active[j]), point)


@step
def _pull_through_rows(adjoint: BackwardSpace, offset: int, prediction: np.ndarray, point: np.ndarray) -> None:
    """Moving an equation moves the point; tilting it also turns the force that it exerts."""
    table, basis, pull = adjoint.table, adjoint.basis, adjoint.pull[offset:]
    for i in range(basis.size):
        output = adjoint.order[offset + i]
        adjoint.normal[i] = (prediction[output] - point[output]) / adjoint.scale[output]
    split(basis, adjoint.normal)
    solve_rates(basis)
    for j in range(basis.rank):
        for k in range(adjoint.term_start[j], adjoint.term_start[j + 1]):
            row, sign = adjoint.term_row[k], adjoint.term_sign[k]
            adjoint.data_gradient[len(table.column) + row] += sign * adjoint.weight[j]
            for entry in range(table.start[row], table.start[row + 1]):
                i, output = adjoint.column[entry], table.column[entry]
                turn = basis.rate[j] * basis.free[i] * pull[i] * adjoint.scale[output]
                adjoint.data_gradient[entry] -= sign * (turn + adjoint.weight[j] * point[output])


@step
def _pull_sample(
    adjoint: BackwardSpace,
    prediction: np.ndarray,
    point: np.ndarray,
    face: np.ndarray,
    to_data: bool,
    result: np.ndarray,
) -> None:
    table, basis, pins = adjoint.table, adjoint.basis, face[0]
    for k in range(len(adjoint.parts)):
        offset, size = adjoint.parts[k]["offset"], adjoint.parts[k]["size"]
        if not size or face[1, offset] < 0:
            continue
        _factorise(adjoint, pins[offset : offset + size], face[1][offset:], point)
        pull = adjoint.pull[offset:]
        split(basis, pull)
        solve_rates(basis)
        copy(adjoint.weight, basis.rate, basis.rank)
        for j in range(basis.rank):
            add_scaled(pull, -adjoint.weight[j], basis.normals[j], size)
        for i in range(size):
            pull[i] = basis.rest[i] if basis.free[i] else pull[i]  # The same, but accurate for nearly parallel rows.
        if to_data:
            _pull_through_rows(adjoint, offset, prediction, point)
    for variable in range(len(pins)):
        output, row = adjoint.order[variable], pins[variable]
        left = adjoint.pull[variable] / adjoint.scale[output]
        result[output] = left if row == FREE or row == AT_PREDICTION else 0.0  # noqa: SIM109
        if to_data and row >= 0:
            share = left / adjoint.data[table.start[row]]
            adjoint.data_gradient[len(table.column) + row] += share
            adjoint.data_gradient[table.start[row]] -= share * point[output]


@kernel(_nrt=False)
def pull_batch(
    adjoint: BackwardSpace,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    faces: np.ndarray,
    statuses: np.ndarray,
    gradients: np.ndarray,
    to_predictions: np.ndarray,
    to_features: np.ndarray,
) -> None:
    """Fill in the last two, which start at zero, for the samples that have a point. `to_features` may have width 0."""
    to_data = to_features.shape[1] > 0
    for b in range(len(predictions)):
        if statuses[b] > FEASIBLE:
            continue
        fill(adjoint.table, features[b], adjoint.data)
        for variable, output in enumerate(adjoint.order):
            adjoint.pull[variable] = gradients[b, output] * adjoint.scale[output]
        _pull_sample(adjoint, predictions[b], points[b], faces[b], to_data, to_predictions[b])
        if to_data:
            pull_back(adjoint.table, adjoint.data_gradient, to_features[b])
