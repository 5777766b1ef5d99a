"""A circuit as hardware, from the features' bits to the class: what the exports spell out, and LUTs are counted in.

A *net* is a number. Nets 0 and 1 are the constants, then come the features' bits, then the cells' outputs.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from rulebound.logic.circuits.netlist import FALSE, TRUE, Netlist
from rulebound.logic.export.formats import NumberFormat

NOT, COPY = 0b01, 0b10
_AND, _OR, _AND_NOT, _OR_NOT = 0b1000, 0b1110, 0b0010, 0b1011


class Tables(NamedTuple):
    """Functions of the same inputs. Their outputs are the nets from `net` on."""

    net: int
    inputs: tuple[int, ...]
    tables: tuple[int, ...]
    levels: int  # What the cell adds to a path's length: 0 if it is only the first part of a step.
    merges: bool  # Whether it fits into the LUT that it feeds.

    @property
    def width(self) -> int:
        return len(self.tables)


class Adder(NamedTuple):
    """`a + b + carry`, on an FPGA's carry chain. Numbers are nets, from the lowest bit up."""

    net: int
    a: tuple[int, ...]
    b: tuple[int, ...]
    carry: int
    width: int


class Design:
    """Cells in an order in which each reads only earlier ones."""

    def __init__(self, ports: int) -> None:
        self.ports, self.nets = ports, 2 + ports
        self.cells: list[Tables | Adder] = []

    def tables(
        self, inputs: Sequence[int], tables: tuple[int, ...], levels: int = 1, merges: bool = False
    ) -> list[int]:
        return self._add(Tables(self.nets, tuple(inputs), tables, levels, merges))

    def table(self, inputs: Sequence[int], table: int, levels: int = 1, merges: bool = False) -> int:
        """One function. Constants are folded, and a wire needs no cell."""
        if min(inputs) <= TRUE:
            table, used = fold_constants(table, tuple(min(net, 2) for net in inputs))
            inputs = [inputs[pin] for pin in used]
        if not inputs:
            return table
        if len(inputs) == 1 and table != NOT:
            return inputs[0] if table == COPY else table & 1
        net = self.nets
        self.cells.append(Tables(net, tuple(inputs), (table,), levels, merges))
        self.nets = net + 1
        return net

    def adder(self, a: Sequence[int], b: Sequence[int], carry: int, width: int) -> list[int]:
        return self._add(Adder(self.nets, tuple(a), tuple(b), carry, width))

    def _add(self, cell: Tables | Adder) -> list[int]:
        self.cells.append(cell)
        self.nets += cell.width
        return list(range(cell.net, self.nets))

    def at_least(self, number: Sequence[int], bound: int, signed: bool = False) -> int:
        """Whether `number >= bound`. Bits below the bound's lowest 1 are not read."""
        if signed:  # With its sign bit inverted, a number is unsigned.
            bound += 2 ** (len(number) - 1)
        if not 0 < bound < 2 ** len(number):
            return TRUE if bound <= 0 else FALSE
        result, lowest, last = TRUE, (bound & -bound).bit_length() - 1, len(number) - 1
        if lowest < last:
            result = number[lowest]
        for place in range(lowest + 1, last):
            result = self.table((result, number[place]), _AND if bound >> place & 1 else _OR, 0)
        tables = (_OR_NOT, _AND_NOT) if signed else (_OR, _AND)
        return self.table((result, number[last]), tables[bound >> last])


@functools.lru_cache(maxsize=4096)
def fold_constants(table: int, pins: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The table of the pins that are neither 0 nor 1 and that it then depends on, and the places of those."""
    fixed = sum(1 << place for place, pin in enumerate(pins) if pin == TRUE)

    def entries(places: Sequence[int]) -> list[int]:
        indices = (
            sum((entry >> at & 1) << place for at, place in enumerate(places)) for entry in range(2 ** len(places))
        )
        return [table >> (fixed | index) & 1 for index in indices]

    free = [place for place, pin in enumerate(pins) if pin > TRUE]
    values = entries(free)
    used = tuple(
        place
        for at, place in enumerate(free)
        if any(value != values[entry ^ 1 << at] for entry, value in enumerate(values))
    )
    return sum(value << entry for entry, value in enumerate(entries(used))), used


def add_comparators(design: Design, netlist: Netlist, formats: Sequence[NumberFormat]) -> list[int]:
    """The nets of the netlist's constant and input bits."""
    starts = list(itertools.accumulate((form.bits for form in formats), initial=2))
    nets = [FALSE]
    for feature, threshold in zip(netlist.bit_features.tolist(), netlist.thresholds.tolist(), strict=True):
        form = formats[feature]
        number = range(starts[feature], starts[feature + 1])
        nets.append(design.at_least(number, form.floor(threshold) + 1, form.signed))
    return nets


def add_gates(design: Design, netlist: Netlist, nets: list[int]) -> None:
    """Append the gates' nets to `nets`."""
    rows = zip(*netlist.operands.T.tolist(), strict=True)  # A list for each gate would set the garbage collector off.
    for operands, arity, table in zip(rows, netlist.arities.tolist(), netlist.gate_tables.tolist(), strict=True):
        nets.append(design.table(operator.itemgetter(*operands[:arity])(nets), table))
