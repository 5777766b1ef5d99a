"""Default training where a cost's slope has no bound, against closed forms."""

import itertools

import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms


@pytest.mark.parametrize("wealth", [1.0, 100.0, 3e4])
def test_a_logarithmic_utility_is_spent_in_equal_shares(wealth):
    stage = ms.Stage()
    own, growth, spent = stage.state("wealth", lower=0), stage.uncertainty("growth"), stage.variable("spent", lower=0)
    stage.add(own.outgoing == growth * own.incoming - spent)
    stage.maximize(rb.log(spent))
    problem = ms.Problem([stage] * 4, [wealth], ms.JointSampler([[[0.9], [1.3]]] * 4))
    policy = ms.TargetPolicy(problem)
    ms.train(problem, policy, num_batches=200, seed=0)
    paths = np.array(list(itertools.product([0.9, 1.3], repeat=4)))
    best = np.log(wealth / 4 * paths.cumprod(1)).sum(1).mean()
    assert -ms.evaluate(problem, policy, paths[..., None]).cost == pytest.approx(best, abs=0.02)
