"""How large a program's variables are likely to be, whatever units they are written in.

The matrix says how the sizes relate: they are fitted so that the terms of each row are alike (Curtis and Reid, 1972).
The data then say how large they all are. A *need*, such as a demand, keeps the point away from zero; a *wish* is where
the objective alone would take it; and a *limit* keeps it near. A limit may be far looser than any answer, so only the
tighter ones count. Sizes that are too small make a solver fail, which is noticed, and sizes that are too large make it
careless: in doubt, they are small.

All sizes here are base-two logarithms, of the `n` variables and then of the `m` rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.programs.components import connected
from rulebound.programs.program import Instance

_NOISE = 1e-14  # A datum this small beside its row's coefficients is the round-off of a zero.
_DATA_WEIGHT = 0.02  # Enough to keep sizes from drifting along a chain of rows, and too little to bend them.
_OUTLIER = 14.0  # The second fit leaves out an entry or a datum that the first misses by more than this.
_NARROWEST = 2.0**-22  # A variable far from zero has the size of its range, down to this share of its value.
_DEAREST, _MOST_CURVED = 1e10, 1e6  # No variable's cost at its size is more than so many times the median one's.
_RESOLUTION = 1e3  # No term is sized more than so many times its row's number,
_RESOLUTION_OF_BOUNDS = 1e6  # or that of a bound, which is often a mere epsilon.
_TINY, _TINY_SHARE = 1e-10, 1e-8  # A number that is this small both as written and beside its terms is round-off too.
_FIT_STEPS, _FITTED = 100, 1e-4  # Sizes are wanted to within a factor of two, so the fit may stop at this residual.
_NEED, _WISH, _LIMIT = range(3)


class _Data(NamedTuple):
    """Numbers that speak of the size of a variable or row."""

    place: np.ndarray
    size: np.ndarray
    kind: np.ndarray


def find_sizes(instance: Instance, alike: Sequence[Sequence[int]] = (), seen: np.ndarray | None = None) -> np.ndarray:
    """`[n]`: positive sizes. Each group in `alike` gets one size, and `seen` `[n]` has values that are known, or NaN.

    A whole number has the size one.
    """
    m, n = instance.shape
    whole = np.zeros(n, bool) if instance.integer is None else instance.integer
    used = np.isfinite(instance.entries) & (instance.entries != 0) & ~whole[instance.columns]
    members = np.array([member for group in alike for member in group], np.int64)
    links = np.repeat(n + m + np.arange(len(alike)), [len(group) for group in alike]).astype(np.int64)
    columns, rows = np.append(instance.columns[used], members), np.append(n + instance.rows[used], links)
    entries = np.append(np.log2(np.abs(instance.entries[used])), np.zeros(len(members)))
    data, count = _read_data(instance, whole, seen), n + m + len(alike)
    components = _components(columns, rows, count)

    logs = np.zeros(count)
    kept, trusted = np.ones(len(entries), bool), np.ones(len(data.place), bool)
    for _ in range(2):
        _fit(logs, columns[kept], rows[kept], entries[kept], _Data(*(field[trusted] for field in data)))
        _set_level(logs, components, data, n)
        kept = entries + logs[columns] - logs[rows] > -_OUTLIER
        trusted = np.abs(data.size - logs[data.place]) < _OUTLIER
        if kept.all() and trusted.all():
            break
    sizes = _within_bounds(_resolving(np.exp2(logs[:n]), instance, _read_data(instance, whole, None)), instance)
    sizes = np.where(whole, 1.0, _within_costs(sizes, instance))
    for group in alike:
        sizes[list(group)] = sizes[list(group)].min()
    return sizes


def _read_data(instance: Instance, whole: np.ndarray, seen: np.ndarray | None) -> _Data:
    (m, n), lower, upper = instance.shape, instance.lower, instance.upper
    steepest = np.append(np.ones(n), np.zeros(m))
    np.maximum.at(steepest, n + instance.rows, np.abs(instance.entries) * ~whole[instance.columns])
    # A whole number that moves from zero to one moves its row's bounds.
    switched = whole[instance.columns]
    places = np.append(np.arange(n + m), n + instance.rows[switched])
    moved = np.append(np.zeros(n + m), instance.entries[switched])
    low, high = lower[places] - moved, upper[places] - moved
    variables = np.arange(n)
    found = [
        (places, np.minimum(np.maximum(low, -high), np.where(low < high, high - low, np.inf)), _NEED),
        (variables, np.zeros(n) if seen is None else np.abs(seen), _NEED),
        (variables, np.abs(_lowest(instance)), _WISH),
        (places, np.where(low > 0, high - low, high), _LIMIT),
        (places, np.where(high < 0, high - low, -low), _LIMIT),
    ]
    place, size = np.concatenate([own[0] for own in found]), np.concatenate([own[1] for own in found])
    kind = np.repeat([own[2] for own in found], [len(own[0]) for own in found])
    real = (size > _NOISE * steepest[place]) & (size < np.inf) & (steepest[place] > 0)
    return _Data(place[real], np.log2(size[real]), kind[real])


def _components(columns: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """`[count]`: a number for each variable and row, equal for those that entries join."""
    supports = [[place] for place in range(count)]
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        supports[row].append(column)
    groups, labels = connected(supports), np.zeros(count, np.int64)
    for label, group in enumerate(groups):
        labels[group] = label
    return labels


def _fit(logs: np.ndarray, columns: np.ndarray, rows: np.ndarray, entries: np.ndarray, data: _Data) -> None:
    """Minimise `Σ (entry + logs[column] − logs[row])²`, and weakly the misses of the data, by conjugate gradients."""
    count = len(logs)
    weights = _DATA_WEIGHT * np.bincount(data.place, minlength=count)
    diagonal = np.maximum(weights + np.bincount(np.append(columns, rows), minlength=count), _DATA_WEIGHT)

    def gathered(misses: np.ndarray) -> np.ndarray:
        return np.bincount(columns, misses, count) - np.bincount(rows, misses, count)

    residual = _DATA_WEIGHT * np.bincount(data.place, data.size, count) - weights * logs
    residual -= gathered(entries + logs[columns] - logs[rows])
    direction, progress = residual / diagonal, residual @ (residual / diagonal)
    for _ in range(_FIT_STEPS):
        if progress < _FITTED:
            break
        response = gathered(direction[columns] - direction[rows]) + weights * direction
        length = progress / (direction @ response)
        logs += length * direction
        residual -= length * response
        previous, progress = progress, residual @ (residual / diagonal)
        direction = residual / diagonal + progress / previous * direction


def _set_level(logs: np.ndarray, components: np.ndarray, data: _Data, n: int) -> None:
    """Move each component to its larger needs, or to its wishes or else to one, within its tighter limits."""
    count, owners, misses = components.max(initial=0) + 1, components[data.place], data.size - logs[data.place]
    needs, wishes, limits = (
        sign * _lower_quartiles(owners[data.kind == kind], sign * misses[data.kind == kind], count)
        for kind, sign in ((_NEED, -1), (_WISH, -1), (_LIMIT, 1))
    )
    as_written = -np.bincount(components[:n], logs[:n], count) / np.bincount(components[:n], minlength=count).clip(1)
    wishes = np.where(np.isfinite(needs) | np.isfinite(wishes), wishes, as_written)
    logs += np.maximum(needs, np.minimum(wishes, limits))[components]


def _lower_quartiles(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """`[count]`: for each owner the lower quartile of its values, or infinity."""
    ordered, counts = np.append(values[np.lexsort((values, owners))], np.inf), np.bincount(owners, minlength=count)
    return ordered[np.where(counts > 0, counts.cumsum() - counts + (counts - 1) // 4, -1)]


def _resolving(sizes: np.ndarray, instance: Instance, data: _Data) -> np.ndarray:
    """Sizes in which no row's own number is lost. A flow need not be anywhere near as large as its stock."""
    (m, n), is_hard = instance.shape, data.kind != _WISH
    finest = np.full(n + m, np.inf)
    np.minimum.at(finest, data.place[is_hard], np.exp2(data.size[is_hard]))
    widths = np.append(np.ones(n), np.bincount(instance.rows, instance.entries != 0, m))
    resolution = np.where(widths > 1, _RESOLUTION, _RESOLUTION_OF_BOUNDS)
    # Each variable's bounds count as a row of their own, ahead of the matrix.
    places, columns = np.append(np.arange(n), n + instance.rows), np.append(np.arange(n), instance.columns)
    entries = np.append(instance.lower[:n] < instance.upper[:n], instance.entries)
    with np.errstate(divide="ignore"):
        values = finest[places] / np.abs(entries)
    is_real = (values > _TINY) | (values > _TINY_SHARE * sizes[columns])
    sizes = sizes.copy()
    np.minimum.at(sizes, columns[is_real], (values * resolution[places])[is_real])
    return sizes


