"""Lower bounds against extensive forms, dynamic programming and published optima."""

import functools
import importlib.util

import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.random_trees import RandomTree
from tests.multistage.small_problems import CASES

KINDS = {
    "plain": {},
    "far units": {"spread": 6},
    "feasibility cuts": {"hard": True, "spread": 3},
    "no starting bound": {"free": True},
    "binary": {"whole": 1, "hard": True},
    "whole": {"whole": 5},
    "quadratic": {"curved": 0.3, "hard": True},
}


def assert_solved(tree, **options):
    problem, optimum = tree.problem(**options), tree.optimum()
    if np.isinf(optimum):
        with pytest.raises(rb.SolverError, match="no policy is feasible" if optimum > 0 else "unbounded"):
            ms.lower_bound(problem)
        return
    bound, size = ms.lower_bound(problem, max_seconds=None), abs(optimum) + tree.money
    assert bound.stopped == "converged" and -1e-5 < (bound.value - optimum) / size < 1e-8
    scenarios, chances = tree.paths()
    report = ms.evaluate(problem, bound.policy(), scenarios, probabilities=chances, bound=bound)
    assert abs(report.cost - optimum) < 2e-5 * size
    assert (report.gap, report.gap_stderr) == pytest.approx(((report.cost - bound.value) / abs(bound.value), 0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_trees_agree_with_their_extensive_forms(kind, seed):
    assert_solved(RandomTree(seed, ["joint", "markov", "paths"][seed % 3], **KINDS[kind]))


@pytest.mark.parametrize("seed", range(2))
def test_conic_stages_agree_too(seed):
    assert_solved(RandomTree(seed, "markov", curved=1.0, conic=True))


@pytest.mark.parametrize("seed", [15, 18])
def test_a_fall_that_only_later_stages_stop_is_not_called_unbounded(seed):
    assert_solved(RandomTree(seed, free=True, stages=3 + seed % 2))


@pytest.mark.parametrize("kind", ["feasibility cuts", "no starting bound", "binary"])
@pytest.mark.parametrize("seed", range(2))
def test_highs_gives_the_same(kind, seed):
    assert_solved(RandomTree(seed, "markov", **KINDS[kind]), solver="highs")


@pytest.mark.parametrize("kind", ["plain", "whole"])
def test_an_unfinished_bound_is_valid_at_every_state(kind):
    tree = RandomTree(7, stages=4, **KINDS[kind])
    states = np.random.default_rng(0).integers(0, 6, (3, tree.n)).astype(float)
    exact = np.array([[tree.optimum(stage, state) for state in states] for stage in (1, 3)])
    for iterations in (1, 4):
        bound = ms.lower_bound(tree.problem(), max_iterations=iterations)
        assert np.all(bound.cost_to_go(1, states) <= exact[0] + 1e-8)
        assert bound.cost_to_go(3, states) == pytest.approx(exact[1])


@pytest.mark.parametrize("name", CASES)
def test_once_converged_the_policy_is_optimal_however_ties_fall(name):
    problem = CASES[name].problem()
    bound, optimum = ms.lower_bound(problem), CASES[name].optimum()
    cost = ms.evaluate(problem, bound.policy(), CASES[name].tree()).cost
    assert (bound.value, cost) == pytest.approx((optimum, optimum), rel=3e-6)


@pytest.mark.parametrize("cycle", [None, 0])
def test_rules_on_the_incoming_state_and_the_outcome(cycle):
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=6, integer=True), stage.uncertainty("demand")
    order, fee = stage.variable("order", lower=0), stage.variable("fee", lower=0, upper=5)
    stage.add([stock.outgoing == stock.incoming + order - demand, (demand * order <= 0) | (fee >= 5)])
    stage.add(rb.implies(demand >= 3, (stock.incoming >= 2) | (fee >= 5)))
    stage.minimize(fee + order + stock.outgoing)
    values, (have, kept, demands) = np.zeros(7), np.ix_(range(7), range(7), [1, 3])
    orders = kept + demands - have
    costs = np.where(orders < 0, np.inf, 5 * ((orders > 0) | ((demands >= 3) & (have < 2))) + orders + kept)
    for _ in range(3 if cycle is None else 99):
        values = (costs + 0.6 * values[kept]).min(1).mean(1)
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[1, 3]] * 3), discount=0.6, cycle=cycle)
    assert -1e-5 < ms.lower_bound(problem).value / values[0] - 1 < 1e-9


