"""What training tells its callbacks and its caller."""

import functools
import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from rulebound.multistage.model.risk import MEAN
from rulebound.multistage.rollouts.evaluation import violation_share


@dataclass(frozen=True, eq=False)
class SampleLog:
    """One batch, over all ranks, before the policy's update. Skipped scenarios are NaN in the arrays."""

    __module__ = "rulebound.multistage"

    iteration: int  # The number of this batch, from 1.
    seconds: float  # Of training so far.
    scenarios: np.ndarray  # [B, T, W]
    costs: np.ndarray  # [B]
    penalties: np.ndarray  # [B]
    penalty_factor: float  # Where annealing stands.
    learning_rate: float
    infeasible: int = 0  # Scenarios that reached an infeasible stage. Their costs hold a charge for that.
    weights: np.ndarray | None = None  # [B], in the means. A rare outcome is drawn more often, and weighs less.

    @property
    def objectives(self) -> np.ndarray:
        return self.costs + self.penalties

    @functools.cached_property
    def cost(self) -> float:
        return self._mean(self.costs)

    @functools.cached_property
    def penalty(self) -> float:
        return self._mean(self.penalties)

    @property
    def objective(self) -> float:
        return self.cost + self.penalty

    @property
    def violation_share(self) -> float:
        return violation_share(self.cost, self.penalty)

    @property
    def skipped(self) -> int:
        return int(np.isnan(self.costs).sum())

    def _mean(self, values: np.ndarray) -> float:
        solved = ~np.isnan(self.costs)
        return MEAN(values[solved], None if self.weights is None else self.weights[solved])


@dataclass(repr=False)
class History:
    """One entry for each batch in every list, as in its `SampleLog`, and why training stopped."""

    __module__ = "rulebound.multistage"
    COLUMNS: ClassVar = ("seconds", "cost", "objective", "violation_share", "learning_rate", "infeasible", "skipped")

    seconds: list[float] = field(default_factory=list)
    cost: list[float] = field(default_factory=list)
    objective: list[float] = field(default_factory=list)
    violation_share: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    stopped: str = ""  # "num_batches", "max_seconds", "record" or "interrupt".
    infeasible: list[int] = field(default_factory=list)
    best_iteration: int = 0  # The policy has the weights that it had after so many batches.
    held_out_cost: float = math.nan  # Their cost on fresh scenarios, if the run was judged.
    myopic_cost: float = math.nan  # On the same scenarios; infinite if that policy fails more often.

    def append(self, log: SampleLog) -> None:
        row = [getattr(log, name) for name in self.COLUMNS]
        for name, value in zip(self.COLUMNS, row, strict=True):
            getattr(self, name).append(value)

    def __len__(self) -> int:
        return len(self.skipped)

    def __repr__(self) -> str:
        last = f" in {self.seconds[-1]:.1f} s, the last at a cost of {self.cost[-1]:,.7g}" if self else ""
        kept = f"; the weights are those after batch {self.best_iteration:,}" if self.best_iteration < len(self) else ""
        return f"History({len(self):,} batches{last}; stopped by {self.stopped}{kept})"
