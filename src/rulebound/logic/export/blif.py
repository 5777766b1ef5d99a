"""A circuit in the Berkeley Logic Interchange Format, with the ports of the combinational Verilog module."""

from collections.abc import Sequence

from rulebound.logic.circuits.covers import cover
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.export.design import COPY, Adder
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.module import VerilogModule, describe_ports, whole_design

_SUM, _CARRY = 0b10010110, 0b11101000


def _names(inputs: Sequence[str], output: str, table: int) -> str:
    rows = ["".join("-10"[value] for value in cube) for cube in cover(table, len(inputs))]
    body = "".join(f"{row} 1\n" for row in rows) or f"{'-' * len(inputs)} 0\n"
    return f".names {' '.join(inputs)} {output}\n{body}"


def blif_source(netlist: Netlist, name: str, formats: tuple[NumberFormat, ...]) -> tuple[str, VerilogModule]:
    design, head = whole_design(netlist, formats)
    module = VerilogModule.of(name, formats, head, latency=0, register_bits=0)
    ports = [f"features[{bit}]" for bit in range(design.ports)]
    nets = ["zero", "one", *ports, *(f"n{net}" for net in range(2 + design.ports, design.nets))]
    outputs = {f"counts[{bit}]": net for bit, net in enumerate(net for count in head.counts for net in count)}
    outputs |= {f"prediction[{bit}]": net for bit, net in enumerate(head.prediction)}
    parts = [
        describe_ports(netlist, module, "#"),
        f".model {name}\n.inputs {' '.join(ports)}\n.outputs {' '.join(outputs)}\n",
        ".names zero\n.names one\n1\n",
    ]
    for cell in design.cells:
        if isinstance(cell, Adder):
            carry = nets[cell.carry]
            for place in range(cell.width):
                pins = [carry, *(nets[number[place] if place < len(number) else 0] for number in (cell.a, cell.b))]
                carry = f"c{cell.net + place}"
                parts += [_names(pins, nets[cell.net + place], _SUM), _names(pins, carry, _CARRY)]
        else:
            pins = [nets[net] for net in cell.inputs]
            parts += [_names(pins, nets[net], table) for net, table in enumerate(cell.tables, cell.net)]
    parts += [_names([nets[net]], output, COPY) for output, net in outputs.items()]
    return "".join([*parts, ".end\n"]), module
