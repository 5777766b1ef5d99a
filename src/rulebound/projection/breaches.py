"""`violation` for a model with variables or nonlinear rows, by way of a plain model that has the same breaches."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.declarations import symbols_in
from rulebound.modeling.expressions import declare
from rulebound.modeling.formulas import AtLeast, Row
from rulebound.modeling.labels import check_order, labels_in
from rulebound.modeling.plain import FormulaReader, FormulaWriter
from rulebound.modeling.terms import Symbol, Term
from rulebound.projection.calls import violation
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.statement import ModelStatement

_POINT = "the point"


class Breaches:
    """The plain model's outputs are all the columns, and one more that is always zero.

    It is also given the point as a parameter, of which a nonlinear row is just a function: `g(point) <= zero`.
    """

    def __init__(self, model: NumericModel) -> None:
        self._model, written, width = model, model.statement, model.num_columns + 1
        parameters, zero = written.parameter_symbols, Symbol("zero", None, width - 1, decision=True)
        point, copies = declare(_POINT, width, None, len(parameters), decision=False)
        writer = FormulaWriter(
            {**written.outputs, **{p: width + k for k, p in enumerate(parameters)}}, width + len(parameters)
        )
        curved = [(writer.write_term(row.term), row.sense) for rows in model.curved.values() for row in rows]
        terms = FormulaReader([*copies, *parameters], writer.records).terms
        rows = [
            Row(terms[number] * sign - Term({zero: 1.0}), "<" if sense == "<" else "<=")
            for number, sense in curved
            for sign in ((1.0, -1.0) if sense == "==" else (1.0,))
        ]
        rows += [row for formula in written.constraints.values() for row in formula.rows() if row.term.degree <= 1]
        self._plain = compile_model(
            ModelStatement(
                owner=written.owner,
                names=(*written.names, *(symbol.name for symbol in symbols_in(written.variables.values())), zero.name),
                is_named=False,
                scale=np.ones(width),
                integer=np.append(written.integer, False),
                lower=np.append(written.lower, -np.inf),
                upper=np.append(written.upper, np.inf),
                outputs={**written.outputs, zero: zero.index},
                parameters={**written.parameters, _POINT: point},
                constraints={"all": AtLeast(len(rows), rows)},
                rules=written.rules,
            )
        )

    def worst(self, y: Any, given: Mapping[str, Any]) -> Any:
        """`given` has the parameters and the variables, by name."""
        check_order(labels_in(y, 1), self._model.names, "y")
        variables = self._model.statement.variables
        if missing := [name for name in variables if name not in given]:
            raise ModelError(f"violation needs a value for each variable, by keyword: {', '.join(missing)}")
        parameters = {name: value for name, value in given.items() if name not in variables}
        self._model.parameters.check_names(parameters)
        tensor = next((value for value in (y, *given.values()) if hasattr(value, "detach")), None)
        library: Any = np if tensor is None else sys.modules["torch"]

        def as_array(value: Any) -> Any:
            if hasattr(value, "detach"):
                return value
            return np.asarray(value) if tensor is None else library.tensor(np.asarray(value), device=tensor.device)

        parts = [as_array(y)]
        self._model.check_width(parts[0].shape)
        batch = tuple(parts[0].shape[:-1])
        for name, variable in variables.items():
            if tuple((value := as_array(given[name])).shape) not in (variable.shape, (*batch, *variable.shape)):
                shapes = f"{tuple(value.shape)}, but needs {(*batch, *variable.shape)}"
                raise ModelError(f'variable "{name}" has shape {shapes}')
            parts.append(library.broadcast_to(value, (*batch, *variable.shape)).reshape(*batch, variable.size))
        point = library.concatenate([*parts, library.zeros_like(parts[0][..., :1])], -1)
        return violation(self._plain, point, {**parameters, _POINT: point})
