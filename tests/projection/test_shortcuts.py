"""Simplices, boxes, halfspaces and outputs in order, against DAQP, SciPy, the search and finite differences."""

import daqp
import numpy as np
import pytest
import torch
from scipy.optimize import isotonic_regression

import rulebound as rb
from rulebound.projection import formulations, shortcuts
from rulebound.projection.shortcuts import Shortcut
from rulebound.solvers import knapsacks


@pytest.fixture
def alone(monkeypatch):
    """No sample may go to another solver."""
    monkeypatch.setattr(formulations, "dense_route", lambda *_: None)
    monkeypatch.delattr(Shortcut, "_general")


def by_daqp(x, scale, lower, upper, rows, low, high):
    sense = np.r_[np.zeros(len(x)), 5 * (low == high)].astype(np.int32)
    limits = (np.clip(np.r_[own / scale, side], -1e30, 1e30) for own, side in ((upper, high), (lower, low)))
    found, _, flag, _ = daqp.solve(np.eye(len(x)), -x / scale, rows * scale, *limits, sense, primal_tol=1e-12)
    assert flag == 1
    return found * scale


def random_box(rng, size):
    """A scale, and bounds around a point that is returned too."""
    inside, scale = np.sort(rng.normal(size=size)), rng.choice([np.ones(size), rng.uniform(0.2, 5, size)])
    gaps = rng.choice([0, 0.3, 1, np.inf], (2, size), p=[0.05, 0.35, 0.3, 0.3]) * rng.uniform(0.5, 1, (2, size))
    model = rb.DisjunctiveModel(size, scale=scale)
    model.set_bounds(inside - gaps[0], inside + gaps[1])
    return model, inside


def random_knapsacks(rng):
    size = int(rng.integers(2, 30))
    model, inside = random_box(rng, size)
    rows = (rng.integers(4, size=size) == np.arange(rng.integers(1, 4))[:, None]) * rng.normal(size=size)
    rows = rows[np.count_nonzero(rows * (model.lower < model.upper), axis=1) > 1]
    high = rows @ inside
    low = np.where(rng.random(len(rows)) < 0.5, high, -np.inf)
    model.add(
        [a @ model.outputs == b if b == c else a @ model.outputs <= b for a, b, c in zip(rows, high, low, strict=True)]
    )
    return model, rows, low, high


def random_chains(rng):
    size = int(rng.integers(3, 30))
    model, _ = random_box(rng, size)
    step = rng.integers(1, 3)
    rows = (np.eye(size) - np.eye(size, k=step))[:-step]
    rows = rng.permutation(rows[rng.random(len(rows)) < 0.9])
    model.add(rng.uniform(0.5, 2, (len(rows), 1)) * rows @ model.outputs <= 0)
    return model, rows, np.full(len(rows), -np.inf), np.zeros(len(rows))


@pytest.mark.parametrize("make", [random_knapsacks, random_chains])
def test_answers_and_gradients(make, alone):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        model, *rows = make(rng)
        x = rng.normal(size=(6, model.num_outputs)) * [[0.1], [1], [1], [3], [10], [100]]
        y = rb.project(model, x).y
        expected = [by_daqp(point, model.scale, model.lower, model.upper, *rows) for point in x]
        np.testing.assert_allclose(y, expected, atol=1e-9, err_msg=str(seed))
        assert np.array_equal(rb.project(model, x[3]).y, y[3])
        np.testing.assert_allclose(rb.project(model, y).y, y, atol=1e-13)
        single = rb.project(model, x.astype(np.float32)).y
        np.testing.assert_allclose(single, y, atol=1e-4)
        layer = rb.DisjunctiveProjectionLayer(model)
        assert torch.autograd.gradcheck(layer, torch.tensor(x, requires_grad=True), fast_mode=True), seed


@pytest.mark.parametrize("is_equality", [False, True])
def test_parameters_in_weights_sides_and_bounds(is_equality, alone):
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(11, scale=np.linspace(0.5, 2, 11))
    y, (a, cap), b = model.outputs, (model.parameter(name, 10) for name in ("a", "cap")), model.parameter("b")
    model.set_bounds(-0.5, 0.6)
    model.add([a @ y[1:] == b if is_equality else a @ y[1:] <= b, 2 * y[1:] <= cap, y[0] == b / 2])
    x, a, cap, b = rng.normal(size=(9, 11)), rng.normal(size=(9, 10)), rng.uniform(0, 2, (9, 10)), rng.random(9)
    layer, inputs = rb.DisjunctiveProjectionLayer(model), [torch.tensor(v).requires_grad_() for v in (x, a, cap, b)]
    for k, found in enumerate(layer.project(x, a=a, cap=cap, b=b).y):
        box = np.r_[b[k] / 2, np.full(10, -0.5)], np.r_[b[k] / 2, np.minimum(cap[k] / 2, 0.6)]
        row = np.r_[0, a[k]][None], b[[k]] if is_equality else [-np.inf], b[[k]]
        np.testing.assert_allclose(found, by_daqp(x[k], model.scale, *box, *row), atol=1e-10)
    assert torch.autograd.gradcheck(lambda x, a, cap, b: layer(x, a=a, cap=cap, b=b), inputs)


