"""A circuit as data.

Node 0 is the constant 0, then come the input bits, then the gates. A *literal* is `2·node + inverted`. A *table*
is an integer whose bit `i` is a gate's output when its operand `j` is bit `j` of `i`.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.logic.encoding.columns import Column
from rulebound.logic.encoding.limits import Limits

AND, AND_NOT, NOR, XOR = range(4)  # With inverted outputs folded into their readers, these are all that is left.
LUT3 = 4  # The kinds from here on are tables of `kind - 1` inputs.
GATE_NAMES = ("and", "and_not", "nor", "xor", "lut3", "lut4", "lut5", "lut6")
_GATE_TABLES = np.array([0b1000, 0b0010, 0b0001, 0b0110], np.uint64)
FALSE, TRUE = 0, 1


class Interface(NamedTuple):
    """What goes in and what comes out."""

    features: int
    levels: int  # Thresholds for each feature, or 0 if the features are bits.
    image: tuple[int, ...]  # (channels, height, width), or empty if samples are not known to be images.
    limits: Limits
    tau: float
    bias: float
    domains: np.ndarray | None = None  # [features, 3], if they are known: see `encoding.domains`.
    columns: tuple[Column, ...] = ()  # One for each feature, if the circuit was fitted on a data frame.
    labels: np.ndarray | None = None  # Of the classes, unless those are their numbers.


class Netlist(NamedTuple):
    interface: Interface
    bits: np.ndarray  # int32: the encoder's bits that are used, ascending. Bit b belongs to feature b // levels.
    thresholds: np.ndarray  # float64, for each of `bits`.
    kinds: np.ndarray  # uint8, for each gate.
    operands: np.ndarray  # int32 [gates, 2], or [gates, 6] if any is a table: earlier nodes, then zeros.
    outputs: np.ndarray  # int32 [classes, group size]: literals.
    tables: np.ndarray = np.empty(0, np.uint64)  # For each gate that is a table, in order.

    @property
    def arities(self) -> np.ndarray:
        return np.maximum(self.kinds.astype(np.int64) - 1, 2)

    @property
    def gate_tables(self) -> np.ndarray:
        """The table of every gate."""
        tables = _GATE_TABLES[np.minimum(self.kinds, XOR)]
        tables[self.kinds >= LUT3] = self.tables
        return tables

    @property
    def first_gate(self) -> int:
        return 1 + len(self.bits)

    @property
    def bit_features(self) -> np.ndarray:
        return self.bits // max(self.interface.levels, 1)

    @property
    def cutoff(self) -> int:
        """The largest count whose score is not above 0, or -1: a single output predicts 1 above it."""
        counts = np.arange(self.outputs.shape[1] + 1)
        return int((counts / self.interface.tau + self.interface.bias <= 0).sum()) - 1


@kernel
def _fill_depths(operands: np.ndarray, depths: np.ndarray) -> None:
    first = len(depths) - len(operands)
    for gate in range(len(operands)):
        for node in operands[gate]:
            depths[first + gate] = max(depths[first + gate], 1 + depths[node])


def gate_depths(operands: np.ndarray, first_gate: int) -> np.ndarray:
    """For each gate, the gates on the longest path from an input to it, itself included."""
    depths = np.zeros(first_gate + len(operands), np.int32)
    _fill_depths(operands, depths)
    return depths[first_gate:]


def pack_tables(entries: np.ndarray) -> np.ndarray:
    """Booleans `[gates, 4 to 64]` as uint64 tables."""
    packed = np.packbits(entries, bitorder="little")  # Flat, which is many times faster than along short rows.
    if entries.shape[1] == 4:
        return np.column_stack([packed & 15, packed >> 4]).ravel()[: len(entries)].astype(np.uint64)
    return packed.view(f"<u{entries.shape[1] // 8}").astype(np.uint64)
