"""Variables, soft constraints, cones, objectives and duals, against CVXPY and finite differences."""

import copy
import io
import json
import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch
from scipy import sparse

import rulebound as rb

TIGHT = {"solver": "CLARABEL", "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def leaf(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64, requires_grad=True)


def check_gradients(function, *inputs, step=1e-5, tolerance=2e-5):
    """Along a random direction for each input."""
    rng, leaves = np.random.default_rng(0), list(map(leaf, inputs))
    output = function(*leaves)
    weights = torch.tensor(rng.normal(size=output.shape))
    gradients = torch.autograd.grad((output * weights).sum(), leaves)
    for k, gradient in enumerate(gradients):
        direction = torch.tensor(rng.normal(size=gradient.shape))
        with torch.no_grad():
            ends = [
                function(*(x + s * direction if j == k else x for j, x in enumerate(leaves))) for s in (step, -step)
            ]
        slope = ((ends[0] - ends[1]) * weights).sum() / (2 * step)
        assert float((gradient * direction).sum()) == pytest.approx(float(slope), rel=tolerance, abs=tolerance)


def ring(buses=6):
    """A DC grid: generation is the output, and the angles are variables."""
    lines = sparse.csr_array(np.eye(buses) - np.roll(np.eye(buses), 1, axis=1))
    model = rb.DisjunctiveModel(buses, scale=np.linspace(1, 2, buses))
    model.set_bounds(lower=0, upper=2)
    angle, load = model.variable("angle", buses), model.parameter("load", buses)
    model.add(model.outputs - (lines.T @ lines) @ angle == load, name="balance")
    model.add(lines @ angle <= 0.2, name="forward")
    model.add(lines @ angle >= -0.27, name="backward")
    model.add(angle[0] == 0)
    return model, lines


def test_variables_and_duals_match_cvxpy():
    (model, lines), rng = ring(), np.random.default_rng(0)
    yhat, load = rng.normal(1, 1, (5, 6)), rng.uniform(0.3, 1.5, (5, 6))
    result = rb.project(model, yhat, load=load)
    assert (result.status == rb.Status.OPTIMAL).all()
    for b in range(5):
        y, angle = cp.Variable(6), cp.Variable(6)
        rows = [y - (lines.T @ lines) @ angle == load[b], lines @ angle <= 0.2, lines @ angle >= -0.27]
        cost = cp.sum_squares((y - yhat[b]) / model.scale) / 2
        best = cp.Problem(cp.Minimize(cost), [*rows, angle[0] == 0, y >= 0, y <= 2]).solve(**TIGHT)
        np.testing.assert_allclose(result.y[b], y.value, atol=1e-7)
        np.testing.assert_allclose(result.value("angle")[b], angle.value, atol=1e-7)
        assert result.objective[b] == pytest.approx(best)
        for name, row, sign in zip(("balance", "forward", "backward"), rows, (-1, -1, 1), strict=True):
            np.testing.assert_allclose(result.dual(name)[b], sign * row.dual_value, atol=1e-6)
    np.testing.assert_array_equal(result.bound, result.distance)
    assert np.abs(result.dual("forward")).max() > 0.01


def test_gradients_pass_through_outputs_and_variables():
    model, rng = ring()[0], np.random.default_rng(1)

    def both(yhat, load):
        result = rb.project(model, yhat, load=load)
        return torch.cat([result.y, result.value("angle")], -1)

    check_gradients(both, rng.normal(1, 1, (4, 6)), rng.uniform(0.3, 1.5, 6))


def test_a_layer_with_variables_keeps_float32_and_failed_samples_apart():
    layer = rb.DisjunctiveProjectionLayer(ring()[0], on_failure="nan", leak=0.1)
    yhat = torch.linspace(-1, 3, 24).reshape(4, 6).requires_grad_()
    load = torch.tensor([0.7, 9.0, torch.nan, 1e-5])[:, None].expand(4, 6)
    y = layer(yhat, load=load)
    assert y.dtype == torch.float32 and y.shape == (4, 6)
    assert layer.project(yhat, load=load).status.tolist() == [0, rb.Status.INFEASIBLE, rb.Status.INVALID_INPUT, 0]
    torch.testing.assert_close(y[0], layer(yhat[0], load=load[0]))
    y[[0, 3]].square().sum().backward()
    assert yhat.grad.isfinite().all() and not yhat.grad[1:3].any() and yhat.grad[0].any()
    assert layer(yhat[:0], load=load[:0]).shape == (0, 6)


def test_a_prediction_that_obeys_the_model_comes_back_unchanged():
    model = rb.DisjunctiveModel(3)
    model.add(rb.norm(model.outputs) <= 2)
    model.add(model.outputs[0] <= model.variable("v", upper=1))
    yhat = np.array([0.1, 0.7, -1 / 3])
    np.testing.assert_array_equal(rb.project(model, yhat).y, yhat)


@pytest.mark.parametrize("layout", ["csr_array", "csc_matrix", "coo_array", "torch_coo", "torch_csr"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_multiply_on_either_side(layout):
    dense = sparse.random(4, 5, density=0.5, random_state=0).toarray()
    converters = {"torch_coo": torch.tensor(dense).to_sparse, "torch_csr": torch.tensor(dense).to_sparse_csr}
    matrix = converters[layout]() if layout in converters else getattr(sparse, layout)(dense)
    y = rb.DisjunctiveModel(20).outputs
    assert repr(matrix @ y[:5]) == repr(dense @ y[:5]) != repr(dense @ y[5:10])
    assert repr((y[:4] + 1) @ matrix) == repr((y[:4] + 1) @ dense)
    assert repr(matrix @ y.reshape(5, 4)) == repr(dense @ y.reshape(5, 4))
    assert repr(y.reshape(5, 4) @ matrix) == repr(y.reshape(5, 4) @ dense)
    with pytest.raises(rb.ModelError, match="do not fit"):
        matrix @ y


def test_a_sparse_matrix_is_never_made_dense():
    wide = sparse.csr_array(([2.0], ([0], [99_999])), (100_000, 100_000))  # 80 GB if it were.
    assert repr((wide @ rb.DisjunctiveModel(100_000).outputs)[0]) == "2*y[99999]"


@pytest.mark.parametrize(("yhat", "y", "dual"), [(0.5, 0.5, 0.0), (2.5, 1.0, -1.5), (5.0, 3.0, -2.0)])
def test_a_soft_constraint_gives_way_at_its_price(yhat, y, dual):
    model = rb.DisjunctiveModel(1)
    model.add(model.outputs[0] <= 1, name="cap", soft=2.0)
    result = rb.project(model, [yhat])
    assert (result.y[0], result.dual("cap")) == pytest.approx((y, dual), abs=1e-9)
    assert result.objective == pytest.approx((y - yhat) ** 2 / 2 + 2 * max(y - 1, 0))


def test_duals_of_plain_models_keep_the_choices():
    model = rb.DisjunctiveModel(4, integer=[3])
    y = model.outputs
    model.add(y[:3].sum() == model.parameter("total"), name="total")
    model.add((y[0] <= 0) | (y[0] >= 2), name="gap")
    model.add(y.reshape(2, 2) >= -1, name="floor")
    yhat, total = np.array([[1.9, 0.0, -3.0, 0.4], [0.2, 1.0, 1.0, -4.0]]), np.array([1.5, 3.0])
    result, step = rb.project(model, yhat, total=total), 1e-6
    slope = (rb.project(model, yhat, total=total + step).objective - result.objective) / step
    np.testing.assert_allclose(result.dual("total"), slope, atol=1e-5)
    np.testing.assert_allclose(result.dual("floor")[0], [[0, 0], [1.7, 0]], atol=1e-8)
    with pytest.raises(rb.ModelError, match="is a rule"):
        result.dual("gap")


FACTORS = np.random.default_rng(3).normal(size=(3, 5))
RISK_LIMITS = {
    "norm": (lambda y, r: rb.norm(FACTORS @ y) <= r, lambda y, r: cp.norm(FACTORS @ y) <= r),
    "squares": (lambda y, r: ((FACTORS @ y) ** 2).sum() <= r, lambda y, r: cp.sum_squares(FACTORS @ y) <= r),
    "norm squared": (lambda y, r: rb.norm(y - 0.1) ** 2 <= r, lambda y, r: cp.sum_squares(y - 0.1) <= r),
    "quad_form": (
        lambda y, r: rb.quad_form(y - 0.1, FACTORS.T @ FACTORS) <= r,
        lambda y, r: cp.sum_squares(FACTORS @ (y - 0.1)) <= r,
    ),
    "parabola": (lambda y, r: y[:3] @ y[:3] <= y[4] + r, lambda y, r: cp.sum_squares(y[:3]) <= y[4] + r),
    "exponential": (lambda y, r: rb.exp(y).sum() <= 6 + r, lambda y, r: cp.sum(cp.exp(y)) <= 6 + r),
}


@pytest.mark.parametrize("kind", RISK_LIMITS)
def test_convex_rows_match_cvxpy(kind):
    model, rng = rb.DisjunctiveModel(5), np.random.default_rng(4)
    model.set_bounds(lower=-0.2)
    model.add(model.outputs.sum() == 1)
    model.add(RISK_LIMITS[kind][0](model.outputs, model.parameter("risk")), name="risk")
    yhat, risk = rng.normal(size=(3, 5)) + np.array([2, 0, 0, 0, 0]), np.array([0.3, 0.4, 0.5])
    result = rb.project(model, yhat, risk=risk)
    assert (result.status == rb.Status.OPTIMAL).all()
    for b in range(3):
        y = cp.Variable(5)
        row = RISK_LIMITS[kind][1](y, risk[b])
        cp.Problem(cp.Minimize(cp.sum_squares(y - yhat[b]) / 2), [row, y >= -0.2, cp.sum(y) == 1]).solve(**TIGHT)
        np.testing.assert_allclose(result.y[b], y.value, atol=2e-5)
        assert result.dual("risk")[b] == pytest.approx(-row.dual_value, rel=1e-3, abs=1e-5)
    assert result.dual("risk").min() < -0.01
    check_gradients(lambda yhat, risk: rb.project(model, yhat, risk=risk).y, yhat, risk, step=1e-4, tolerance=1e-3)
    assert rb.project(model, yhat[0], risk=-3.0).status == rb.Status.INFEASIBLE
    assert rb.project(model, yhat[0], risk=np.inf).dual("risk") == pytest.approx(0, abs=1e-7)


def optnet(n=4, m=3):
    model = rb.DisjunctiveModel(n)
    y = model.outputs
    model.add(model.parameter("G", (m, n)) @ y <= model.parameter("h", m), name="limits")
    model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (n, n))) + model.parameter("c", n) @ y)
    return model


