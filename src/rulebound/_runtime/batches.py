"""Running a kernel over a batch of samples, on as many threads as pay, each with a workspace of its own."""

from collections.abc import Callable
from typing import TypeVar

from rulebound._runtime.tasks import share_out
from rulebound._runtime.threads import Spares, thread_count

W = TypeVar("W")

_THREAD_SECONDS = 2e-4  # So much work pays for waking one of the pool's threads.
_PIECE_SECONDS = 2e-2  # Ctrl-C is seen between pieces.
_PIECES_A_THREAD = 8  # Samples take uneven times, so a thread that is early takes more pieces.


def run_batch(
    call: Callable[[W, slice], None],
    count: int,
    spares: Spares[W],
    make: Callable[[], W],
    *,
    seconds: float,
    lanes: int = 1,
    stop: Callable[[W], None] | None = None,
) -> None:
    """Call `call(workspace, samples)` for slices that cover `range(count)`. `call` should release the GIL.

    Args:
        spares, make: where workspaces are kept between batches, and how a new one is made.
        seconds: a rough time for one sample.
        lanes: each slice but the last has a multiple of so many samples.
        stop: makes a running call return soon, after Ctrl-C or an error. Needed if one sample can take a second.
    """
    groups, group_seconds = -(-count // lanes), lanes * max(seconds, 1e-9)
    threads = max(1, min(thread_count(), groups, int(groups * group_seconds / _THREAD_SECONDS)))
    piece = groups
    if threads > 1:
        piece = max(groups // (threads * _PIECES_A_THREAD), int(_THREAD_SECONDS / group_seconds))
    size = lanes * max(1, min(piece, int(_PIECE_SECONDS / group_seconds)))
    with spares.borrow(make, threads) as workspaces:

        def task(thread: int, index: int) -> None:
            call(workspaces[thread], slice(index * size, min((index + 1) * size, count)))

        def stop_all() -> None:
            for workspace in workspaces:
                stop(workspace)  # type: ignore[misc]

        if size >= count > 0 and stop is None:
            task(0, 0)
        else:
            share_out(task, -(-count // size), threads, stop_all if stop else None)
