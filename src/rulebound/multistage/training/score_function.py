"""Gradients for stages whose cost jumps, from how it responds to noise in the targets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_number, check_positive
from rulebound.errors import ModelError
from rulebound.multistage.model.risk import CVaR
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.training.batches import Batch
from rulebound.multistage.training.estimators import Estimate, Estimator, Pathwise, pulls
from rulebound.multistage.training.imitation import CutImitation, imitate, myopic_teacher
from rulebound.multistage.training.teachers import good_cuts, has_few_states, has_whole_states

# The pulls of `Pathwise`, as shares of each state's worth. They are stronger here, to be felt through the noise.
_PULL = {0.0: 0.03, 0.7: 0.03, 1.0: 1.0}  # On missed targets, by the progress of training.
_STRAY = 2e-3  # On proposals that `Policy.restrict` moved.
_IMITATION = 0.2  # The share of training in which to imitate the myopic policy, where that is the better start.
_FEW_STATES, _FEW_TARGETS = 3, 100  # With more of both in a scenario, the score function is too noisy to lead.


@dataclass(frozen=True)
class ScoreFunction(Estimator):
    """The gradient of the cost when Gaussian noise is added to the targets. It sees set-up costs, which duals miss.

    Each scenario is run twice, with the noise `±σ ε`, so that each run is the other's baseline. The gradient in the
    proposal of stage `t` is `ε_t (C⁺ − C⁻) / 2σ`, where `C` is the cost from that stage on.

    Args:
        noise: `σ` at the start and at the end of training, as shares of each state's typical step. It falls
            geometrically between them.
        pathwise: the share of the gradient that comes from `Pathwise` instead, at the price of a third run. That has
            far less variance, but holds the integers fixed or relaxed, as the problem's `integer_gradients` says.
        imitation: the share of training, from its start, in which the policy only learns to act as the myopic one.
    """

    __module__ = "rulebound.multistage"

    noise: tuple[float, float] = (1.0, 0.03)
    pathwise: float = 0.0
    imitation: float = 0.0

    def __post_init__(self) -> None:
        if np.shape(self.noise) != (2,):
            raise ModelError(f"noise must be its size at the start and at the end, as (1, 0.03), not {self.noise!r}")
        for size in self.noise:
            check_positive(size, "the noise")
        check_number(self.pathwise, "pathwise", 0, 1)
        check_number(self.imitation, "imitation", 0, 1)

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        problem, (first, last) = batch.problem, self.noise
        if batch.progress < self.imitation:
            return imitate(policy, batch, myopic_teacher)
        spread = first * (last / first) ** batch.progress * problem.calibration.step
        draw = batch.generator.standard_normal((batch.size, problem.horizon, problem.state_size))
        draw = draw[batch.part] * problem.steered
        # The score accounts for all that follows from a target, so no gradient may flow back through the states too.
        minus, plus = (batch.rollout(policy, sign * spread * draw, feedback=False) for sign in (-1, 1))
        gradient = _advantages(plus, minus, batch.risk, batch.weights)[:, :, None] * draw / spread
        extra = (_surrogate(plus, gradient, batch) + _surrogate(minus, gradient, batch)) / 2
        if not self.pathwise:
            return Estimate(plus, torch.zeros_like(extra), extra)
        path, costs, own, _ = Pathwise()(policy, batch)
        return Estimate(path, self.pathwise * costs, self.pathwise * own + (1 - self.pathwise) * extra)


def _advantages(plus: Path, minus: Path, risk: CVaR, weights: np.ndarray) -> np.ndarray:
    """`[B, T]`: half the difference between the runs in all that each stage's target can affect. Zero if one failed."""
    costs = np.array([plus.cost.detach().numpy(), minus.cost.detach().numpy()])
    to_go, totals = costs[:, :, ::-1].cumsum(2)[:, :, ::-1], costs.sum(2, keepdims=True)
    solved, chances = ~np.isnan(totals), np.broadcast_to(weights[:, None], totals.shape)
    if not risk.is_mean and chances[solved].any():
        threshold = np.quantile(totals[solved], risk.level, method="inverted_cdf", weights=chances[solved])
        excess = np.maximum(totals - threshold, 0) / (1 - risk.level)
        to_go = (1 - risk.weight) * to_go + risk.weight * excess
    return np.nan_to_num(to_go[0] - to_go[1]) / 2


def _surrogate(path: Path, gradient: np.ndarray, batch: Batch) -> Tensor:
    """`[B]`: a loss whose gradient in the proposals is `gradient` plus the pulls, which pass through `restrict`."""
    stray, missed = pulls(path, batch, _STRAY, _PULL)
    return (path.proposals * (torch.from_numpy(gradient) + stray + missed)).sum((1, 2))


def default_estimator(problem: Problem, risk: CVaR) -> Estimator:
    """The one place where an estimator is chosen for a problem."""
    if not any(form.is_discrete for form in set(problem.forms)):
        return Pathwise()
    cuts = good_cuts(problem) if risk.is_mean else None
    if cuts is not None:
        return CutImitation(cuts, detours=has_few_states(problem))
    if has_whole_states(problem, problem.calibration.states):  # Their pathwise gradients are zero.
        if problem.calibration.is_myopic_near:
            return ScoreFunction(noise=(0.3, 0.03), imitation=_IMITATION)
        return ScoreFunction()
    if problem.steered.any(0).sum() > _FEW_STATES and problem.steered.sum() > _FEW_TARGETS:
        return ScoreFunction(noise=(0.2, 0.03), pathwise=0.9)
    return ScoreFunction()
