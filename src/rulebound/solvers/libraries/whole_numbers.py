"""Exact whole numbers from a library that only makes them nearly whole.

A large coefficient makes much of an integer's last digits, so a library's optimum is only a lower bound. It stands if
the program with those integers fixed costs the same; otherwise the search branches on the integer that leaked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.programs.program import Instance, Vertex
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.simplex.switches import find_switches, without_switches

_LIBRARY_LIMIT = 1e7  # With larger entries, a library's cuts and presolve remove points that they should keep.
_GAP = 1e-9  # Of the cost's terms.
_MAX_NODES = 1000


def solve_whole(
    instance: Instance, search: Callable[[Instance], Vertex], solve_linear: Callable[[Instance], Vertex]
) -> Vertex:
    """The optimum, with the duals and the basis of the program that has its integers fixed."""
    assert instance.integer is not None
    switched, integers = find_switches(instance, _LIBRARY_LIMIT), np.flatnonzero(instance.integer)
    nodes, best, least = [instance], None, np.inf
    for _ in range(_MAX_NODES):
        node = nodes.pop()
        found = search(without_switches(node, switched))
        if found.status == UNBOUNDED:  # That may be only because a switch has lifted a row's bound.
            unfixed = [j for j in node.columns[switched] if node.lower[j] < node.upper[j]]
            if not unfixed:
                return found
            nodes += _split(node, unfixed[0], node.lower[unfixed[0]])
            continue
        bound, gap = node.cost @ found.x, _GAP * (1 + np.abs(node.cost) @ np.abs(found.x))
        if found.status <= FEASIBLE and bound < least - gap:
            whole = np.where(instance.integer, np.round(found.x) + 0.0, found.x)
            fixed = _with_bounds(node, integers, whole[integers], whole[integers])
            answer = solve_linear(without_switches(fixed, instance.integer[instance.columns])._replace(integer=None))
            if answer.status == UNBOUNDED:
                return answer
            if answer.status == OPTIMAL and node.cost @ answer.x < least:
                best, least = answer._replace(message=found.message), node.cost @ answer.x
            if bound < least - gap:
                nodes += _children(node, switched, found.x, whole)
        if found.status in (FEASIBLE, UNKNOWN):  # At a limit.
            return best._replace(status=FEASIBLE) if best else found._replace(status=UNKNOWN)
        if not nodes:
            return best or found._replace(status=INFEASIBLE)
    message = "the whole numbers have coefficients too large for their rows; tighten the bounds that they come from"
    return best._replace(status=FEASIBLE) if best else found._replace(status=UNKNOWN, message=message)


def _children(node: Instance, switched: np.ndarray, x: np.ndarray, whole: np.ndarray) -> list[Instance]:
    """The two sides of the integer that has most to do with the rows that rounding breaks; none if all are fixed."""
    assert node.integer is not None
    n, columns = len(x), node.columns
    levels = node.levels(whole)[n:]
    breaches = np.maximum(np.maximum(node.lower[n:] - levels, levels - node.upper[n:]), 0.0)
    leaks = np.minimum(breaches[node.rows], np.abs(node.entries) * np.where(switched, 1.0, np.abs(x - whole)[columns]))
    scores = np.where(node.integer & (node.lower[:n] < node.upper[:n]), np.bincount(columns, leaks, n), -1.0)
    j = scores.argmax()
    if scores[j] < 0:
        return []
    return _split(node, j, np.floor(np.clip(x[j], node.lower[j] + 0.25, node.upper[j] - 0.25)))


def _split(node: Instance, j: Any, below: float) -> list[Instance]:
    return [_with_bounds(node, j, node.lower[j], below), _with_bounds(node, j, below + 1, node.upper[j])]


def _with_bounds(instance: Instance, places: Any, lower: Any, upper: Any) -> Instance:
    changed = instance._replace(lower=instance.lower.copy(), upper=instance.upper.copy())
    changed.lower[places], changed.upper[places] = lower, upper
    return changed
