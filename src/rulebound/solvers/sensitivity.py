"""How a vertex of a linear program responds to its bounds."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rulebound.programs.program import Instance


def pull_back_to_bounds(program: Instance, basic: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
    """The gradient `[n + m]` of `cotangent · x` in a shift of both bounds of each variable and row.

    `basic` `[n + m]` marks the basis. The other variables and rows rest on bounds, and together they fix `x`.
    """
    m, n = program.shape
    free, active, forces = basic[:n], ~basic[n:], np.zeros(m)
    if free.any():
        inside = free[program.columns] & active[program.rows]
        places = (free.cumsum() - 1)[program.columns[inside]], (active.cumsum() - 1)[program.rows[inside]]
        transposed = sparse.csc_array((program.entries[inside], places), (free.sum(), active.sum()))
        forces[active] = splu(transposed, relax=1, panel_size=1).solve(cotangent[free])  # Nearly triangular.
    return np.concatenate([cotangent - np.bincount(program.columns, program.entries * forces[program.rows], n), forces])
