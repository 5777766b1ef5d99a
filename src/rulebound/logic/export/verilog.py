"""A circuit as a synthesizable Verilog-2001 module: comparators, gates, compressor trees and the choice of a class."""

import functools
import itertools
from collections.abc import Sequence

from rulebound.logic.circuits.covers import cover
from rulebound.logic.circuits.netlist import FALSE, TRUE, Netlist
from rulebound.logic.export.design import Adder, Tables
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.luts import has_slack
from rulebound.logic.export.module import VerilogModule, describe_ports, whole_design

_CONSTANTS = ("1'b0", "1'b1")


@functools.lru_cache(maxsize=2**14)
def _products(table: int, inputs: int) -> str:
    """A sum of products, with `{0}`, `{1}`, ... for the inputs. Given slack, Yosys keeps it in one LUT."""
    terms = [
        " & ".join(f"{'~' * (value < 0)}{{{pin}}}" for pin, value in enumerate(cube) if value)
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
        return f"({no} ^ {last})" if 0 < low < full else last if high else f"~{last}"
    if low in (0, full):
        return f"({yes} | ~{last})" if low else f"({yes} & {last})"
    if high in (0, full):
        return f"({no} | {last})" if high else f"({no} & ~{last})"
    return f"({last} ? {yes} : {no})"


class _WireWriter:
    """Declares a design's wires, and registers after every `pipeline` levels."""

    def __init__(self, ports: int, pipeline: int, slack_nets: int) -> None:
        self.pipeline, self.slack_nets = pipeline, slack_nets  # The nets below that number are off the longest path.
        self.lines: list[str] = []
        self.names = [*_CONSTANTS, *(f"features[{bit}]" for bit in range(ports))]
        self.levels = [0] * len(self.names)  # For each net, the steps on the longest path to it.
        self.stages = [0] * len(self.names)  # And the registers on it.
        self.registers: dict[tuple[int, int], str] = {}

    def delayed(self, net: int, stage: int) -> str:
        """A net as it is in a later stage."""
        name = self.names[net]
        if stage == self.stages[net] or net <= TRUE:
            return name
        for later in range(self.stages[net] + 1, stage + 1):
            if (net, later) not in self.registers:
                register = self.registers[net, later] = f"r{net}_{later}"
                self.lines.append(f"reg {register}; always @(posedge clk) {register} <= {name};")
            name = self.registers[net, later]
        return name

    def number(self, nets: Sequence[int], stage: int) -> str:
        return f"{{{', '.join(self.delayed(net, stage) for net in reversed(nets))}}}"

    def cell(self, cell: Tables | Adder) -> None:
        inputs, added = (cell.inputs, cell.levels) if isinstance(cell, Tables) else ((*cell.a, *cell.b, cell.carry), 1)
        level = max([self.levels[net] for net in inputs]) + added
        stage = max(level - 1, 0) // self.pipeline if self.pipeline else 0
        name, width = f"n{cell.net}", cell.width
        if isinstance(cell, Adder):
            value = f"{self.number(cell.a, stage)} + {self.number(cell.b, stage)}"
            value += f" + {self.delayed(cell.carry, stage)}" if cell.carry != FALSE else ""
        else:
            pins = [self.delayed(net, stage) for net in inputs]
            form = _products if cell.net < self.slack_nets else _expression
            parts = [form(table, len(pins)).format(*pins) for table in reversed(cell.tables)]
            value = parts[0] if width == 1 else f"{{{', '.join(parts)}}}"
        self.lines.append(f"wire {f'[{width - 1}:0] ' if width > 1 else ''}{name} = {value};")
        self.names += [f"{name}[{bit}]" for bit in range(width)] if width > 1 else [name]
        self.levels += [level] * width
        self.stages += [stage] * width


def verilog_source(
    netlist: Netlist, name: str, formats: tuple[NumberFormat, ...], pipeline: int
) -> tuple[str, VerilogModule]:
    design, head = whole_design(netlist, formats)
    counts, prediction, count_bits = head.counts, head.prediction, len(head.counts[0])
    writer = _WireWriter(design.ports, pipeline, head.first_net * has_slack(len(counts)))
    for cell in design.cells:
        writer.cell(cell)
    latency = 1 + max(writer.stages[net] for net in itertools.chain(prediction, *counts)) if pipeline else 0
    for index, count in enumerate(counts):
        place = f"[{(index + 1) * count_bits - 1}:{index * count_bits}]"
        writer.lines.append(f"assign counts{place} = {writer.number(count, latency)};")
    writer.lines.append(f"assign prediction = {writer.number(prediction, latency)};")
    module = VerilogModule.of(name, formats, head, latency, len(writer.registers))
    body = "".join(f"    {line}\n" for line in writer.lines)
    return f"{_header(netlist, module)}{body}endmodule\n", module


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
