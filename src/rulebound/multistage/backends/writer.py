"""Writes one sample's window as MathOptFormat, which JuMP and `Stage.from_mathoptformat` read."""

import json
import math
import os
from pathlib import Path
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.terms import Apply, Atom, Term, atoms_of
from rulebound.multistage.backends.window import Inputs, Window

SUFFIX = ".mof.json"
_OPERATORS = {"mul": "*", "div": "/", "pow": "^"}  # The other functions have the same name in the format.


def write_window(window: Window, inputs: Inputs, file: str | os.PathLike) -> None:
    """The incoming state, the uncertainties and the targets are written as numbers."""
    if not os.fspath(file).endswith(SUFFIX):
        raise ModelError(f"a nonlinear subproblem's file must end in {SUFFIX}, but is {file}")
    model, objective, costs, state = _Model(), _Function(), [], inputs.incoming[0].tolist()
    for j, form in enumerate(window.forms):
        n = form.state_size
        domains = list(zip(form.columns, form.lower, form.upper, form.start, strict=True))[n:]
        decisions = [model.variable(symbol.name, *domain) for symbol, *domain in domains]
        values = [*state, *decisions, *inputs.uncertainty[0, j].tolist()]
        leaves: dict[Atom, Any] = dict(zip([*form.columns, *form.parameters], values, strict=True))
        for row, origin in zip(form.rows, form.origins, strict=True):
            function = _Function()
            model.require(function, function.add(row.term, leaves), row.sense, origin.name)
        state, parts = decisions[:n], [objective.add(form.cost, leaves)]
        for i in window.steered(j):
            function, miss = _Function(), model.variable("miss", 0.0, math.inf, math.nan)
            gap = function.node("-", state[i], float(inputs.targets[0, j, i]))
            for side in (gap, function.node("*", -1.0, gap)):
                model.require(function, function.node("-", side, miss), "<=", "target")
            price = objective.node("+", window.penalty[i], objective.node("*", window.penalty_l2[i], miss))
            parts.append(
                objective.node("*", price, miss)
                if window.penalty_l2[i]
                else objective.node("*", window.penalty[i], miss)
            )
        costs.append(objective.node("*", window.discount**j, objective.node("+", *parts)))
    document = {
        "version": {"major": 1, "minor": 7},
        "variables": model.variables,
        "objective": {"sense": "min", "function": objective.rooted(objective.node("+", *costs))},
        "constraints": model.constraints,
    }
    Path(file).write_text(json.dumps(document))


class _Function:
    """The nodes of one nonlinear function. An argument is a number, a variable's name or a reference to a node."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []

    def node(self, operator: str, *args: Any) -> dict[str, Any]:
        self._nodes.append({"type": operator, "args": list(args)})
        return {"type": "node", "index": len(self._nodes)}

    def add(self, term: Term, leaves: dict[Atom, Any]) -> dict[str, Any]:
        known: dict[Atom, Any] = {}

        def total(part: Term) -> dict[str, Any]:
            products = [self.node("*", weight, known[atom]) for atom, weight in part.coefficients.items()]
            return self.node("+", part.constant, *products)

        for atom in atoms_of([term]):
            if not isinstance(atom, Apply):
                known[atom] = leaves[atom]
            elif atom.op == "norm":
                squares = [self.node("^", total(arg), 2) for arg in atom.args]
                known[atom] = self.node("sqrt", self.node("+", *squares))
            else:
                known[atom] = self.node(_OPERATORS.get(atom.op, atom.op), *map(total, atom.args))
        return total(term)

    def rooted(self, root: dict[str, Any]) -> dict[str, Any]:
        return {"type": "ScalarNonlinearFunction", "root": root, "node_list": self._nodes}


class _Model:
    """Variables and constraints, with a number added to any name that is already taken."""

    def __init__(self) -> None:
        self.variables: list[dict[str, Any]] = []
        self.constraints: list[dict[str, Any]] = []
        self._names: set[str] = set()

    def variable(self, name: str, lower: float, upper: float, start: float) -> str:
        name = self._unique(name)
        self.variables.append({"name": name} | ({} if math.isnan(start) else {"primal_start": start}))
        for kind, side, bound in (("GreaterThan", "lower", lower), ("LessThan", "upper", upper)):
            if math.isfinite(bound):
                function = {"type": "Variable", "name": name}
                self.constraints.append({"function": function, "set": {"type": kind, side: bound}})
        return name

    def require(self, function: _Function, root: dict[str, Any], sense: str, name: str | None) -> None:
        domain = {"type": "EqualTo", "value": 0} if sense == "==" else {"type": "LessThan", "upper": 0}
        self.constraints.append({"name": self._unique(name or "row"), "function": function.rooted(root), "set": domain})

    def _unique(self, name: str) -> str:
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name
