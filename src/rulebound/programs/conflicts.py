"""Shrink a set of constraints that cannot hold together."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def shrink(items: Sequence[T], is_conflict: Callable[[list[T]], bool], trials: int, most: float = math.inf) -> list[T]:
    """Drop runs of `items`, long and early ones first, for as long as the rest are proved to conflict.

    It settles for what is left after so many `trials`, or once more than `most` items are known to be needed.
    """
    needed: list[T] = []
    runs = [items] if len(items) else []
    for _ in range(trials):
        if not runs or len(needed) > most:
            break
        run = runs.pop()
        if is_conflict([*needed, *(item for other in runs for item in other)]):
            continue
        if len(run) == 1:
            needed += run
        else:
            runs += [run[len(run) // 2 :], run[: len(run) // 2]]
    return needed + [item for run in reversed(runs) for item in run]
