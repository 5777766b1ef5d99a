"""A dense layer of gates with three to six inputs, on one tile.

A gate interpolates its table along one input after the other. The last three inputs, which run through eight adjacent
entries, are done in registers. The others form a binary tree in scratch rows: node 1 is the gate, node `n` has the
children `2n` and `2n + 1`, and each leaf is one block of eight entries. Where a gate's inputs are all 0 or 1, as after
an encoder, it only looks its entries up, which gives the same numbers.
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.kernels.cpu.gate import accumulate, take

_GRADS, _ENTRIES, _GATE_GRAD = 16, 32, 33  # Scratch rows, after the tree's values.


class _WideGate(NamedTuple):
    table: np.ndarray
    pins: np.ndarray
    source: np.ndarray
    scratch: np.ndarray


@step(forceinline=True)
def _gate_at(stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray, gate: int) -> _WideGate:
    lanes, first = simd.lanes(rows), stage.link + gate * stage.leaves
    table = tables[4 * stage.gate + (gate << stage.leaves) :]
    return _WideGate(
        table, links[first : first + stage.leaves], rows[stage.source * lanes :], rows[stage.nodes * lanes :]
    )


@step(forceinline=True)
def _mix(x: Any, low: Any, high: Any) -> Any:
    """Exact at both ends, and never outside [0, 1] if its arguments are not."""
    return (simd.splat(x, 1) - x) * low + x * high


@step(forceinline=True)
def _split(x: Any, grad: Any) -> Any:
    """The gradients by `_mix`'s ends."""
    return (simd.splat(x, 1) - x) * grad, x * grad


@step(forceinline=True)
def _find_entries(gate: _WideGate) -> bool:
    """Whether all inputs are 0 or 1. If so, a scratch row then has each sample's entry."""
    entry = zero = simd.splat(gate.source, 0)
    one, is_binary = simd.splat(zero, 1), zero == zero
    for pin in gate.pins:
        x = simd.load(gate.source, pin)
        is_binary &= (x == zero) | (x == one)
        entry += entry + x
    simd.store(gate.scratch, _ENTRIES, entry)
    return not simd.to_bits(~is_binary)


@step(forceinline=True)
def _last_inputs(gate: _WideGate) -> Any:
    pins, source, last = gate.pins, gate.source, len(gate.pins) - 1
    return simd.load(source, pins[last - 2]), simd.load(source, pins[last - 1]), simd.load(source, pins[last])


@step(forceinline=True)
def _read_four(table: np.ndarray, first: int) -> Any:
    at = np.uintp(first)
    t0, t1 = simd.splat(table, table[at]), simd.splat(table, table[at + np.uintp(1)])
    return t0, t1, simd.splat(table, table[at + np.uintp(2)]), simd.splat(table, table[at + np.uintp(3)])


@step(forceinline=True)
def _quarter(table: np.ndarray, first: int, b: Any, c: Any) -> Any:
    t00, t01, t10, t11 = _read_four(table, first)
    return _mix(b, _mix(c, t00, t01), _mix(c, t10, t11))


@step(forceinline=True)
def _climb(gate: _WideGate) -> None:
    """From the leaves' values to the root's."""
    for pin in range(len(gate.pins) - 4, -1, -1):
        x = simd.load(gate.source, gate.pins[pin])
        for node in range(1 << pin, 2 << pin):
            low, high = simd.load(gate.scratch, 2 * node), simd.load(gate.scratch, 2 * node + 1)
            simd.store(gate.scratch, node, _mix(x, low, high))


@step(forceinline=True)
def _output(gate: _WideGate) -> Any:
    scratch, lanes = gate.scratch, simd.lanes(gate.scratch)
    if _find_entries(gate):
        for lane in range(lanes):
            scratch[lanes + lane] = gate.table[np.uint32(scratch[_ENTRIES * lanes + lane])]
        return simd.load(scratch, 1)
    (a, b, c), leaves = _last_inputs(gate), 1 << (len(gate.pins) - 3)
    for leaf in range(leaves):
        low, high = _quarter(gate.table, 8 * leaf, b, c), _quarter(gate.table, 8 * leaf + 4, b, c)
        simd.store(scratch, leaves + leaf, _mix(a, low, high))
    _climb(gate)
    return simd.load(scratch, 1)


