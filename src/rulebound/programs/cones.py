"""Cones over a program's variables, and the smooth rows that touch them at a point."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SECOND_ORDER, EXPONENTIAL, POWER = "second-order", "exponential", "power"

_EDGE = 1e-9  # Beside a cone's largest member, a smaller one that cannot be negative is zero.
_STEEPEST = 50.0  # Of an exponent. Only a point far outside the cone has a larger one.


class Cone(NamedTuple):
    """`members` are variables with no bounds, each in one cone only.

    SECOND_ORDER `(t, s…)` is `‖s‖ <= t`, EXPONENTIAL `(x, y, z)` is `y·exp(x/y) <= z`, and POWER `(x, y, z)` is
    `|z| <= x^power · y^(1 − power)`. `row` is empty, with the bounds −∞ and 0. Its dual and stiffness are those of the
    cone's surface, as `touch` writes it. At a tip or on an edge, the members that are zero are held instead.
    """

    kind: str
    row: int
    members: np.ndarray
    power: float = 0.0


class Touch(NamedTuple):
    """A function `g <= 0` with `g(a·v) = a·g(v)`, at a point: its gradient, and its Hessian's entries."""

    normal: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    curvature: np.ndarray


def touch(cone: Cone, v: np.ndarray) -> Touch | None:
    """The surface near the members' values `v`, or None at a tip or on an edge."""
    if (v[_positive(cone)] <= 0).any():
        return None
    if cone.kind == SECOND_ORDER:  # g = (‖s‖²/t − t) / 2, whose Hessian is sparse.
        ratios, rest = v[1:] / v[0], np.arange(1, len(v))
        square, head = ratios @ ratios, np.zeros_like(rest)
        curvature = np.concatenate([[square], -ratios, -ratios, np.ones(len(rest))]) / v[0]
        rows, columns = np.r_[0, head, rest, rest], np.r_[0, rest, head, rest]
        return Touch(np.append(-(square + 1) / 2, ratios), rows, columns, curvature)
    x, y, z = v
    if cone.kind == EXPONENTIAL:  # g = y·exp(x/y) − z
        ratio = min(x / y, _STEEPEST)
        normal, bend, size = [np.exp(ratio), (1 - ratio) * np.exp(ratio), -1.0], [1.0, -ratio], np.exp(ratio) / y
    else:  # g = |z| − x^a·y^(1 − a)
        a, mean = cone.power, x**cone.power * y ** (1 - cone.power)
        normal, bend, size = [-a * mean / x, (a - 1) * mean / y, np.sign(z)], [1 / x, -1 / y], a * (1 - a) * mean
    return Touch(np.array(normal), np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), size * np.outer(bend, bend).ravel())


def settle(
    cones: Sequence[Cone], x: np.ndarray, multipliers: np.ndarray, duals: np.ndarray, stiffness: np.ndarray
) -> None:
    """Put an interior-point method's `x` on the tips and edges that it nears, and fill in the cones' duals `[m]` and
    stiffness `[n + m]`. `multipliers` `[n]` has the dual cones' vectors at the members."""
    for cone in cones:
        v, z = x[cone.members], multipliers[cone.members]
        size, dual_size, positive = np.abs(v).max(), np.abs(z).max(), _positive(cone)
        if _depth(cone, z, is_dual=True) > size:
            v[:] = 0.0
        elif cone.kind != SECOND_ORDER and (is_flat := v[positive] < _EDGE * size).any():
            v[positive[is_flat]] = 0.0
            if cone.kind == POWER:
                v[2] = 0.0
            else:
                v[0] = 0.0 if -v[0] < z[0] + _EDGE * size else v[0]
                v[2] = 0.0 if v[2] < z[2] else v[2]
        x[cone.members] = v
        if (surface := touch(cone, v)) is None:
            stiffness[cone.members] = np.where(v == 0, np.inf, 0.0)
        elif dual_size > _depth(cone, v, is_dual=False):
            duals[cone.row] = z @ surface.normal / (surface.normal @ surface.normal)
            stiffness[len(x) + cone.row] = np.inf


def are_on_same_parts(cones: Sequence[Cone], old: np.ndarray, new: np.ndarray) -> bool:
    """Whether a step has kept each point on its smooth part, or on its edge, where `touch` no longer holds it."""
    for cone in cones:
        before, after, positive = old[cone.members], new[cone.members], _positive(cone)
        is_outside = cone.kind == EXPONENTIAL and not after[1] and (after[0] > 0 or after[2] < 0)
        if is_outside or (np.sign(before[positive]) != np.sign(after[positive])).any():
            return False
    return True


def _positive(cone: Cone) -> np.ndarray:
    """The members that are positive wherever the surface is smooth."""
    return np.array({SECOND_ORDER: [0], EXPONENTIAL: [1], POWER: [0, 1]}[cone.kind])


def _depth(cone: Cone, v: np.ndarray, *, is_dual: bool) -> float:
    """About how far `v` is inside the cone, or inside its dual."""
    if is_dual and cone.kind == EXPONENTIAL:
        v = np.array([v[0] - v[1], -v[0], v[2]])
    elif is_dual and cone.kind == POWER:
        v = v / [cone.power, 1 - cone.power, 1.0]
    surface = touch(cone, v)
    if surface is None:
        return 0.0
    return min(-(surface.normal @ v) / np.linalg.norm(surface.normal), v[_positive(cone)].min())
