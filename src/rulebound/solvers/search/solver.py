"""The search's Python driver: workspaces, threads and Ctrl-C."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares, run_threads, thread_count
from rulebound.errors import ModelError
from rulebound.programs.table import Table
from rulebound.programs.tree import Node
from rulebound.solvers.search.batch import UNFINISHED, Worker, project_batch
from rulebound.solvers.search.branching import new_scan
from rulebound.solvers.search.domains import new_domains
from rulebound.solvers.search.face import new_face
from rulebound.solvers.search.gradient import new_adjoint, pull_batch
from rulebound.solvers.search.lagrangian import new_dual
from rulebound.solvers.search.nodes import PENDING, Search
from rulebound.solvers.search.plan import make_plan
from rulebound.solvers.search.priceable import MAX_PRICES
from rulebound.solvers.search.rows import Units, new_sample
from rulebound.solvers.search.state import CHANGE, State

MAX_FACTOR_BYTES = 2**31  # For one thread's dense factorisation.
PLAIN_NODES = 40  # They cost about as much as one Lagrangian bound.
_SNAPSHOT_NUMBERS = 2**21  # 16 MB a thread, touched only as far as a search is deep.
_SPLITS_PER_INTEGER = 64  # Room on one path; a search that needs more reports that it did not finish.

# Work is counted roughly in nanoseconds. The calling thread starts alone, since waking others takes about 0.1 ms. It
# cannot see Ctrl-C inside a kernel, so it hands anything long to the pool, and waits.
_WORK_WORTH_THREADS = 200_000
_WORK_ON_CALLER = 30_000_000
_UNLIMITED = 2**62
_NO_QUEUE = np.zeros(0, np.int64)
_NUMBERS_WORTH_THREADS = 30_000  # For the backward pass, in outputs × samples.


class Solution(NamedTuple):
    points: np.ndarray  # [B, n], NaN where there is none.
    rounded: np.ndarray  # [B, n] in float32, or [B, 0].
    faces: np.ndarray  # [B, 2, n]
    statuses: np.ndarray  # [B]


class ExactSolver:
    """Projects batches onto the points that obey `rules`, and differentiates. Threads may share one."""

    def __init__(self, table: Table, rules: Node, units: Units, *, norm: str = "l2", max_nodes: int = _UNLIMITED):
        self._table, self._units, self._is_l1, self._max_nodes = table, units, norm == "l1", min(max_nodes, _UNLIMITED)
        self._plan = make_plan(table, rules, units)
        self._size, self._rank = (int(self._plan.parts[name].max(initial=0)) for name in ("size", "rank"))
        if (needed := 8 * self._rank * (2 * self._size + self._rank)) > MAX_FACTOR_BYTES:
            raise ModelError(
                f"{self._size:,} outputs are coupled by {self._rank:,} rows or more, whose factorisation would take "
                f"{needed / 2**30:.1f} GB a thread; the limit is {MAX_FACTOR_BYTES / 2**30:.0f} GB. Split the model."
            )
        self.face_shape, self.face_dtype = (2, len(units.scale)), np.int32
        self._workers: Spares[Struct] = Spares()
        self._adjoints: Spares[Struct] = Spares()

    def solve(self, predictions: np.ndarray, features: np.ndarray, *, round_too: bool = False) -> Solution:
        """Project `predictions[B, n]`, given `features[B, F]`; both are C-ordered float64."""
        count, size = predictions.shape
        solution = Solution(
            np.empty((count, size)),
            np.empty((count, size if round_too else 0), np.float32),
            np.empty((count, *self.face_shape), self.face_dtype),
            np.full(count, UNFINISHED, np.int8),
        )
        threads = min(thread_count(), count) if count > 1 else 1
        workers = [self._take_worker(_WORK_ON_CALLER)]
        patience = _WORK_WORTH_THREADS if threads > 1 else _UNLIMITED
        project_batch(workers[0], predictions, features, *solution, _NO_QUEUE, count, patience)
        if count and solution.statuses[-1] == UNFINISHED:
            workers += [self._take_worker(_UNLIMITED) for _ in range(threads - 1)]
            queue, grain = np.zeros(1, np.int64), 1 + count // (64 * threads)

            def allow(work: int) -> None:
                for worker in workers:
                    worker.record.search.state.face.allowance[0] = work

            allow(_UNLIMITED)
            run_threads(
                lambda k: project_batch(workers[k], predictions, features, *solution, queue, grain, _UNLIMITED),
                threads,
                cancel=lambda: allow(-1),
            )
        self._workers.give_back(*workers)
        return solution

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        solution: Solution,
        gradients: np.ndarray,
        *,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions and, if asked for, the features; zero where a sample has no point."""
        count = len(predictions)
        results = np.zeros(predictions.shape), np.zeros((count, features.shape[1] if to_features else 0))
        inputs = predictions, features, solution.points, solution.faces, solution.statuses, gradients
        threads = min(thread_count(), 1 + predictions.size // _NUMBERS_WORTH_THREADS)

        def pull_share(k: int) -> None:
            share = slice(count * k // threads, count * (k + 1) // threads)
            adjoint = self._adjoints.take(lambda: Struct(new_adjoint(self._table, self._units.scale, self._plan)))
            pull_batch(adjoint, *[part[share] for part in inputs], results[0][share], results[1][share])
            self._adjoints.give_back(adjoint)

        run_threads(pull_share, threads)
        return results

    def _take_worker(self, allowance: int) -> Struct:
        worker = self._workers.take(self._new_worker)
        worker.record.search.state.face.allowance[0] = allowance
        return worker

    def _new_worker(self) -> Struct:
        plan, table, units, size = self._plan, self._table, self._units, self._size
        domains = new_domains(plan.clauses, (units.scale * units.integer)[plan.order])
        num_nodes, allowance = len(plan.tree.need), np.zeros(1, np.int64)
        longest_path = num_nodes + 2 * (table.num_rows + len(domains.intervals)) + 1
        longest_path += _SPLITS_PER_INTEGER * (16 + int(units.integer.sum())) * bool(units.integer.any())
        state = State(
            sample=new_sample(table, units, plan.column),
            tree=plan.tree,
            domains=domains,
            face=new_face(size, self._rank, table.num_rows, allowance),
            offset=0,
            root=0,
            num_gapped=0,
            source=np.zeros((2, size), np.int64),
            twin=np.zeros((2, size), np.int64),
            decision=np.zeros(num_nodes, np.int8),
            missing=plan.tree.need.copy(),
            trail=np.empty(longest_path, CHANGE),
            num_changes=0,
            is_complete=True,
        )
        search = Search(
            state=state,
            scan=new_scan(plan.support, size),
            dual=new_dual(plan.priceable, size, allowance, MAX_PRICES * bool(plan.parts["is_priced"].any())),
            stack=np.empty(longest_path, PENDING),
            store=np.empty(min(_SNAPSHOT_NUMBERS, longest_path * (3 + size) * (3 + 3 * self._rank))),
        )
        own_plan = plan._replace(
            families=plan.families._replace(member=plan.families.member.copy())
        )  # Sorted in place for each sample.
        return Struct(Worker(own_plan, search, self._is_l1, int(self._max_nodes), PLAIN_NODES))
