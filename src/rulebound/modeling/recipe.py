"""Terms as plain arrays, and the compiled steps that evaluate them.

Values live in `registers[register, lane]`: first the given symbols, then one register for each function.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.errors import ModelError
from rulebound.modeling.precision import BFLOAT, EXACT, HALF, SINGLE, compiled_data_rounding, round_to
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, atoms_of, has_functions

# A row with no variables holds within this share of its terms, or of one.
CONSTANT_TOLERANCE = 1e-15

_OPERATIONS = (
    "mul add sub div pow max norm exp log sqrt sin cos tan tanh asin acos atan or_zero "
    "undefined not_at_most not_below not_equal far_above far_from"
)
_CODES = {name: code for code, name in enumerate(_OPERATIONS.split())}
MUL, ADD, SUB, DIV, POW, MAX, NORM, EXP, LOG, SQRT, SIN, COS, TAN, TANH, ASIN, ACOS, ATAN, OR_ZERO = range(18)
# These give 0 or 1. The last two allow for the data's rounding.
UNDEFINED, NOT_AT_MOST, NOT_BELOW, NOT_EQUAL, FAR_ABOVE, FAR_FROM = range(18, 24)


class Rounded(Apply):
    """A function that is computed in the dtype of its arguments, and not in float64."""

    __module__ = "rulebound.stored"
    __slots__ = ()


class Recipe(NamedTuple):
    """Functions in an order in which they can be computed, and terms: their arguments, and then the results."""

    num_given: int
    operation: np.ndarray
    is_rounded: np.ndarray
    first: np.ndarray  # Function f has the arguments first[f]:first[f + 1]. The results start at first[-1].
    start: np.ndarray  # Term t has the entries start[t]:start[t + 1].
    register: np.ndarray
    weight: np.ndarray
    constant: np.ndarray


def write_recipe(given: Mapping[Atom, int], num_given: int, results: Sequence[Term]) -> tuple[Recipe, list[Apply]]:
    """The recipe for `results`, where each given symbol has that register, and its functions."""
    roots = {
        atom: 1.0 for term in filter(has_functions, results) for atom in term.coefficients if type(atom) is not Symbol
    }
    functions = [atom for atom in atoms_of([Term(roots)]) if isinstance(atom, Apply)]
    registers = dict(given)
    registers.update((atom, num_given + k) for k, atom in enumerate(functions))
    terms = [*(arg for atom in functions for arg in atom.args), *results]
    try:
        register = [registers[atom] for term in terms for atom in term.coefficients]
    except KeyError as error:
        raise ModelError(f"{error.args[0].name} has no value here; it belongs to another model") from None
    recipe = Recipe(
        num_given=num_given,
        operation=np.array([_CODES[atom.op] for atom in functions], np.int8),
        is_rounded=np.array([isinstance(atom, Rounded) for atom in functions], bool),
        first=np.cumsum([0, *(len(atom.args) for atom in functions)], dtype=np.int64),
        start=np.cumsum([0, *(len(term.coefficients) for term in terms)], dtype=np.int64),
        register=np.array(register, np.uint32),
        weight=np.array([weight for term in terms for weight in term.coefficients.values()], np.float64),
        constant=np.array([term.constant for term in terms], np.float64),
    )
    return recipe, functions


@step(forceinline=True)
def term_value(recipe: Recipe, term: int, registers: np.ndarray, lane: int) -> float:
    total = 0.0
    for entry in range(recipe.start[term], recipe.start[term + 1]):
        total += recipe.weight[entry] * registers[recipe.register[entry], lane]
    return total + recipe.constant[term]


@step(forceinline=True)
def _term_precision(recipe: Recipe, term: int, precisions: np.ndarray) -> int:
    precision = EXACT
    for entry in range(recipe.start[term], recipe.start[term + 1]):
        precision |= precisions[recipe.register[entry]]
    return precision


@step
def promote(recipe: Recipe, precisions: np.ndarray) -> None:
    """Complete `precisions`, which has those of the given registers, with those of the functions."""
    for function in range(len(recipe.operation)):
        precision = EXACT
        for term in range(recipe.first[function], recipe.first[function + 1]):
            precision |= _term_precision(recipe, term, precisions)
        precisions[recipe.num_given + function] = precision


@step
def scalar_function(operation: int, a: float, b: float) -> float:
    """A function of two numbers, or of `a` alone."""
    if operation == MUL:
        return a * b
    if operation == ADD:
        return a + b
    if operation == SUB:
        return a - b
    if operation == DIV:
        return a / b
    if operation == POW:
        return a * a if b == 2 else np.power(a, b)
    if operation == NOT_AT_MOST:
        return 0.0 if a <= 0 else 1.0
    if operation == NOT_BELOW:
        return 0.0 if a < 0 else 1.0
    if operation == NOT_EQUAL:
        return 0.0 if a == 0 else 1.0
    if operation == UNDEFINED:
        return 0.0 if math.isfinite(a) else 1.0
    if operation == OR_ZERO:
        return a if math.isfinite(a) else 0.0
    if operation == EXP:
        return np.exp(a)
    if operation == LOG:
        return np.log(a)
    if operation == SQRT:
        return np.sqrt(a)
    if operation == SIN:
        return np.sin(a)
    if operation == COS:
        return np.cos(a)
    if operation == TAN:
        return np.tan(a)
    if operation == TANH:
        return np.tanh(a)
    if operation == ASIN:
        return np.arcsin(a)
    return np.arccos(a) if operation == ACOS else np.arctan(a)


@step
def _is_far(recipe: Recipe, function: int, registers: np.ndarray, precisions: np.ndarray, lane: int) -> bool:
    """Whether a row with no variables misses by more than its data's rounding."""
    term = recipe.first[function]
    size, rounding = abs(recipe.constant[term]), 0.0
    for entry in range(recipe.start[term], recipe.start[term + 1]):
        own = abs(recipe.weight[entry] * registers[recipe.register[entry], lane])
        size += own
        rounding += own * compiled_data_rounding(precisions[recipe.register[entry]])
    value = term_value(recipe, term, registers, lane)
    miss = abs(value) if recipe.operation[function] == FAR_FROM else value
    return not (miss == -np.inf or miss - rounding - CONSTANT_TOLERANCE * max(size, 1.0) <= 0)


