"""From hardened gates to a netlist: constants, wires and inverters are folded, and equal gates merged."""

import math
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.logic.circuits.netlist import FALSE, LUT3, TRUE, XOR, Interface, Netlist, gate_depths
from rulebound.logic.sizes import MAX_INPUTS

# Functions of a and b, numbered 8·f(00) + 4·f(01) + 2·f(10) + f(11). 1, 2 and 4 are a & b, a & ~b and ~a & b.
_NEVER, _A, _B, _A_XOR_B, _A_OR_B = 0, 3, 5, 6, 7


class _GateGraph(NamedTuple):
    """AND and XOR gates on literals and tables on nodes, with a hash table that finds a gate that is there already."""

    left: np.ndarray  # For each node. An AND has left < right, an XOR left > right, and a table two zeros.
    right: np.ndarray
    pins: np.ndarray  # [nodes, 6]: a table's operands, ascending, then zeros. Empty if all gates have two inputs.
    tables: np.ndarray  # int64. Each has output 0 at input 0.
    buckets: np.ndarray  # Nodes, or 0.
    size: np.ndarray  # One number: the nodes so far.


@step
def _find_or_add(graph: _GateGraph, left: int, right: int) -> int:
    mask = len(graph.buckets) - 1
    bucket = ((left * 0x9E3779B1 + right) * 0x85EBCA6B9F3 >> 24) & mask
    while graph.buckets[bucket]:
        node = graph.buckets[bucket]
        if graph.left[node] == left and graph.right[node] == right:
            return 2 * node
        bucket = (bucket + 1) & mask
    node = graph.buckets[bucket] = graph.size[0]
    graph.left[node], graph.right[node] = left, right
    graph.size[0] += 1
    return 2 * node


@step
def _conjunction(graph: _GateGraph, a: int, b: int) -> int:
    a, b = min(a, b), max(a, b)
    if a == FALSE or a == b ^ 1:
        return FALSE
    if a in (TRUE, b):
        return b
    left, right = graph.left[b >> 1], graph.right[b >> 1]
    if left < right:  # b is an AND or its inverse, and a may be one of its operands.
        if left == a ^ 1 or right == a ^ 1:
            return a if b & 1 else FALSE
        if (left == a or right == a) and not b & 1:
            return b
    return _find_or_add(graph, a, b)


@step
def _gate(graph: _GateGraph, function: int, a: int, b: int) -> int:
    """The literal of function number `function` of two literals."""
    inverted = function >> 3  # Afterwards f(00) = 0, which leaves eight functions.
    function ^= 15 * inverted
    if function == _NEVER:
        result = FALSE
    elif function == _A:
        result = a
    elif function == _B:
        result = b
    elif function == _A_OR_B:
        result = _conjunction(graph, a ^ 1, b ^ 1) ^ 1
    elif function != _A_XOR_B:
        result = _conjunction(graph, a ^ (function >> 2), b ^ ((function >> 1) & 1))
    elif a >> 1 == b >> 1 or min(a, b) <= TRUE:
        result = a ^ b
    else:
        result = _find_or_add(graph, max(a, b) & ~1, min(a, b) & ~1) ^ ((a ^ b) & 1)
    return result ^ inverted


@step
def _two_input_gate(graph: _GateGraph, table: int, a: int, b: int) -> int:
    function = 8 * (table & 1) + (table & 4) + (table & 2) + (table >> 3 & 1)
    return _gate(graph, function, a, b)


@step
def _restated(table: int, literals: np.ndarray, nodes: np.ndarray) -> int:
    """A table of `literals` as one of `nodes`. A node that is not among those counts as 0."""
    result = 0
    for entry in range(1 << len(nodes)):
        index = 0
        for pin, literal in enumerate(literals):
            value = literal & 1
            for place, node in enumerate(nodes):
                if node == literal >> 1:
                    value ^= entry >> place & 1
            index |= value << pin
        result |= (table >> index & 1) << entry
    return result


@step
def _distinct_nodes(literals: np.ndarray, nodes: np.ndarray) -> int:
    """Write the literals' nodes in ascending order, without the constant, and return their number."""
    count = last = 0
    while True:
        following = 0
        for literal in literals:
            if literal >> 1 > last and (not following or literal >> 1 < following):
                following = literal >> 1
        if not following:
            return count
        nodes[count] = last = following
        count += 1


@step
def _drop_unread(table: int, nodes: np.ndarray) -> int:
    """Keep, at the front, the nodes that the table depends on, and return their number."""
    count = 0
    for place in range(len(nodes)):
        differs = 0
        for entry in range(1 << len(nodes)):
            differs |= (table >> entry ^ table >> (entry ^ 1 << place)) & 1
        if differs:
            nodes[count] = nodes[place]
            count += 1
    return count


@step
def _find_or_add_table(graph: _GateGraph, table: int, nodes: np.ndarray) -> int:
    mask, key = len(graph.buckets) - 1, table ^ table >> 32
    for node in nodes:
        key = key * 0x9E3779B1 + node
    bucket = (key * 0x85EBCA6B9F3 >> 24) & mask
    while graph.buckets[bucket]:
        other = graph.buckets[bucket]
        same = graph.tables[other] == table
        for pin in range(MAX_INPUTS):
            same &= graph.pins[other, pin] == nodes[pin]
        if same:
            return 2 * other
        bucket = (bucket + 1) & mask
    added = graph.buckets[bucket] = graph.size[0]
    graph.tables[added] = table
    for pin in range(MAX_INPUTS):
        graph.pins[added, pin] = nodes[pin]
    graph.size[0] += 1
    return 2 * added


