"""The sparse method's Python driver."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.cones import Cone
from rulebound.solvers.convex.adjoint import pull_batch, pull_duals_batch
from rulebound.solvers.convex.batch import solve_batch
from rulebound.solvers.convex.lanes import LANES, new_lanes
from rulebound.solvers.convex.layout import Layout, Limits, split_data
from rulebound.solvers.convex.ldl import new_factor
from rulebound.solvers.convex.panels import plan_factor
from rulebound.solvers.convex.running import run_kernel
from rulebound.solvers.convex.system import EVERY_LANE, Cones, Sides, System

_FEW = 2  # So many samples go faster one by one than in lanes.
_MOST_BYTES = 2**30  # Of one thread's factors. Beyond it samples go one by one.


def sparse_seconds(nodes: int, entries: float, products: float) -> float:
    """A rough time for one sample in a batch, from the factors' entries and the products in a factorisation."""
    return 1e-7 * nodes + 1e-8 * entries + 6e-10 * products


def _pools(layout: Layout, values: np.ndarray) -> bool:
    """Whether a projection's active limits are likely to be found by only ever taking more up: where each row is a
    weighted sum, or where the rows order the variables along a tree."""
    rows, count = layout.matrix.rows - layout.n, layout.size - layout.n
    is_mixed = (np.bincount(rows, values > 0, count) > 0) & (np.bincount(rows, values < 0, count) > 0)
    is_one_sided = np.count_nonzero(layout.limits.node[: layout.limits.inequalities] >= layout.n) == count
    return bool(not is_mixed.any() or (is_one_sided and count < layout.n and len(rows) == 2 * count))


def _has_few_rows(layout: Layout) -> bool:
    """Whether all limits could be active at once, and none is a bound. Then guessing which are seldom goes round."""
    nodes = layout.limits.node
    return len(nodes) <= layout.n and bool((nodes >= layout.n).all())


