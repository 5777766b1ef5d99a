"""How many 6-input LUTs an FPGA needs for a circuit."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.logic.circuits.netlist import TRUE, Netlist
from rulebound.logic.export.design import Design, Tables, add_comparators
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.head import head_luts
from rulebound.logic.sizes import MAX_INPUTS

_PASSES = 3  # Each later one knows better which nodes end up shared.
_LEAF_COST = 1e-3  # Breaks ties: a smaller cut leaves more room for the gate's readers.


def has_slack(classes: int) -> bool:
    """Whether the gates are off the longest path between carry chains, because choosing the class takes longer.

    Yosys spends extra LUTs on that path, to shorten it.
    """
    return classes > 4


def synthesis_loss(classes: int) -> float:
    """About how many LUTs Yosys takes for each that would do."""
    return 1.05 if has_slack(classes) else 1.11


class LutCount(int):
    """The estimated number of 6-input LUTs from the features to the class, with its three parts."""

    __module__ = "rulebound.logic"

    comparators: int
    logic: int
    head: int

    def __new__(cls, comparators: int, logic: int, head: int) -> Self:
        count = super().__new__(cls, comparators + logic + head)
        count.comparators, count.logic, count.head = comparators, logic, head
        return count

    def __getnewargs__(self) -> Any:
        return self.comparators, self.logic, self.head


@step
def _include(cut: np.ndarray, size: int, node: int) -> int:
    """Add a node to the first `size` of a cut, and return its new size."""
    for place in range(size):
        if cut[place] == node:
            return size
    cut[size] = node
    return size + 1


@kernel
def _choose_cuts(operands: np.ndarray, readers: np.ndarray, cuts: np.ndarray) -> None:
    """Give each gate the inputs of its LUT: each operand, or that operand's own inputs, for the least area flow.

    After Manohararajah, Brown and Vranesic, "Heuristics for Area Minimization in LUT-Based FPGA Technology Mapping".
    """
    first, flows, cut = len(readers) - len(operands), np.zeros(len(readers)), np.empty(MAX_INPUTS**2, np.int32)
    for gate in range(len(operands)):
        count, least = 0, np.inf
        while count < operands.shape[1] and operands[gate, count]:
            count += 1
        for absorbed in range(1 << count):
            size = 0
            for pin in range(count):
                node = operands[gate, pin]
                if absorbed >> pin & 1 and node >= first:
                    for leaf in cuts[node - first]:
                        if leaf:
                            size = _include(cut, size, leaf)
                else:
                    size = _include(cut, size, node)
            flow = 1 + _LEAF_COST * size
            for place in range(size):
                flow += flows[cut[place]]
            if size <= MAX_INPUTS and flow < least:
                least = flow
                for place in range(MAX_INPUTS):
                    cuts[gate, place] = cut[place] if place < size else 0
        flows[first + gate] = least / max(readers[first + gate], 1)


@kernel
def _count_readers(cuts: np.ndarray, readers: np.ndarray) -> None:
    first = len(readers) - len(cuts)
    for gate in range(len(cuts) - 1, -1, -1):
        if readers[first + gate]:
            for leaf in cuts[gate]:
                readers[leaf] += 1


def _mapped_gates(operands: np.ndarray, first: int, roots: np.ndarray) -> np.ndarray:
    """Which gates are the outputs of LUTs. Operands end in zeros."""
    outputs = np.bincount(np.unique(roots), minlength=first + len(operands))
    expected = (outputs + np.bincount(operands.ravel(), minlength=len(outputs))).astype(np.float64)
    cuts = np.zeros((len(operands), MAX_INPUTS), np.int32)
    for _ in range(_PASSES):
        _choose_cuts(operands, expected, cuts)
        readers = outputs.copy()
        _count_readers(cuts, readers)
        expected = (expected + readers) / 2
    return readers[first:] > 0


def _merge_steps(design: Design, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The operands `[cells, width]` of the comparators' steps, and for each net the first that equals it.

    Comparators of one feature may start with the same steps. An inverter costs nothing, and counts as its input.
    """
    steps = np.zeros((len(design.cells), width), np.int64)
    same = list(range(design.nets))
    found: dict[Any, int] = {}
    for row, cell in zip(steps, design.cells, strict=True):
        assert isinstance(cell, Tables)
        row[: len(cell.inputs)] = read = tuple(same[net] for net in cell.inputs)
        same[cell.net] = read[0] if len(read) == 1 else found.setdefault((read, cell.tables), cell.net)
    return steps, np.array(same)


def count_luts(netlist: Netlist, formats: Sequence[NumberFormat]) -> LutCount:
    design = Design(sum(form.bits for form in formats))
    inputs = np.array(add_comparators(design, netlist, formats))
    steps, same = _merge_steps(design, netlist.operands.shape[1])
    nets = np.append(np.where(inputs > TRUE, same[inputs], 0), design.nets + np.arange(len(netlist.kinds)))
    operands = np.concatenate([steps, -np.sort(-nets[netlist.operands], axis=1)]).astype(np.int32)
    is_lut = _mapped_gates(operands, 2 + design.ports, nets[netlist.outputs >> 1])
    loss = synthesis_loss(len(netlist.outputs))
    return LutCount(
        comparators=round(loss * int(is_lut[: len(steps)].sum())),
        logic=round(loss * int(is_lut[len(steps) :].sum())),
        head=round(loss * head_luts(netlist.outputs.tolist(), netlist.cutoff)),
    )
