"""Objectives, variables and soft constraints beside rules and whole numbers, against enumeration."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
import torch

import rulebound as rb
from tests.projection.test_convex_models import TIGHT, check_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def best_of(problems):
    return min(cp.Problem(cp.Minimize(cost), rows).solve(**TIGHT) for cost, rows in problems)


@pytest.mark.parametrize("seed", range(8))
def test_random_objectives_with_rules_and_whole_numbers(seed):
    rng, is_linear = np.random.default_rng(seed), seed % 2
    root, c, rows, sides = rng.normal(size=(3, 4)), 3 * rng.normal(size=4), rng.normal(size=(4, 4)), rng.normal(size=4)
    Q = root.T @ root * (1 - is_linear)
    model = rb.DisjunctiveModel(3)
    x = np.concatenate([model.outputs, model.variable("k", 1, lower=-1, upper=1, integer=True)])
    model.add(abs(x[:3]).sum() <= 5)
    model.add((rows[0] @ x <= model.parameter("p")) | (rows[1] @ x == sides[1]))
    model.add(rb.at_least(2, [rows[2] @ x <= sides[2], rows[3] @ x <= sides[3], x[0] == 0]))
    model.minimize(rb.quad_form(x, Q) / 2 + model.parameter("c", 4) @ x + 1)
    result, z = rb.solve(model, c=c, p=sides[0]), cp.Variable(4)
    either, some = [rows[0] @ z <= sides[0], rows[1] @ z == sides[1]], [*(rows[2:] @ z - sides[2:])]
    pairs = itertools.combinations([some[0] <= 0, some[1] <= 0, z[0] == 0], 2)
    cost, ball = cp.sum_squares(root @ z) / 2 * (1 - is_linear) + c @ z + 1, cp.norm1(z[:3]) <= 5
    best = best_of((cost, [ball, a, *b, z[3] == k]) for a, b, k in itertools.product(either, pairs, (-1, 0, 1)))
    assert result.status == rb.Status.OPTIMAL and result.value("k")[0] in (-1, 0, 1)
    assert result.objective == result.bound == pytest.approx(best, abs=1e-6)
    check_gradients(lambda c, p: rb.solve(model, c=c, p=p).y, c, sides[0], step=1e-6, tolerance=1e-4)


def portfolio(assets, held):
    factors, model = np.random.default_rng(0).normal(size=(assets + 2, assets)), rb.DisjunctiveModel(assets)
    model.set_bounds(lower=0)
    model.add(model.outputs.sum() == model.parameter("budget"), name="budget")
    model.add(rb.at_most(held, model.outputs > 0))
    model.minimize(rb.quad_form(model.outputs, factors.T @ factors))
    return model, factors


def test_a_portfolio_of_few_assets_and_its_dual():
    (model, factors), w = portfolio(7, 2), cp.Variable(2)
    pairs = itertools.combinations(range(7), 2)
    best = best_of((cp.sum_squares(factors[:, pair] @ w), [w >= 0, cp.sum(w) == 1]) for pair in pairs)
    result = rb.solve(model, budget=1.0)
    assert result.objective == pytest.approx(best) and np.count_nonzero(result.y) == 2
    assert result.dual("budget") == pytest.approx(2 * best)
    assert rb.solve(model, budget=-1.0).status == rb.Status.INFEASIBLE


@pytest.mark.parametrize("limit", [{"max_nodes": 25}, {"max_gap": 0.7}])
def test_a_limit_leaves_a_point_and_a_proved_bound(limit):
    model = portfolio(12, 3)[0]
    best, result = rb.solve(model, budget=1.0), rb.solve(model, budget=1.0, **limit)
    assert (best.status, result.status) == (rb.Status.OPTIMAL, rb.Status.FEASIBLE)
    assert 0 < result.bound <= best.objective <= result.objective + 1e-9
    assert result.bound >= (1 - limit.get("max_gap", 1)) * result.objective


def test_a_rule_needs_no_bounds_and_may_be_all_that_limits_the_objective():
    model = rb.DisjunctiveModel(2)
    x, y = model.outputs
    model.add((x == 0) | ((x >= 2) & (x <= 5)))
    model.add((y == 0) | (y >= 7))
    model.maximize(x - model.parameter("price") * y)
    result = rb.solve(model, price=[1.0, -1.0])
    assert result.status.tolist() == [rb.Status.OPTIMAL, rb.Status.UNBOUNDED] and result.y[0].tolist() == [5, 0]


def test_a_knapsack():
    weights, values = np.array([3, 4, 5, 8, 9]), np.random.default_rng(0).uniform(1, 9, (4, 5))
    model = rb.DisjunctiveModel(5, integer=True)
    model.set_bounds(lower=0, upper=1)
    model.add(weights @ model.outputs <= model.parameter("room"))
    model.maximize(model.parameter("value", 5) @ model.outputs)
    picks = np.array([pick for pick in itertools.product((0, 1), repeat=5) if weights @ pick <= 13])
    y = rb.OptimizationLayer(model)(value=torch.tensor(values).float(), room=13)
    np.testing.assert_array_equal(y, picks[(values @ picks.T).argmax(1)])
    assert rb.solve(model, value=values[0], room=np.inf).y.all()


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_a_soft_constraint_beside_a_rule(offset):
    model = rb.DisjunctiveModel(2)
    x, y = model.outputs - offset
    model.add((x <= 0) | (x > 1))
    model.add(x + y == 0, soft=0.1)
    result = rb.project(model, offset + np.array([[0.55, 0.0], [0.8, 0.0]]))
    np.testing.assert_allclose(result.y - offset, [[0, 0], [1, -0.1]], atol=1e-5)
    assert (result.status == rb.Status.OPTIMAL).all() and result.y[1, 0] > offset + 1


def test_a_strict_row_holds_in_float32():
    model = rb.DisjunctiveModel(2)
    model.add(model.outputs.sum() > model.variable("v", lower=100))
    y = rb.project(model, np.float32([3, 4])).y
    assert y.dtype == np.float32 and 100 < y.sum() < 100.001


CASES = {
    "abs": (lambda y, big, small: big(y[0] - y[1], y[1] - y[0]) - 1, ">="),
    "maximum": (lambda y, big, small: big(y[0], 2 * y[1]) - 1, ">="),
    "equal": (lambda y, big, small: y[0] - big(y[1], 0.5), "=="),
    "sum": (lambda y, big, small: big(y[0], -y[0]) + big(y[1], -y[1]) - 1.5, ">="),
    "nested": (lambda y, big, small: small(big(y[0], y[1]), 1 - big(y[0], -y[0])) - 0.25, "=="),
    "mixed": (lambda y, big, small: big(y[1], 0) - big(y[0], -y[0]) - 0.5, ">="),
}


@pytest.mark.parametrize("kind", CASES)
def test_maxima_that_are_not_convex_become_rules(kind):
    (function, sense), model = CASES[kind], rb.DisjunctiveModel(2)
    left = function(model.outputs, rb.maximum, rb.minimum)
    model.add(left == 0 if sense == "==" else left >= 0, name="case")
    grid = np.array(np.meshgrid(*[np.arange(-3, 3, 2.0**-6)] * 2)).reshape(2, -1)
    values = function(grid, np.maximum, np.minimum)
    inside = grid[:, values == 0 if sense == "==" else values >= 0].T
    yhat = np.random.default_rng(0).uniform(-1.5, 1.5, (20, 2))
    result, nearest = rb.project(model, yhat), np.linalg.norm(inside - yhat[:, None], axis=2).min(1)
    assert list(model.rules) == ["case"] and (result.distance <= nearest + 1e-9).all()
    reached = function(result.y.T, np.maximum, np.minimum)
    assert (np.abs(reached) if sense == "==" else -reached).max() < 1e-9


def test_each_entry_of_a_vector_is_a_rule_of_its_own():
    model = rb.DisjunctiveModel(3)
    model.add(model.parameter("p") * abs(model.outputs) >= 1, name="away")
    assert list(model.rules) == ["away[0]", "away[1]", "away[2]"]
    np.testing.assert_allclose(rb.project(model, [0.1, -0.2, 3.0], p=2.0).y, [0.5, -0.5, 3.0])
    with pytest.raises(rb.ModelError, match="over 10,000 cases"):
        wide = rb.DisjunctiveModel(40)
        wide.add(abs(wide.outputs).sum() >= 1)
