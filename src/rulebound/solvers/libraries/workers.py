"""Worker processes, for library solvers that hold the GIL or a lock of their own.

A worker is a fresh interpreter that reads pickles from its standard input. Unlike one from `multiprocessing`, it never
imports the user's script, so that needs no `__main__` guard. It lives in a session of its own, where Ctrl-C does not
reach it, and ends as soon as its input closes, which is at the latest when its parent ends, however that happens.
The workers of loky outlive a parent that is killed.
"""

import atexit
import itertools
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from rulebound._runtime.tasks import share_out
from rulebound._runtime.threads import run_apart, thread_count
from rulebound.errors import SolverError

WARM_UP_SECONDS = 1.0  # Workers take about as long to start, so a solver gets them once it has this much work.
_MIN_SECONDS = 2e-3  # A batch with less work is not worth sending.
_KEPT = 64  # Solvers that a worker keeps, built, for later batches.
_COMMAND = "import sys; sys.path[:] = sys.argv[1:]; from rulebound.solvers.libraries.workers import serve; serve()"

_tokens = itertools.count()
_idle: list["_Worker"] = []
_started: set["_Worker"] = set()
_is_worker = False


class Spread:
    """Spreads the calls of a picklable solver's `solve` over the cores. `seconds` is a rough time for one."""

    def __init__(self, solver: Any, seconds: float) -> None:
        self.solver, self.seconds = solver, seconds
        self._token, self._work = next(_tokens), 0.0

    def solve_all(self, jobs: Sequence[tuple]) -> list[Any]:
        """`[solver.solve(*job) for job in jobs]`. No worker is still at work when it returns or raises."""
        work = len(jobs) * self.seconds
        self._work += work
        count = min(thread_count(), len(jobs))
        if count < 2 or work < _MIN_SECONDS or self._work < WARM_UP_SECONDS:
            return [self.solver.solve(*job) for job in jobs]
        workers, results = [_take_worker() for _ in range(count)], [None] * len(jobs)

        def task(thread: int, index: int) -> None:
            results[index] = workers[thread].call(self._token, self.solver, jobs[index])

        def stop() -> None:
            for worker in workers:
                worker.process.kill()

        try:
            share_out(task, len(jobs), count, stop)
        except BaseException:
            for worker in workers:
                worker.close()
            raise
        _idle.extend(workers)
        return results

    def solve_apart(self, *job: Any) -> Any:
        """`solver.solve(*job)` in a worker, where Ctrl-C can end it."""
        worker = _take_worker()
        try:
            result = run_apart(lambda: worker.call(self._token, self.solver, job), worker.process.kill)
        except BaseException:
            worker.close()
            raise
        _idle.append(worker)
        return result


def is_worker() -> bool:
    return _is_worker


class _Worker:
    def __init__(self) -> None:
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _COMMAND, *map(os.fspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        self._known: set[int] = set()
        _started.add(self)

    def call(self, token: int, solver: Any, job: tuple) -> Any:
        new = token not in self._known
        if new and len(self._known) == _KEPT:
            self._known.clear()
        self._known.add(token)
        try:
            self.process.stdin.write(pickle.dumps((token, solver if new else None, job)))
            self.process.stdin.flush()
            result = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise SolverError(
                f"a worker process ended with code {self.process.wait()}, perhaps for lack of memory; "
                "torch.set_num_threads(1) keeps all solves in this process"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        _started.discard(self)


def _take_worker() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.process.poll() is None:
            return worker
        worker.close()


@atexit.register
def close_workers() -> None:
    """End the idle workers. New ones start when they are needed."""
    while _idle:
        _idle.pop().close()


def _disown() -> None:
    """In a forked child: the workers are the parent's, and these copies of their pipes would keep them alive."""
    for worker in _started:
        worker.process.stdin.raw.close()
        worker.process.stdout.raw.close()
        worker.process.returncode = 0
    _started.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def serve() -> None:
    """A worker's life. What a solver prints goes to the standard error stream, clear of the replies."""
    global _is_worker
    _is_worker = True
    replies, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(2, 1)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0 if isinstance(sys.exception(), EOFError) else 1)

    threading.Thread(target=listen, daemon=True).start()
    solvers: dict[int, Any] = {}
    while True:
        token, solver, job = requests.get()
        if solver is not None:
            if len(solvers) == _KEPT:  # `_Worker.call` forgets them at the same request.
                solvers.clear()
            solvers[token] = solver
        try:
            result = solvers[token].solve(*job)
        except Exception as error:
            result = error
        replies.write(pickle.dumps(result))
        replies.flush()
