"""Lower bounds against extensive forms, dynamic programming and published optima."""

import functools
import importlib.util

import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.random_trees import RandomTree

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
