"""Numbered tasks of uneven length, shared among the pool's threads."""

from collections.abc import Callable

from rulebound._runtime.threads import run_threads, thread_count


def share_out(
    task: Callable[[int, int], None], count: int, threads: int | None = None, stop: Callable[[], None] | None = None
) -> None:
    """Call `task(thread, index)` for each index below `count`, on whichever thread is free.

    After an error or Ctrl-C no further task starts. `stop`, if given, must end those that are running.
    """
    pending = list(range(count - 1, -1, -1))
    errors: list[BaseException] = []

    def cancel() -> None:
        pending.clear()
        if stop:
            stop()

    def work(thread: int) -> None:
        try:
            while (index := _next(pending)) is not None:
                task(thread, index)
        except BaseException as error:
            errors.append(error)
            cancel()
            raise

    try:
        run_threads(work, max(1, min(threads or thread_count(), count)), cancel if stop else None)
    except Exception as error:
        if errors and error is not errors[0]:
            raise errors[0] from None  # The others follow from stopping.
        raise


def _next(pending: list[int]) -> int | None:
    try:
        return pending.pop()
    except IndexError:
        return None
