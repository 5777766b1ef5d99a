"""Reads a stage from MathOptFormat 1.x, the JSON format that JuMP writes."""

import math
import os
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression
from rulebound.modeling.formulas import Formula
from rulebound.modeling.terms import Term, as_term
from rulebound.modeling.text import shorten
from rulebound.multistage.io.documents import located, number, read_json
from rulebound.multistage.io.functions import Functions, variable_name
from rulebound.multistage.io.sets import INTERVALS, SEMI, check_known, ends, membership

_FIXING = ("EqualTo", "Parameter")  # A writer leaves an incoming state at the value of its last solve.
_SINGLE = ("Variable", "SingleVariable")


class Builder(Protocol):
    """What the reader needs of a `Stage`."""

    states: dict[str, Any]
    uncertainties: dict[str, Expression]
    variables: dict[str, Expression]

    @property
    def state(self) -> Callable[..., Any]: ...

    @property
    def variable(self) -> Callable[..., Expression]: ...

    def uncertainty(self, name: str) -> Expression: ...

    def add(self, constraint: Any, name: str | None) -> None: ...

    def minimize(self, cost: Any) -> None: ...


def read_stage(
    stage: Builder, path: str | os.PathLike, states: Mapping[str, str], uncertainties: Sequence[str]
) -> None:
    """Fill an empty `stage`, as `Stage.from_mathoptformat` describes. A state goes by its outgoing variable's name."""
    if not isinstance(states, Mapping) or isinstance(uncertainties, str):
        raise ModelError('pass states={"incoming name": "outgoing name"} and uncertainties=["name"]')
    model = Model(read_json(path, "MathOptFormat"), str(path), list(states.items()), uncertainties, has_samples=True)
    declared: dict[str, Expression] = {}
    with located(f"{path}, in its variables"):
        for incoming, outgoing in states.items():
            state = stage.state(outgoing, **model.domains[outgoing])
            declared |= {incoming: state.incoming, outgoing: state.outgoing}
        declared |= {name: stage.uncertainty(name) for name in uncertainties}
        declared |= {name: stage.variable(name, **model.domains[name]) for name in model.decisions}
    terms, names = {name: expression.terms.item() for name, expression in declared.items()}, {""}
    for place, name, parts in model.constraints(terms, lambda: new_nonnegative(stage)):
        with located(place):
            stage.add(parts, name if name not in names else None)
            names.add(name)
    cost = model.cost(terms)
    with located(f"{path}, in its objective"):
        stage.minimize(cost)


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def new_nonnegative(stage: Builder) -> Term:
    name = unused(f"cone{len(stage.variables)}", stage.variables | stage.states | stage.uncertainties)
    return stage.variable(name, lower=0).terms.item()


class Model:
    """One model's variables, and a reader of its constraints and objective. Messages call it `source`.

    Bounds on an uncertainty are dropped. With `has_samples` so are those on an incoming state, and rows that fix
    either. Without it, limits on an incoming state are constraints like any other.

    Attributes:
        domains: for each variable, the keywords of `Stage.variable`.
        decisions: the variables that are neither states, nor uncertainties, nor parameters with a value.
    """

    def __init__(
        self,
        document: Any,
        source: str,
        states: Collection[tuple[str, str]],
        uncertainties: Collection[str],
        *,
        has_samples: bool,
    ) -> None:
        self._document, self._source = document, source
        with located(f"{source}, at its start"):
            if document["version"]["major"] != 1:
                raise ModelError(f"only version 1 of MathOptFormat is read, not {document['version']['major']!r}")
        with located(f"{source}, in its variables"):
            self.domains = {item["name"]: {"start": item.get("primal_start")} for item in document["variables"]}
            if len(self.domains) < len(document["variables"]):
                raise ModelError("two variables have the same name")
            roles = [*(name for pair in states for name in pair), *uncertainties]
            for name in roles:
                if name not in self.domains:
                    raise ModelError(f'there is no variable "{name}"; there are {shorten(", ".join(self.domains))}')
                if roles.count(name) > 1:
                    raise ModelError(f'"{name}" is given more than once among the states and uncertainties')
        self._incoming, self._has_samples = {incoming for incoming, _ in states}, has_samples
        self._given = {*self._incoming, *uncertainties}
        self._constants: dict[str, Term] = {}
        with located(f"{source}, in its constraints"):
            listed = list(enumerate(document["constraints"], 1))
        self._rows = []
        for k, row in listed:
            named = isinstance(row, dict) and row.get("name")
            place = f'{source}, in the constraint "{named}"' if named else f"{source}, in constraint {k}"
            with located(place):
                if not self._absorb(row["function"], row["set"]):
                    self._rows.append((place, row))
        others = {*roles, *self._constants}
        self.decisions = [name for name in self.domains if name not in others]

    def constraints(
        self, terms: Mapping[str, Term], nonnegative: Callable[[], Term]
    ) -> Iterator[tuple[str, str, list[Formula]]]:
        """Each one's place, name and parts, where the variables are `terms`. `nonnegative` makes a new variable."""
        read = Functions({**self._constants, **terms})
        for place, row in self._rows:
            with located(place):
                check_known(row["set"]["type"])
                parts = membership(read(row["function"]), row["set"], nonnegative)
            yield place, row.get("name", ""), parts

    def cost(self, terms: Mapping[str, Term]) -> Term:
        """The objective, negated if it is maximised."""
        with located(f"{self._source}, in its objective"):
            objective = self._document["objective"]
            if objective["sense"] == "feasibility":
                return Term({})
            if objective["sense"] not in ("min", "max"):
                raise ModelError(f'the sense must be "min", "max" or "feasibility", not {objective["sense"]!r}')
            if objective["function"]["type"].startswith("Vector"):
                raise ModelError(f"a stage has one cost, so a {objective['function']['type']} is not supported")
            (cost,) = Functions({**self._constants, **terms})(objective["function"])
            return cost if objective["sense"] == "min" else -cost

    def _absorb(self, function: Any, allowed: Any) -> bool:
        """Whether a constraint needs no row: it joins one variable's domain, or fixes a given value and is dropped."""
        kind = allowed["type"]
        if function["type"] == "ScalarAffineFunction" and kind == "EqualTo" and len(function["terms"]) == 1:
            return self._has_samples and function["terms"][0]["variable"] in self._given
        if function["type"] not in _SINGLE or kind not in (*INTERVALS, *SEMI, "Integer", "ZeroOne"):
            if kind == "Semiinteger":
                raise ModelError("the set Semiinteger is not supported on anything but one variable")
            return False
        if (name := variable_name(function)) not in self.domains or name in self._given:
            is_limit = not self._has_samples and name in self._incoming and kind in INTERVALS and kind not in _FIXING
            return name in self._given and not is_limit
        if kind == "Parameter":
            self._constants[name] = as_term(number(allowed["value"]))
        lower, upper = _implied_bounds(allowed)
        domain = self.domains[name]
        domain["lower"] = max(lower, domain.get("lower", lower))
        domain["upper"] = min(upper, domain.get("upper", upper))
        domain["integer"] = domain.get("integer") or kind in ("Integer", "ZeroOne", "Semiinteger")
        return kind not in SEMI  # Those also need a rule.


def _implied_bounds(allowed: Any) -> tuple[float, float]:
    """The least and the largest value in a set of single numbers."""
    if allowed["type"] in INTERVALS:
        return ends(allowed)
    if allowed["type"] in SEMI:
        return min(number(allowed["lower"]), 0), max(number(allowed["upper"]), 0)
    return (0, 1) if allowed["type"] == "ZeroOne" else (-math.inf, math.inf)
