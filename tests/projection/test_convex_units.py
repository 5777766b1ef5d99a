"""Curved problems far from the size one, against closed forms."""

import pytest
import torch

import rulebound as rb

EXPONENTS = {"inverse": -0.5, "root": -2.0, "log": -1.0}


def assert_spends(solve, kind, budget):
    """The best way to spend a budget goes with a power of the prices."""
    generator = torch.Generator().manual_seed(0)
    prices = (0.1 + torch.rand(4, 5, dtype=torch.float64, generator=generator)).requires_grad_()
    weights = torch.randn(4, 5, dtype=torch.float64, generator=generator)
    shares = prices ** EXPONENTS[kind]
    best, found = budget * shares / (shares * prices).sum(1, keepdim=True), solve(prices, prices.new_tensor(budget))
    assert (found - best).abs().max() < 1e-4 * best.max()
    ours, theirs = (torch.autograd.grad(y, prices, weights)[0] for y in (found, best))
    assert (ours - theirs).abs().max() < 1e-3 * theirs.abs().max()


@pytest.mark.parametrize(("kind", "budget"), [("inverse", 1e-6), ("inverse", 1e-2), ("root", 1e-6)])
def test_gradients_at_steep_answers(kind, budget):
    model = rb.DisjunctiveModel(5)
    y = model.outputs
    model.set_bounds(lower=0)
    model.add(model.parameter("prices", 5) @ y <= model.parameter("budget"))
    model.maximize((rb.sqrt(y) if kind == "root" else -1 / y).sum())
    layer = rb.OptimizationLayer(model)
    assert_spends(lambda prices, budget: layer(prices=prices, budget=budget), kind, budget)


def cvxpy_spender(kind):
    cp = pytest.importorskip("cvxpy")
    from rulebound.cvxpy import CvxpyLayer

    x, prices, budget = cp.Variable(5), cp.Parameter(5), cp.Parameter()
    reward = {"inverse": -cp.inv_pos(x), "root": cp.power(x, 0.5, approx=False), "log": cp.log(x)}[kind]
    layer = CvxpyLayer(cp.Problem(cp.Maximize(cp.sum(reward)), [prices @ x <= budget]), [prices, budget], [x])
    return lambda *values: layer(*values)[0]


@pytest.mark.parametrize(("kind", "budget"), [("inverse", 1e-2), ("inverse", 3e3), ("root", 1e6)])
def test_lopsided_cones(kind, budget):
    assert_spends(cvxpy_spender(kind), kind, budget)


@pytest.mark.parametrize(("kind", "budget"), [("inverse", 1e4), ("log", 1e8)])
def test_a_flat_slope_on_a_large_member_is_not_taken_for_zero(kind, budget):
    assert_spends(cvxpy_spender(kind), kind, budget)


@pytest.mark.parametrize("budget", [1e6, 1e9])
def test_a_cone_for_a_product_of_very_different_factors(budget):
    assert_spends(cvxpy_spender("inverse"), "inverse", budget)


def test_a_sum_of_squares_under_a_large_variable():
    model = rb.DisjunctiveModel(10)
    y, c = model.outputs, torch.randn(3, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    model.add(y @ y <= model.parameter("limit") + model.variable("less", upper=0), name="ball")
    model.maximize(model.parameter("c", 10) @ y)
    result = rb.solve(model, c=c, limit=1e8)
    torch.testing.assert_close(result.y, 1e4 * c / c.norm(dim=1, keepdim=True), rtol=0, atol=0.1)
    torch.testing.assert_close(result.dual("ball"), c.norm(dim=1) / 2e4, rtol=1e-4, atol=0)


def test_an_objective_that_grows_along_a_curve_has_no_optimum():
    cp = pytest.importorskip("cvxpy")
    from rulebound.cvxpy import CvxpyLayer

    x, least = cp.Variable(2), cp.Parameter()
    layer = CvxpyLayer(cp.Problem(cp.Maximize(cp.sqrt(x[0])), [x >= least]), [least], [x])
    with pytest.raises(rb.SolverError):
        layer(torch.tensor(1.0, dtype=torch.float64))