def test_a_learned_quadratic_program():
    rng, model = np.random.default_rng(5), optnet()
    root, c, G, h = rng.normal(size=(4, 4)), 3 * rng.normal(size=(3, 4)), rng.normal(size=(3, 4)), rng.random((3, 3))
    Q = root @ root.T + 0.1 * np.eye(4)
    result = rb.solve(model, Q=Q, c=c, G=G, h=h)
    for b in range(3):
        y = cp.Variable(4)
        best = cp.Problem(cp.Minimize(cp.quad_form(y, Q) / 2 + c[b] @ y), [G @ y <= h[b]]).solve(**TIGHT)
        np.testing.assert_allclose(result.y[b], y.value, atol=1e-6)
        assert result.objective[b] == result.bound[b] == pytest.approx(best)
    layer = rb.OptimizationLayer(model)
    check_gradients(lambda Q, c, G, h: layer(Q=Q, c=c, G=G, h=h), Q, c, G, h, step=1e-6)
    single = {name: torch.tensor(value).float() for name, value in {"Q": Q, "c": c[0], "G": G, "h": h[0]}.items()}
    assert layer(**single).dtype == torch.float32 and layer.solve(**single).status == rb.Status.OPTIMAL
    statuses = rb.solve(model, Q=np.stack([Q, -Q, 0 * Q]), c=c, G=G, h=h).status
    assert statuses.tolist() == [rb.Status.OPTIMAL, rb.Status.INVALID_INPUT, rb.Status.UNBOUNDED]
    with pytest.raises(rb.ModelError, match="positive semidefinite"):
        layer(Q=-Q, c=c, G=G, h=h)
    with pytest.raises(rb.SolverError, match="without limit"):
        layer(Q=0 * Q, c=c, G=G, h=h)


