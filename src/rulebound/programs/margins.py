"""The margin by which a strict comparison holds, for projections and stages alike: `a < b` is `a <= b − margin`."""

from typing import Any

import numpy as np

from rulebound._runtime.jit import step

# Of a row's variables, each taken at its size: ten times the tolerance within which a row counts as holding.
ACCURACY = 1e-9
# Of a row's terms at the answer. Rounding moves each by half a spacing, and a sum in that dtype by a few more.
DOUBLE_ROUNDING = 16 * float(np.finfo(np.float64).eps)
SINGLE_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def strict_margin(reach: Any, terms: Any, rounding: float, accuracy: float) -> Any:
    """The least margin that survives a solver's error and the rounding of its answer. Takes numbers, arrays or terms.

    Args:
        reach: `Σ |a_j| · size_j`, where a size is a variable's scale or range, and never its distance from zero.
        terms: `|b| + Σ |a_j · y_j|` at the answer, or an estimate. Only this part grows with an offset.
        rounding: `DOUBLE_ROUNDING` or `SINGLE_ROUNDING`, by the dtype in which the answer is returned.
        accuracy: `ACCURACY`, or more for a solver that holds rows less closely.
    """
    return accuracy * reach + rounding * terms


compiled_strict_margin = step(strict_margin)
