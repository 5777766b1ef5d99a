"""Projection onto outputs that are in order, within constant bounds: isotonic regression.

The method is to pool adjacent violators (Ayer, Brunk, Ewing, Reid and Silverman, 1955). A pool takes the weighted mean
of its predictions, clipped to its members' bounds.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import AT_MOST, Table
from rulebound.solvers.outputs import is_valid, round_within

_WORTH_A_PASS = 0.85  # Of the pools. Once a pass leaves more, the stack is quicker.


class Pools(NamedTuple):
    """Pool k has the variables first[k]:first[k + 1]. `total` is the weighted sum of their predictions."""

    first: np.ndarray
    total: np.ndarray
    weight: np.ndarray
    value: np.ndarray


class Chains(NamedTuple):
    """One thread's workspace. Chain k has the variables start[k]:start[k + 1], which are outputs in `chain_order`."""

    start: np.ndarray
    weight: np.ndarray
    lower: np.ndarray  # Both rise along a chain, since a bound also holds for the outputs beyond it.
    upper: np.ndarray
    has_point: bool
    pools: Pools


def _successors(table: Table, size: int) -> np.ndarray | None:
    """For each output the next one, or -1; None unless every row is a constant bound or `y[i] <= y[j]`."""
    lengths = np.diff(table.start)
    if len(table.slot) or not np.isin(lengths, (1, 2)).all() or not table.data[: len(table.column)].all():
        return None
    links = np.flatnonzero(lengths == 2)
    first = table.start[links]
    is_link = (table.data[first] == -table.data[first + 1]) & (table.data[len(table.column) + links] == 0)
    if not (is_link & (table.sense[links] == AT_MOST)).all():
        return None
    smaller, larger = table.column[first + (table.data[first] < 0)], table.column[first + (table.data[first] > 0)]
    if min(len(np.unique(smaller)), len(np.unique(larger))) < len(links):
        return None
    successors = np.full(size, -1)
    successors[smaller] = larger
    return successors


def chain_order(table: Table, size: int) -> np.ndarray | None:
    """The outputs chain by chain, each from its least. None if the rows are not chains."""
    if (successors := _successors(table, size)) is None:
        return None
    order, following = [], successors.tolist()
    for output in np.setdiff1d(np.arange(size), successors).tolist():
        while output >= 0:
            order.append(output)
            output = following[output]
    return np.array(order) if len(order) == size else None  # The rest lie on circles.


def new_chains(table: Table, order: np.ndarray, scale: np.ndarray) -> Chains:
    successors, size = _successors(table, len(order)), len(order)
    assert successors is not None
    start = np.append(0, np.flatnonzero(successors[order] < 0) + 1)
    lower, upper = [-np.inf] * size, [np.inf] * size
    for output, low, high in filter(None, map(table.interval, np.flatnonzero(np.diff(table.start) == 1).tolist())):
        lower[output], upper[output] = max(lower[output], low + 0.0), min(upper[output], high + 0.0)
    links = [(output, larger) for output, larger in zip(order, successors[order].tolist(), strict=True) if larger >= 0]
    for output, larger in links:
        lower[larger] = max(lower[larger], lower[output])
    for output, larger in reversed(links):
        upper[output] = min(upper[output], upper[larger])
    least, most = np.array(lower)[order], np.array(upper)[order]
    weight = (scale.max() / scale[order]) ** 2
    pools = Pools(np.zeros(size + 1, np.int64), *np.zeros((3, size)))
    return Chains(start, weight, least, most, bool((least <= most).all()), pools)


@step(forceinline=True)
def _value(own: Chains, mean: float, first: int, stop: int) -> float:
    return min(max(mean, own.lower[stop - 1]), own.upper[first])


@step(forceinline=True)
def _pool_falling_runs(own: Chains, count: int, stop: int, prediction: np.ndarray) -> int:
    """One pass without a branch, which on noisy data is several times quicker. Returns the new number of pools."""
    pools, last, total, weight, before = own.pools, -1, 0.0, 0.0, -np.inf
    for k in range(count):
        value = pools.value[k]
        is_new = value >= before
        kept = np.float64(not is_new)
        total, weight, before = kept * total + pools.total[k], kept * weight + pools.weight[k], value
        pools.first[last + 1] = pools.first[k]
        last += is_new
        pools.total[last], pools.weight[last] = total, weight
    pools.first[last + 1] = stop
    for k in range(last + 1):
        first, end = pools.first[k], pools.first[k + 1]
        alone, mean = prediction[np.uint64(first)], pools.total[k] / pools.weight[k]
        pools.value[k] = _value(own, alone if end == first + 1 else mean, first, end)  # Alone, it keeps every digit.
    return last + 1


