"""A circuit as one C file. The gates are tables for a small fixed program, so that any size compiles in seconds."""

import string
from collections.abc import Iterable
from importlib import resources
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic._circuits.netlist import Netlist
from rulebound.logic._circuits.program import Comparisons, Program, make_comparisons

_TYPES = {"float32": "float", "float64": "double"}
_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_PER_LINE = 16
_CHUNK = 32  # Features that the template compares together.
_ADDED_TOGETHER = 8  # The template counts this many outputs at a time.


def _feature_dtype(dtype: Any) -> np.dtype:
    """`dtype` may be NumPy's, torch's, or a name of either or of C's."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = {c_name: key for key, c_name in _TYPES.items()}.get(name, name) if dtype is not float else "float64"
    if name not in _TYPES:
        raise ModelError(f"dtype must be one of {', '.join(_TYPES)}, not {dtype!r}.")
    return np.dtype(name)


def _literal(value: np.generic) -> str:
    """A number exactly, in its own type."""
    if isinstance(value, np.floating):
        single = value.dtype == np.float32
        if np.isinf(value):
            return f"{'-' * bool(value < 0)}HUGE_VAL{'F' * single}"
        mantissa, exponent = float(value).hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{'f' * single}"
    if value == np.iinfo(np.int64).min:
        return "INT64_MIN"
    return f"{value}{'u' * (value.dtype.kind == 'u')}"


def _table(values: Iterable[str]) -> str:
    items = [*values, "0"]
    return "".join(f"\n    {','.join(items[start : start + _PER_LINE])}," for start in range(0, len(items), _PER_LINE))


def _input_check(comparisons: Comparisons) -> dict[str, str]:
    """The condition under which `row[f]` is invalid, and what is valid in words."""
    (low, high), dtype = comparisons.bounds, comparisons.bounds.dtype
    if comparisons.binary:
        return {"invalid": "(row[f] != 0) & (row[f] != 1)", "valid": "0 or 1"}
    whole = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    tests = ["(row[f] != row[f])"] if dtype.kind == "f" else []
    tests += [f"(row[f] < {_literal(low)})"] if low != whole[0] else []
    tests += [f"(row[f] > {_literal(high)})"] if high != whole[1] else []
    valid = "a number" if (low, high) == whole else f"from {low:g} to {high:g}"
    return {"invalid": " | ".join(tests) or "0", "valid": valid}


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


def c_source(netlist: Netlist, program: Program, name: str, dtype: Any) -> str:
    interface = netlist.interface
    dtype = _feature_dtype(dtype if dtype is not None else "float32" if interface.levels else "uint8")
    comparisons = make_comparisons(netlist, dtype)
    features = comparisons.features
    level = np.arange(len(features)) - np.searchsorted(features, features)
    thresholds = np.zeros((level.max(initial=0) + 1, interface.features), dtype)
    thresholds[level, features] = comparisons.thresholds
    inputs = 2 * (level * interface.features + features)
    inputs[comparisons.always] += 1
    classes, size = program.outputs.shape
    outputs = np.pad(2 * program.outputs - program.flips, ((0, 0), (0, -size % _ADDED_TOGETHER)))

    fields: dict[str, Any] = _input_check(comparisons) | _reader(dtype)
    for key, table in {"inputs": inputs, "runs": program.runs, "gate_slots": program.gates, "outputs": outputs}.items():
        fields[key] = _table(map(str, table.ravel().tolist()))
        fields[f"{key}_type"] = "uint16_t" if table.max(initial=0) < 2**16 else "uint32_t"
    template = string.Template(resources.files(__package__).joinpath("template.c.in").read_text(encoding="ascii"))
    return template.substitute(
        fields,
        name=name,
        NAME=name.upper(),
        includes="#include <math.h> /* For HUGE_VAL alone. */\n" if np.isinf(thresholds).any() else "",
        feature_type=_TYPES[dtype.name],
        features=interface.features,
        chunk=min(interface.features, _CHUNK),
        levels=len(thresholds),
        thresholds=_table(map(_literal, thresholds.ravel())),
        bits=len(inputs),
        gates=len(program.gates),
        run_count=len(program.runs),
        slots=program.slots,
        classes=classes,
        size=outputs.shape[1],
        digits=outputs.shape[1].bit_length(),
        cutoff=netlist.cutoff,
        tau=_literal(np.float64(interface.tau)),
        bias=_literal(np.float64(interface.bias)),
    )
