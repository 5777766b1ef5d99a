"""Rules hold as the user would evaluate them, whatever the units and the precision."""

import numpy as np
import pytest
import torch

import rulebound as rb
from tests.projection import disguises

pytestmark = pytest.mark.usefixtures("either_route")


def simplex(size):
    model = rb.DisjunctiveModel(size)
    model.set_bounds(0, 1)
    model.add(model.outputs.sum() == 1)
    return model, model.outputs


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_conditions_on_one_output_hold_exactly_at_degenerate_points(norm, dtype):
    model, y = simplex(8)
    model.add([rb.at_most(3, y > 0), rb.implies(y[0] > 0.3, y[1] >= 0.6)])
    x = np.random.default_rng(0).integers(-3, 8, (3000, 8)) / 10
    out = rb.project(model, x.astype(dtype), norm=norm).y.astype(float)
    assert ((out > 0).sum(1) <= 3).all() and ((out[:, 0] <= 0.3) | (out[:, 1] >= 0.6)).all()


def test_inequalities_on_several_outputs_survive_float32():
    model = rb.DisjunctiveModel(3, scale=[1, 2, 3])
    model.set_bounds(0, 1)
    y = model.outputs
    model.add([rb.implies(y[0] + y[1] > 0.7, y[2] >= 0.9), y[2] >= 0.3 * y[0]])
    x = torch.rand(5000, 3, generator=torch.Generator().manual_seed(0))
    out = rb.DisjunctiveProjectionLayer(model)(x)
    assert not model.violation(out.double()).any()
    torch.testing.assert_close(out.double(), rb.project(model, x.double()).y, atol=1e-6, rtol=0)


@pytest.mark.parametrize("formulation", ["cnf", "exact"])
def test_bounds_survive_float32(formulation):
    model = rb.DisjunctiveModel(2)
    model.set_bounds(0, 0.1)
    model.add((model.outputs[0] == 0) | (model.outputs.sum() >= model.parameter("p")))
    out = rb.project(model, np.float32([[1, 1], [-1, -1]]), p=0.05, formulation=formulation).y.astype(float)
    assert (out[0] <= 0.1).all() and (out[0] > 0.0999999).all() and not out[1].any()


def test_small_outputs_beside_a_huge_one_are_right_or_unknown():
    rng, sizes = np.random.default_rng(0), np.array([1e6, 1e-6, 1e-6])
    model = rb.DisjunctiveModel(3)
    model.set_bounds(0, sizes)
    u = model.outputs / sizes
    model.add([u.sum() <= 2, (u[1] - u[2] >= 0.3) | (u[2] - u[1] >= 0.3), (u[0] + u[1] <= 0.5) | (u[0] + u[2] >= 1.2)])
    result = rb.project(model, rng.uniform(-0.5, 1.5, (200, 3)) * sizes)
    found = result.status <= rb.Status.FEASIBLE
    assert found.mean() > 0.9 and (result.status != rb.Status.INFEASIBLE).all()
    assert model.violation(result.y[found]).max() < 1e-9


def test_a_huge_bound_elsewhere_loosens_nothing():
    model = rb.DisjunctiveModel(4)
    model.set_bounds(lower=[0, 0, -np.inf, 0], upper=[1, 1, np.inf, 1e20])
    model.add([model.outputs[:3].sum() == 1, abs(model.outputs[2]) <= 1])
    out = rb.project(model, np.random.default_rng(0).normal(size=(100, 4)) * 1e12).y
    np.testing.assert_allclose(out[:, :3].sum(1), 1, atol=1e-10)


def test_large_whole_numbers_add_up_exactly():
    model = rb.DisjunctiveModel(2, integer=True)
    model.add(model.outputs.sum() == 2e11 + 1)
    assert rb.project(model, [1e11 + 0.1, 1e11]).y.tolist() == [1e11 + 1, 1e11]


def test_a_divided_parameter_is_compared_as_python_does():
    model = rb.DisjunctiveModel(2)
    p = model.parameter("p")
    model.add([rb.implies(p / 10 > 0.3, model.outputs[0] >= 1), rb.implies(p / 49 >= 1, model.outputs[1] >= 1)])
    assert rb.project(model, np.zeros((2, 2)), p=[3, 49]).y.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("formulation", ["exact", "cnf"])
