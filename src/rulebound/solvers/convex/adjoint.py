"""The sparse method's backward kernels: one solve on the face of each answer."""

from typing import Any

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.solvers.convex import cones
from rulebound.solvers.convex.batch import load
from rulebound.solvers.convex.crossover import measure, solve_adjoint
from rulebound.solvers.convex.lanes import bits_of, get, get_lane, larger, number, put, put_lane, width_of
from rulebound.solvers.convex.system import EVERY_LANE, System, multiplier_of


@step(forceinline=True)
def _stiff_lanes(stiffness: np.ndarray, first: int, used: int, place: int) -> int:
    bits = 0
    for lane in range(used):
        bits |= int(stiffness[first + lane, place] > 1) << lane
    return bits


@step
def _load_face(system: System, first: int, used: int, x: np.ndarray, duals: np.ndarray, stiffness: np.ndarray) -> None:
    """Hold what the answers hold, with a side and a point of zeros."""
    limits, sides, own = system.limits, system.sides, system.cones
    for v in range(len(sides.nodes)):
        bits = 0
        for q in range(sides.start[v], sides.start[v + 1]):
            sides.is_active[q] = _stiff_lanes(stiffness, first, used, limits.place[q]) & ~bits
            bits |= sides.is_active[q]
        system.is_held[sides.nodes[v]] = bits
    for c in range(len(own.row)):
        own.on_surface[c] = _stiff_lanes(stiffness, first, used, own.place[c])
        own.at_tip[c] = _stiff_lanes(stiffness, first, used, own.member_place[own.start[c]])
        for lane in range(used):
            put_lane(system.face, own.row[c], lane, -duals[first + lane, own.place[c] - x.shape[1]])
            for i in range(own.start[c], own.start[c + 1]):
                put_lane(system.face, own.member[i], lane, x[first + lane, own.member_place[i]])
    cones.touch(system)
    for k in range(len(system.is_held)):  # This overwrites the system's cost, which `load` sets anew.
        put(system.side, k, number(system.side, 0.0))
        put(system.face, k, number(system.side, 0.0))


@step(forceinline=True)
def _held_lanes(system: System, q: int) -> int:
    return system.sides.is_active[q] if q < system.limits.inequalities else EVERY_LANE


@step
def _solve(
    system: System, size: Any, first: int, used: int, to_bounds: np.ndarray, to_cost: np.ndarray, is_rough: np.ndarray
) -> None:
    limits, rough = system.limits, bits_of(solve_adjoint(system, size))
    for lane in range(used):
        is_rough[first + lane] = rough >> lane & 1
    for j in range(to_cost.shape[1]):
        for lane in range(used):
            to_cost[first + lane, j] = -get_lane(system.face, system.variables[j], lane)
    for q in range(len(limits.node)):
        bits = _held_lanes(system, q)
        if bits:
            put(system.move, 0, multiplier_of(system, limits.node[q]) * limits.gain[q])
            for lane in range(used):
                if bits >> lane & 1:
                    to_bounds[first + lane, limits.place[q]] = get_lane(system.move, 0, lane)


@kernel(_nrt=False)
def pull_batch(
    system: System,
    theta: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    cotangent: np.ndarray,
    to_bounds: np.ndarray,
    to_cost: np.ndarray,
    is_rough: np.ndarray,
) -> None:
    """Fill in the `Adjoint` of `cotangent · x`. `to_bounds` comes as zeros."""
    width = width_of(system.side)
    for first in range(0, len(theta), width):
        used, size = min(width, len(theta) - first), number(system.side, 0.0)
        load(system, theta, first, used)
        _load_face(system, first, used, x, duals, stiffness)
        for j in range(x.shape[1]):
            for lane in range(used):
                put_lane(system.side, system.variables[j], lane, cotangent[first + lane, j])
        for k in range(len(system.is_held)):
            put(system.move, k, get(system.side, k))
            size = larger(size, abs(get(system.side, k)))
        _solve(system, size, first, used, to_bounds, to_cost, is_rough)


@kernel(_nrt=False)
def pull_duals_batch(
    system: System,
    theta: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    weights: np.ndarray,
    to_bounds: np.ndarray,
    to_cost: np.ndarray,
    is_rough: np.ndarray,
) -> None:
    """As `pull_batch`, for `weights · duals`. By the symmetry of K, each row that is held moves against its weight."""
    width, limits, n = width_of(system.side), system.limits, x.shape[1]
    for first in range(0, len(theta), width):
        used = min(width, len(theta) - first)
        load(system, theta, first, used)
        _load_face(system, first, used, x, duals, stiffness)
        for q in range(len(limits.node)):
            k, row = limits.node[q], limits.place[q] - n
            levels = system.face if system.factor.sign[k] > 0 else system.side
            for lane in range(used):
                if row >= 0 and _held_lanes(system, q) >> lane & 1:
                    put_lane(levels, k, lane, -weights[first + lane, row] * limits.gain[q])
        rows, columns, size, _ = measure(system)
        _solve(system, larger(size, larger(rows, columns)), first, used, to_bounds, to_cost, is_rough)
