"""Second-order cones in the sparse method: Nesterov and Todd's scaling in the interior, and Newton's on the surface.

`W` is the scaling, with `W z = W⁻¹ x` for a cone's members x and its duals z.
"""

from typing import Any

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import where
from rulebound.solvers.convex.lanes import add_to, bits_of, get, larger, mask_of, number, put, put_where, root
from rulebound.solvers.convex.system import DUAL, LENGTH, Cones, System


@step
def _gather(cones: Cones, c: int, nodes: np.ndarray, members: np.ndarray) -> None:
    for i in range(cones.start[c], cones.start[c + 1]):
        put(members, i, get(nodes, cones.member[i]))


@step
def _tail_product(cones: Cones, c: int, left: np.ndarray, right: np.ndarray) -> Any:
    total = number(left, 0.0)
    for i in range(cones.start[c] + 1, cones.start[c + 1]):
        total = total + get(left, i) * get(right, i)
    return total


@step
def _depth(cones: Cones, c: int, vector: np.ndarray) -> Any:
    """`√(t² − ‖s‖²)`."""
    head, length = get(vector, cones.start[c]), root(_tail_product(cones, c, vector, vector))
    return root((head - length) * (head + length))


@step
def _scale(cones: Cones, c: int, vector: np.ndarray, power: float) -> None:
    """Multiply by `W`, or with a `power` of -1 by its inverse."""
    head, stretch = cones.start[c], get(cones.stretch, c) if power > 0 else 1.0 / get(cones.stretch, c)
    own, lean, along = get(vector, head), get(cones.middle, head), _tail_product(cones, c, cones.middle, vector)
    put(vector, head, stretch * (lean * own + power * along))
    for i in range(head + 1, cones.start[c + 1]):
        put(vector, i, stretch * (get(vector, i) + (power * own + along / (lean + 1.0)) * get(cones.middle, i)))


@step
def _speed(cones: Cones, c: int, vector: np.ndarray, move: np.ndarray) -> Any:
    """One over the longest step that stays in the cone."""
    head, inverse = cones.start[c], 1.0 / _depth(cones, c, vector)
    along = (get(vector, head) * get(move, head) - _tail_product(cones, c, vector, move)) * inverse
    share, total = (along + get(move, head)) / (get(vector, head) * inverse + 1.0) * inverse, number(move, 0.0)
    for i in range(head + 1, cones.start[c + 1]):
        part = get(move, i) - share * get(vector, i)
        total = total + part * part
    return (root(total) - along) * inverse


@step
def start(system: System) -> None:
    cones, zero = system.cones, number(system.side, 0.0)
    for c in range(len(cones.row)):
        for i in range(cones.start[c], cones.start[c + 1]):
            put(system.point, cones.member[i], get(system.measures, LENGTH) if i == cones.start[c] else zero)
            put(cones.dual, i, get(system.measures, DUAL) if i == cones.start[c] else zero)
        cones.on_surface[c] = cones.at_tip[c] = 0


@step
def straighten(system: System) -> None:
    """Take out all that `touch` has put in."""
    cones, zero = system.cones, number(system.side, 0.0)
    for i in range(len(cones.member)):
        put(system.curvature, cones.member[i], get(cones.curvature, i))
        put(system.factor.matrix, cones.row_entry[i], zero)
        put(system.factor.matrix, cones.column_entry[i], zero)
    for k in cones.column:
        put(system.curvature, k, zero)


@step
def weigh(system: System, proximal: Any) -> Any:
    """Put `W⁻²` into the matrix, and return the sum of the products of members and duals."""
    cones, matrix, gap = system.cones, system.factor.matrix, number(system.side, 0.0)
    for c in range(len(cones.row)):
        head, x, z = cones.start[c], cones.first, cones.dual
        _gather(cones, c, system.point, x)
        inner = get(x, head) * get(z, head) + _tail_product(cones, c, x, z)
        x_depth, z_depth = _depth(cones, c, x), _depth(cones, c, z)
        half = 1.0 / root(2.0 + 2.0 * inner / (x_depth * z_depth))
        x_share, z_share, stiffness = half / x_depth, half / z_depth, z_depth / x_depth
        lean = get(x, head) * x_share + get(z, head) * z_share
        inverse = 1.0 / (2.0 * lean * lean - 1.0)
        put(cones.middle, head, lean)
        put(cones.stretch, c, root(x_depth / z_depth))
        put(matrix, cones.row_entry[head], number(x, 1.0))
        put(matrix, cones.row[c], -inverse / stiffness)
        put(matrix, cones.column[c], stiffness + proximal)
        row_share, column_share = -2.0 * lean * inverse, root(2.0 * inverse) * stiffness
        for i in range(head + 1, cones.start[c + 1]):
            middle = get(x, i) * x_share - get(z, i) * z_share
            put(cones.middle, i, middle)
            put(matrix, cones.row_entry[i], row_share * middle)
            put(matrix, cones.column_entry[i], column_share * middle)
            put(matrix, cones.member[i], get(cones.curvature, i) + stiffness + proximal)
        put(system.residual, cones.row[c], number(x, 0.0))
        put(system.residual, cones.column[c], number(x, 0.0))
        gap = gap + inner
    return gap


