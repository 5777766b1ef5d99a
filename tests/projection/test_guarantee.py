"""Every answer obeys the model as written, in any units and precision; and a model is infeasible only if it is."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound.solvers.interior import solver as interior
from rulebound.solvers.search import precise, solver
from tests.projection import disguises, oracle

HULLS = [{}, {"norm": "l1"}, {"formulation": "cnf"}, {"formulation": "cnf", "ycopy_regularization": 1e-6}]


@pytest.mark.parametrize(("norm", "count"), [("l2", 300), ("l1", 15)])
def test_disguised_models_match_the_oracle(norm, count):
    for seed in range(count):
        assert set(disguises.verdicts(seed, norm)) <= {"right"}, seed


@pytest.fixture
def broken_search(monkeypatch):
    """The compiled search calls each prediction optimal as it stands."""
    honest = solver.ExactSolver.solve

    def solve(self, predictions, *others):
        found = honest(self, predictions, *others)
        found.points[:], found.statuses[:] = predictions, rb.Status.OPTIMAL
        found.rounded[:] = predictions[:, : found.rounded.shape[1]]
        return found

    monkeypatch.setattr(solver.ExactSolver, "solve", solve)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_the_check_catches_a_broken_solver_and_another_answers(broken_search, norm):
    for seed in range(40 if norm == "l2" else 8):
        rng = np.random.default_rng(seed)
        problem = oracle.random_problem(rng)
        assert oracle.disagreement(problem, oracle.random_points(rng, problem.n), norm) is None, seed


def test_the_second_solver_gives_the_same_gradients(request):
    model = rb.DisjunctiveModel(4, scale=[1, 2, 3, 1], integer=[3])
    model.set_bounds(0, 2)
    y, p = model.outputs, model.parameter("p")
    model.add([y.sum() == p, *((x == 0) | (x >= 0.1 * p) for x in y[:3]), abs(y[:2] - 0.5).sum() <= 0.8])
    x = torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = x, torch.linspace(1.1, 3.9, 12, dtype=torch.float64)

    def jacobians():
        return torch.autograd.functional.jacobian(lambda x, p: rb.project(model, x, p=p).y.sum(0), inputs)

    expected = jacobians()
    request.getfixturevalue("broken_search")
    torch.testing.assert_close(jacobians(), expected)


@pytest.mark.parametrize("options", HULLS[:3], ids=str)
def test_a_convex_model_reaches_the_other_solvers(request, monkeypatch, options):
    model = rb.DisjunctiveModel(4, scale=[1, 2, 3, 5])
    model.set_bounds(0, 2)
    y, p = model.outputs, model.parameter("p")
    model.add([y.sum() == p, abs(y[:2] - 0.5).sum() <= 0.8])
    if "formulation" in options:
        model.add((y[2] <= 0.1 * p) | (y[2] + y[3] >= p - 0.5))
    x = torch.randn(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    values = torch.tensor([1.3, 2.7, 9], dtype=torch.float64, requires_grad=True)

    def answers():
        result = rb.project(model, x, p=values, **options)
        return result.status, result.y[:2], torch.autograd.grad(result.y[:2].square().sum(), (x, values))

    expected = answers()
    request.getfixturevalue("broken_search")
    monkeypatch.setattr(precise, "MAX_WORK", 0)
    monkeypatch.setattr(interior, "ACCEPTABLE", 0.0)
    torch.testing.assert_close(answers(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_a_hull_far_from_zero(norm):
    def project(now):
        model = rb.DisjunctiveModel(3)
        y = model.outputs - now
        model.add([y.sum() <= 2, *(rb.all_of(y >= -1, y[k] <= 0) | rb.all_of(y >= 0.2, y[k] >= 1) for k in (0, 1))])
        x = np.random.default_rng(0).normal(size=(4, 3)) * 2
        return rb.project(model, x + now, formulation="cnf", norm=norm).distance

    np.testing.assert_allclose(project(1.7e9), project(0), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_with_every_solver_broken_there_is_no_answer(broken_search, monkeypatch, dtype):
    monkeypatch.setattr(precise, "MAX_WORK", 0)
    model = rb.DisjunctiveModel(2)
    model.add((model.outputs.sum() <= 0) | (model.outputs.sum() >= 1))
    x = torch.tensor([[0.2, 0.2], [1, 1]], dtype=dtype)
    result = rb.project(model, x)
    assert result.status.tolist() == [rb.Status.UNKNOWN, rb.Status.OPTIMAL] and result.y[0].isnan().all()
    with pytest.raises(rb.SolverError, match="sample 0 has no answer"):
        rb.DisjunctiveProjectionLayer(model)(x)


@pytest.mark.parametrize("options", HULLS, ids=str)
def test_a_condition_is_judged_in_the_dtype_of_its_parameters(options):
    model = rb.DisjunctiveModel(2)
    model.set_bounds(0, 9)
    y, p, q = model.outputs, model.parameter("p"), model.parameter("q")
    model.add([rb.implies(p <= 0.1, y[0] >= 1), rb.implies(p <= q, y[1] >= 1)])
    single = torch.tensor([0.1])
    cases = [
        (single, 0.1, [1, 1]),
        (single.numpy(), 0.1, [1, 1]),
        (single.bfloat16(), 0.1, [1, 1]),
        (single.double(), 0.1, [0, 0]),
        (single, np.array([0.1]), [1, 0]),
    ]
    for x in (torch.zeros(1, 2), np.zeros((1, 2))):
        for value, limit, expected in cases:
            np.testing.assert_allclose(rb.project(model, x, p=value, q=limit, **options).y[0], expected, atol=1e-4)


def test_a_function_with_no_value_fails_its_row():
    model = rb.DisjunctiveModel(2)
    y, p = model.outputs, model.parameter("p")
    model.add([(rb.log(p) >= 0) | (y[0] >= 5), rb.implies(rb.log(p) >= 0, y[1] >= 5)])
    assert rb.project(model, np.zeros((3, 2)), p=[-1, 0, 2]).y.tolist() == [[5, 0], [5, 0], [0, 5]]


def transport(has_rule=False):
    model = rb.DisjunctiveModel(6)
    plan = model.outputs.reshape(2, 3)
    model.add([plan >= 0, plan.sum(1) == model.parameter("a", 2), plan.sum(0) == model.parameter("b", 3)])
    if has_rule:
        model.add((plan[0, 0] <= 0.1) | (plan[0, 0] >= 0.15))
    return model


@pytest.mark.parametrize("options", HULLS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_marginals_that_agree_only_to_their_rounding(options, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(200, size, generator=generator).mul(2).softmax(1).requires_grad_() for size in (2, 3))
    model, x = transport(has_rule=bool(options)), torch.rand(200, 6, generator=generator, dtype=dtype)
    result = rb.project(model, x, a=a, b=b, **options)
    plan = result.y.reshape(-1, 2, 3).double()
    assert (result.status == rb.Status.OPTIMAL).all() and (plan >= -1e-10 * bool(options)).all()
    assert (plan.sum(2) - a).abs().max() < 4e-7 and (plan.sum(1) - b).abs().max() < 4e-7
    exact = [(part.double() / part.double().sum(1, keepdim=True)) for part in (a, b)]
    expected = rb.project(model, x.double(), a=exact[0], b=exact[1], **options)
    torch.testing.assert_close(result.distance, expected.distance, atol=2e-6, rtol=0)
    assert all(part.isfinite().all() for part in torch.autograd.grad(result.y.square().sum(), (a, b)))
    for wrong in ({"a": a * (1 + 1e-5), "b": b}, {"a": exact[0] * (1 + 1e-8), "b": exact[1]}):
        assert (rb.project(model, x, **wrong, **options).status == rb.Status.INFEASIBLE).all()


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_limit_that_was_meant_to_be_zero(is_parameter):
    def project(room):
        model = rb.DisjunctiveModel(3)
        model.add([model.outputs >= 0, model.outputs.sum() <= (model.parameter("room") if is_parameter else room)])
        return rb.project(model, [[1, 2, 3], [0, 0, 0], [-1, 0.5, 0]], **{"room": room} if is_parameter else {})

    assert project(0.3 - (0.1 + 0.2)).y.tolist() == [[0, 0, 0]] * 3
    assert (project(-1e-8).status == rb.Status.INFEASIBLE).all()


def test_equalities_that_agree_to_eleven_digits():
    model = rb.DisjunctiveModel(2, integer=[1])
    x = model.outputs[0]
    model.add([x == -222.34033333, 1.01333353535354 * (x + 1714.007) == 1511.55585690236])
    np.testing.assert_allclose(rb.project(model, [0, 0.7]).y, [-222.34033333, 1], rtol=1e-10)


@pytest.mark.parametrize("huge", [1e6, 1e9, 1e12, 1e15])
def test_a_huge_scale_loosens_no_row(huge):
    model = rb.DisjunctiveModel(3, scale=[1, 1, huge])
    g0, g1, a = model.outputs
    model.add([g0 == 100 * a, g1 + 100 * a == 3])
    result = rb.project(model, [2, 2, 0])
    assert result.status == rb.Status.OPTIMAL
    np.testing.assert_allclose(result.y, [1.5, 1.5, 0.015], 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1e-7, 1, 1e7, 1e12])
def test_a_strict_row_is_not_lost_beside_a_large_output(size, dtype):
    model = rb.DisjunctiveModel(3)
    model.set_bounds(0, size)
    y = model.outputs
    model.add(rb.implies(y[0] + y[2] >= 0, y[1] <= 0))
    result = rb.project(model, np.array([0, 0.3 * size, 0], dtype))
    assert result.status == rb.Status.OPTIMAL and result.y.tolist() == [0, 0, 0]


@pytest.mark.parametrize("has_bounds", [True, False])
def test_a_strict_margin_does_not_grow_with_an_offset(has_bounds):
    model, now = rb.DisjunctiveModel(2), 1.7e9
    if has_bounds:
        model.set_bounds(now, now + 600)
    model.add(model.outputs[1] > model.outputs[0])
    out = rb.project(model, now + np.array([[100, 500], [300, 300], [400, 200], [300, 300 + 1e-6]])).y - now
    assert out[0].tolist() == [100, 500] and (out[:, 1] > out[:, 0]).all() and np.abs(out[1:] - 300).max() < 1e-4
    single = rb.project(model, np.float32([now + 256, now + 256])).y
    assert single[1] > single[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("limit", [0, 1e-9, 0.1, 1e4, 1.7e9, 1e14])
@pytest.mark.parametrize("width", [1, 3])
def test_a_strict_row_contradicts_its_opposite(width, limit, dtype):
    model = rb.DisjunctiveModel(4)
    total, flag, p = model.outputs[:width] @ [0.7, 1.3, 2][:width], model.outputs[3], model.parameter("p")
    model.add([total >= p, rb.implies(total >= p, flag >= 1 + limit)])
    x = (np.random.default_rng(0).normal(size=(20, 4)) * [1, 1, 1, 0] * (limit or 1)).astype(dtype)
    result = rb.project(model, x, p=dtype(limit))
    assert (result.status == rb.Status.OPTIMAL).all() and (result.y[:, 3] >= 1).all()
    model.add(total < p)
    assert (rb.project(model, x, p=dtype(limit)).status == rb.Status.INFEASIBLE).all()


def test_a_strict_margin_is_relative_to_its_row():
    for factor in (1e-4, 1, 1e6):
        model = rb.DisjunctiveModel(1)
        model.add(factor * model.outputs[0] > 0)
        assert rb.project(model, [-1.0]).y[0] == pytest.approx(1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_point_that_obeys_the_rules_is_unchanged(dtype):
    model = rb.DisjunctiveModel(3, scale=[1, 0.3, 7])
    y = model.outputs
    model.add([y[0] > 0.1, y[1] < y[2], (y[2] > 0) & (y[2] < 1e-20) | (y[2] >= 5)])
    edge = np.nextafter(dtype(0.1), dtype(1))
    x = np.array([[edge, 0, 1e-21], [1, np.nextafter(dtype(6), dtype(0)), 6]], dtype)
    np.testing.assert_array_equal(rb.project(model, x).y, x)
    assert rb.project(model, np.array([0.1, 0, 6], dtype)).y[0] > dtype(0.1)
    for norm in ("l1", "l2"):
        inside = np.random.default_rng(0).uniform(0.15, 0.2, (20, 6)).astype(dtype)
        plan = rb.DisjunctiveModel(6)
        plan.set_bounds(0, 1)
        plan.add([(plan.outputs.sum() <= k) | (plan.outputs[k] >= 0.5) for k in (2, 3)])
        np.testing.assert_array_equal(rb.project(plan, inside, formulation="cnf", norm=norm).y, inside)


def test_a_unit_that_starts_switched_off_learns_to_switch_on():
    model = rb.DisjunctiveModel(1)
    model.add((model.outputs[0] == 0) | (model.outputs[0] >= 0.5))
    net = rb.constrained_model(nn.Linear(1, 1), model)
    nn.init.zeros_(net.backbone.weight), nn.init.zeros_(net.backbone.bias)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (net(torch.ones(1)) - 0.8).square().sum().backward()
        optimizer.step()
    assert net(torch.ones(1)).item() == pytest.approx(0.8, abs=1e-3)
    x = torch.zeros(1, requires_grad=True)
    assert not torch.autograd.grad(rb.DisjunctiveProjectionLayer(model)(x).sum(), x)[0].any()
    assert rb.constrained_model(nn.Linear(1, 1), model, leak=0).layer.options.leak == 0


def polyhedron(a, low, high):
    model = rb.DisjunctiveModel(a.shape[1])
    for row, least, most in zip(a @ model.outputs, low, high, strict=True):
        model.add([row == most] if least == most else [row >= least, row <= most])
    return model


def test_public_programs(cases):
    answers = json.loads((cases / "programs" / "answers.json").read_text())
    for name, known in answers.items():
        data = np.load(cases / "programs" / f"{name}.npz")
        a, hessian, cost = data["A"], data["P"], data["c"]
        if "smallest" in known:
            model = polyhedron(a, data["lo"], data["hi"])
            model.set_bounds(data["lb"], data["ub"])
            result = rb.project(model, np.zeros(len(cost)))
            assert result.status == (rb.Status.INFEASIBLE if known["smallest"] is None else rb.Status.OPTIMAL), name
            assert not known["smallest"] or result.distance**2 / 2 == pytest.approx(known["smallest"], 1e-6, 1e-6), name
        if hessian.any() and np.linalg.eigvalsh(hessian)[0] > 1e-14 * np.abs(hessian).max():
            back = np.linalg.inv(np.linalg.cholesky(hessian)).T
            model = polyhedron(np.r_[a @ back, back], np.r_[data["lo"], data["lb"]], np.r_[data["hi"], data["ub"]])
            x = back @ rb.project(model, -back.T @ cost).y
            assert x @ hessian @ x / 2 + cost @ x == pytest.approx(known["optimum"], 1e-6, 1e-6), name
