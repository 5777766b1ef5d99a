"""A huge input that bars one output leaves the best choice among the others, against enumeration and a mild mask."""

import numpy as np
import pytest
import torch

import rulebound as rb

WEIGHTS, MASKED = np.array([3, 3, 3, 5, 1, 2, 4]), 4
CHOICES = np.indices([2] * 7).reshape(7, -1).T
CHOICES = CHOICES[(CHOICES @ WEIGHTS <= 8) & (CHOICES[:, MASKED] == 0)]


def knapsack(integer, has_slack=False):
    model = rb.DisjunctiveModel(7, integer=integer)
    model.set_bounds(0, 1)
    load = WEIGHTS @ model.outputs
    model.add(load + model.variable("slack", lower=0) == 8 if has_slack else load <= 8, name="room")
    return model


def scores(mask):
    values = np.random.default_rng(0).uniform(0.4, 1.2, (12, 7))
    values[:, MASKED] = mask
    return values


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e15])
@pytest.mark.parametrize(("norm", "has_slack"), [("l2", False), ("l2", True), ("l1", False), ("l1", True)])
def test_whole_outputs(mask, norm, has_slack):
    mild = scores(0.0)[:, None]
    best = np.linalg.norm(CHOICES - mild, int(norm[1]), axis=2).min(1)
    found = rb.project(knapsack(True, has_slack), scores(mask), norm=norm).y
    np.testing.assert_allclose(np.linalg.norm(found - mild[:, 0], int(norm[1]), axis=1), best)


@pytest.mark.parametrize("mask", [-1e9, -1e15])
@pytest.mark.parametrize("integer", [False, True])
def test_a_linear_objective(mask, integer):
    model = knapsack(integer)
    model.maximize(model.parameter("gain", 7) @ model.outputs)
    result, mild = rb.solve(model, gain=scores(mask)), rb.solve(model, gain=scores(-1.0))
    np.testing.assert_allclose(result.objective, mild.objective)
    if integer:
        np.testing.assert_allclose(result.objective, (scores(0.0) @ CHOICES.T).max(1))
    else:
        np.testing.assert_allclose(result.dual("room"), mild.dual("room"))


def test_a_mask_that_must_be_paid_still_counts():
    model = knapsack(False)
    model.add(model.outputs[3] + model.outputs[MASKED] >= 1)
    model.maximize(model.parameter("gain", 7) @ model.outputs)
    gains = scores(-1e9)
    gains[::2, 3], gains[1::2, 3] = -2e9, -5e8
    assert rb.solve(model, gain=gains).y[:, 3:5].tolist() == [[0, 1], [1, 0]] * 6


@pytest.mark.parametrize("mask", [-1e9, -1e15])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_rules_on_continuous_outputs(mask, norm):
    model = knapsack(False)
    model.add([(value <= 0) | (value >= 0.6) for value in model.outputs])
    found, mild = (rb.project(model, scores(own), norm=norm) for own in (mask, -10.0))
    np.testing.assert_allclose(np.linalg.norm(found.y - scores(-10.0), int(norm[1]), axis=1), mild.distance)


def test_gradients_beside_a_mask():
    layer, weights, gradients = rb.DisjunctiveProjectionLayer(knapsack(False, True)), torch.randn(12, 7), []
    for mask in (-1e15, -10.0):
        x = torch.tensor(scores(mask), requires_grad=True)
        gradients += torch.autograd.grad((layer(x) * weights).sum(), x)
    assert gradients[1].any()
    torch.testing.assert_close(*gradients)
