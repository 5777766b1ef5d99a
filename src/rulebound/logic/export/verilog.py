"""A circuit as a synthesizable Verilog-2001 module: comparators, gates, compressor trees and the choice of a class."""

import functools
import itertools
from collections.abc import Sequence

from rulebound.logic.circuits.covers import cover
from rulebound.logic.circuits.netlist import FALSE, TRUE, Netlist
from rulebound.logic.export.design import Adder, Design, Tables
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.luts import has_slack
from rulebound.logic.export.module import VerilogModule, describe_ports, whole_design

_CONSTANTS = ("1'b0", "1'b1")


@functools.lru_cache(maxsize=2**14)
def _products(table: int, inputs: int) -> str:
    """A sum of products, with `{0}`, `{1}`, ... for the inputs. Given slack, Yosys keeps it in one LUT."""
    terms = [
        " & ".join(f"{'~' if value < 0 else ''}{{{pin}}}" for pin, value in enumerate(cube) if value)
        for cube in cover(table, inputs)
    ]
    return " | ".join(term or _CONSTANTS[1] for term in terms) or _CONSTANTS[0]


@functools.cache
def _expression(table: int, inputs: int) -> str:
    """Shannon's expansion by the last input, which comes latest. It suits counters, and tables on the longest path."""
    if table in (0, 2**2**inputs - 1):
        return _CONSTANTS[table & 1]
    half, last = 2 ** (inputs - 1), f"{{{inputs - 1}}}"
    if inputs == 1:
        return last if table >> 1 else f"~{last}"
    full = 2**half - 1
    low, high = table & full, table >> half
    no, yes = _expression(low, inputs - 1), _expression(high, inputs - 1)
    if low == high:
        return no
    if low == high ^ full:
        if low in (0, full):
            return last if high else f"~{last}"
        return f"({no} ^ {last})"
    if low in (0, full):
        return f"({yes} | ~{last})" if low else f"({yes} & {last})"
    if high in (0, full):
        return f"({no} | {last})" if high else f"({no} & ~{last})"
    return f"({last} ? {yes} : {no})"


def _stages(design: Design, pipeline: int) -> list[int]:
    """For each net, the registers on the longest path to it, if there are some after every `pipeline` levels."""
    if not pipeline:
        return [0] * design.nets
    levels = [0] * (2 + design.ports)
    for cell in design.cells:
        if isinstance(cell, Adder):
            levels += [1 + max(levels[net] for net in (*cell.a, *cell.b, cell.carry))] * cell.width
            continue
        level = 0
        for net in cell.inputs:  # Several times as fast as `max`.
            if levels[net] > level:
                level = levels[net]
        levels += [level + cell.levels] * len(cell.tables)
    return [(level - 1) // pipeline if level else 0 for level in levels]


class _WireWriter:
    """Declares a design's wires, and the registers between their stages."""

    def __init__(self, ports: int, stages: list[int], slack_nets: int) -> None:
        self.stages, self.slack_nets = stages, slack_nets  # The nets below that number are off the longest path.
        self.lines: list[str] = []
        self.names = [*_CONSTANTS, *(f"features[{bit}]" for bit in range(ports))]
        self.reached = stages.copy()  # The last stage that each net has been carried to.

    def delayed(self, net: int, stage: int) -> str:
        """A net as it is in its own or a later stage."""
        own, reached = self.stages[net], self.reached[net]
        if stage == own or net <= TRUE:
            return self.names[net]
        if stage <= reached:
            return f"r{net}_{stage}"
        name = self.names[net] if reached == own else f"r{net}_{reached}"
        while reached < stage:
            reached += 1
            earlier, name = name, f"r{net}_{reached}"
            self.lines.append(f"reg {name}; always @(posedge clk) {name} <= {earlier};")
        self.reached[net] = stage
        return name

    def number(self, nets: Sequence[int], stage: int) -> str:
        return f"{{{', '.join([self.delayed(net, stage) for net in reversed(nets)])}}}"

    def _declare(self, net: int, width: int, value: str) -> None:
        self.lines.append(f"wire {f'[{width - 1}:0] ' if width > 1 else ''}n{net} = {value};")
        self.names += [f"n{net}[{bit}]" for bit in range(width)] if width > 1 else [f"n{net}"]

    def adder(self, cell: Adder) -> None:
        stage = self.stages[cell.net]
        value = f"{self.number(cell.a, stage)} + {self.number(cell.b, stage)}"
        carry = f" + {self.delayed(cell.carry, stage)}" if cell.carry != FALSE else ""
        self._declare(cell.net, cell.width, value + carry)

    def tables(self, cell: Tables) -> None:
        """Most of an export's time is spent here, so the usual case makes few calls."""
        net, inputs, tables, _, _ = cell
        names, stages, pins = self.names, self.stages, []
        for pin in inputs:
            pins.append(names[pin] if stages[pin] == stages[net] else self.delayed(pin, stages[net]))
        form = _products if net < self.slack_nets else _expression
        if len(tables) == 1:
            names.append(name := f"n{net}")
            self.lines.append(f"wire {name} = {form(tables[0], len(pins)).format(*pins)};")
        else:
            parts = map(form, reversed(tables), itertools.repeat(len(pins)))
            self._declare(net, len(tables), f"{{{', '.join(parts).format(*pins)}}}")


def verilog_source(
    netlist: Netlist, name: str, formats: tuple[NumberFormat, ...], pipeline: int
) -> tuple[str, VerilogModule]:
    design, head = whole_design(netlist, formats)
    counts, prediction, count_bits = head.counts, head.prediction, len(head.counts[0])
    stages = _stages(design, pipeline)
    writer = _WireWriter(design.ports, stages, head.first_net if has_slack(len(counts)) else 0)
    for cell in design.cells:
        if isinstance(cell, Tables):
            writer.tables(cell)
        else:
            writer.adder(cell)
    latency = 1 + max(stages[net] for net in itertools.chain(prediction, *counts)) if pipeline else 0
    for index, count in enumerate(counts):
        place = f"[{(index + 1) * count_bits - 1}:{index * count_bits}]"
        writer.lines.append(f"assign counts{place} = {writer.number(count, latency)};")
    writer.lines.append(f"assign prediction = {writer.number(prediction, latency)};")
    module = VerilogModule.of(name, formats, head, latency, sum(writer.reached) - sum(stages))
    body = "\n    ".join(writer.lines)
    return f"{_header(netlist, module)}    {body}\nendmodule\n", module


def _header(netlist: Netlist, module: VerilogModule) -> str:
    clock = "    input wire clk,\n" if module.latency else ""
    return f"""\
{describe_ports(netlist, module, "//")}\
module {module.name} (
{clock}    input wire [{module.offsets[-1] - 1}:0] features,
    output wire [{len(netlist.outputs) * module.count_bits - 1}:0] counts,
    output wire [{module.prediction_bits - 1}:0] prediction
);
"""
