"""Logic gate networks: train them by gradient descent, then harden them into circuits."""

from rulebound.logic.circuit import Circuit, CircuitSummary, to_circuit
from rulebound.logic.circuits.engine import PackedBits, pack_bits
from rulebound.logic.encoding.thermometer import ThermometerEncoder, thermometer_encode
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.luts import LutCount
from rulebound.logic.export.verilog import VerilogModule
from rulebound.logic.layers.convolution import BitPlanes, ConvGateLayer, OrPool
from rulebound.logic.layers.dense import GateLayer, InputWiseGateLayer, OriginalParametrizationLayer
from rulebound.logic.layers.head import GroupSum
from rulebound.logic.layers.networks import ConvLogicNet, LogicNet
from rulebound.logic.state import StateDictError

__all__ = [
    "BitPlanes",
    "Circuit",
    "CircuitSummary",
    "ConvGateLayer",
    "ConvLogicNet",
    "GateLayer",
    "GroupSum",
    "InputWiseGateLayer",
    "LogicNet",
    "LutCount",
    "NumberFormat",
    "OrPool",
    "OriginalParametrizationLayer",
    "PackedBits",
    "StateDictError",
    "ThermometerEncoder",
    "VerilogModule",
    "pack_bits",
    "thermometer_encode",
    "to_circuit",
]
