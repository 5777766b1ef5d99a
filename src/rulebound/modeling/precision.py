"""The dtypes that data come in, as small codes for kernels. Of two codes, `a | b` is that of their sum in torch."""

import math
from typing import Any

import numpy as np

from rulebound._runtime.jit import step

# `EXACT` is for Python's numbers and for integers, which take the precision of whatever they meet.
EXACT, HALF, BFLOAT, SINGLE, DOUBLE = 0, 1, 2, 3, 7

UNIFORM = [np.full(1, code, np.int8) for code in range(DOUBLE + 1)]  # One code for all symbols, as an array.

_CODES = {"float16": HALF, "bfloat16": BFLOAT, "float32": SINGLE, "float64": DOUBLE}
_known: dict[Any, int] = {}


def precision_of(value: Any) -> int:
    """The code of an array, a tensor or a number."""
    dtype = getattr(value, "dtype", None)
    if dtype not in _known:
        _known[dtype] = _CODES.get(str(dtype).removeprefix("torch."), EXACT)
    return _known[dtype]


def data_rounding(precision: int) -> float:
    """How far a number may be from the one that was meant, as a share of itself.

    Float32 data carry a few roundings, as the entries of a softmax do. Half precision is computed in float32, and
    rounded once.
    """
    if precision == SINGLE:
        return 4 * 2.0**-23
    if precision == HALF:
        return 2.0**-10
    return 2.0**-7 if precision == BFLOAT else 0.0


compiled_data_rounding = step(data_rounding)


@step
def round_to(value: float, precision: int) -> float:
    """The nearest number of that precision."""
    if precision in (EXACT, DOUBLE):
        return value
    single = np.float64(np.float32(value))
    if precision == SINGLE or not math.isfinite(single):
        return single
    digits, least_exponent, largest = (11, -13, 65504.0) if precision == HALF else (8, -125, 2.0**128 - 2.0**120)
    spacing = math.ldexp(1.0, max(math.frexp(single)[1], least_exponent) - digits)
    rounded = np.rint(single / spacing) * spacing
    return rounded if abs(rounded) <= largest else rounded * np.inf
