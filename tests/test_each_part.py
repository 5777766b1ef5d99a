"""A short test of each part and each library solver. `make test-oldest` runs it on the oldest dependencies."""

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import logic
from rulebound import multistage as ms
from rulebound.problems import dispatch


def test_a_projection_and_its_gradient():
    model = rb.DisjunctiveModel(2)
    y = model.outputs
    model.add((y[0] + y[1] <= 0) | (y[0] >= 4))
    x = torch.tensor([[1.0, 1.0], [3.5, 9.0]], dtype=torch.float64, requires_grad=True)
    projected = rb.DisjunctiveProjectionLayer(model)(x)
    np.testing.assert_allclose(projected.detach(), [[0, 0], [4, 9]], atol=1e-9)
    np.testing.assert_allclose(torch.autograd.grad(projected[:, 1].sum(), x)[0], [[-0.5, 0.5], [0, 1]], atol=1e-9)


def test_the_demo_s_dispatch_meets_its_demand():
    assert dispatch.load().optimal(3000.0, np.ones(4)).sum() == pytest.approx(3000)


def test_a_gate_network_learns_and_hardens():
    x = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    labels, net = (x[:, 0] != x[:, 1]).long(), logic.LogicNet(4, [32, 32], 2)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), labels).backward()
        optimizer.step()
    np.testing.assert_array_equal(logic.to_circuit(net).predict(x.numpy()), labels)


def store(curved=False, integer=False, **options):
    """Stock costs 1 in the first stage and 3 in the second, which needs 2 or 4."""
    stages = [ms.Stage(), ms.Stage()]
    for stage, price in zip(stages, (1, 3), strict=True):
        stock, bought = stage.state("stock", lower=0), stage.variable("bought", lower=0, upper=9, integer=integer)
        stage.add(stock.outgoing == stock.incoming + bought - stage.uncertainty("demand"))
        stage.minimize(price * bought + (0.01 * bought**2 if curved else 0))
    return ms.Problem(stages, [0], ms.JointSampler([[0], [2, 4]]), **options)


def test_a_policy_learns_to_buy_early():
    policy = ms.TargetPolicy(problem := store())
    ms.train(problem, policy, num_batches=200, seed=0)
    assert ms.evaluate(problem, policy, [[[0], [2]], [[0], [4]]]).cost == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("solver", ["highs", "piqp", "clarabel", "ipopt"])
def test_each_library_solver(solver):
    curved = solver != "highs"
    problem = store(curved=curved, integer=not curved, solver=solver)
    assert ms.perfect_foresight(problem, [[[0], [4]]]) == pytest.approx([4 + 0.16 * curved], rel=1e-6)
