"""The comparisons that turn features of one dtype into a circuit's input bits, in the engine and in the C export."""

from typing import NamedTuple

import numpy as np

from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.encoding.thresholds import in_dtype


class BitTests(NamedTuple):
    """How features of one dtype become input bits. `thresholds` and `bounds` have that dtype."""

    features: np.ndarray  # int32, for each bit.
    thresholds: np.ndarray
    always: np.ndarray  # int32: the bits whose threshold is below every value of an integer dtype.
    bounds: np.ndarray  # The least and the greatest valid feature.
    binary: bool  # Whether only those two are valid.
    checked: bool  # Whether any value of the dtype is invalid.


def _clip(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whole numbers in float64 as an integer dtype. The top of a 64-bit range is no float64: `np.clip` wraps."""
    limits = np.iinfo(dtype)
    inside = np.where(values >= limits.max, 0, np.maximum(values, limits.min)).astype(dtype)
    return np.where(values >= limits.max, limits.max, inside)


def make_bit_tests(netlist: Netlist, dtype: np.dtype) -> BitTests:
    """For booleans, the comparisons are in uint8; for float16, in float32."""
    binary, limits = not netlist.interface.levels, netlist.interface.limits
    thresholds = in_dtype(netlist.thresholds, dtype)
    bounds = np.array([0.0, 1.0] if binary else [limits.low, limits.high])
    if dtype.kind == "f":
        dtype = np.promote_types(dtype, np.float32)
        thresholds, bounds = thresholds.astype(dtype), in_dtype(bounds, dtype)
        return BitTests(netlist.bit_features, thresholds, np.empty(0, np.int32), bounds, binary=binary, checked=True)
    checked = dtype.kind != "b" and bool(np.isfinite(bounds).any())
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    always = np.flatnonzero(thresholds < np.iinfo(dtype).min).astype(np.int32)
    return BitTests(netlist.bit_features, _clip(thresholds, dtype), always, _clip(bounds, dtype), binary, checked)
