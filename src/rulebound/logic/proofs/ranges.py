"""Features that range over intervals: their input bits as literals, and values that give a solution's bits."""

import math
from typing import NamedTuple

import numpy as np

from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.encoding.columns import NUMBER
from rulebound.logic.encoding.limits import UNIT_LIMITS
from rulebound.logic.encoding.thresholds import in_dtype
from rulebound.logic.proofs.clauses import NO, YES, CircuitClauses


class FeatureBox(NamedTuple):
    """The values that each feature may take. The arrays have the dtype in which features are compared."""

    low: np.ndarray
    high: np.ndarray


def is_discrete(netlist: Netlist) -> np.ndarray:
    """Which features are bits, flags or categories."""
    interface = netlist.interface
    if interface.columns:
        return np.array([column.kind != NUMBER for column in interface.columns])
    return np.full(interface.features, not interface.levels)


def valid_box(netlist: Netlist, dtype: np.dtype) -> FeatureBox:
    """All that the circuit accepts."""
    interface, largest = netlist.interface, np.finfo(dtype).max
    low, high = (-largest, largest) if interface.limits == UNIT_LIMITS else interface.limits[:2]
    box = FeatureBox(*(np.full(interface.features, np.clip(limit, -largest, largest), dtype) for limit in (low, high)))
    box.low[is_discrete(netlist)], box.high[is_discrete(netlist)] = 0, 1
    for feature, column in enumerate(interface.columns):
        if column.categories:
            box.high[feature] = len(column.categories) - 1
        elif column.missing is not None:
            box.low[feature] = column.missing
    return box


def _thresholds(netlist: Netlist, dtype: np.dtype) -> np.ndarray:
    """The netlist's, but equal where a feature has no value between them."""
    features, thresholds = netlist.bit_features, in_dtype(netlist.thresholds, dtype)
    thresholds = np.where(is_discrete(netlist)[features], np.floor(thresholds), thresholds)
    for feature, column in enumerate(netlist.interface.columns):
        if column.least is not None:
            is_in_gap = (features == feature) & (column.missing <= thresholds) & (thresholds < column.least)
            thresholds[is_in_gap] = np.nextafter(dtype.type(column.least), dtype.type(-math.inf))
    return thresholds


def input_bits(clauses: CircuitClauses, netlist: Netlist, box: FeatureBox) -> list[int]:
    """A literal for each of the netlist's bits. A feature that exceeds one threshold exceeds all lower ones."""
    features, thresholds = netlist.bit_features, _thresholds(netlist, box.low.dtype)
    bits = np.where(box.low[features] > thresholds, YES, NO)
    free = np.flatnonzero((box.low[features] <= thresholds) & (thresholds < box.high[features]))
    last = None
    for bit in free[np.lexsort((thresholds[free], features[free]))].tolist():
        follows = last is not None and features[last] == features[bit]
        if follows and thresholds[last] == thresholds[bit]:
            bits[bit] = bits[last]
        else:
            bits[bit] = clauses.variable()
            if follows:
                clauses.require(-int(bits[bit]), int(bits[last]))
        last = bit
    return bits.tolist()


def features_for(
    netlist: Netlist, box: FeatureBox, bits: list[int], solution: set[int], near: np.ndarray
) -> np.ndarray:
    """Features in the box that give the solution's bits: those of `near`, or else whole numbers if possible."""
    features, thresholds = netlist.bit_features, _thresholds(netlist, box.low.dtype)
    is_set = np.array([bit in solution for bit in bits], np.bool_)
    low, high = box.low.copy(), box.high.copy()
    np.maximum.at(low, features[is_set], np.nextafter(thresholds[is_set], thresholds.dtype.type(math.inf)))
    np.minimum.at(high, features[~is_set], thresholds[~is_set])
    values = np.clip(near.astype(low.dtype), low, high)
    whole = np.where(values > near, np.ceil(values), np.floor(values))
    wants_whole = is_discrete(netlist) | (near == np.rint(near))
    return np.where(wants_whole & (low <= whole) & (whole <= high), whole, values)
