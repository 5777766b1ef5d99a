"""Arrays of terms that index, broadcast and compare as NumPy arrays do."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import Comparisons, Condition, Row
from rulebound.modeling.terms import (
    FUNCTIONS,
    Apply,
    DataTerm,
    Symbol,
    Term,
    apply,
    as_term,
    has_decisions,
    sum_of,
    weighted_sum,
)
from rulebound.modeling.text import format_term, shorten

# NumPy functions that only move, add or multiply entries, and so work on an array of terms as it is.
_STRUCTURAL = {np.concatenate, np.stack, np.hstack, np.vstack, np.diff, np.cumsum, np.roll, np.flip, np.diag, np.trace}
_STRUCTURAL |= {np.reshape, np.ravel, np.transpose, np.repeat, np.tile, np.dot, np.outer, np.sum, np.mean, np.prod}
_EXTREMES = {np.max: "max", np.amax: "max", np.min: "min", np.amin: "min"}

_NO_NAMES: dict[str, int] = {}
_NUMBERS = frozenset([float, int, np.float64])


def _scalar(value: Any) -> Term | None:
    """The term of the commonest operands, which take a quick way."""
    if type(value) is Expression:
        return value._value if isinstance(value._value, Term) else None
    return Term({}, float(value)) if type(value) in _NUMBERS and value == value else None


def _operator(function: Callable[[Term, Term], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Expression, other: Any) -> Expression:
        if isinstance(own := self._value, Term) and (scalar := _scalar(other)):
            return Expression(function(scalar, own) if reflected else function(own, scalar))
        return elementwise(function, other, self) if reflected else elementwise(function, self, other)

    return method


def _power(base: Term, exponent: Term) -> Term:
    """A squared norm is the sum of squares, which is quadratic and has a slope at zero."""
    if exponent.is_constant and exponent.constant == 2 and len(base.coefficients) == 1 and not base.constant:
        ((atom, weight),) = base.coefficients.items()
        if isinstance(atom, Apply) and atom.op == "norm" and atom.degree:
            return weighted_sum([weight**2] * len(atom.args), [arg**2 for arg in atom.args])
    return base**exponent


def _comparison(function: Callable[[Term, Term], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Expression, other: Any) -> Condition:
        if isinstance(own := self._value, Term) and (scalar := _scalar(other)):
            return function(own, scalar)
        rows = _broadcast(function, (self, other))
        return Comparisons(rows) if isinstance(rows, np.ndarray) else rows

    return method


class _Opaque(np.ndarray):
    """SciPy's sparse matrices leave `@` to their other operand only if it reads as an object array with no axes.

    `np.array` and `np.asarray` drop this subclass, and so see the true axes.
    """

    ndim = 0


class Expression:
    """An array of functions of the decisions and parameters. `terms` is an object array of `Term`.

    `names`, where given, label the first axis, so that `y["age"]` and `y[["age", "income"]]` work.
    """

    __module__ = "rulebound"
    __slots__ = ("_positions", "_value")
    __pandas_priority__ = 5000  # Above pandas' own types, so that they leave operators to this class.

    def __init__(self, terms: np.ndarray | Term, names: Sequence[str] = ()) -> None:
        # A scalar is kept as its term, since most expressions are scalars and an array takes longer to make.
        self._value = terms if isinstance(terms, Term) else np.asarray(terms, dtype=object)[()]
        self._positions = {name: position for position, name in enumerate(names)} if names else _NO_NAMES

    @property
    def terms(self) -> np.ndarray:
        return np.asarray(self._value, dtype=object)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"terms": self.terms, "_positions": self._positions}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._value, self._positions = state[1]["terms"][()], state[1]["_positions"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.shape

    @property
    def ndim(self) -> int:
        return self.terms.ndim

    @property
    def size(self) -> int:
        return self.terms.size

    @property
    def T(self) -> Expression:
        return Expression(self.terms.T)

    def reshape(self, *shape: Any) -> Expression:
        try:
            return Expression(self.terms.reshape(*shape))
        except ValueError as error:
            raise ModelError(str(error)) from None

    def flatten(self) -> Expression:
        return self.reshape(-1)

    def sum(self, axis: int | None = None, *, dim: int | None = None) -> Expression:
        """`dim` is torch's name for `axis`, here and in the other reductions."""
        lines = self._along(axis, dim)
        return lines @ np.ones(lines.shape[-1])

    def mean(self, axis: int | None = None, *, dim: int | None = None) -> Expression:
        lines = self._along(axis, dim)
        return lines.sum(-1) / lines.shape[-1]

    def max(self, axis: int | None = None, *, dim: int | None = None) -> Expression:
        lines = self._along(axis, dim).terms
        if not lines.shape[-1]:
            raise ModelError(f"a maximum or minimum needs at least one value, but the shape is {self.shape}")
        maxima = [apply("max", *lines[index]) for index in np.ndindex(lines.shape[:-1])]
        return Expression(np.array(maxima, object).reshape(lines.shape[:-1]))

    def min(self, axis: int | None = None, *, dim: int | None = None) -> Expression:
        return -(-self).max(axis, dim=dim)

    def cumsum(self, axis: int | None = None, *, dim: int | None = None) -> Expression:
        return Expression(self.terms.cumsum(dim if axis is None else axis))

    def abs(self) -> Expression:
        return abs(self)

    def _along(self, axis: int | None, dim: int | None) -> Expression:
        """With that axis last, or flat if none is given."""
        axis = dim if axis is None else axis
        return self.flatten() if axis is None else Expression(np.moveaxis(self.terms, axis, -1))

    def __len__(self) -> int:
        return len(self.terms)

    def __iter__(self) -> Iterator[Expression]:
        return map(Expression, self.terms)

    def __getitem__(self, index: Any) -> Expression:
        if type(index) is int and type(self._value) is np.ndarray:
            return Expression(self._value[index])
        if isinstance(index, str):
            index = self._position(index)
        elif isinstance(index, list):
            index = [self._position(item) if isinstance(item, str) else item for item in index]
        return Expression(self.terms[index])

    def _position(self, name: str) -> int:
        if name not in self._positions:
            known = shorten(", ".join(self._positions)) or "none: pass a list of names when creating the model"
            raise ModelError(f"no output is named {name!r}; the names are {known}")
        return self._positions[name]

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __pow__, __rpow__ = _operator(_power), _operator(operator.pow, reflected=True)
    __le__ = _comparison(lambda left, right: Row(left - right, "<="))
    __lt__ = _comparison(lambda left, right: Row(left - right, "<"))
    __ge__ = _comparison(lambda left, right: Row(right - left, "<=", flipped=True))
    __gt__ = _comparison(lambda left, right: Row(right - left, "<", flipped=True))
    __eq__ = _comparison(lambda left, right: Row(left - right, "=="))
    __ne__ = _comparison(lambda left, right: ~Row(left - right, "=="))

    def __neg__(self) -> Expression:
        return elementwise(operator.neg, self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return elementwise(lambda term: apply("max", term, -term), self)

    def __matmul__(self, other: Any) -> Expression:
        _check_labels([self, other])
        return _matmul(self.terms, _factor(other))

    def __rmatmul__(self, other: Any) -> Expression:
        _check_labels([self, other])
        return _matmul(_factor(other), self.terms)

    def __or__(self, other: Any) -> NoReturn:
        raise ModelError("`|` and `&` bind tighter than comparisons; use brackets, as in (y[0] <= 0) | (y[1] >= 1)")

    __ror__ = __and__ = __rand__ = __or__

    def __mod__(self, other: Any) -> NoReturn:
        raise ModelError('`%` is not linear; for multiples of 10 write y == 10 * model.variable("k", integer=True)')

    def __bool__(self) -> NoReturn:
        raise ModelError("an expression has no value while the model is being built; use rb.implies or rb.maximum")

    def __repr__(self) -> str:
        texts = np.asarray(np.frompyfunc(format_term, 1, 1)(self.terms), object)
        return np.array2string(texts, separator=", ").replace("'", "")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        entries = np.fromiter(map(Expression, self.terms.flat), object, self.size)
        return entries.reshape(self.shape).view(_Opaque)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__.replace("arc", "a")
        if method != "__call__" or options or name not in {"matmul", *_UFUNCS, *FUNCTIONS}:
            return NotImplemented
        if name == "matmul":
            return _matmul(*map(_factor, inputs))
        if name in _UFUNCS:
            return _UFUNCS[name](*map(as_expression, inputs))
        return elementwise(lambda term: apply(name, term), *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in _EXTREMES:
            return getattr(args[0], _EXTREMES[function])(*args[1:], **options)
        if function not in _STRUCTURAL:
            return NotImplemented
        first = args[0]
        data = [as_expression(part).terms for part in first] if isinstance(first, list | tuple) else _operand(first)
        rest = [arg.terms if isinstance(arg, Expression) else arg for arg in args[1:]]
        return as_expression(function(data, *rest, **options))


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda x: x**2,
    "maximum": lambda *args: elementwise(lambda *terms: apply("max", *terms), *args),
    "minimum": lambda left, right: -_UFUNCS["maximum"](-left, -right),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def declare(
    name: str, shape: int | tuple[int, ...], owner: object, start: int, *, decision: bool
) -> tuple[Expression, list[Symbol]]:
    """New symbols `name[i, j]`, numbered from `start` in C order, as an expression and as a list."""
    if not isinstance(name, str) or not name:
        raise ModelError(f"a name must be a non-empty string, but got {name!r}")
    sizes = tuple(np.atleast_1d(shape).tolist())
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ModelError(f'the shape of "{name}" must be made of positive whole numbers, but is {shape!r}')
    labels = [f"{name}{list(index)}" if sizes else name for index in np.ndindex(sizes)]
    symbols = [Symbol(label, owner, start + offset, decision=decision) for offset, label in enumerate(labels)]
    terms = [Term({symbol: 1.0}) for symbol in symbols]
    return Expression(np.array(terms if decision else list(map(DataTerm, terms)), object).reshape(sizes)), symbols


def as_expression(value: Any) -> Expression:
    """`value` as an expression: a number, an array, a tensor, or nested lists of these and of expressions."""
    if isinstance(value, Expression):
        return value
    return Expression(np.frompyfunc(as_term, 1, 1)(_operand(value)))


def as_numbers(value: Any, what: str = "a number in the model") -> np.ndarray:
    """`value` as a float64 array with no NaN. `what` names it in messages."""
    if getattr(value, "requires_grad", False):
        raise ModelError(
            f"{what} is a tensor that requires a gradient, which would be lost. Declare a parameter and pass the "
            "tensor with each call, or detach it."
        )
    if hasattr(value, "detach"):
        value = value.cpu().to_dense().double().numpy()
    elif hasattr(value, "toarray"):
        value = value.toarray()
    try:
        numbers = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ModelError(f"{what} must be numeric, but is {shorten(repr(value))}") from None
    if np.isnan(numbers).any():
        raise ModelError(f"{what} is NaN; check the data that it came from")
    return numbers


def _operand(value: Any) -> np.ndarray:
    """An array of terms, or of floats where `value` holds only numbers."""
    if isinstance(value, Expression):
        return value.terms
    if isinstance(value, Term):
        return np.asarray(value, object)
    is_nested = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)
    if not is_nested or all(isinstance(item, int | float) for item in value):
        return as_numbers(list(value) if is_nested else value)
    parts = [as_expression(item).terms for item in value]
    if len({part.shape for part in parts}) > 1:
        raise ModelError(f"a list holds items of different shapes: {sorted({part.shape for part in parts})}")
    return np.stack(parts)


def _check_labels(values: Sequence[Any]) -> None:
    """A pandas series is read by position, so beside named outputs it must be in their order."""
    for named in (value for value in values if isinstance(value, Expression) and value._positions):
        for labels in (list(value.keys()) for value in values if hasattr(value, "keys")):
            if labels != list(named._positions) and not named._positions.keys().isdisjoint(labels):
                raise ModelError(f"a series has the index {shorten(str(labels))}; pass series[list(model.names)]")


def _broadcast(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`function` of the values' terms, entry by entry: an object array, or one result if all are scalars."""
    if all(scalars := list(map(_scalar, values))):
        return function(*scalars)
    _check_labels(values)
    arrays = [as_expression(value).terms for value in values]
    if not any(array.ndim for array in arrays):
        return function(*[array.item() for array in arrays])
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        raise ModelError(f"shapes {' and '.join(str(array.shape) for array in arrays)} do not broadcast") from None
    results = map(function, *(np.broadcast_to(array, shape).flat for array in arrays))
    return np.fromiter(results, object).reshape(shape)


def elementwise(function: Callable[..., Term], *values: Any) -> Expression:
    """The expression of `function` applied to the terms of `values`, broadcast together."""
    return Expression(_broadcast(function, values))


def _factor(value: Any) -> Any:
    """`_operand`, except that a sparse matrix of SciPy or torch becomes a `csr_array`."""
    is_tensor = "sparse" in str(getattr(value, "layout", ""))
    if not (is_tensor or ("scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value))):
        return _operand(value)
    if value.ndim != 2:
        return as_numbers(value)
    from scipy import sparse

    entries = value.to_sparse_coo().coalesce() if is_tensor else value.tocoo()
    data, places = (entries.values(), entries.indices().cpu().numpy()) if is_tensor else (entries.data, entries.coords)
    return sparse.csr_array((as_numbers(data), tuple(places)), tuple(value.shape))


def _matmul(left: Any, right: Any) -> Expression:
    if not left.ndim or right.ndim not in (1, 2) or left.shape[-1] != right.shape[0]:
        raise ModelError(f"shapes {left.shape} and {right.shape} do not fit `@`")
    width, shape = right.shape[0], left.shape[:-1] + right.shape[1:]
    rows = left if left.ndim == 2 else left.reshape(np.prod(left.shape[:-1], dtype=int), width)
    columns = right.T if right.ndim == 2 else right[None]
    if left.dtype != object:
        products = np.array([_times(rows, column) for column in columns], object).T
    elif right.dtype != object:
        products = np.array([_times(columns, row) for row in rows], object)
    else:
        sums = [[sum_of(row * column) for column in columns] for row in rows]
        products = np.array([list(map(_marked, own)) for own in sums], object)
    return Expression(products.reshape(shape))


def _times(matrix: Any, terms: np.ndarray) -> list[Term]:
    """A dense or sparse matrix of numbers times a vector of terms."""
    if isinstance(matrix, np.ndarray):
        rows, used = np.nonzero(matrix)
        weights, starts = matrix[rows, used], rows.searchsorted(np.arange(len(matrix) + 1))
    else:
        matrix = matrix.tocsr()
        matrix.eliminate_zeros()
        weights, used, starts = matrix.data, matrix.indices, matrix.indptr
    values, spans = weights.tolist(), list(map(slice, starts[:-1].tolist(), starts[1:].tolist()))
    atoms = [atom for term in terms if not term.constant for atom, value in term.coefficients.items() if value == 1]
    if len(set(atoms)) == len(atoms) == len(terms) and all([len(term.coefficients) == 1 for term in terms]):
        chosen = np.array(atoms, object)[used].tolist()  # As declared, so no two products meet.
        return [_marked(Term(dict(zip(chosen[span], values[span], strict=True)))) for span in spans]
    chosen = terms[used].tolist()
    return [_marked(weighted_sum(values[span], chosen[span])) for span in spans]


def _marked(total: Term) -> Term:
    """A sum of parameters alone becomes a `DataTerm`, so that later steps on it are remembered."""
    return total if total.is_constant or has_decisions(total) else DataTerm(total)
