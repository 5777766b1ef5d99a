"""What a stored model must be like before anything is built from it. No field can hold code."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import MAX_DEPTH
from rulebound.modeling.terms import FUNCTIONS

MAX_SYMBOLS = 3_000_000  # Outputs, variables and parameters together.
_ARITY = {"mul": 2, "div": 2, "pow": 2, "max": None, "norm": None}  # The other functions take one argument.
_STEPS = ("add", "sub", "mul", "div")


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """A field that is missing, or of the wrong kind, is damage too."""
    try:
        yield
    except ModelError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise _damage(f"it does not have the fields of a model ({type(error).__name__}: {error})") from None


def _damage(what: str) -> ModelError:
    return ModelError(f"this stored model is damaged: {what}. Save it again from the program that made it.")


def _require(is_true: Any, what: str) -> None:
    if not is_true:
        raise _damage(what)


def _are_places(numbers: Sequence[Any], count: int) -> bool:
    return all([type(number) is int and 0 <= number < count for number in numbers])


def validate(plain: Mapping[str, Any]) -> None:
    """Call it while `reading`."""
    names = [*plain["names"], *plain["constraints"], *plain["rules"], *plain["soft"], plain["owner"]]
    _require(plain["names"] and all(type(name) is str for name in names), "its names are not all text")
    num_columns = len(plain["names"]) + _count(plain["variables"])
    num_symbols = num_columns + _count(plain["parameters"])
    _require(num_symbols <= MAX_SYMBOLS, f"it has more than {MAX_SYMBOLS:,} outputs, variables and parameters")
    scale, whole, lower, upper = (np.array(plain[field], float) for field in ("scale", "integer", "lower", "upper"))
    _require(scale.shape == whole.shape == lower.shape == upper.shape == (num_columns,), "its lists differ in length")
    _require(((scale > 0) & (scale < np.inf)).all(), "a scale is not positive and finite")
    _require(((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all(), "some bounds leave no value")
    _require(_are_places([column for column, _ in plain["starts"]], num_columns), "a start is for no column")
    num_terms = _count_terms(plain["records"], num_symbols)
    _require(plain["objective"] is None or _are_places([plain["objective"]], num_terms), "its objective is missing")
    for formula in (*plain["constraints"].values(), *plain["rules"].values()):
        _count_rows(formula, num_terms)
    for formula, prices in plain["soft"].values():
        is_price = (np.array(prices, float) >= 0) & np.isfinite(prices)
        _require(is_price.all() and is_price.size <= _count_rows(formula, num_terms), "a price is wrong")


def _count(shapes: Mapping[str, Sequence[int]]) -> int:
    _require(all(type(size) is int and size > 0 for shape in shapes.values() for size in shape), "a shape is wrong")
    return sum(map(math.prod, shapes.values()))


def _count_terms(records: Sequence[Sequence[Any]], num_atoms: int) -> int:
    num_terms = 0
    for place, record in enumerate(records):
        if record[0] == "apply":
            is_right = _is_function(record, num_terms)
            num_atoms += 1
        else:
            is_right = _is_term(record, num_atoms, num_terms)
            num_terms += 1
        if not is_right:
            raise _damage(f"record {place} is no term or function of earlier ones")
    return num_terms


def _is_function(record: Sequence[Any], num_terms: int) -> bool:
    _, op, args = record[:3]
    if op not in FUNCTIONS or not args:
        return False
    return _ARITY.get(op, 1) in (None, len(args)) and _are_places(args, num_terms)


def _is_term(record: Sequence[Any], num_atoms: int, num_terms: int) -> bool:
    if record[0] not in ("term", "data"):
        return False
    kind, constant, atoms, weights = record[:4]
    if not _are_places(atoms, num_atoms) or len(set(atoms)) != len(weights):
        return False
    if not all([type(number) is float and not math.isnan(number) for number in (constant, *weights)]):
        return False
    if kind == "term":
        return True
    last_step, depth = record[4:6]
    return type(depth) is int and (not last_step or (last_step[0] in _STEPS and _are_places(last_step[1:], num_terms)))


def _count_rows(formula: Sequence[Any], num_terms: int, depth: int = 0) -> int:
    if formula[0] == "at_least":
        _require(type(formula[1]) is int and depth <= MAX_DEPTH, "a rule is nested too deeply, or has no count")
        return sum(_count_rows(child, num_terms, depth + 1) for child in formula[2])
    is_row = formula[0] in ("row", "negated") and formula[2] in ("<=", "<", "==")
    _require(is_row and _are_places(formula[1:2], num_terms), "a row is not a comparison of a term")
    return 1