def test_least_squares_with_a_learned_design_and_a_lasso():
    model, rng = rb.DisjunctiveModel(8), np.random.default_rng(6)
    y, weight = model.outputs, model.parameter("weight")
    residuals = model.parameter("A", (10, 8)) @ y - model.parameter("b", 10)
    model.minimize(weight * (residuals @ residuals) + abs(y).sum())
    A, b, x = rng.normal(size=(10, 8)), rng.normal(size=10), cp.Variable(8)
    best = cp.Problem(cp.Minimize(0.7 * cp.sum_squares(A @ x - b) + cp.norm1(x))).solve(**TIGHT)
    result = rb.solve(model, A=A, b=b, weight=0.7)
    np.testing.assert_allclose(result.y, x.value, atol=1e-7)
    assert result.objective == pytest.approx(best)
    check_gradients(lambda A, b, weight: rb.solve(model, A=A, b=b, weight=weight).y, A, b, 0.7)


def test_a_maximum_has_its_own_sign_in_objective_dual_and_bound():
    model = rb.DisjunctiveModel(2)
    y = model.outputs
    model.set_bounds(lower=0)
    model.add(y.sum() <= model.parameter("room"), name="room")
    model.add(y[0] <= 1, name="wish", soft=1.5)
    model.maximize(3 * y[0] + 2 * y[1] + 1)
    result = rb.solve(model, room=[4.0, -1.0])
    np.testing.assert_allclose(result.y[0], [1, 3])
    assert (result.objective[0], result.dual("room")[0], result.dual("wish")[0]) == pytest.approx((10, 2, 1))
    assert result.bound.tolist() == [pytest.approx(10), -np.inf] and np.isnan(result.dual("room")[1])