def test_a_regulator_with_free_states_has_riccatis_cost():
    stage = ms.Stage()
    x, u = stage.state("x"), stage.variable("u")
    stage.add(x.outgoing == x.incoming + u + stage.uncertainty("w"))
    stage.minimize(x.outgoing**2 + u**2)
    gains = 1 / 2, 3 / 5, 8 / 13
    bound = ms.lower_bound(ms.Problem([stage] * 3, [2], ms.JointSampler([[-1, 1]] * 3)))
    assert -1e-5 < bound.value - (4 * gains[-1] + sum(gains)) < 0


@pytest.fixture(scope="module")
def published(cases):
    spec = importlib.util.spec_from_file_location("problems", cases / "multistage" / "problems.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "name", ["asset_management", "hydro_valley", "decision_hazard", "first_steps", "inventory", "brazil", "all_blacks"]
)
def test_published_optima(published, name):
    case = getattr(published, name)(ms, *[3] * (name == "brazil"))
    assert -1e-5 < (ms.lower_bound(case.problem).value - case.optimum) / abs(case.optimum) < 1e-7


def lot_sizing(demands, *, rule, integer=True):
    """Each order costs 30 and 1 a unit. With `rule` that is said without a big-M."""
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=12, integer=integer), stage.uncertainty("demand")
    order, on = stage.variable("order", lower=0), stage.variable("on", lower=0, upper=1, integer=not rule)
    stage.add(stock.outgoing == stock.incoming + order - demand)
    stage.add((order <= 0) | (on >= 1) if rule else order <= 1000 * on)
    stage.minimize(30 * on + order + 2 * stock.outgoing)
    return ms.Problem([stage] * 6, [0], ms.JointSampler([demands] * 6))


@functools.cache
def lot_sizing_cost(stage, stock, demands):
    def cost(demand, kept):
        order = kept + demand - stock
        return 30 * (order > 0) + order + 2 * kept + lot_sizing_cost(stage + 1, kept, demands)

    return 0.0 if stage == 6 else np.mean([min(cost(d, k) for k in range(max(stock - d, 0), 13)) for d in demands])


@pytest.mark.parametrize("rule", [False, True])
def test_whole_states_get_exact_cuts_where_the_cost_is_not_convex(rule):
    demands = 1, 3, 6
    bound = ms.lower_bound(lot_sizing(demands, rule=rule), max_seconds=None)
    assert bound.value == pytest.approx(lot_sizing_cost(0, 0, demands), rel=1e-5)
    last = np.array([lot_sizing_cost(5, stock, demands) for stock in range(13)])
    assert bound.marginal_values(5, range(13))[:, 0] == pytest.approx(-np.append(np.diff(last), last[-1] - last[-2]))


def test_other_states_of_integer_stages_get_valid_cuts():
    bound = ms.lower_bound(lot_sizing((1, 3, 6), rule=True, integer=False), max_iterations=40)
    assert 0.85 < bound.value / lot_sizing_cost(0, 0, (1, 3, 6)) <= 1


def test_a_cost_that_only_far_states_bound():
    first, second = ms.Stage(), ms.Stage()
    bought, _ = first.state("papers", lower=0), first.uncertainty("demand")
    first.minimize(bought.outgoing)
    papers, demand = second.state("papers"), second.uncertainty("demand")
    sold = second.variable("sold")
    second.add([sold <= papers.incoming, sold <= demand])
    second.maximize(1.5 * sold + 0.25 * (papers.incoming - sold))
    problem = ms.Problem([first, second], [0], ms.JointSampler([[0], [1e7, 3e7]]))
    assert ms.lower_bound(problem).value == pytest.approx(-0.5e7)


def buy_then_pay(price, cost, lower=None, upper=None):
    first, second = ms.Stage(), ms.Stage()
    first.minimize(price * first.state("x", lower=lower, upper=upper).outgoing)
    second.minimize(cost(second.state("x", lower=0, upper=1).incoming))
    return ms.Problem([first, second], [1])


