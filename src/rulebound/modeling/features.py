"""Functions of symbols for a batch of samples, compiled, with their reverse pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct
from rulebound.modeling import recipe as ops
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.modeling.recipe import Recipe, compute, promote, term_value, write_recipe
from rulebound.modeling.terms import Atom, Term


class Features:
    """Evaluates `terms`, which may also be atoms, given the values of `symbols`. NaN means that a term has no value.

    `precision` says which dtype the values came in: a code of `modeling.precision`, or an int8 array of them, one for
    each symbol. Only conditions depend on it.
    """

    def __init__(self, symbols: Sequence[Atom], terms: Sequence[Term | Atom]) -> None:
        results = [term if isinstance(term, Term) else Term({term: 1.0}) for term in terms]
        self.__setstate__(write_recipe({symbol: k for k, symbol in enumerate(symbols)}, len(symbols), results)[0])

    def __getstate__(self) -> Any:
        return tuple(self.recipe)

    def __setstate__(self, state: Any) -> None:
        self.recipe = Recipe(*state)
        self.width = len(self.recipe.constant) - int(self.recipe.first[-1])
        self._struct = Struct(self.recipe)

    def evaluate(self, values: np.ndarray, precision: int | np.ndarray = DOUBLE) -> np.ndarray:
        """`[B, terms]` from `values[B, symbols]`."""
        results = np.empty((len(values), self.width))
        codes = precision if isinstance(precision, np.ndarray) else UNIFORM[precision]
        _evaluate(self._struct, np.ascontiguousarray(values, np.float64), codes, results)
        return results

    def pull_back(self, values: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gradient in `values`, given that in the terms. A term with no gradient adds none, whatever its slope."""
        assert gradient.shape == (len(values), self.width) and values.shape[1] == self.recipe.num_given
        results = np.empty(values.shape)
        _pull_back(self._struct, *(np.ascontiguousarray(array, np.float64) for array in (values, gradient)), results)
        return results


@step
def load_precisions(recipe: Recipe, given: np.ndarray, first: int, precisions: np.ndarray) -> None:
    """Set the precision of each register from that of the symbols in the registers from `first` on."""
    for k in range(recipe.num_given - first):
        precisions[first + k] = given[min(k, len(given) - 1)]
    promote(recipe, precisions)


@kernel
def _evaluate(recipe: Recipe, values: np.ndarray, given: np.ndarray, results: np.ndarray) -> None:
    assert values.shape[1] == recipe.num_given and len(given) in (1, recipe.num_given)
    count = recipe.num_given + len(recipe.operation)
    registers, precisions = np.empty((count, 1)), np.empty(count, np.int8)
    load_precisions(recipe, given, 0, precisions)
    first_result = recipe.first[len(recipe.operation)]
    for b in range(len(values)):
        for k in range(recipe.num_given):
            registers[k, 0] = values[b, k]
        compute(recipe, registers, precisions, 0)
        for k in range(results.shape[1]):
            results[b, k] = term_value(recipe, first_result + k, registers, 0)


@step
def _slopes(operation: int, a: float, b: float, value: float) -> tuple[float, float]:
    """The derivatives of `value = operation(a, b)` in `a` and in `b`."""
    if operation == ops.MUL:
        return b, a
    if operation == ops.DIV:
        return 1 / b, -value / b
    if operation == ops.POW:
        return b * np.power(a, b - 1) if b else 0.0, value * np.log(a) if value else 0.0
    if operation == ops.OR_ZERO:
        return 1.0 if math.isfinite(a) else 0.0, 0.0
    if operation == ops.EXP:
        return value, 0.0
    if operation == ops.LOG:
        return 1 / a, 0.0
    if operation == ops.SQRT:
        return 0.5 / value, 0.0
    if operation == ops.SIN:
        return np.cos(a), 0.0
    if operation == ops.COS:
        return -np.sin(a), 0.0
    if operation == ops.TAN:
        return 1 + value * value, 0.0
    if operation == ops.TANH:
        return 1 - value * value, 0.0
    if operation == ops.ASIN:
        return 1 / np.sqrt(1 - a * a), 0.0
    if operation == ops.ACOS:
        return -1 / np.sqrt(1 - a * a), 0.0
    if operation == ops.ATAN:
        return 1 / (1 + a * a), 0.0
    return 0.0, 0.0  # A condition, whose own steps thus get no gradient.


@step(forceinline=True)
def _pass_on(recipe: Recipe, term: int, seed: float, adjoints: np.ndarray) -> None:
    if seed:
        for entry in range(recipe.start[term], recipe.start[term + 1]):
            adjoints[recipe.register[entry]] += recipe.weight[entry] * seed


@step
def _reverse(recipe: Recipe, function: int, registers: np.ndarray, adjoints: np.ndarray) -> None:
    """Pass one function's gradient to its arguments. Pieces that tie for a maximum share it."""
    operation, first, stop = recipe.operation[function], recipe.first[function], recipe.first[function + 1]
    seed, value = adjoints[recipe.num_given + function], registers[recipe.num_given + function, 0]
    if operation == ops.NORM:
        for term in range(first, stop):
            _pass_on(recipe, term, seed * term_value(recipe, term, registers, 0) / value if value else 0.0, adjoints)
    elif operation == ops.MAX:
        ties = 0
        for term in range(first, stop):
            ties += term_value(recipe, term, registers, 0) == value
        for term in range(first, stop):
            _pass_on(recipe, term, seed / ties if term_value(recipe, term, registers, 0) == value else 0.0, adjoints)
    else:
        a, b = term_value(recipe, first, registers, 0), term_value(recipe, stop - 1, registers, 0)
        in_first, in_last = _slopes(operation, a, b, value)
        _pass_on(recipe, first, seed * in_first, adjoints)
        if stop > first + 1:
            _pass_on(recipe, stop - 1, seed * in_last, adjoints)


@kernel
def _pull_back(recipe: Recipe, values: np.ndarray, gradient: np.ndarray, results: np.ndarray) -> None:
    count = recipe.num_given + len(recipe.operation)
    registers, precisions, adjoints = np.empty((count, 1)), np.full(count, DOUBLE, np.int8), np.empty(count)
    first_result = recipe.first[len(recipe.operation)]
    for b in range(len(values)):
        for k in range(recipe.num_given):
            registers[k, 0] = values[b, k]
        compute(recipe, registers, precisions, 0)
        for k in range(count):
            adjoints[k] = 0.0
        for k in range(gradient.shape[1]):
            _pass_on(recipe, first_result + k, gradient[b, k], adjoints)
        for function in range(len(recipe.operation) - 1, -1, -1):
            if adjoints[recipe.num_given + function]:
                _reverse(recipe, function, registers, adjoints)
        for k in range(recipe.num_given):
            results[b, k] = adjoints[k]
