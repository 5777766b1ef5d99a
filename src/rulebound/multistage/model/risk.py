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

    level: float
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.level, Real) or not 0 <= self.level < 1:
            raise ModelError(f"the level of CVaR must be in [0, 1), as 0.95 is for the worst 5%, but is {self.level!r}")
        if not isinstance(self.weight, Real) or not 0 <= self.weight <= 1:
            raise ModelError(f"the weight of CVaR must be in [0, 1], but is {self.weight!r}")

    def __call__(self, costs: Any) -> Any:
        """The measure of `costs` `[B]`: a float, or for a tensor a differentiable one."""
        if hasattr(costs, "detach"):
            return costs @ costs.new_tensor(self.weights(costs.detach().cpu().numpy()))
        return float(self.weights(np.asarray(costs)) @ costs)

    def weights(self, costs: np.ndarray) -> np.ndarray:
        """Each cost's share in the measure, which is also its derivative. Equal costs get equal shares."""
        _, rank, ties = np.unique(costs, return_inverse=True, return_counts=True)
        tail = (1 - self.level) * len(costs)
        inside = np.clip(tail - (len(costs) - ties.cumsum()), 0, ties) / ties
        return self.weight * inside[rank] / tail + (1 - self.weight) / len(costs)

    def stderr(self, costs: np.ndarray) -> float:
        """The measure's standard error for independent costs; NaN for a single one."""
        if len(costs) < 2:
            return np.nan
        excess = np.maximum(costs - np.quantile(costs, self.level, method="inverted_cdf"), 0) / (1 - self.level)
        return float(np.std(self.weight * excess + (1 - self.weight) * costs, ddof=1) / np.sqrt(len(costs)))


MEAN = CVaR(0.0, 0.0)


def check_risk(risk: Any) -> CVaR:
    if risk is not None and not isinstance(risk, CVaR):
        raise ModelError(f"risk must be None or such as ms.CVaR(0.95), but is {risk!r}")
    return risk or MEAN
