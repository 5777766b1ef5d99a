"""Gradients where many answers are equally good, against the conditions of optimality."""

import numpy as np
import pytest
import torch
from scipy.linalg import null_space

import rulebound as rb
from rulebound.programs.program import Instance
from rulebound.solvers import choose
from rulebound.solvers.pivoting import solve_adjoint_of_objective, without_barrier

KINDS = ["free", "box", "ball", "smooth", "smooth ball", "rule", "whole"]


def check_a_tied_program(kind, seed, n=7, rank=2, rows=2, unit=1.0):
    """Minimise ½‖F·y‖² + c·y with A·y = b. The last output stands apart, and no inequality is reached."""
    rng = np.random.default_rng(seed)
    F, A, best = rng.normal(size=(rank, n)), rng.normal(size=(rows, n)), rng.normal(size=n)
    Q, model = F.T @ F, rb.DisjunctiveModel(n + 1, integer=[n] * (kind == "whole"))
    y, last = model.outputs[:n] / unit, model.outputs[n]
    model.add(A @ y == model.parameter("b", rows))
    apart = rb.exp(last) - last if "smooth" in kind else last**2
    model.minimize(0.5 * rb.quad_form(y, Q) + model.parameter("c", n) @ y + apart)
    if kind != "free":
        model.set_bounds([-50 * unit] * n + [-5], [50 * unit] * n + [5])
    if "ball" in kind:
        model.add(rb.norm(y) <= 40)
    if kind == "rule":
        model.add((last <= -2) | (last >= 1))
    c, b = (torch.tensor(own, requires_grad=True) for own in (A.T @ rng.normal(size=rows) - Q @ best, A @ best))
    result = rb.solve(model, c=c, b=b)
    assert result.status == rb.Status.OPTIMAL
    slopes = [torch.autograd.grad(own, (c, b), retain_graph=True) for own in result.y[:n] / unit]
    to_c, to_b = (torch.stack(own).numpy() for own in zip(*slopes, strict=True))

    free = null_space(A)
    least = np.abs(np.linalg.pinv(np.block([[Q, A.T], [A, np.zeros((rows, rows))]]), 1e-10)).max()
    assert max(np.abs(to_c).max(), np.abs(to_b).max()) <= 100 * least
    step_c, step_b = np.hstack([F.T, A.T]) @ rng.normal(size=rank + rows), rng.normal(size=rows)  # The tie stays.
    move = to_c @ step_c + to_b @ step_b
    np.testing.assert_allclose(A @ move, step_b, atol=1e-6)
    np.testing.assert_allclose(free.T @ (Q @ move + step_c), 0, atol=1e-6)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_follows_one_of_the_best_answers(kind, unit):
    for seed in range(3):
        check_a_tied_program(kind, seed, unit=unit)


@pytest.mark.parametrize("name", ["piqp", "clarabel", "barrier"])
def test_whichever_solver_answers(name, monkeypatch):
    monkeypatch.setattr(choose, "SOLVERS", {name: choose.SOLVERS[name]})
    check_a_tied_program("smooth" if name == "barrier" else "box", 0)


@pytest.mark.parametrize("curvature", [1e-6, 1e-8, 1e-10])
def test_a_slight_curvature_is_no_tie(curvature):
    model, c = rb.DisjunctiveModel(2), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    y = model.outputs
    model.minimize(0.5 * (y[0] + y[1]) ** 2 + 0.5 * curvature * (y[0] - y[1]) ** 2 + model.parameter("c", 2) @ y)
    rb.solve(model, c=c).y[0].backward()
    np.testing.assert_allclose(c.grad, -(1 + np.array([1, -1]) / curvature) / 4, rtol=1e-4)


