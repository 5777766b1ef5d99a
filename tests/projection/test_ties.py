"""Gradients where many answers are equally good, against the conditions of optimality."""

import numpy as np
import pytest
import torch
from scipy.linalg import null_space

import rulebound as rb
from rulebound.solvers import choose

KINDS = ["free", "box", "ball", "smooth", "rule", "whole"]


def check_a_tied_program(kind, seed, n=7, rank=2, rows=2, unit=1.0):
    """Minimise ½‖F·y‖² + c·y with A·y = b. The last output stands apart, and no inequality is reached."""
    rng = np.random.default_rng(seed)
    F, A, best = rng.normal(size=(rank, n)), rng.normal(size=(rows, n)), rng.normal(size=n)
    Q, model = F.T @ F, rb.DisjunctiveModel(n + 1, integer=[n] * (kind == "whole"))
    y, last = model.outputs[:n] / unit, model.outputs[n]
    model.add(A @ y == model.parameter("b", rows))
    apart = rb.exp(last) - last if kind == "smooth" else last**2
    model.minimize(0.5 * rb.quad_form(y, Q) + model.parameter("c", n) @ y + apart)
    if kind != "free":
        model.set_bounds([-50 * unit] * n + [-5], [50 * unit] * n + [5])
    if kind == "ball":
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
