"""Split a `Problem` into blocks under a few linking rows, and compile each block into a decision diagram.

A variable is *silent* if it has constant bounds, no cost and no linking row: its cell matters only to its block.

A diagram judges a row by the ends of its variables' cells, so it is a relaxation. To make that tight, cells are cut
again wherever a row on two variables carries the end of one's cell over to the other, as a ramp limit does.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from rulebound.solvers.discrete.cells import Cut, literal
from rulebound.solvers.discrete.diagrams import DIGITS, TOLERANCE, Diagram, compile_diagram
from rulebound.solvers.discrete.problem import Problem
from rulebound.solvers.discrete.sides import entry_rows

_MOST_JOINED = 4  # A row that would join more groups of variables is a linking row.
_CARRIES = 3  # How many rows in a chain a cut is carried along,
_MOST_CUTS = 10  # and how many one variable takes.
_OPEN = 100 * TOLERANCE  # What an end that a cell does not own adds to a row.
_MOST_WEIGHTS = 2e7  # Cells times rows, over all blocks that differ.
_MOST_EDGES = 3e6


class FineCells(NamedTuple):
    """Cells in the order of their variables, each within the problem's cell `coarse`."""

    coarse: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_open: np.ndarray

    def some(self, cells: np.ndarray) -> "FineCells":
        return FineCells(*(field[..., cells] for field in self))


class Decomposition(NamedTuple):
    linking: np.ndarray
    cells: FineCells  # Block by block.
    first_cell: np.ndarray
    is_priced: np.ndarray  # For each cell, whether it is on the edges of its diagram.
    diagrams: list[Diagram]
    diagram_of: np.ndarray
    slopes: sparse.csr_array  # [cells, linking rows]
    constants: sparse.csr_array


def _supports(problem: Problem) -> sparse.csr_array:
    """`[rows, variables]`, nonzero where a row is on a variable or on one of its steps."""
    steps = len(problem.step_cell)
    owners = sparse.csr_array(
        (np.ones(steps), problem.owner[problem.step_cell], np.arange(steps + 1)), (steps, problem.size)
    )
    return sparse.csr_array(abs(problem.on_variables) + abs(problem.on_steps) @ owners)


