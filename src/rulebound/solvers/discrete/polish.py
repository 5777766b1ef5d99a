"""The best point of a `Problem` within given cells."""

import numpy as np
from scipy import sparse

from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.solvers.discrete.budget import Budget
from rulebound.solvers.discrete.problem import Outcome, Problem, Samples
from rulebound.solvers.discrete.quadratic import minimise, new_quadratic

# A variable outside the distance is drawn to a guess with this share of the others' weight, to make the dual smooth.
_PROXIMAL = 1e-4


class Polisher:
    """For squared distances, without slopes."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._rows = problem, np.flatnonzero(np.diff(problem.on_variables.indptr) + problem.row_varies)
        on_steps = problem.on_steps[self._rows]
        steps = np.unique(on_steps.indices)  # These join the variables, fixed.
        self._matrix = sparse.csr_array(sparse.hstack([problem.on_variables[self._rows], on_steps[:, steps]]))
        self._step_cell, self._step_owner = problem.step_cell[steps], problem.owner[problem.step_cell[steps]]
        weight, self._is_measured = problem.weight, problem.weight > 0
        proximal = _PROXIMAL * np.median(weight[self._is_measured])
        self._weight = np.r_[np.where(self._is_measured, weight, proximal), np.ones(len(steps))]
        self._spaces: Spares[Struct] = Spares()

    def solve(self, sample: Samples, cell: np.ndarray, guess: np.ndarray, cutoff: float, budget: Budget) -> Outcome:
        """The cells must obey the rows that are on steps alone. A whole number in a wide cell stays at its guess."""
        problem, size = self._problem, self._problem.size
        space = self._spaces.take(lambda: Struct(new_quadratic(self._matrix, self._weight)))
        qp = space.record
        qp.lower[:size], qp.upper[:size] = problem.boxes(sample, cell)
        is_wide = problem.integer & problem.is_linked
        qp.lower[:size][is_wide] = qp.upper[:size][is_wide] = guess[is_wide]
        qp.target[:size] = np.where(self._is_measured, sample.target, guess)
        qp.lower[size:] = qp.upper[size:] = qp.target[size:] = cell[self._step_owner] >= self._step_cell
        is_solved, work, count = minimise(space, sample.low[self._rows], sample.high[self._rows], cutoff)
        budget.work += work + 30_000
        found = Outcome()
        if is_solved:
            x, multipliers = qp.x[:size].copy(), np.zeros(len(sample.low))
            multipliers[self._rows[qp.source[:count]]] = qp.multiplier[:count]
            found = Outcome(x, cell, float(problem.costs(x, sample).sum()), multipliers=multipliers)
        self._spaces.give_back(space)
        return found