@step(forceinline=True)
def _pool_on_stack(own: Chains, count: int, stop: int) -> int:
    """Pool all that is left, in linear time. Returns the new number of pools."""
    pools, height = own.pools, 0
    for k in range(count):
        total, weight, value = pools.total[k], pools.weight[k], pools.value[k]
        first, end = pools.first[k], pools.first[k + 1]
        while height and pools.value[height - 1] > value:
            height -= 1
            total, weight, first = total + pools.total[height], weight + pools.weight[height], pools.first[height]
            value = _value(own, total / weight, first, end)
        pools.total[height], pools.weight[height], pools.value[height] = total, weight, value
        pools.first[height] = first
        height += 1
    pools.first[height] = stop
    return height


@step(forceinline=True)
def _project_chain(own: Chains, start: int, stop: int, prediction: np.ndarray, point: np.ndarray) -> None:
    pools, count = own.pools, stop - start
    for k in range(count):
        i = np.uint64(start + k)
        pools.total[k], pools.weight[k], pools.first[k] = own.weight[i] * prediction[i], own.weight[i], start + k
        pools.value[k] = _value(own, prediction[i], start + k, start + k + 1)
    pools.first[count] = stop
    while count > 1:
        before, count = count, _pool_falling_runs(own, count, stop, prediction)
        if count > _WORTH_A_PASS * before:
            break
    for k in range(_pool_on_stack(own, count, stop)):
        for member in range(np.uint64(pools.first[k]), np.uint64(pools.first[k + 1])):
            point[member] = pools.value[k]


@kernel(_nrt=False)
def project_batch(
    own: Chains,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    rounded: np.ndarray,
    statuses: np.ndarray,
) -> None:
    """A sample is `OPTIMAL`, or else `UNKNOWN`. Rounding to float32 keeps the order."""
    for b in range(len(predictions)):
        statuses[b] = OPTIMAL if own.has_point and is_valid(predictions[b]) and is_valid(features[b]) else UNKNOWN
        if statuses[b] == OPTIMAL:
            for k in range(len(own.start) - 1):
                _project_chain(own, own.start[k], own.start[k + 1], predictions[b], points[b])
            for i in range(rounded.shape[1]):
                rounded[b, i] = round_within(points[b, i], 0.0, own.lower[i], own.upper[i])


@step(forceinline=True)
def _pull_chain(
    own: Chains, first: int, stop: int, prediction: np.ndarray, point: np.ndarray, seed: np.ndarray, result: np.ndarray
) -> None:
    """A run of equal values is a pool, unless the predictions were already so."""
    while first < stop:
        end, total, weight, is_moved = first, 0.0, 0.0, False
        while end < stop and point[end] == point[first]:
            total, weight = total + seed[end], weight + own.weight[end]
            is_moved |= point[end] != prediction[end]
            end += 1
        rate = total / weight if own.lower[end - 1] < point[first] < own.upper[first] else 0.0
        for i in range(np.uint64(first), np.uint64(end)):
            result[i] = rate * own.weight[i] if is_moved or own.lower[i] == own.upper[i] else seed[i]
        first = end


@kernel(_nrt=False)
def pull_batch(
    own: Chains,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    statuses: np.ndarray,
    gradients: np.ndarray,
    to_predictions: np.ndarray,
    to_features: np.ndarray,
) -> None:
    """Fill in `to_predictions`. No row has a parameter."""
    for b in range(len(predictions)):
        if statuses[b] > FEASIBLE:
            to_predictions[b] = 0.0
            continue
        for k in range(len(own.start) - 1):
            first, stop = own.start[k], own.start[k + 1]
            _pull_chain(own, first, stop, predictions[b], points[b], gradients[b], to_predictions[b])
