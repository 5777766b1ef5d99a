"""Huge inputs that only bar a variable, such as a prediction of −1e9, cut down so that they drown no other cost.

If the variable ends on the bound that its cost pushes it to, a higher cost would change nothing. So such an answer is
also that of the true input.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered

_GAP = 1e5  # A mask is this many times larger than the next input,
_CAP = 256.0  # and is cut down to this many times.


class Masks:
    """For the entries of θ that appear in one variable's cost and nowhere else, and for the predictions in L1."""

    def __init__(self, lowered: "Lowered", norm: str) -> None:
        program, model = lowered.program, lowered.model
        cost, shape = program.cost, (program.shape[1], lowered.width)
        slopes = sparse.csr_array((cost.slope, (cost.index, cost.parameter)), shape).tocoo()
        uses = [slopes.col, program.entries.parameter, program.shift.parameter]
        uses += [program.hessian.entries.parameter] if program.hessian else []
        uses += [program.rules.table.feature] if program.rules else []
        counts = np.bincount(np.concatenate(uses).astype(np.int64), minlength=lowered.width)
        is_own = (counts[slopes.col] == 1) & (slopes.row < model.num_columns) & (program.smooth is None)
        self._inputs, self._columns, self._slopes = slopes.col[is_own], slopes.row[is_own], slopes.data[is_own]
        self._program, self._scale = program, model.units.scale
        self._in_l1 = np.arange(lowered.num_given, lowered.num_inputs) if norm == "l1" else np.zeros(0, np.int64)

    def cap(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ with its masks cut down, and `[B, inputs]`, where each of their variables must then end, or NaN."""
        values, program, n = theta[:, self._inputs], self._program, len(self._in_l1)
        lower, upper = (ends + program.shift.at(theta) for ends in (program.lower, program.upper))
        sizes = np.abs(values)
        bounds = np.where(values * self._slopes > 0, lower[:, self._columns], upper[:, self._columns])
        ranked = np.sort(sizes, axis=1)
        is_gap = (ranked[:, 1:] / _GAP > ranked[:, :-1]) & (ranked[:, :-1] > 0) & (ranked[:, 1:] > _GAP)
        ordinary = np.where(is_gap, ranked[:, :-1], np.inf).min(axis=1, initial=np.inf, keepdims=True)
        caps = _CAP * np.maximum(np.maximum(ordinary, 1.0), np.abs(bounds))
        is_mask = (sizes > caps) & (sizes < np.inf)
        capped = theta.copy()
        capped[:, self._inputs] = np.where(is_mask, np.copysign(caps, values), values)
        room = _CAP * self._scale[:n]  # In L1, how far a prediction is outside its bounds changes no answer.
        capped[:, self._in_l1] = np.clip(theta[:, self._in_l1], lower[:, :n] - room, upper[:, :n] + room)
        return capped, np.where(is_mask, bounds, np.nan)

    def hold(self, ends: np.ndarray, points: np.ndarray) -> np.ndarray:
        """`[B]`: whether the points are answers to the true inputs too."""
        return (np.isnan(ends) | (points[:, self._columns] == ends)).all(axis=1)