@step
def _reduce(recipe: Recipe, function: int, registers: np.ndarray, lane: int) -> float:
    """A maximum or a norm, which is NaN if an argument is."""
    is_maximum = recipe.operation[function] == MAX
    result = -np.inf if is_maximum else 0.0
    for term in range(recipe.first[function], recipe.first[function + 1]):
        value = term_value(recipe, term, registers, lane)
        if math.isnan(value):
            return value
        result = max(result, value) if is_maximum else math.hypot(result, value)
    return result


@step
def _operand(recipe: Recipe, function: int, term: int, value: float, precisions: np.ndarray) -> float:
    """An argument of a `Rounded` function. In half precision, torch multiplies by a plain number in float32."""
    precision, own = precisions[recipe.num_given + function], _term_precision(recipe, term, precisions)
    if own == EXACT and precision in (HALF, BFLOAT) and recipe.operation[function] in (MUL, DIV):
        return round_to(value, SINGLE)
    return round_to(value, precision if own == EXACT else own)


@step
def compute(recipe: Recipe, registers: np.ndarray, precisions: np.ndarray, lane: int) -> None:
    """Fill in the functions' registers in one lane."""
    for function in range(len(recipe.operation)):
        operation, first, last = recipe.operation[function], recipe.first[function], recipe.first[function + 1] - 1
        if operation in (MAX, NORM):
            value = _reduce(recipe, function, registers, lane)
        elif operation >= FAR_ABOVE:
            value = 1.0 if _is_far(recipe, function, registers, precisions, lane) else 0.0
        else:
            a = term_value(recipe, first, registers, lane)
            b = term_value(recipe, last, registers, lane) if last > first else 0.0
            if recipe.is_rounded[function]:
                a = _operand(recipe, function, first, a, precisions)
                b = _operand(recipe, function, last, b, precisions)
            value = scalar_function(operation, a, b)
        if recipe.is_rounded[function]:
            value = round_to(value, precisions[recipe.num_given + function])
        registers[recipe.num_given + function, lane] = value