def test_a_function_with_no_value_matters_only_where_its_row_is_needed(formulation):
    model = rb.DisjunctiveModel(3)
    y, p = model.outputs, model.parameter("p")
    model.add([rb.implies(p > 0, y[0] <= 1 / p + rb.log(p)), y[1] >= p + 2, y[2] >= -5 + rb.sqrt(p + 1)])
    values = torch.tensor([1.0, 0.0, -1.0, -2.0], dtype=torch.float64, requires_grad=True)
    result = rb.project(model, np.tile([9.0, 0, 0], (4, 1)), p=values, formulation=formulation)
    assert result.status.tolist() == [0, 0, 0, rb.Status.INFEASIBLE] and rb.Status(result.status[0]).name == "OPTIMAL"
    np.testing.assert_allclose(result.y[:3, 0].detach(), [1, 9, 9])
    np.testing.assert_allclose(torch.autograd.grad(result.y[:3].sum(), values)[0], [1, 1, 1, 0], atol=1e-9)


@pytest.mark.parametrize("unit", [1e-3, 1e-9, 1e-14])
def test_a_strict_margin_follows_the_units_of_parameters(unit):
    model = rb.DisjunctiveModel(2)
    y, least = model.outputs, model.parameter("least")
    model.add([y.sum() > 3 * least, (y[0] < 0) | (y[0] > least)])
    units = np.array([[unit], [1.0], [unit]])
    out = rb.project(model, np.array([0.8, 2.0]) * units, least=units[:, 0]).y
    assert (out.sum(1) > 3 * units[:, 0]).all() and (out[:, 0] > units[:, 0]).all()
    assert out / units == pytest.approx(np.array([[1.0, 2.0]] * 3), rel=1e-7)


def test_a_strict_margin_from_zero_is_that_of_the_scale():
    model = rb.DisjunctiveModel(1)
    model.add(model.outputs[0] > 0)
    assert rb.project(model, [0.0]).y[0] == pytest.approx(1e-9, rel=1e-3, abs=0)


def test_a_bound_holds_against_a_row_that_passes_it_by_a_digit():
    model = rb.DisjunctiveModel(1)
    model.set_bounds(upper=0.3)
    model.add(model.outputs[0] >= 0.1 + 0.2)
    assert rb.project(model, [0.0]).y[0] == 0.3


@pytest.mark.parametrize("formulation", ["exact", "dnf", "cnf"])
def test_only_rows_with_rounded_data_give_way(formulation):
    model = rb.DisjunctiveModel(3)
    model.set_bounds(0, 1)
    y = model.outputs
    model.add([y.sum() == model.parameter("total"), *((unit == 0) | (unit >= 0.7) for unit in y)])
    out = rb.project(model, np.array([0.5, 0.1, 0.2]), total=np.float32(0.7), formulation=formulation).y
    if formulation == "exact":
        assert out.tolist() == [0.7, 0, 0]
    else:
        assert out == pytest.approx(np.array([0.5, 0.1, 0.2]) - 0.1 / 3, abs=1e-7)


def test_rounding_is_followed_through_functions_of_parameters():
    model = rb.DisjunctiveModel(3)
    model.set_bounds(lower=0)
    model.add(model.outputs.sum() <= model.parameter("size") * (1 - model.parameter("shares", 5).sum()))
    shares = torch.randn(50, 5, generator=torch.Generator().manual_seed(0)).softmax(1)
    assert (shares.double().sum(1) > 1).any()
    assert rb.project(model, torch.ones(50, 3), shares=shares, size=3.0).y.abs().max() < 1e-6
    assert (rb.project(model, torch.ones(50, 3), shares=shares * 1.0001, size=3.0).status == rb.Status.INFEASIBLE).all()


@pytest.mark.parametrize("seed", [10195, 11979, 16110, 16509, 18954])
def test_strict_rows_on_rounded_data_agree_with_the_oracle(seed):
    assert set(disguises.verdicts(seed)) == {"right"}


@pytest.mark.parametrize("number", [np.float32, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros], ids=["array", "tensor"])
def test_a_list_of_float32_scalars_is_judged_in_float32(number, zeros):
    model = rb.DisjunctiveModel(1)
    model.add(rb.implies(model.parameter("p", 2)[0] <= 0.1, model.outputs[0] >= 1))
    assert number(0.1) <= 0.1 < float(number(0.1))
    low, high = ([number(p), number(0.0)] for p in (0.1, 0.2))
    assert rb.project(model, zeros(1), p=low).y.tolist() == [1]
    assert rb.project(model, zeros((2, 1)), p=[low, high]).y.tolist() == [[1], [0]]


def test_a_list_of_tensors_keeps_its_gradients():
    model, first = rb.DisjunctiveModel(2), torch.tensor(2.0, requires_grad=True)
    model.add(model.outputs >= model.parameter("least", 2))
    rb.DisjunctiveProjectionLayer(model)(torch.zeros(3, 2), least=[first, 1.0]).sum().backward()
    assert first.grad == 3
