"""Why a linear program has no solution: bounds that conflict, or a direction in which the cost falls for ever."""

import numpy as np
from scipy import sparse

from rulebound.programs.conflicts import shrink
from rulebound.programs.program import NO_HESSIAN, Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.solvers.libraries.highs import Highs

_SEARCH_BUDGET = 5_000_000  # Solves times nonzeros: a few seconds. Past it, the conflict found so far will do.
_TRIAL_NODES = 1000  # Without their bounds, whole numbers can keep a search going for ever.
_SMALL = 1e-7  # Of a direction's largest entry: a smaller one is within HiGHS's tolerance of zero.
_TINY = 1e-300  # In place of the size of an empty row.
_FLAT = 1e-13  # Of a row of the Hessian. HiGHS's own tolerance would let a slight curvature pass.


def conflict(program: Instance, kept: int = 0) -> np.ndarray:
    """`[2, n + m]`: lower and upper bounds that cannot hold together, though any fewer of them can.

    The bounds of the first `kept` variables always hold, and are not listed. Integers are respected.
    """
    highs, n = Highs({"mip_max_nodes": _TRIAL_NODES}), len(program.cost)
    bounds = np.stack([program.lower, program.upper])
    budget = _SEARCH_BUDGET // (len(program.entries) + 100)

    def flags(places: list[int]) -> np.ndarray:
        chosen = np.zeros(bounds.shape, bool)
        chosen.T.flat[places] = True
        return chosen

    def is_conflict(places: list[int]) -> bool:
        lower, upper = np.where(flags([*range(2 * kept), *places]), bounds, [[-np.inf], [np.inf]])
        return highs.solve(program._replace(lower=lower, upper=upper, cost=np.zeros(n))).status == INFEASIBLE

    # Bounds on variables are tried last, so that where there is a choice they explain more than rows do.
    order = [*range(len(program.lower) - 1, n - 1, -1), *range(kept, n)]
    places = [2 * j + side for j in order for side in (0, 1) if np.isfinite(bounds[side, j])]
    return flags(shrink(places, is_conflict, trials=budget))


def descent_direction(program: Instance) -> np.ndarray:
    """`[n]`: a direction with few nonzeros that no bound stops and along which the cost falls, or zeros.

    A quadratic cost does not curve along it.
    """
    m, n = program.shape
    lower, upper = (np.where(np.isinf(bound), bound, 0.0) for bound in (program.lower, program.upper))
    first, second, values = program.hessian or NO_HESSIAN
    hessian = sparse.csr_array((values, (first, second)), (n, n))
    flat = sparse.coo_array(sparse.diags_array(1 / np.maximum(abs(hessian).sum(axis=1), _TINY)) @ hessian)
    priced = np.flatnonzero(program.cost * (lower[:n] < upper[:n]))
    if not len(priced):
        return np.zeros(n)
    falling = Instance(  # The program's rows, one that makes the cost fall, and those of the Hessian.
        rows=np.concatenate([program.rows, np.full(len(priced), m), m + 1 + flat.row]),
        columns=np.concatenate([program.columns, priced, flat.col]),
        entries=np.concatenate([program.entries, program.cost[priced] / np.abs(program.cost[priced]).max(), flat.data]),
        lower=np.concatenate([lower, [-1.0], np.zeros(n)]),
        upper=np.concatenate([upper, [-1.0], np.zeros(n)]),
        cost=np.where(lower[:n] == 0, 1.0, np.where(upper[:n] == 0, -1.0, 0.0)),
    )
    answer = Highs().solve(falling)
    largest = np.abs(answer.x).max()
    is_ray = answer.status == OPTIMAL and np.abs(flat @ answer.x).max() <= _FLAT * largest
    return np.where(is_ray & (np.abs(answer.x) > _SMALL * largest), answer.x, 0.0)
