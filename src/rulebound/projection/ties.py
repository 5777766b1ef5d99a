"""Ties that rounding has broken. A float32 matrix of low rank curves by about 1e-8 where it should be flat, and a
gradient would be the inverse of that."""

from typing import NamedTuple

import numpy as np

from rulebound.modeling.features import Features
from rulebound.modeling.precision import data_rounding
from rulebound.programs.affine import are_shared
from rulebound.programs.low_rank import with_exact_rank
from rulebound.programs.semidefinite import SemidefiniteTest
from rulebound.projection.parameters import ParameterLayout


class _Square(NamedTuple):
    """A parameter that is a square matrix, or a stack of them."""

    span: slice  # In θ.
    order: int


class Ties:
    """For a θ that begins with the parameters of `layout` and ends with `functions` of what goes before."""

    def __init__(self, layout: ParameterLayout, test: SemidefiniteTest, functions: Features | None) -> None:
        self._test, self._functions = test, functions
        ends = np.cumsum(layout.sizes).tolist()
        self._squares = [
            _Square(slice(end - size, end), shape[-1])
            for shape, size, end in zip(layout.shapes.values(), layout.sizes, ends, strict=True)
            if len(shape) >= 2 and shape[-2] == shape[-1] and size > 1
        ]

    def restore(self, theta: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """θ with each matrix of low rank as it was before rounding, in the samples whose Hessian is nearly flat."""
        shares = [data_rounding(precision[min(span.start, len(precision) - 1)]) for span, _ in self._squares]
        if not any(shares):
            return theta
        samples = np.flatnonzero(~self._test(theta, -max(shares)))
        samples = samples[np.isfinite(theta[samples]).all(axis=1)]
        if not len(samples):
            return theta
        given, exact = theta[samples], theta[samples]
        for (span, order), share in zip(self._squares, shares, strict=True):
            if share:
                is_shared = are_shared(given, np.arange(span.start, span.stop, dtype=np.uint64))
                entries = given[:1, span] if is_shared else given[:, span]
                exact[:, span] = with_exact_rank(entries.reshape(-1, order, order), share).reshape(entries.shape)
        if self._functions is not None:  # By their change, since masks among them may have been cut down.
            inputs = theta.shape[1] - self._functions.width
            before, after = (self._functions.evaluate(own[:, :inputs]) for own in (given, exact))
            exact[:, inputs:] += after - before
        theta = theta.copy()
        theta[samples] = exact
        return theta
