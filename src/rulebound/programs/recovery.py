"""The way back from a presolved program's answer to that of the program as it was."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel
from rulebound._runtime.structs import Struct

_LANES = 8


class _SparseMap(NamedTuple):
    start: np.ndarray
    place: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    width: int


class Recovery:
    """Element `i` of the full vector is `offset[i] + Σ weight · reduced[place]` over `rows[i]`."""

    def __init__(self, rows: Sequence[Mapping[int, float]], offset: np.ndarray, width: int) -> None:
        self.__setstate__(
            _SparseMap(
                start=np.cumsum([0, *map(len, rows)], dtype=np.int64),
                place=np.array([place for row in rows for place in row], np.uint32),
                weight=np.array([weight for row in rows for weight in row.values()], float),
                offset=offset,
                lower=np.full(len(rows), -np.inf),
                upper=np.full(len(rows), np.inf),
                width=width,
            )
        )

    def __getstate__(self) -> Any:
        return self._map

    def __setstate__(self, state: _SparseMap) -> None:
        self._map, self._struct = state, Struct(state)

    def keep_within(self, lower: np.ndarray, upper: np.ndarray) -> None:
        """Clip the full vector from now on. Its sums round, and a bound should hold exactly."""
        self._map.lower[:], self._map.upper[:] = lower, upper

    def apply(self, reduced: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The full vectors of a batch, whose reduced ones are `reduced[:, places]`."""
        full = np.empty((len(reduced), len(self._map.offset)))
        _recover(self._struct, np.ascontiguousarray(reduced), places, full)
        return full

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient `[B, width]` in the reduced vectors, given that in the full ones."""
        sparse_map = self._map
        rows = np.repeat(np.arange(len(sparse_map.offset)), np.diff(sparse_map.start))
        pulled = np.zeros((len(gradient), sparse_map.width))
        np.add.at(pulled.T, sparse_map.place, (gradient[:, rows] * sparse_map.weight).T)
        return pulled


@kernel(fastmath={"contract"})
def _recover(rows: _SparseMap, reduced: np.ndarray, places: np.ndarray, full: np.ndarray) -> None:
    lanes = np.zeros((rows.width + 1, _LANES))
    for first in range(0, len(reduced), _LANES):
        used = min(_LANES, len(reduced) - first)
        for lane in range(used):
            for j in range(rows.width):
                lanes[j, lane] = reduced[first + lane, places[j]]
        for i in range(len(rows.offset)):
            total = simd.splat(lanes, 0.0)
            for e in range(rows.start[i], rows.start[i + 1]):
                total += simd.splat(lanes, rows.weight[e]) * simd.load(lanes, rows.place[e])
            simd.store(lanes, rows.width, total + simd.splat(lanes, rows.offset[i]))
            for lane in range(used):
                full[first + lane, i] = min(max(lanes[rows.width, lane], rows.lower[i]), rows.upper[i])