class SparseMethod:
    """An interior-point method and a crossover, on eight samples a vector instruction. Any data may vary."""

    def __init__(self, layout: Layout, cones: Sequence[Cone], nominal: np.ndarray) -> None:
        n, hessian, limits, count = layout.n, layout.hessian, layout.limits, len(cones)
        members = np.concatenate([np.zeros(0, np.int64), *(cone.members for cone in cones)])
        start = np.cumsum([0, *(len(cone.members) for cone in cones)])
        owners, size = layout.size + np.repeat(np.arange(count), np.diff(start)), layout.size + 2 * count
        is_off = hessian.rows != hessian.columns
        pairs = [layout.matrix[:2], (hessian.rows[is_off], hessian.columns[is_off])]
        pairs += [(owners, members), (owners + count, members)]
        self._plan, position, numbers = plan_factor(size, *map(np.concatenate, zip(*pairs, strict=True)))
        in_matrix, in_hessian, in_rows, in_columns = np.split(numbers, np.cumsum([len(pair[0]) for pair in pairs[:3]]))

        order = np.arange(len(limits.node))
        order[: limits.inequalities] = np.argsort(position[limits.node[: limits.inequalities]], kind="stable")
        self._limits = Limits(
            node=position[limits.node[order]].astype(np.int32),
            sign=limits.sign[order],
            place=limits.place[order].astype(np.int32),
            gain=limits.gain[order],
            needs_room=limits.needs_room[order],
            inequalities=limits.inequalities,
        )
        # Where the parts of `System.data` end: the matrix, the curvature, the side and the bounds.
        self._ends = ends = np.cumsum([size + len(numbers) + 1, size, size, len(order)])
        slots = ends[0] + position[hessian.rows]
        slots[is_off] = in_hessian
        slots = np.concatenate([in_matrix, slots, ends[1] + position[:n], ends[2] + np.arange(len(order))])
        data = sparse.vstack([layout.matrix.data, hessian.data, -layout.cost, layout.bounds[order]], format="csr")
        self._constant, self._source = split_data(data, slots, ends[3], ends[1] + position[:n])

        self._variables, self._sign = position[:n].astype(np.int32), np.full(size, -1.0)
        self._sign[self._variables] = self._sign[position[layout.size + count :]] = 1.0
        values = layout.matrix.data @ np.append(1, nominal)
        squares = np.bincount(position[layout.matrix.rows], values**2, size)
        self._reach = np.maximum(squares, 1.0) ** -0.5
        places = n + np.array([cone.row for cone in cones], np.int64)
        rows, columns = np.split(position[layout.size :], 2)
        self._cones: dict[str, Any] = {
            "start": start,
            "member": position[members],
            "row": rows,
            "column": columns,
            "row_entry": in_rows,
            "column_entry": in_columns,
            "place": places,
            "member_place": members,
        }
        self._is_separable, self._width = not is_off.any(), len(nominal)
        is_easy = _pools(layout, values) if self._is_separable else _has_few_rows(layout)
        self._starts_cold = int((~is_off).sum()) == n and not cones and is_easy
        self.seconds = sparse_seconds(size, len(self._plan.rows), self._plan.products)
        self._spares: dict[int, Spares[Struct]] = {1: Spares(), LANES: Spares()}

    def solve(self, *arrays: np.ndarray) -> None:
        """The arguments of `solve_batch`."""
        self._run(solve_batch, arrays)

    def pull_back(self, *arrays: np.ndarray) -> None:
        """The arguments of `pull_batch`."""
        self._run(pull_batch, arrays)

    def pull_back_duals(self, *arrays: np.ndarray) -> None:
        """The arguments of `pull_duals_batch`."""
        self._run(pull_duals_batch, arrays)

    def _run(self, kernel: Callable[..., None], arrays: Sequence[np.ndarray]) -> None:
        count, arrays = len(arrays[0]), [np.ascontiguousarray(arrays[0]), *arrays[1:]]  # θ is read in blocks.
        width = 1 if count <= _FEW or 8 * LANES * len(self._plan.rows) > _MOST_BYTES else LANES
        run_kernel(kernel, arrays, self._spares[width], functools.partial(self._new_system, width), self.seconds, width)

    def _new_system(self, width: int) -> Struct:
        def lanes(count: int, *names: str) -> dict[str, Any]:
            return {name: new_lanes(count, width) for name in names}

        def flags(count: int, *names: str) -> dict[str, Any]:
            return {name: np.zeros(count, np.uint8) for name in names}

        limits, size, data = self._limits, len(self._sign), new_lanes(len(self._constant), width)
        data.T[:] = self._constant
        matrix, curvature, side, bound = np.split(data, self._ends[:3])
        nodes, start = np.unique(limits.node[: limits.inequalities], return_index=True)
        sides = Sides(
            nodes,
            np.append(start, limits.inequalities).astype(np.int32),
            **lanes(limits.inequalities, "slack", "dual", "miss", "inverse", "slack_move", "dual_move"),
            **flags(limits.inequalities, "is_present", "is_tight", "is_active"),
        )
        members, count = self._cones["member"], len(self._cones["row"])
        cones = Cones(
            **self._cones,
            **lanes(len(members), "curvature", "dual", "dual_move", "middle", "first", "second"),
            **lanes(count, "stretch"),
            **flags(count, "on_surface", "at_tip"),
        )
        cones.curvature[:] = curvature[members]
        is_equal = np.zeros(size, np.uint8)
        is_equal[limits.node[limits.inequalities :]] = EVERY_LANE
        system = System(
            source=self._source,
            data=data,
            curvature=curvature,
            side=side,
            bound=bound,
            factor=new_factor(self._plan, self._sign, matrix, width),
            limits=limits,
            sides=sides,
            cones=cones,
            variables=self._variables,
            reach=self._reach,
            is_equal=is_equal,
            is_held=is_equal.copy(),
            is_separable=self._is_separable,
            starts_cold=self._starts_cold,
            **lanes(size, "point", "face", "residual", "move"),
            **lanes(self._width, "theta"),
            **lanes(4, "measures"),
        )
        return Struct(system)