@step
def _table_gate(graph: _GateGraph, table: int, literals: np.ndarray, nodes: np.ndarray) -> int:
    """The literal of a table of literals. `nodes` is scratch space."""
    distinct = nodes[: _distinct_nodes(literals, nodes)]
    count = _drop_unread(_restated(table, literals, distinct), distinct)
    table = _restated(table, literals, nodes[:count])
    for pin in range(count, MAX_INPUTS):
        nodes[pin] = 0
    if count <= 2:
        table *= (15, 5, 1)[count]  # Repeated, so that it ignores the missing operands.
        return _two_input_gate(graph, table, 2 * nodes[0], 2 * nodes[1])
    inverted = table & 1
    if inverted:
        table ^= (2 << ((1 << count) - 1)) - 1
    return _find_or_add_table(graph, table, nodes) ^ inverted


@kernel
def _fold(graph: _GateGraph, literals: np.ndarray, tables: np.ndarray, operands: np.ndarray) -> None:
    """Give each hardened gate a literal."""
    first = len(literals) - len(tables)
    read, nodes = np.empty(operands.shape[1], np.int64), np.empty(MAX_INPUTS, np.int64)
    for gate in range(len(tables)):
        for pin in range(len(read)):
            read[pin] = literals[operands[gate, pin]]
        if len(read) == 2:
            literals[first + gate] = _two_input_gate(graph, tables[gate], read[0], read[1])
        else:
            literals[first + gate] = _table_gate(graph, tables[gate], read, nodes)


@kernel
def _mark_live(operands: np.ndarray, live: np.ndarray) -> None:
    first = len(live) - len(operands)
    for gate in range(len(operands) - 1, -1, -1):
        if live[first + gate]:
            for pin in range(operands.shape[1]):
                live[operands[gate, pin]] = True


def _gates_of(graph: _GateGraph, first: int) -> tuple[np.ndarray, np.ndarray]:
    """The kinds and the operands of the graph's gates."""
    left, right = graph.left[first : graph.size[0]], graph.right[first : graph.size[0]]
    kinds = np.where(left > right, XOR, (left & 1) + (right & 1)).astype(np.uint8)
    pairs = np.stack([np.where(left & 1, right, left), np.where(left & 1, left, right)], 1) >> 1  # Inverted last.
    if not len(graph.pins):
        return kinds, pairs
    operands, is_table = graph.pins[first : graph.size[0]], left == right
    kinds[is_table] = np.count_nonzero(operands[is_table], axis=1) + 1
    operands[~is_table, :2] = pairs[~is_table]
    return kinds, operands


def simplify(
    interface: Interface, thresholds: np.ndarray, tables: np.ndarray, operands: np.ndarray, outputs: np.ndarray
) -> Netlist:
    """The netlist of hardened gates, sorted by depth and kind.

    Args:
        interface: passed on.
        thresholds: `[features, levels]`, for every input bit.
        tables: uint64, for each gate.
        operands: int32 `[gates, 2 to 6]`, earlier nodes.
        outputs: `[classes, group size]`, nodes.
    """
    first = 1 + thresholds.size
    nodes = first + len(tables)
    literals = 2 * np.arange(nodes, dtype=np.int32)
    repeated = np.append(False, np.diff(thresholds, prepend=np.nan) == 0)  # Equal thresholds give one bit.
    literals[:first] = np.maximum.accumulate(np.where(repeated, 0, literals[:first]))
    table_nodes = nodes if operands.shape[1] > 2 else 0
    graph = _GateGraph(
        left=np.zeros(nodes, np.int32),
        right=np.zeros(nodes, np.int32),
        pins=np.zeros((table_nodes, MAX_INPUTS), np.int32),
        tables=np.zeros(table_nodes, np.int64),
        buckets=np.zeros(2 ** math.ceil(math.log2(2 * len(tables) + 2)), np.int32),
        size=np.array([first]),
    )
    _fold(graph, literals, tables.view(np.int64), operands)

    kinds, operands = _gates_of(graph, first)
    roots, live = literals[outputs], np.zeros(graph.size[0], np.bool_)
    live[roots >> 1] = True
    _mark_live(operands, live)

    bits, gates = np.flatnonzero(live[1:first]), np.flatnonzero(live[first:])
    keys = 8 * gate_depths(operands, first)[gates] + kinds[gates]
    gates = gates[np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")]  # A radix sort.
    renamed = np.zeros(len(live), np.int32)
    renamed[np.append(1 + bits, first + gates)] = 1 + np.arange(len(bits) + len(gates))
    wide = gates[kinds[gates] >= LUT3]
    return Netlist(
        interface=interface,
        bits=bits.astype(np.int32),
        thresholds=thresholds.ravel()[bits],
        kinds=kinds[gates],
        operands=renamed.take(operands.take(gates, 0)[:, : MAX_INPUTS if len(wide) else 2]),
        outputs=np.sort(2 * renamed[roots >> 1] + (roots & 1), axis=1),
        tables=graph.tables[first + wide].view(np.uint64),
    )