def _split(problem: Problem, supports: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Which rows link, and each variable's block. Cells say little of a sum of several continuous variables."""
    pattern, lengths = abs(problem.on_variables).sign(), np.diff(supports.indptr)
    is_endless = np.bincount(problem.owner, np.isinf(problem.cell_high - problem.cell_low)) > 0
    is_linking = problem.row_varies | (pattern @ is_endless > 0)
    is_linking |= (pattern @ (problem.is_linked & (problem.weight > 0)) > 1) & (lengths > 2)
    groups, start, column = DisjointSet(range(problem.size)), supports.indptr.tolist(), supports.indices.tolist()
    local = np.flatnonzero(~is_linking)
    for row in local[np.argsort(lengths[local], kind="stable")].tolist():
        heads = {groups[j] for j in column[start[row] : start[row + 1]]}
        if len(heads) > _MOST_JOINED or not heads:
            is_linking[row] = True
        else:
            for first, second in itertools.pairwise(heads):
                groups.merge(first, second)
    return is_linking, np.unique([groups[j] for j in range(problem.size)], return_inverse=True)[1]


def _carry_cuts(problem: Problem, rows: np.ndarray, is_silent: np.ndarray) -> dict[int, set[Cut]]:
    """Further cuts. Those at the ends of a silent variable's range show where it is in effect a binary."""
    matrix, carriers = problem.on_variables[rows], defaultdict[int, list[tuple[int, float, float, float]]](list)
    columns, values, is_linked = matrix.indices.reshape(-1, 2), matrix.data.reshape(-1, 2), problem.is_linked.tolist()
    for sign, sides in ((1.0, problem.high[rows]), (-1.0, -problem.low[rows])):
        for (i, j), (a, b), side in zip(columns.tolist(), (sign * values).tolist(), sides.tolist(), strict=True):
            if side < np.inf:
                if is_linked[i]:
                    carriers[j].append((i, a, b, side))
                if is_linked[j]:
                    carriers[i].append((j, b, a, side))
    lower = problem.cell_low[problem.first_cell[:-1]].tolist()
    upper = problem.cell_high[problem.first_cell[1:] - 1].tolist()
    cuts, news = defaultdict[int, set[Cut]](set), list[tuple[int, Cut]]()
    for j in np.flatnonzero(is_silent & problem.is_linked).tolist():
        cuts[j] |= {(lower[j], 1), (upper[j], 0)}
    for is_high, ends in enumerate((problem.cell_low, problem.cell_high)):
        owned = ~problem.is_open[is_high]
        news += [
            (j, (end, is_high)) for j, end in zip(problem.owner[owned].tolist(), ends[owned].tolist(), strict=True)
        ]
    for _ in range(_CARRIES):
        news, olds = [], news
        for j, (end, is_high) in olds:
            for i, a, b, side in carriers.get(j, ()):
                if is_high == (b < 0) and lower[i] <= (side - b * end) / a <= upper[i]:
                    value, kind = literal(i, a, side - b * end, False)[1]
                    cut = round(value, DIGITS), kind
                    if cut not in cuts[i] and len(cuts[i]) < _MOST_CUTS:
                        cuts[i].add(cut)
                        news.append((i, cut))
    return cuts


def _refine(problem: Problem, cuts: dict[int, set[Cut]]) -> FineCells:
    cells = []
    columns = problem.owner, problem.cell_low, problem.cell_high, *problem.is_open
    for coarse, (j, low, high, is_low_open, is_high_open) in enumerate(
        zip(*map(np.ndarray.tolist, columns), strict=True)
    ):
        first, last = (low, int(is_low_open)), (high, int(not is_high_open))
        snapped = {
            (low if abs(value - low) < TOLERANCE else high if abs(value - high) < TOLERANCE else value, kind)
            for value, kind in cuts.get(j, ())
        }
        ends = [first, *sorted(cut for cut in snapped if first < cut < last), last]
        cells += [(coarse, start[0], stop[0], start[1], not stop[1]) for start, stop in itertools.pairwise(ends)]
    table = np.array(cells, float).T
    return FineCells(table[0].astype(int), table[1], table[2], table[3:] > 0)


def _places(problem: Problem, supports: sparse.csr_array) -> np.ndarray:
    """Outputs in the user's order, and any other variable as soon after them as one of its rows allows."""
    place, rows = np.where(problem.weight > 0, np.arange(problem.size), np.inf), entry_rows(supports)
    for depth in range(1, 5):
        latest, offers = np.full(supports.shape[0], -np.inf), np.full(problem.size, np.inf)
        np.maximum.at(latest, rows, np.where(np.isinf(place), -np.inf, place)[supports.indices])
        np.minimum.at(offers, supports.indices, np.where(np.isinf(latest), np.inf, latest)[rows])
        place = np.where(np.isinf(place), offers + 0.5**depth, place)
    return place


def _by_cell(problem: Problem, cells: FineCells) -> tuple[sparse.csr_array, sparse.csr_array]:
    """`[cells, rows]`, twice: in each cell, its variable's coefficient, and the sum of its steps' that are 1."""
    owner, count = problem.owner[cells.coarse], len(cells.coarse)
    rank = cells.coarse - problem.first_cell[owner]
    start = np.r_[0, rank.cumsum()]
    steps = np.repeat(problem.first_cell[owner] - owner - start[:-1], rank) + np.arange(start[-1])
    taken = sparse.csr_array((np.ones(start[-1]), steps, start), (count, len(problem.step_cell)))
    return sparse.csr_array(problem.on_variables.T)[owner], sparse.csr_array(taken @ problem.on_steps.T)


def _least_weights(cells: FineCells, slopes: sparse.csr_array, constants: sparse.csr_array) -> sparse.csr_array:
    """The least that each cell adds to each row."""
    own, is_falling = entry_rows(slopes), slopes.data < 0
    ends = np.where(is_falling, cells.high[own], cells.low[own])
    least = slopes.data * ends + _OPEN * cells.is_open[is_falling.astype(int), own]
    return sparse.csr_array((least, slopes.indices, slopes.indptr), slopes.shape) + constants


def _compile_blocks(
    weights: sparse.csr_array,
    sides: np.ndarray,
    first_cell: np.ndarray,
    first_row: np.ndarray,
    owner: np.ndarray,
    is_silent: np.ndarray,
) -> tuple[list[Diagram], np.ndarray] | None:
    """The diagrams, which equal blocks share, and the number of each block's. None if they are too large."""
    known: dict[tuple[bytes, ...], int] = {}
    diagrams, diagram_of, size = list[Diagram](), [], 0
    for (first, stop), (top, bottom) in zip(itertools.pairwise(first_cell), itertools.pairwise(first_row), strict=True):
        entries, own = slice(weights.indptr[first], weights.indptr[stop]), owner[first:stop]
        starts = np.r_[0, 1 + np.flatnonzero(np.diff(own)), len(own)]
        parts = weights.data[entries], weights.indices[entries] - top, weights.indptr[first : stop + 1] - entries.start
        shape = sides[top:bottom], starts, is_silent[own[starts[:-1]]]
        key = tuple(part.tobytes() for part in (*parts, *shape))
        if key not in known:
            size += len(own) * (bottom - top)
            if size > _MOST_WEIGHTS:
                return None
            diagram = compile_diagram(sparse.csr_array(parts, (len(own), bottom - top)).toarray(), *shape)
            if diagram is None:
                return None
            known[key] = len(diagrams)
            diagrams.append(diagram)
        diagram_of.append(known[key])
    if sum(len(diagrams[k].child) for k in diagram_of) > _MOST_EDGES:
        return None
    return diagrams, np.array(diagram_of)


def decompose(problem: Problem) -> Decomposition | None:
    """None if there are too many linking rows, or a block is too wide."""
    supports = _supports(problem)
    is_linking, block = _split(problem, supports)
    linking, local = np.flatnonzero(is_linking), np.flatnonzero(~is_linking)
    has_steps, lengths = np.diff(problem.on_steps.indptr) > 0, np.diff(problem.on_variables.indptr)
    if 2 * len(linking) > np.count_nonzero(problem.weight) or (problem.is_big_m & is_linking).any():
        return None
    is_silent = (problem.weight == 0) & ~problem.bounds_vary & (supports[linking].sum(axis=0) == 0)
    cells = _refine(problem, _carry_cuts(problem, np.flatnonzero(~is_linking & ~has_steps & (lengths == 2)), is_silent))
    owner = problem.owner[cells.coarse]
    cells = cells.some(np.lexsort((owner, _places(problem, supports[local])[owner], block[owner])))
    owner = problem.owner[cells.coarse]
    first_cell = np.searchsorted(block[owner], np.arange(block.max() + 2))

    slopes, constants = _by_cell(problem, cells)
    rows, signs = np.tile(local, 2), np.repeat([1.0, -1.0], len(local))
    sides, row_block = np.r_[problem.high[local], -problem.low[local]], block[supports.indices[supports.indptr[rows]]]
    kept = np.flatnonzero(sides < np.inf)
    kept = kept[np.argsort(row_block[kept], kind="stable")]
    signed = sparse.csr_array((signs[kept], (rows[kept], np.arange(len(kept)))), (len(is_linking), len(kept)))
    weights = _least_weights(cells, sparse.csr_array(slopes @ signed), sparse.csr_array(constants @ signed))
    weights.sort_indices()
    first_row, sides = np.searchsorted(row_block[kept], np.arange(len(first_cell))), sides[kept]

    compiled = _compile_blocks(weights, sides, first_cell, first_row, owner, is_silent)
    if compiled is None:
        return None
    diagrams, diagram_of = compiled
    is_priced = ~is_silent[owner] | (owner == np.repeat(owner[first_cell[:-1]], np.diff(first_cell)))
    return Decomposition(
        linking=linking,
        cells=cells,
        first_cell=first_cell,
        is_priced=is_priced,
        diagrams=diagrams,
        diagram_of=diagram_of,
        slopes=slopes[:, linking],
        constants=constants[:, linking],
    )