def test_a_model_is_projected_onto_or_solved_but_not_both():
    with pytest.raises(rb.ModelError, match=r"rb\.solve"):
        rb.project(optnet(), np.zeros(4))
    with pytest.raises(rb.ModelError, match="no objective"):
        rb.OptimizationLayer(ring()[0])
    with pytest.raises(rb.ModelError, match="missing parameter"):
        rb.solve(optnet(), c=np.zeros(4))


def test_rows_that_are_not_convex_give_a_local_answer_without_a_warning(recwarn):
    model = rb.DisjunctiveModel(2)
    model.add(model.outputs @ model.outputs == model.parameter("radius") ** 2, name="circle")
    yhat = np.array([[0.3, 0.4], [-6.0, 8.0]])
    result = rb.project(model, yhat, radius=2.0)
    np.testing.assert_allclose(result.y, [[1.2, 1.6], [-1.2, 1.6]], atol=1e-7)
    assert (result.status == rb.Status.LOCAL).all() and not result.bound.any()
    layer = rb.DisjunctiveProjectionLayer(model)
    check_gradients(lambda yhat, radius: layer(yhat, radius=radius), yhat, 2.0, step=1e-4, tolerance=1e-3)
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_without_convexity_only_linear_rows_prove_that_there_is_no_point():
    model = rb.DisjunctiveModel(2)
    model.set_bounds(lower=0, upper=1)
    model.add(model.outputs[0] * model.outputs[1] >= model.parameter("area"))
    model.add(model.outputs.sum() >= model.parameter("total"))
    statuses = rb.project(model, np.full((3, 2), 0.2), area=[0.5, 2.0, 0.5], total=[0.0, 0.0, 3.0]).status
    assert statuses.tolist() == [rb.Status.LOCAL, rb.Status.UNKNOWN, rb.Status.INFEASIBLE]


def test_convexity_may_depend_on_the_sample():
    model = rb.DisjunctiveModel(2)
    model.add(rb.quad_form(model.outputs, model.parameter("S", (2, 2))) <= 1)
    result = rb.project(model, [[3.0, 0.0]] * 2, S=np.array([np.eye(2), np.diag([1.0, -0.1])]))
    assert result.status.tolist() == [rb.Status.OPTIMAL, rb.Status.LOCAL]
    np.testing.assert_allclose(result.y, [[1, 0], [1, 0]], atol=1e-6)


