"""The circuit file: a header, five arrays and a checksum, all little-endian. docs/circuits.md gives the layout."""

import math
import os
import secrets
import struct
import zlib
from pathlib import Path

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic._circuits.netlist import GATE_NAMES, Interface, Netlist
from rulebound.logic._spec import MAX_GATES
from rulebound.logic._thresholds import Limits

PathLike = str | os.PathLike[str]
VERSION = 1
_MAGIC = b"RBCIRC\r\n"  # The line ending shows a transfer in text mode.
# Magic; version, features, levels, image shape, bits, gates, classes, group size; limits, tau, bias.
_HEADER = struct.Struct("<8s10I5d")
_CHECKSUM = struct.Struct("<I")
_DTYPES = ("<i4", "<f8", "u1", "<i4", "<i4")  # Of a netlist's arrays.


def write_file(path: PathLike, data: bytes) -> None:
    """Write a whole file or, if that fails, leave the one that is there."""
    target = Path(path)
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        target.write_bytes(data)
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(data)
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def save(netlist: Netlist, path: PathLike) -> None:
    features, levels, image, limits, tau, bias = netlist.interface
    sizes = len(netlist.bits), len(netlist.kinds), *netlist.outputs.shape
    data = _HEADER.pack(_MAGIC, VERSION, features, levels, *(image or (0, 0, 0)), *sizes, *limits, tau, bias)
    data += b"".join(array.astype(dtype).tobytes() for array, dtype in zip(netlist[1:], _DTYPES, strict=True))
    write_file(path, data + _CHECKSUM.pack(zlib.crc32(data)))


def load(path: PathLike) -> Netlist:
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC):
            raise ModelError(f"{path} is not a file written by Circuit.save: it starts with {header[:8]!r}.")
        if len(header) < _HEADER.size:
            raise ModelError(f"{path} is damaged: it ends inside its header. Save the circuit again.")
        fields = _HEADER.unpack(header)
        version, features, levels, *image, bits, gates, classes, size = fields[1:11]
        if version != VERSION:
            raise ModelError(f"{path} has format version {version}; this rulebound reads {VERSION}. Upgrade it.")
        if max(features * max(levels, 1), bits + gates, classes * size) > MAX_GATES:
            raise ModelError(f"{path} declares more than {MAX_GATES:,} inputs, gates or outputs, which is the limit.")
        shapes = (bits,), (bits,), (gates,), (gates, 2), (classes, size)
        lengths = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in zip(shapes, _DTYPES, strict=True)]
        expected, found = _HEADER.size + sum(lengths) + _CHECKSUM.size, os.fstat(file.fileno()).st_size
        if found != expected:
            raise ModelError(f"{path} is damaged: it has {found:,} bytes, not {expected:,}. Save the circuit again.")
        parts = [file.read(length) for length in lengths]
        if file.read() != _CHECKSUM.pack(zlib.crc32(b"".join([header, *parts]))):
            raise ModelError(f"{path} is damaged: its checksum is wrong. Save the circuit again.")
    arrays = [
        np.frombuffer(part, dtype).astype(dtype.lstrip("<")).reshape(shape)
        for part, dtype, shape in zip(parts, _DTYPES, shapes, strict=True)
    ]
    interface = Interface(features, levels, tuple(image) if any(image) else (), Limits(*fields[11:14]), *fields[14:])
    netlist = Netlist(interface, *arrays)
    if wrong := [part for part, right in _checks(netlist).items() if not right]:
        raise ModelError(f"{path} is not a valid circuit: it has wrong {' and '.join(wrong)}.")
    return netlist


def _checks(netlist: Netlist) -> dict[str, bool | np.bool_]:
    """The engine reads and writes wherever a netlist says, so every index must be in range."""
    (features, levels, image, limits, tau, bias), bits, thresholds, kinds, operands, outputs = netlist
    nodes = netlist.first_gate + np.arange(len(kinds))[:, None]
    return {
        "input sizes": features > 0 and (not image or math.prod(image) == features),
        "input limits": limits.low <= 0 and limits.high >= 1 and limits.bytes in (0, 1),
        "tau or bias": 0 < tau < math.inf and math.isfinite(bias),
        "input bits": (np.diff(bits.astype(np.int64), prepend=-1, append=features * max(levels, 1)) > 0).all(),
        "thresholds": np.isfinite(thresholds).all() if levels else (thresholds == 0.5).all(),
        "gate kinds": (kinds < len(GATE_NAMES)).all(),
        "wiring": ((operands >= 0) & (operands < nodes)).all(),
        "outputs": outputs.size > 0 and ((outputs >= 0) & (outputs >> 1 < netlist.first_gate + len(kinds))).all(),
    }
