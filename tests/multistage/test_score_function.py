import itertools
import runpy

import numpy as np
import pytest
import torch
from scipy.stats import norm

import rulebound as rb
from rulebound import multistage as ms
from rulebound.multistage.training.score_function import default_estimator


def tree(outcomes):
    return np.array(list(itertools.product(*outcomes)), float)


def lot_sizing(horizon, **options):
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=150), stage.uncertainty("demand")
    order, fee = stage.variable("order", lower=0), stage.variable("fee", lower=0)
    stage.add([stock.outgoing == stock.incoming + order - demand, rb.implies(order > 0, fee >= 100)])
    stage.minimize(fee + order + 0.5 * stock.outgoing)
    return ms.Problem([stage] * horizon, [0], ms.JointSampler([[[10], [20], [30]]] * horizon), **options)


@pytest.mark.parametrize("window", [1, 3])
def test_air_conditioning_reaches_its_optimum(window):
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=100, integer=True), stage.uncertainty("demand")
    regular = stage.variable("regular", lower=0, upper=200, integer=True)
    overtime = stage.variable("overtime", lower=0, integer=True)
    stage.add(stock.outgoing == stock.incoming + regular + overtime - demand)
    stage.minimize(100 * regular + 300 * overtime + 50 * stock.outgoing)
    outcomes = [[[100]], [[100], [300]], [[100], [300]]]
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler(outcomes))
    policy = ms.TargetPolicy(problem)
    ms.train(problem, policy, window, num_batches=150, seed=0)
    assert ms.evaluate(problem, policy, tree(outcomes)).cost == pytest.approx(62_500, abs=1e-6)


def test_the_default_learns_a_set_up_cost_that_pathwise_gradients_miss():
    levels, value = np.arange(151), np.zeros(151)
    for _ in range(4):  # Dynamic programming over whole stocks.
        orders = levels - levels[:, None] + np.array([10, 20, 30])[:, None, None]
        value = np.where(orders < 0, np.inf, 100 * (orders > 0) + orders + 0.5 * levels + value).min(2).mean(0)
    problem, costs = lot_sizing(4), []
    for estimator in (None, ms.Pathwise()):
        policy = ms.TargetPolicy(problem)
        ms.train(problem, policy, num_batches=300, seed=0, estimator=estimator, keep_best=False)
        costs.append(ms.evaluate(problem, policy, tree([[[10], [20], [30]]] * 4)).cost / value[0])
    assert 1 <= costs[0] < 1.04 and costs[1] > 1.2


class Constant(ms.Policy):
    """Proposes `level` in the first stage, and to stay in the second."""

    def __init__(self, level):
        super().__init__()
        self.level = torch.nn.Parameter(torch.tensor([level], dtype=torch.float64))

    def forward(self, inputs, stage, memory):
        return (inputs[:, -1:] if stage else self.level.expand(len(inputs), 1)), None


def estimated_slope(estimator, **options):
    """The gradient at 0.3 steps below a toll of 10, which is due in the second stage. Each unit costs 1 before that."""
    first, second = ms.Stage(), ms.Stage()
    first.minimize(first.state("x", lower=-99, upper=99).outgoing)
    x, toll = second.state("x", target=False), second.variable("toll", lower=0)
    second.add([x.outgoing == x.incoming, (x.incoming <= 0) | (toll >= 10)])
    second.minimize(toll)
    problem = ms.Problem([first, second], [-95], penalty=50)
    step = problem.calibration.step.item()
    policy = Constant(-0.3 * step)
    frozen = torch.optim.SGD(policy.parameters(), lr=0)
    ms.train(problem, policy, num_batches=1, batch_size=20_000, optimizer=frozen, estimator=estimator, **options)
    return policy.level.grad.item(), step


@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_the_estimate_is_the_slope_of_the_smoothed_cost(share):
    slope, step = estimated_slope(ms.ScoreFunction((0.5, 0.1), pathwise=share))
    assert slope == pytest.approx(1 + (1 - share) * 10 * norm.pdf(0.3 * step, scale=0.5 * step), rel=0.03)


def test_under_cvar_the_estimate_is_the_slope_of_the_tail():
    """The worst tenth pay the toll whatever the level, so only the mean's part feels it. At first that is half."""
    slope, step = estimated_slope(ms.ScoreFunction((0.5, 0.1)), risk=ms.CVaR(0.9))
    assert slope == pytest.approx(1 + 0.5 * 10 * norm.pdf(0.3 * step, scale=0.5 * step), rel=0.05)


@pytest.mark.parametrize("options", [{"noise": 0.5}, {"noise": (1, 0)}, {"pathwise": 2}, {"pathwise": "half"}])
def test_wrong_options_are_refused(options):
    with pytest.raises(rb.ModelError, match=next(iter(options))):
        ms.ScoreFunction(**options)


@pytest.mark.parametrize(("states", "horizon", "share"), [(1, 200, 0), (5, 4, 0), (5, 30, 0.9)])
def test_the_default_leans_on_pathwise_gradients_only_for_large_problems(states, horizon, share):
    stage = ms.Stage()
    stage.state("count", states, integer=True)
    assert default_estimator(ms.Problem([stage] * horizon, [0] * states), ms.CVaR(0.0)).pathwise == share


def test_whole_states_that_must_move_together_are_learned(cases):
    case = runpy.run_path(str(cases / "multistage" / "problems.py"))["vehicle_location"](ms)
    torch.manual_seed(0)
    policy = ms.TargetPolicy(case.problem)
    ms.train(case.problem, policy, num_batches=150, batch_size=32, keep_best=False, seed=0)
    cost = ms.evaluate(case.problem, policy, case.problem.sample(440, seed=1, stratified=True)).cost
    assert cost < 1.03 * case.optimum  # The myopic policy is 17% above it.
