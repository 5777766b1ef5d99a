"""HiGHS for a program with cuts: one model that stays warm, and takes in the cuts that its solutions violate."""

from typing import Any

import highspy
import numpy as np

from rulebound._runtime.threads import Spares, run_apart
from rulebound.programs.program import Instance
from rulebound.programs.recourse import DEPTH, Answers, Functions, Recourse, Tasks
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.libraries.highs import pass_model, run_here, stop

_MODEL = highspy.HighsModelStatus
_STATUSES = {_MODEL.kOptimal: OPTIMAL, _MODEL.kInfeasible: INFEASIBLE}
_STATUSES |= {_MODEL.kUnbounded: UNBOUNDED, _MODEL.kUnboundedOrInfeasible: UNBOUNDED}  # A radius then tells which.
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "small_matrix_value": 1e-12,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "mip_feasibility_tolerance": 1e-9,
    "mip_rel_gap": 1e-7,
    "mip_abs_gap": 1e-9,
    "mip_max_nodes": 20_000,  # A search that stops there still has a valid bound.
}
_VIOLATED = 1e-9  # Relative to θ and its unit.
_AT_ONCE = 4  # Cuts that one round adds to a linear program. An integer one, which starts cold, gets many more.
_MOST_PER_STATE = 40  # Rows of cuts, beyond which those that do not bind are dropped.


class CutHighs:
    """Solves a `Recourse` task by task, as `CutSimplex` does, at any size. As in `Highs`, the solves run on the
    library's own threads."""

    def __init__(self, recourse: Recourse) -> None:
        self._recourse, self._afresh = recourse, False
        self._models: Spares[_WarmModel] = Spares()

    def settle(self, functions: Functions, tasks: Tasks) -> None:
        """From now on, let no answer depend on the tasks before it."""
        self._afresh = True

    def solve(self, functions: Functions, tasks: Tasks) -> Answers:
        with self._models.borrow(lambda: _WarmModel(self._recourse)) as (model,):
            return run_apart(lambda: model.solve(functions, tasks, self._afresh), model.stop)


