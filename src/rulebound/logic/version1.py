"""The classes that the first release's pickles name, for `rulebound.migrate`."""

from rulebound.logic.circuit import Circuit, CircuitSummary
from rulebound.logic.circuits.engine import PackedBits
from rulebound.logic.circuits.netlist import Interface, Netlist
from rulebound.logic.encoding.limits import Limits
from rulebound.logic.encoding.thermometer import ThermometerEncoder
from rulebound.logic.export.module import VerilogModule
from rulebound.logic.layers.convolution import BitPlanes, ConvGateLayer, OrPool
from rulebound.logic.layers.dense import InputWiseGateLayer, OriginalParametrizationLayer
from rulebound.logic.layers.head import GroupSum
from rulebound.logic.layers.networks import ConvLogicNet, LogicNet
from rulebound.logic.sizes import ConvWindow

# Attributes that have been added since then have defaults in their classes.
_CLASSES: dict[str, list[type]] = {
    "_circuits.circuit": [Circuit, CircuitSummary],
    "_circuits.engine": [PackedBits],
    "_circuits.netlist": [Interface, Netlist],
    "_circuits.verilog": [VerilogModule],
    "_convolution": [BitPlanes, ConvGateLayer, OrPool],
    "_encoding": [ThermometerEncoder],
    "_layers": [GroupSum, InputWiseGateLayer, OriginalParametrizationLayer],
    "_networks": [ConvLogicNet, LogicNet],
    "_thresholds": [Limits],
}
_BY_OLD_NAME = {(f"rulebound.logic.{file}", kind.__name__): kind for file, kinds in _CLASSES.items() for kind in kinds}
_BY_OLD_NAME["rulebound.logic._spec", "Window"] = ConvWindow


def find_class(module: str, name: str) -> type | None:
    """What stands today for a class of the first release, or None if that was not one of this package."""
    return _BY_OLD_NAME.get((module, name))
