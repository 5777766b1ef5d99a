"""Ties that rounding has broken. A float32 matrix of low rank curves by about 1e-8 where it should be flat, and a
gradient would be the inverse of that."""

from typing import NamedTuple

import numpy as np

from rulebound.modeling.features import Features
from rulebound.modeling.precision import data_rounding
from rulebound.programs.affine import are_shared
from rulebound.programs.low_rank import with_exact_rank
from rulebound.projection.parameters import ParameterLayout


class _Square(NamedTuple):
    """A parameter that is a square matrix, or a stack of them."""

    span: slice  # In θ.
    order: int


class Ties:
    """For a θ that has the parameters of `layout`, any predictions, and then `functions` of these."""

    def __init__(self, layout: ParameterLayout, functions: Features | None) -> None:
        self._functions = functions
        ends = np.cumsum(layout.sizes).tolist()
        self._squares = [
            _Square(slice(end - size, end), shape[-1])
            for shape, size, end in zip(layout.shapes.values(), layout.sizes, ends, strict=True)
            if len(shape) >= 2 and shape[-2] == shape[-1] and size > 1
        ]

    def shares(self, precision: np.ndarray) -> list[float]:
        """By which the entries of each square parameter may be off."""
        return [data_rounding(precision[min(span.start, len(precision) - 1)]) for span, _ in self._squares]

    def restore(self, shares: list[float], theta: np.ndarray) -> np.ndarray:
        """θ with each matrix of low rank as it was before rounding."""
        exact = theta.copy()
        for (span, order), share in zip(self._squares, shares, strict=True):
            if share:
                is_shared = are_shared(theta, np.arange(span.start, span.stop, dtype=np.uint64))
                entries = theta[:1, span] if is_shared else theta[:, span]
                exact[:, span] = with_exact_rank(entries.reshape(-1, order, order), share).reshape(entries.shape)
        if self._functions is not None:  # By their change, since masks among them may have been cut down.
            inputs = self._functions.recipe.num_given
            before, after = (self._functions.evaluate(own[:, :inputs]) for own in (theta, exact))
            exact[:, inputs : inputs + self._functions.width] += after - before
        return exact