def top_k(size):
    model = rb.DisjunctiveModel(size)
    model.set_bounds(0, 1)
    model.add(model.outputs.sum() == model.parameter("k"))
    return model


def test_spread_and_masked_scores_pick_the_top(alone):
    x = 10.0 * np.random.default_rng(0).permuted(np.tile(np.arange(-20, 30), (50, 1)), axis=1)
    x[x < -100] = -1e9
    k = np.arange(50) % 30
    assert np.array_equal(rb.project(top_k(50), x, k=k).y, x > 290 - 10 * k[:, None])


@pytest.mark.parametrize(("k", "entering"), [(0.0, 0), (1.0, 2), (3.0, 1)])
def test_a_vertex_has_a_one_sided_gradient_in_its_side(k, entering):
    total = torch.tensor(k, requires_grad=True)
    y = rb.project(top_k(3), torch.tensor([9.0, -5.0, 3.0]), k=total).y
    (y @ torch.tensor([1.0, 2.0, 3.0])).backward()
    assert total.grad == 1 + entering


def test_isotonic_regression_agrees_with_scipy(alone):
    rng = np.random.default_rng(0)
    weights, x = rng.uniform(0.1, 10, 500), rng.normal(size=(4, 500)).round(1) - np.linspace(0, 5, 500)
    model = rb.DisjunctiveModel(500, scale=weights**-0.5)
    model.add(np.diff(model.outputs) <= 0)
    expected = [isotonic_regression(row, weights=weights, increasing=False).x for row in x]
    np.testing.assert_allclose(rb.project(model, x).y, expected, atol=1e-12)
    assert (np.diff(rb.project(model, x.astype(np.float32)).y) <= 0).all()


def test_what_it_cannot_solve_goes_to_the_search():
    x = np.array([[0.2, 0.3, 0.4], [np.nan, 0, 0], [1e12, 1e12 + 0.5, 0], [0, 0, 0]])
    result = rb.project(top_k(3), x, k=[4, 1, 1, 3 + 1e-13])
    assert result.status.tolist() == [rb.Status.INFEASIBLE, rb.Status.INVALID_INPUT, 0, 0]
    np.testing.assert_allclose(result.y[2:], [[0.25, 0.75, 0], [1, 1, 1]], atol=1e-9)
    assert result.bound[0] == np.inf and np.isnan(result.y[:2]).all()
    model = rb.DisjunctiveModel(3)
    model.set_bounds([1, 0, 0], [2, 2, 0.5])
    model.add(np.diff(model.outputs) >= 0)
    assert rb.project(model, np.zeros(3)).status == rb.Status.INFEASIBLE


def test_the_check_catches_a_broken_shortcut(monkeypatch):
    def broken(*arguments):
        own = knapsacks.new_knapsacks(*arguments)
        own.data[own.entry[0]] = 0.5
        return own

    x = np.random.default_rng(0).random((20, 4))
    expected = rb.project(top_k(4), x, k=1.5).y
    monkeypatch.setattr(shortcuts, "_METHODS", [shortcuts._METHODS[0]._replace(new_workspace=broken)])
    np.testing.assert_allclose(rb.project(top_k(4), x, k=1.5).y, expected, atol=1e-12)


def test_a_circle_of_comparisons_is_not_a_chain():
    model = rb.DisjunctiveModel(30)
    model.add(model.outputs <= np.roll(model.outputs, 1))
    np.testing.assert_allclose(rb.project(model, np.arange(30.0)).y, 14.5)


def test_it_runs_under_vmap_and_compile():
    layer, x = rb.DisjunctiveProjectionLayer(top_k(3)), torch.tensor([[0.5, 0.3, -1.0], [0.0, 0.1, 0.2]])
    expected = torch.tensor([[0.5, -0.5, 0], [2 / 3, -1 / 3, -1 / 3]])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(lambda row: layer(row, k=1.0)[0]))(x), expected)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x.requires_grad_(), k=1.0)[:, 0].sum(), x)[0], expected)
