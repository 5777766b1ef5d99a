"""Learning from a teacher: each target is drawn to the state that the teacher would choose in the policy's place.

This is DAgger (Ross, Gordon and Bagnell, 2011). It serves whole states, which have no gradient, and of which several
must often move together, as noise never makes them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from rulebound.multistage.backends.window import Inputs
from rulebound.multistage.bounds.policy import CutPolicy
from rulebound.multistage.training.batches import Batch
from rulebound.multistage.training.estimators import Estimate, Estimator
from rulebound.programs.status import FEASIBLE

# From a batch, the policy's states `[B, T + 1, n]` and its targets `[B, T, n]`, to the teacher's targets.
Teacher = Callable[[Batch, np.ndarray, np.ndarray], np.ndarray]

_REMEMBERED = 100_000  # Decisions of the teacher. Whole states come up again and again.


def imitate(policy: nn.Module, batch: Batch, teacher: Teacher) -> Estimate:
    problem, scales, path = batch.problem, batch.problem.calibration, batch.rollout(policy, feedback=False)
    targets = path.targets.detach().numpy()
    errors = (targets - teacher(batch, path.states.detach().numpy(), targets)) / scales.step
    gradient = np.clip(errors, -1, 1) * problem.steered * np.mean(scales.worth * scales.step) / scales.step
    extra = (path.proposals * torch.from_numpy(gradient)).sum((1, 2))
    # A slip after a rare outcome may be as costly as that is rare.
    return Estimate(path, torch.zeros_like(extra), extra, is_weighted=False)


def myopic_teacher(batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chosen = targets.copy()
    for t in range(batch.problem.horizon):
        inputs = Inputs(states[:, t].copy(), targets[:, t, None], batch.scenarios[:, t, None])
        solved = batch.free.backend(t, 1).solve(inputs, None, False)
        chosen[:, t] = np.where(solved.status[:, None] <= FEASIBLE, solved.states[:, 0], targets[:, t])
    return chosen


class CutImitation(Estimator):
    """Learns to act as `cuts` do."""

    def __init__(self, cuts: CutPolicy) -> None:
        self._cuts = cuts
        self._known: dict[tuple[int, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        return imitate(policy, batch, self._teach)

    def _teach(self, batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        chosen, memory = np.empty_like(targets), np.zeros((len(targets), 2), np.int64)
        for t in range(batch.problem.horizon):
            inputs = np.hstack([batch.scenarios[:, t], states[:, t]])
            keys = [(t, row.tobytes()) for row in np.hstack([inputs, memory])]
            if new := {key: b for b, key in enumerate(keys) if key not in self._known}:
                samples = list(new.values())
                aims, places = self._cuts(torch.from_numpy(inputs[samples]), t, torch.from_numpy(memory[samples]))
                self._known.update(zip(new, zip(aims.numpy(), places.numpy(), strict=True), strict=True))
            for b, key in enumerate(keys):
                chosen[b, t], memory[b] = self._known[key]
        return chosen