@pytest.mark.parametrize("links", [None, 5])
def test_flat_outputs_in_scattered_units(links):
    """A linear program with known prices, beside a square that no row, or only a long chain of rows, joins it to."""
    n, rows = 12, 3
    for seed in range(12):
        rng = np.random.default_rng(seed)
        A, prices, units = rng.normal(size=(rows, n)), rng.normal(size=rows), 10 ** rng.uniform(-5, 5, n)
        is_held = np.arange(n) < 4
        best, costs = np.where(is_held, -3, rng.uniform(-1, 1, n)), A.T @ prices + is_held
        model = rb.DisjunctiveModel(n + 1)
        y, last = model.outputs[:n] / units, model.outputs[n]
        model.set_bounds([*-3 * units, -3], [*3 * units, 3])
        model.add(A @ y == model.parameter("b", rows))
        model.minimize(costs @ y + last**2)
        if links:
            chain = model.variable("chain", links)
            model.add([chain[0] == last, chain[1:] == chain[:-1], chain[-1] + y[-1] <= 10])
        b = torch.tensor(A @ best, requires_grad=True)
        result = rb.solve(model, b=b)
        for cost in (result.objective, result.y[:n] @ torch.tensor(costs / units)):
            np.testing.assert_allclose(torch.autograd.grad(cost, b, retain_graph=True)[0], prices, atol=1e-6)


@pytest.mark.parametrize(("price", "amount"), [(1e3, 1e3), (1e4, 1e3)])
def test_a_barrier_is_not_taken_for_curvature(price, amount):
    """Shipments are constant in their costs between jumps, whatever a smooth term does beside them."""
    model, rng = rb.DisjunctiveModel(10), np.random.default_rng(0)
    model.set_bounds(0, 10 * amount)
    y, z = model.outputs[:9], model.outputs[9]
    model.add(y.reshape(3, 3).sum(0) == model.parameter("demand", 3))
    model.add(y.reshape(3, 3).sum(1) <= model.parameter("supply", 3))
    model.minimize(model.parameter("c", 9) @ y + rb.exp(z) - 2 * z)
    c = torch.tensor(price * rng.integers(1, 4, (40, 9)), requires_grad=True)
    demand, supply = amount * rng.uniform(1, 1.7, (40, 3)), amount * rng.uniform(1.8, 2.5, (40, 3))
    result = rb.solve(model, c=c, demand=demand, supply=supply)
    (result.y[:, :9] @ torch.tensor(rng.normal(size=9))).sum().backward()
    np.testing.assert_allclose(c.grad * price / amount, 0, atol=1e-6)


@pytest.mark.parametrize("kind", ["box", "ball", "rule"])
def test_the_objectives_slope_in_a_cost_is_the_answer(kind):
    """Danskin's theorem. Rounding to float32 turns the ties of a low rank into curvatures near 1e-8."""
    n, rng = 30, np.random.default_rng(1)
    model = rb.DisjunctiveModel(n + 1)
    y, last = model.outputs[:n], model.outputs[n]
    model.set_bounds(0, 2)
    model.add(y.sum() == 1)
    model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (n, n))) + model.parameter("c", n) @ y + last**2)
    if kind != "box":
        model.add(rb.norm(y) <= 2 if kind == "ball" else (last <= 0.5) | (last >= 1))
    F, c = torch.tensor(rng.normal(size=(32, 3, n)), dtype=torch.float32), torch.zeros(32, n, requires_grad=True)
    result, weights = rb.solve(model, Q=F.mT @ F, c=c), torch.logspace(-9, 3, 32, dtype=torch.float64)
    (result.objective @ weights).backward()
    np.testing.assert_allclose(c.grad / weights[:, None], result.y[:, :n].detach(), atol=1e-5)


@pytest.mark.parametrize("radius", [0.4, 2.0])
def test_a_rounded_low_rank_objective_beside_a_cone(radius):
    """Rounding leaves Q slightly indefinite. The factors are centred, so the even mix has no risk."""
    n, rng = 40, np.random.default_rng(2)
    model = rb.DisjunctiveModel(n)
    y = model.outputs
    model.add([y >= 0, y.sum() == 1, rb.norm(y) <= radius])
    model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (n, n))))
    F = torch.tensor(rng.normal(size=(16, 5, n)), dtype=torch.float32)
    F -= F.mean(2, keepdim=True)
    result = rb.solve(model, Q=F.mT @ F)
    assert (result.status == rb.Status.OPTIMAL).all()
    np.testing.assert_allclose((F @ result.y[..., None]).square().sum((1, 2)), 0, atol=1e-6)


@pytest.mark.parametrize("ridge", [1e-11, 1e-12])
def test_a_slight_ridge_beside_a_low_rank(ridge):
    n, rng = 30, np.random.default_rng(0)
    basis, seed = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=n)
    curvatures = np.where(np.arange(n) < 3, 10.0, ridge)
    model, c = rb.DisjunctiveModel(n), torch.zeros(n, dtype=torch.float64, requires_grad=True)
    y = model.outputs
    model.set_bounds(-5, 5)
    model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (n, n))) + model.parameter("c", n) @ y)
    rb.solve(model, Q=basis * curvatures @ basis.T, c=c).y.backward(torch.tensor(seed))
    np.testing.assert_allclose(c.grad, -basis / curvatures @ basis.T @ seed, atol=1e-2 / ridge)


