"""The four phases of a training step, each shared among threads: tables, forward, backward and weight gradients.

The backward pass computes each tile's activations again, so memory does not depend on the batch. Shares are fixed,
so that sums are the same on every run.
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound._runtime.team import spread
from rulebound.logic.kernels.cpu.choice import choice_backward, choice_forward, choice_gradient, choose
from rulebound.logic.kernels.cpu.dense import dense_backward, dense_forward
from rulebound.logic.kernels.cpu.plan import CHOOSE, ENCODE, TREES, WIDE
from rulebound.logic.kernels.cpu.tables import iwp_gradient, iwp_tables, op_gradient, op_tables
from rulebound.logic.kernels.cpu.trees import trees_backward, trees_forward
from rulebound.logic.kernels.cpu.wide import wide_backward, wide_forward
from rulebound.logic.kernels.tiles import Matrix, clear_rows, load_tile, store_tile

STAGED_GATES = 256  # Tables are computed this many at a time, in L1.


class FusedNetwork(NamedTuple):
    stages: np.ndarray
    maps: np.ndarray
    addresses: np.ndarray  # Of each layer's weight and wiring in turn, both contiguous.
    gradients: np.ndarray  # The address of each weight's gradient, or 0 if it is not wanted.
    miswired: np.ndarray  # One number: a stage with a wire out of range, or -1.
    tables: np.ndarray  # Flat, four numbers for each two-input gate.
    links: np.ndarray  # The wiring in 32 bits, flat.
    thresholds: np.ndarray  # Flat, one for each encoded bit.
    staged: np.ndarray  # [threads, 4·STAGED_GATES]
    rows: np.ndarray  # [threads, ...]
    by_table: np.ndarray  # [threads, ...]: each thread's part of the gradient by the tables.


@step(forceinline=True)
def _share(total: int, unit: int, thread: int, threads: int) -> tuple[int, int]:
    """A thread's part of `range(total)`, in whole units."""
    units = (total + unit - 1) // unit
    return units * thread // threads * unit, min(units * (thread + 1) // threads * unit, total)


@step(forceinline=True)
def _first_layer(network: FusedNetwork) -> int:
    return 1 if network.stages[0].kind == ENCODE else 0


@step(forceinline=True)
def _update(target: np.ndarray, source: np.ndarray) -> None:
    """Copy, unless nothing changes. A write would take the memory out of the other cores' caches."""
    changed = False
    for index in range(len(source)):
        changed |= target[index] != source[index]
    if changed:
        for index in range(len(source)):
            target[index] = source[index]


@step
def _tabulate(thread: int, threads: int, network: FusedNetwork) -> None:
    """Fill in the tables, and copy and check the wiring, so that the passes need check nothing."""
    for index in range(_first_layer(network), len(network.stages)):
        stage, layer = network.stages[index], index - _first_layer(network)
        gates, wires = stage.quads, stage.gates * stage.leaves
        weights = simd.array_at(network.addresses[2 * layer], gates * stage.parameters, network.tables)
        all_wiring = simd.array_at(network.addresses[2 * layer + 1], wires, network.addresses)
        if stage.kind == CHOOSE:
            start, stop = _share(stage.gates, simd.lanes(network.links), thread, threads)
            choose(stage, weights, all_wiring, network.links, start, stop)
        start, stop = _share(0 if stage.kind == CHOOSE else gates, STAGED_GATES, thread, threads)
        for first in range(start, stop, STAGED_GATES):
            count = min(STAGED_GATES, stop - first)
            weight = weights[first * stage.parameters : (first + count) * stage.parameters]
            tables = network.staged[thread][: 4 * count]
            if stage.parameters == 4:
                iwp_tables(weight, stage.hard != 0, tables)
            else:
                op_tables(weight, stage.hard != 0, tables, network.rows[thread])
            _update(network.tables[4 * (stage.gate + first) :], tables)
        start, stop = _share(wires, simd.lanes(network.links), thread, threads)
        wiring = all_wiring[start:stop]
        _update(network.links[stage.link + start :], wiring)
        largest = np.uint64(0)
        for wire in range(len(wiring)):
            largest = max(largest, np.uint64(wiring[wire]))  # A negative wire is huge.
        if largest >= np.uint64(stage.limit):
            network.miswired[0] = index


@step
def _encode(stage: Any, thresholds: np.ndarray, rows: np.ndarray) -> None:
    levels, zero, one = stage.outputs // stage.inputs, simd.splat(rows, 0), simd.splat(rows, 1)
    source, target = stage.source, stage.target
    for feature in range(stage.inputs):
        value = simd.load(rows, source + feature)
        for bit in range(feature * levels, (feature + 1) * levels):
            simd.store(rows, target + bit, simd.where(value > simd.splat(rows, thresholds[bit]), one, zero))


