"""Reads a stage from MathOptFormat 1.x, the JSON format that JuMP writes."""

import functools
import gzip
import json
import math
import operator
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression
from rulebound.modeling.formulas import Formula, Row
from rulebound.modeling.terms import Term, apply, as_term, weighted_sum
from rulebound.modeling.text import shorten
from rulebound.multistage.model.stage import Stage

MAX_BYTES = 2**28
_LIMITS = {"LessThan": (None, "upper"), "GreaterThan": ("lower", None), "Interval": ("lower", "upper")}
_LIMITS |= dict.fromkeys(("EqualTo", "Parameter"), ("value", "value"))
_ORTHANTS = {"Nonnegatives": (0.0, math.inf), "Nonpositives": (-math.inf, 0.0), "Zeros": (0.0, 0.0)}
_ORTHANTS["Reals"] = (-math.inf, math.inf)
_SMOOTH = ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "asin", "acos", "atan")
_OPERATORS: dict[str, Callable[..., Term]] = {
    "+": lambda *args: weighted_sum([1.0] * len(args), args),
    "-": lambda first, second=None: -first if second is None else first - second,
    "*": lambda *args: functools.reduce(operator.mul, args),
    "/": operator.truediv,
    "^": operator.pow,
    "abs": lambda arg: apply("max", arg, -arg),
    "abs2": lambda arg: arg**2,
    "max": lambda first, *rest: apply("max", first, *rest),
    "min": lambda *args: -_OPERATORS["max"](*(-arg for arg in args)),
    **{name: functools.partial(lambda op, arg: apply(op, arg), name) for name in _SMOOTH},
}


def read_stage(path: str | os.PathLike, states: Mapping[str, str], uncertainties: Sequence[str]) -> Stage:
    """See `Stage.from_mathoptformat`. A state goes by its outgoing variable's name."""
    if not isinstance(states, Mapping) or isinstance(uncertainties, str):
        raise ModelError('pass states={"incoming name": "outgoing name"} and uncertainties=["name"]')
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rb") as file:
        try:
            text = file.read(MAX_BYTES + 1)
            document = json.loads(text) if len(text) <= MAX_BYTES else None
        except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ModelError(f"{path} is not JSON, as a MathOptFormat file is: {error}") from None
    if len(text) > MAX_BYTES:
        raise ModelError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a stage may take")
    reader = _Reader()
    try:
        return reader.read(document, states, list(uncertainties))
    except ModelError as error:
        raise ModelError(f"{path}, {reader.place}: {error}") from None
    except KeyError as error:
        raise ModelError(f"{path}, {reader.place}: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path}, {reader.place}: this is not valid MathOptFormat ({error})") from None


