"""A model as the user wrote it, frozen; and as plain data, which is how models and layers are stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression, declare
from rulebound.modeling.formulas import Formula
from rulebound.modeling.plain import FormulaReader, FormulaWriter
from rulebound.modeling.terms import Atom, Symbol

VERSION = 2  # Version 1 was a pickle of the compiled model.


@dataclasses.dataclass(frozen=True, eq=False)
class ModelStatement:
    """`outputs` has the position of every symbol that stands for an output; several may stand for the same one."""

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

    @property
    def parameter_symbols(self) -> list[Atom]:
        return symbols_of(self.parameters)

    def to_plain(self) -> dict[str, Any]:
        """Only dicts, lists, strings, numbers and None."""
        size, parameters = len(self.names), self.parameter_symbols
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
            "records": writer.records,
        }

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "ModelStatement":
        check_version(plain)
        owner, names = plain["owner"], tuple(plain["names"])
        outputs, parameters = declare_outputs(names, owner), declare_parameters(plain["parameters"], owner)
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
    parameters, start = {}, 0
    for name, shape in shapes.items():
        parameters[name] = declare(name, tuple(shape), owner, start, decision=False)[0]
        start += parameters[name].size
    return parameters


def symbols_of(parameters: Mapping[str, Expression]) -> list[Atom]:
    return [atom for value in parameters.values() for term in value.terms.flat for atom in term.coefficients]
