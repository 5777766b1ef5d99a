"""Clarabel, an interior-point solver for convex quadratic programs with second-order, exponential and power cones."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import clarabel
import numpy as np
from scipy import sparse

from rulebound._runtime.threads import run_apart
from rulebound.errors import ModelError
from rulebound.programs.cones import EXPONENTIAL, SECOND_ORDER, Cone, settle
from rulebound.programs.program import NO_HESSIAN, Answer, Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN

_DEFAULTS = {"verbose": False, "max_threads": 1, "presolve_enable": False}
# Tighter than Clarabel's own, so that slacks and multipliers tell active bounds from inactive ones; and then its own.
# Short of a tolerance it ends "AlmostSolved" if it meets a reduced one, which by default is as loose as 1e-4.
_ACCURACIES = [
    {f"{kind}_{name}": size for kind, size in sizes.items() for name in ("gap_abs", "gap_rel", "feas")}
    for sizes in ({"tol": 1e-11, "reduced_tol": 1e-7}, {"tol": 1e-8, "reduced_tol": 1e-6})
]
_STATUSES = {"Solved": OPTIMAL, "AlmostSolved": OPTIMAL, "PrimalInfeasible": INFEASIBLE, "DualInfeasible": UNBOUNDED}
_TINY = 1e-16  # The least slack and the least stiffness, since both are divisors.
_BRIEF_SIZE = 600  # With no more rows and columns, even a dense program takes well under a second.


class Clarabel:
    """Clarabel for programs in which some rows stand for cones. It is set up afresh for each.

    Whatever the program says in such a row is ignored. If the cones are those of `Smooth.cones`, `is_smooth` makes a
    row's dual and stiffness those of `Σ s² / t − t <= 0`.
    """

    def __init__(
        self, cones: Sequence[Cone], options: Mapping[str, Any] | None = None, *, is_smooth: bool = False
    ) -> None:
        self._options, self._cones, self._is_smooth = dict(options or {}), cones, is_smooth
        self._rows = np.array([cone.row for cone in cones], int)
        self._members = np.concatenate([np.zeros(0, int), *(cone.members for cone in cones)])
        self._heads = np.cumsum([0, *(len(cone.members) for cone in cones)])[:-1].astype(int)
        self._check_options()

    def solve(self, program: Instance) -> Answer:
        (m, n), lower, upper, tips = program.shape, program.lower, program.upper, self._members[self._heads]
        plain = np.ones(n + m, bool)
        plain[tips] = plain[n + self._rows] = False
        equal = np.flatnonzero(plain & (lower == upper))
        below, above = (np.flatnonzero(plain & (lower < upper) & np.isfinite(bound)) for bound in (lower, upper))
        picked = np.concatenate([equal, below, above, self._members])
        signs = np.repeat([1.0, -1.0, 1.0, -1.0], [len(equal), len(below), len(above), len(self._members)])
        matrix = _signed_normals(program, picked, signs)
        right = np.concatenate([lower[equal], -lower[below], upper[above], np.zeros(len(self._members))])
        rows, columns, values = program.hessian or NO_HESSIAN
        hessian = sparse.triu(sparse.coo_matrix((values, (rows, columns)), (n, n)), format="csc")
        cones = [clarabel.ZeroConeT(len(equal)), clarabel.NonnegativeConeT(len(below) + len(above))]
        cones += map(_library_cone, self._cones)

        def run(cost: np.ndarray) -> Any:
            for accuracy in _ACCURACIES:
                data = hessian, cost, matrix, right, cones, self._settings(accuracy)
                solution = clarabel.DefaultSolver(*data).solve() if n + m <= _BRIEF_SIZE else _solve_interruptibly(data)
                if str(solution.status) in _STATUSES:
                    break
            return solution

        solution = run(program.cost)
        status = _STATUSES.get(str(solution.status), UNKNOWN)
        if status == UNBOUNDED and str(run(np.zeros(n)).status) == "PrimalInfeasible":
            status = INFEASIBLE  # A ray of descent proves nothing unless there is a point to start from.
        x, duals, stiffness = np.clip(solution.x, lower[:n], upper[:n]), np.zeros(n + m), np.zeros(n + m)
        if status == OPTIMAL:
            z, gaps, linear = np.array(solution.z), np.maximum(solution.s, _TINY), len(picked) - len(self._members)
            np.add.at(duals, picked[:linear], -(signs * z)[:linear])
            np.add.at(stiffness, picked[len(equal) : linear], (z / gaps)[len(equal) : linear])
            stiffness[equal] = np.inf
            if self._is_smooth:
                self._read_cones(x, z[linear:][self._heads] / 2, duals[n:], stiffness)
            else:
                settle(self._cones, x, np.bincount(self._members, z[linear:], n), duals[n:], stiffness)
        return Answer(status, x, duals[n:], np.maximum(stiffness, _TINY), f"Clarabel: {solution.status}")

    def _read_cones(self, x: np.ndarray, multipliers: np.ndarray, duals: np.ndarray, stiffness: np.ndarray) -> None:
        """On a cone's surface its row holds the point, and at its tip the bound `t >= 0` does."""
        tips, squares = self._members[self._heads], np.square(x[self._members])
        squares[self._heads] = 0
        inside = np.maximum(1 - np.add.reduceat(squares, self._heads) / np.square(x[tips]), _TINY)
        duals[self._rows] = -multipliers
        stiffness[len(x) + self._rows] = multipliers / (inside * x[tips])
        stiffness[tips] = multipliers * inside / x[tips]

    def _check_options(self) -> None:
        settings, one = self._settings({}), sparse.csc_matrix(np.ones((1, 1)))
        try:
            clarabel.DefaultSolver(one, np.zeros(1), one, np.ones(1), [clarabel.NonnegativeConeT(1)], settings)
        except Exception as error:  # Clarabel has no class of its own for this.
            raise ModelError(f"Clarabel refuses the options {self._options} ({error}); check solver_options") from None

    def _settings(self, accuracy: Mapping[str, float]) -> Any:
        settings = clarabel.DefaultSettings()
        for name, value in {**_DEFAULTS, **accuracy, **self._options}.items():
            try:
                setattr(settings, name, value)
            except (AttributeError, TypeError, ValueError, OverflowError):
                raise ModelError(f"Clarabel has no option {name}={value!r}; check solver_options") from None
        return settings


def _signed_normals(program: Instance, picked: np.ndarray, signs: np.ndarray) -> sparse.csc_matrix:
    """A row for each of the `picked` variables and rows, times its sign. Clarabel has no bounds."""
    m, n = program.shape
    places = np.append(np.arange(n), n + program.rows), np.append(np.arange(n), program.columns)
    stacked = sparse.csr_matrix((np.append(np.ones(n), program.entries), places), (n + m, n))[picked]
    stacked.data *= np.repeat(signs, np.diff(stacked.indptr))
    return stacked.tocsc()


def _library_cone(cone: Cone) -> Any:
    if cone.kind == SECOND_ORDER:
        return clarabel.SecondOrderConeT(len(cone.members))
    return clarabel.ExponentialConeT() if cone.kind == EXPONENTIAL else clarabel.PowerConeT(cone.power)


def _solve_interruptibly(data: tuple[Any, ...]) -> Any:
    stopped = threading.Event()

    def solve() -> Any:
        solver = clarabel.DefaultSolver(*data)
        solver.set_termination_callback(lambda info: stopped.is_set())
        return solver.solve()

    return run_apart(solve, stopped.set)