class _Reader:
    def __init__(self) -> None:
        self.place = "at its start"  # For messages.
        self.stage = Stage()
        self.terms: dict[str, Term] = {}

    def read(self, document: Any, states: Mapping[str, str], uncertainties: list[str]) -> Stage:
        if document["version"]["major"] != 1:
            raise ModelError(f"only version 1 of MathOptFormat is read, not {document['version']['major']!r}")
        self.place = "in its variables"
        domains = {variable["name"]: {"start": variable.get("primal_start")} for variable in document["variables"]}
        if len(domains) < len(document["variables"]):
            raise ModelError("two variables have the same name")
        roles = [*states, *states.values(), *uncertainties]
        for name in roles:
            if name not in domains:
                raise ModelError(f'there is no variable "{name}"; there are {shorten(", ".join(domains))}')
            if roles.count(name) > 1:
                raise ModelError(f'"{name}" is given more than once among the states and uncertainties')
        given = {*states, *uncertainties}
        rows = [(k, row) for k, row in self._each(document["constraints"]) if not _absorb(row, domains, given)]

        self.place = "in its variables"
        declared: dict[str, Expression] = {}
        for incoming, outgoing in states.items():
            state = self.stage.state(outgoing, **domains[outgoing])
            declared |= {incoming: state.incoming, outgoing: state.outgoing}
        declared |= {name: self.stage.uncertainty(name) for name in uncertainties}
        declared |= {name: self.stage.variable(name, **domains[name]) for name in domains if name not in declared}
        self.terms = {name: expression.terms.item() for name, expression in declared.items()}

        names = {""}
        for k, row in rows:
            self.place = _place(k, row)
            name = row.get("name", "")
            self.stage.add(self._constraint(row["function"], row["set"]), name if name not in names else None)
            names.add(name)
        self.place = "in its objective"
        self._objective(document["objective"])
        return self.stage

    def _each(self, constraints: Any) -> Any:
        self.place = "in its constraints"
        for k, row in enumerate(constraints):
            self.place = _place(k, row)
            yield k, row

    def _objective(self, objective: Any) -> None:
        if objective["sense"] != "feasibility":
            if objective["sense"] not in ("min", "max"):
                raise ModelError(f'the sense must be "min", "max" or "feasibility", not {objective["sense"]!r}')
            if objective["function"]["type"].startswith("Vector"):
                raise ModelError(f"a stage has one cost, so a {objective['function']['type']} is not supported")
            (cost,) = self._function(objective["function"])
            self.stage.minimize(cost if objective["sense"] == "min" else -cost)

    def _constraint(self, function: Any, domain: Any) -> list[Formula]:
        kind = domain["type"]
        if kind not in {*_LIMITS, *_ORTHANTS, "SecondOrderCone", "RotatedSecondOrderCone"}:
            where = " on anything but one variable" if kind in ("Integer", "ZeroOne") else ""
            raise ModelError(f"the set {kind} is not supported{where}")
        terms = self._function(function)
        if len(terms) != (1 if kind in _LIMITS else domain["dimension"]):
            raise ModelError(f"a function with {len(terms)} outputs does not fit its set, {kind}")
        if kind == "RotatedSecondOrderCone":  # 2ab >= |x|² with a, b >= 0, turned by 45 degrees.
            terms = [(terms[0] + terms[1]) / math.sqrt(2), (terms[0] - terms[1]) / math.sqrt(2), *terms[2:]]
        if kind.endswith("Cone"):
            return [Row(apply("norm", *terms[1:]) - terms[0], "<=")]
        lower, upper = _ORTHANTS.get(kind) or _limits(domain)
        if lower == upper:
            return [Row(term - lower, "==") for term in terms]
        rows: list[Formula] = [Row(-term + lower, "<=", flipped=True) for term in terms if lower > -math.inf]
        return rows + [Row(term - upper, "<=") for term in terms if upper < math.inf]

    def _function(self, function: Any) -> list[Term]:
        """The function's outputs."""
        kind = function["type"]
        if kind in ("Variable", "SingleVariable"):
            return [self._variable(_variable_name(function))]
        if kind == "VectorOfVariables":
            return [self._variable(name) for name in function["variables"]]
        if kind in ("ScalarNonlinearFunction", "VectorNonlinearFunction"):
            roots = [function["root"]] if kind.startswith("Scalar") else function["rows"]
            known: dict[int, Term | None] = {}
            return [self._node(root, function["node_list"], known) for root in roots]
        if kind not in (
            "ScalarAffineFunction",
            "ScalarQuadraticFunction",
            "VectorAffineFunction",
            "VectorQuadraticFunction",
        ):
            raise ModelError(f"the function {kind} is not supported")
        items = function["terms"] if "Affine" in kind else function["affine_terms"] + function["quadratic_terms"]
        constants = function["constants"] if kind.startswith("Vector") else [function["constant"]]
        parts = [[as_term(_number(constant))] for constant in constants]
        for item in items:
            index, item = (item["output_index"], item["scalar_term"]) if kind.startswith("Vector") else (1, item)
            _element(parts, index, "output_index").append(self._monomial(item))
        return [weighted_sum([1.0] * len(terms), terms) for terms in parts]

    def _monomial(self, item: Any) -> Term:
        coefficient = _number(item["coefficient"])
        if "variable_1" not in item:
            return self._variable(item["variable"]) * coefficient
        first, second = self._variable(item["variable_1"]), self._variable(item["variable_2"])
        # The function is ½ xᵀQx, and an entry off the diagonal stands for its mirror image too.
        return first**2 * (coefficient / 2) if first is second else first * second * coefficient

    def _node(self, node: Any, nodes: list[Any], known: dict[int, Term | None]) -> Term:
        if not isinstance(node, dict):
            return self._variable(node) if isinstance(node, str) else as_term(_number(node))
        kind = node["type"]
        if kind in ("real", "variable"):
            return self._variable(node["name"]) if kind == "variable" else as_term(_number(node["value"]))
        if kind == "node":
            if node["index"] not in known:
                known[node["index"]] = None
                known[node["index"]] = self._node(_element(nodes, node["index"], "a node's index"), nodes, known)
            if (term := known[node["index"]]) is None:
                raise ModelError(f"node {node['index']} refers to itself")
            return term
        if kind not in _OPERATORS:
            raise ModelError(f'the nonlinear function "{kind}" is not supported')
        return _OPERATORS[kind](*(self._node(arg, nodes, known) for arg in node["args"]))

    def _variable(self, name: str) -> Term:
        if name not in self.terms:
            raise ModelError(f"{name!r} is not among the file's variables")
        return self.terms[name]


def _absorb(row: Any, domains: dict[str, dict[str, Any]], given: set[str]) -> bool:
    """Take in a constraint on one variable as part of its domain, or drop one that fixes a given value."""
    function, kind = row["function"], row["set"]["type"]
    if function["type"] == "ScalarAffineFunction" and kind == "EqualTo" and len(function["terms"]) == 1:
        return function["terms"][0]["variable"] in given
    if function["type"] not in ("Variable", "SingleVariable") or kind not in (*_LIMITS, "Integer", "ZeroOne"):
        return False
    if (name := _variable_name(function)) not in domains or name in given:
        return name in given
    lower, upper = _limits(row["set"]) if kind in _LIMITS else (0, 1) if kind == "ZeroOne" else _ORTHANTS["Reals"]
    domain = domains[name]
    domain["lower"], domain["upper"] = max(lower, domain.get("lower", lower)), min(upper, domain.get("upper", upper))
    domain["integer"] = domain.get("integer") or kind not in _LIMITS
    return True


def _limits(domain: Any) -> tuple[float, float]:
    lower, upper = _LIMITS[domain["type"]]
    return _number(domain[lower]) if lower else -math.inf, _number(domain[upper]) if upper else math.inf


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ModelError(f"expected a number, but found {shorten(repr(value))}")
    return float(value)


def _element(items: list[Any], index: Any, what: str) -> Any:
    if not isinstance(index, int) or not 1 <= index <= len(items):
        raise ModelError(f"{what} must be from 1 to {len(items)}, but is {index!r}")
    return items[index - 1]


def _variable_name(function: Any) -> str:
    return function["name"] if "name" in function else function["variable"]


def _place(k: int, row: Any) -> str:
    return (
        f'in the constraint "{row["name"]}"' if isinstance(row, dict) and row.get("name") else f"in constraint {k + 1}"
    )
