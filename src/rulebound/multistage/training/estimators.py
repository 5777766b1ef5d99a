"""How `train` turns a batch of scenarios into a gradient."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.multistage.policies.policy import inner_policy
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.training.batches import Batch

# The pulls, as shares of each state's worth. Stronger ones stall training in narrow valleys, and weaker ones leave
# proposals stranded where they have no gradient.
_PULL = {0.0: 1e-3, 0.5: 2e-4, 0.65: 2e-4, 0.85: 2e-2, 1.0: 0.2}  # On missed targets, by the progress of training.
_STRAY = 4e-4  # On proposals that `Policy.restrict` moved.
_OUTSIDE = 1e-2  # On proposals beyond the states' bounds, which stand still and so cost little to stay close to.
_ROUNDED = 0.03  # Within this share of a step, a pull is proportional to the distance.
_NOISE_ENDS = 0.7  # Early enough for the margins that noise teaches a policy to keep to wear off.


class Estimate(NamedTuple):
    """`train` descends `Σ weights · costs + mean(extra)`, with the weights that its risk measure gives `path.cost`."""

    path: Path
    costs: Tensor  # [B]; only its gradient matters.
    extra: Tensor  # [B]


class Estimator(ABC):
    """A way to estimate the gradient. One with `state_dict` and `load_state_dict` is part of checkpoints."""

    __module__ = "rulebound.multistage"

    @abstractmethod
    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate: ...


@dataclass(frozen=True)
class Pathwise(Estimator):
    """Gradients through the solves. `exact=True` descends `path.objective` itself.

    By default it descends the operating cost. The penalty's gradient is far larger and would drown that one, so a weak
    pull stands in for it: each missed target is drawn towards the state that was reached, which changes no state. The
    pull grows near the end, when the cost has settled. A policy's `exploration` adds noise that fades out.
    """

    __module__ = "rulebound.multistage"

    exact: bool = False

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        own, noise = None if self.exact else inner_policy(policy), None
        if own and (size := own.exploration * max(0.0, 1 - batch.progress / _NOISE_ENDS)):
            draw = batch.generator.standard_normal((batch.size, batch.problem.horizon, batch.problem.state_size))
            noise = draw[batch.part] * (size * batch.problem.calibration.step)
        path, costs, extra = self.estimate(batch.rollout(policy, noise), batch)
        return Estimate(
            path, costs, extra + (own.preference(torch.from_numpy(batch.scenarios), path.states) if own else 0)
        )

    def estimate(self, path: Path, batch: Batch) -> Estimate:
        """The estimate from a path that is already rolled out."""
        if self.exact:
            return Estimate(path, path.objective, torch.zeros_like(path.objective))
        stray, missed = pulls(path, batch, _STRAY, _PULL)
        return Estimate(path, path.cost.sum(1), (path.proposals * stray + path.targets * missed).sum((1, 2)))


def pulls(path: Path, batch: Batch, stray: float, schedule: dict[float, float]) -> tuple[Tensor, Tensor]:
    """`[B, T, n]` gradients that draw proposals to their targets, and targets to the states that were reached.

    Their strengths, `stray` and `schedule` by the progress of training, are shares of each state's worth.
    """
    problem, scales = batch.problem, batch.problem.calibration
    worth = problem.discount ** np.arange(problem.horizon)[:, None] * problem.steered * scales.worth
    pull = np.exp(np.interp(batch.progress, list(schedule), np.log(list(schedule.values()))))
    proposed, targets, states = (field.detach().numpy() for field in (path.proposals, path.targets, path.states))

    def force(distance: np.ndarray) -> Tensor:
        """The gradient of a Huber loss. A kink at zero would hold the network where it is, like friction."""
        return torch.from_numpy(np.clip(distance / (_ROUNDED * scales.step), -1, 1) * worth)

    outside = _OUTSIDE * force(proposed - proposed.clip(*problem.state_bounds))
    return stray * force(proposed - targets) + outside, float(pull) * force(targets - states[:, 1:])
