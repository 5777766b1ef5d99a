"""Writes one sample's window as MathOptFormat, which JuMP and `Stage.from_mathoptformat` read."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.features import Features
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, atoms_of, linear_form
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
            model.require(row.term, row.sense, leaves, origin.name)
        state = decisions[:n]
        parts = [objective.add(model.without_norms(form.cost, leaves), leaves)]
        for i in window.steered(j):
            gap, size = Term({form.columns[n + i]: 1.0}, -inputs.targets[0, j, i]), model.column("miss", 0.0, leaves)
            for side in (gap, -gap):
                model.require(side - size, "<=", leaves, "target")
            miss, price = leaves[next(iter(size.coefficients))], window.penalty[i]
            if window.penalty_l2[i]:
                price = objective.node("+", price, objective.node("*", window.penalty_l2[i], miss))
            parts.append(objective.node("*", price, miss))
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

    def column(self, name: str, lower: float, leaves: dict[Atom, Any]) -> Term:
        """A new variable, which joins `leaves`."""
        symbol = Symbol(name, None, len(leaves), decision=True)
        leaves[symbol] = self.variable(name, lower, math.inf, math.nan)
        return Term({symbol: 1.0})

    def require(self, term: Term, sense: str, leaves: dict[Atom, Any], name: str | None) -> None:
        """`term <= 0` or `term == 0`, as a linear row or a cone if it is one, which conic solvers can then take."""
        norms = _norms(term) if sense == "<=" else []
        if len(norms) == 1 and (rest := term - Term({norms[0]: term.coefficients[norms[0]]})).degree <= 1:
            self._cone([rest * (-1 / term.coefficients[norms[0]]), *norms[0].args], leaves, name)
            return
        term = self.without_norms(term, leaves) if norms else term
        if term.degree <= 1:
            terms, constant = _affine(term, leaves)
            function, side = {"type": "ScalarAffineFunction", "terms": terms, "constant": 0.0}, -constant
        else:
            nodes = _Function()
            function, side = nodes.rooted(nodes.add(term, leaves)), 0.0
        domain = {"type": "EqualTo", "value": side} if sense == "==" else {"type": "LessThan", "upper": side}
        self.constraints.append({"name": self._unique(name or "row"), "function": function, "set": domain})

    def without_norms(self, term: Term, leaves: dict[Atom, Any]) -> Term:
        """`term` with the tip of a cone in place of each norm that it rises with."""
        for norm in _norms(term):
            tip = self.column("norm", 0.0, leaves)
            self._cone([tip, *norm.args], leaves, "norm")
            term += (tip - Term({norm: 1.0})) * term.coefficients[norm]
        return term

    def _cone(self, members: list[Term], leaves: dict[Atom, Any], name: str | None) -> None:
        rows, constants = zip(*(_affine(member, leaves) for member in members), strict=True)
        terms = [{"output_index": k, "scalar_term": item} for k, row in enumerate(rows, 1) for item in row]
        function = {"type": "VectorAffineFunction", "terms": terms, "constants": constants}
        domain = {"type": "SecondOrderCone", "dimension": len(members)}
        self.constraints.append({"name": self._unique(name or "cone"), "function": function, "set": domain})

    def _unique(self, name: str) -> str:
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name


def _norms(term: Term) -> list[Apply]:
    """The norms of linear terms that `term` rises with."""
    rising = [atom for atom, weight in term.coefficients.items() if isinstance(atom, Apply) and weight > 0]
    return [atom for atom in rising if atom.op == "norm" and max(arg.degree for arg in atom.args) == 1]


def _affine(term: Term, leaves: dict[Atom, Any]) -> tuple[list[dict[str, Any]], float]:
    """A linear term's entries, and its constant. `leaves` has a name for each variable, and a number for the rest."""
    coefficients, offset = linear_form(term)
    parts = [offset, *coefficients.values()]
    if all(part.is_constant for part in parts):
        constant, *weights = (float(part.constant) for part in parts)
    else:
        symbols = [atom for atom in atoms_of(parts) if isinstance(atom, Symbol)]
        constant, *weights = Features(symbols, parts).evaluate(np.array([[leaves[s] for s in symbols]]))[0].tolist()
    pairs = list(zip([leaves[symbol] for symbol in coefficients], weights, strict=True))
    constant += sum(leaf * weight for leaf, weight in pairs if not isinstance(leaf, str))
    return [{"coefficient": weight, "variable": leaf} for leaf, weight in pairs if isinstance(leaf, str)], constant
