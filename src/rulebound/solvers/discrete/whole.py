"""Solve a mixed-integer linear program by the first method that suits it: a flow, our branch and bound, or HiGHS."""

import functools
import math
from typing import Any

import numpy as np

from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL
from rulebound.solvers.discrete import tree
from rulebound.solvers.discrete.budget import PROOF_GAP, Budget
from rulebound.solvers.discrete.linear import LinearForm, LinearSamples
from rulebound.solvers.discrete.networks import NetworkForm
from rulebound.solvers.discrete.problem import Outcome, Problem
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.simplex.basis import make_lp

_MOST_DENSE_ROWS = 1200  # Beyond this a sparse factorisation wins.
_SLICE = 2e6  # Work between two looks at the clock.
_HEAD_START = 6e6, 2000  # What HiGHS needs to set up a search, and for each entry. The tree always gets that much,
_PATIENCE = 3e8  # and goes on as long as it looks set to finish within this.
_ROUND_OFF = 2e-9, 1e-13  # Of a typical column's cost, and of the constant: a gap this small is none.
_NEARLY_WHOLE = 1e-9
_TIME_SHARE = 0.9  # HiGHS looks at its clock only now and then.
_LEAST_LIBRARY_SECONDS = 4e-3
_LONGER_FOR_A_POINT = 3  # Under the default limit, a sample with no point gets this many times the work.


