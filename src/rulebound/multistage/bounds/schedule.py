"""How many paths each iteration follows, and how far.

A cut is worth most if the next path can use it, so iterations start with one path. They widen slowly, until a call of
the solver is worth its overhead, and fast once most cuts add nothing, to look for the states that still need one.
"""

import math

import numpy as np

from rulebound.multistage.model.graph import Graph

_SOLVES_PER_CALL, _MOST_SOLVES = 400, 2**18
_ITERATIONS_PER_PATH = 6
_THOROUGH = 1000  # So many paths, and so many for each fork, stand for all of them.
_THOROUGH_PER_FORK = 4
_IDLE, _BUSY = 0.1, 0.4  # Shares of states that get a cut.
_TAIL = 1e-3  # On a cycle, paths end when the discount has come to this.
_LONGEST = 20_000
_SWEEP_GROWTH, _SWEEP_SOLVES = 4, 4096


class Schedule:
    """`iteration` counts those that have been made before."""

    def __init__(self, graph: Graph, discount: float, iteration: int) -> None:
        forks = max(layer.chances.shape[0] for layer in graph.layers)
        branches = max(np.diff(layer.chances.indptr).mean() for layer in graph.layers[1:] or graph.layers)
        self._usual = max(4, math.ceil(_SOLVES_PER_CALL / branches), forks)
        self._most = max(1, min(max(_THOROUGH, _THOROUGH_PER_FORK * forks), int(_MOST_SOLVES / branches)))
        self._step = max(1 / _ITERATIONS_PER_PATH, forks / branches / _ITERATIONS_PER_PATH)
        self._most_swept = math.ceil(_SWEEP_SOLVES / branches)
        self._period = self._longest = len(graph.layers)
        if graph.cycle is not None:
            self._longest += min(math.ceil(math.log(_TAIL) / math.log(discount)), _LONGEST)
        self._iteration, self._boost, self._pace, self._swept = iteration, 1, 0.0, _SWEEP_GROWTH**2
        self._width, self._length = 1, self._period

    def plan(self, seconds: float) -> tuple[int, int]:
        """The width and length of the next iteration, which should take less than `seconds`."""
        self._length = min(self._longest, self._period * 2 ** min(1 + self._iteration, 20))
        width = min(self._boost * min(1 + int(self._step * self._iteration), self._usual), self._most)
        self._width = int(max(1, min(width, seconds / (self._pace * self._length) if self._pace else width)))
        return self._width, self._length

    def swept(self) -> int:
        """With whole states in bits: how many of those beside its paths the next sweep gives a cut.

        Such a cut is exact at one state only, so paths alone would try all its neighbours one iteration at a time.
        """
        self._swept = min(_SWEEP_GROWTH * self._swept, self._most_swept)
        return self._swept

    def is_thorough(self, exhaustive: bool) -> bool:
        """Whether the last iteration saw enough of the paths to judge convergence by."""
        return self._length == self._longest and (exhaustive or self._width == self._most)

    def learn(self, seconds: float, yield_: float, quiet: bool) -> None:
        """The last iteration took `seconds`, and gave cuts to the share `yield_` of its states."""
        self._iteration, self._pace = self._iteration + 1, seconds / (self._width * self._length)
        if quiet or yield_ < _IDLE:
            self._boost = min(2 * self._boost, self._most)
        elif yield_ > _BUSY:
            self._boost = max(self._boost // 2, 1)
