"""Running a search so that it ends by a deadline.

A round's *work* is the circuit's LUTs times the samples that it draws, plus what it would cost without any.
"""

import math
import time
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from rulebound.logic.fitting.draw import SamplePool
from rulebound.logic.fitting.search import GROWN, Effort, FitRecipe, FitTask, LutSearch

FEWEST_ROUNDS = 12
_FEWEST_SAMPLES = 1024
_IDLE_SAMPLES = 2000  # A round without samples costs as much as this many do.
_PROBE_LUTS, _PROBE_SAMPLES = 1000, 8192
# With less than this, a smaller circuit that gets it is more accurate. One of `_SMALL_LUTS` is always affordable.
_DECENT, _SMALL_LUTS = Effort(rounds=24, samples=64_000), 250


def draw_sizes(effort: Effort) -> np.ndarray:
    """The samples of each round. They grow from a quarter of the last round's, slowly at first."""
    return (effort.samples * 4 ** (np.linspace(0, 1, effort.rounds) ** 2 - 1)).astype(np.int64)


class Pace(NamedTuple):
    speed: float = math.inf  # Work a second.
    most_samples: float = math.inf  # That a draw can have.

    def work(self, luts: int, sizes: np.ndarray | int) -> float:
        return luts * float(np.sum(np.minimum(sizes, self.most_samples) + _IDLE_SAMPLES))

    def seconds(self, luts: int, effort: Effort) -> float:
        return self.work(luts, draw_sizes(effort)) / self.speed

    def affordable_luts(self, seconds: float) -> float:
        return max(seconds * self.speed / self.work(1, draw_sizes(_DECENT)), _SMALL_LUTS)


def measure_pace(task: FitTask, pool: SamplePool) -> Pace:
    """Time one round of a small search, which is thrown away. The round before it compiles the kernels."""
    luts, pace = min(task.luts, _PROBE_LUTS), Pace(most_samples=len(pool.weights))
    search = LutSearch(task._replace(luts=luts), pool, FitRecipe(), _DECENT, 0)
    search.step(GROWN, _FEWEST_SAMPLES)
    start = time.monotonic()
    search.step(GROWN, _PROBE_SAMPLES)
    return pace._replace(speed=pace.work(luts, _PROBE_SAMPLES) / (time.monotonic() - start + 1e-9))


def run(search: LutSearch, pace: Pace, deadline: float, bar: tqdm) -> None:
    """If the rounds would not end by the deadline, skip some, and if that is not enough keep the draws small."""
    sizes, luts = draw_sizes(search.effort), search.task.luts
    done, last, samples = 0, len(sizes) - 1, 0
    longest_skip = max(last // (2 * FEWEST_ROUNDS), 1)
    if search.recipe.strength:
        pace = pace._replace(most_samples=math.inf)
    while done <= last:
        start = time.monotonic()
        lag = max(pace.work(luts, sizes[done:]) / (max(deadline - start, 1e-9) * pace.speed), 1)
        skip = min(math.ceil(lag), longest_skip)
        least = samples if 2 * done > last else _FEWEST_SAMPLES  # A smaller draw would undo what has been learned.
        samples = int(sizes[done])
        if lag > skip:
            samples = max(int(pace.work(1, samples) * skip / lag) - _IDLE_SAMPLES, least)
        search.step(done / last, samples)
        if done / last >= GROWN:  # Until then, the circuit is smaller and its voters are new.
            pace = pace._replace(speed=pace.work(luts, samples) / (time.monotonic() - start + 1e-9))
        following = last + 1 if done == last else min(done + skip, last)
        bar.update(sizes[done:following].sum())
        done = following
