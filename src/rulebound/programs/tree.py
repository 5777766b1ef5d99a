"""Rules as trees over the rows of a table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step

_EXACT_COUNTING = 50_000  # Steps. A rule that needs more has over 1e100 disjuncts, and is counted in floats,
HUGE = 1e300  # which stop at this.


class Node(NamedTuple):
    """Holds where all of `rows` hold, and at least `need` of `children`."""

    rows: Sequence[int] = ()
    need: int = 0
    children: Sequence[Node] = ()

    def all_rows(self) -> Iterator[int]:
        yield from self.rows
        for child in self.children:
            yield from child.all_rows()

    def dnf_size(self) -> tuple[int, int]:
        """How many tuples `disjuncts` has, and how many rows they have in all, without listing them."""
        sizes, width, need = [child.dnf_size() for child in self.children], len(self.children), self.need
        if need and all(count == 1 for count, _ in sizes):
            count = math.comb(width, need)
            rows = math.comb(max(width - 1, 0), need - 1) * sum(rows for _, rows in sizes)
        elif min(need, width - need) * width > _EXACT_COUNTING:
            count, rows = _count_in_floats(sizes, need)
        else:
            count, rows = _count_exactly(sizes, need)
        return count, rows + count * len(self.rows)

    def disjuncts(self) -> list[tuple[int, ...]]:
        """The disjunctive normal form: the node holds where all rows of some tuple hold."""
        options = [child.disjuncts() for child in self.children]
        return [
            tuple(itertools.chain(self.rows, *picks))
            for chosen in itertools.combinations(options, self.need)
            for picks in itertools.product(*chosen)
        ]


def _count_exactly(sizes: Sequence[tuple[int, int]], need: int) -> tuple[int, int]:
    """The `dnf_size` of a choice of `need` children that have these."""
    ways = [(1, 0)] + [(0, 0)] * need  # ways[k]: to pick k of the children so far, and a disjunct of each.
    for seen, (own, own_rows) in enumerate(sizes, 1):
        fewest = max(need - (len(sizes) - seen), 1)  # With fewer, the remaining children could not make up `need`.
        for k in range(min(seen, need), fewest - 1, -1):
            count, rows = ways[k - 1]
            ways[k] = ways[k][0] + count * own, ways[k][1] + rows * own + count * own_rows
    return ways[need]


def _count_in_floats(sizes: Sequence[tuple[int, int]], need: int) -> tuple[int, int]:
    counts, totals = np.eye(1, need + 1)[0], np.zeros(need + 1)
    with np.errstate(all="ignore"):
        for own, own_rows in sizes:
            totals[1:] += totals[:-1] * min(own, HUGE) + counts[:-1] * min(own_rows, HUGE)
            counts[1:] += counts[:-1] * min(own, HUGE)
    return int(np.fmin(counts[-1], HUGE)), int(np.fmin(totals[-1], HUGE))


def conjunction(nodes: Iterable[Node]) -> Node:
    """The node that holds where all of `nodes` do. Its children are real choices, with nested "and" opened."""
    rows: list[int] = []
    children: list[Node] = []
    for node in nodes:
        rows += node.rows
        if node.need == len(node.children):
            inner = conjunction(node.children)
            rows += inner.rows
            children += inner.children
        elif node.need:
            children.append(node._replace(rows=()))
    return Node(rows, len(children), children)


def offsets(groups: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Lists of numbers as two arrays: where each list starts, and all of them end to end."""
    return np.cumsum([0, *map(len, groups)], dtype=np.int64), np.fromiter(itertools.chain(*groups), np.int64)


class RuleTree(NamedTuple):
    """Trees in preorder: the first child of node v is v + 1, and its next sibling is end[v]."""

    row_start: np.ndarray  # Node v has the rows row[row_start[v]:row_start[v + 1]].
    row: np.ndarray
    need: np.ndarray
    width: np.ndarray  # The number of children.
    end: np.ndarray
    parent: np.ndarray  # A root is its own parent.


def flatten(roots: Iterable[Node]) -> RuleTree:
    row_start, row, need, width, end, parent = [0], [], [], [], [], []  # type: ignore[var-annotated]

    def visit(node: Node, above: int) -> None:
        index = len(need)
        row.extend(node.rows)
        row_start.append(len(row))
        need.append(node.need)
        width.append(len(node.children))
        parent.append(above)
        end.append(0)
        for child in node.children:
            visit(child, index)
        end[index] = len(need)

    for root in roots:
        visit(root, len(need))
    return RuleTree(*(np.array(values, np.int64) for values in (row_start, row, need, width, end, parent)))


@step
def kth_smallest(values: np.ndarray, count: int, k: int) -> float:
    """The k-th smallest of `values[:count]`, from 1, or infinity if there are fewer. Reorders them (quickselect)."""
    if k > count:
        return np.inf
    first, last = 0, count - 1
    while first < last:
        pivot, left, right = values[(first + last) // 2], first, last
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if k - 1 > right:
            first = left
        if k - 1 < left:
            last = right
    return values[k - 1]


@step
def needed_child(tree: RuleTree, node: int, scores: np.ndarray, scratch: np.ndarray) -> float:
    """The score of the last child that `node` needs, if it takes those with the lowest scores."""
    child = node + 1
    for position in range(tree.width[node]):
        scratch[position] = scores[child]
        child = tree.end[child]
    return kth_smallest(scratch, tree.width[node], tree.need[node])