@pytest.mark.parametrize("has_variable", [False, True])
def test_an_infinite_right_hand_side_pads_the_rows(has_variable):
    model, rng = rb.DisjunctiveModel(3), np.random.default_rng(7)
    model.add(model.parameter("A", (4, 3)) @ model.outputs <= model.parameter("b", 4), name="rows")
    model.add(model.outputs >= model.parameter("floor"))
    if has_variable:
        model.add(model.variable("total") == model.outputs.sum())
    A, yhat = leaf(rng.random((4, 3))), leaf(2 + rng.random((2, 3)))
    b = leaf([[1.0, 1.0, np.inf, np.inf], [np.inf] * 4])
    result = rb.project(model, yhat, A=A, b=b, floor=-np.inf)
    y = cp.Variable(3)
    cp.Problem(cp.Minimize(cp.sum_squares(y - yhat[0].tolist())), [A[:2].detach().numpy() @ y <= 1]).solve(**TIGHT)
    np.testing.assert_allclose(result.y.detach(), [y.value, yhat[1].tolist()], atol=1e-7)
    result.y.sum().backward()
    assert A.grad.isfinite().all() and b.grad[0, :2].any() and not b.grad[b.isinf()].any()
    assert result.dual("rows")[b.isinf()].abs().max() < 1e-10
    assert rb.project(model, yhat[0], A=A, b=-b[0], floor=0.0).status == rb.Status.INVALID_INPUT


def test_a_conflict_names_single_rows():
    model = rb.DisjunctiveModel(30)
    model.add(model.outputs <= model.parameter("cap", 30), name="cap")
    model.add(model.outputs[:-1] + model.outputs[1:] >= 1, name="pairs")
    cap = np.ones(30)
    cap[[17, 18]] = 0.2
    with pytest.raises(rb.InfeasibleError) as caught:
        rb.project(model, np.zeros(30), cap=cap, on_failure="raise")
    assert str(caught.value).splitlines()[1:-1] == [
        '  "cap"[17]: y[17] <= cap[17]',
        '  "cap"[18]: y[18] <= cap[18]',
        '  "pairs"[17]: y[17] + y[18] >= 1',
    ]


def test_a_conflict_may_hold_a_cone():
    model = rb.DisjunctiveModel(3)
    model.add(model.outputs >= [0, 2, 0], name="floor")
    model.add(rb.norm(model.outputs) <= 1, name="ball")
    with pytest.raises(rb.InfeasibleError, match=r'together:\n  "floor"\[1\]: y\[1\] >= 2\n  "ball": norm.*\nCheck'):
        rb.project(model, np.zeros(3), on_failure="raise")


def test_a_conflict_with_a_cone_names_single_rows_of_a_long_block():
    model = rb.DisjunctiveModel(100)
    model.add(model.outputs >= np.where(np.isin(np.arange(100), [7, 60]), 0.8, 0.0), name="floor")
    model.add(rb.norm(model.outputs) <= 1, name="ball")
    with pytest.raises(rb.InfeasibleError, match=r'together:\n  "floor"\[7\].*\n  "floor"\[60\].*\n  "ball".*\nCheck'):
        rb.project(model, np.zeros(100), on_failure="raise")


def test_pickles_keep_variables_prices_and_the_objective():
    model = ring()[0]
    y = model.outputs
    model.add(y.reshape(2, 3) <= 1, name="wish", soft=[0.1, 0.2, 0.3])
    model.add(rb.norm(y) <= model.variable("size", upper=3, start=1))
    model.maximize(-(y**2) @ np.arange(1, 7))
    load = torch.linspace(0.5, 1.5, 6, dtype=torch.float64)
    expected, layer, file = rb.solve(model, load=load), rb.OptimizationLayer(model), io.BytesIO()
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert json.dumps(other.statement().to_plain()) == json.dumps(model.statement().to_plain())
        torch.testing.assert_close(rb.solve(other, load=load).dual("wish"), expected.dual("wish"))
        other.add(other.variables["angle"] <= 5)
    torch.save(layer, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False)(load=load), expected.y)
    torch.testing.assert_close(pickle.loads(pickle.dumps(expected)).value("size"), expected.value("size"))
    assert "soft constraints (1)" in repr(expected.model) and "maximise" in repr(expected.model)


