"""Gradients against central differences."""

import numpy as np
import pytest
import torch

import rulebound as rb
from tests.projection import casefiles, oracle
from tests.projection.search_workout import generic_model, parametric_model


def check(layer, x, tolerance=1e-6, **parameters):
    inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (x, *parameters.values())]

    def call(x, *values):
        return layer(x, **dict(zip(parameters, values, strict=True)))

    assert torch.autograd.gradcheck(call, inputs, eps=1e-6, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_random_models_match_finite_differences(norm):
    checked = 0
    for seed in range(120):
        model, x = generic_model(seed, norm)
        if rb.project(model, x[0]).status == rb.Status.OPTIMAL:
            check(rb.DisjunctiveProjectionLayer(model, norm=norm), x)
            checked += 1
    assert checked > 60


@pytest.mark.parametrize("name", ["bench/dispatch", "bench/obstacles", "hard/row_scales", "hard/unbounded"])
def test_cases_match_finite_differences(cases, name):
    case = casefiles.load(cases / "projection" / f"{name}.json")
    keywords = {key: values[:2] for key, values in casefiles.keywords(case).items()}
    check(rb.DisjunctiveProjectionLayer(casefiles.build(case)), case["inputs"][:2], 1e-5, **keywords)


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("scale", [1.0, [0.5, 2, 1, 3]])
def test_parameters_match_finite_differences(norm, scale):
    model, x, values = parametric_model(scale)
    ok = rb.project(model, x, **values).status == rb.Status.OPTIMAL
    assert ok.sum() > 15
    for k in np.flatnonzero(ok):
        check(rb.DisjunctiveProjectionLayer(model, norm=norm), x[k], **{key: value[k] for key, value in values.items()})


def test_a_shared_parameter_and_turnover_match_finite_differences():
    model = rb.DisjunctiveModel(12)
    model.set_bounds(0, 1)
    w, least = model.outputs, model.parameter("least")
    model.add([w.sum() == 1, abs(w - model.parameter("before", 12)).sum() <= model.parameter("limit")])
    model.add([*((x == 0) | (x >= least) for x in w), rb.at_most(7, w > 0)])
    rng = np.random.default_rng(0)
    before = rng.dirichlet(np.ones(12) / 2, 3) + 1e-3
    check(rb.DisjunctiveProjectionLayer(model), rng.normal(size=(3, 12)) / 5, least=0.06, limit=0.6, before=before)


def test_an_input_that_already_meets_an_equality_is_still_confined_by_it():
    model = rb.DisjunctiveModel(3)
    model.add([model.outputs[:2].sum() == model.parameter("total"), model.outputs[2] == 0])
    check(rb.DisjunctiveProjectionLayer(model), [0.25, 0.75, 0.0], total=1.0)


def test_a_tie_in_l1_is_shared_evenly():
    model = rb.DisjunctiveModel(3)
    model.add(model.outputs.sum() >= 1)
    np.testing.assert_allclose(rb.project(model, [0.1, 0.2, 0.1], norm="l1").y, [0.3, 0.4, 0.3])
    check(rb.DisjunctiveProjectionLayer(model, norm="l1"), [0.1, 0.2, 0.1])


def test_leak_mixes_in_the_identity_and_teaches_whole_numbers():
    model = rb.DisjunctiveModel(3, integer=[2])
    model.add(model.outputs[0] + model.outputs[1] <= 0)
    x = torch.tensor([1.0, 2.0, 0.4])
    true = torch.tensor([[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]])
    for leak in (0, 0.1, 1):
        found = torch.autograd.functional.jacobian(rb.DisjunctiveProjectionLayer(model, leak=leak), x)
        torch.testing.assert_close(found, (1 - leak) * true + leak * torch.eye(3))


def test_violation_matches_the_rules_and_finite_differences():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        problem = oracle.random_problem(rng, generic=True)
        problem.integer[:] = False
        model, x = problem.model(), rng.normal(size=(3, problem.n)) * 2
        expected = [problem.breach(point) for point in x]
        if np.isfinite(model.violation(x)).all():  # A row with no outputs is never "nearly" true.
            assert (model.violation(x) >= np.array(expected) - 1e-12).all()
            check(model.violation, x)
    model = rb.DisjunctiveModel(2, integer=[0])
    y, p = model.outputs, model.parameter("p")
    model.add([p * y[1] == 1, rb.implies(p > 3, y[0] >= 5), rb.at_least(2, [y[0] <= 0, y[1] <= 0, y.sum() <= 0])])
    x = [[-1.25, 0.5], [-2, -1], [1, 2], [-3, 0.25], [np.nan, 0]]
    np.testing.assert_allclose(model.violation(x, p=[2, 2, 0.5, 4, 1]), [0.25, 3, 2, 8, np.nan])
    check(model.violation, [[-1.25, 0.5], [-2.1, -1.0]], p=[2.1, 2.0])


@pytest.mark.parametrize("formulation", ["dnf", "cnf"])
@pytest.mark.parametrize("far", [0.1, -1.0, 10.0])
def test_a_hull_far_from_zero_has_the_jacobian_of_its_face(formulation, far):
    offset, normal = far * np.array([24997271.0, 4982, 1044, 5346794]), np.array([1.0, 0, 3, -2])
    model = rb.DisjunctiveModel(4)
    model.set_bounds(offset - 4, offset + 4)
    z = model.outputs - offset
    model.add(z @ [-1, -3, 3, 1] <= 1)
    model.add(z @ normal == 2)
    model.add((3 * z[1] <= -1) | ((z @ [1, 1, -3, 3] <= -2) & (z[0] <= -1.5)))
    model.add(((2 * z[1] <= -0.5) & (-z[1] - z[3] <= 0.5)) | (-2 * z[3] <= 2) | (2 * z[1] + z[3] <= 0.5))
    layer = rb.DisjunctiveProjectionLayer(model, formulation=formulation)
    jacobian = torch.autograd.functional.jacobian(layer, torch.tensor(np.array([1.64, -1.12, -0.07, -3.5]) + offset))
    np.testing.assert_allclose(jacobian, np.eye(4) - np.outer(normal, normal) / 14, atol=1e-5)
