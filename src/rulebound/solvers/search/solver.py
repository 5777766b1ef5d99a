"""The search's Python driver: workspaces, threads and Ctrl-C."""

import copy
import dataclasses
import functools
import math
import threading
from typing import NamedTuple

import numpy as np

from rulebound._runtime import clock
from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Flag, Struct
from rulebound._runtime.threads import Spares, run_threads, thread_count
from rulebound.errors import ModelError
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.programs.table import FIRST_PIECE, Table
from rulebound.programs.tree import Node
from rulebound.solvers.search.batch import (
    UNFINISHED,
    UNLIMITED,
    Worker,
    configure,
    load_sample,
    project_batch,
    project_small_batch,
)
from rulebound.solvers.search.branching import new_scan
from rulebound.solvers.search.domains import new_domains
from rulebound.solvers.search.face import new_face
from rulebound.solvers.search.gradient import new_backward_space, pull_batch
from rulebound.solvers.search.lagrangian import new_dual
from rulebound.solvers.search.nodes import PENDING, Search
from rulebound.solvers.search.plan import make_plan
from rulebound.solvers.search.precise import PreciseAnswer, PreciseSearch
from rulebound.solvers.search.rows import Tolerances, Units, new_sample
from rulebound.solvers.search.separable import MAX_MULTIPLIERS
from rulebound.solvers.search.state import CHANGE, NodeState

MAX_FACTOR_BYTES = 2**31  # For one thread's dense factorisation.
DEFAULT_MAX_NODES = 100_000
DEFAULT_MAX_WORK = 2_000_000_000
PLAIN_NODES = 40  # They cost about as much as one Lagrangian bound.
_SMALL_PART, _SMALL_TABLE = 4, 64  # Outputs and rows. Up to here, a kernel that compiles quickly is as fast.
_SNAPSHOT_NUMBERS = 2**21  # 16 MB a thread, touched only as far as a search is deep.
_SPLITS_PER_INTEGER = 64  # Room on one path; a search that needs more reports that it did not finish.

# Work is counted roughly in nanoseconds. The calling thread starts alone, since waking others takes about 0.1 ms. It
# cannot see Ctrl-C inside a kernel, so it hands anything long to the pool, and waits.
_WORK_WORTH_THREADS = 200_000
_WORK_ON_CALLER = 30_000_000
_NO_QUEUE = np.zeros(0, np.int64)
_PULL_SECONDS = 7e-9  # The backward pass, for each output of each sample.
_SECONDS_WORTH_THREADS = 1e-4  # A shorter backward pass stays on the calling thread.
_FITS = 4  # Solves in which the precise search may fit its strict margins to its answer.


class Projections(NamedTuple):
    points: np.ndarray  # [B, n], NaN where there is none.
    rounded: np.ndarray  # [B, n] in float32, or [B, 0].
    faces: np.ndarray  # [B, 2, n]
    statuses: np.ndarray  # [B]. The search adds the flags of `batch`.


class Attempt(NamedTuple):
    """The tolerances of one solve, and for each feature the share of itself by which it may be off, if any."""

    tolerances: Tolerances
    noise: np.ndarray = np.zeros(0)


