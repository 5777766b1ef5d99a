"""Convex models whose numbers are far from one or cancel, against closed forms."""

import numpy as np
import pytest
import torch

import rulebound as rb


@pytest.mark.parametrize("unit", [1e-12, 1e-9, 1e-5, 1e-3, 1.0, 1e9])
def test_an_ellipsoid_in_any_unit_has_the_right_gradients(unit):
    n, rng = 10, np.random.default_rng(0)
    model, root = rb.DisjunctiveModel(n), rng.normal(size=(n, n)) / n**0.5 + np.eye(n)
    model.add(rb.quad_form(model.outputs, model.parameter("Q", (n, n))) <= model.parameter("r"), name="risk")
    model.minimize(model.parameter("c", n) @ model.outputs)
    values = unit * (root @ root.T + 0.1 * np.eye(n)), rng.normal(size=n), np.float64(unit)
    Q, c, r = inputs = [torch.tensor(value, requires_grad=True) for value in values]
    result, step = rb.solve(model, Q=Q, c=c, r=r), torch.linalg.solve((Q + Q.T) / 2, c)
    length = (step @ c / r).sqrt()
    for found, right in ((result.y.sum(), -step.sum() / length), (result.dual("risk"), -length / 2)):
        gradients = [(own, *torch.autograd.grad(own, inputs, retain_graph=True)) for own in (found, right)]
        assert all((ours - theirs).norm() <= 1e-4 * theirs.norm() for ours, theirs in zip(*gradients, strict=True))


@pytest.mark.parametrize("normal", [[1, 1], [1, 3], [0.3, 0.7], [1.1, 2.3]], ids=str)
def test_a_sloping_valley_ends_at_a_bound_or_nowhere(normal):
    square = np.outer(normal, normal)
    for is_parameter in (False, True):
        model, given = rb.DisjunctiveModel(2), {"Q": square} if is_parameter else {}
        y = model.outputs
        model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (2, 2)) if is_parameter else square) + y[0])
        assert rb.solve(model, **given).status == rb.Status.UNBOUNDED


def test_a_far_bound_ends_a_valley():
    model = rb.DisjunctiveModel(2)
    model.set_bounds(-1e10, 1e10)
    model.minimize(0.5 * model.outputs.sum() ** 2 + model.outputs[0])
    np.testing.assert_allclose(rb.solve(model).y, [-1e10, 1e10], rtol=1e-9)


def test_a_slight_curvature_is_no_ray():
    model = rb.DisjunctiveModel(2)
    y = model.outputs
    model.minimize(0.5 * (y[0] + y[1]) ** 2 + 0.5e-8 * (y[0] - y[1]) ** 2 + y[0] - y[1])
    np.testing.assert_allclose(rb.solve(model).y, [-0.5e8, 0.5e8], rtol=1e-6)


@pytest.mark.parametrize("has_objective", [False, True])
def test_a_row_of_zeros_takes_an_infinite_limit(has_objective):
    model = rb.DisjunctiveModel(2)
    model.add(np.array([[1.0, 1.0], [0.0, 0.0]]) @ model.outputs <= model.parameter("b", 2))
    limits = [[1, np.inf], [np.inf, 0], [1, -1]]
    if has_objective:
        model.minimize(((model.outputs - 1) ** 2).sum())
    result = rb.solve(model, b=limits) if has_objective else rb.project(model, np.ones((3, 2)), b=limits)
    np.testing.assert_allclose(result.y[:2], [[0.5, 0.5], [1, 1]])
    assert result.status[2] == rb.Status.INFEASIBLE
