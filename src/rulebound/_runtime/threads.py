"""One thread pool for all kernels.

Numba's `parallel=True` kills forked `DataLoader` workers, changes torch's thread count or aborts under concurrent
callers, depending on its back end. Kernels therefore release the GIL and run on this pool.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MAX_THREADS = 256  # The pool starts a thread only when all others are busy.
_POLL_SECONDS = 0.05
_pool = ThreadPoolExecutor(_MAX_THREADS, "rulebound")


class _Thread(threading.local):
    is_pooled = False
    failures: tuple[list[BaseException], ...] = ()  # Of each `run_threads` that this thread is working for.


_thread = _Thread()


def _rebuild_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MAX_THREADS, "rulebound")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_rebuild_pool)  # A child inherits the pool but none of its threads.


def thread_count() -> int:
    """`torch.get_num_threads()`, or the number of cores in a program that has not loaded torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else os.cpu_count() or 1


def run_threads(task: Callable[[int], T], count: int, cancel: Callable[[], None] | None = None) -> list[T]:
    """Return `[task(0), ..., task(count - 1)]`, computed at the same time. No task outlives the call.

    The caller runs `task(0)` itself, unless `cancel` is given: then it only waits, so that it sees Ctrl-C at once,
    and calls `cancel`, which must make the tasks return soon.
    """
    if count == 1 and cancel is None:
        return [task(0)]
    own = 0 if cancel else 1
    failure: list[BaseException] = []
    futures = [_pool.submit(_work, (*_thread.failures, failure), task, index) for index in range(own, count)]
    try:
        return [task(index) for index in range(own)] + [future.result() for future in futures]
    except BaseException as error:
        failure.append(error)
        if cancel:
            cancel()
        wait(futures)
        raise


def run_apart(task: Callable[[], T], stop: Callable[[], None], *, is_brief: bool = False) -> T:
    """Return `task()`, a library's solve that releases the GIL, computed on one of the pool's threads.

    After Ctrl-C, here or in a `run_threads` that led here, this calls `stop` and raises at once, and the task is left
    to end by itself. A task that `is_brief` stays on this thread, if that is one of the pool's.
    """
    if is_brief and _thread.is_pooled:
        return task()
    future = _pool.submit(_work, (), task)
    try:
        while not wait([future], _POLL_SECONDS).done:
            if any(_thread.failures):
                raise CancelledError
    except BaseException:
        stop()
        raise
    return future.result()


def _work(failures: tuple[list[BaseException], ...], task: Callable[..., T], *arguments: Any) -> T:
    _thread.is_pooled, _thread.failures = True, failures
    return task(*arguments)


class Spares(Generic[T]):
    """Workspaces that calls borrow, so that no two threads use the same one. A copy starts with none."""

    def __init__(self) -> None:
        self._idle: list[T] = []

    def take(self, make: Callable[[], T]) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            return make()

    def give_back(self, *workspaces: T) -> None:
        self._idle += workspaces

    @contextlib.contextmanager
    def borrow(self, make: Callable[[], T], count: int = 1) -> Iterator[list[T]]:
        """`count` workspaces. After an error they are dropped, since they may have been left in any state."""
        workspaces = [self.take(make) for _ in range(count)]
        yield workspaces
        self.give_back(*workspaces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spares, ()
