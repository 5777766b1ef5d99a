"""The cuts of one layer: for each fork, a convex function below the expected cost from there on."""

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.programs.recourse import Functions
from rulebound.solvers.simplex.basis import add_scaled
from rulebound.solvers.vectors import copy_to

_FIRST_CAPACITY, _FIRST_PRUNING = 4, 64
_PRUNING_GROWTH = 1.5
_BLOCK = 2**18  # Numbers that pruning weighs at once.


@step(fastmath={"contract"})
def _height(functions: Functions, fork: int, state: np.ndarray, weight: float, heights: np.ndarray) -> float:
    """The highest at `state` of the fork's floor and cuts, or if `weight` is 0 of zero and its feasibility cuts."""
    n, table, size = len(state), functions.table[fork], functions.sizes[fork]
    copy_to(table[n, :size], heights)
    for j in range(n):
        add_scaled(heights[:size], state[j], table[j, :size])
    highest = functions.floors[fork] if weight else 0.0
    for k in range(size):
        if heights[k] > highest and table[n + 1, k] == weight:
            highest = heights[k]
    return highest


@kernel
def _heights(functions: Functions, forks: np.ndarray, states: np.ndarray, result: np.ndarray) -> None:
    heights = np.empty(functions.table.shape[2])
    for b in range(len(forks)):
        result[b] = _height(functions, forks[b], states[b], 1.0, heights)


@kernel
def _add(
    functions: Functions,
    points: np.ndarray,
    forks: np.ndarray,
    states: np.ndarray,
    cuts: np.ndarray,
    least: np.ndarray,
    gains: np.ndarray,
) -> None:
    n, heights = states.shape[1], np.empty(functions.table.shape[2])
    for b in range(len(forks)):
        fork = forks[b]
        gains[b] = cuts[b, n] - _height(functions, fork, states[b], cuts[b, n + 1], heights)
        for j in range(n):
            gains[b] += cuts[b, j] * states[b, j]
        if gains[b] > least[b]:
            for j in range(n + 2):
                functions.table[fork, j, functions.sizes[fork]] = cuts[b, j]
            copy_to(states[b], points[fork, functions.sizes[fork]])
            functions.sizes[fork] += 1


class Pool:
    """`functions` holds the cuts, and `points` `[F, capacity, n]` the state at which each was made."""

    def __init__(self, forks: int, n: int, floor: float = -np.inf) -> None:
        table = np.zeros((forks, n + 2, _FIRST_CAPACITY))
        self.functions = Functions(table, np.zeros(forks, np.int64), np.full(forks, floor))
        self.points = np.zeros((forks, _FIRST_CAPACITY, n))
        self._prune_at = np.full(forks, _FIRST_PRUNING)

    @staticmethod
    def of(floors: np.ndarray, forks: np.ndarray, states: np.ndarray, cuts: np.ndarray) -> "Pool":
        """From `floors` `[F]` and what `listed` gave."""
        pool = Pool(len(floors), states.shape[1])
        pool.functions.floors[:] = floors
        pool.add(forks, states, cuts, np.full(len(forks), -np.inf))
        return pool

    def heights(self, forks: np.ndarray, states: np.ndarray) -> np.ndarray:
        """`[B]`: what the cuts say that each state costs."""
        result = np.empty(len(forks))
        _heights(self.functions, forks, np.ascontiguousarray(states), result)
        return result

    def add(self, forks: np.ndarray, states: np.ndarray, cuts: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Keep those of `cuts` `[B, n + 2]` that gain more than `least` `[B]` at their states. Returns the gains."""
        table, sizes, _ = self.functions
        if (needed := (sizes + np.bincount(forks, minlength=len(sizes))).max()) > table.shape[2]:
            more = needed + needed // 2 - table.shape[2]
            self.functions = self.functions._replace(table=np.pad(table, ((0, 0), (0, 0), (0, more))))
            self.points = np.pad(self.points, ((0, 0), (0, more), (0, 0)))
        gains = np.empty(len(forks))
        _add(self.functions, self.points, forks, np.ascontiguousarray(states), np.ascontiguousarray(cuts), least, gains)
        return gains

    def listed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cut's fork, state and numbers, as `add` takes them."""
        forks, places = np.nonzero(np.arange(self.points.shape[1]) < self.functions.sizes[:, None])
        return forks, self.points[forks, places], np.ascontiguousarray(self.functions.table[forks, :, places])

    def prune(self, bits: int) -> None:
        """Where cuts have piled up, drop those that are not the highest at any of their states (de Matos et al.).

        A cut in the last states, which are `bits`, is high at one state only, so the others need not match it.
        """
        n, sizes = self.points.shape[2], self.functions.sizes
        for fork in np.flatnonzero(sizes >= self._prune_at):
            table, points = self.functions.table[fork, :, : sizes[fork]], self.points[fork, : sizes[fork]]
            kept = table[n + 1] == 0  # Feasibility cuts all stay.
            plain = ~kept & ~table[n - bits : n].any(0)
            rivals = (plain, ~kept) if bits else (plain,)
            for priced in filter(len, map(np.flatnonzero, rivals)):
                planes, places = table[: n + 1, priced], np.column_stack([points[priced], np.ones(len(priced))])
                for part in np.array_split(places, 1 + len(priced) ** 2 // _BLOCK):
                    kept[priced[(part @ planes).argmax(1)]] = True
            sizes[fork] = size = kept.sum()
            table[:, :size], points[:size] = table[:, kept], points[kept]
            self._prune_at[fork] = max(_PRUNING_GROWTH * size, self._prune_at[fork] + 1)
