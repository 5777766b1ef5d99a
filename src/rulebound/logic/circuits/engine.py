"""Running a netlist on a batch: memory, threads and the checks of the input."""

import dataclasses
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rulebound._runtime import simd
from rulebound._runtime.structs import Struct
from rulebound._runtime.team import run_team
from rulebound.errors import ModelError
from rulebound.logic.circuits import kernels
from rulebound.logic.circuits.bit_tests import make_bit_tests
from rulebound.logic.circuits.kernels import BLOCK, PLANES, Counter, Packer
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.circuits.schedule import make_schedule
from rulebound.logic.encoding.limits import check_not_scaled, check_range
from rulebound.logic.inputs import to_array
from rulebound.logic.kernels.tiles import Matrix
from rulebound.logic.sizes import check_size

_WORK_PER_CALL = 2**26  # Vector operations, about 0.1 s. Between calls Python sees Ctrl-C.
_COSTLY_WORK = 64  # Roughly those of a table or a feature, where a gate or an output takes one.


@dataclasses.dataclass(frozen=True)
class PackedBits:
    """A batch of bits, eight samples to a byte: `numpy.packbits(x.T, axis=1, bitorder="little")`, and `len(x)`."""

    __module__ = "rulebound.logic"

    data: np.ndarray  # uint8 [bits, ceil(samples / 8)]
    samples: int

    def __post_init__(self) -> None:
        data, width = to_array(self.data, "data"), -(-check_size("samples", self.samples, 0, 2**62) // 8)
        if data.dtype != np.uint8 or data.ndim != 2 or data.shape[1] != width:
            raise ModelError(
                f"{self.samples} packed samples are uint8 of shape [bits, {width}], not {data.dtype} of shape "
                f"{list(data.shape)}. Make them with pack_bits."
            )
        object.__setattr__(self, "data", np.ascontiguousarray(data))


def _check_binary(x: np.ndarray) -> None:
    if x.dtype.kind != "b" and (wrong := (x != 0) & (x != 1)).any():
        sample, feature = np.unravel_index(wrong.argmax(), x.shape)
        raise ModelError(
            f"Feature {feature} of sample {sample} is {x[sample, feature]}, but only 0 and 1 are allowed here. "
            "Encode the input first, or give the network an encoder, which then goes into the circuit."
        )


def pack_bits(x: Any) -> PackedBits:
    """Pack `[samples, bits]` of 0 and 1, for a circuit to read many times. With an encoder, pack its output."""
    array = to_array(x, "x")
    if array.ndim != 2:
        raise ModelError(f"pack_bits takes [samples, bits], not {list(array.shape)}.")
    _check_binary(array)
    bits = array.astype(np.bool_, copy=False)
    data = np.zeros((-(-len(bits) // 8), bits.shape[1]), np.uint8)
    for place in range(8):  # Ten times faster than `packbits` along this axis.
        data[: len(bits[place::8])] += bits[place::8] * np.uint8(1 << place)
    return PackedBits(torch.from_numpy(data).T.contiguous().numpy(), len(bits))


def _matrix(array: np.ndarray) -> Matrix:
    (samples, features), size = array.shape, array.itemsize
    return Matrix(array.ctypes.data, samples, features, array.strides[0] // size, array.strides[1] // size)


def _memory(threads: int, rows: int, dtype: Any) -> np.ndarray:
    return simd.aligned(threads * rows * simd.BYTES // np.dtype(dtype).itemsize, dtype).reshape(threads, -1)


class _Workspace(threading.local):
    """A calling thread's memory, kept between calls and grown for more threads."""

    def __init__(self) -> None:
        self.counter: Struct | None = None
        self.packers: dict[np.dtype, Struct] = {}


class Engine:
    def __init__(self, netlist: Netlist) -> None:
        self.netlist, self.schedule = netlist, make_schedule(netlist)
        self._workspace = _Workspace()
        costly = len(netlist.tables) + netlist.interface.features
        self._work = len(netlist.kinds) + netlist.outputs.size + _COSTLY_WORK * costly

    def _counter(self, samples: int) -> tuple[int, Struct]:
        """How many threads to use, and their memory."""
        threads, space = max(1, min(torch.get_num_threads(), math.ceil(samples / BLOCK))), self._workspace
        if space.counter is None or len(space.counter.record.slots) < threads:
            slots = _memory(threads, self.schedule.slots + PLANES, np.int32)
            totals = _memory(threads, 4 * BLOCK // simd.BYTES * len(self.schedule.outputs), np.int32)
            space.counter, space.packers = Struct(Counter(self.schedule, slots, totals)), {}
        return threads, space.counter

    def _packer(self, dtype: np.dtype, threads: int) -> Struct:
        if (packer := self._workspace.packers.get(dtype)) is None:
            comparisons = make_bit_tests(self.netlist, dtype)
            rows = self.netlist.interface.features * (2 if comparisons.binary else 1)
            tile = _memory(threads, rows, comparisons.thresholds.dtype)
            masks = _memory(threads, max(len(self.netlist.bits), 1), f"u{simd.BYTES // tile.itemsize // 8}")
            packer = self._workspace.packers[dtype] = Struct(Packer(comparisons, tile, masks, np.zeros(1, np.bool_)))
        return packer

    def _chunks(self, samples: int, threads: int) -> Iterator[slice]:
        size = max(1, _WORK_PER_CALL // self._work) * threads * BLOCK
        return (slice(start, start + size) for start in range(0, samples, size))

    def count(self, x: np.ndarray) -> np.ndarray:
        """`[samples, features] -> [samples, classes]`"""
        interface, out = self.netlist.interface, np.empty((len(x), len(self.schedule.outputs)), np.int32)
        threads, counter = self._counter(len(x))
        dtype = np.dtype(f"{x.dtype.kind}{min(x.itemsize, 8)}")  # In native byte order.
        packer = self._packer(dtype, len(counter.record.slots))
        check_not_scaled(x, interface.limits)
        packer.record.invalid[0] = False
        for chunk in self._chunks(len(x), threads):
            part = x[chunk].view(np.uint8) if dtype.kind == "b" else x[chunk]
            if part.dtype != packer.record.tile.dtype or min(part.strides) < 0 or not part.flags.aligned:
                part = part.astype(packer.record.tile.dtype, order="C")
            is_row_of_bytes = part.dtype == np.uint8 and part.strides[1] == 1 and interface.features >= simd.BYTES
            count = kernels.count_flags if is_row_of_bytes and not interface.levels else kernels.count_features
            run_team(count, threads, counter, packer, _matrix(part), _matrix(out[chunk]))
        if packer.record.invalid[0]:
            self._check(x)
        return out

    def _check(self, x: np.ndarray) -> None:
        """Look at what the kernel found suspect, and raise unless it is only an outlier."""
        if self.netlist.interface.levels:
            check_range(x, self.netlist.interface.limits)
        else:
            _check_binary(x)

    def count_packed(self, x: PackedBits) -> np.ndarray:
        interface, out = self.netlist.interface, np.empty((x.samples, len(self.schedule.outputs)), np.int32)
        if len(x.data) != (bits := interface.features * max(interface.levels, 1)):
            raise ModelError(f"The circuit takes {bits} packed bits for each sample, not {len(x.data)}.")
        threads, counter = self._counter(x.samples)
        for chunk in self._chunks(x.samples, threads):
            part = _matrix(x.data[:, chunk.start // 8 : chunk.stop // 8])
            run_team(kernels.count_packed, threads, counter, self.netlist.bits, part, _matrix(out[chunk]))
        return out
