"""Logic gate networks: train them by gradient descent, then harden them into circuits."""

from typing import TYPE_CHECKING, Any

from rulebound.logic.circuit import Circuit, CircuitSummary, to_circuit
from rulebound.logic.circuits.engine import PackedBits, pack_bits
from rulebound.logic.encoding.thermometer import ThermometerEncoder, thermometer_encode
from rulebound.logic.export.formats import NumberFormat
from rulebound.logic.export.luts import LutCount
from rulebound.logic.export.module import VerilogModule
from rulebound.logic.fitting.fit import fit
from rulebound.logic.layers.convolution import BitPlanes, ConvGateLayer, OrPool
from rulebound.logic.layers.dense import GateLayer, InputWiseGateLayer, OriginalParametrizationLayer
from rulebound.logic.layers.head import GroupSum
from rulebound.logic.layers.networks import ConvLogicNet, LogicNet
from rulebound.logic.proofs.properties import Proof, prove_monotone, prove_robust
from rulebound.logic.state import StateDictError

if TYPE_CHECKING:
    from rulebound.logic.estimator import CircuitClassifier as CircuitClassifier

# Without CircuitClassifier, so that `import *` needs no scikit-learn.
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
    "Proof",
    "StateDictError",
    "ThermometerEncoder",
    "VerilogModule",
    "fit",
    "pack_bits",
    "prove_monotone",
    "prove_robust",
    "thermometer_encode",
    "to_circuit",
]


def __getattr__(name: str) -> Any:
    if name != "CircuitClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rulebound.logic.estimator import CircuitClassifier

    return CircuitClassifier