@step
def correct(system: System, aim: Any, trust: Any) -> None:
    """Turn the predictor's moves, in `second` and `dual_move`, into Mehrotra's pull on the members."""
    cones = system.cones
    x, dx, dz = cones.first, cones.second, cones.dual_move
    for c in range(len(cones.row)):
        head, stop = cones.start[c], cones.start[c + 1]
        _scale(cones, c, x, -1.0)
        _scale(cones, c, dx, -1.0)
        _scale(cones, c, dz, 1.0)
        wanted = aim - trust * (get(dx, head) * get(dz, head) + _tail_product(cones, c, dx, dz))
        for i in range(head + 1, stop):
            put(dz, i, -trust * (get(dx, head) * get(dz, i) + get(dz, head) * get(dx, i)))
        depth = _depth(cones, c, x)
        first = (get(x, head) * wanted - _tail_product(cones, c, x, dz)) / (depth * depth)
        put(dz, head, first)
        for i in range(head + 1, stop):
            put(dz, i, (get(dz, i) - first * get(x, i)) / get(x, head))
        _scale(cones, c, dz, -1.0)
        for i in range(head, stop):
            add_to(system.move, cones.member[i], get(dz, i))


@step
def follow(system: System, is_corrected: bool) -> tuple[Any, Any]:
    """Set the duals' moves. Returns one over the longest step, and the sum of the moves' products."""
    cones, matrix = system.cones, system.factor.matrix
    speed = products = zero = number(matrix, 0.0)
    for c in range(len(cones.row)):
        head, stiffness = cones.start[c], 1.0 / (get(cones.stretch, c) * get(cones.stretch, c))
        _gather(cones, c, system.point, cones.first)
        _gather(cones, c, system.move, cones.second)
        for i in range(head, cones.start[c + 1]):
            push = get(matrix, cones.row_entry[i]) * get(system.move, cones.row[c])
            if i > head:
                push = push + get(matrix, cones.column_entry[i]) * get(system.move, cones.column[c])
                push = push + stiffness * get(cones.second, i)
            move = (get(cones.dual_move, i) if is_corrected else zero) - push - get(cones.dual, i)
            put(cones.dual_move, i, move)
            products = products + move * get(cones.second, i)
        speed = larger(speed, _speed(cones, c, cones.first, cones.second))
        speed = larger(speed, _speed(cones, c, cones.dual, cones.dual_move))
        put(system.move, cones.row[c], zero)
        put(system.move, cones.column[c], zero)
    return speed, products


@step
def guess(system: System, lanes: Any) -> None:
    """Say from the interior point where each cone's answer lies."""
    cones, rate = system.cones, get(system.measures, LENGTH) / get(system.measures, DUAL)
    for c in range(len(cones.row)):
        _gather(cones, c, system.point, cones.first)
        x, x_tail = get(cones.first, cones.start[c]), root(_tail_product(cones, c, cones.first, cones.first))
        z, z_tail = get(cones.dual, cones.start[c]), root(_tail_product(cones, c, cones.dual, cones.dual))
        at_tip = x + x_tail < (z - z_tail) * rate
        cones.at_tip[c] = cones.at_tip[c] & ~bits_of(lanes) | bits_of(lanes & at_tip)
        on_surface = lanes & ~at_tip & ((z + z_tail) * rate > x - x_tail)
        cones.on_surface[c] = cones.on_surface[c] & ~bits_of(lanes) | bits_of(on_surface)
        put_where(system.face, cones.row[c], lanes, z)


@step
def touch(system: System) -> None:
    """Hold the tips at zero, and make each row `‖s‖ − t` to second order, where `face` is on the surface."""
    cones, matrix, zero = system.cones, system.factor.matrix, number(system.side, 0.0)
    for c in range(len(cones.row)):
        head, on_surface = cones.start[c], mask_of(matrix, cones.on_surface[c])
        for i in range(head, cones.start[c + 1]):
            system.is_held[cones.member[i]] = cones.at_tip[c]
            put_where(system.face, cones.member[i], mask_of(matrix, cones.at_tip[c]), zero)
        _gather(cones, c, system.face, cones.first)
        length = root(_tail_product(cones, c, cones.first, cones.first))
        inverse = where(on_surface, 1.0 / length, zero)
        stiffness = larger(zero, get(system.face, cones.row[c]) * inverse)
        system.is_held[cones.row[c]] = cones.on_surface[c]
        put_where(system.face, cones.row[c], ~on_surface, zero)
        put(system.face, cones.column[c], -length)
        put(system.curvature, cones.column[c], stiffness)
        put(matrix, cones.row_entry[head], number(matrix, -1.0))
        for i in range(head + 1, cones.start[c + 1]):
            normal = get(cones.first, i) * inverse
            put(matrix, cones.row_entry[i], normal)
            put(matrix, cones.column_entry[i], normal * stiffness)
            put(system.curvature, cones.member[i], get(cones.curvature, i) + stiffness)


@step
def review(system: System, lanes: Any, room: Any, slope: Any) -> tuple[Any, Any]:
    """Take up the surfaces that `face` has crossed, and leave those that pull. Returns the lanes that have changed,
    and those whose guess of a tip was wrong."""
    cones = system.cones
    has_changed = is_wrong = lanes & ~lanes
    for c in range(len(cones.row)):
        head = cones.start[c]
        on_surface, at_tip = mask_of(system.side, cones.on_surface[c]), mask_of(system.side, cones.at_tip[c])
        _gather(cones, c, system.residual, cones.second)
        is_pulled = root(_tail_product(cones, c, cones.second, cones.second)) + get(cones.second, head) > slope
        is_outside = root(_tail_product(cones, c, cones.first, cones.first)) - get(cones.first, head) > room
        flips = lanes & ~at_tip & where(on_surface, get(system.face, cones.row[c]) < -slope, is_outside)
        cones.on_surface[c] ^= bits_of(flips)
        has_changed = has_changed | flips
        is_wrong = is_wrong | (at_tip & is_pulled) | (on_surface & ~(get(cones.first, head) > room))
    return has_changed, is_wrong