@pytest.mark.parametrize("given", ["each", "shared", "weighted"])
@pytest.mark.parametrize("kind", ["free", "ball", "rule"])
@pytest.mark.parametrize(("n", "rank"), [(10, 3), (24, 12)])
def test_rounding_to_float32_breaks_no_tie(given, kind, n, rank):
    """The best cost is zero, and the slopes of the answer in the cost are those of the pseudo-inverse."""
    rng, count = np.random.default_rng(n), 6
    F = torch.tensor(rng.normal(size=(count if given == "each" else 1, rank, n)), dtype=torch.float32)
    model, values = rb.DisjunctiveModel(n + 1), {"Q": (F.mT @ F).squeeze(0)}
    y, last = model.outputs[:n], model.outputs[n]
    risk = rb.quad_form(y, model.parameter("Q", (n, n)))
    if given == "weighted":
        risk, values["weight"] = model.parameter("weight") * risk / 3, 3.0
    model.minimize(0.5 * risk + model.parameter("c", n) @ y + last**2)
    if kind != "free":
        model.set_bounds(-50, 50)
        model.add(rb.norm(y) <= 40 if kind == "ball" else (last <= -2) | (last >= 1))
    c, seed = torch.zeros(count, n, requires_grad=True), rng.normal(size=n)
    result = rb.solve(model, c=c, **values)
    assert (result.status == rb.Status.OPTIMAL).all()
    (to_c,) = torch.autograd.grad((result.y[:, :n].double() @ torch.tensor(seed)).sum(), c, retain_graph=True)
    root = np.linalg.pinv(F.double().numpy())
    assert (to_c.abs().amax(1).numpy() <= 100 * np.abs(root @ root.swapaxes(1, 2) @ seed).max(1)).all()

    (to_c,) = torch.autograd.grad((result.y[:, :n] * F[:, 0]).sum(), c)
    np.testing.assert_allclose((F @ to_c[..., None])[..., 0], -np.eye(rank)[[0] * count], atol=1e-3)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_weak_link_that_float32_holds_is_no_tie(is_constant):
    """Two cliques, of which one is grounded. A load on the other flows through the link between them."""
    n, link = 64, 2.0**-10
    weights = np.kron(np.eye(2), np.ones((n, n)))
    weights[0, n] = weights[n, 0] = link
    model, Q = rb.DisjunctiveModel(2 * n), (np.diag(weights.sum(1)) - weights).astype(np.float32)
    y, load = model.outputs, torch.tensor(link, dtype=torch.float64, requires_grad=True)
    model.add(y[0] == 0)
    energy = 0.5 * rb.quad_form(y, Q if is_constant else model.parameter("Q", Q.shape))
    model.minimize(energy - model.parameter("load") * y[n])
    level = rb.solve(model, load=load, **({} if is_constant else {"Q": Q})).y[n]
    level.backward()
    assert [level.item(), load.grad.item()] == pytest.approx([1, 1 / link], rel=1e-4)


def test_the_objectives_slope_is_the_dual_where_the_face_misses_a_bound():
    """The least `x + 2y + z` with `x + y + z = 1` and `y >= 0`. The answer stops just short of that bound."""
    rows, ends = np.zeros(3, int), (np.array([-9.0, 0, -9, 1]), np.array([9.0, 9, 9, 1]))
    instance = Instance(rows, np.arange(3), np.ones(3), *ends, cost=np.array([1.0, 2, 1]))
    x, stiffness = np.array([0.5, 1e-6, 0.5 - 1e-6]), np.array([0, 0, 0, np.inf])
    bounds, cost = solve_adjoint_of_objective(instance, x, np.ones(1), stiffness, -5 * instance.cost)
    np.testing.assert_allclose([*bounds, *cost], [0, -5, 0, -5, 0, 0, 0], atol=1e-12)