@pytest.mark.parametrize(
    ("cost", "bounds", "optimum"),
    [
        (lambda x: rb.maximum(3 * (1e4 - x), 0), (), 1e4),
        (lambda x: 1e-4 * (x - 1e4) ** 2, (), 7500),
        (lambda x: -rb.sqrt(x), (0, 10), -0.25),
        (lambda x: -rb.log(x), (0, 10), 1),
        (lambda x: 4 / x, (0, 10), 4),
    ],
)
def test_optima_far_out_or_beside_an_infinite_slope(cost, bounds, optimum):
    problem = buy_then_pay(1, cost, *bounds)
    bound = ms.lower_bound(problem)
    assert -1e-5 < (bound.value - optimum) / abs(optimum) < 1e-9
    assert ms.evaluate(problem, bound.policy(), problem.sample(1)).cost == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("limit", [1e9, 1e12, 1e15, 1e17, 1e19])
def test_bounds_that_stand_for_infinity_do_no_harm(limit):
    problem = buy_then_pay(1.1, lambda x: 1.65 * (abs(x - 1.37) + abs(x - 2.74)), -limit, limit)
    assert -1e-6 < ms.lower_bound(problem).value / (1.37 * 2.75) - 1 < 1e-12


def test_a_steep_price_is_bounded_rightly_or_refused():
    def bound(price):
        return ms.lower_bound(buy_then_pay(1.1, lambda x: price * rb.maximum(2 - x, 0), 0, 5)).value

    assert bound(1e10) == pytest.approx(2.2, rel=1e-6)
    with pytest.raises(rb.ModelError, match=r"prices over 1e\+12 times apart"):
        bound(1e14)


@pytest.mark.parametrize("cost", [lambda x: -rb.log(x), lambda x: 1 / x])
def test_a_cost_that_falls_ever_more_slowly_is_refused(cost):
    with pytest.raises(rb.SolverError, match="keeps falling"):
        ms.lower_bound(buy_then_pay(0, cost, 1))


def consumption(utility):
    stage = ms.Stage()
    wealth, eaten = stage.state("wealth", lower=0.01, upper=10), stage.variable("eaten", lower=0.01)
    stage.add(wealth.outgoing == wealth.incoming - eaten)
    stage.maximize(stage.uncertainty("taste") * utility(eaten))
    return ms.Problem([stage] * 3, [6.01], ms.JointSampler([[1], [2], [3]]))


def test_a_concave_utility_has_its_closed_form():
    bound, optimum = ms.lower_bound(consumption(rb.log)), -(2 * np.log(2) + 3 * np.log(3))
    assert optimum - 1e-4 < bound.value <= optimum
    assert bound.marginal_values(2, [2.01, 4.01])[:, 0] == pytest.approx([1.5, 0.75], rel=1e-4)


@pytest.mark.parametrize("utility", [lambda x: x**2, rb.sin, rb.exp, lambda x: -rb.sqrt(x), lambda x: 1 / x])
def test_a_stage_that_is_not_convex_is_refused(utility):
    with pytest.raises(rb.ModelError, match=r"in stage 0 the cost .* is not known to be"):
        ms.lower_bound(consumption(utility))


def test_convexity_is_judged_in_the_state_too_and_at_every_outcome():
    def problem(cost, outcomes):
        stage = ms.Stage()
        x, w = stage.state("x", lower=-1, upper=1), stage.uncertainty("w")
        stage.minimize(cost(x.incoming, x.outgoing, w))
        return ms.Problem([stage], [1], ms.JointSampler([outcomes]))

    def coupled(a, b, w):
        return a * a + w * a * b + b**2

    assert ms.lower_bound(problem(coupled, [-1, 2])).value == pytest.approx(0.375, abs=1e-6)
    for cost, outcomes in [(coupled, [1, 2.1]), (lambda a, b, w: w * b**2, [1, -1]), (lambda a, b, w: a * b, [0])]:
        with pytest.raises(rb.ModelError, match="not known to be"):
            ms.lower_bound(problem(cost, outcomes))
