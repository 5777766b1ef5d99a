"""How far given points are from obeying the rules, in the rows' own units."""

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.table import (
    BELOW,
    EQUAL,
    Table,
    fill,
    full_residual,
    highest_piece,
    holds_at_zero,
    pull_back,
)
from rulebound.programs.tree import RuleTree, needed_child

_LEAST_BREACH = float(np.finfo(np.float32).tiny)  # Of a strict row that holds with equality: it is broken.
_SHARED_ERROR = 1e-3  # Each coordinate's error is also relative to this share of the largest one.


@step
def _row_breach(table: Table, data: np.ndarray, row: int, point: np.ndarray, sizes: np.ndarray, share: float) -> float:
    """Given the coordinates' `sizes`, forgives a `share` of the terms. A false condition is infinitely far off."""
    if table.start[row] == table.start[table.stop[row]]:
        return 0.0 if holds_at_zero(table.sense[row], data[len(table.column) + row]) else np.inf
    value = full_residual(table, data, row, point)[0]
    if table.sense[row] == BELOW:
        return max(value, _LEAST_BREACH) if value >= 0 else 0.0
    value = abs(value) if table.sense[row] == EQUAL else max(value, 0.0)
    return 0.0 if len(sizes) and value <= share * full_residual(table, data, row, sizes)[1] else value


@step
def _score(
    table: Table,
    tree: RuleTree,
    data: np.ndarray,
    point: np.ndarray,
    sizes: np.ndarray,
    share: float,
    work: np.ndarray,
    blame: np.ndarray,
) -> None:
    """Set `work[0]` to each node's breach, and `blame` to the row that it comes from, or -1."""
    scores = work[0]
    for node in range(len(tree.need) - 1, -1, -1):
        scores[node], blame[node] = 0.0, -1
        if tree.need[node]:
            scores[node], child = needed_child(tree, node, scores, work[1]), node + 1
            while child < tree.end[node] and blame[node] < 0:
                blame[node], child = blame[child] if scores[child] == scores[node] else -1, tree.end[child]
        for row in tree.row[tree.row_start[node] : tree.row_start[node + 1]]:
            breach = _row_breach(table, data, row, point, sizes, share)
            if breach > scores[node]:
                scores[node], blame[node] = breach, row


@kernel(is_light=True)
def measure(
    table: Table,
    tree: RuleTree,
    rules: np.ndarray,
    share: float,
    points: np.ndarray,
    features: np.ndarray,
    worst: np.ndarray,
    culprits: np.ndarray,
    choices: np.ndarray,
) -> None:
    """Fill in each sample's breach of the tree's root, the row to blame, and the first child of each of `rules` that
    holds, or -1. Given `rules`, a `share` of each row is forgiven. A sample with NaN or infinity gets NaN."""
    data, sizes = table.data.copy(), np.empty(points.shape[1] if len(rules) else 0)
    work, blame = np.empty((2, len(tree.need))), np.empty(len(tree.need), np.int64)
    for b in range(len(points)):
        largest = total = 0.0  # `total` becomes NaN if any input is not finite.
        for value in points[b]:
            largest, total = max(largest, abs(value)), total + 0 * value
        for value in features[b]:
            total += 0 * value
        for i in range(len(sizes)):
            sizes[i] = abs(points[b, i]) + _SHARED_ERROR * largest
        worst[b], culprits[b] = total, -1
        if total == 0:
            fill(table, features[b], data)
            _score(table, tree, data, points[b], sizes, share, work, blame)
            worst[b], culprits[b] = work[0, 0], blame[0] if work[0, 0] < np.inf else -1
        for k, rule in enumerate(rules):
            child, choice = rule + 1, 0
            while child < tree.end[rule] and work[0, child] > 0:
                child, choice = tree.end[child], choice + 1
            choices[b, k] = choice if total == 0 and child < tree.end[rule] else -1


@kernel
def pull_breach(
    table: Table,
    points: np.ndarray,
    features: np.ndarray,
    culprits: np.ndarray,
    gradients: np.ndarray,
    to_points: np.ndarray,
    to_features: np.ndarray,
) -> None:
    """Fill in the last two, which start at zero, with the gradients of `worst`."""
    data, data_gradient = table.data.copy(), np.zeros(len(table.data))
    for b in range(len(points)):
        row = culprits[b]
        if row < 0:
            continue
        fill(table, features[b], data)
        weight = -gradients[b] if full_residual(table, data, row, points[b])[0] < 0 else gradients[b]
        term, piece = row, row + 1
        while True:
            data_gradient[len(table.column) + term] -= weight
            for entry in range(table.start[term], table.start[term + 1]):
                to_points[b, table.column[entry]] += weight * data[entry]
                data_gradient[entry] += weight * points[b, table.column[entry]]
            if piece == table.stop[row]:
                break
            term, piece = highest_piece(table, data, piece, points[b])
        pull_back(table, data_gradient, to_features[b])
