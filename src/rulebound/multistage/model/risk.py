"""Risk measures of a batch of total costs."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from rulebound.errors import ModelError


@dataclass(frozen=True)
class CVaR:
    """`weight` times the mean of the worst `1 − level` of total costs, plus `1 − weight` times the mean of all.

    `CVaR(0.95)` is the mean of the worst 5%, and `CVaR(0)` the plain mean. Calling it on costs gives that number.
    """

    __module__ = "rulebound.multistage"

    level: float
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.level, Real) or not 0 <= self.level < 1:
            raise ModelError(f"the level of CVaR must be in [0, 1), as 0.95 is for the worst 5%, but is {self.level!r}")
        if not isinstance(self.weight, Real) or not 0 <= self.weight <= 1:
            raise ModelError(f"the weight of CVaR must be in [0, 1], but is {self.weight!r}")

    @property
    def is_mean(self) -> bool:
        """Whether this is the plain mean: the tail is everything, or has no weight."""
        return not (self.level and self.weight)

    def __call__(self, costs: Any, probabilities: np.ndarray | None = None) -> Any:
        """The measure of `costs` `[B]`: a float, or for a tensor a differentiable one."""
        if hasattr(costs, "detach"):
            return costs @ costs.new_tensor(self.weights(costs.detach().cpu().numpy(), probabilities))
        return float(self.weights(np.asarray(costs), probabilities) @ costs)

    def weights(self, costs: np.ndarray, probabilities: np.ndarray | None = None) -> np.ndarray:
        """Each cost's share in the measure, which is also its derivative. Equal costs share by their probabilities."""
        mass = np.ones(len(costs)) if probabilities is None else np.asarray(probabilities, float)
        total = mass.sum()
        if self.is_mean:
            return mass / total
        rank = np.unique(costs, return_inverse=True)[1]
        ties, tail = np.bincount(rank, mass), (1 - self.level) * total
        inside = np.clip(tail - (total - ties.cumsum()), 0, ties) / np.where(ties > 0, ties, 1)
        return mass * (self.weight * inside[rank] / tail + (1 - self.weight) / total)

    def influences(self, costs: np.ndarray, probabilities: np.ndarray | None = None) -> np.ndarray:
        """`[B]`: numbers whose mean is the measure, by the formula of Rockafellar and Uryasev."""
        threshold = np.quantile(costs, self.level, method="inverted_cdf", weights=probabilities)
        tail = threshold + np.maximum(costs - threshold, 0) / (1 - self.level)
        return self.weight * tail + (1 - self.weight) * costs

    def stderr(self, costs: np.ndarray, probabilities: np.ndarray | None = None) -> float:
        """The measure's standard error for costs that were drawn independently; NaN for a single one."""
        if len(costs) < 2:
            return np.nan
        values, shares = self.influences(costs, probabilities), MEAN.weights(costs, probabilities)
        return float(np.linalg.norm(shares * (values - shares @ values)) * np.sqrt(len(costs) / (len(costs) - 1)))


MEAN = CVaR(0.0, 0.0)


def check_risk(risk: Any) -> CVaR:
    if risk is not None and not isinstance(risk, CVaR):
        raise ModelError(f"risk must be None or such as ms.CVaR(0.95), but is {risk!r}")
    return risk or MEAN
