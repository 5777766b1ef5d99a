"""The plan of a sparse `L D Lᵀ`: its order, its panels of columns that share their rows, and where each update goes.

A panel is a relaxed supernode, cut to a width that stays in the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound.solvers import sparsity

WIDEST = 32  # Columns in a panel. Those of a chain update one another one by one, so a short chain's are fewer.
_THIN = 6  # A column with no more entries gains nothing from a panel.
_PADDED = 0.85  # A column with this share of its parent's rows is given them all.
_MAX_ENTRIES = 2**28


class Plan(NamedTuple):
    """Column k has the places `start[k]:start[k + 1]`: its diagonal, and then the entries in `rows`.

    The columns `panels[p]:panels[p + 1]` end in the same rows, which are all that the last one has. For that column's
    j-th row, at place `e`, the product with its i-th goes to the place `back[lists[e] + i]` before the end of the
    column `rows[e]`.
    """

    start: np.ndarray
    rows: np.ndarray
    panels: np.ndarray
    lists: np.ndarray
    back: np.ndarray
    source: np.ndarray  # Each place's number in the matrix: its diagonal, its other entries, and then a zero.
    entry_start: np.ndarray  # The matrix below its diagonal, by columns.
    entry_rows: np.ndarray
    untouched: int  # So many leading columns get no update from another panel.

    @property
    def products(self) -> float:
        """In one factorisation."""
        return float(np.square(np.diff(self.start), dtype=float).sum() / 2)


def plan_factor(size: int, first: np.ndarray, second: np.ndarray) -> tuple[Plan, np.ndarray, np.ndarray]:
    """For distinct pairs off the diagonal: the plan, each unknown's position, and each pair's number in the matrix."""
    pattern = sparsity.analyse(size, first, second, _MAX_ENTRIES, "write the model with sparser rows")[0]
    columns, rows, moved = _padded(pattern.column_starts.astype(np.int64), pattern.column_rows.astype(np.int64))
    position = moved[np.argsort(pattern.order)]
    keys = np.sort(np.append(moved[columns] * size + moved[rows], np.arange(size) * (size + 1)))
    start, rows = np.searchsorted(keys, np.arange(size + 1) * size), keys % size
    pairs = np.minimum(position[first], position[second]) * size + np.maximum(position[first], position[second])
    ordered = np.sort(pairs)
    source = np.full(len(keys), size + len(pairs))
    source[start[:-1]], source[np.searchsorted(keys, ordered)] = np.arange(size), size + np.arange(len(pairs))
    entries = np.searchsorted(ordered, np.arange(size + 1) * size), ordered % size
    panels, lists, back = _updates(start, rows, keys)
    first_target = np.delete(rows, start[:-1]).min(initial=size)
    untouched = int(panels[panels <= first_target][-1])
    fields: list[Any] = [field.astype(np.int32) for field in (start, rows, panels, lists, back, source, *entries)]
    return Plan._make([*fields, untouched]), position, size + np.searchsorted(ordered, pairs)


def _padded(start: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries' columns and rows with some zeros among them, and a new position for each column.

    Thin columns go first, by height and length, so that their loops are foreseen and do not wait for one another.
    Columns with equal rows go side by side: before all others if nothing updates them, and else after the thin ones.
    """
    size, counts = len(start) - 1, np.diff(start)
    patterns = np.split(rows, start[1:-1])
    parents = np.where(counts > 0, np.append(rows, 0)[start[:-1]], size).tolist()
    for k in np.flatnonzero(counts > _THIN)[::-1].tolist():
        if _PADDED * (1 + counts[parents[k]]) <= counts[k] <= counts[parents[k]]:
            patterns[k] = np.append(parents[k], patterns[parents[k]])
            counts[k] = len(patterns[k])
    height, is_thin, has_thick_child = [0] * (size + 1), [*(counts <= _THIN).tolist(), False], [False] * (size + 1)
    twins: dict[bytes, list[int]] = {}
    for k, parent in enumerate(parents):
        height[parent] = max(height[parent], height[k] + 1)
        if not is_thin[k]:
            is_thin[parent], has_thick_child[parent] = False, True
            if not has_thick_child[k]:
                twins.setdefault(patterns[k].tobytes(), []).append(k)
    rank = np.where(is_thin[:size], np.array(height[:size]) * (_THIN + 1) + counts - (_THIN + 1) * (size + 1), 2 * size)
    for group in twins.values():
        if len(group) > 1:
            rank[group] = group[0] - (max(height[k] for k in group) == 0) * (_THIN + 2) * (size + 1)
    return np.repeat(np.arange(size), counts), np.concatenate(patterns), np.argsort(np.argsort(rank, kind="stable"))


def _updates(start: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`panels`, `lists` and `back`. Columns in a chain, each with the next one's rows, share their lists."""
    size, counts = len(start) - 1, np.diff(start) - 1
    parents = np.append(rows, 0)[start[:-1] + 1]
    is_chained = np.append(False, (parents[:-1] == np.arange(1, size)) & (counts[:-1] == counts[1:] + 1))
    panels: list[int] = []
    kind = None
    for k in range(size):
        is_twin = k and counts[k] == counts[k - 1] > _THIN and parents[k] == parents[k - 1]
        is_twin = is_twin and np.array_equal(rows[start[k - 1] + 1 : start[k]], rows[start[k] + 1 : start[k + 1]])
        link = "twin" if is_twin else "chain" if is_chained[k] and counts[k] >= _THIN else None
        widest = WIDEST if is_twin else min(max(counts[k] // 12, 6), WIDEST)
        if link is None or kind not in (None, link) or k - panels[-1] >= widest:
            panels.append(k)
            link = None
        kind = link
    panels.append(size)
    columns, chains = keys // size, np.cumsum(~is_chained)
    places = np.flatnonzero(np.isin(columns, np.array(panels[1:]) - 1) & (rows != columns))
    is_new = (np.diff(chains[rows[places]], prepend=-1) != 0) | (np.diff(columns[places], prepend=-1) != 0)
    heads = places[is_new]
    lengths = start[columns[heads] + 1] - heads - 1
    offsets = np.cumsum(lengths) - lengths
    targets = np.repeat(rows[heads], lengths)
    below = rows[np.repeat(heads + 1 - offsets, lengths) + np.arange(lengths.sum())]
    lists = np.zeros(len(rows), np.int64)
    lists[places] = (offsets - (heads - start[columns[heads]]))[np.cumsum(is_new) - 1]
    return np.array(panels), lists, start[targets + 1] - np.searchsorted(keys, targets * size + below)
