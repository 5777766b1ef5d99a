"""A dense layer of two-input gates on one tile.

Gradient rows are zero between uses: a layer adds to those of its inputs, and clears its own as it reads them.
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.kernels.cpu.gate import accumulate, input_gradients, output, read_table, table_gradients, take

# Gates whose inputs are already being fetched: few from the caches, and more once a tile's rows outgrow those.
_NEAR, AHEAD = 16, 48  # `links` has room for that many more at its end.
_CACHED_BYTES = 2**24


class _Layer(NamedTuple):
    """Arrays that start at this layer. Reading the stage inside a loop would double its time: a store may change it."""

    tables: np.ndarray
    links: np.ndarray
    links_ahead: np.ndarray
    source: np.ndarray
    source_grad: np.ndarray


@step(forceinline=True)
def _layer(stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray) -> _Layer:
    ahead, lanes = AHEAD if rows.nbytes > _CACHED_BYTES else _NEAR, simd.lanes(rows)
    source, source_grad = rows[stage.source * lanes :], rows[stage.source_grad * lanes :]
    return _Layer(tables[4 * stage.gate :], links[stage.link :], links[stage.link + 2 * ahead :], source, source_grad)


@step(forceinline=True)
def _fetch_ahead(layer: _Layer, rows: np.ndarray, gate: int) -> None:
    for side in range(2):
        simd.prefetch(rows, layer.links_ahead[2 * gate + side] * simd.lanes(rows))


@step(forceinline=True)
def _inputs(layer: _Layer, gate: int) -> Any:
    _fetch_ahead(layer, layer.source, gate)
    return simd.load(layer.source, layer.links[2 * gate]), simd.load(layer.source, layer.links[2 * gate + 1])


@step
def dense_forward(stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray) -> None:
    layer, target = _layer(stage, tables, links, rows), rows[stage.target * simd.lanes(rows) :]
    size = stage.gates // stage.outputs
    if size == 1:
        for gate in range(stage.gates):
            a, b = _inputs(layer, gate)
            simd.store(target, gate, output(read_table(layer.tables, gate), a, b))
        return
    for group in range(stage.outputs):
        total = simd.splat(rows, 0)
        for gate in range(group * size, (group + 1) * size):
            a, b = _inputs(layer, gate)
            total += output(read_table(layer.tables, gate), a, b)
        simd.store(target, group, total)


@step(forceinline=True)
def _differentiate(layer: _Layer, by_table: np.ndarray, gate: int, grad: Any, to_input: bool) -> None:
    first, second = layer.links[2 * gate], layer.links[2 * gate + 1]
    a, b = _inputs(layer, gate)
    g00, g01, g10, g11 = table_gradients(a, b, grad)
    if to_input:
        _fetch_ahead(layer, layer.source_grad, gate)
        by_a, by_b = input_gradients(read_table(layer.tables, gate), a, b, grad)
        accumulate(layer.source_grad, first, by_a)
        accumulate(layer.source_grad, second, by_b)
    simd.add_sums(by_table, 4 * gate, g00, g01, g10, g11)


@step
def dense_backward(
    stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray, by_table: np.ndarray, to_input: bool
) -> None:
    """Add to the gradient by the tables and, with `to_input`, to that by the inputs."""
    layer, own = _layer(stage, tables, links, rows), by_table[4 * stage.gate :]
    grads, size = rows[stage.target_grad * simd.lanes(rows) :], stage.gates // stage.outputs
    if size == 1:
        for gate in range(stage.gates):
            _differentiate(layer, own, gate, take(grads, gate), to_input)
        return
    for group in range(stage.outputs):
        grad = take(grads, group)
        for gate in range(group * size, (group + 1) * size):
            _differentiate(layer, own, gate, grad, to_input)
