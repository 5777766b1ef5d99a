"""Parameters as the kernels see them: one vector a sample, followed by the nonlinear functions of it that rows use."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.features import Features
from rulebound.modeling.precision import DOUBLE, EXACT, UNIFORM, precision_of
from rulebound.modeling.terms import Atom, Term
from rulebound.modeling.text import format_term

Shape = tuple[int, ...]

NO_LIMIT = 1e50  # Its square root is still infinite to a solver, and its square is still finite.


class ParameterLayout:
    """`shapes` are the parameters' by name; `symbols` are their entries in order, and `functions` atoms over those.

    An entry may be infinite if its sign is that in `open_sides`. Its feature is then `NO_LIMIT` in size.
    """

    def __init__(
        self, shapes: Mapping[str, Shape], symbols: Sequence[Atom], functions: Sequence[Atom], open_sides: np.ndarray
    ) -> None:
        self.open_sides = open_sides
        self._open = []  # For each sign that has open entries: the stretch that holds them, its limits, and the clip.
        for sign, clip in ((1, np.minimum), (-1, np.maximum)):
            entries = np.flatnonzero(open_sides == sign)
            if len(entries):
                span = slice(entries[0], entries[-1] + 1)
                self._open.append((span, sign * np.where(open_sides[span] == sign, NO_LIMIT, np.inf), clip))
        self.shapes, self.num_given, self.width = dict(shapes), len(symbols), len(symbols) + len(functions)
        self._atoms, self.sizes = [*symbols, *functions], [math.prod(shape) for shape in shapes.values()]
        self.functions = Features(symbols, self._atoms) if functions else None
        self._further = Features(symbols, functions) if functions else None  # Without the copies of the entries.

    @functools.cached_property
    def names(self) -> list[str]:
        """Of each feature."""
        return list(map(format_term, self.terms))

    @functools.cached_property
    def terms(self) -> list[Term]:
        return [Term({atom: 1.0}) for atom in self._atoms]

    def check_names(self, values: Mapping[str, Any]) -> None:
        if values.keys() == self.shapes.keys():
            return
        expected = ", ".join([f"{name}=..." for name in self.shapes]) or "none"
        listing = f"the model's parameters, passed by keyword, are: {expected}"
        if unknown := [f'"{name}"' for name in values if name not in self.shapes]:
            raise ModelError(
                f"unknown parameter {', '.join(unknown)}; {listing}. Check the spelling, of an option too. A layer "
                "knows only those declared before it was made."
            )
        missing = [f'"{name}"' for name in self.shapes if name not in values]
        raise ModelError(f"missing parameter {', '.join(missing)}; {listing}")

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
                    needs = f"{shape} if the samples share it, or {full}" if batch else shape
                    raise ModelError(f'parameter "{name}" has shape {found}, but needs {needs}')
                value = library.broadcast_to(value, full)
            aligned.append(value.reshape(math.prod(batch), math.prod(shape)))
        return aligned

    def batch_of(self, values: Mapping[str, Any]) -> Shape:
        """The batch that the parameters' shapes imply. Those that do not fit it are left for `align` to refuse."""
        shapes = {name: _shape_of(value) for name, value in values.items()}
        leading = {name: shapes[name][: max(len(shapes[name]) - len(own), 0)] for name, own in self.shapes.items()}
        depth = max([len(axes) for name, axes in leading.items() if self.shapes[name] or axes[-1:] != (1,)], default=0)
        depth = depth or max([max(len(axes) - 1, bool(axes)) for axes in leading.values()], default=0)
        fitting = [axes[:depth] for axes in leading.values() if len(axes) >= depth]
        return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*fitting, strict=True))

    def precision(self, values: Sequence[Any], is_plain: Sequence[bool]) -> np.ndarray:
        """The dtypes of aligned values, as `Features` takes them. Those that came as Python's own numbers are plain."""
        pairs = zip(map(precision_of, values), is_plain, strict=True)
        codes = [EXACT if plain and code == DOUBLE else code for code, plain in pairs]
        if len(set(codes)) <= 1 or set(codes) == {EXACT, DOUBLE}:
            return UNIFORM[max(codes, default=DOUBLE)]
        return np.array(codes, np.int8).repeat(self.sizes)

    def evaluate(self, values: Sequence[np.ndarray], count: int, precision: np.ndarray) -> np.ndarray:
        """The features `[count, F]` of aligned values."""
        given = np.empty((count, self.num_given))
        if values:
            np.concatenate(values, axis=1, out=given)
        return self.complete(given, precision)

    def complete(self, given: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """The features of the parameters' entries `[count, num_given]`, which it may change."""
        for span, limits, clip in self._open:
            stretch = given[:, span]
            clip(stretch, limits, out=stretch)
        return given if self._further is None else np.concatenate([given, self._further.evaluate(given, precision)], 1)

    def pull_back(self, features: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
        """The gradient in each aligned value, given that in the features."""
        if self.functions is not None and gradient[:, self.num_given :].any():
            gradient = self.functions.pull_back(features[:, : self.num_given], gradient)
        return np.split(gradient[:, : self.num_given], np.cumsum(self.sizes[:-1], dtype=int), 1)

    def describe(self, features: np.ndarray) -> dict[str, Any]:
        """One sample's parameters by name."""
        parts = np.split(features, np.cumsum(self.sizes, dtype=int))
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=False)}


def _shape_of(value: Any) -> Shape:
    """Of nested lists, that of their first items."""
    if isinstance(value, list | tuple):
        return (len(value), *(_shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))
