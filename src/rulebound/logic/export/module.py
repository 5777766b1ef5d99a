"""The ports of a circuit in hardware, which Verilog and BLIF share."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.encoding.columns import is_named
from rulebound.logic.export.design import Design, add_comparators, add_gates
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.head import Head, add_head
from rulebound.logic.export.legend import legend
from rulebound.logic.inputs import to_array


@dataclasses.dataclass(frozen=True)
class VerilogModule:
    """What a test bench or a parent module needs to know of an exported module."""

    __module__ = "rulebound.logic"

    name: str
    latency: int  # Rising clock edges from the features to their results; 0 without a pipeline.
    feature_bits: int | None  # The width of every feature, or None if they differ.
    count_bits: int  # Class c's count is `counts[c * count_bits +: count_bits]`.
    prediction_bits: int
    register_bits: int  # Flip-flops, before synthesis.
    formats: tuple[NumberFormat, ...] = dataclasses.field(default=(), repr=False)  # Of each feature.

    @classmethod
    def of(cls, name: str, formats: tuple[NumberFormat, ...], head: Head, latency: int, register_bits: int) -> Self:
        widths = {form.bits for form in formats}
        return cls(
            name=name,
            latency=latency,
            feature_bits=widths.pop() if len(widths) == 1 else None,
            count_bits=len(head.counts[0]),
            prediction_bits=len(head.prediction),
            register_bits=register_bits,
            formats=formats,
        )

    @property
    def offsets(self) -> tuple[int, ...]:
        """Feature i is `features[offsets[i] +: formats[i].bits]`. The last offset is the port's width."""
        return (0, *itertools.accumulate(form.bits for form in self.formats))

    def pack(self, sample: Sequence[float]) -> int:
        """The `features` port for one sample's feature values, each rounded and clamped to its format."""
        if is_named(sample):
            raise ModelError("A module knows its features by place, not by name. Pass circuit.encode(sample).")
        values = to_array(sample, "sample").ravel()
        if len(values) != len(self.formats):
            raise ModelError(f"The module takes one sample of {len(self.formats)} features, not {len(values)} values.")
        if (is_nan := np.isnan(values)).any():
            raise ModelError(f"Feature {is_nan.argmax()} is NaN. Fill it in, or pass circuit.encode(sample).")
        fields = zip(self.formats, values.tolist(), self.offsets[:-1], strict=True)
        return sum(form.encode(value) % 2**form.bits << offset for form, value, offset in fields)


def whole_design(netlist: Netlist, formats: Sequence[NumberFormat]) -> tuple[Design, Head]:
    design = Design(sum(form.bits for form in formats))
    nets = add_comparators(design, netlist, formats)
    add_gates(design, netlist, nets)
    return design, add_head(design, netlist.outputs.tolist(), nets, netlist.cutoff)


def _feature_lines(module: VerilogModule) -> list[str]:
    if len(set(module.formats)) == 1:
        return [f"Feature i is features[{module.feature_bits}*i +: {module.feature_bits}], {module.formats[0]}."]
    fields = enumerate(zip(module.formats, module.offsets, strict=False))
    return [f"Feature {index} is features[{offset} +: {form.bits}], {form}." for index, (form, offset) in fields]


def describe_ports(netlist: Netlist, module: VerilogModule, prefix: str) -> str:
    """The file's first comment, in whole lines that start with `prefix`."""
    interface, classes, width = netlist.interface, len(netlist.outputs), module.count_bits
    choice = "The first class with the largest count." if classes > 1 else "Whether the score is above 0."
    timing = "Latency: 0 cycles; the module is combinational."
    if module.latency:
        timing = f"Latency: {module.latency} cycles. It takes a sample on every rising edge of clk, and needs no reset."
    lines = [
        f"The circuit {module.name}, of {len(netlist.kinds)} logic gates, written by rulebound.",
        "",
        f"features    {interface.features} features. Round each to the nearest value of its format, and clamp it.",
        *(f"            {line}" for line in _feature_lines(module)),
        f"counts      {classes} classes. Class c's count is counts[{width}*c +: {width}], unsigned.",
        f"            Its score is count / {interface.tau!r} + {interface.bias!r}.",
        f"prediction  {choice}",
        "",
        timing,
    ]
    return "".join(f"{prefix} {line}".rstrip() + "\n" for line in lines) + legend(interface, prefix)