@step
def wide_forward(stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray) -> None:
    size = stage.gates // stage.outputs
    for group in range(stage.outputs):
        total = simd.splat(rows, 0)
        for index in range(group * size, (group + 1) * size):
            total += _output(_gate_at(stage, tables, links, rows, index))
        simd.store(rows, stage.target + group, total)


@step(forceinline=True)
def _descend(gate: _WideGate, by_table: np.ndarray, grad: Any) -> None:
    """Carry the gate's gradient down the tree, and on to the table."""
    scratch, leaves = gate.scratch, 1 << (len(gate.pins) - 3)
    simd.store(scratch, _GRADS + 1, grad)
    for pin in range(len(gate.pins) - 3):
        x = simd.load(gate.source, gate.pins[pin])
        for node in range(1 << pin, 2 << pin):
            low, high = _split(x, simd.load(scratch, _GRADS + node))
            simd.store(scratch, _GRADS + 2 * node, low)
            simd.store(scratch, _GRADS + 2 * node + 1, high)
    a, b, c = _last_inputs(gate)
    for leaf in range(leaves):
        for side, half in enumerate(_split(a, simd.load(scratch, _GRADS + leaves + leaf))):
            low, high = _split(b, half)
            (g00, g01), (g10, g11) = _split(c, low), _split(c, high)
            simd.add_sums(by_table, 8 * leaf + 4 * side, g00, g01, g10, g11)


@step(forceinline=True)
def _quarter_slopes(table: np.ndarray, first: int, b: Any, c: Any) -> Any:
    """`_quarter`, and its derivatives by `b` and `c`."""
    t00, t01, t10, t11 = _read_four(table, first)
    low_slope, high_slope = t01 - t00, t11 - t10
    low = t00 + c * low_slope
    by_b = t10 + c * high_slope - low
    return low + b * by_b, by_b, low_slope + b * (high_slope - low_slope)


@step(forceinline=True)
def _to_inputs(gate: _WideGate, source_grad: np.ndarray) -> None:
    """After `_descend`."""
    scratch, outer, (a, b, c) = gate.scratch, len(gate.pins) - 3, _last_inputs(gate)
    by_a = by_b = by_c = simd.splat(scratch, 0)
    for leaf in range(1 << outer):
        grad = simd.load(scratch, _GRADS + (1 << outer) + leaf)
        low, low_by_b, low_by_c = _quarter_slopes(gate.table, 8 * leaf, b, c)
        high, high_by_b, high_by_c = _quarter_slopes(gate.table, 8 * leaf + 4, b, c)
        simd.store(scratch, (1 << outer) + leaf, low + a * (high - low))
        low_grad, high_grad = _split(a, grad)
        by_a += grad * (high - low)
        by_b += low_grad * low_by_b + high_grad * high_by_b
        by_c += low_grad * low_by_c + high_grad * high_by_c
    for place, total in enumerate((by_a, by_b, by_c)):
        accumulate(source_grad, gate.pins[outer + place], total)
    _climb(gate)
    for pin in range(outer):
        total = simd.splat(scratch, 0)
        for node in range(1 << pin, 2 << pin):
            slope = simd.load(scratch, 2 * node + 1) - simd.load(scratch, 2 * node)
            total += simd.load(scratch, _GRADS + node) * slope
        accumulate(source_grad, gate.pins[pin], total)


@step
def wide_backward(
    stage: Any, tables: np.ndarray, links: np.ndarray, rows: np.ndarray, by_table: np.ndarray, to_input: bool
) -> None:
    """As `dense_backward`."""
    lanes, size = simd.lanes(rows), stage.gates // stage.outputs
    scratch = rows[stage.nodes * lanes :]
    for group in range(stage.outputs):
        grad = take(rows, stage.target_grad + group)
        simd.store(scratch, _GATE_GRAD, grad)
        for index in range(group * size, (group + 1) * size):
            gate = _gate_at(stage, tables, links, rows, index)
            own = by_table[4 * stage.gate + (index << stage.leaves) :]
            if not to_input and _find_entries(gate):
                for lane in range(lanes):
                    own[np.uint32(scratch[_ENTRIES * lanes + lane])] += scratch[_GATE_GRAD * lanes + lane]
                continue
            _descend(gate, own, grad)
            if to_input:
                _to_inputs(gate, rows[stage.source_grad * lanes :])
