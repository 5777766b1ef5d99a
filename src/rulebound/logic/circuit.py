"""The deployed model."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rulebound._runtime.files import PathLike, write_file
from rulebound._runtime.names import export_name
from rulebound.errors import ModelError
from rulebound.logic.circuits import storage
from rulebound.logic.circuits.engine import Engine, PackedBits
from rulebound.logic.circuits.kernels import first_largest
from rulebound.logic.circuits.netlist import GATE_NAMES, LUT3, Netlist, gate_depths
from rulebound.logic.encoding.columns import encode_columns
from rulebound.logic.export.blif import blif_source
from rulebound.logic.export.c import c_source, choose_dtype
from rulebound.logic.export.formats import choose_formats, default_formats
from rulebound.logic.export.luts import LutCount, count_luts
from rulebound.logic.export.module import VerilogModule
from rulebound.logic.export.testbench import testbench_source
from rulebound.logic.export.verilog import verilog_source
from rulebound.logic.inputs import batch_shape, to_array
from rulebound.logic.layers.harden import harden
from rulebound.logic.sizes import check_size


@dataclasses.dataclass(frozen=True)
class CircuitSummary:
    """A circuit's size. Inverters cost nothing: they are folded into the gates and into the outputs."""

    __module__ = "rulebound.logic"

    num_gates: int
    depth: int  # Gates on the longest path from an input bit to a class's adder.
    gates_by_type: dict[str, int]  # "and", "and_not", "nor" and "xor", and those of "lut3" to "lut6" that occur.
    gates_by_depth: list[int]  # At depth 1, 2, ...
    input_bits: int  # That are used; with an encoder, each is a comparison.
    output_bits: int  # That are counted.
    # On an FPGA, with the default formats and no pipeline.
    luts: LutCount = dataclasses.field(default=LutCount(0, 0, 0), compare=False)

    def __str__(self) -> str:
        return (
            f"{self.num_gates:,} gates of depth {self.depth} from {self.input_bits:,} input bits to "
            f"{self.output_bits:,} counted bits\n"
            f"  by type:  {', '.join(f'{count:,} {kind}' for kind, count in self.gates_by_type.items())}\n"
            f"  by depth: {', '.join(f'{count:,}' for count in self.gates_by_depth)}\n"
            f"  about {self.luts:,} LUTs: {self.luts.comparators:,} for comparators, {self.luts.logic:,} for logic, "
            f"{self.luts.head:,} for the head"
        )


