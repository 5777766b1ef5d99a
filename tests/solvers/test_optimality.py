"""The test of the first-order conditions, on a program whose answer is known."""

import numpy as np
import pytest

from rulebound.programs.program import Instance
from rulebound.solvers.optimality import instance_error


@pytest.mark.parametrize(
    ("x", "dual", "is_optimal"),
    [([1, 0], 1, True), ([1, 0], 2, False), ([3, 3], 1, False), ([3, 3], np.nan, False), ([np.nan, 0], 1, False)],
)
def test_only_the_optimum_with_its_dual_passes(x, dual, is_optimal):
    """The least `x + 2y` with `x + y >= 1`, within `[0, 9]²`."""
    program = Instance(
        rows=np.array([0, 0]),
        columns=np.array([0, 1]),
        entries=np.ones(2),
        lower=np.array([0.0, 0.0, 1.0]),
        upper=np.array([9.0, 9.0, np.inf]),
        cost=np.array([1.0, 2.0]),
    )
    assert (instance_error(program, np.array(x, float), np.array([dual], float)) <= 1e-6) == is_optimal
