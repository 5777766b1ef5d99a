"""Large convex models through `project` and the layer, against known distances and closed forms."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, sparse

import rulebound as rb
from benchmarks.convex_cases import Case
from rulebound.projection.general import ProgramRoute
from rulebound.solvers.chain import Chain

ROOT = Path(__file__).parents[2]
FIELD = ROOT.parent / "shared" / "cases" / "projection" / "field" / "convex"
NAMES = "control dense_small doubly_stochastic flow label_order power_flow_dense power_flow_large power_flow_small"

pytestmark = pytest.mark.usefixtures("no_shortcuts")


@pytest.fixture
def no_second_attempts(monkeypatch):
    monkeypatch.setattr(Chain, "solve", lambda *arguments, **keywords: pytest.fail("a sample went down the chain"))


def route_of(model):
    return type(model.projector(rb.Options()).solver)


def monotone(n):
    model = rb.DisjunctiveModel(n)
    model.add(model.outputs[:-1] <= model.outputs[1:])
    return model


@pytest.mark.skipif(not FIELD.exists(), reason="needs ../shared/cases")
@pytest.mark.parametrize("name", NAMES.split())
def test_field_cases(name, no_second_attempts):
    case, rng = Case.load(FIELD / f"{name}.npz"), np.random.default_rng(0)
    model, given = case.model(), {"yhat": case.inputs, **case.keywords()}
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in given.items()}
    result = rb.project(model, **tensors)
    np.testing.assert_allclose(result.distance, case.distance, rtol=1e-6)
    weights = rng.normal(size=case.inputs.shape)
    result.y.backward(torch.tensor(weights))
    for key, value in given.items():
        step = 1e-8 * rng.normal(size=value.shape)
        ahead, behind = (rb.project(model, **given | {key: value + h}).y for h in (step, -step))
        changes = ((ahead - behind) * weights).sum(1) / 2
        np.testing.assert_allclose((tensors[key].grad.numpy() * step).sum(1), changes, rtol=1e-3, atol=1e-10)
    single = rb.project(model, **{key: value.astype(np.float32) for key, value in given.items()})
    assert not single.status.any() and single.y.dtype == np.float32
    np.testing.assert_allclose(single.y, result.y.detach(), atol=1e-4 * np.abs(case.inputs).max())


@pytest.mark.parametrize("unit", [1e-9, 1e-3, 1.0, 500.0, 1e9])
def test_a_long_monotone_vector_pools_its_predictions_in_any_units(unit, no_second_attempts):
    predictions = unit * (np.random.default_rng(0).normal(size=(3, 2000)) + np.linspace(0, 3, 2000))
    yhat = torch.tensor(predictions, requires_grad=True)
    y = rb.DisjunctiveProjectionLayer(monotone(2000))(yhat)
    y[:, 1000].sum().backward()
    for own, answer, gradient in zip(predictions, y.detach().numpy(), yhat.grad.numpy(), strict=True):
        pooled = optimize.isotonic_regression(own).x
        np.testing.assert_allclose(answer, pooled, atol=1e-10 * unit)
        np.testing.assert_allclose(gradient, (pooled == pooled[1000]) / (pooled == pooled[1000]).sum(), atol=1e-9)


def test_a_prediction_that_obeys_comes_back_unchanged_with_the_gradient_of_the_identity():
    yhat = torch.randn(4, 300, dtype=torch.float64).sort().values.clamp(min=0).requires_grad_()  # With many ties.
    y, weights = rb.DisjunctiveProjectionLayer(monotone(300))(yhat), torch.randn(4, 300, dtype=torch.float64)
    y.backward(weights)
    assert torch.equal(y, yhat)
    torch.testing.assert_close(yhat.grad, weights)


def test_an_infeasible_sample_leaves_the_others_alone():
    model = monotone(100)
    model.add([model.outputs[0] >= 0, model.outputs[-1] <= model.parameter("top")])
    result = rb.project(model, np.ones((3, 100)), top=np.array([0.5, -1.0, 0.0]))
    assert result.status.tolist() == [rb.Status.OPTIMAL, rb.Status.INFEASIBLE, rb.Status.OPTIMAL]
    np.testing.assert_allclose(result.y, np.array([[0.5], [np.nan], [0.0]]).repeat(100, 1), atol=1e-12)


def test_a_flow_whose_float32_supplies_do_not_quite_balance(no_second_attempts):
    torch.manual_seed(0)
    tails, heads = np.tile(np.arange(200), 2), (np.arange(200) + np.array([[1], [7]])).ravel() % 200
    arcs = sparse.csr_array((np.repeat([1.0, -1.0], 400), (np.r_[tails, heads], np.tile(np.arange(400), 2))))
    model = rb.DisjunctiveModel(400)
    model.set_bounds(lower=0)
    model.add(arcs @ model.outputs == model.parameter("supply", 200))
    supply = torch.zeros(8, 200)
    supply[:, :20], supply[:, 100:130] = torch.randn(8, 20).softmax(1), -torch.randn(8, 30).softmax(1)
    result = rb.project(model, torch.rand(8, 400, dtype=torch.float64), supply=supply)
    assert not result.status.any()
    np.testing.assert_allclose(result.y.numpy() @ arcs.T, supply, rtol=5e-7, atol=1e-10)


def test_small_parts_stay_with_the_search():
    blocks, simplex = rb.DisjunctiveModel(400), rb.DisjunctiveModel(2000)
    blocks.add([blocks.outputs.reshape(-1, 4).sum(1) == 1, blocks.outputs[::4] <= blocks.outputs[1::4]])
    simplex.add([simplex.outputs >= 0, simplex.outputs.sum() == 1])
    assert ProgramRoute not in map(route_of, (blocks, simplex, monotone(20)))
    assert route_of(monotone(60)) is ProgramRoute


@pytest.mark.parametrize(("n", "rows", "equalities", "density"), [(80, 40, 20, 1.0), (600, 300, 0, 0.01)])
def test_float32_answers_step_inside_their_rows(n, rows, equalities, density, no_second_attempts):
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(n)
    matrix = rng.normal(size=(rows, n)) * (rng.random((rows, n)) < density)
    model.set_bounds(lower=0)
    model.add(sparse.csr_array(matrix) @ model.outputs <= 0.3)
    model.add([row @ model.outputs == 0 for row in rng.normal(size=(equalities, n))])
    predictions = rng.normal(size=(8, n)).astype(np.float32)
    y, exact = rb.project(model, predictions).y, rb.project(model, predictions.astype(float)).y
    assert 0.3 - 1e-5 < (y.astype(float) @ matrix.T).max() <= 0.3
    np.testing.assert_allclose(y, exact, atol=1e-5)
    np.testing.assert_array_equal(y == 0, exact == 0)
