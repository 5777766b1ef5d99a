"""The sets of MathOptFormat as constraints and rules."""

import math
from collections.abc import Callable
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import Term, apply, sum_of
from rulebound.multistage.io.documents import number

# For each set that is an interval, the fields that hold its ends.
INTERVALS = {"LessThan": (None, "upper"), "GreaterThan": ("lower", None), "Interval": ("lower", "upper")}
INTERVALS |= dict.fromkeys(("EqualTo", "Parameter"), ("value", "value"))
_ORTHANTS = {"Nonnegatives": (0.0, math.inf), "Nonpositives": (-math.inf, 0.0), "Zeros": (0.0, 0.0)}
_ORTHANTS["Reals"] = (-math.inf, math.inf)
SEMI = ("Semicontinuous", "Semiinteger")
_SIZES = dict.fromkeys([*INTERVALS, *SEMI], 1) | {"ExponentialCone": 3}
_CONES = ("SecondOrderCone", "RotatedSecondOrderCone", "NormOneCone", "NormInfinityCone")
KNOWN = {*_SIZES, *_ORTHANTS, *_CONES, "HyperRectangle", "SOS1", "SOS2", "Indicator"}


def check_known(kind: Any) -> None:
    if kind not in KNOWN:
        where = " on anything but one variable" if kind in ("Integer", "ZeroOne") else ""
        raise ModelError(f"the set {kind} is not supported{where}")


def ends(domain: Any) -> tuple[float, float]:
    lower, upper = INTERVALS[domain["type"]]
    return number(domain[lower]) if lower else -math.inf, number(domain[upper]) if upper else math.inf


def membership(terms: list[Term], domain: Any, nonnegative: Callable[[], Term]) -> list[Formula]:
    """What holds if `terms` lie in the set. `nonnegative` makes a new variable."""
    kind = domain["type"]
    check_known(kind)
    if kind == "Indicator":
        on = {"one": 1.0, "zero": 0.0}[domain["activate_on"]]
        required = _all([Row(terms[0] - on, "=="), *membership(terms[1:], domain["set"], nonnegative)])
        return [AtLeast(1, [Row(terms[0] - (1 - on), "=="), required])]
    listed = domain.get("weights", domain.get("lower"))
    if len(terms) != (_SIZES.get(kind) or (domain["dimension"] if listed is None else len(listed))):
        raise ModelError(f"a function with {len(terms)} outputs does not fit its set, {kind}")
    if kind in _CONES:
        return _cone(kind, terms)
    if kind == "ExponentialCone":
        return _exponential(terms[0], terms[1], terms[2], nonnegative)
    if kind in SEMI:
        on_range = _between(terms[0], number(domain["lower"]), number(domain["upper"]))
        return [AtLeast(1, [Row(terms[0], "=="), _all(on_range)])]
    if kind == "SOS1":
        return [AtLeast(max(len(terms) - 1, 0), [Row(term, "==") for term in terms])]
    if kind == "SOS2":
        zeros: list[Formula] = [Row(terms[k], "==") for k in sorted(range(len(terms)), key=lambda k: number(listed[k]))]
        return [AtLeast(1, [_all(zeros[:k] + zeros[k + 2 :]) for k in range(max(len(terms) - 1, 1))])]
    if kind == "HyperRectangle":
        sides = zip(terms, map(number, domain["lower"]), map(number, domain["upper"]), strict=True)
        return [row for side in sides for row in _between(*side)]
    return [row for term in terms for row in _between(term, *(_ORTHANTS.get(kind) or ends(domain)))]


def _all(parts: list[Formula]) -> Formula:
    return AtLeast(len(parts), parts)


def _between(term: Term, lower: float, upper: float) -> list[Formula]:
    if lower == upper:
        return [Row(term - lower, "==")]
    rows: list[Formula] = [Row(-term + lower, "<=", flipped=True)] if lower > -math.inf else []
    return [*rows, Row(term - upper, "<=")] if upper < math.inf else rows


def _cone(kind: str, terms: list[Term]) -> list[Formula]:
    if kind == "RotatedSecondOrderCone":  # 2ab >= |x|² with a, b >= 0, turned by 45 degrees.
        terms = [(terms[0] + terms[1]) / math.sqrt(2), (terms[0] - terms[1]) / math.sqrt(2), *terms[2:]]
    bound, *entries = terms
    if kind == "NormOneCone" or not entries:
        return [Row(sum_of([apply("max", x, -x) for x in entries]) - bound, "<=")]
    if kind == "NormInfinityCone":
        return [Row(side - bound, "<=") for entry in entries for side in (entry, -entry)]
    return [Row(apply("norm", *entries) - bound, "<=")]


def _exponential(x: Term, y: Term, z: Term, nonnegative: Callable[[], Term]) -> list[Formula]:
    """`y exp(x / y) <= z`."""
    if y.is_constant and y.constant > 0:
        return [Row(apply("exp", x / y) * y - z, "<=")]
    if y.is_constant:
        return [Row(x, "<="), Row(-z, "<="), Row(-y, "<=")]
    # In logarithms nothing overflows, and bounds on variables keep a solver where they have a value.
    scale, height = nonnegative(), nonnegative()
    return [Row(scale - y, "=="), Row(height - z, "=="), Row(scale * apply("log", scale / height) + x, "<=")]
