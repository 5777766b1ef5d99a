"""How `train` turns a batch of scenarios into a gradient."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.multistage.policies.policy import Policy, inner_policy
from rulebound.multistage.policies.target_policy import TargetPolicy
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.training.batches import Batch

Schedule = dict[float, float]  # Values by the progress of training, geometric in between.

# The pulls, as shares of each state's worth. Stronger ones stall training in narrow valleys, and weaker ones leave
# proposals stranded where they have no gradient.
_PULL = {0.0: 1e-3, 0.5: 2e-4, 0.65: 2e-4, 0.85: 2e-2, 1.0: 0.2}  # On missed targets, by the progress of training.
_PULL_GROWS = 0.65  # From this progress on.
_STRAY = 4e-4  # On proposals that `Policy.restrict` moved.
_OUTSIDE = 1e-2  # On proposals beyond the states' bounds, which stand still and so cost little to stay close to.
# The least pull on those and on missed targets, as a share of the cost's usual slope. About that share of noisy targets
# is then within reach, and only there does a target feel a rare, costly outcome.
_INWARD = {0.0: 0.3, 0.35: 0.3, 0.55: 1e-3}
_MAX_PULL_COST = 1e-3  # What the growing pull may add to a scenario's cost, as a share, and so take from the policy.
_ROUNDED = 0.03  # Within this share of a step, a pull is proportional to the distance.
_NOISE_ENDS = 0.5  # Early enough for the margins that noise teaches a policy to keep to wear off.
_MARGIN = {0.7: 3e-3, 1.0: 3e-4}  # The noise that stays where stages can be infeasible, as a share of a step.
_DETOUR_WEIGHT = 0.05
_DETOUR_SPREAD = 2.0  # The most by which such a start is typically off, in each state's spread.


class Estimate(NamedTuple):
    """`train` descends `Σ weights · costs + mean(extra)`, with the weights that its risk measure gives `path.cost`."""

    path: Path
    costs: Tensor  # [B]; only its gradient matters.
    extra: Tensor  # [B]
    is_weighted: bool = True  # Whether the mean of `extra` follows the batch's weights.


class Estimator(ABC):
    """A way to estimate the gradient. One with `state_dict` and `load_state_dict` is part of checkpoints."""

    __module__ = "rulebound.multistage"

    @abstractmethod
    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate: ...


@dataclass(frozen=True)
class Pathwise(Estimator):
    """Gradients through the solves. `exact=True` descends `path.objective` itself.

    By default it descends the operating cost. The penalty's gradient is far larger and would drown that one, so a weak
    pull stands in for it, which draws each missed target and the state that was reached together. The pull grows near
    the end, when the cost has settled. A policy's `exploration` adds noise that fades out, and detours: runs that
    start in some stage from states off the usual paths.
    """

    __module__ = "rulebound.multistage"

    exact: bool = False

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        own = None if self.exact else inner_policy(policy)
        noise = _noise(own, batch) if own else None
        estimate = self.estimate(batch.rollout(policy, noise), batch)
        if own is None:
            return estimate
        path, extra = estimate.path, estimate.extra
        if own.exploration and _takes_detour(batch):
            extra = extra + _DETOUR_WEIGHT * self._detour(policy, batch, path, noise)
        preference = own.preference(torch.from_numpy(batch.scenarios).double(), path.states)
        return estimate._replace(extra=extra + preference)

    def estimate(self, path: Path, batch: Batch) -> Estimate:
        """The estimate from a path that is already rolled out."""
        if self.exact:
            return Estimate(path, path.objective, torch.zeros_like(path.objective))
        stray, missed = pulls(path, batch, _STRAY, _PULL, _MAX_PULL_COST)
        # The state moves with earlier targets too. Taking it for a constant would drive those after a miss that
        # moves along with them, without end.
        extra = path.proposals * stray + (path.targets - path.states[:, 1:]) * missed
        return Estimate(path, path.cost.sum(1), extra.sum((1, 2)))

    def _detour(self, policy: nn.Module, batch: Batch, path: Path, noise: np.ndarray | None) -> Tensor:
        """`[B]`: the loss from a random stage on, after a shock to the state that `path` had there."""
        problem, generator, stage = batch.problem, batch.generator, detour_stage(policy, batch)
        sizes = generator.uniform(0, _DETOUR_SPREAD, (batch.size, 1)) * problem.calibration.state_spread
        shocks = (sizes * generator.standard_normal(sizes.shape))[batch.part] * batch.takes_detour[:, None]
        states = path.states.detach().numpy()[:, stage]
        lower, upper = problem.state_bounds[:, max(stage - 1, 0)]
        start = np.clip(states + shocks, np.minimum(lower, states), np.maximum(upper, states))
        detour, costs, extra, _ = self.estimate(batch.detour(policy, stage, start, noise), batch)
        return problem.discount**stage * batch.weigh_detour(detour, costs + extra)


def detour_stage(policy: nn.Module, batch: Batch) -> int:
    """Any stage, unless the policy may have a memory of the earlier ones."""
    own = inner_policy(policy)
    is_memoryless = isinstance(own, TargetPolicy) and own.cell is None
    return int(batch.generator.integers(batch.problem.horizon)) if is_memoryless else 0


def _noise(policy: Policy, batch: Batch) -> np.ndarray | None:
    """`[B, T, n]`. Once a stage has been infeasible some noise stays, which keeps the policy clear of that edge."""
    size = policy.exploration * max(0.0, 1 - batch.progress / _NOISE_ENDS)
    if batch.recourse.batches:
        size = max(size, _at(_MARGIN, batch.progress))
    if not size:
        return None
    draw = batch.generator.standard_normal((batch.size, batch.problem.horizon, batch.problem.state_size))
    return draw[batch.part] * (size * batch.problem.calibration.step)


def _takes_detour(batch: Batch) -> bool:
    """A risk measure is defined on whole paths, and curved or integer stages may be undefined off the usual ones."""
    if not batch.is_due_a_detour or not batch.risk.is_mean:
        return False
    return all(
        form.constraint_degree <= 1 and form.cost.degree <= 2 and not form.is_discrete
        for form in set(batch.problem.forms)
    )


def pulls(path: Path, batch: Batch, stray: float, on_misses: Schedule, most: float = np.inf) -> tuple[Tensor, Tensor]:
    """`[B, T, n]` gradients that draw proposals to their targets, and targets to the states that were reached.

    Their strengths are shares of each state's worth. The pull on misses is weakened, down to its least, in a scenario
    where it would weigh more than the share `most` of the costs.
    """
    problem, scales = batch.problem, batch.problem.calibration
    proposed, targets, states = (field.detach().numpy() for field in (path.proposals, path.targets, path.states))
    stages, misses = slice(problem.horizon - targets.shape[1], None), targets - states[:, 1:]
    worth = problem.discount ** np.arange(targets.shape[1])[:, None] * problem.steered[stages] * scales.worth

    def force(distance: np.ndarray) -> np.ndarray:
        """The gradient of a Huber loss. A kink at zero would hold the network where it is, like friction."""
        return np.clip(distance / (_ROUNDED * scales.step), -1, 1) * worth

    pull: Any = _at(on_misses, batch.progress)
    if most < np.inf and batch.progress > _PULL_GROWS:
        with np.errstate(all="ignore"):
            affordable = most * np.abs(path.cost.detach().numpy()).sum(1) / (np.abs(misses) * worth).sum((1, 2))
        pull = np.fmin(pull, np.maximum(affordable, min(on_misses.values())))[:, None, None]
    inward = _at(_INWARD, batch.progress) * scales.slope / scales.worth
    outside, pull = np.maximum(_OUTSIDE, inward), np.maximum(pull, inward)
    beyond = outside * force(proposed - proposed.clip(*problem.state_bounds[:, stages]))
    return torch.from_numpy(stray * force(proposed - targets) + beyond), torch.from_numpy(pull * force(misses))


def _at(schedule: Schedule, progress: float) -> float:
    return float(np.exp(np.interp(progress, list(schedule), np.log(list(schedule.values())))))
