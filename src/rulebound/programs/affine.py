"""Vectors that are affine in a sample's parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel

if TYPE_CHECKING:
    from scipy import sparse


class Affine(NamedTuple):
    """A vector that depends on parameters θ: `base`, plus `slope[e] · θ[parameter[e]]` at each `index[e]`."""

    base: np.ndarray
    index: np.ndarray  # type: ignore[assignment]  # Hides tuple.index, which nobody needs here.
    parameter: np.ndarray
    slope: np.ndarray

    @staticmethod
    def of(base: Sequence[float] | np.ndarray, slopes: Sequence[tuple[int, int, float]] = ()) -> "Affine":
        """From a base and `(index, parameter, slope)` triples."""
        index, parameter, slope = np.array(slopes, dtype=float).reshape(-1, 3).T
        return Affine(np.array(base, dtype=float), index.astype(np.int64), parameter.astype(np.int64), slope.copy())

    @staticmethod
    def stack(parts: Sequence["Affine"]) -> "Affine":
        """The parts end to end."""
        starts = np.cumsum([0] + [len(part.base) for part in parts])
        moved = [part._replace(index=part.index + start) for part, start in zip(parts, starts, strict=False)]
        return Affine(*(np.concatenate(field) for field in zip(*moved, strict=True)))

    def at(self, theta: np.ndarray) -> np.ndarray:
        """The vector at `theta` `[..., p]`."""
        result = np.empty((*theta.shape[:-1], len(self.base)))
        result[...] = self.base
        if len(self.index) and result.size:
            given = theta.reshape(-1, theta.shape[-1])
            _add_products(result.reshape(len(given), -1), *_plain(self.index, self.parameter, self.slope, given))
        return result

    def as_matrix(self, width: int) -> "sparse.csr_array":
        """Column 0 is the base, and the `width` others multiply θ."""
        from scipy import sparse

        count = len(self.base)
        places = np.append(np.arange(count), self.index), np.append(np.zeros(count, int), 1 + self.parameter)
        return sparse.csr_array((np.append(self.base, self.slope), places), (count, 1 + width))

    def times(self, factor: np.ndarray | float) -> "Affine":
        factors = np.broadcast_to(factor, self.base.shape)
        return self._replace(base=self.base * factors, slope=self.slope * factors[self.index])

    def pull_back(self, gradient: np.ndarray, width: int, total: np.ndarray | None = None) -> np.ndarray:
        """`[B, width]`: the gradient in θ, given that in the vector. It is added to `total`, if there is one."""
        total = np.zeros((len(gradient), width)) if total is None else total
        if len(self.index):
            _add_products(total, *_plain(self.parameter, self.index, self.slope, gradient))
        return total

    def scatter(self, places: np.ndarray, size: int) -> "Affine":
        """A vector of `size` to which element `i` is added at `places[i]`, or left out where that is negative."""
        kept, moving = places >= 0, places[self.index] >= 0
        base = np.bincount(places[kept], self.base[kept], size).astype(float)
        return Affine(base, places[self.index[moving]], self.parameter[moving], self.slope[moving])


def _plain(first: np.ndarray, second: np.ndarray, *numbers: np.ndarray) -> list[np.ndarray]:
    """Two arrays of indices and some of floats, in the types that the kernels are compiled for."""
    indices = [np.ascontiguousarray(part, np.int64).view(np.uint64) for part in (first, second)]
    return indices + [np.ascontiguousarray(part, np.float64) for part in numbers]


@kernel
def _add_products(
    out: np.ndarray, target: np.ndarray, source: np.ndarray, slope: np.ndarray, given: np.ndarray
) -> None:
    assert len(given) == len(out) and source.max() < given.shape[1] and target.max() < out.shape[1]
    for b in range(len(out)):
        for e in range(len(slope)):
            out[b, target[e]] += slope[e] * given[b, source[e]]


@kernel
def are_shared(theta: np.ndarray, parameters: np.ndarray) -> bool:
    """Whether there are samples, and they all agree in these parameters, which are unsigned."""
    for b in range(1, len(theta)):
        for j in parameters:
            if theta[b, j] != theta[0, j]:
                return False
    return len(theta) > 0
