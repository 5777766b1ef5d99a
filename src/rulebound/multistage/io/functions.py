"""The functions of MathOptFormat as terms."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.terms import Term, apply, as_term, sum_of, weighted_sum
from rulebound.multistage.io.documents import number


def _atan(y: Term, x: Term | None = None) -> Term:
    """With two arguments, the angle of the point `(x, y)`: twice that of the bisector, which has no jump at `x = 0`."""
    if x is None:
        return apply("atan", y)
    if y.is_constant and x.is_constant:
        return as_term(math.atan2(y.constant, x.constant))
    return apply("atan", y / (apply("sqrt", x**2 + y**2) + x)) * 2.0


_ONE = as_term(1.0)
_SMOOTH = ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "asin", "acos")
_OPERATORS: dict[str, Callable[..., Term]] = {
    "+": lambda *args: sum_of(args),
    "-": lambda first, *rest: weighted_sum([1.0] + [-1.0] * len(rest), [first, *rest]) if rest else -first,
    "*": lambda *args: functools.reduce(operator.mul, args),
    "/": operator.truediv,
    "^": operator.pow,
    "abs": lambda arg: apply("max", arg, -arg),
    "abs2": lambda arg: arg**2,
    "max": lambda first, *rest: apply("max", first, *rest),
    "min": lambda *args: -_OPERATORS["max"](*(-arg for arg in args)),
    "atan": _atan,
    "inv": lambda arg: _ONE / arg,
    "log10": lambda arg: apply("log", arg) * (1 / math.log(10)),
    "log2": lambda arg: apply("log", arg) * (1 / math.log(2)),
    "log1p": lambda arg: apply("log", arg + 1.0),
    "exp2": lambda arg: apply("exp", arg * math.log(2)),
    "expm1": lambda arg: apply("exp", arg) - 1.0,
    "sinh": lambda arg: (apply("exp", arg) - apply("exp", -arg)) * 0.5,
    "cosh": lambda arg: (apply("exp", arg) + apply("exp", -arg)) * 0.5,
    "deg2rad": lambda arg: arg * (math.pi / 180),
    "rad2deg": lambda arg: arg * (180 / math.pi),
    **{name: functools.partial(lambda op, arg: apply(op, arg), name) for name in _SMOOTH},
}


class Functions:
    """Reads functions of the variables whose terms are given by name."""

    def __init__(self, terms: Mapping[str, Term]) -> None:
        self.terms = terms

    def __call__(self, function: Any) -> list[Term]:
        """The function's outputs."""
        kind = function["type"]
        if kind in ("Variable", "SingleVariable"):
            return [self._variable(variable_name(function))]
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
        parts = [[as_term(number(constant))] for constant in constants]
        for item in items:
            index, item = (item["output_index"], item["scalar_term"]) if kind.startswith("Vector") else (1, item)
            _element(parts, index, "output_index").append(self._monomial(item))
        return [sum_of(terms) for terms in parts]

    def _monomial(self, item: Any) -> Term:
        coefficient = number(item["coefficient"])
        if "variable_1" not in item:
            return self._variable(item["variable"]) * coefficient
        first, second = self._variable(item["variable_1"]), self._variable(item["variable_2"])
        # The function is ½ xᵀQx, and an entry off the diagonal stands for its mirror image too.
        return first**2 * (coefficient / 2) if first is second else first * second * coefficient

    def _node(self, node: Any, nodes: list[Any], known: dict[int, Term | None]) -> Term:
        if not isinstance(node, dict):
            return self._variable(node) if isinstance(node, str) else as_term(number(node))
        kind = node["type"]
        if kind in ("real", "variable"):
            return self._variable(node["name"]) if kind == "variable" else as_term(number(node["value"]))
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


def _element(items: list[Any], index: Any, what: str) -> Any:
    if not isinstance(index, int) or not 1 <= index <= len(items):
        raise ModelError(f"{what} must be from 1 to {len(items)}, but is {index!r}")
    return items[index - 1]


def variable_name(function: Any) -> str:
    return function["name"] if "name" in function else function["variable"]