class WholeSolver:
    """Its outcomes are in the `LinearForm`'s columns and costs, and have no cells."""

    def __init__(self, problem: Problem) -> None:
        self.form = form = LinearForm(problem)
        self._is_binary = not problem.is_linked.any()
        self.network = None
        if self._is_binary and form.matrix.shape[1]:
            self.network = NetworkForm.of(form.matrix, bool(np.isinf(problem.low).all()))
        self._trees: Spares[Struct] = Spares()

    def solve(self, sample: LinearSamples, budget: Budget) -> Outcome:
        """An infinite bound, which says that there is no point, rests on two different searches."""
        sizes = np.abs(sample.cost[sample.cost != 0])
        unit = 2.0 ** round(math.log2(max(np.median(sizes), 1e-9 * sizes.max()))) if len(sizes) else 1.0
        is_whole = self._is_binary and (sample.cost == np.rint(sample.cost)).all()
        sample, found = sample._replace(cost=sample.cost / unit, offset=sample.offset / unit), Outcome()
        (m, n), matrix = self.form.matrix.shape, self.form.matrix
        if (sample.lower > sample.upper).any():
            return Outcome(bound=np.inf)
        if 0 < m <= _MOST_DENSE_ROWS and np.isfinite([sample.lower[:n], sample.upper[:n]]).all():
            found = self._branch(sample, budget, float(is_whole) / unit, _HEAD_START[0] + _HEAD_START[1] * matrix.nnz)
        elif n:
            found = self._relax(sample, budget)
        is_refuted = found.bound == np.inf
        if is_refuted or not (budget.is_content(found.cost, found.bound) or budget.is_spent):
            found = self._ask_library(sample, budget, Outcome() if is_refuted else found, is_refuted)
        if found.cost - found.bound <= _ROUND_OFF[0] + _ROUND_OFF[1] * abs(sample.offset):
            found = found._replace(bound=found.cost)
        return found._replace(cost=found.cost * unit, bound=found.bound * unit)

    def _branch(self, sample: LinearSamples, budget: Budget, grain: float, head_start: float) -> Outcome:
        def make() -> Struct:
            return Struct(tree.new_tree(make_lp(self.form.instance(sample)), self.form.integer))

        space, limits, work = self._trees.take(make), budget.limits, 0.0
        gap = max(limits.gap, 0.1 * PROOF_GAP)
        tree.begin(space, sample.cost, *self.form.boxed(sample), float(sample.offset), gap * (1 - 1e-9), grain)
        while True:
            piece = min(_SLICE, 5e7 * limits.seconds)
            status, cost, bound, explored, work, nodes = tree.search(space, work + piece, float(limits.nodes))
            is_hopeless = work > head_start and work > (explored + 1e-9) * _PATIENCE
            is_hopeless &= budget.seconds_left > 5e-9 * head_start or (cost == np.inf and nodes > 0)
            if status != tree.PAUSED or is_hopeless or nodes >= limits.nodes or budget.is_spent:
                break
        budget.work += np.inf if nodes >= limits.nodes and cost < np.inf else work
        z = space.record.best.copy() if cost < np.inf else None
        self._trees.give_back(space)
        return Outcome(z, None, cost, cost if cost - bound < grain else bound)

    def _relax(self, sample: LinearSamples, budget: Budget) -> Outcome:
        """The relaxation is often whole, and then far quicker than HiGHS's search, above all without presolve."""
        instance = self.form.instance(sample)._replace(integer=None)
        status, z, bound = self._library.search(instance, float(sample.offset), None, self._limits(budget, "off"))
        is_whole = status == OPTIMAL and (np.abs(z - np.rint(z))[self.form.integer] <= _NEARLY_WHOLE).all()
        return (self._completed(sample, z) if is_whole else Outcome()).merged(Outcome(bound=bound))

    def _ask_library(self, sample: LinearSamples, budget: Budget, found: Outcome, is_refuted: bool) -> Outcome:
        """`is_refuted` says that one search has found no point to exist."""
        for presolve in ("choose", "off"):
            if budget.seconds_left < _LEAST_LIBRARY_SECONDS:
                break
            options = self._limits(budget, presolve, _LONGER_FOR_A_POINT if is_refuted else 1)
            status, z, bound = self._library.search(self.form.instance(sample), float(sample.offset), found.x, options)
            if status > INFEASIBLE and found.x is None and budget.limits.work < np.inf and not is_refuted:
                options = self._limits(budget, presolve, _LONGER_FOR_A_POINT) | {"mip_max_improving_sols": 1}
                status, z, _ = self._library.search(self.form.instance(sample), float(sample.offset), None, options)
            if status <= FEASIBLE:
                return found.merged(self._completed(sample, z)).merged(Outcome(bound=bound))
            if status != INFEASIBLE or found.x is not None:
                return found.merged(Outcome(bound=bound if bound < np.inf else -np.inf))
            if is_refuted:
                return Outcome(bound=np.inf)
            is_refuted = True
        return found

    def _completed(self, sample: LinearSamples, z: np.ndarray) -> Outcome:
        """Make the whole numbers exact, and fit the other columns to them."""
        whole, n = self.form.integer, len(z)
        z = np.where(whole, np.rint(z), z)
        if not whole.all():
            lower, upper = sample.lower.copy(), sample.upper.copy()
            lower[:n][whole] = upper[:n][whole] = z[whole]
            fixed = self.form.instance(sample._replace(lower=lower, upper=upper))._replace(integer=None)
            status, z, _ = self._library.search(fixed, 0.0, None, {"primal_feasibility_tolerance": 1e-10})
            if status != OPTIMAL:
                return Outcome()
        return Outcome(z, None, float(sample.offset + sample.cost @ z))

    @staticmethod
    def _limits(budget: Budget, presolve: str, stretch: float = 1.0) -> dict[str, Any]:
        """HiGHS counts no work, so what is left of that becomes a time."""
        seconds = min(_TIME_SHARE * budget.seconds_left, 1e-9 * stretch * budget.limits.work)
        return {
            "presolve": presolve,
            "time_limit": max(seconds, 0.0),
            "mip_rel_gap": max(budget.limits.gap * (1 - 1e-6), 0.1 * PROOF_GAP),
            "mip_max_nodes": int(min(budget.limits.nodes, 2**31 - 1)),
        }

    @functools.cached_property
    def _library(self) -> Highs:
        return Highs({"mip_feasibility_tolerance": 1e-6} if self._is_binary else None)
