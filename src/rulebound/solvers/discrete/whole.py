"""Solve a mixed-integer linear program by the first method that suits it: a flow, our branch and bound, or HiGHS."""

import functools
import itertools
from typing import Any

import numpy as np

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL
from rulebound.solvers.discrete import tree
from rulebound.solvers.discrete.budget import PROOF_GAP, Budget, Limits
from rulebound.solvers.discrete.linear import LinearForm, LinearSamples
from rulebound.solvers.discrete.networks import NetworkForm
from rulebound.solvers.discrete.outliers import regret, without_outliers
from rulebound.solvers.discrete.problem import Outcome, Problem
from rulebound.solvers.discrete.rounding import find_point, new_dive
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.simplex.basis import make_lp

_MOST_DENSE_ROWS = 1200  # Beyond this a sparse factorisation wins.
_MOST_QUICK_ROWS = 400
_SLICE, _SLICES_A_SECOND = 2e6, 5e7  # Work between two looks at the clock, and at most for each second allowed.
_HEAD_START = 1.5e7  # The tree gets this much work, about what HiGHS takes at the least,
_ROOT_SHARES, _LONGEST_ROOT = 60, 3e7  # and so many times that of its root, which HiGHS would solve again and again.
_PATIENCE = 2e9  # After that it goes on while it looks set to finish within this.
_LIBRARY_SECONDS = 0.1  # With less time left, HiGHS is unlikely to better a point.
_DIVE_WORK, _DIVE_WORK_A_SECOND = 1e6, 1e7  # Entries visited.
_TREE_GAP = 0.1 * PROOF_GAP
_NEGLIGIBLE = 1e-9  # Of the largest cost: a smaller one has no say in the unit of costs.
# Of a typical column's cost, and of the constant: a gap this small is none.
_COST_ROUND_OFF, _OFFSET_ROUND_OFF = 2e-9, 1e-13
_NEARLY_WHOLE = 1e-9
_TIME_SHARE = 0.9  # The rest is for HiGHS to notice its limit, and for completing its point.
_LEAST_LIBRARY_SECONDS = 4e-3
_LONGER_FOR_A_POINT = 2  # Under the default limit, a sample with no point gets this many times the work.


