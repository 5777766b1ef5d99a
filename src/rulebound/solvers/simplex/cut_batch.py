"""Many right-hand sides of one program with cuts. Each solve starts from the basis of the one before it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.team import run_team, spread
from rulebound._runtime.threads import thread_count
from rulebound.programs.affine import Affine
from rulebound.programs.program import AT_LOWER, AT_UPPER, Program
from rulebound.programs.recourse import DEPTH, Answers, Functions, Recourse, Tasks
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, make_basis
from rulebound.solvers.simplex.branch_and_bound import MAX_DEPTH, Tree, release
from rulebound.solvers.simplex.cuts import BLOCK, Cuts, Slots, search_with_cuts, solve_with_cuts
from rulebound.solvers.simplex.family import LpFamily, load_member, make_family
from rulebound.solvers.simplex.method import NEW_BOUNDS, NEW_COSTS
from rulebound.solvers.vectors import copy_to

_SPARE_SLOTS = 3  # Beyond the `n + 1` that can bind: they keep cuts that may soon be needed again.
_BYTES = 2**21  # Of bases that one thread keeps for different functions.
_ENTRIES_PER_THREAD = 4000  # Samples times nonzeros that pay for waking a thread.
_GAP = 16  # Keeps the threads' work spaces off each other's cache lines.


class _Model(NamedTuple):
    """The program with its slots, and the units of its states and of θ."""

    family: LpFamily
    units: np.ndarray


class _WarmCopies(NamedTuple):
    """Copies of the program, one in each row, each as its last solve left it. New ones start as copy 0 is."""

    bases: Basis
    entries: np.ndarray
    vectors: np.ndarray  # [copies, 3, columns + rows]: costs, lower bounds and upper bounds.
    loaded: np.ndarray  # As in `Slots`.
    function: np.ndarray  # Whose cuts are in the slots.


class _Job(NamedTuple):
    model: _Model
    copies: _WarmCopies
    functions: Functions
    tasks: Tasks
    answers: Answers
    per_thread: int  # Copies; with none, all solves use copy 0.
    afresh: bool
    floats: np.ndarray
    candidates: np.ndarray
    pairs: np.ndarray
    branched: np.ndarray


@step
def _pose(model: _Model, lp: Lp, tasks: Tasks, b: int, floor: float) -> None:
    """Write task `b` into the program."""
    n, theta = len(model.units) - 1, tasks.parameters[b]
    for j in range(n):
        lp.cost[j] = model.family.lp.cost[j]
        lower, upper = model.family.lp.lower[n + j], model.family.lp.upper[n + j]
        lp.lower[n + j] = -tasks.radius if np.isinf(lower) else lower
        lp.upper[n + j] = tasks.radius if np.isinf(upper) else upper
    load_member(model.family, theta, lp)
    for j in range(n):
        lp.lower[j], lp.upper[j] = tasks.lower[b, j] / model.units[j], tasks.upper[b, j] / model.units[j]
        if len(tasks.rewards):
            lp.cost[j] -= tasks.rewards[b, j] * model.units[j] / model.units[n]
    height = len(lp.cost) - len(lp.row_starts)
    lp.lower[height] = -DEPTH * tasks.radius if np.isinf(floor) else floor / model.units[n]


@step(fastmath={"reassoc", "contract"})
def _dual_objective(lp: Lp, basis: Basis) -> float:
    """The cost, less what variables could gain whose reduced costs have the wrong sign within the tolerance."""
    total = 0.0
    for j in range(len(lp.cost)):
        side, width = basis.side[j], lp.upper[j] - lp.lower[j]
        gain = min(side * basis.reduced[j], 0.0)
        resting = ((side == AT_LOWER) | (side == AT_UPPER)) & (width < np.inf)
        total += lp.cost[j] * basis.values[j] + gain * (width if resting else 0.0)
    return total


@step
def _reset_to_first(copies: _WarmCopies, copy: int) -> None:
    bases = copies.bases
    for i in range(bases.basic.shape[1]):
        copy_to(bases.inverse[0, i], bases.inverse[copy, i])
    for k in range(3):
        copy_to(copies.vectors[0, k], copies.vectors[copy, k])
    copy_to(bases.basic[0], bases.basic[copy])
    copy_to(bases.side[0], bases.side[copy])
    copy_to(bases.values[0], bases.values[copy])
    copy_to(bases.reduced[0], bases.reduced[copy])
    copy_to(copies.entries[0], copies.entries[copy])
    copy_to(copies.loaded[0], copies.loaded[copy])
    bases.age[copy, 0], copies.function[copy] = bases.age[0, 0], copies.function[0]


@step
def _record(lp: Lp, basis: Basis, units: np.ndarray, point: np.ndarray, answers: Answers, b: int) -> None:
    n, first_row = len(units) - 1, len(basis.side) - len(basis.basic)
    for j in range(n):
        slope = lp.cost[j]
        for e in range(lp.column_starts[j], lp.column_starts[j + 1]):
            slope -= lp.entries[lp.column_entries[e]] * basis.reduced[first_row + lp.column_rows[e]]
        answers.slopes[b, j] = slope * units[n] / units[j]
        answers.incoming[b, j] = point[j] * units[j]
        answers.outgoing[b, j] = min(max(point[n + j], lp.lower[n + j]), lp.upper[n + j]) * units[j]


@step
def _solve_share(thread: int, threads: int, job: _Job) -> None:
    model, copies, functions, tasks, answers = job.model, job.copies, job.functions, job.tasks, job.answers
    bases, work, pairs, count = copies.bases, job.floats[thread], job.pairs[thread], len(tasks.function)
    n, m, size, q = len(model.units) - 1, bases.basic.shape[1], bases.side.shape[1], len(model.family.integers)
    scratch = Scratch(work[0, :m], work[1, :size], job.candidates[thread, :size], work[2, :size], work[3, :size])
    tree = Tree(model.family.integers, work[4, :q], pairs[0, :q], job.branched[thread], pairs[1], pairs[2])
    shared, best = model.family.lp, work[5, : 2 * n]
    for b in range(count * thread // threads, count * (thread + 1) // threads):
        function = tasks.function[b]
        d = 1 + thread * job.per_thread + function % job.per_thread if job.per_thread else 0
        if job.afresh:
            _reset_to_first(copies, d)
        vectors = copies.vectors[d]
        lp = Lp(*shared[:2], copies.entries[d], *shared[3:6], vectors[0], vectors[1], vectors[2])
        basis = Basis(bases.inverse[d], bases.basic[d], bases.side[d], bases.values[d], bases.reduced[d], bases.age[d])
        slots = Slots(model.units, copies.loaded[d], work[6, :n], work[7, :BLOCK])
        cuts = Cuts(functions.table[function], functions.sizes[function])
        if copies.function[d] != function:
            copies.function[d] = function
            for j in range(size - len(slots.loaded), size):
                lp.lower[j] = -np.inf
        _pose(model, lp, tasks, b, functions.floors[function])
        changed = max(model.family.changed, NEW_COSTS if len(tasks.rewards) else NEW_BOUNDS)
        status, value = solve_with_cuts(lp, basis, scratch, changed, slots, cuts), 0.0
        if status == OPTIMAL and tasks.whole and q > 0:
            status, value = search_with_cuts(lp, basis, scratch, tree, slots, cuts, best)
            release(lp, tree)
        elif status == OPTIMAL:
            value = _dual_objective(lp, basis)
            copy_to(basis.values[: 2 * n], best)
        answers.status[b], answers.value[b] = status, value * model.units[n]
        if status == OPTIMAL:
            _record(lp, basis, model.units, best, answers, b)


_solve_shares = spread(_solve_share)


@kernel
def _solve_all(
    team: tuple,
    model: _Model,
    copies: _WarmCopies,
    functions: Functions,
    tasks: Tasks,
    answers: Answers,
    per_thread: int,
    afresh: bool,
) -> None:
    threads, width = team[1], max(len(model.family.lp.cost), BLOCK) + _GAP
    floats, candidates = np.empty((threads, 8, width)), np.empty((threads, width), np.uint32)
    pairs = np.empty((threads, 3, max(len(model.family.integers), MAX_DEPTH), 2))
    branched = np.empty((threads, MAX_DEPTH), np.int64)
    _solve_shares(
        team, _Job(model, copies, functions, tasks, answers, per_thread, afresh, floats, candidates, pairs, branched)
    )


def slot_count(states: int) -> int:
    return states + 1 + _SPARE_SLOTS


class CutSimplex:
    """Solves a `Recourse` for batch after batch of tasks, one call at a time. Cuts may be added or dropped between.

    A task's answer depends on the tasks before it, where it has several. After `settle` it does not.
    """

    def __init__(self, recourse: Recourse) -> None:
        slots = slot_count(len(recourse.units) - 1)
        program = _with_slots(recourse.program, len(recourse.units) - 1, slots)
        parameters = 1 + max(part.parameter.max(initial=0) for part in (program.entries, program.shift, program.cost))
        self._model = _Model(make_family(program, program.entries, parameters), recourse.units)
        lp, basis = self._model.family.lp, make_basis(*program.shape)
        basis.age[0] = 2**40  # So old that its first solve computes everything anew.
        vectors = np.stack([lp.cost, lp.lower, lp.upper])
        own = (lp.entries.copy(), vectors, np.zeros(slots, np.int64), np.array(-1))
        self._copies = _WarmCopies(Basis(*(field[None] for field in basis)), *(field[None] for field in own))
        self._afresh = False

    def settle(self, functions: Functions, tasks: Tasks) -> None:
        """Solve typical `tasks`, and from now on start every solve from where the last of them ended."""
        answers = Answers.zeros(*tasks.lower.shape)
        run_team(_solve_all, 1, self._model, self._copies, functions, tasks, answers, 0, False)
        self._afresh = True

    def solve(self, functions: Functions, tasks: Tasks) -> Answers:
        count, answers = len(tasks.function), Answers.zeros(*tasks.lower.shape)
        threads = max(1, min(thread_count(), count, count * len(self._model.family.lp.entries) // _ENTRIES_PER_THREAD))
        per_thread = 1
        if not self._afresh:
            per_thread = max(1, min(len(functions.sizes), _BYTES // self._copies.bases.inverse[0].nbytes))
        self._keep_at_least(1 + threads * per_thread)
        run_team(_solve_all, threads, self._model, self._copies, functions, tasks, answers, per_thread, self._afresh)
        return answers

    def _keep_at_least(self, count: int) -> None:
        bases, others = self._copies.bases, self._copies[1:]
        if len(bases.age) < count:
            rows = np.pad(np.arange(len(bases.age)), (0, count - len(bases.age)))
            self._copies = _WarmCopies(Basis(*(field[rows] for field in bases)), *(field[rows] for field in others))


def _with_slots(program: Program, n: int, slots: int) -> Program:
    """Add rows without bounds, each of which has room for the outgoing state and θ."""
    (m, columns), members = program.shape, np.append(np.arange(n, 2 * n), program.shape[1] - 1)
    return replace(
        program,
        rows=np.append(program.rows, np.arange(m, m + slots).repeat(n + 1)),
        columns=np.append(program.columns, np.tile(members, slots)),
        entries=Affine.stack([program.entries, Affine.of(np.tile(members == columns - 1, slots))]),
        lower=np.append(program.lower, np.full(slots, -np.inf)),
        upper=np.append(program.upper, np.full(slots, np.inf)),
        shift=Affine.stack([program.shift, Affine.of(np.zeros(slots))]),
    )
