"""Lagrangian relaxation of the rows that link blocks. A block alone is a shortest path through its decision diagram.

`ascend` lifts the dual bound, by the volume algorithm of Barahona and Anbil with a diagonal scaling. `repair` looks for
cells that meet the linking rows: block coordinate descent on the augmented Lagrangian, with a growing penalty.
"""

import math
from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import kernel, step

_BARRED = 1e100  # The cost of a cell that a sample's bounds leave nothing of.
_STRETCH = 3  # While some row is out of reach, a repair may take this many times its sweeps.
_SLACK = 1e-12  # Within which a linking row holds. Its numbers are near one.
_TINY = 1e-300  # Added to a weight, which may be zero, before dividing by it.
_SHARE_IF_BETTER, _SHARE_IF_WORSE = 0.7, 0.3  # Of the newest subgradient, in the direction of ascent.


@dataclass
class Blocks:
    # Block b has the diagram whose node v is first_node[b] + v, and its cells are counted from first_cell[b].
    first_node: np.ndarray
    root: np.ndarray
    first_cell: np.ndarray
    first_edge: np.ndarray
    child: np.ndarray
    edge_cell: np.ndarray
    first_trail: np.ndarray
    trail: np.ndarray
    first_priced: np.ndarray  # Each block's cells, but for those of silent variables.
    priced: np.ndarray
    # In a cell, a variable adds `entry_slope · x + entry_constant` to each `entry_row`.
    variable: np.ndarray
    cell_low: np.ndarray
    cell_high: np.ndarray
    first_entry: np.ndarray
    entry_row: np.ndarray
    entry_slope: np.ndarray
    entry_constant: np.ndarray
    weight: np.ndarray
    target: np.ndarray
    cell: np.ndarray
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray
    least_give: np.ndarray  # For each row, a floor under `give`:
    give: np.ndarray  # how fast its activity falls as its multiplier rises, with all variables kept in their cells.
    activity: np.ndarray
    multiplier: np.ndarray
    centre: np.ndarray  # The multipliers of the best bound,
    direction: np.ndarray  # and an average of recent subgradients.
    penalty: np.ndarray
    softness: np.ndarray  # Half the penalty's inverse.
    cell_cost: np.ndarray
    cell_x: np.ndarray
    value: np.ndarray
    order: np.ndarray
    newton_steps: int  # For a cell's value. One is exact if all linking rows are equalities.
    bound: float = -math.inf
    step_length: float = 1.0
    random_state: int = 1


@step(forceinline=True)
def _random(blocks: Blocks) -> float:
    """Uniform on [0, 1), by Lehmer's generator."""
    blocks.random_state = blocks.random_state * 48271 % 2147483647
    return blocks.random_state / 2147483647


@step(forceinline=True)
def _add_share(blocks: Blocks, j: int, sign: float) -> None:
    for entry in range(blocks.first_entry[blocks.cell[j]], blocks.first_entry[blocks.cell[j] + 1]):
        share = blocks.entry_slope[entry] * blocks.x[j] + blocks.entry_constant[entry]
        blocks.activity[blocks.entry_row[entry]] += sign * share


@step(forceinline=True)
def _stepped(blocks: Blocks, row: int, multiplier: float, activity: float, rate: float) -> float:
    """A multiplier after a proximal step: positive if it pushes down from the high side, negative from the low."""
    reach = rate * activity + multiplier
    return reach - min(max(reach, rate * blocks.low[row]), rate * blocks.high[row])


@step
def _price_cells(blocks: Blocks, b: int) -> None:
    """Each cell's best value under the multipliers, and its cost there."""
    for c in blocks.priced[blocks.first_priced[b] : blocks.first_priced[b + 1]]:
        j, slope, constant = blocks.variable[c], 0.0, 0.0
        for entry in range(blocks.first_entry[c], blocks.first_entry[c + 1]):
            slope += blocks.entry_slope[entry] * blocks.multiplier[blocks.entry_row[entry]]
            constant += blocks.entry_constant[entry] * blocks.multiplier[blocks.entry_row[entry]]
        weight, target, low, high = blocks.weight[j], blocks.target[j], blocks.cell_low[c], blocks.cell_high[c]
        x = min(max(target - slope / (weight + _TINY), low), high) if low < high else low
        cost = 0.5 * weight * (x - target) ** 2 + slope * x + constant
        blocks.cell_x[c], blocks.cell_cost[c] = x, cost if low <= high else _BARRED