@pytest.mark.parametrize("is_constant", [False, True])
def test_slight_curvatures_that_float32_holds_are_no_ties(is_constant):
    """A beam's flattest bend is 2e-7 of its diagonal, and its matrix has whole numbers."""
    n = 150
    bends = np.diff(np.eye(n), 2, axis=0)
    model, Q = rb.DisjunctiveModel(n), (bends.T @ bends).astype(np.float32)
    y, ends = model.outputs, [0, 1, n - 2, n - 1]
    model.add(y[ends] == model.parameter("ends", 4))
    model.minimize(rb.quad_form(y, Q if is_constant else model.parameter("Q", (n, n))))
    levels = torch.tensor([0.0, 0.01, 1.0, 1.0], dtype=torch.float64, requires_grad=True)
    rb.solve(model, ends=levels, **({} if is_constant else {"Q": Q})).y[n // 3].backward()
    cubics = np.vander(np.linspace(0, 1, n), 4)
    np.testing.assert_allclose(levels.grad, cubics[n // 3] @ np.linalg.inv(cubics[ends]), rtol=1e-4)


def test_a_barrier_that_stopped_early_holds_no_distant_bound():
    """Each variable's stiffness is 5e-6 over its room squared. Only the first has reached its bound."""
    none, x = np.zeros(0, int), np.array([2e-6, 0.06, 0.7, 4.0])
    instance = Instance(none, none, np.zeros(0), np.zeros(4), np.full(4, 5.0), cost=np.zeros(4))
    for unit in (1.0, 1e-3):
        firm = without_barrier(instance._replace(upper=unit * instance.upper), unit * x, 5e-6 / x**2)
        assert (firm > 0).tolist() == [True, False, False, False]


@pytest.mark.parametrize("stiffness", [1e5, 1e7])
def test_a_slight_concavity_beside_stiff_terms_is_no_rounding(stiffness):
    """The springs tie the first output to `c − ½`."""
    model, c = rb.DisjunctiveModel(4), torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    y = model.outputs
    model.set_bounds(-5, 5)
    model.add(y[2] + y[3] == 2)
    springs = stiffness * ((y[0] - y[1]) ** 2 + (y[2] - y[3]) ** 2)
    model.minimize(springs + 0.5 * y[0] ** 2 + 0.5 * y[0] * y[2] - model.parameter("c") * y[0])
    rb.solve(model, c=c).y[0].backward()
    assert c.grad.item() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_the_objectives_slopes_where_a_piece_of_a_maximum_is_tight_but_idle(weight):
    """Against differences, which are one-sided in the weight."""
    rng, n, count, step = np.random.default_rng(0), 5, 400, 1e-6
    model = rb.DisjunctiveModel(n)
    y = model.outputs
    model.set_bounds(0, 3)
    model.add(y.sum() == model.parameter("total"))
    worst = abs(y - model.parameter("aims", n)).max()
    model.minimize(model.parameter("weight") * worst + ((y[0] - 1) ** 2 if weight else ((y - 1) ** 2).sum()))
    values = {"total": n * rng.uniform(0.3, 1.5, count), "aims": rng.normal(size=(count, n))}
    values["weight"] = np.full(count, weight)
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    objective = rb.solve(model, **tensors).objective
    objective.sum().backward()
    for name, value in values.items():
        change = step * rng.uniform(0.5, 1, value.shape)
        rise = rb.solve(model, **values | {name: value + change}).objective - objective.detach().numpy()
        expected = (tensors[name].grad.numpy() * change).reshape(count, -1).sum(1)
        np.testing.assert_allclose(rise / step, expected / step, atol=2e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_row_that_depends_on_others_gains_by_being_tighter(sign):
    """The third row is the sum of the others, so the duals are not unique. But none can be positive."""
    n, count, rng = 5, 200, np.random.default_rng(0)
    A, model = rng.normal(size=(2, n)), rb.DisjunctiveModel(n)
    y = model.outputs
    model.set_bounds(-3, 3)
    model.add(np.vstack([A, A.sum(0)]) @ y <= model.parameter("b", 3))
    cost = abs(y - model.parameter("aims", n)).max() + 0.1 * y @ y
    model.minimize(cost) if sign > 0 else model.maximize(-cost)
    b = torch.zeros(count, 3, dtype=torch.float64, requires_grad=True)
    rb.solve(model, b=b, aims=A.sum(0) + rng.normal(size=(count, n))).objective.sum().backward()
    assert (sign * b.grad).max() <= 1e-6 and (sign * b.grad).min() < -0.1
