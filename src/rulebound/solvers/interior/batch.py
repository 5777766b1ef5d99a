"""Samples into lanes and back: scaling, switching off columns, and gradients to the features."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.table import EQUAL, Table, fill, pull_back
from rulebound.solvers.interior.ldl import LANES
from rulebound.solvers.interior.method import LaneSystem, minimise, solve_adjoint

_MAX_SPREAD = 2e5  # Beyond it the small columns' share of the objective is lost in rounding.


class LaneProgram(NamedTuple):
    """A quadratic program whose data are affine in features.

    Row 0 of `table` is the linear cost, and the others are constraints. Each sample also gives a size to each group of
    columns: about how large those variables are, or 0 to fix them at zero.
    """

    table: Table
    group: np.ndarray
    cap: np.ndarray  # No column counts as larger than this.
    hessian_row: np.ndarray  # One triangle, the diagonal included.
    hessian_column: np.ndarray
    hessian_value: np.ndarray
    nudge: np.ndarray  # Added to the cost after scaling, to break ties.


class Places(NamedTuple):
    """Where the program's parts are in the system."""

    variable: np.ndarray
    row: np.ndarray
    entry: np.ndarray
    hessian: np.ndarray  # Unused on the diagonal.


class LaneWorkspace(NamedTuple):
    program: LaneProgram
    places: Places
    system: LaneSystem
    data: np.ndarray
    data_gradient: np.ndarray
    row_scale: np.ndarray  # [lane, row]
    spread: np.ndarray  # [lane]: the largest size among the columns with a cost, over the smallest.


@step(forceinline=True)
def _size(space: LaneWorkspace, sizes: np.ndarray, column: int) -> float:
    return min(sizes[space.program.group[column]], space.program.cap[column])


@step
def _load_rows(space: LaneWorkspace, lane: int, sizes: np.ndarray) -> None:
    table, system = space.program.table, space.system
    for row in range(1, len(table.sense)):
        largest, side, place = 0.0, space.data[len(table.column) + row], LANES * space.places.row[row] + lane
        for entry in range(table.start[row], table.start[row + 1]):
            largest = max(largest, abs(space.data[entry]) * _size(space, sizes, table.column[entry]))
        scale = space.row_scale[lane, row] = 1 / max(largest, abs(side)) if largest else 0.0
        for entry in range(table.start[row], table.start[row + 1]):
            value = scale * space.data[entry] * _size(space, sizes, table.column[entry])
            system.factor.entries[LANES * space.places.entry[entry] + lane] = value
        system.side[place] = scale * side if largest or table.sense[row] == EQUAL else 1.0
        system.curvature[place] = 0.0


@step
def _load_objective(space: LaneWorkspace, lane: int, sizes: np.ndarray) -> None:
    program, table, system, variable = space.program, space.program.table, space.system, space.places.variable
    largest, finest, coarsest = 0.0, np.inf, 0.0
    for entry in range(table.start[1]):
        size = _size(space, sizes, table.column[entry])
        largest, finest, coarsest = max(largest, abs(space.data[entry]) * size), min(finest, size), max(coarsest, size)
    for k in range(len(program.hessian_value)):
        size = _size(space, sizes, program.hessian_row[k]) * _size(space, sizes, program.hessian_column[k])
        largest = max(largest, abs(program.hessian_value[k]) * size)
    # Where columns differ in size, the objective is scaled for one midway, so that the small ones keep some digits.
    space.spread[lane] = coarsest / finest
    scale = space.row_scale[lane, 0] = (space.spread[lane] if len(program.hessian_value) else 1.0) / (largest or 1.0)
    for i in range(len(variable)):
        system.side[LANES * variable[i] + lane] = -program.nudge[i] if _size(space, sizes, i) else 0.0
    for entry in range(table.start[1]):
        i = table.column[entry]
        system.side[LANES * variable[i] + lane] -= scale * space.data[entry] * _size(space, sizes, i)
    for k in range(len(program.hessian_value)):
        i, j = program.hessian_row[k], program.hessian_column[k]
        value = scale * program.hessian_value[k] * _size(space, sizes, i) * _size(space, sizes, j)
        if i == j:
            system.curvature[LANES * variable[i] + lane] = value
        else:
            system.factor.entries[LANES * space.places.hessian[k] + lane] = value


