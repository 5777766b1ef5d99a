"""The sparse method's records, and the steps that its phases share.

The unknowns are one vector: the variables, and the rows' multipliers. `K` is the Hessian bordered by the rows, and the
conditions of optimality are `K · unknowns = side`, but for the limits. All are in the factorisation's order.
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.simd import where
from rulebound.solvers.convex.lanes import get, mask_of, number, put
from rulebound.solvers.convex.layout import Limits, Source
from rulebound.solvers.convex.ldl import Factor

# Added to each pivot of data scaled to size one. The factorisation loses as many digits, which later steps win back.
PROXIMAL = 1e-8
EVERY_LANE = 255
# The lanes' own measures: the lengths and the duals of the start, and the objective's least and greatest slopes.
LENGTH, DUAL, FLATTEST, STEEPEST = range(4)


class Sides(NamedTuple):
    """The inequalities' state. Those of `nodes[v]` are `start[v]:start[v + 1]`."""

    nodes: np.ndarray
    start: np.ndarray
    slack: np.ndarray
    dual: np.ndarray  # The multiplier, which is zero for an absent limit, and only then.
    miss: np.ndarray  # sign · level + slack − bound
    inverse: np.ndarray  # Of the slack.
    slack_move: np.ndarray
    dual_move: np.ndarray
    is_present: np.ndarray  # These three have a bit for each lane.
    is_tight: np.ndarray  # As the interior-point method guesses.
    is_active: np.ndarray  # On the face.


class Cones(NamedTuple):
    """Second-order cones. Cone c has the members `start[c]:start[c + 1]`, its head first.

    What a cone adds to the Hessian is a diagonal, plus one outer product, less another. Two further unknowns, its `row`
    and its `column`, keep those sparse.
    """

    start: np.ndarray
    member: np.ndarray
    row: np.ndarray
    column: np.ndarray
    row_entry: np.ndarray  # For each member, its entries with those two.
    column_entry: np.ndarray
    place: np.ndarray  # Of each cone's row in the program `[n + m]`,
    member_place: np.ndarray  # and of each member.
    curvature: np.ndarray  # The members' own.
    dual: np.ndarray
    dual_move: np.ndarray
    middle: np.ndarray  # Nesterov and Todd's scaling point, on the unit hyperboloid,
    stretch: np.ndarray  # and for each cone the factor that goes with it.
    first: np.ndarray  # Scratch.
    second: np.ndarray
    on_surface: np.ndarray  # These two have a bit for each lane.
    at_tip: np.ndarray


class System(NamedTuple):
    source: Source
    theta: np.ndarray
    data: np.ndarray  # Its parts are `factor.matrix` and the next three.
    curvature: np.ndarray  # The diagonal of K.
    side: np.ndarray
    bound: np.ndarray
    factor: Factor
    limits: Limits
    sides: Sides
    cones: Cones
    variables: np.ndarray  # Their positions.
    reach: np.ndarray  # For each node, one over the typical length of its row.
    is_equal: np.ndarray  # These two have a bit for each lane.
    is_held: np.ndarray
    point: np.ndarray  # In the interior,
    face: np.ndarray  # and on a face.
    residual: np.ndarray
    move: np.ndarray
    measures: np.ndarray
    is_separable: bool  # Whether the Hessian is diagonal.
    starts_cold: bool  # Whether to try the crossover before any interior-point step.


@step
def set_diagonal(system: System, is_held: np.ndarray, rate: Any) -> None:
    """For the system in which the nodes that are held keep their levels, and the other rows do not exist.

    `rate` is a typical ratio of duals to lengths, which the proximal terms go by.
    """
    matrix, never = system.factor.matrix, number(system.side, np.inf)
    compliance = -PROXIMAL / rate
    for k in range(len(is_held)):
        mask = mask_of(matrix, is_held[k])
        if system.factor.sign[k] > 0:
            put(matrix, k, where(mask, never, get(system.curvature, k) + PROXIMAL * rate))
        else:
            put(matrix, k, where(mask, compliance, never))


@step(forceinline=True)
def level_of(system: System, point: np.ndarray, k: int) -> Any:
    """A variable's value, or a row's, given the `residual` of `point`."""
    return get(point, k) if system.factor.sign[k] > 0 else get(system.side, k) - get(system.residual, k)


@step(forceinline=True)
def multiplier_of(system: System, k: int) -> Any:
    """That of a node which is held, given the `residual` of `face`."""
    return get(system.residual, k) if system.factor.sign[k] > 0 else get(system.face, k)
