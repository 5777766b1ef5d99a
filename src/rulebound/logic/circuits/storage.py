"""The circuit file: a header, arrays and a checksum, all little-endian.

docs/logic-circuit-reference.md gives the layout.
"""

import math
import struct
import zlib

import numpy as np

from rulebound._runtime.files import PathLike
from rulebound.errors import ModelError
from rulebound.logic.circuits.names import names_to_bytes, with_names
from rulebound.logic.circuits.netlist import GATE_NAMES, LUT3, Interface, Netlist
from rulebound.logic.encoding.domains import are_domains
from rulebound.logic.encoding.limits import Limits
from rulebound.logic.sizes import MAX_GATES, MAX_INPUTS

VERSION = 2
_MAGIC = b"RBCIRC\r\n"  # The line ending shows a transfer in text mode.
# Magic; version, features, levels, image shape, bits, gates, classes, group size; limits, tau, bias.
_HEADER = struct.Struct("<8s10I5d")
_EXTENSION = struct.Struct("<3I")  # From version 2 on: tables, domains, and the bytes of the names.
_CHECKSUM = struct.Struct("<I")
_DTYPES = ("<i4", "<f8", "u1", "<i4", "<i4", "<u8", "<f8", "u1")  # Of a netlist's arrays, the domains and the names.


def to_bytes(netlist: Netlist) -> bytes:
    """The file, in the earliest version that holds the circuit."""
    interface = netlist.interface
    domains = np.empty(0) if interface.domains is None else interface.domains
    names = np.frombuffer(names_to_bytes(interface), np.uint8)
    extension = len(netlist.tables), len(domains), len(names)
    sizes = interface.features, interface.levels, *(interface.image or (0, 0, 0)), len(netlist.bits), len(netlist.kinds)
    version = 2 if any(extension) else 1
    data = _HEADER.pack(
        _MAGIC, version, *sizes, *netlist.outputs.shape, *interface.limits, interface.tau, interface.bias
    )
    if version > 1:
        data += _EXTENSION.pack(*extension)
    arrays = *netlist[1:], domains, names
    data += b"".join(array.astype(dtype).tobytes() for array, dtype in zip(arrays, _DTYPES, strict=True))
    return data + _CHECKSUM.pack(zlib.crc32(data))


def load(path: PathLike) -> Netlist:
    with open(path, "rb") as file:
        start = file.read(len(_MAGIC))
        if start != _MAGIC:
            raise ModelError(f"{path} is not a file written by Circuit.save: it starts with {start!r}.")
        return from_bytes(start + file.read(), str(path))


def from_bytes(data: bytes, source: str) -> Netlist:
    """`source` names the data in errors."""
    if len(data) < _HEADER.size + _EXTENSION.size - _CHECKSUM.size:
        raise ModelError(f"{source} is damaged: it ends inside its header. Save the circuit again.")
    if data[-_CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(memoryview(data)[: -_CHECKSUM.size])):
        raise ModelError(f"{source} is damaged or cut short: its checksum is wrong. Save the circuit again.")
    header = _HEADER.unpack_from(data)
    _, version, features, levels, *image, bits, gates, classes, size, low, high, is_bytes, tau, bias = header
    if not 1 <= version <= VERSION:
        raise ModelError(f"{source} has format version {version}; this rulebound reads up to {VERSION}. Upgrade it.")
    if max(features * max(levels, 1), bits + gates, classes * size) > MAX_GATES:
        raise ModelError(f"{source} declares more than {MAX_GATES:,} inputs, gates or outputs, which is the limit.")
    offset = _HEADER.size + (_EXTENSION.size if version > 1 else 0)
    tables = known = text = 0
    if version > 1 and offset <= len(data):  # A shorter file is refused below.
        tables, known, text = _EXTENSION.unpack_from(data, _HEADER.size)
    width = MAX_INPUTS if tables else 2
    shapes = (bits,), (bits,), (gates,), (gates, width), (classes, size), (tables,), (known, 3), (text,)
    lengths = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in zip(shapes, _DTYPES, strict=True)]
    if len(data) != (expected := offset + sum(lengths) + _CHECKSUM.size):
        raise ModelError(
            f"{source} is not a valid circuit of version {version}: it has {len(data):,} bytes, not {expected:,}."
        )
    arrays = []
    for dtype, shape, length in zip(_DTYPES, shapes, lengths, strict=True):
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).astype(dtype.lstrip("<")).reshape(shape))
        offset += length
    *arrays, domains, names = arrays
    interface = Interface(
        features=features,
        levels=levels,
        image=tuple(image) if any(image) else (),
        limits=Limits(low, high, is_bytes),
        tau=tau,
        bias=bias,
        domains=domains if known else None,
    )
    netlist = Netlist(with_names(interface, names.tobytes(), classes, source), *arrays)
    if wrong := [part for part, right in _checks(netlist).items() if not right]:
        raise ModelError(f"{source} is not a valid circuit: it has wrong {' and '.join(wrong)}.")
    return netlist


def _checks(netlist: Netlist) -> dict[str, bool | np.bool_]:
    """The engine reads and writes wherever a netlist says, so every index must be in range."""
    interface, bits, thresholds, kinds, operands, outputs, tables = netlist
    features, levels, image, limits, tau, bias, domains, *_ = interface
    nodes = netlist.first_gate + np.arange(len(kinds))[:, None]
    unused = operands[np.arange(MAX_INPUTS) >= netlist.arities[:, None]] if len(tables) else tables
    return {
        "input sizes": features > 0 and (not image or math.prod(image) == features),
        "input limits": limits.low <= 0 and limits.high >= 1 and limits.bytes in (0, 1),
        "domains": domains is None or (len(domains) == features and are_domains(domains)),
        "tau or bias": 0 < tau < math.inf and math.isfinite(bias),
        "input bits": (np.diff(bits.astype(np.int64), prepend=-1, append=features * max(levels, 1)) > 0).all(),
        "thresholds": np.isfinite(thresholds).all() if levels else (thresholds == 0.5).all(),
        "gate kinds": (kinds < len(GATE_NAMES)).all() and np.count_nonzero(kinds >= LUT3) == len(tables),
        "wiring": ((operands >= 0) & (operands < nodes)).all() and not unused.any(),
        "outputs": outputs.size > 0 and ((outputs >= 0) & (outputs >> 1 < netlist.first_gate + len(kinds))).all(),
    }