class Circuit:
    """A hardened, simplified network with its thresholds. Get one from `fit`, `to_circuit` or `Circuit.load`.

    Its input is `[..., in_features]`, or a batch of images: raw features if the network had an encoder, else 0 and 1.
    It may be a tensor, which gives tensors on its device, or an array or `PackedBits`, which give arrays. A circuit
    that was fitted on a data frame takes one, and matches its columns by name. Several threads may use one at once.
    """

    __module__ = "rulebound.logic"

    def __init__(self, netlist: Netlist) -> None:
        if not isinstance(netlist, Netlist):
            raise ModelError("Get a Circuit from to_circuit(model) or Circuit.load(path).")
        self._netlist, self._engine = netlist, Engine(netlist)

    def __getstate__(self) -> tuple[bytes, np.ndarray | None]:
        """The file, which is versioned and checked, and the labels, which may be any objects."""
        interface = self._netlist.interface
        return storage.to_bytes(self._netlist._replace(interface=interface._replace(labels=None))), interface.labels

    def __setstate__(self, state: tuple[bytes, np.ndarray | None]) -> None:
        netlist = storage.from_bytes(state[0], "The pickled circuit")
        Circuit.__init__(self, netlist._replace(interface=netlist.interface._replace(labels=state[1])))

    def __repr__(self) -> str:
        return f"Circuit(in_features={self.in_features}, num_gates={self.num_gates}, num_classes={self.num_classes})"

    @property
    def in_features(self) -> int:
        return self._netlist.interface.features

    @property
    def num_classes(self) -> int:
        return len(self._netlist.outputs)

    @property
    def labels(self) -> np.ndarray:
        """What `predict` returns for each class."""
        labels = self._netlist.interface.labels
        return np.arange(max(self.num_classes, 2)) if labels is None else labels.copy()

    @property
    def columns(self) -> list[Any] | None:
        """The features' names, if the circuit was fitted on a data frame."""
        return [column.name for column in self._netlist.interface.columns] or None

    @property
    def num_gates(self) -> int:
        """Gates and tables left after simplification, without the comparators and the class adders."""
        return len(self._netlist.kinds)

    def summary(self) -> CircuitSummary:
        """Gates by type and by depth, and the LUTs that the Verilog takes."""
        netlist = self._netlist
        by_depth = np.bincount(gate_depths(netlist.operands, netlist.first_gate))[1:].tolist()
        totals = enumerate(np.bincount(netlist.kinds, minlength=LUT3).tolist())
        return CircuitSummary(
            num_gates=self.num_gates,
            depth=len(by_depth),
            gates_by_type={GATE_NAMES[kind]: total for kind, total in totals if total or kind < LUT3},
            gates_by_depth=by_depth,
            input_bits=len(netlist.bits),
            output_bits=netlist.outputs.size,
            luts=count_luts(netlist, default_formats(netlist)),
        )

    def _counts(self, x: Any) -> np.ndarray:
        if isinstance(x, PackedBits):
            return self._engine.count_packed(x)
        if isinstance(x, Tensor) and x.dtype == torch.bfloat16:
            return self._for_bfloat16._counts(x.float())
        features = self.encode(x)
        batch = features.shape[:-1]
        counts = self._engine.count(features.reshape(math.prod(batch), self.in_features))
        return counts.reshape(*batch, self.num_classes)

    def encode(self, x: Any) -> np.ndarray:
        """The features as the exports take them, `[..., in_features]`: categories and missing values become numbers."""
        interface = self._netlist.interface
        array = encode_columns(interface.columns, x) if interface.columns else to_array(x, "The circuit's input")
        if array.ndim == 2 and array.shape[1] == interface.features:
            return array
        batch = batch_shape(array.shape, interface.features, "This circuit", interface.image)
        return array.reshape(*batch, interface.features)

    @functools.cached_property
    def _for_bfloat16(self) -> "Circuit":
        """This circuit with its thresholds rounded as for an input in bfloat16, which NumPy lacks."""
        rounded = torch.from_numpy(self._netlist.thresholds).bfloat16().double().numpy()
        return Circuit(self._netlist._replace(thresholds=rounded))

    def counts(self, x: Any) -> Any:
        """How many gates of each class's group are true: int32 `[..., num_classes]`."""
        return _like(x, self._counts(x))

    def scores(self, x: Any) -> Any:
        """`counts / tau + bias`, as logits or a regression: `[..., num_classes]`, float32 unless `x` is float64."""
        scores = self._counts(x) / self._netlist.interface.tau + self._netlist.interface.bias
        return _like(x, scores if str(getattr(x, "dtype", "")).endswith("float64") else scores.astype(np.float32))

    def predict(self, x: Any) -> Any:
        """The label of `predict_index`'s class: `[...]`. Labels that are not numbers always come as an array."""
        classes, labels = self.predict_index(x), self._netlist.interface.labels
        if labels is None:
            return classes
        found = labels[to_array(classes, "classes").reshape(-1)].reshape(classes.shape)
        return _like(x, found) if labels.dtype.kind in "biuf" else found

    def predict_index(self, x: Any) -> Any:
        """The first class with the largest count, or with one output whether the score is above 0: int64 `[...]`."""
        counts = self._counts(x)
        classes = np.empty(counts.shape[:-1], np.int64)
        if self.num_classes == 1:
            classes[...] = counts[..., 0] > self._netlist.cutoff
        else:
            first_largest(counts.reshape(-1, self.num_classes), classes.reshape(-1))
        return _like(x, classes)

    def save(self, path: PathLike) -> None:
        """Write the circuit in a versioned format that holds no code."""
        write_file(path, storage.to_bytes(self._netlist))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file written by `save`. A damaged or foreign file raises `ModelError`."""
        return cls(storage.load(path))

    def to_c(self, path: PathLike, *, name: str | None = None, dtype: Any = None, assume_format: bool = False) -> str:
        """Write one C99 file with the thresholds, gates and counts, and return the prefix of its functions.

        Args:
            path: the file. Its first comment documents the functions.
            name: the prefix, as in `name_predict`. By default it is made from the file's name.
            dtype: the features' type, such as "uint8" or "float64". One that merges thresholds or puts them out of
                reach is refused. By default float32, or float64 if that is needed; uint8 without an encoder.
            assume_format: the features are known to be of that type, so take it in any case.
        """
        name, dtype = export_name(name, path), choose_dtype(self._netlist, dtype, assume_format)
        write_file(path, c_source(self._netlist, self._engine.schedule, name, dtype).encode("ascii"))
        return name

    def to_verilog(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        feature_bits: int | None = None,
        signed: bool | None = None,
        divisor: float | None = None,
        assume_format: bool = False,
        pipeline: int = 0,
    ) -> VerilogModule:
        """Write one synthesizable module with the thresholds, gates and counts, and return its latency and formats.

        Each feature gets a faithful format of its own, unless any of `feature_bits`, `signed` and `divisor` is given.
        Those then hold for all features, and are refused if they merge thresholds or put them out of reach.

        Args:
            path: the file. Its first comment documents the ports.
            name: the module's name. By default it is made from the file's name.
            feature_bits: the width of each integer feature; 8 if only the others are given.
            signed: whether features are in two's complement.
            divisor: the integer that stands for 1: 255 for a network trained on pixels / 255, or `2**f` for fixed
                point with f fractional bits.
            assume_format: the features are known to be such integers, so take the format in any case.
            pipeline: put registers after every so many levels of comparators, gates and adders, and on the outputs.
                With 0 the module is combinational.
        """
        name = export_name(name, path)
        formats = choose_formats(self._netlist, feature_bits, signed, divisor, assume_format)
        levels = check_size("pipeline", int(pipeline) if isinstance(pipeline, bool) else pipeline, 0)
        source, module = verilog_source(self._netlist, name, formats, levels)
        write_file(path, source.encode("ascii"))
        return module

    def to_blif(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        feature_bits: int | None = None,
        signed: bool | None = None,
        divisor: float | None = None,
        assume_format: bool = False,
    ) -> VerilogModule:
        """Write the combinational module of `to_verilog` as BLIF, for ABC and Yosys, and return its formats."""
        formats = choose_formats(self._netlist, feature_bits, signed, divisor, assume_format)
        source, module = blif_source(self._netlist, export_name(name, path), formats)
        write_file(path, source.encode("ascii"))
        return module

    def to_testbench(self, path: PathLike, module: VerilogModule, x: Any) -> None:
        """Write a Verilog test bench that feeds samples to a module from `to_verilog`, and checks every result.

        The samples are rounded to the module's formats, and the expected results are this circuit's on those values.
        """
        if not isinstance(module, VerilogModule) or len(module.formats) != self.in_features:
            raise ModelError("module must be what this circuit's to_verilog returned.")
        if not self._counts(x).size:  # Also checks the samples.
            raise ModelError("A test bench needs at least one sample.")
        samples = self.encode(x).reshape(-1, self.in_features)
        rounded = np.array(
            [
                [form.encode(value) / form.divisor for form, value in zip(module.formats, row, strict=True)]
                for row in samples.tolist()
            ]
        )
        source = testbench_source(module, samples, self.counts(rounded), self.predict_index(rounded))
        write_file(path, source.encode("ascii"))


def netlist_of(circuit: Circuit) -> Netlist:
    if not isinstance(circuit, Circuit):
        raise ModelError(f"This needs a Circuit, not a {type(circuit).__name__}. Harden a network with to_circuit.")
    return circuit._netlist


def _like(x: Any, result: np.ndarray) -> Any:
    return torch.from_numpy(result).to(x.device) if isinstance(x, Tensor) else result


def to_circuit(model: nn.Module, input_shape: Sequence[int] | None = None) -> Circuit:
    """Harden a network and simplify it. The network is not changed.

    Each IWP output is rounded, and each OP gate becomes its likeliest function. Then constants, wires and inverters are
    folded, equal gates are merged and unused ones dropped.

    Args:
        model: a `LogicNet`, a gate layer, or an `nn.Sequential` of this package's modules, `nn.Flatten`,
            `nn.Unflatten` and `nn.Dropout`. Without a final `GroupSum`, each output is its own class.
        input_shape: a sample's shape. Needed only if the model starts with a convolution.
    """
    with torch.no_grad(), torch.device("cpu"):
        return Circuit(harden(model, input_shape))
