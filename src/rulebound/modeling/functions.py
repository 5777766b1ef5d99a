"""Functions of expressions, or of numbers. Each works entry by entry, except `norm` and `quad_form`."""

from collections.abc import Callable
from typing import Any

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression, as_expression, elementwise
from rulebound.modeling.terms import apply


def _smooth(op: str) -> Callable[[Any], Expression]:
    def function(x: Any) -> Expression:
        return elementwise(lambda term: apply(op, term), x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"`{op}` of each entry."
    return function


exp, log, sqrt, tanh = map(_smooth, ("exp", "log", "sqrt", "tanh"))
sin, cos, tan, asin, acos, atan = map(_smooth, ("sin", "cos", "tan", "asin", "acos", "atan"))


def maximum(*values: Any) -> Expression:
    """The largest of several values, entry by entry; or the largest entry of one."""
    if len(values) == 1:
        values = tuple(as_expression(values[0]).flatten())
    if not values:
        raise ModelError("maximum needs at least one value")
    return elementwise(lambda *terms: apply("max", *terms), *values)


def minimum(*values: Any) -> Expression:
    """The smallest of several values, entry by entry; or the smallest entry of one."""
    return -maximum(*(-as_expression(value) for value in values))


def norm(x: Any) -> Expression:
    """The Euclidean norm of all entries."""
    return Expression(apply("norm", *as_expression(x).terms.flat))


def quad_form(x: Any, matrix: Any) -> Expression:
    """`xᵀ · matrix · x`. The matrix may be dense, sparse or a parameter, and need not be symmetric."""
    vector = as_expression(x)
    shape = matrix.shape if hasattr(matrix, "shape") else as_expression(matrix).shape
    if vector.ndim != 1 or tuple(shape) != (vector.size, vector.size):
        raise ModelError(f"quad_form takes a vector and a square matrix to fit, not {vector.shape} and {tuple(shape)}")
    return (vector @ matrix) @ vector
