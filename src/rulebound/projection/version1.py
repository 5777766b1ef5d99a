"""Layers and models as version 1 stored them: pickles of the compiled model, which name that release's own classes.

Each is turned back into the model that it was compiled from. `rulebound.migrate.load` uses this.
"""

import functools
import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rulebound.modeling.formulas import AtLeast, Formula
from rulebound.modeling.terms import Atom, Symbol, Term, apply, atoms_of
from rulebound.programs.table import Table
from rulebound.projection.layer import ConstrainedModel, DisjunctiveProjectionLayer
from rulebound.projection.linear import LinearConstraint
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.numeric import row_of
from rulebound.projection.options import Options
from rulebound.projection.statement import ModelStatement, declare_outputs, declare_parameters

_COMPILED = ("rulebound.projection.", "rulebound.solvers.search.", "rulebound.solvers.interior.")


def find_class(module: str, name: str) -> Any:
    """What stands for a class of version 1, or None if the class is not a projection's."""
    if module == "rulebound.solvers.sparsity" or f"{module}.".startswith(_COMPILED):
        return _STAND_INS.get(name, _Stored)
    return None


class _Stored:
    """Any compiled object: a record's `fields`, or its attributes."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> "_Stored":
        stored = super().__new__(cls)
        stored.fields = fields
        return stored

    @classmethod
    def of(cls, *fields: Any) -> "_Stored":
        return cls(*fields)


class _StoredLayer(DisjunctiveProjectionLayer):
    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = _decompile(state["model"]).to_plain() | {"options": state["options"].to_plain()}
        kept = {name: value for name, value in state.items() if name not in ("model", "options", "_handle", "_key")}
        self.__class__ = DisjunctiveProjectionLayer  # type: ignore[assignment]
        self.__setstate__(kept | {"projection": plain})


class _StoredModel(DisjunctiveModel):
    def __setstate__(self, state: dict[str, Any]) -> None:
        formulas = [*state["constraints"].values(), *state["rules"].values()]
        atoms = atoms_of(row.term for formula in formulas for row in formula.rows())
        written = ModelStatement(
            owner=state["_owner"],
            is_named=bool(state["outputs"]._positions),
            outputs={atom: atom.index for atom in atoms if isinstance(atom, Symbol) and atom.degree},
            **{name: state[name] for name in ("names", "scale", "integer", "lower", "upper")},
            **{name: state[name] for name in ("parameters", "constraints", "rules")},
        )
        self.__class__ = DisjunctiveModel  # type: ignore[assignment]
        self.__setstate__(written.to_plain())


_STAND_INS = {
    "DisjunctiveProjectionLayer": _StoredLayer,
    "DisjunctiveModel": _StoredModel,
    "ConstrainedModel": ConstrainedModel,
    "LinearConstraint": LinearConstraint,
    "Options": Options,
}


def _decompile(numeric: Any) -> ModelStatement:
    owner, table = uuid.uuid4().hex, Table(*numeric.table.fields)
    outputs, parameters = declare_outputs(numeric.names, owner), declare_parameters(numeric.features.shapes, owner)
    given = [term for value in parameters.values() for term in value.terms.flat]
    features = given if numeric.features._function is None else _read_function(numeric.features._function, given)
    symbols: list[Atom] = list(outputs)

    def formula(node: _Stored) -> Formula:
        rows, need, children = node.fields
        parts: list[Formula] = [row_of(table, row, symbols, features) for row in rows]
        if need or children:
            parts.append(AtLeast(need, map(formula, children)))
        return parts[0] if len(parts) == 1 else AtLeast(len(parts), parts)

    scale, _, integer, _ = numeric.units.fields
    return ModelStatement(
        owner=owner,
        names=numeric.names,
        is_named=True,
        scale=scale,
        integer=integer,
        lower=np.array(numeric.lower),
        upper=np.array(numeric.upper),
        outputs=outputs,
        parameters=parameters,
        constraints={name: formula(node) for name, node in numeric.constraints.items()},
        rules={name: formula(node) for name, node in numeric.rules.items()},
    )


def _read_function(function: Any, inputs: Sequence[Term]) -> list[Term]:
    """The outputs of a CasADi function, as terms. Its guards against values that are not finite are left out."""
    import casadi

    steps: dict[str, Callable[..., Term]] = {
        **{name.upper(): getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
        **{name.upper(): functools.partial(apply, name) for name in ("exp", "log", "sqrt", "tanh")},
        **{name.upper(): functools.partial(apply, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
        "DIV": operator.truediv,
        "CONSTPOW": operator.pow,
        "SQ": lambda x: x**2,
        "TWICE": lambda x: x * 2,
        "INV": lambda x: Term({}, 1.0) / x,
        "FABS": lambda x: apply("max", x, -x),
        "FMAX": functools.partial(apply, "max"),
        "LT": lambda value, infinity: Term({}, 1.0),
        "NOT": lambda is_finite: Term({}, 0.0),
        "IF_ELSE_ZERO": lambda is_finite, value: value,
    }
    by_code = {getattr(casadi, f"OP_{name}"): step for name, step in steps.items()}
    registers, outputs = dict[int, Term](), [Term({})] * function.nnz_out(0)
    for k in range(function.n_instructions()):
        code, read, written = function.instruction_id(k), function.instruction_input(k), function.instruction_output(k)
        if code == casadi.OP_OUTPUT:
            outputs[written[1]] = registers[read[0]]
        elif code == casadi.OP_INPUT:
            registers[written[0]] = inputs[read[1]]
        elif code == casadi.OP_CONST:
            registers[written[0]] = Term({}, function.instruction_constant(k))
        else:
            registers[written[0]] = by_code[code](*(registers[place] for place in read))
    return outputs