class _WarmModel:
    def __init__(self, recourse: Recourse) -> None:
        self._program, self._units = recourse
        self._n = n = len(recourse.units) - 1
        self._members = np.append(np.arange(n, 2 * n), self._program.shape[1] - 1).astype(np.int32)
        self._highs: Any = highspy.Highs()
        self._at: Instance  # What HiGHS holds, apart from the cuts.
        for name, value in _OPTIONS.items():
            self._highs.setOptionValue(name, value)
        self._loaded: tuple[int, bool] | None = None
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        stop(self._highs)

    def solve(self, functions: Functions, tasks: Tasks, afresh: bool) -> Answers:
        answers = Answers.zeros(*tasks.lower.shape)
        for b, function in enumerate(tasks.function.tolist()):
            if self._is_stopped:
                break
            table = functions.table[function, :, : functions.sizes[function]]
            whole = tasks.whole and bool(self._program.integer.any())
            for cold in (afresh, True):
                is_posed = self._pose(tasks, b, functions.floors[function], whole, cold)
                answers.status[b] = self._solve_with_cuts(table, whole) if is_posed else UNKNOWN
                if answers.status[b] != UNKNOWN:
                    break
            if answers.status[b] == OPTIMAL:
                self._record(answers, b, whole)
        return answers

    def _pose(self, tasks: Tasks, b: int, floor: float, whole: bool, cold: bool) -> bool:
        """Write task `b` into HiGHS, and return whether that took it.

        Unless `cold`, the basis and the cuts stay if they are of the same function.
        """
        n, units, columns = self._n, self._units, self._program.shape[1]
        at = self._program.at(tasks.parameters[b])
        at.lower[:n], at.upper[:n] = tasks.lower[b] / units[:n], tasks.upper[b] / units[:n]
        for bounds, radius in ((at.lower[n : 2 * n], -tasks.radius), (at.upper[n : 2 * n], tasks.radius)):
            bounds[np.isinf(bounds)] = radius
        at.lower[columns - 1] = -DEPTH * tasks.radius if np.isinf(floor) else floor / units[n]
        if len(tasks.rewards):
            at.cost[:n] -= tasks.rewards[b] * units[:n] / units[n]
        if cold or self._loaded != (tasks.function[b], whole):
            if not pass_model(self._highs, at._replace(integer=self._program.integer if whole else None)):
                self._loaded = None
                return False
        else:
            self._pass_changes(at)
        self._at, self._loaded = at, (tasks.function[b], whole)
        return True

    def _pass_changes(self, at: Instance) -> None:
        highs, columns = self._highs, len(at.cost)
        moved = np.flatnonzero((at.lower != self._at.lower) | (at.upper != self._at.upper)).astype(np.int32)
        own, rows = moved[moved < columns], moved[moved >= columns]
        highs.changeColsBounds(len(own), own, at.lower[own], at.upper[own])
        highs.changeRowsBounds(len(rows), rows - columns, at.lower[rows], at.upper[rows])
        if len(changed := np.flatnonzero(at.cost != self._at.cost).astype(np.int32)):
            highs.changeColsCost(len(changed), changed, at.cost[changed])
        for e in np.flatnonzero(at.entries != self._at.entries):
            highs.changeCoeff(at.rows[e], at.columns[e], at.entries[e])

    def _solve_with_cuts(self, table: np.ndarray, whole: bool) -> int:
        highs, n, added = self._highs, self._n, np.zeros(table.shape[1], bool)
        if not self._at.cost[-1]:  # θ costs nothing, so only feasibility cuts matter.
            added = table[n + 1] > 0
        while True:
            run_here(highs, threads=1)
            outcome = highs.getModelStatus()
            stopped = whole and outcome == _MODEL.kSolutionLimit and np.isfinite(highs.getObjectiveValue())
            status = OPTIMAL if stopped else _STATUSES.get(outcome, UNKNOWN)
            if status != OPTIMAL:
                return status
            self._solution = highs.getSolution()
            self._x = np.array(self._solution.col_value)
            point = self._x[self._members] * self._units
            excess = point[:n] @ table[:n] + table[n] - point[n] * table[n + 1]
            excess[added] = -np.inf
            if not (excess > _VIOLATED * (abs(point[n]) + self._units[n])).any():
                return OPTIMAL
            chosen = np.argsort(-excess)[: _MOST_PER_STATE * (n + 1) // 2 if whole else _AT_ONCE]
            chosen = chosen[~added[chosen]]
            added[chosen] = True
            self._add(table[:, chosen])

    def _add(self, cuts: np.ndarray) -> None:
        n, count = self._n, cuts.shape[1]
        entries = np.column_stack([-cuts[:n].T, cuts[n + 1]]) * self._units
        largest = np.abs(entries).max(1)
        size = np.where(cuts[n + 1] > 0, np.sqrt(largest * self._units[n]), np.where(largest > 0, largest, 1.0))
        self._highs.addRows(
            *(count, cuts[n] / size, np.full(count, np.inf), entries.size),
            *(np.arange(count, dtype=np.int32) * (n + 1), np.tile(self._members, count), (entries.T / size).T.ravel()),
        )

    def _record(self, answers: Answers, b: int, whole: bool) -> None:
        highs, n, units, m = self._highs, self._n, self._units, self._program.shape[0]
        x = np.clip(self._x[: 2 * n], self._at.lower[: 2 * n], self._at.upper[: 2 * n])
        answers.incoming[b], answers.outgoing[b] = x.reshape(2, n) * units[:n]
        answers.value[b] = (highs.getInfo().mip_dual_bound if whole else highs.getObjectiveValue()) * units[n]
        if not whole:
            answers.slopes[b] = np.array(self._solution.col_dual[:n]) * units[n] / units[:n]
        if highs.getNumRow() > m + _MOST_PER_STATE * (n + 1):
            idle = np.ones(highs.getNumRow() - m) if whole else np.array(self._solution.row_dual[m:]) == 0
            rows = (m + np.flatnonzero(idle)).astype(np.int32)
            highs.deleteRows(len(rows), rows)
