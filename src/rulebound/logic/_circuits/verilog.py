"""A circuit as a synthesizable Verilog-2001 module: comparators, gates, adder trees and the choice of a class."""

import dataclasses
import heapq
import math
import numbers
from typing import NamedTuple

from rulebound.errors import ModelError
from rulebound.logic._circuits.netlist import FALSE, TRUE, Netlist
from rulebound.logic._spec import integer

_GATES = ("{} & {}", "{} & ~{}", "~({} | {})", "{} ^ {}")
_DEFAULT_BITS = 8


@dataclasses.dataclass(frozen=True)
class VerilogModule:
    """What a test bench or a parent module needs to know of an exported module."""

    name: str
    latency: int  # Rising clock edges from the features to their results; 0 without a pipeline.
    feature_bits: int  # Feature i is `features[i * feature_bits +: feature_bits]`.
    count_bits: int  # Class c's count is `counts[c * count_bits +: count_bits]`.
    prediction_bits: int
    register_bits: int  # Flip-flops, before synthesis.


class Encoding(NamedTuple):
    """Features as hardware has them: a feature's value is its integer divided by `divisor`."""

    bits: int
    signed: bool
    divisor: float

    @property
    def range(self) -> range:
        return range(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1)) if self.signed else range(2**self.bits)

    def floor(self, threshold: float) -> int:
        """The largest integer whose value does not exceed the threshold, clamped to just outside the range."""
        guess = math.floor(min(max(threshold * self.divisor, self.range.start - 2), self.range.stop + 1))
        if self.divisor == 1:
            return guess
        return guess + ((guess + 1) / self.divisor <= threshold) - (guess / self.divisor > threshold)  # If rounded.


def choose_encoding(netlist: Netlist, bits: int | None, signed: bool, divisor: float) -> Encoding:
    if not (isinstance(divisor, numbers.Real) and 0 < divisor < math.inf):
        raise ModelError(f"divisor must be a positive number, not {divisor!r}.")
    if not netlist.interface.levels:
        if bits not in (None, 1) or signed or divisor != 1:
            raise ModelError("This circuit has no encoder, so its features are single bits. Leave out their format.")
        return Encoding(1, False, 1.0)
    encoding = Encoding(integer("feature_bits", _DEFAULT_BITS if bits is None else bits, 1, 64), signed, float(divisor))
    if netlist.interface.limits.high < math.inf and encoding.bits > 1 and divisor == 1:
        raise ModelError(
            "The thresholds are for values in 0..1, but the module's features are integers. Say what stands for 1, "
            "as in divisor=255 for pixels."
        )
    floors = [encoding.floor(threshold) for threshold in netlist.thresholds.tolist()]
    if bits is None and not all(floor in encoding.range for floor in floors):
        raise ModelError(
            f"The thresholds span {netlist.thresholds.min():g} to {netlist.thresholds.max():g}, which "
            f"{_DEFAULT_BITS}-bit features do not. Give feature_bits, and signed=True for negative values."
        )
    return encoding


class _Signal(NamedTuple):
    level: int  # Operations on the longest path to it; -1 for a constant.
    text: str
    width: int = 1


def _constant(value: int, width: int) -> _Signal:
    return _Signal(-1, f"{width}'d{value}", width)


class _Writer:
    """Declares wires, and registers after every `pipeline` levels."""

    def __init__(self, pipeline: int) -> None:
        self.pipeline = pipeline
        self.lines: list[str] = []
        self.register_bits = 0
        self._registers: set[str] = set()

    def stage(self, level: int) -> int:
        """How many registers lie before an operation at that level."""
        return max(level - 1, 0) // self.pipeline if self.pipeline else 0

    def delayed(self, signal: _Signal, stage: int) -> str:
        """A signal as it is in a later stage."""
        text = signal.text
        for later in range(self.stage(signal.level) + 1, stage + 1) if signal.level >= 0 else ():
            previous, text = text, f"{signal.text}_{later}"
            if text not in self._registers:
                self._registers.add(text)
                self.register_bits += signal.width
                self.lines.append(f"reg {_range(signal.width)}{text}; always @(posedge clk) {text} <= {previous};")
        return text

    def wire(self, expression: str, *operands: _Signal, width: int = 1, levels: int = 1) -> _Signal:
        level = max([0, *(operand.level for operand in operands)]) + levels
        value = expression.format(*[self.delayed(operand, self.stage(level)) for operand in operands])
        name = f"n{len(self.lines)}"
        self.lines.append(f"wire {_range(width)}{name} = {value};")
        return _Signal(level, name, width)


def _range(width: int) -> str:
    return f"[{width - 1}:0] " if width > 1 else ""


def _widened(signal: _Signal, width: int) -> str:
    """A place for the signal in an expression, with zeros in front."""
    return "{}" if signal.width == width else f"{{{{{width - signal.width}'d0, {{}}}}}}"


def _input_bit(writer: _Writer, encoding: Encoding, feature: int, threshold: float) -> _Signal:
    floor, bits = encoding.floor(threshold), encoding.bits
    if floor < encoding.range.start or floor >= encoding.range.stop - 1:
        return _constant(int(floor < encoding.range.start), 1)
    value = f"features[{(feature + 1) * bits - 1}:{feature * bits}]"
    if encoding.signed:
        return writer.wire(f"$signed({value}) > {bits}'sh{floor % 2**bits:x}")
    return writer.wire(f"{value} > {bits}'d{floor}") if bits > 1 else writer.wire(value, levels=0)