@step
def _load(space: LaneWorkspace, samples: np.ndarray, features: np.ndarray, sizes: np.ndarray) -> None:
    """Fill the lanes with up to that many samples, repeating the last."""
    for lane in range(LANES):
        b = samples[min(lane, len(samples) - 1)]
        fill(space.program.table, features[b], space.data)
        _load_rows(space, lane, sizes[b])
        _load_objective(space, lane, sizes[b])


@kernel(_nrt=False)
def solve_batch(
    space: LaneWorkspace,
    samples: np.ndarray,
    features: np.ndarray,
    sizes: np.ndarray,
    points: np.ndarray,
    states: np.ndarray,
    multipliers: np.ndarray,
    errors: np.ndarray,
    proximal: float,
    to_boundary: float,
) -> None:
    """For the listed samples, fill in the leading variables, what `pull_batch` needs, the multipliers and the error."""
    for first in range(0, len(samples), LANES):
        group = samples[first : first + LANES]
        _load(space, group, features, sizes)
        minimise(space.system, proximal, to_boundary)
        for lane, b in enumerate(group):
            errors[b] = space.system.error[lane] if space.spread[lane] <= _MAX_SPREAD else np.inf
            for k in range(states.shape[1]):
                states[b, k] = space.system.best[LANES * k + lane]
            for i in range(points.shape[1]):
                points[b, i] = states[b, space.places.variable[i]] * _size(space, sizes[b], i)
            for row in range(1, multipliers.shape[1]):
                scale = space.row_scale[lane, row] / space.row_scale[lane, 0]
                multipliers[b, row] = states[b, space.places.row[row]] * scale


@step
def _pull_to_data(space: LaneWorkspace, lane: int, sizes: np.ndarray, state: np.ndarray) -> None:
    table, adjoint = space.program.table, space.system.point
    for row in range(len(table.sense)):
        place, scale = space.places.row[row], space.row_scale[lane, row]
        multiplier, response = (state[place], adjoint[LANES * place + lane]) if row else (1.0, 0.0)
        if multiplier == 0 and table.sense[row] != EQUAL:
            response = 0.0  # Exactly, since the row's functions of the parameters may have an infinite slope.
        space.data_gradient[len(table.column) + row] = scale * response
        for entry in range(table.start[row], table.start[row + 1]):
            i = space.places.variable[table.column[entry]]
            size = _size(space, sizes, table.column[entry])
            space.data_gradient[entry] = -scale * size * (multiplier * adjoint[LANES * i + lane] + response * state[i])


@kernel(_nrt=False)
def pull_batch(
    space: LaneWorkspace,
    samples: np.ndarray,
    features: np.ndarray,
    sizes: np.ndarray,
    states: np.ndarray,
    gradients: np.ndarray,
    to_features: np.ndarray,
) -> None:
    """Given gradients in the leading variables, add those in the features to `to_features`."""
    system = space.system
    for first in range(0, len(samples), LANES):
        group = samples[first : first + LANES]
        _load(space, group, features, sizes)
        for lane, b in enumerate(group):
            for k in range(states.shape[1]):
                system.best[LANES * k + lane], system.side[LANES * k + lane] = states[b, k], 0.0
            for i in range(gradients.shape[1]):
                system.side[LANES * space.places.variable[i] + lane] = gradients[b, i] * _size(space, sizes[b], i)
        solve_adjoint(system)
        for lane, b in enumerate(group):
            _pull_to_data(space, lane, sizes[b], states[b])
            pull_back(space.program.table, space.data_gradient, to_features[b])