class WholeSolver:
    """Its outcomes are in the `LinearForm`'s columns and costs, and have no cells."""

    def __init__(self, problem: Problem) -> None:
        self.form = form = LinearForm(problem)
        self._is_binary = not problem.is_linked.any()
        self._network = None
        if self._is_binary and form.matrix.shape[1]:
            self._network = NetworkForm.of(form.matrix, bool(np.isinf(problem.low).all()))
        self.is_network = self._network is not None
        self.is_quick = self.is_network or 0 < form.matrix.shape[0] <= min(_MOST_QUICK_ROWS, _MOST_DENSE_ROWS)
        self._trees, self._dives = Spares[Struct](), Spares[Struct]()

    def solve_quickly(self, samples: LinearSamples, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
        """The optima `[B, n]` that a flow or a small tree gives, and which samples have them."""
        z, is_solved = self._solve_quickly_once(samples, limits)
        z[~is_solved] = 0.0
        which, finer = without_outliers(samples, z, self.form.integer)
        if len(kept := np.flatnonzero(is_solved[which])):
            z[which[kept]], is_solved[which[kept]] = self.solve_quickly(finer.some(kept), limits)
        return z, is_solved

    def solve(self, samples: LinearSamples, budget: Budget) -> Outcome:
        """For a batch of one. An infinite bound, which says that there is no point, rests on two different searches."""
        found = self._solve_once(samples, budget)
        if found.x is None:
            return found
        which, finer = without_outliers(samples, found.x[None], self.form.integer)
        if not len(which):
            return found
        floor = found.cost - float(regret(samples, found.x[None])[0])
        other = self.solve(finer, budget)
        is_better = other.x is not None and other.cost < regret(finer, found.x[None])[0]
        x, cost = (other.x, floor + other.cost) if is_better else (found.x, found.cost)
        return Outcome(x, None, cost, min(floor + max(other.bound, 0.0), cost))

    def _solve_quickly_once(self, samples: LinearSamples, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
        if self._network is not None:
            return self._network.solve(samples.cost, *self.form.boxed(samples))
        (points, reports), work = self._results(samples), min(_SLICE, _SLICES_A_SECOND * limits.seconds)
        batch = self._for_tree(samples, *self._scaled(samples))
        is_boxed = (np.isfinite(batch.upper - batch.lower) & (batch.lower <= batch.upper)).all(axis=1)
        if not is_boxed.all():
            return points, np.zeros(len(points), bool)

        def call(space: Struct, some: slice) -> None:
            own, bounds = tree.TreeBatch(*(field[some] for field in batch)), (_TREE_GAP, work, float(limits.nodes))
            tree.search(space, own, bounds, True, points[some], reports[some])

        run_batch(call, len(points), self._trees, self._new_tree, seconds=2e-7 * self.form.matrix.nnz)
        return points, (reports["status"] == tree.FINISHED) & (reports["cost"] < np.inf)

    def _solve_once(self, samples: LinearSamples, budget: Budget) -> Outcome:
        (scaled, units), (m, n) = self._scaled(samples), self.form.matrix.shape
        sample, unit = scaled.at(0), float(units[0])
        if (sample.lower > sample.upper).any():
            return Outcome(bound=np.inf)
        # Under a limit of work, rounding can wait until all else has failed. Under one of time, none may be left then.
        rounded = self._round(sample, budget) if budget.limits.work == np.inf else Outcome()
        found = Outcome()
        if 0 < m <= _MOST_DENSE_ROWS and np.isfinite([sample.lower[:n], sample.upper[:n]]).all():
            found = self._branch(self._for_tree(samples, scaled, units), budget)
        elif n:
            found = self._relax(sample, budget)
        is_refuted = found.bound == np.inf
        if is_refuted or not (budget.is_content(found.cost, found.bound) or budget.is_spent):
            found = self._ask_library(sample, budget, Outcome() if is_refuted else found, is_refuted)
        if found.x is None and budget.limits.work < np.inf and found.bound < np.inf:
            rounded = self._round(sample, budget)
        is_contradicted = found.bound == np.inf and rounded.x is not None  # A point outweighs a claim of none.
        found = rounded if is_contradicted else found.merged(rounded)
        if found.cost - found.bound <= _COST_ROUND_OFF + _OFFSET_ROUND_OFF * abs(sample.offset):
            found = found._replace(bound=found.cost)
        return found._replace(cost=found.cost * unit, bound=found.bound * unit)

    @staticmethod
    def _scaled(samples: LinearSamples) -> tuple[LinearSamples, np.ndarray]:
        """The samples with a typical cost near one, and the units `[B]` of that: a geometric mean."""
        sizes = np.abs(samples.cost)
        counts = sizes > _NEGLIGIBLE * sizes.max(axis=1, keepdims=True, initial=0.0)
        units = np.exp2((np.frexp(sizes)[1] * counts).sum(axis=1) // counts.sum(axis=1).clip(1))
        return samples._replace(cost=samples.cost / units[:, None], offset=samples.offset / units), units

    def _for_tree(self, samples: LinearSamples, scaled: LinearSamples, units: np.ndarray) -> tree.TreeBatch:
        """Where the columns are binary and their costs whole, two points' costs differ by a whole number."""
        grain = np.zeros(len(samples.cost))
        if self._is_binary:
            is_whole = (samples.cost == np.rint(samples.cost)).all(axis=1)
            grain[is_whole] = 1 / units[is_whole]
        return tree.TreeBatch(scaled.cost, *self.form.boxed(scaled), scaled.offset, grain)

    @staticmethod
    def _results(samples: LinearSamples | tree.TreeBatch) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(samples.cost.shape), np.zeros(len(samples.cost), tree.REPORT)

    def _new_tree(self) -> Struct:
        nothing = np.zeros(sum(self.form.matrix.shape))
        empty = LinearSamples(nothing[: len(self.form.integer)], nothing, nothing, nothing, nothing)
        return Struct(tree.new_tree(make_lp(self.form.instance(empty)), self.form.integer))

    def _round(self, sample: LinearSamples, budget: Budget) -> Outcome:
        """A point for a limit to fall back on. Columns go by how much they care, or else the cheapest try to be 1."""
        cost = sample.cost
        if not (self._is_binary and len(cost)):
            return Outcome()
        space, found = self._dives.take(lambda: Struct(new_dive(self.form.matrix))), Outcome()
        work = int(min(_DIVE_WORK, _DIVE_WORK_A_SECOND * budget.limits.seconds))
        for order, wish in ((np.argsort(-np.abs(cost)), cost < 0), (np.argsort(cost), cost < np.inf)):
            if find_point(space, cost, sample.lower, sample.upper, order, wish.astype(np.int64), work):
                z = space.record.value.astype(float)
                found = found.merged(Outcome(z, None, float(sample.offset + cost @ z)))
        self._dives.give_back(space)
        return found

    def _branch(self, batch: tree.TreeBatch, budget: Budget) -> Outcome:
        """Search for as long as that looks quicker than HiGHS."""
        space, limits, (points, reports) = self._trees.take(self._new_tree), budget.limits, self._results(batch)
        gap, piece = max(limits.gap * (1 - 1e-9), _TREE_GAP), min(_SLICE, _SLICES_A_SECOND * limits.seconds)
        work = root_work = furthest = 0.0
        for count in itertools.count():
            tree.search(space, batch, (gap, work + piece, float(limits.nodes)), not count, points, reports)
            status, cost, bound, explored, work, nodes = reports[0].item()
            if not nodes:
                root_work = work
            furthest = max(furthest, explored)
            head_start = _HEAD_START + _ROOT_SHARES * min(root_work, _LONGEST_ROOT)
            is_hopeless = work > max(head_start, furthest * _PATIENCE) or root_work > _LONGEST_ROOT
            is_hopeless &= budget.seconds_left > _LIBRARY_SECONDS or cost == np.inf
            if status != tree.PAUSED or is_hopeless or nodes >= limits.nodes or budget.is_spent:
                break
        self._trees.give_back(space)
        budget.work += np.inf if nodes >= limits.nodes and cost < np.inf else work
        if cost - bound < batch.grain[0]:
            bound = cost
        return Outcome(x=points[0] if cost < np.inf else None, cost=cost, bound=bound)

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
            "mip_rel_gap": max(budget.limits.gap * (1 - 1e-6), _TREE_GAP),
            "mip_max_nodes": int(min(budget.limits.nodes, 2**31 - 1)),
        }

    @functools.cached_property
    def _library(self) -> Highs:
        return Highs({"mip_feasibility_tolerance": 1e-6} if self._is_binary else None)