@step(forceinline=True)
def _penalise_cell(blocks: Blocks, c: int, j: int) -> None:
    """As `_price_cells`, for the augmented Lagrangian. The activities lack this variable's share."""
    weight, target, low, high = blocks.weight[j], blocks.target[j], blocks.cell_low[c], blocks.cell_high[c]
    x = min(max(blocks.x[j], low), high)
    for _ in range(blocks.newton_steps * (low < high)):
        slope, curvature = weight * (x - target), weight + _TINY
        for entry in range(blocks.first_entry[c], blocks.first_entry[c + 1]):
            row, a = blocks.entry_row[entry], blocks.entry_slope[entry]
            activity = blocks.activity[row] + a * x + blocks.entry_constant[entry]
            force = _stepped(blocks, row, blocks.multiplier[row], activity, blocks.penalty[row])
            slope += a * force
            curvature += a * a * blocks.penalty[row] * (force != 0 or blocks.low[row] == blocks.high[row])
        x = min(max(x - slope / curvature, low), high)
    cost = 0.5 * weight * (x - target) ** 2
    for entry in range(blocks.first_entry[c], blocks.first_entry[c + 1]):
        row, share = blocks.entry_row[entry], blocks.entry_slope[entry] * x + blocks.entry_constant[entry]
        before = _stepped(blocks, row, blocks.multiplier[row], blocks.activity[row], blocks.penalty[row])
        after = _stepped(blocks, row, blocks.multiplier[row], blocks.activity[row] + share, blocks.penalty[row])
        cost += (after * after - before * before) * blocks.softness[row]
    blocks.cell_x[c], blocks.cell_cost[c] = x, cost if low <= high else _BARRED


@step
def _solve_block(blocks: Blocks, b: int) -> float:
    """Take the block's shortest path, add it to the rows' activities, and return its length."""
    first_edge, offset, value = blocks.first_edge[blocks.first_node[b] :], blocks.first_cell[b], blocks.value
    costs, node = blocks.cell_cost[offset:], blocks.root[b]
    for v in range(1, node + 1):
        least = np.inf
        for edge in range(first_edge[v], first_edge[v + 1]):
            length = value[blocks.child[edge]] + costs[blocks.edge_cell[edge]]
            least = length if length < least else least
        value[v] = least
    while node:
        edge = first_edge[node]
        while (
            edge + 1 < first_edge[node + 1] and value[blocks.child[edge]] + costs[blocks.edge_cell[edge]] > value[node]
        ):
            edge += 1
        c, node = offset + blocks.edge_cell[edge], blocks.child[edge]
        blocks.cell[blocks.variable[c]], blocks.x[blocks.variable[c]] = c, blocks.cell_x[c]
        _add_share(blocks, blocks.variable[c], 1.0)
        for k in range(blocks.first_trail[edge], blocks.first_trail[edge + 1]):
            blocks.cell[blocks.variable[offset + blocks.trail[k]]] = offset + blocks.trail[k]
    return value[blocks.root[b]]


@step
def _measure_give(blocks: Blocks) -> None:
    for row in range(len(blocks.give)):
        blocks.give[row] = blocks.least_give[row]
    for c in blocks.priced:
        j = blocks.variable[c]
        if blocks.cell[j] == c and blocks.cell_low[c] < blocks.x[j] < blocks.cell_high[c] and blocks.weight[j]:
            for entry in range(blocks.first_entry[c], blocks.first_entry[c + 1]):
                blocks.give[blocks.entry_row[entry]] += blocks.entry_slope[entry] ** 2 / blocks.weight[j]


@step
def _dual_value(blocks: Blocks) -> float:
    total = 0.0
    for row in range(len(blocks.low)):
        multiplier = blocks.multiplier[row]
        blocks.activity[row] = 0.0
        if multiplier != 0:
            total -= multiplier * (blocks.high[row] if multiplier > 0 else blocks.low[row])
    for b in range(len(blocks.root)):
        _price_cells(blocks, b)
        total += _solve_block(blocks, b)
    return total


