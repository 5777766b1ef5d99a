"""From each rank's estimate to the gradient of a whole batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.training.batches import Batch
from rulebound.multistage.training.descent import Descent
from rulebound.multistage.training.estimators import Estimate, Estimator


class Outcome(NamedTuple):
    """Of one rank's part of a batch, or of all of it."""

    costs: np.ndarray
    penalties: np.ndarray
    repaired: np.ndarray
    failed_detours: float | None  # As a share of the whole batch.
    failure: Exception | None


def accumulate_gradient(
    policy: nn.Module, estimator: Estimator, batch: Batch, descent: Descent, ranks: Ranks
) -> tuple[Estimate, Outcome]:
    """Leave the whole batch's gradient in the parameters, and return this rank's estimate and all ranks' outcome."""
    estimates = []

    def forward() -> Outcome:
        estimates.append(estimator(policy, batch))
        path = estimates[0].path
        costs, penalties = (field.detach().numpy().sum(1) for field in (path.cost, path.penalty))
        failed_detours = None if batch.failed_detours is None else batch.failed_detours / batch.size
        return Outcome(costs, penalties, batch.repaired, failed_detours, path.failure)

    parts = ranks.gather(forward)
    outcome = Outcome(
        costs=np.concatenate([part.costs for part in parts]),
        penalties=np.concatenate([part.penalties for part in parts]),
        repaired=np.concatenate([part.repaired for part in parts]),
        failed_detours=None if batch.failed_detours is None else sum(part.failed_detours or 0 for part in parts),
        failure=next((part.failure for part in parts if part.failure), None),
    )
    estimate, solved = estimates[0], ~np.isnan(outcome.costs)
    if outcome.failure and not batch.all_weights[solved].any():
        raise outcome.failure
    # A hard constraint must hold however rare the outcome that breaks it.
    chances = np.where(outcome.repaired, np.maximum(batch.all_weights, 1.0), batch.all_weights)
    weights = np.zeros(len(solved))
    weights[solved] = batch.risk.weights(outcome.costs[solved], chances[solved])
    shares = chances if estimate.is_weighted else np.ones(len(chances))
    extra = estimate.extra * torch.from_numpy(shares[batch.part]) / float(shares[solved].sum())
    losses = torch.from_numpy(weights[batch.part]) * estimate.costs + extra
    descent.backward((losses if solved.all() else losses[torch.from_numpy(solved[batch.part])]).sum())
    ranks.add_gradients(descent.parameters)
    return estimate, outcome
