"""The sparse method's forward kernel: samples into lanes, through its phases, and back."""

from typing import Any

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.simd import transpose, where
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.solvers.convex import cones, interior
from rulebound.solvers.convex.crossover import cross_over, least_multiplier, step_inside
from rulebound.solvers.convex.lanes import (
    LANES,
    bits_of,
    get,
    get_lane,
    mask_of,
    number,
    put,
    put_lane,
    smaller,
    width_of,
)
from rulebound.solvers.convex.layout import ABSENT, UNPROVED
from rulebound.solvers.convex.ldl import subtract_product
from rulebound.solvers.convex.system import EVERY_LANE, System, multiplier_of

_CROSSED = 1e-10  # Of their size: a node's limits that cross by more leave no point.
_GAPS = (3e-6, 1e-9, 1e-12, 1e-15)  # As shares of the start's. At each, the lanes that are left try to cross over.


@step
def load(system: System, theta: np.ndarray, first: int, used: int) -> None:
    """Fill the lanes with the samples from `first` on, repeating the last."""
    source, zero = system.source, number(system.side, 0.0)
    size = theta.shape[1]
    whole = size - size % LANES if used == LANES else 0
    for j in range(0, whole, LANES):
        transpose(theta, first * size + j, size, system.theta, j * LANES, LANES)
    for j in range(whole, size):
        for lane in range(width_of(system.side)):
            put_lane(system.theta, j, lane, theta[first + min(lane, used - 1), j])
    cones.straighten(system)
    for v in range(len(source.slot)):
        total = zero + source.base[v]
        for e in range(source.start[v], source.start[v + 1]):
            total = total + source.slope[e] * get(system.theta, source.parameter[e])
        put(system.data, source.slot[v], total)
    for i in range(len(system.cones.member)):
        put(system.cones.curvature, i, get(system.curvature, system.cones.member[i]))


@step
def _find_present(system: System) -> Any:
    """Of a node's limits on one side, only the first of the tightest is present. Returns the lanes where none cross."""
    limits, q, hopeful, last = system.limits, 0, mask_of(system.side, EVERY_LANE), number(system.side, 0.0)
    while q < limits.inequalities:
        stop, least = q + 1, get(system.bound, q)
        while (
            stop < limits.inequalities and limits.node[stop] == limits.node[q] and limits.sign[stop] == limits.sign[q]
        ):
            stop, least = stop + 1, smaller(least, get(system.bound, stop))
        if q and limits.node[q - 1] == limits.node[q]:
            hopeful = hopeful & ~(least + last < -_CROSSED * (abs(least) + 1.0))
        wanted, last = bits_of(least < ABSENT), least
        for own in range(q, stop):
            system.sides.is_present[own] = wanted & bits_of(get(system.bound, own) == least)
            system.sides.is_active[own] = 0
            wanted &= ~system.sides.is_present[own]
        q = stop
    return hopeful


@step
def _minimise(system: System) -> tuple[Any, Any]:
    """Returns the lanes that have an answer, and those of them that are proved. Phase −1 is a cold crossover."""
    hopeful, left = _find_present(system), number(system.side, 1.0)
    interior.start(system)
    done = proved = hopeful & ~hopeful
    for phase in range(-1 if system.starts_cold else 0, len(_GAPS)):
        if phase >= 0:
            hopeful, left = interior.approach(system, hopeful, left, _GAPS[phase])
        if bits_of(hopeful):
            found, shown = cross_over(system, hopeful, phase < 0)
            done, proved, hopeful = done | found, proved | shown, hopeful & ~found
        if not bits_of(hopeful):
            break
    return done, proved


@step
def _write_limits(system: System, first: int, done: int, x: np.ndarray, duals: np.ndarray, held: np.ndarray) -> None:
    """A limit counts as held only if its dual is not zero, so that a kink has one derivative however it is reached."""
    limits, least, n, scratch = system.limits, least_multiplier(system), x.shape[1], system.move
    for q in range(len(limits.node)):
        k, place, bits = limits.node[q], limits.place[q], done
        multiplier = multiplier_of(system, k)
        if q < limits.inequalities:
            bits &= system.sides.is_active[q] & bits_of(limits.sign[q] * multiplier > least)
            if system.factor.sign[k] > 0:
                bound, value = limits.sign[q] * get(system.bound, q), get(system.face, k)
                put(system.face, k, where(limits.sign[q] * value > get(system.bound, q), bound, value))
        if bits:
            put(scratch, 0, multiplier * -limits.gain[q])
            for lane in range(width_of(scratch)):
                if bits >> lane & 1:
                    held[first + lane, place] = np.inf
                    if place >= n:
                        duals[first + lane, place - n] = get_lane(scratch, 0, lane)


@kernel(_nrt=False)
def solve_batch(
    system: System,
    theta: np.ndarray,
    status: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    stiffness: np.ndarray,
    moves: np.ndarray,
) -> None:
    """Fill in the answers. The last three come as zeros, and `moves` may have no columns."""
    width, own, n = width_of(system.side), system.cones, x.shape[1]
    for first in range(0, len(theta), width):
        used = min(width, len(theta) - first)
        load(system, theta, first, used)
        found, proved = _minimise(system)
        done = bits_of(found) & (1 << used) - 1
        if bits_of(~found):  # The interior-point method has had the residuals since.
            cones.touch(system)
            subtract_product(system.factor, system.curvature, system.face, system.side, system.residual)
        _write_limits(system, first, done, x, duals, stiffness)
        for j in range(n):
            for lane in range(used):
                x[first + lane, j] = get_lane(system.face, system.variables[j], lane) if done >> lane & 1 else 0.0
        for lane in range(used):
            b = first + lane
            status[b] = OPTIMAL if bits_of(proved) >> lane & 1 else UNPROVED if done >> lane & 1 else UNKNOWN
            for c in range(len(own.row)):
                if (done & own.on_surface[c]) >> lane & 1:
                    duals[b, own.place[c] - n] = -get_lane(system.face, own.row[c], lane)
                    stiffness[b, own.place[c]] = np.inf
                elif (done & own.at_tip[c]) >> lane & 1:
                    for i in range(own.start[c], own.start[c + 1]):
                        stiffness[b, own.member_place[i]] = np.inf
        if moves.shape[1] and step_inside(system):
            for j in range(n):
                for lane in range(used):
                    moves[first + lane, j] = get_lane(system.move, system.variables[j], lane)
