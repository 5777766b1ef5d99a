"""The gradients of a result's objective and duals, against finite differences and closed forms."""

import pickle

import numpy as np
import pytest
import torch

import rulebound as rb
from tests.projection.test_convex_models import check_gradients, leaf

KINDS = ["search", "l1", "variable", "soft", "ball", "quadratic", "linear", "rule", "whole", "smooth", "choice"]


def small(kind):
    """A function from a prediction or cost, a matrix and limits to a result, and those three."""
    rng = np.random.default_rng(1)
    model = rb.DisjunctiveModel(4, scale=[1, 2, 0.5, 1], integer=[3] * (kind == "whole"))
    y, A, b = model.outputs, model.parameter("A", (2, 4)), model.parameter("b", 2)
    model.set_bounds(-2, 2)
    left = {"ball": y @ y + (A @ y)[0] * 0, "smooth": A @ y + rb.exp(y[0])}.get(kind, A @ y)
    if kind == "variable":
        left = left + model.variable("slack", 2, lower=-0.1)
    model.add(left <= b, name="limit", **({"soft": 0.7} if kind == "soft" else {}))
    if kind in ("rule", "choice"):
        model.add((y[0] <= -0.3) | (y[1] >= 0.4))
    if has_objective := kind in ("quadratic", "linear", "choice"):
        model.maximize(model.parameter("c", 4) @ y - (kind != "linear") * (y @ y) / 3)

    def solve(c, A, b):
        if has_objective:
            return rb.solve(model, c=c, A=A, b=b)
        return rb.project(model, c, A=A, b=b, norm="l1" if kind == "l1" else "l2", leak=0.5)

    return solve, (rng.normal(1, 1, (3, 4)), rng.uniform(0.2, 1, (2, 4)), rng.uniform(0.2, 0.6, (3, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_against_finite_differences(kind):
    solve, inputs = small(kind)
    assert np.abs(solve(*inputs).dual("limit")).max() > 0.01
    check_gradients(lambda *given: solve(*given).objective, *inputs)
    check_gradients(lambda *given: solve(*given).dual("limit"), *inputs, tolerance=2e-4)


def test_under_torch_func():
    solve, inputs = small("quadratic")
    c, A, b = map(torch.tensor, inputs)
    result = solve(c, A, b)
    slopes = torch.func.vmap(torch.func.grad(lambda c, b: solve(c, A, b).objective, (0, 1)))(c, b)
    torch.testing.assert_close(slopes, (result.y, result.dual("limit")))
    to_cost = torch.func.jacrev(lambda c: solve(c, A, b[0]).dual("limit"))(c[0])
    torch.testing.assert_close(to_cost.T, torch.func.jacrev(lambda b: solve(c[0], A, b).y)(b[0]))


def test_a_field_keeps_its_gradient_whenever_it_is_read():
    solve, (c, A, b) = small("linear")
    cost, limits = leaf(c), torch.tensor(b)
    limits[1] = -100
    result = solve(cost, A, limits)
    limits.zero_()
    with torch.no_grad():
        assert result.objective.isnan().tolist() == [False, True, False]
    (result.objective.nansum() + 0 * result.dual("limit").nansum()).backward()
    torch.testing.assert_close(cost.grad, result.y.detach().nan_to_num())
    torch.testing.assert_close(pickle.loads(pickle.dumps(result)).objective, result.objective, equal_nan=True)


def test_differences_of_duals_that_are_not_unique():
    model = rb.DisjunctiveModel(3)
    model.add(model.outputs - model.outputs[[1, 2, 0]] == 0, name="ring")
    yhat = np.random.default_rng(0).normal(size=(4, 3))
    check_gradients(lambda given: rb.project(model, given).dual("ring").diff(), yhat)
    given = leaf(yhat)
    rb.project(model, given).dual("ring")[:, 0].sum().backward()
    assert 0.1 < given.grad.abs().max() < 1