@kernel(_nrt=False)
def ascend(blocks: Blocks, iterations: int, is_new: bool) -> float:
    """Lift the bound, and return it. `is_new` says that another sample has been loaded."""
    count = len(blocks.low)
    if is_new:
        blocks.bound, blocks.step_length, blocks.random_state = -np.inf, 1.0, 1
    for iteration in range(iterations):
        is_first = is_new and not iteration
        for row in range(count):
            if is_first:
                blocks.multiplier[row] = blocks.direction[row] = 0.0
            else:
                rate = blocks.step_length / blocks.give[row]
                blocks.multiplier[row] = _stepped(blocks, row, blocks.centre[row], blocks.direction[row], rate)
        value = _dual_value(blocks)
        is_better = value > blocks.bound
        share = 1.0 if is_first else _SHARE_IF_BETTER if is_better else _SHARE_IF_WORSE
        for row in range(count):
            blocks.direction[row] = share * blocks.activity[row] + (1 - share) * blocks.direction[row]
            if is_better:
                blocks.centre[row] = blocks.multiplier[row]
        if is_better:
            blocks.bound = value
            _measure_give(blocks)
        if is_better and not is_first:
            blocks.step_length = min(blocks.step_length * 1.3, 4.0)
        else:
            blocks.step_length = max(blocks.step_length * 0.7, 0.01)
    return blocks.bound


@kernel(_nrt=False)
def bound_at_multipliers(blocks: Blocks) -> float:
    """The bound at `multiplier`. Those of an optimal point prove it so, if any do."""
    return _dual_value(blocks)


@step
def _resolve_block(blocks: Blocks, b: int) -> None:
    """Solve a block again. Each variable is priced as if all others stayed as they are."""
    k, stop = blocks.first_priced[b], blocks.first_priced[b + 1]
    while k < stop:
        j = blocks.variable[blocks.priced[k]]
        _add_share(blocks, j, -1.0)
        while k < stop and blocks.variable[blocks.priced[k]] == j:
            _penalise_cell(blocks, blocks.priced[k], j)
            k += 1
        _add_share(blocks, j, 1.0)
    for c in blocks.priced[blocks.first_priced[b] : stop]:
        if blocks.cell[blocks.variable[c]] == c:
            _add_share(blocks, blocks.variable[c], -1.0)
    _solve_block(blocks, b)


@step
def _is_within_reach(blocks: Blocks) -> bool:
    """Whether each linking row, on its own, could be met without any variable leaving its cell."""
    least, most = blocks.penalty, blocks.softness
    for row in range(len(least)):
        least[row] = most[row] = blocks.activity[row]
    for c in blocks.priced:
        j = blocks.variable[c]
        if blocks.cell[j] == c and blocks.cell_low[c] < blocks.cell_high[c]:
            for entry in range(blocks.first_entry[c], blocks.first_entry[c + 1]):
                a = blocks.entry_slope[entry]
                if a != 0:
                    down, up = a * (blocks.cell_low[c] - blocks.x[j]), a * (blocks.cell_high[c] - blocks.x[j])
                    least[blocks.entry_row[entry]] += min(down, up)
                    most[blocks.entry_row[entry]] += max(down, up)
    is_within = True
    for row in range(len(least)):
        is_within &= least[row] <= blocks.high[row] + _SLACK and most[row] >= blocks.low[row] - _SLACK
    return is_within


@kernel(_nrt=False)
def repair(blocks: Blocks, sweeps: int, penalty: float, growth: float, noise: float) -> int:
    """Leave a choice in `cell` and `x`. It starts from the best multipliers, off by up to `noise` of their mean.

    Returns how many sweeps it took.
    """
    count, order, mean = len(blocks.low), blocks.order, 0.0
    for row in range(count):
        mean += abs(blocks.centre[row]) / count
    common = _random(blocks) - 0.5
    for row in range(count):
        change = noise * mean * (common + _random(blocks) - 0.5)
        blocks.multiplier[row] = blocks.centre[row] + change * (blocks.low[row] == blocks.high[row])
    _dual_value(blocks)
    for sweep in range(_STRETCH * sweeps):
        if sweep >= sweeps and _is_within_reach(blocks):
            return sweep
        _measure_give(blocks)
        for row in range(count):
            blocks.penalty[row], blocks.softness[row] = penalty / blocks.give[row], 0.5 * blocks.give[row] / penalty
        for k in range(len(order)):  # Fisher and Yates's shuffle.
            other = int(_random(blocks) * (k + 1))
            order[k] = order[other]
            order[other] = k
        for b in order:
            _resolve_block(blocks, b)
        for row in range(count):
            blocks.multiplier[row] = _stepped(
                blocks, row, blocks.multiplier[row], blocks.activity[row], blocks.penalty[row]
            )
        penalty *= growth
    return _STRETCH * sweeps
