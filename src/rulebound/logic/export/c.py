"""A circuit as one C file. The gates are tables for a small fixed program, so that any size compiles in seconds."""

import string
from collections.abc import Iterable
from importlib import resources
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic.circuits.bit_tests import BitTests, make_bit_tests
from rulebound.logic.circuits.netlist import Netlist
from rulebound.logic.circuits.schedule import SlotSchedule
from rulebound.logic.encoding.limits import FEWEST_FAR_VALUES, UNIT_LIMITS
from rulebound.logic.export.formats import NumberFormat, float32_is_coarse, float_fault, integer_fault
from rulebound.logic.export.legend import legend

_TYPES = {"float32": "float", "float64": "double"}
_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PER_LINE = 16
_CHUNK = 32  # Features that the template compares together.
_ADDED_TOGETHER = 8  # The template counts this many outputs at a time.


def _feature_dtype(dtype: Any) -> np.dtype:
    """`dtype` may be NumPy's, torch's, or a name of either or of C's."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if dtype is float:  # Python's has 64 bits, and C's 32.
        name = "float64"
    name = {c_name: key for key, c_name in _TYPES.items()}.get(name, name)
    if name not in _TYPES:
        raise ModelError(f"dtype must be one of {', '.join(_TYPES)}, not {dtype!r}.")
    return np.dtype(name)


def _fault(netlist: Netlist, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return float_fault(netlist, dtype)
    return integer_fault(netlist, NumberFormat(8 * dtype.itemsize, dtype.kind == "i"))


def choose_dtype(netlist: Netlist, dtype: Any, trusted: bool) -> np.dtype:
    """The features' type. With `trusted`, the features are known to be of the given one."""
    if not netlist.interface.levels:
        return _feature_dtype("uint8" if dtype is None else dtype)
    needs_double = _fault(netlist, np.dtype(np.float32)) or float32_is_coarse(netlist)
    faithful = np.dtype(np.float64 if needs_double else np.float32)
    if dtype is None:
        return faithful
    given = _feature_dtype(dtype)
    if not trusted and (fault := _fault(netlist, given)):
        raise ModelError(
            f'Features of type {given} would change the model: {fault.partition(" (")[0]}. Give dtype="{faithful}". '
            f"If the features really are {given}, pass assume_format=True."
        )
    return given


def _literal(value: np.generic) -> str:
    """A number exactly, in its own type."""
    if isinstance(value, np.floating):
        suffix = "f" if value.dtype == np.float32 else ""
        if np.isinf(value):
            return ("-HUGE_VAL" if value < 0 else "HUGE_VAL") + suffix.upper()
        mantissa, exponent = float(value).hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{suffix}"
    if value == np.iinfo(np.int64).min:
        return "INT64_MIN"
    return f"{value}u" if value.dtype.kind == "u" else f"{value}"


def _table(values: Iterable[str]) -> str:
    items = [*values, "0"]  # C has no empty arrays.
    return "".join(f"\n    {','.join(items[start : start + _PER_LINE])}," for start in range(0, len(items), _PER_LINE))


def _input_check(comparisons: BitTests, allows_outliers: bool) -> dict[str, str]:
    """The conditions under which `row[f]` is suspect and the input is then refused, and what is refused in words."""
    (low, high), dtype = comparisons.bounds, comparisons.bounds.dtype
    if comparisons.binary:
        return {
            "suspect": "(row[f] != 0) & (row[f] != 1)",
            "refused": "suspects > 0",
            "invalid": "a feature that is not 0 or 1",
        }
    whole = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    tests = ["(row[f] != row[f])"] if dtype.kind == "f" else []
    if low != whole[0]:
        tests.append(f"(row[f] < {_literal(low)})")
    if high != whole[1]:
        tests.append(f"(row[f] > {_literal(high)})")
    check = {"suspect": " | ".join(tests) or "0", "refused": "suspects > 0"}
    if allows_outliers:
        return check | {
            "refused": f"missing > 0 || (suspects >= {FEWEST_FAR_VALUES} && 2 * suspects > nonzero)",
            "invalid": f"a NaN, or features that are mostly not from {low:g} to {high:g}",
        }
    valid = "a number" if (low, high) == whole else f"from {low:g} to {high:g}"
    return check | {"invalid": f"a feature that is not {valid}"}


def _reader(dtype: np.dtype) -> dict[str, str]:
    """How the optional `main` reads a number."""
    if dtype.kind == "f":
        return {"read_type": "double", "read": "strtod(text, &end)", "read_failed": "0"}
    failed = "errno || *feature != value"
    if dtype.kind == "u":
        return {
            "read_type": "unsigned long long",
            "read": "strtoull(text, &end, 10)",
            "read_failed": f"{failed} || *text == '-'",
        }
    return {"read_type": "long long", "read": "strtoll(text, &end, 10)", "read_failed": failed}


def c_source(netlist: Netlist, schedule: SlotSchedule, name: str, dtype: np.dtype) -> str:
    interface = netlist.interface
    comparisons = make_bit_tests(netlist, dtype)
    features = comparisons.features
    level = np.arange(len(features)) - np.searchsorted(features, features)
    thresholds = np.zeros((level.max(initial=0) + 1, interface.features), dtype)
    thresholds[level, features] = comparisons.thresholds
    inputs = 2 * (level * interface.features + features)
    inputs[comparisons.always] += 1
    classes, size = schedule.outputs.shape
    outputs = np.pad(2 * schedule.outputs - schedule.flips, ((0, 0), (0, -size % _ADDED_TOGETHER)))

    fields: dict[str, Any] = _input_check(comparisons, interface.limits == UNIT_LIMITS) | _reader(dtype)
    tables = {
        "inputs": inputs,
        "runs": schedule.runs,
        "gate_slots": schedule.gates,
        "lut_slots": schedule.luts,
        "outputs": outputs,
    }
    for key, table in tables.items():
        fields[key] = _table(map(str, table.ravel().tolist()))
        fields[f"{key}_type"] = "uint16_t" if table.max(initial=0) < 2**16 else "uint32_t"
    template = string.Template(resources.files(__package__).joinpath("template.c.in").read_text(encoding="ascii"))
    return template.substitute(
        fields,
        name=name,
        legend=legend(interface, " *"),
        NAME=name.upper(),
        includes="#include <math.h> /* For HUGE_VAL alone. */\n" if np.isinf(thresholds).any() else "",
        feature_type=_TYPES[dtype.name],
        features=interface.features,
        chunk=min(interface.features, _CHUNK),
        levels=len(thresholds),
        thresholds=_table(map(_literal, thresholds.ravel())),
        bits=len(inputs),
        gates=len(netlist.kinds),
        tables=_table(f"{table:#x}u" for table in schedule.tables.tolist()),
        run_count=len(schedule.runs),
        slots=schedule.slots,
        classes=classes,
        size=outputs.shape[1],
        digits=outputs.shape[1].bit_length(),
        cutoff=netlist.cutoff,
        tau=_literal(np.float64(interface.tau)),
        bias=_literal(np.float64(interface.bias)),
    )
