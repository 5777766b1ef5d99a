"""Compile rows on a few-valued variables into a reduced decision diagram (Bergman, Cire, van Hoeve and Hooker)."""

import itertools
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-12  # Within which a row holds. Its numbers are near one.
DIGITS = 13  # Slacks and cuts that agree to so many decimals are the same.
_MAX_WIDTH = 3000  # Nodes for one variable.


class Diagram(NamedTuple):
    """Node 0 is the end, children come before their parents, and the last node is the root.

    An edge chooses a cell of one variable, and the cells in its trail for the silent variables that follow that one.
    Cells are numbered through the whole block.
    """

    first_edge: np.ndarray
    child: np.ndarray
    cell: np.ndarray
    first_trail: np.ndarray
    trail: np.ndarray


def _expand(weights: np.ndarray, sides: np.ndarray, first_cell: np.ndarray) -> list[np.ndarray] | None:
    """For each variable, `[nodes, cells]`: the child, or −1. A node is the slack of each row that is under way."""
    least, most = (method.reduceat(weights, first_cell[:-1]) for method in (np.minimum, np.maximum))
    is_used = least < most
    sides, most = sides - least.sum(axis=0), most - least
    if (sides < -TOLERANCE).any():
        return None
    to_come = most[::-1].cumsum(axis=0)[::-1] - most
    is_under_way = (is_used.cumsum(axis=0) > 0) & (is_used[::-1].cumsum(axis=0)[::-1] > 0)
    states, layers = sides[None], []
    for k, (first, stop) in enumerate(itertools.pairwise(first_cell.tolist())):
        rows = np.flatnonzero(is_under_way[k])
        slack = states[:, None, rows] - (weights[first:stop, rows] - least[k, rows])
        slack = slack.reshape(len(states) * (stop - first), len(rows))
        alive = np.flatnonzero((slack >= -TOLERANCE).all(axis=1))
        slack = np.where(slack >= to_come[k, rows] - TOLERANCE, np.inf, slack)[alive]
        names: dict[bytes, int] = {}
        children = np.full(len(states) * (stop - first), -1)
        children[alive] = [names.setdefault(row.tobytes(), len(names)) for row in slack.round(DIGITS) + 0.0]
        if not 0 < len(names) <= _MAX_WIDTH:
            return None
        layers.append(children.reshape(len(states), -1))
        states = np.tile(sides, (len(names), 1))
        states[children[alive][:, None], rows] = slack
    return layers


def compile_diagram(
    weights: np.ndarray, sides: np.ndarray, first_cell: np.ndarray, is_silent: np.ndarray
) -> Diagram | None:
    """The choices of one cell for each variable whose `weights` `[cells, rows]` sum to at most `sides`.

    A silent variable's cell matters to nothing else, so one way through a run of them is as good as another.
    Returns None if the diagram is too wide, or empty.
    """
    if (layers := _expand(weights, sides, first_cell)) is None:
        return None
    nodes: dict[tuple[tuple[int, int], ...], int] = {}
    trails: list[tuple[int, ...]] = []
    ways: list[dict[int, tuple[int, ...]]] = [{0: ()}] * (layers[-1].max() + 1)  # To the next nodes that are kept.
    for k in reversed(range(len(layers))):
        first, above = int(first_cell[k]), list[dict[int, tuple[int, ...]]]()
        for children in layers[k].tolist():
            onward = [
                (cell, way) for cell, child in enumerate(children, first) if child >= 0 for way in ways[child].items()
            ]
            if k and is_silent[k]:
                above.append({node: (cell, *trail) for cell, (node, trail) in reversed(onward)})
                continue
            edges = tuple(sorted((cell, node) for cell, (node, _) in onward))
            if edges and edges not in nodes:
                nodes[edges] = len(nodes) + 1
                trails += [trail for _, (_, trail) in sorted(onward)]
            above.append({nodes[edges]: ()} if edges else {})
        ways = above
    if not ways[0]:
        return None
    cell, child = np.array([*itertools.chain(*nodes)]).T
    return Diagram(
        first_edge=np.cumsum([0, 0, *map(len, nodes)]),
        child=child,
        cell=cell,
        first_trail=np.cumsum([0, *map(len, trails)]),
        trail=np.array([*itertools.chain(*trails)], int),
    )
