"""Parameters as the kernels see them: one vector a sample, followed by the nonlinear functions of it that rows use."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.terms import Atom, Term

Shape = tuple[int, ...]


class Features:
    """`shapes` are the parameters' by name; `symbols` are their entries in order, and `functions` atoms over those."""

    def __init__(self, shapes: Mapping[str, Shape], symbols: Sequence[Atom], functions: Sequence[Atom]) -> None:
        self.shapes, self.num_given = dict(shapes), len(symbols)
        self._function = self._reverse = None
        if functions:
            import casadi

            from rulebound.modeling.lowering import to_casadi

            given, seed = casadi.SX.sym("given", len(symbols)), casadi.SX.sym("seed", len(symbols) + len(functions))
            values = dict(zip(symbols, casadi.vertsplit(given), strict=True))
            extended = casadi.vertcat(given, to_casadi([Term({atom: 1.0}) for atom in functions], values))
            # A function with no seed adds nothing, even where its slope is infinite, as that of sqrt is at zero.
            slopes = casadi.jacobian(extended, given)
            seeds = seed[slopes.sparsity().row()]
            shares = casadi.SX(slopes.sparsity(), casadi.if_else(seeds != 0, seeds * casadi.vec(slopes.nz[:]), 0))
            pulled = casadi.densify(casadi.sum1(shares).T)
            self._function = casadi.Function("features", [given], [casadi.densify(extended)], {"cse": True})
            self._reverse = casadi.Function("reverse", [given, seed], [pulled], {"cse": True})

    def check_names(self, values: Mapping[str, Any]) -> None:
        if values.keys() != self.shapes.keys():
            missing = [f'"{name}"' for name in self.shapes if name not in values]
            unknown = [f'"{name}"' for name in values if name not in self.shapes]
            problem = (
                f"unknown parameter {', '.join(unknown)}" if unknown else f"missing parameter {', '.join(missing)}"
            )
            expected = ", ".join([f"{name}=..." for name in self.shapes]) or "none"
            raise ModelError(f"{problem}; the model's parameters, passed by keyword, are: {expected}")

    def align(self, values: Mapping[str, Any], batch: Shape, library: Any) -> list[Any]:
        """Each parameter's value as `[samples, size]`, in order. `values` are arrays of `library`, NumPy or torch."""
        aligned = []
        for name, shape in self.shapes.items():
            value, full = values[name], (*batch, *shape)
            if not shape and tuple(value.shape) == (*batch, 1):
                value = value[..., 0]
            found = tuple(value.shape)
            if found != full:
                leading = found[: len(found) - len(shape)]
                fits = len(leading) in (0, len(batch)) and all(
                    [a in (1, b) for a, b in zip(leading, batch, strict=False)]
                )
                if not fits or found[len(leading) :] != shape:
                    raise ModelError(
                        f'parameter "{name}" has shape {found}, but needs {shape} if the samples share it, or {full}'
                    )
                value = library.broadcast_to(value, full)
            aligned.append(value.reshape(math.prod(batch), math.prod(shape)))
        return aligned

    def evaluate(self, values: Sequence[np.ndarray], count: int) -> np.ndarray:
        """The features `[count, F]` of aligned values."""
        given = np.empty((count, self.num_given))
        if values:
            np.concatenate(values, axis=1, out=given)
        return given if self._function is None else _call(self._function, given)

    def pull_back(self, features: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
        """The gradient in each aligned value, given that in the features."""
        if self._reverse is not None:
            gradient = _call(self._reverse, np.ascontiguousarray(features[:, : self.num_given]), gradient)
        return np.split(gradient, np.cumsum([math.prod(shape) for shape in self.shapes.values()][:-1], dtype=int), 1)

    def describe(self, features: np.ndarray) -> dict[str, Any]:
        """One sample's parameters by name."""
        parts = np.split(features, np.cumsum([math.prod(shape) for shape in self.shapes.values()], dtype=int))
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=False)}


@functools.lru_cache(maxsize=32)
def _mapped(function: Any, count: int) -> Any:
    return function.map(count)


def _call(function: Any, *inputs: np.ndarray) -> np.ndarray:
    """A CasADi function of each row of `inputs`, with no copying."""
    result = np.empty((len(inputs[0]), function.nnz_out(0)))
    if len(result):
        buffer, run = _mapped(function, len(result)).buffer()
        for position, values in enumerate(inputs):
            buffer.set_arg(position, memoryview(values))  # type: ignore[arg-type]
        buffer.set_res(0, memoryview(result))  # type: ignore[arg-type]
        run()
    return result