def test_violation_covers_variables_and_nonlinear_rows():
    model = rb.DisjunctiveModel(2)
    y, v = model.outputs, model.variable("v", upper=1)
    model.add(y @ y == model.parameter("r"))
    model.add(y[0] <= v)
    model.add(y[1] <= -9, soft=1.0)
    points, values = [[0.0, 1.0], [0.0, 0.5], [1.0, 0.0], [0.0, 1.0]], [0.0, 0.0, 0.5, 3.0]
    np.testing.assert_allclose(model.violation(points, v=values, r=1.0), [0, 0.75, 0.5, 2])
    check_gradients(lambda y, v, r: model.violation(y, v=v, r=r), points[1:], values[1:], 1.0)
    with pytest.raises(rb.ModelError, match="each variable, by keyword: v"):
        model.violation(points, r=1.0)


def test_a_linear_program_that_loses_its_limit_is_unbounded():
    model = rb.DisjunctiveModel(2)
    model.set_bounds(lower=0)
    model.add(model.outputs <= model.parameter("cap", 2))
    model.add(model.outputs[0] <= 5 + model.outputs[1])
    model.maximize(model.outputs.sum())
    result = rb.solve(model, cap=[[np.inf, 1.0], [1.0, np.inf]])
    assert result.status.tolist() == [rb.Status.OPTIMAL, rb.Status.UNBOUNDED] and result.y[0].tolist() == [6, 1]


def test_float32_lands_on_the_allowed_side_of_a_row_on_one_output():
    model = rb.DisjunctiveModel(50)
    limits = np.linspace(0.1, 0.9, 50)
    model.add(model.outputs <= model.parameter("cap", 50))
    model.add(model.outputs.sum() <= model.variable("total"))
    y = rb.project(model, np.ones(50, np.float32), cap=limits).y
    assert (y <= limits + 1e-15).all() and (y > limits - 1e-7).all()


def test_marginals_that_agree_only_to_float32_are_solved():
    model, torch_rng = rb.DisjunctiveModel(6), torch.Generator().manual_seed(0)
    plan = model.outputs.reshape(2, 3)
    model.set_bounds(lower=0)
    model.add(plan.sum(1) == model.parameter("rows", 2))
    model.add(plan.sum(0) == model.parameter("columns", 3))
    model.minimize(np.arange(6) ** 2 @ model.outputs + model.outputs @ model.outputs)
    rows, columns = (torch.randn(6, size, generator=torch_rng).softmax(1) for size in (2, 3))
    assert not rb.solve(model, rows=rows, columns=columns).status.any()
    assert (rb.solve(model, rows=rows * 1.0001, columns=columns).status == rb.Status.INFEASIBLE).all()


PENALTIES = {
    "lasso": (lambda y: abs(y).sum(), cp.norm1),
    "norm": (rb.norm, cp.norm),
    "hinges": (lambda y: (rb.maximum(1 - y, 0) ** 2).sum(), lambda y: cp.sum_squares(cp.pos(1 - y))),
}


@pytest.mark.parametrize("kind", PENALTIES)
def test_a_penalty_may_have_a_learned_weight(kind):
    model, target, y = rb.DisjunctiveModel(3), np.array([1.5, -2.0, 0.1]), cp.Variable(3)
    penalty = model.parameter("weight") * PENALTIES[kind][0](model.outputs)
    model.maximize(-((model.outputs - target) ** 2).sum() / 2 - penalty)
    result = rb.solve(model, weight=[0.0, 0.5, 5.0, -1.0])
    assert result.status.tolist() == [rb.Status.OPTIMAL] * 3 + [rb.Status.INVALID_INPUT]
    for b, weight in enumerate([0.0, 0.5, 5.0]):
        best = cp.Problem(cp.Minimize(cp.sum_squares(y - target) / 2 + weight * PENALTIES[kind][1](y))).solve(**TIGHT)
        np.testing.assert_allclose(result.y[b], y.value, atol=1e-5)
        assert result.objective[b] == pytest.approx(-best, abs=1e-8)
    check_gradients(lambda weight: rb.solve(model, weight=weight).y, 0.5)


