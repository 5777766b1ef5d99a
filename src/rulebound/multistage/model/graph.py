"""The outcomes of a problem as a graph, with one layer for each stage.

A *node* is one outcome of a stage. A *fork* is a distribution over a stage's nodes, and each node leads to one fork of
the next stage. So a fork is all that the past says about the future: independent stages have one each, a Markov chain
one for each distinct row of its transitions, and a tree one for each distinct subtree.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

_DIGITS = 13  # Subtrees whose probabilities agree to so many digits are the same.


class Layer(NamedTuple):
    """One stage's nodes and forks."""

    outcomes: np.ndarray  # [K, W]
    chances: sparse.csr_array  # [F, K], with no stored zeros.
    leads_to: np.ndarray  # [K], a fork of the next layer, or 0 where the problem ends.

    def branches(self, forks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every branch of `forks`, one fork after the other: its fork's place in `forks`, its node and its chance."""
        owner, places = spans(self.chances.indptr, forks)
        return owner, self.chances.indices[places], self.chances.data[places]


class Graph(NamedTuple):
    """Paths start at fork 0 of layer 0. After the last layer comes layer `cycle`, unless that is None."""

    layers: list[Layer]
    cycle: int | None = None

    def after(self, layer: int) -> int | None:
        return layer + 1 if layer + 1 < len(self.layers) else self.cycle

    def marginal(self, stage: int) -> np.ndarray:
        """`[F]`: the chance of each fork at `stage`, which on a cycle may lie beyond the last layer."""
        place, chances = 0, np.eye(1, self.layers[0].chances.shape[0])[0]
        for _ in range(stage):
            layer, following = self.layers[place], self.after(place)
            assert following is not None
            place = following
            chances = np.bincount(layer.leads_to, chances @ layer.chances, self.layers[place].chances.shape[0])
        return chances

    def closed(self, cycle: int, transitions: np.ndarray | None = None) -> "Graph":
        """The graph whose last nodes lead to those of layer `cycle`: by `transitions`, or else as a new path would."""
        layers, entry = list(self.layers), self.layers[cycle]
        if transitions is None:
            transitions = (self.marginal(cycle) @ entry.chances)[None]
        rows, forks = np.unique(transitions, axis=0, return_inverse=True)
        places, added = [], list[sparse.csr_array]()
        for row in map(sparse.csr_array, rows[:, None]):
            start = np.flatnonzero(entry.chances[:, [row.indices[0]]].toarray() == row.data[0])
            same = [fork for fork in start if not (entry.chances[[fork]] != row).nnz]
            if same:
                places.append(same[0])
            else:
                places.append(entry.chances.shape[0] + len(added))
                added.append(row)
        layers[cycle] = entry._replace(chances=sparse.vstack([entry.chances, *added], format="csr"))
        leads_to = np.broadcast_to(np.array(places)[forks.ravel()], len(layers[-1].outcomes)).copy()
        layers[-1] = layers[-1]._replace(leads_to=leads_to)
        return Graph(layers, cycle)


def spans(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the ranges `starts[row] : starts[row + 1]`. Returns each element's place in `rows`, and the elements."""
    first = starts[rows]
    sizes = starts[rows + 1] - first
    owner = np.arange(len(rows)).repeat(sizes)
    return owner, np.arange(len(owner)) + (first + sizes - sizes.cumsum())[owner]


def chain(outcomes: Sequence[np.ndarray], transitions: Sequence[np.ndarray]) -> Graph:
    """A Markov chain. A matrix of transitions with one row holds for every node before it."""
    layers: list[Layer] = []
    for vectors, matrix in zip(outcomes, transitions, strict=True):
        rows, forks = np.unique(matrix, axis=0, return_inverse=True)
        if layers:
            layers[-1].leads_to[:] = forks.ravel()
        layers.append(Layer(vectors, sparse.csr_array(rows), np.zeros(len(vectors), np.int64)))
    return Graph(layers)


def tree(paths: np.ndarray, chances: np.ndarray) -> Graph:
    """The tree of `paths` `[N, T, W]`, which share a node for as long as they are equal. Equal subtrees are merged."""
    paths, chances = paths[chances > 0], chances[chances > 0]
    histories = [np.zeros(len(paths), np.int64)]
    for vectors in paths.transpose(1, 0, 2):
        histories.append(np.unique(np.column_stack([histories[-1], vectors]), axis=0, return_inverse=True)[1].ravel())
    layers, ahead = [], np.zeros(len(paths), np.int64)
    for t in reversed(range(paths.shape[1])):
        nodes, node_of = np.unique(np.column_stack([paths[:, t], ahead]), axis=0, return_inverse=True)
        rows = sparse.csr_array((chances, (histories[t], node_of.ravel())))
        rows.data /= rows.sum(1).repeat(np.diff(rows.indptr))
        rounded = np.log(rows.data).round(_DIGITS) + 0.0  # The sum turns −0.0, whose bytes differ, into 0.0.
        known: dict[bytes, int] = {}
        keys = [rows.indices[a:b].tobytes() + rounded[a:b].tobytes() for a, b in itertools.pairwise(rows.indptr)]
        forks = np.array([known.setdefault(key, len(known)) for key in keys])
        distinct = rows[np.unique(forks, return_index=True)[1]]
        layers.append(Layer(np.ascontiguousarray(nodes[:, :-1]), distinct, nodes[:, -1].astype(np.int64)))
        ahead = forks[histories[t]]
    return Graph(layers[::-1])
