"""PIQP, an interior-point solver for sparse convex quadratic programs."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import piqp
from scipy import sparse

from rulebound.errors import ModelError
from rulebound.programs.program import NO_HESSIAN, Answer, Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.libraries.certificates import descent_direction
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.libraries.workers import Spread, is_worker

# Tighter than PIQP's own, so that slacks and multipliers tell active bounds from inactive ones.
_DEFAULTS = {"eps_abs": 1e-9, "eps_rel": 1e-11, "eps_duality_gap_abs": 1e-10, "eps_duality_gap_rel": 1e-12}
_BRIEF_SIZE = 600  # With no more rows and columns, even a dense program takes well under a second.
_HUGE_SIZE = 200_000  # With more entries, rows and columns, one iteration may take a second.
_SLOW_ITERATION = 0.05  # Seconds to set up and take one. A solve takes about ten times as long.


class Piqp:
    """PIQP for programs that share the sparsity pattern, and the equalities, of `example`.

    Every solve sets the solver up afresh, so none depends on an earlier one. Its proofs of infeasibility are
    heuristic, so HiGHS has the last word on whether a program that it does not solve is infeasible or unbounded.

    PIQP holds the GIL and cannot be stopped, so a program that takes long is solved in a worker, which Ctrl-C can end.
    """

    def __init__(self, example: Instance, options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(options or {})
        m, n = example.shape
        self._equal = equal = example.lower == example.upper
        self._loose = ~equal  # A row without bounds in `example` may have some in another sample.
        self._loose[:n] = False
        # Row j of `numbered` is variable or row j. It holds places in [1, entries], counted from 1.
        places = np.concatenate([np.ones(n), 2 + np.arange(len(example.entries))])
        where = np.concatenate([np.arange(n), n + example.rows]), np.concatenate([np.arange(n), example.columns])
        numbered = sparse.csr_matrix((places, where), (n + m, n))
        self._patterns = [sparse.csc_matrix(numbered[np.flatnonzero(kind)]) for kind in (equal, self._loose)]
        self._solver({})  # Raises now if an option is unknown.
        self._spread = Spread(self, 0.0) if self._is_slow(example) else None

    def _is_slow(self, example: Instance) -> bool:
        if len(example.lower) <= _BRIEF_SIZE:
            return False
        if len(example.lower) + len(example.entries) > _HUGE_SIZE:
            return True
        start, solver = time.perf_counter(), self._solver({})
        solver.settings.max_iter, solver.settings.verbose = 1, False
        solver.setup(*self._data(example))
        solver.solve()
        return time.perf_counter() - start > _SLOW_ITERATION

    def _data(self, program: Instance) -> tuple[Any, ...]:
        """The arguments of PIQP's `setup`."""
        n, equal, loose = len(program.cost), self._equal, self._loose
        entries = np.concatenate([[0.0, 1.0], program.entries])
        equalities, inequalities = (
            sparse.csc_matrix((entries[part.data.astype(int)], part.indices, part.indptr), part.shape)
            for part in self._patterns
        )
        is_absent = (np.isinf(program.lower) & np.isinf(program.upper))[loose]
        inequalities.data[is_absent[inequalities.indices]] = 0.0  # It becomes 0 <= 1, which PIQP takes in silence.
        rows, columns, values = program.hessian or NO_HESSIAN
        hessian = sparse.csc_matrix((values, (rows, columns)), (n, n))
        bounds = np.where(equal[:n], -np.inf, program.lower[:n]), np.where(equal[:n], np.inf, program.upper[:n])
        return (
            *(hessian, program.cost, equalities, program.lower[equal]),
            *(inequalities, program.lower[loose], np.where(is_absent, 1.0, program.upper[loose]), *bounds),
        )

    def solve(self, program: Instance) -> Answer:
        if self._spread and not is_worker():
            return self._spread.solve_apart(program)
        n, equal, loose, data = len(program.cost), self._equal, self._loose, self._data(program)
        for accuracy in (_DEFAULTS, {}):  # Where the tight tolerances are out of reach, PIQP's own still hold.
            solver = self._solver(accuracy)
            solver.setup(*data)
            outcome = solver.solve()
            if outcome == piqp.PIQP_INVALID_SETTINGS:
                raise ModelError(f"PIQP refuses the options {self._options}; check solver_options")
            if outcome == piqp.PIQP_SOLVED:
                break
        result = solver.result
        duals, stiffness = np.zeros(len(equal)), np.zeros(len(equal))
        duals[equal], duals[loose] = -result.y, result.z_l - result.z_u
        if outcome == piqp.PIQP_SOLVED:
            stiffness[:n] = result.z_bl / result.s_bl + result.z_bu / result.s_bu
            stiffness[loose] = result.z_l / result.s_l + result.z_u / result.s_u
            stiffness[equal] = np.inf
        x = np.clip(result.x, program.lower[:n], program.upper[:n])
        status = OPTIMAL if outcome == piqp.PIQP_SOLVED else _why_unsolved(program)
        return Answer(status, x, duals[n:], stiffness, f"PIQP: {outcome.name}")

    def _solver(self, accuracy: Mapping[str, float]) -> Any:
        solver = piqp.SparseSolver()
        for name, value in {**accuracy, **self._options}.items():
            try:
                setattr(solver.settings, name, value)
            except (AttributeError, TypeError):
                raise ModelError(f"PIQP has no option {name}={value!r}; check solver_options") from None
        return solver


def _why_unsolved(program: Instance) -> int:
    if Highs().solve(program._replace(cost=np.zeros_like(program.cost))).status == INFEASIBLE:
        return INFEASIBLE
    return UNBOUNDED if descent_direction(program).any() else UNKNOWN
