"""Learning from a teacher: each target is drawn to the state that the teacher would choose in the policy's place.

This is DAgger (Ross, Gordon and Bagnell, 2011). It serves whole states, which have no gradient, and of which several
must often move together, as noise never makes them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.multistage.backends.window import Inputs
from rulebound.multistage.bounds.policy import CutPolicy
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.training.batches import Batch
from rulebound.multistage.training.estimators import Estimate, Estimator, detour_stage
from rulebound.programs.status import FEASIBLE

# From a batch, the policy's states `[B, T + 1, n]` and its targets `[B, T, n]`, to the teacher's targets.
Teacher = Callable[[Batch, np.ndarray, np.ndarray], np.ndarray]

_DETOUR_WEIGHT = 0.3
_REMEMBERED = 100_000  # Decisions of the teacher. Whole states come up again and again.


def imitate(policy: nn.Module, batch: Batch, teacher: Teacher) -> Estimate:
    path = batch.rollout(policy, feedback=False)
    extra = _loss(path, batch, teacher)
    # A slip after a rare outcome may be as costly as that is rare.
    return Estimate(path, torch.zeros_like(extra), extra, is_weighted=False)


def _loss(path: Path, batch: Batch, teacher: Teacher) -> Tensor:
    """`[B]`: a Huber loss on the distance to the teacher's targets, as far as its gradient goes."""
    scales, targets = batch.problem.calibration, path.targets.detach().numpy()
    errors = (targets - teacher(batch, path.states.detach().numpy(), targets)) / scales.step
    steered = batch.problem.steered[-targets.shape[1] :]
    gradient = np.clip(errors, -1, 1) * steered * np.mean(scales.worth * scales.step) / scales.step
    return (path.proposals * torch.from_numpy(gradient)).sum((1, 2))


def myopic_teacher(batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chosen = targets.copy()
    for t in range(batch.problem.horizon):
        inputs = Inputs(states[:, t].copy(), targets[:, t, None], batch.scenarios[:, t, None])
        solved = batch.free.backend(t, 1).solve(inputs, None, False)
        chosen[:, t] = np.where(solved.status[:, None] <= FEASIBLE, solved.states[:, 0], targets[:, t])
    return chosen


class CutImitation(Estimator):
    """Learns to act as `cuts` do. With `detours` it also starts from any whole state within the bounds."""

    def __init__(self, cuts: CutPolicy, *, detours: bool) -> None:
        self._cuts, self._detours = cuts, detours
        self._known: dict[tuple[int, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        estimate = imitate(policy, batch, self._teach)
        if not (self._detours and batch.is_due_a_detour):
            return estimate
        stage = detour_stage(policy, batch)
        lower, upper = batch.problem.state_bounds[:, max(stage - 1, 0)]
        anywhere = batch.generator.integers(np.ceil(lower), np.floor(upper) + 1, (batch.size, len(lower)))
        usual = estimate.path.states.detach().numpy()[:, stage]
        start = np.where(batch.takes_detour[:, None], anywhere[batch.part], usual)
        detour = batch.detour(policy, stage, start, feedback=False)
        loss = batch.weigh_detour(detour, _loss(detour, batch, self._teach))
        return estimate._replace(extra=estimate.extra + _DETOUR_WEIGHT * loss)

    def _teach(self, batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        chosen, memory = np.empty_like(targets), np.zeros((len(targets), 2), np.int64)
        for j, t in enumerate(range(batch.problem.horizon)[-targets.shape[1] :]):
            inputs = np.hstack([batch.scenarios[:, t], states[:, j]])
            keys = [(t, row.tobytes()) for row in np.hstack([inputs, memory])]
            if new := {key: b for b, key in enumerate(keys) if key not in self._known}:
                samples = list(new.values())
                aims, places = self._cuts(torch.from_numpy(inputs[samples]), t, torch.from_numpy(memory[samples]))
                self._known.update(zip(new, zip(aims.numpy(), places.numpy(), strict=True), strict=True))
            for b, key in enumerate(keys):
                chosen[b, j], memory[b] = self._known[key]
        return chosen
