"""A multistage policy whose last layer is a projection, so that its targets obey an operator's rules.

Two tanks buy water at a varying price to meet a demand. The stages are plain linear programs. The rule that one tank
is always well filled is not convex, and lives in the policy.
"""

import argparse

import torch

import rulebound as rb
from rulebound import multistage as ms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batches", type=int, default=300)

stage = ms.Stage()
level = stage.state("level", shape=2, lower=0, upper=10)
price, demand = stage.uncertainty("price"), stage.uncertainty("demand")
bought, drawn = stage.variable("bought", shape=2, lower=0), stage.variable("drawn", shape=2, lower=0)
stage.add(level.outgoing == level.incoming + bought - drawn)
stage.add(drawn.sum() >= demand)
stage.minimize(price * bought.sum() + 0.05 * level.outgoing.sum())
problem = ms.Problem(
    [stage] * 8, initial_state=[6, 0], sampler=lambda count, rng: rng.uniform([1, 2], [9, 6], (count, 8, 2))
)

rules = rb.DisjunctiveModel(2)
rules.set_bounds(lower=0, upper=10)
rules.add(rb.any_of(rules.outputs >= 6), name="one tank in reserve")
rules.add(rules.outputs.sum() <= 16, name="room for rain")


class ProjectedPolicy(ms.TargetPolicy):
    def __init__(self, problem, rules):
        super().__init__(problem)
        self.projection = rb.DisjunctiveProjectionLayer(rules)

    def restrict(self, proposals, inputs, stage):
        return self.projection(proposals)


torch.manual_seed(0)
policy = ProjectedPolicy(problem, rules)
scenarios = problem.sample(500, seed=1)
print(f"Cost before training: {ms.evaluate(problem, policy, scenarios).cost:.1f}")
ms.train(problem, policy, num_batches=parser.parse_args().batches, seed=0)
report = ms.evaluate(problem, policy, scenarios)
print(f"Cost after training: {report.cost:.1f}")
print(f"Worst breach of a rule by the tanks' levels: {rules.violation(report.states).max():.1e}")