def test_a_prediction_may_lie_where_a_row_has_no_value():
    model = rb.DisjunctiveModel(3)
    model.add(rb.log(model.outputs).sum() >= 0)
    result = rb.project(model, [-5.0, -5.0, -5.0])
    np.testing.assert_allclose(result.y, 1.0, atol=1e-7)
    assert result.status == rb.Status.OPTIMAL
    check_gradients(lambda yhat: rb.project(model, yhat).y, [-1.0, 2.0, 0.3], step=1e-4, tolerance=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e4])
@pytest.mark.parametrize("power", [2, 4])
@pytest.mark.parametrize("price", [None, 0.1])
def test_curved_rows_in_any_units(unit, power, price):
    model, y = rb.DisjunctiveModel(3, scale=unit), cp.Variable(3)
    model.add((model.outputs**power).sum() <= model.parameter("r"), soft=price and price / unit**power)
    result = rb.project(model, unit * np.array([2.0, -1.0, 0.5]), r=0.5 * unit**power)
    breach = cp.sum(cp.power(y, power)) - 0.5
    cost = cp.sum_squares(y - [2.0, -1.0, 0.5]) / 2 + (price or 100) * cp.pos(breach)
    cp.Problem(cp.Minimize(cost)).solve(**TIGHT)
    assert result.status == rb.Status.OPTIMAL
    np.testing.assert_allclose(result.y / unit, y.value, atol=1e-4)


def padded_model():
    model = rb.DisjunctiveModel(2)
    rows = model.parameter("A", (2, 2)) @ model.outputs <= model.parameter("b", 2)
    model.add(rows, name="rows")
    model.add(rb.norm(model.outputs) <= 10)
    return model


def test_a_row_of_zeros_has_no_dual_and_no_gradient():
    A = torch.tensor([[1.0, 1.0], [0.0, 0.0]], dtype=torch.float64, requires_grad=True)
    result = rb.project(padded_model(), A.new_tensor([2.0, 2.0]), A=A, b=[1.0, 0.0])
    result.y[0].backward()
    np.testing.assert_allclose(result.dual("rows").detach(), [-1.5, 0], atol=1e-9)
    np.testing.assert_allclose(A.grad, [[-1, 0.5], [0, 0]], atol=1e-9)


@pytest.mark.parametrize("as_prediction", [np.array, torch.tensor])
@pytest.mark.parametrize("A", [sparse.csr_array(np.eye(2)), torch.eye(2).to_sparse()], ids=["scipy", "torch"])
def test_a_parameter_may_come_as_a_sparse_matrix(A, as_prediction):
    result = rb.project(padded_model(), as_prediction([2.0, 2.0]), A=A, b=[1.0, 3.0])
    np.testing.assert_allclose(result.y, [1, 2], atol=1e-6)


def test_a_limit_on_a_maximum_has_the_duals_of_its_pieces():
    """Both sides of `abs` bind, in different rows. The other model writes the sides apart."""
    rows, results = np.random.default_rng(0).normal(size=(30, 50)), []
    for is_apart in (False, True):
        model = rb.DisjunctiveModel(50)
        level, limit = rows @ model.outputs, model.parameter("limit", 30)
        model.add(level <= limit if is_apart else limit >= abs(level), name="upper")
        model.add(-level <= limit + 9.0 * (not is_apart), name="lower")
        inputs = torch.linspace(-3, 3, 50).double().requires_grad_(), torch.ones(30).double().requires_grad_()
        result = rb.project(model, inputs[0], limit=inputs[1])
        duals = result.dual("upper") * (1 if is_apart else -1) + result.dual("lower")
        assert not is_apart or (result.dual("upper").min() < 0 and result.dual("lower").min() < 0)
        results.append([result.y, duals, *torch.autograd.grad(duals.square().sum() + result.y.sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-8, rtol=1e-7)