@step
def _run_stages(network: FusedNetwork, rows: np.ndarray, for_backward: bool) -> None:
    for index in range(len(network.stages)):
        stage = network.stages[index]
        if stage.kind == ENCODE:
            _encode(stage, network.thresholds, rows)
        elif stage.kind == TREES:
            trees_forward(stage, network.tables, network.links, network.maps, rows, for_backward)
        elif stage.kind == CHOOSE:
            choice_forward(stage, network.links, rows)
        elif for_backward and index == len(network.stages) - 1:
            break  # No gradient depends on the last layer's output.
        elif stage.kind == WIDE:
            wide_forward(stage, network.tables, network.links, rows)
        else:
            dense_forward(stage, network.tables, network.links, rows)


@step
def _forward(thread: int, threads: int, job: tuple[FusedNetwork, Matrix, Matrix]) -> None:
    network, x, out = job
    rows = network.rows[thread]
    start, stop = _share(x.samples, simd.lanes(rows), thread, threads)
    for first in range(start, stop, simd.lanes(rows)):
        load_tile(x, first, rows, network.stages[0].source)
        _run_stages(network, rows, False)
        store_tile(rows, network.stages[len(network.stages) - 1].target, out, first)


@step
def _backward(thread: int, threads: int, job: tuple[FusedNetwork, Matrix, Matrix, Matrix]) -> None:
    """Write the gradient by the tables and, if `by_input` has features, that by `x`."""
    network, x, grad, by_input = job
    stages, lowest = network.stages, _first_layer(network)
    rows, by_table = network.rows[thread], network.by_table[thread]
    clear_rows(by_table, 0, len(by_table) // simd.lanes(rows))
    for index in range(lowest if by_input.features else lowest + 1, len(stages)):
        clear_rows(rows, stages[index].source_grad, stages[index].inputs)
    start, stop = _share(x.samples, simd.lanes(rows), thread, threads)
    for first in range(start, stop, simd.lanes(rows)):
        load_tile(x, first, rows, stages[0].source)
        _run_stages(network, rows, True)
        load_tile(grad, first, rows, stages[len(stages) - 1].target_grad)
        for index in range(len(stages) - 1, lowest - 1, -1):
            stage, to_input = stages[index], index > lowest or by_input.features > 0
            if stage.kind == TREES:
                trees_backward(stage, network.tables, network.links, network.maps, rows, by_table, to_input)
            elif stage.kind == CHOOSE:
                choice_backward(stage, network.links, rows, by_table, to_input)
            elif stage.kind == WIDE:
                wide_backward(stage, network.tables, network.links, rows, by_table, to_input)
            else:
                dense_backward(stage, network.tables, network.links, rows, by_table, to_input)
        if by_input.features:
            store_tile(rows, stages[0].source_grad, by_input, first)
            clear_rows(rows, stages[0].source_grad, by_input.features)


@step
def _pull_back(thread: int, threads: int, network: FusedNetwork) -> None:
    """Add up the threads' gradients by the tables, and turn them into gradients by the weights."""
    for layer in range(len(network.gradients)):
        if not network.gradients[layer]:
            continue
        stage = network.stages[layer + _first_layer(network)]
        gates, unit = stage.quads, stage.leaves if stage.kind == CHOOSE else simd.lanes(network.tables)
        start, stop = _share(gates, unit, thread, threads)
        tables = slice(4 * (stage.gate + start), 4 * (stage.gate + stop))
        by_table = network.by_table[thread][tables]
        for other in range(threads):
            part = network.by_table[other][tables]
            if other != thread:
                for index in range(len(part)):
                    by_table[index] += part[index]
        own = slice(start * stage.parameters, stop * stage.parameters)
        weight = simd.array_at(network.addresses[2 * layer], gates * stage.parameters, by_table)[own]
        gradient = simd.array_at(network.gradients[layer], gates * stage.parameters, by_table)[own]
        if stage.kind == CHOOSE:
            choice_gradient(weight, by_table, gradient, stage.leaves)
        elif stage.parameters == 4:
            iwp_gradient(weight, by_table, gradient)
        else:
            op_gradient(weight, by_table, gradient, network.rows[thread])


_tabulate_all, _forward_all, _backward_all, _pull_back_all = map(spread, (_tabulate, _forward, _backward, _pull_back))


@kernel
def tabulate(team: Any, network: FusedNetwork) -> None:
    _tabulate_all(team, network)


@kernel
def forward(team: Any, network: FusedNetwork, x: Any, out: Any) -> None:
    _forward_all(team, (network, Matrix(*x), Matrix(*out)))


@kernel
def backward(team: Any, network: FusedNetwork, x: Any, grad: Any, by_input: Any) -> None:
    _backward_all(team, (network, Matrix(*x), Matrix(*grad), Matrix(*by_input)))


@kernel
def pull_back(team: Any, network: FusedNetwork) -> None:
    _pull_back_all(team, network)