def _count(writer: _Writer, nodes: list[_Signal], literals: list[int], width: int) -> _Signal:
    """A tree of adders that takes the earliest signals first. Each is as wide as its largest sum."""
    terms = [(_constant(ones, ones.bit_length()), ones)] if (ones := literals.count(TRUE)) else []
    for literal in literals:
        if literal not in (FALSE, TRUE):
            node = nodes[literal >> 1]
            terms.append((writer.wire("~{}", node, levels=0) if literal & 1 else node, 1))
    heapq.heapify(terms)
    while len(terms) > 1:
        # Three bits make one full adder.
        parts = [heapq.heappop(terms), heapq.heappop(terms)]
        if terms and parts[0][1] == parts[1][1] == terms[0][1] == 1:
            parts.append(heapq.heappop(terms))
        signals, most = [signal for signal, _ in parts], sum(most for _, most in parts)
        expression = " + ".join(_widened(signal, most.bit_length()) for signal in signals)
        heapq.heappush(terms, (writer.wire(expression, *signals, width=most.bit_length()), most))
    total = terms[0][0] if terms else _constant(0, 1)
    return writer.wire(_widened(total, width), total, width=width, levels=0)


def _predict(writer: _Writer, counts: list[_Signal], cutoff: int, width: int) -> _Signal:
    """A knock-out tournament in which the lower class wins a tie."""
    if len(counts) == 1:
        return writer.wire(f"{{}} > {counts[0].width}'d{cutoff}", counts[0]) if cutoff >= 0 else _constant(1, 1)
    players = [(count, _constant(index, width)) for index, count in enumerate(counts)]
    while len(players) > 1:
        winners = []
        for (low, low_class), (high, high_class) in zip(players[::2], players[1::2], strict=False):
            index = writer.wire("{1} > {0} ? {3} : {2}", low, high, low_class, high_class, width=width)
            count = writer.wire("{1} > {0} ? {1} : {0}", low, high, width=low.width) if len(players) > 2 else low
            winners.append((count, index))
        players = winners + players[2 * len(winners) :]
    return players[0][1]


def verilog_source(netlist: Netlist, name: str, encoding: Encoding, pipeline: int) -> tuple[str, VerilogModule]:
    writer, (classes, size) = _Writer(pipeline), netlist.outputs.shape
    count_bits, prediction_bits = size.bit_length(), max((classes - 1).bit_length(), 1)
    nodes = [_constant(0, 1)]
    for feature, threshold in zip(netlist.bit_features.tolist(), netlist.thresholds.tolist(), strict=True):
        nodes.append(_input_bit(writer, encoding, feature, threshold))
    for kind, (a, b) in zip(netlist.kinds.tolist(), netlist.operands.tolist(), strict=True):
        nodes.append(writer.wire(_GATES[kind], nodes[a], nodes[b]))
    counts = [_count(writer, nodes, literals, count_bits) for literals in netlist.outputs.tolist()]
    prediction = _predict(writer, counts, netlist.cutoff, prediction_bits)
    latency = writer.stage(max(signal.level for signal in (prediction, *counts))) + 1 if pipeline else 0
    for index, count in enumerate(counts):
        place = f"[{(index + 1) * count_bits - 1}:{index * count_bits}]"
        writer.lines.append(f"assign counts{place} = {writer.delayed(count, latency)};")
    writer.lines.append(f"assign prediction = {writer.delayed(prediction, latency)};")
    module = VerilogModule(name, latency, encoding.bits, count_bits, prediction_bits, writer.register_bits)
    body = "".join(f"    {line}\n" for line in writer.lines)
    return f"{_header(netlist, module, encoding)}{body}endmodule\n", module


def _header(netlist: Netlist, module: VerilogModule, encoding: Encoding) -> str:
    interface, classes = netlist.interface, len(netlist.outputs)
    form = "two's complement" if encoding.signed else "unsigned"
    form += f"; its value is that integer / {encoding.divisor!r}" if encoding.divisor != 1 else ""
    choice = "The first class with the largest count." if classes > 1 else "Whether the score is above 0."
    timing = "Latency: 0 cycles; the module is combinational."
    if module.latency:
        timing = f"Latency: {module.latency} cycles. It takes a sample on every rising edge of clk, and needs no reset."
    clock = "    input wire clk,\n" if module.latency else ""
    return f"""\
// {module.name}: a circuit of {len(netlist.kinds)} logic gates, written by rulebound.
//
// features    {interface.features} features. Feature i is features[{encoding.bits}*i +: {encoding.bits}], {form}.
// counts      {classes} classes. Class c's count is counts[{module.count_bits}*c +: {module.count_bits}], unsigned.
//             Its score is count / {interface.tau!r} + {interface.bias!r}.
// prediction  {choice}
//
// {timing}
module {module.name} (
{clock}    input wire [{interface.features * encoding.bits - 1}:0] features,
    output wire [{classes * module.count_bits - 1}:0] counts,
    output wire [{module.prediction_bits - 1}:0] prediction
);
"""
