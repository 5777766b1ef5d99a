"""An `Nlp` for a whole batch of points in one call: its solutions and their sensitivities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct, fetch_add
from rulebound._runtime.team import run_team, spread
from rulebound._runtime.threads import Spares, thread_count
from rulebound.programs.tape import play
from rulebound.solvers.barrier import method as barrier
from rulebound.solvers.barrier.kkt import factor_convex, find_residual, make_structure, make_system, solve_refined
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.vectors import copy_to

_SECONDS_PER_UNIT = 1e-7  # For a whole solve, for each instruction and each entry of the factors.
_PASSES = 20  # A solve takes about as long as so many sensitivities.
_THREAD_SECONDS = 5e-5  # So much work pays for a thread.
_CALL_SECONDS = 0.1  # Ctrl-C is seen between calls of a kernel.
_REFINEMENTS = 4
_ROUGH, _ROUND_OFF = 1e-12, 1e-14  # A residual, as shares of the right side and of the solution.


class Solutions(NamedTuple):
    """Rows whose status is not OPTIMAL mean nothing."""

    status: np.ndarray  # [B]
    points: np.ndarray  # [B, n + m + weights]
    stiffness: np.ndarray  # [B, n + m]
    outputs: np.ndarray  # [B, size], the functions at `points`.
    curvature: np.ndarray  # [B], what the Hessian lacks for a minimum.


@intrinsic
def _at_address(typing_context: Any, like: Any, address: Any) -> Any:
    """The `Struct` at `address`, which is of the same kind as `like`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], args[0].type)

    return like(like, address), generate


@step
def _solve_samples(thread: int, threads: int, job: tuple) -> None:
    like, addresses, taken, first_barriers, status, points, stiffness, outputs, curvature = job
    it, b = _at_address(like, addresses[thread]), fetch_add(taken, 1)
    while b < len(points):
        copy_to(points[b], it.system.point)
        status[b] = barrier.solve(it, first_barriers[b])
        curvature[b] = it.curvature
        copy_to(it.system.outputs, outputs[b])
        copy_to(it.system.point, points[b])
        copy_to(it.system.stiffness, stiffness[b])
        b = fetch_add(taken, 1)


@step
def _pull_back_samples(thread: int, threads: int, job: tuple) -> None:
    like, addresses, _, points, stiffness, cotangents, responses, curvature, is_rough = job
    system = _at_address(like, addresses[thread]).system
    n = len(system.at.gradient)
    for b in range(thread, len(points), threads):
        copy_to(points[b], system.point)
        copy_to(stiffness[b], system.stiffness)
        play(system.nlp.derivatives, system.point, system.registers, system.outputs)
        for i in range(len(system.right)):
            system.right[i] = cotangents[b, i] if system.stiffness[i] < np.inf else 0.0
        curvature[b] = factor_convex(system)
        solve_refined(system, _REFINEMENTS)
        error, size, response = find_residual(system), 0.0, 0.0
        for i in range(len(system.right)):
            size, response = max(size, abs(system.right[i])), max(response, abs(system.solution[i]))
        is_rough[b] = error > _ROUGH * size + _ROUND_OFF * response
        for i in range(len(system.right)):
            gradient = cotangents[b, i] - system.right[i] + system.residual[i] if i < n else system.solution[i]
            cotangents[b, i] = np.nan if curvature[b] == np.inf else gradient
        for j in range(n):
            responses[b, j] = -system.solution[j]


_solves, _pull_backs = spread(_solve_samples), spread(_pull_back_samples)


@kernel
def _solve(team: tuple, like: Any, addresses: np.ndarray, taken: np.ndarray, *arrays: np.ndarray) -> None:
    _solves(team, (like, addresses, taken, *arrays))


@kernel
def _pull_back(team: tuple, like: Any, addresses: np.ndarray, taken: np.ndarray, *arrays: np.ndarray) -> None:
    _pull_backs(team, (like, addresses, taken, *arrays))


class BatchNlp:
    """Calls from several threads are safe, and a sample's result depends on that sample alone."""

    def __init__(self, nlp: Nlp) -> None:
        self._nlp, self._structure, self._spares = nlp, make_structure(nlp), Spares[Struct]()
        calls = self._structure.derivatives.calls
        self.seconds = _SECONDS_PER_UNIT * (int(np.diff(calls[:, :2]).sum()) + len(self._structure.pattern.row_columns))

    def solve(self, starts: np.ndarray, first_barrier: float = barrier.FIRST_BARRIER) -> Solutions:
        """Solve by the barrier method from the points `starts`, whose multipliers are ignored."""
        count = len(starts)
        solutions = Solutions(
            status=np.empty(count, np.int64),
            points=starts.copy(),
            stiffness=np.empty((count, sum(self._nlp.shape))),
            outputs=np.empty((count, self._nlp.functions.size)),
            curvature=np.empty(count),
        )
        self._run(_solve, self.seconds, np.full(count, first_barrier), *solutions)
        return solutions

    def pull_back(self, points: np.ndarray, stiffness: np.ndarray, cotangents: np.ndarray) -> tuple[np.ndarray, ...]:
        """The gradients of `cotangents · x` in the bounds and the cost, `curvature`, and `Adjoint.is_rough`."""
        gradients = np.concatenate([cotangents, np.zeros((len(points), self._nlp.shape[0]))], axis=1)
        responses, curvature, is_rough = np.empty(cotangents.shape), np.empty(len(points)), np.empty(len(points), bool)
        self._run(_pull_back, self.seconds / _PASSES, points, stiffness, gradients, responses, curvature, is_rough)
        return gradients, responses, curvature, is_rough

    def _run(self, function: Callable[..., None], seconds: float, *arrays: np.ndarray) -> None:
        count = len(arrays[0])
        threads = max(1, min(thread_count(), count, int(count * seconds / _THREAD_SECONDS)))
        iterates = [self._spares.take(self._make_iterate) for _ in range(threads)]
        addresses, chunk = np.array([it.address for it in iterates]), threads * (1 + int(_CALL_SECONDS / seconds))
        for first in range(0, count, chunk):
            parts = (array[first : first + chunk] for array in arrays)
            run_team(function, threads, iterates[0], addresses, np.zeros(1, np.int64), *parts)
        self._spares.give_back(*iterates)

    def _make_iterate(self) -> Struct:
        return Struct(barrier.make_iterate(make_system(self._nlp, self._structure)))
