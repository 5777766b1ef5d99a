import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound.problems import hydro, inventory


def simulate(orders, demands, set_up):
    """The cost of `orders` `[B, 12]`, each placed before its period's demand, by the case's own definition."""
    stock = 30 + np.cumsum(orders - demands, axis=1)
    return (2 * orders + set_up * (orders > 0) + np.maximum(stock, 0) + 25 * np.maximum(-stock, 0)).sum(1)


@pytest.fixture(scope="module", params=[False, True], ids=["relaxed", "integer"])
def trained(request):
    torch.manual_seed(0)
    problem = inventory.load(integer=request.param)
    policy = inventory.make_policy(problem)
    ms.train(problem, policy, num_batches=150, seed=0)
    return request.param, problem, policy.eval()


def test_the_cost_is_that_of_the_orders_and_near_the_best_known(trained):
    integer, problem, policy = trained
    scenarios = problem.sample(500, seed=1)
    path = ms.rollout(problem, policy, scenarios)
    orders = path.value("order").detach().numpy()
    assert orders.min() >= 0 and orders.max() <= 350 and not orders[:, 12].any()
    costs = simulate(orders[:, :12], scenarios[:, 1:, 0], 500 * integer)
    np.testing.assert_allclose(path.cost.detach().sum(1), costs)
    assert costs.mean() < (5872 if integer else 1.05 * 2032)  # Published for SDDP, and reached in minutes.


def test_no_order_depends_on_demand_not_yet_seen(trained):
    _, problem, policy = trained
    scenarios, others = problem.sample(20, seed=2), problem.sample(20, seed=3)
    orders = ms.rollout(problem, policy, scenarios).value("order")
    for period in range(12):  # Its demand is revealed in stage `period + 1`.
        changed = np.concatenate([scenarios[:, : period + 1], others[:, period + 1 :]], axis=1)
        again = ms.rollout(problem, policy, changed).value("order")
        assert torch.equal(again[:, : period + 1], orders[:, : period + 1])
        assert period > 5 or not torch.equal(again, orders)


def test_demand_has_the_stated_mean_range_and_persistence():
    demand = inventory.load().sample(20_000, seed=0)[:, :, 0]
    assert demand.shape[1] == 13 and not demand[:, 0].any()
    assert demand[:, 1:].min() == 5 and demand.max() == pytest.approx(185 + 0.55 * 49.5)
    assert demand[:, 1].mean() == pytest.approx((521 + 1158) / 24, rel=0.02)  # The seasons' mean centre.
    assert np.corrcoef(demand[:, 5], demand[:, 6])[0, 1] > 0.8


def test_another_problem_is_refused():
    with pytest.raises(rb.ModelError, match=r"inventory\.load"):
        inventory.make_policy(hydro.cascade(2))
