"""A netlist as instructions on reusable slots, which the engine and the C export both run."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.logic.circuits.netlist import LUT3, Netlist
from rulebound.logic.sizes import MAX_INPUTS


class SlotSchedule(NamedTuple):
    """Slot 0 holds zeros, and input bit `i` starts in slot `1 + i`. All arrays but `tables` are int32."""

    slots: int
    runs: np.ndarray  # [runs, 2]: the kind of a run of gates, and its end in `gates` or in `luts`.
    gates: np.ndarray  # [gates, 3]: the slots of both operands and of the result.
    luts: np.ndarray  # [tables, 7]: likewise, for six operands.
    tables: np.ndarray  # uint64, for each of `luts`.
    outputs: np.ndarray  # [classes, group size]: slots.
    flips: np.ndarray  # Likewise: -1 where the output is inverted, else 0.


@kernel
def _assign_slots(operands: np.ndarray, readers: np.ndarray, slot_of: np.ndarray, free: np.ndarray) -> int:
    """Give each gate the slot that was freed last, which is still in cache. Return the number of slots."""
    first = slots = len(slot_of) - len(operands)
    spare = 0
    for gate in range(len(operands)):
        for side in range(operands.shape[1]):
            node = operands[gate, side]
            readers[node] -= 1
            if node and not readers[node]:
                free[spare] = slot_of[node]
                spare += 1
        if spare:
            spare -= 1
            slot_of[first + gate] = free[spare]
        else:
            slot_of[first + gate] = slots
            slots += 1
    return slots


def make_schedule(netlist: Netlist) -> SlotSchedule:
    nodes, kinds = netlist.first_gate + len(netlist.kinds), netlist.kinds
    readers = np.bincount(np.append(netlist.operands, netlist.outputs >> 1), minlength=nodes)
    slot_of = np.arange(nodes, dtype=np.int32)
    slots = _assign_slots(netlist.operands, readers, slot_of, np.empty_like(slot_of))
    ends = np.flatnonzero(np.append(kinds[1:] != kinds[:-1], True)[: len(kinds)])
    rows, is_table = np.column_stack([slot_of[netlist.operands], slot_of[netlist.first_gate :]]), kinds >= LUT3
    gates, luts, stops = rows, np.empty((0, MAX_INPUTS + 1), np.int32), ends + 1
    if len(netlist.tables):
        gates, luts = np.ascontiguousarray(rows[~is_table][:, [0, 1, -1]]), rows[is_table]
        stops = np.where(is_table, is_table.cumsum(), (~is_table).cumsum())[ends]
    return SlotSchedule(
        slots=slots,
        runs=np.column_stack([kinds[ends], stops]).astype(np.int32),
        gates=gates,
        luts=luts,
        tables=netlist.tables,
        outputs=slot_of[netlist.outputs >> 1],
        flips=-(netlist.outputs & 1),
    )