def _within_bounds(sizes: np.ndarray, instance: Instance) -> np.ndarray:
    lower, upper = instance.lower[: len(sizes)], instance.upper[: len(sizes)]
    least = _NARROWEST * np.maximum(np.maximum(lower, -upper), 0.0)
    return np.maximum(np.minimum(sizes, np.where(lower < upper, upper - lower, np.inf)), least)


def _within_costs(sizes: np.ndarray, instance: Instance) -> np.ndarray:
    """A variable whose only entry is round-off looks huge to the fit, and would drown the rest of the objective."""
    slopes, curvature = np.abs(instance.cost), np.abs(_curvature(instance))
    costs = slopes * sizes + curvature * sizes**2
    if not (costs > 0).any():
        return sizes
    usual = np.quantile(costs[costs > 0], 0.5, method="lower")
    with np.errstate(divide="ignore"):
        most = np.minimum(_DEAREST * usual / slopes, np.sqrt(_MOST_CURVED * usual / curvature))
    needed = np.maximum(np.abs(_lowest(instance)), np.maximum(instance.lower, -instance.upper)[: len(sizes)])
    return np.minimum(sizes, np.maximum(most, needed))


def _curvature(instance: Instance) -> np.ndarray:
    if instance.hessian is None:
        return np.zeros(len(instance.cost))
    first, second, values = instance.hessian
    return np.bincount(first[first == second], values[first == second], len(instance.cost))


def _lowest(instance: Instance) -> np.ndarray:
    """`[n]`: where the objective alone would put each variable that it curves in, or zero."""
    n, curvature = len(instance.cost), _curvature(instance)
    lowest = np.divide(-instance.cost, curvature, out=np.zeros(n), where=curvature > 0)
    return np.where(curvature > 0, np.clip(lowest, instance.lower[:n], instance.upper[:n]), 0.0)