class _SearchThread:
    """A worker, and the attempt that it is set up for."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.allowance = Struct(worker), worker.search.state.face.allowance
        self.max_work, self.shortfall = worker.search.max_work, worker.shortfall
        self.attempt: Attempt | None = None


class ExactSolver:
    """Projects batches onto the points that obey `rules`, and differentiates. Threads may share one.

    `max_nodes` is for each part of a sample, `max_work` for each sample, and `max_gap` a share of the distance.
    """

    def __init__(
        self,
        table: Table,
        rules: Node,
        units: Units,
        *,
        norm: str = "l2",
        max_nodes: int = UNLIMITED,
        max_work: int = UNLIMITED,
        max_gap: float = 0.0,
    ) -> None:
        self._max_work, self._max_gap, self._deadline = max_work, max_gap, math.inf
        self.shortfalls: list[float] | None = None
        self._table, self._units, self._is_l1, self._max_nodes = table, units, norm == "l1", min(max_nodes, UNLIMITED)
        self._rules, self._plan = rules, make_plan(table, rules, units)
        self._size, self._rank = (int(self._plan.parts[name].max(initial=0)) for name in ("size", "rank"))
        if (needed := 8 * self._rank * (2 * self._size + self._rank)) > MAX_FACTOR_BYTES:
            raise ModelError(
                f"{self._size:,} outputs are coupled by {self._rank:,} rows or more, whose factorisation would take "
                f"{needed / 2**30:.1f} GB a thread; the limit is {MAX_FACTOR_BYTES / 2**30:.0f} GB. Split the model."
            )
        is_small = self._size <= _SMALL_PART and table.num_rows <= _SMALL_TABLE
        is_plain = not (self._is_l1 or len(self._plan.strict_rows) or (table.sense >= FIRST_PIECE).any())
        self._has_extras = not (is_small and is_plain) or bool(self._plan.parts["is_dualised"].any())
        self._project = project_batch if self._has_extras else project_small_batch
        self.face_shape, self.face_dtype = (2, len(units.scale)), np.int32
        self.least_floor = float((units.floor / units.scale).min())
        self._threads: Spares[_SearchThread] = Spares()
        self._adjoints: Spares[Struct] = Spares()

    def within(self, work: int | None = None, deadline: float = math.inf) -> "ExactSolver":
        """This solver with other limits, for one call. A `deadline`, on `clock.now`, needs a batch of one.

        For each such batch, `shortfalls` gains the `Worker.shortfall` of each `solve`.
        """
        other = copy.copy(self)
        other._max_work, other._deadline, other.shortfalls = self._max_work if work is None else work, deadline, []
        return other

    def solve(self, predictions: np.ndarray, features: np.ndarray, attempt: Attempt, round_too: bool) -> Projections:
        """Project `predictions[B, n]`, given `features[B, F]`; both are C-ordered float64."""
        count, size = predictions.shape
        points, rounded = np.empty((count, size)), np.empty((count, size if round_too else 0), np.float32)
        faces, statuses = np.empty((count, 2, size), np.int32), np.empty(count, np.int8)
        first = self._take_thread(attempt)
        patience = _WORK_WORTH_THREADS if count > 1 and thread_count() > 1 else UNLIMITED
        found = Projections(points, rounded, faces, statuses)
        if self._deadline < math.inf:
            self._solve_by_deadline(first, predictions, features, found)
        elif not self._project(first.worker, predictions, features, *found, _NO_QUEUE, count, patience):
            self._finish_on_pool(first, predictions, features, found, attempt)
        if self.shortfalls is not None:
            self.shortfalls.append(float(first.shortfall[0]))
        self._threads.give_back(first)
        return found

    def _solve_by_deadline(
        self, first: _SearchThread, predictions: np.ndarray, features: np.ndarray, found: Projections
    ) -> None:
        """A kernel has no clock, so a timer takes its allowance away. It leaves its best point behind, or NaN."""

        def stop() -> None:
            first.allowance[0] = -1

        def work(_: int) -> None:
            self._project(first.worker, predictions, features, *found, _NO_QUEUE, 1, UNLIMITED)

        seconds = self._deadline - clock.now()
        first.allowance[0] = UNLIMITED if seconds > 0 else 0
        timer = threading.Timer(max(seconds, 0.0), stop)
        found.points[:] = found.rounded[:] = np.nan
        timer.start()
        try:
            run_threads(work, 1, cancel=stop)
        finally:
            timer.cancel()
            timer.join()
        first.allowance[0] = _WORK_ON_CALLER
        if found.statuses[0] == UNFINISHED:
            found.statuses[0] = UNKNOWN if np.isnan(found.points).any() else FEASIBLE

    def _finish_on_pool(
        self, first: _SearchThread, predictions: np.ndarray, features: np.ndarray, found: Projections, attempt: Attempt
    ) -> None:
        """Samples take from nanoseconds to minutes, so the threads share a queue inside the kernel."""
        count = min(thread_count(), len(predictions))
        threads = [first, *(self._take_thread(attempt) for _ in range(count - 1))]
        queue, chunk = np.zeros(1, np.int64), 1 + len(predictions) // (64 * count)

        def allow(work: int) -> None:
            for thread in threads:
                thread.allowance[0] = work

        def work(k: int) -> None:
            self._project(threads[k].worker, predictions, features, *found, queue, chunk, UNLIMITED)

        allow(UNLIMITED)
        run_threads(work, count, cancel=lambda: allow(-1))
        allow(_WORK_ON_CALLER)
        self._threads.give_back(*threads[1:])

    def solve_precisely(self, predictions: np.ndarray, features: np.ndarray, attempt: Attempt) -> Projections:
        """As `solve`, by the `PreciseSearch`, and with nothing rounded. What is out of its reach is `UNKNOWN`."""
        count = len(predictions)
        found = Projections(
            points=np.full(predictions.shape, np.nan),
            rounded=np.empty((count, 0), np.float32),
            faces=np.full((count, *self.face_shape), -1, self.face_dtype),
            statuses=np.full(count, UNKNOWN, np.int8),
        )
        if clock.now() > self._deadline or not self.can_be_precise:
            return found
        sample = new_sample(self._table, self._units, self._table.column)._replace(tolerances=attempt.tolerances)
        sample.noise[: len(attempt.noise)] = attempt.noise[: len(sample.noise)]
        struct = Struct(sample)
        for b in range(count):
            load_sample(struct, features[b], np.zeros(predictions.shape[1]))
            for _ in range(_FITS):
                answer, limits = self._precise.solve(sample, predictions[b]), sample.limit.copy()
                load_sample(struct, features[b], answer.point)
                sides = sample.data[len(self._table.column) :]
                if answer.status != OPTIMAL or (sides - sample.limit <= 2 * (sides - limits)).all():
                    break
            found.statuses[b] = answer.status
            if answer.status == OPTIMAL:
                found.points[b] = answer.point
                self._write_face(answer, found.faces[b])
        return found

    @property
    def can_be_precise(self) -> bool:
        return self._precise.is_in_reach

    @property
    def is_one_part(self) -> bool:
        """Whether all outputs are coupled, and a face lists them in their own order."""
        return len(self._plan.parts) == 1 and not self._plan.num_single and not self._plan.parts["num_gapped"].any()

    @functools.cached_property
    def _precise(self) -> PreciseSearch:
        return PreciseSearch(self._table, self._rules, self._units, self._is_l1)

    def _write_face(self, answer: PreciseAnswer, face: np.ndarray) -> None:
        parts, position = self._plan.parts, np.argsort(self._plan.order)
        face[0], used = answer.pins[self._plan.order], np.zeros(len(parts), int)
        for row in answer.active:
            place = position[self._table.columns_of(row)[0]]
            k = np.flatnonzero((parts["offset"] <= place) & (place < parts["offset"] + parts["size"]))[0]
            if used[k] < parts["size"][k]:
                face[1, parts["offset"][k] + used[k]] = row
                used[k] += 1

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        solution: Projections,
        gradients: np.ndarray,
        *,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions and, if asked for, the features; zero where a sample has no point."""
        count = len(predictions)
        results = np.zeros(predictions.shape), np.zeros((count, features.shape[1] if to_features else 0))
        inputs = predictions, features, solution.points, solution.faces, solution.statuses, gradients

        def pull(adjoint: Struct, some: slice) -> None:
            pull_batch(adjoint, *[array[some] for array in (*inputs, *results)])

        seconds = _PULL_SECONDS * predictions.shape[1]
        if count * seconds < _SECONDS_WORTH_THREADS:
            adjoint = self._adjoints.take(self._new_adjoint)
            pull_batch(adjoint, *inputs, *results)
            self._adjoints.give_back(adjoint)
        else:
            run_batch(pull, count, self._adjoints, self._new_adjoint, seconds=seconds)
        return results

    def _new_adjoint(self) -> Struct:
        return Struct(new_backward_space(self._table, self._units.scale, self._plan))

    def _take_thread(self, attempt: Attempt) -> _SearchThread:
        thread = self._threads.take(self._new_thread)
        thread.max_work[0] = self._max_work
        if thread.attempt is not attempt:
            table, noise = self._table, thread.worker.record.search.state.sample.noise
            noise[:] = attempt.noise[: len(noise)] if len(attempt.noise) else 0.0
            in_coefficients = noise[table.feature[table.slot < len(table.column)]].max(initial=0)
            configure(thread.worker, *dataclasses.astuple(attempt.tolerances), in_coefficients, self.least_floor)
            thread.attempt = attempt
        return thread

    def _new_thread(self) -> _SearchThread:
        return _SearchThread(self.new_worker(_WORK_ON_CALLER, self._has_extras))

    def new_worker(self, work: int, has_extras: bool) -> Worker:
        """All that one thread needs. A kernel call gives up after so much `work`."""
        plan, table, units, size = self._plan, self._table, self._units, self._size
        domains = new_domains(plan.clauses, (units.scale * units.integer)[plan.order])
        num_nodes, allowance = len(plan.tree.need), np.full(1, work)
        longest_path = num_nodes + 2 * (table.num_rows + len(domains.intervals)) + 1
        if units.integer.any():
            longest_path += _SPLITS_PER_INTEGER * (16 + int(units.integer.sum()))
        has_branches = plan.tree.need.any() or plan.parts["num_gapped"].any()
        store_size = min(_SNAPSHOT_NUMBERS, longest_path * (3 + size) * (3 + 3 * self._rank)) if has_branches else 0
        state = NodeState(
            sample=new_sample(table, units, plan.column, has_extras),
            tree=plan.tree,
            domains=domains,
            face=new_face(size, self._rank, table.num_rows, allowance),
            offset=0,
            root=0,
            num_gapped=0,
            source=np.zeros((2, size), np.int64),
            next_in_orbit=np.zeros((2, size), np.int64),
            decision=np.zeros(num_nodes, np.int8),
            missing=plan.tree.need.copy(),
            trail=np.zeros(longest_path, CHANGE),
            num_changes=0,
            is_complete=True,
        )
        search = Search(
            state=state,
            scan=new_scan(plan.support, size),
            dual=new_dual(plan.separable, size, allowance, MAX_MULTIPLIERS if plan.parts["is_dualised"].any() else 0),
            stack=np.zeros(longest_path, PENDING),
            store=np.zeros(store_size),
            max_work=np.full(1, self._max_work),
            max_gap=float(self._max_gap),
            has_extras=Flag(has_extras),
        )
        families = plan.families._replace(member=plan.families.member.copy())  # Sorted in place for each sample.
        return Worker(
            plan=plan._replace(families=families),
            search=search,
            is_l1=self._is_l1,
            max_nodes=int(self._max_nodes),
            plain_nodes=PLAIN_NODES,
            leeway=np.zeros(len(plan.order)),
            shortfall=np.zeros(1),
        )
