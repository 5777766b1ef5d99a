"""Vectors that are affine in a sample's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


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
        result = np.tile(self.base, (*theta.shape[:-1], 1))
        np.add.at(result.T, self.index, (theta[..., self.parameter] * self.slope).T)
        return result

    def times(self, factor: np.ndarray | float) -> "Affine":
        factors = np.broadcast_to(factor, self.base.shape)
        return self._replace(base=self.base * factors, slope=self.slope * factors[self.index])

    def pull_back(self, gradient: np.ndarray, width: int) -> np.ndarray:
        """`[B, width]`: the gradient in θ, given that in the vector."""
        result = np.zeros((len(gradient), width))
        np.add.at(result.T, self.parameter, (gradient[:, self.index] * self.slope).T)
        return result

    def scatter(self, places: np.ndarray, size: int) -> "Affine":
        """A vector of `size` to which element `i` is added at `places[i]`, or left out where that is negative."""
        kept, moving = places >= 0, places[self.index] >= 0
        base = np.bincount(places[kept], self.base[kept], size).astype(float)
        return Affine(base, places[self.index[moving]], self.parameter[moving], self.slope[moving])
