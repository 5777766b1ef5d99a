"""A model as the user wrote it, frozen; and as plain data, which is how models and layers are stored."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.declarations import Constraint, symbols_in
from rulebound.modeling.expressions import Expression, declare
from rulebound.modeling.formulas import AtLeast, Formula, Row, conjuncts
from rulebound.modeling.memberships import Membership
from rulebound.modeling.plain import FormulaReader, FormulaWriter
from rulebound.modeling.terms import Atom, Symbol, Term
from rulebound.projection.validation import reading, validate

VERSION = 2  # Version 1 was a pickle of the compiled model.


@dataclasses.dataclass(frozen=True, eq=False)
class ModelStatement:
    """A point's *columns* are the outputs, which have `names`, and then the entries of the `variables`.

    Attributes:
        scale, integer, lower, upper: over all columns. A variable's scale is one, and means nothing.
        outputs: the column of every symbol that stands for one; several may stand for the same.
        constraints, soft: the comparisons that must hold, and those that have a price for each row.
        shapes: of either, where that is neither a scalar nor a flat vector of all its rows.
        starts: where a nonlinear solver starts some columns.
        objective: what replaces the distance, if anything; it is minimised unless the model `maximizes`.
        cones: those of a CVXPY problem that are not second-order.
    """

    owner: str
    names: tuple[str, ...]
    is_named: bool
    scale: np.ndarray
    integer: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    outputs: Mapping[Atom, int]
    parameters: Mapping[str, Expression]
    constraints: Mapping[str, Formula]
    rules: Mapping[str, Formula]
    variables: Mapping[str, Expression] = dataclasses.field(default_factory=dict)
    soft: Mapping[str, tuple[Formula, np.ndarray]] = dataclasses.field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    starts: Mapping[int, float] = dataclasses.field(default_factory=dict)
    objective: Term | None = None
    maximizes: bool = False
    cones: Sequence[Membership] = ()

    @functools.cached_property
    def columns(self) -> list[Any]:
        """One symbol for each."""
        first = {column: symbol for symbol, column in reversed(list(self.outputs.items()))}
        return [first[column] for column in range(len(self.lower))]

    def constraint(self, name: str) -> Constraint:
        """A hard or a soft one, row by row."""
        formula, prices = self.soft[name] if name in self.soft else (self.constraints[name], None)
        parts = list(formula.children if isinstance(formula, AtLeast) and formula.depth == 1 else conjuncts(formula))
        return Constraint(name, parts, self.shapes.get(name, () if isinstance(formula, Row) else (len(parts),)), prices)

    def hard_part(self, constraints: Mapping[str, Formula]) -> "ModelStatement":
        """The projection onto the bounds, the rules and these constraints alone."""
        return dataclasses.replace(self, constraints=constraints, soft={}, shapes={}, objective=None, maximizes=False)

    @property
    def parameter_symbols(self) -> list[Atom]:
        return symbols_of(self.parameters)

    def to_plain(self) -> dict[str, Any]:
        """Only dicts, lists, strings, numbers and None."""
        size, parameters = len(self.lower), self.parameter_symbols
        places = {**self.outputs, **{symbol: size + k for k, symbol in enumerate(parameters)}}
        writer = FormulaWriter(places, size + len(parameters))
        return {
            "version": VERSION,
            "owner": self.owner,
            "names": list(self.names),
            "is_named": self.is_named,
            **{field: getattr(self, field).tolist() for field in ("scale", "integer", "lower", "upper")},
            "parameters": {name: list(value.shape) for name, value in self.parameters.items()},
            "constraints": {name: writer.write(formula) for name, formula in self.constraints.items()},
            "rules": {name: writer.write(formula) for name, formula in self.rules.items()},
            "variables": {name: list(value.shape) for name, value in self.variables.items()},
            "soft": {name: [writer.write(formula), prices.tolist()] for name, (formula, prices) in self.soft.items()},
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "starts": [[column, value] for column, value in self.starts.items()],
            "objective": None if self.objective is None else writer.write_term(self.objective),
            "maximizes": self.maximizes,
            "cones": [[kind, list(map(writer.write_term, members)), power] for kind, members, power in self.cones],
            "records": writer.records,
        }

    @staticmethod
    @reading()
    def from_plain(plain: Mapping[str, Any]) -> "ModelStatement":
        check_version(plain)
        validate(plain)
        owner, names = plain["owner"], tuple(plain["names"])
        outputs, parameters = declare_outputs(names, owner), declare_parameters(plain["parameters"], owner)
        variables = _declare(plain["variables"], owner, len(names), decision=True)
        outputs |= {symbol: symbol.index for symbol in symbols_in(variables.values())}
        reader = FormulaReader([*outputs, *symbols_of(parameters)], plain["records"])
        return ModelStatement(
            owner=owner,
            names=names,
            is_named=plain["is_named"],
            scale=np.array(plain["scale"], float),
            integer=np.array(plain["integer"], bool),
            lower=np.array(plain["lower"], float),
            upper=np.array(plain["upper"], float),
            outputs=outputs,
            parameters=parameters,
            constraints={name: reader.read(formula) for name, formula in plain["constraints"].items()},
            rules={name: reader.read(formula) for name, formula in plain["rules"].items()},
            variables=variables,
            soft={name: (reader.read(formula), np.array(prices)) for name, (formula, prices) in plain["soft"].items()},
            shapes={name: tuple(shape) for name, shape in plain["shapes"].items()},
            starts=dict(plain["starts"]),
            objective=None if plain["objective"] is None else reader.terms[plain["objective"]],
            maximizes=plain["maximizes"],
            cones=[Membership(kind, tuple(reader.terms[k] for k in own), power) for kind, own, power in plain["cones"]],
        )


def check_version(plain: Mapping[str, Any]) -> None:
    if "version" not in plain:
        raise ModelError("this file was saved by an earlier rulebound; open it with rulebound.migrate.load(path)")
    if plain["version"] != VERSION:
        raise ModelError(
            f"this model is stored in version {plain['version']} of its format, and this rulebound reads version "
            f"{VERSION}; upgrade rulebound"
        )


def declare_outputs(names: tuple[str, ...], owner: str) -> dict[Atom, int]:
    return {Symbol(name, owner, index, decision=True): index for index, name in enumerate(names)}


def declare_parameters(shapes: Mapping[str, Any], owner: str) -> dict[str, Expression]:
    return _declare(shapes, owner, 0, decision=False)


def _declare(shapes: Mapping[str, Any], owner: str, start: int, *, decision: bool) -> dict[str, Expression]:
    declared = {}
    for name, shape in shapes.items():
        declared[name] = declare(name, tuple(shape), owner, start, decision=decision)[0]
        start += declared[name].size
    return declared


def symbols_of(parameters: Mapping[str, Expression]) -> list[Atom]:
    return list(symbols_in(parameters.values()))
