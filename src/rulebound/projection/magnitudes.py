"""Samples sorted by the orders of magnitude of their inputs, so that each group is solved in units that suit it."""

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.programs.program import INFINITE
from rulebound.solvers.outputs import MAX_INPUT

_OCTAVES = 20  # Samples whose inputs are alike to within so many powers of two share their units.
_LEAST_USUAL, _MOST_USUAL = 2.0 ** (-_OCTAVES / 2), 2.0 ** (_OCTAVES / 2)

# For each input a byte, its order of magnitude; and the samples, where None stands for all.
Group = tuple[bytes, np.ndarray | None]


class Magnitudes:
    """θ begins with the inputs: parameters of the given `sizes`, and then any predictions, which have `scales`."""

    def __init__(self, sizes: list[int], scales: np.ndarray) -> None:
        self._sizes = np.array([*sizes, len(scales)] if len(scales) else sizes, np.int64)
        self._starts, self._units = np.cumsum(self._sizes) - self._sizes, np.append(np.ones(sum(sizes)), scales)
        self._inverses = 1 / self._units

    def group(self, theta: np.ndarray, is_wanted: np.ndarray | None) -> list[Group]:
        """The wanted samples whose inputs are valid."""
        are_all_wanted = is_wanted is None or is_wanted.all()
        if not len(theta):
            return []
        if not len(self._sizes):
            return [(b"", None if is_wanted is None or are_all_wanted else np.flatnonzero(is_wanted))]
        is_finite = theta.shape[1] == len(self._units) or np.isfinite(theta).all()
        if are_all_wanted and is_finite and _are_usual(theta, self._inverses, self._starts):
            return [(bytes(len(self._sizes)), None)]
        sizes = np.abs(theta[:, : len(self._units)]) / self._units
        largest = np.maximum.reduceat(sizes, self._starts, axis=1)
        is_valid = (np.abs(theta) <= MAX_INPUT).all(axis=1)
        if is_wanted is not None:
            is_valid &= is_wanted
        if not largest.max(initial=0.0) < INFINITE:  # An infinite limit says nothing of the others.
            largest = np.maximum.reduceat(np.where(sizes < INFINITE, sizes, 0.0), self._starts, axis=1)
        levels = ((np.frexp(largest)[1] - 1 + _OCTAVES // 2) // _OCTAVES).astype(np.int8)
        if is_valid.all() and (levels == levels[0]).all():
            return [(levels[0].tobytes(), None)]
        kinds = np.unique(levels[is_valid], axis=0)
        return [(kind.tobytes(), np.flatnonzero(is_valid & (levels == kind).all(axis=1))) for kind in kinds]

    def typical(self, levels: bytes) -> np.ndarray:
        """Inputs of a group's sizes."""
        return self._units * np.exp2(_OCTAVES * np.frombuffer(levels, np.int8).astype(float)).repeat(self._sizes)


@kernel(_nrt=False)
def _are_usual(theta: np.ndarray, inverses: np.ndarray, starts: np.ndarray) -> bool:
    """Whether in each sample, each input's largest entry is of the usual size. Input k begins at `starts[k]`, and
    entries are measured by `inverses`."""
    for b in range(len(theta)):
        for k in range(len(starts)):
            part = slice(starts[k], starts[k + 1] if k + 1 < len(starts) else len(inverses))
            values, factors, enough, within = theta[b, part], inverses[part], 0, 0
            for j in range(len(values)):
                enough += abs(values[j]) * factors[j] >= _LEAST_USUAL
                within += abs(values[j]) * factors[j] < _MOST_USUAL
            if not enough or within < len(values):
                return False
    return True
