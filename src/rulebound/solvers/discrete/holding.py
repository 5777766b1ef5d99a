"""Which rows hold a point in place: those that are tight, among the alternatives that it obeys with most room."""

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.programs.tree import RuleTree, needed_child


@kernel
def enforced_rows(tree: RuleTree, breach: np.ndarray) -> np.ndarray:
    """A mask of the rows in force, if each rule is obeyed by the children whose worst `breach` is least."""
    count = len(tree.need)
    scores, limits, scratch = np.full(count, -np.inf), np.zeros(count), np.zeros(count)
    for node in range(count - 1, -1, -1):
        if tree.need[node]:
            scores[node] = limits[node] = needed_child(tree, node, scores, scratch)
        for k in range(tree.row_start[node], tree.row_start[node + 1]):
            scores[node] = max(scores[node], breach[tree.row[k]])
    is_enforced, missing, node = np.zeros(len(breach), np.bool_), tree.need.copy(), 0
    for child in range(1, count):
        missing[tree.parent[child]] -= scores[child] < limits[tree.parent[child]]
    while node < count:
        above = tree.parent[node]
        if node and scores[node] >= limits[above]:
            if scores[node] > limits[above] or missing[above] <= 0:
                node = tree.end[node]
                continue
            missing[above] -= 1
        for k in range(tree.row_start[node], tree.row_start[node + 1]):
            is_enforced[tree.row[k]] = True
        node += 1
    return is_enforced
