"""Recognise 0-1 programs that are network flows (paths, matchings) or their duals (implications), and solve them so."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.solvers.discrete.flow import circulate_batch, new_network
from rulebound.solvers.discrete.sides import entry_rows

_SECONDS_AN_ARC = 5e-8


def _as_arcs(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Signs for the columns under which each row is `column[tail] − column[head]`; and the tails and heads, counted
    from 1, with 0 for none."""
    (count, size), lengths = matrix.shape, np.diff(matrix.indptr)
    if lengths.max(initial=0) > 2 or (np.abs(matrix.data) != 1).any():
        return None
    pairs = matrix.indptr[:-1][lengths == 2]
    first, second, flip = matrix.indices[pairs], matrix.indices[pairs + 1], matrix.data[pairs] == matrix.data[pairs + 1]
    links = np.r_[first, first + size], np.r_[second + size * flip, second + size * ~flip]
    label = connected_components(sparse.coo_array((np.ones(2 * len(pairs)), links), (2 * size,) * 2), directed=False)[1]
    if (label[:size] == label[size:]).any():
        return None
    signs, ends = np.where(label[:size] < label[size:], 1.0, -1.0), np.zeros((2, count), int)
    ends[(matrix.data * signs[matrix.indices] < 0).astype(int), entry_rows(matrix)] = matrix.indices + 1
    return signs, ends[0], ends[1]


class NetworkForm:
    """Either each column is an arc and each row a node, or each column is a node's potential and each row an arc."""

    def __init__(self, matrix: sparse.csr_array, arcs: tuple[np.ndarray, ...], is_dual: bool) -> None:
        self._matrix, self._is_dual, (self._signs, tails, heads) = matrix, is_dual, arcs
        nodes = 1 + np.arange(len(self._signs))
        ground = np.zeros_like(nodes)
        self._tails, self._heads = np.r_[tails, ground], np.r_[heads, nodes]
        if is_dual:  # An arc for each row, and for each node's cost and its bounds, in that order.
            self._tails, self._heads = np.r_[self._tails, nodes, ground], np.r_[self._heads, ground, nodes]
        self._spaces: Spares[Struct] = Spares()

    @staticmethod
    def of(matrix: sparse.csr_array, is_one_sided: bool) -> "NetworkForm | None":
        """`is_one_sided` says that no row has a lower side."""
        if (arcs := _as_arcs(sparse.csr_array(matrix.T))) is not None:
            return NetworkForm(matrix, arcs, is_dual=False)
        arcs = _as_arcs(matrix) if is_one_sided else None
        return None if arcs is None else NetworkForm(matrix, arcs, is_dual=True)

    def solve(self, cost: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The optima `[B, n]` under finite whole bounds `[B, n + m]`, and which samples have one."""
        count, n = cost.shape
        own = slice(n) if self._is_dual else slice(n, None)
        ends = self._signs * lower[:, own], self._signs * upper[:, own]
        least, most = np.minimum(*ends), np.maximum(*ends)
        if self._is_dual:
            m, supply = lower.shape[1] - n, -self._signs * cost
            costs, floor = np.hstack([upper[:, n:], np.zeros_like(cost), most, -least]), np.zeros((count, m + 3 * n))
            ceiling = floor + 2 * np.abs(cost).sum(axis=1, keepdims=True)  # More than any arc of a solution carries.
            floor[:, m : m + n] = ceiling[:, m : m + n] = supply
        else:
            costs = np.hstack([cost, np.zeros_like(least)])
            floor, ceiling = np.hstack([lower[:, :n], least]), np.hstack([upper[:, :n], most])
        flows = np.empty((count, 0 if self._is_dual else n))
        potentials = np.empty((count, n + 1 if self._is_dual else 0))
        is_solved = np.empty(count, bool)

        def call(network: Struct, some: slice) -> None:
            circulate_batch(
                network, costs[some], floor[some], ceiling[some], flows[some], potentials[some], is_solved[some]
            )

        run_batch(call, count, self._spaces, self._new_space, seconds=_SECONDS_AN_ARC * len(self._tails))
        if not self._is_dual:
            return flows, is_solved
        z = -self._signs * potentials[:, 1:] + 0.0
        is_solved &= (upper[:, n:] >= (self._matrix @ z.T).T).all(axis=1)
        return z, is_solved & ((lower[:, :n] <= z) & (z <= upper[:, :n])).all(axis=1)

    def _new_space(self) -> Struct:
        return Struct(new_network(self._tails, self._heads, len(self._signs) + 1))
