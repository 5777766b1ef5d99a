"""The dense method for safety filters, against DAQP and against the search."""

import daqp
import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound._runtime.jit import kernel
from rulebound._runtime.structs import Struct
from rulebound.modeling import screen
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.projection.audit import Audit
from rulebound.projection.dense import DenseFirst
from rulebound.projection.recovery import CheckedSearch


def safety_filter(size, rows, **keywords):
    model = rb.DisjunctiveModel(size, **keywords)
    model.add(model.parameter("A", (rows, size)) @ model.outputs <= model.parameter("b", rows))
    return model


def samples(rng, size, rows, count=20):
    given = {"A": rng.normal(size=(count, rows, size)), "b": rng.uniform(0.1, 1, (count, rows))}
    return rng.normal(size=(count, size)) * rng.choice([0.1, 1, 5], (count, 1)), given


@pytest.mark.parametrize(("size", "rows"), [(2, 1), (2, 5), (7, 9), (8, 24), (17, 40), (41, 150)])
def test_it_agrees_with_daqp_without_the_search(size, rows, monkeypatch):
    monkeypatch.delattr(CheckedSearch, "solve")
    model, (x, given) = safety_filter(size, rows), samples(np.random.default_rng(size), size, rows)
    result = rb.project(model, x, **given)
    for point, y, a, b in zip(x, result.y, given["A"], given["b"], strict=True):
        np.testing.assert_allclose(y, daqp.solve(np.eye(size), -point, a, b, primal_tol=1e-12)[0], atol=1e-10)
        assert np.array_equal(rb.project(model, point, A=a, b=b).y, y)
    assert np.array_equal(rb.project(model, result.y / 2, **given).y, result.y / 2)


def test_a_matrix_may_be_scaled_transposed_or_on_some_outputs(monkeypatch):
    monkeypatch.delattr(CheckedSearch, "solve")
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(13)
    y, (a, c) = model.outputs, rng.normal(size=(2, 5, 19, 11))
    model.add(2 * (model.parameter("A", (19, 11)) @ y[1:12]) + y[0] >= -1)
    model.add(y[2:] @ model.parameter("C", (11, 19)) <= 1)
    x, rows = 3 * rng.normal(size=(5, 13)), np.zeros((5, 38, 13))
    rows[:, :19, 0], rows[:, :19, 1:12], rows[:, 19:, 2:] = -1, -2 * a, c
    expected = [daqp.solve(np.eye(13), -x[b], rows[b], np.ones(38), primal_tol=1e-12)[0] for b in range(5)]
    np.testing.assert_allclose(rb.project(model, x, A=a, C=c.transpose(0, 2, 1)).y, expected, atol=1e-10)


def awkward_filter(seed):
    """Bounds, scales, equalities and shifted coefficients, with degenerate, empty and badly scaled rows."""
    rng = np.random.default_rng(seed)
    size, unit = int(rng.integers(2, 11)), 10.0 ** rng.choice([0, 0, -8, 8])
    rows, scale = int(rng.integers(size, 4 * size)), unit * rng.choice([np.ones(size), rng.uniform(0.1, 9, size)])
    model, (x, given) = safety_filter(size, rows, scale=scale), samples(rng, size, rows, 30)
    y, a, b = model.outputs, given["A"], given["b"]
    if rng.random() < 0.5:
        model.set_bounds(-0.3 * unit, np.where(rng.random(size) < 0.5, 0.2 * unit, np.inf))
    if rng.random() < 0.3:
        model.add(rng.normal(size=size) @ y == 0)
    if rng.random() < 0.5:
        given["c"] = rng.normal(size=(30, size))
        c = model.parameter("c", size)
        model.add(
            [(2 * c + 1) @ y <= 0.1 * unit, c[0] * y[1] <= 0.1 * unit, rb.sin(c[1]) * y[0] - y[1] <= unit][
                : rng.integers(1, 4)
            ]
        )
    a[:4], b[:4] = np.round(a[:4]), np.round(b[:4])
    a[4:8, 1], b[4:8, 1] = a[4:8, 0] + rng.normal(size=(4, size)) * [[0], [1e-12], [1e-8], [1e-4]], b[4:8, 0]
    a[8:12, 0], b[10:12, 0] = 0, [0, -1]
    b[12:14], b[14:18], x[18:21] = 0, b[14:18] - 0.7, x[18:21] * [[1e3], [1e6], [1e10]]
    factors = 10.0 ** rng.uniform(-7, 7, (4, rows))
    a[21:25], b[21:25] = a[21:25] * factors[..., None], b[21:25] * factors
    x[25, 0], a[26, 0, 0] = np.nan, 1e200
    b *= unit
    return model, x * unit, given


@pytest.mark.parametrize("seed", range(30))
def test_it_agrees_with_the_search(seed):
    model, x, given = awkward_filter(seed)
    projector = model.projector(rb.Options(on_failure="nan"))
    assert isinstance(projector.solver, DenseFirst)
    values = [value.reshape(len(x), -1) for value in given.values()]
    features = projector.model.parameters.evaluate(values, len(x), UNIFORM[DOUBLE])
    for is_single in (False, True):
        routes = projector.solver, projector.solver.search
        ours, theirs = (route.solve(x, features, UNIFORM[DOUBLE], is_single)[0] for route in routes)
        assert ours.statuses.tolist() == theirs.statuses.tolist()
        size = np.fmax(np.abs(theirs.points).max(axis=1, keepdims=True), 1e-4 * np.abs(x).max(axis=1, keepdims=True))
        assert not (np.abs(ours.points - theirs.points) > 1e-9 * size).any()
        assert not (np.abs(ours.rounded - theirs.rounded) > 1e-5 * size).any() if is_single else True
        assert not ((ours.points < model.lower) | (ours.points > model.upper)).any()


def test_float32_answers_lie_inside_their_rows():
    model, (x, given) = safety_filter(6, 24), samples(np.random.default_rng(0), 6, 24, 200)
    model.set_bounds(-0.1, 0.3)
    given = {name: value.astype(np.float32) for name, value in given.items()}
    y = rb.project(model, x.astype(np.float32), **given).y
    assert y.dtype == np.float32 and model.violation(y.astype(float), **given).max() == 0


def test_gradients():
    model, (x, given) = safety_filter(4, 6, scale=[1, 2, 3, 0.5]), samples(np.random.default_rng(1), 4, 6, 4)
    model.set_bounds(lower=-0.2)
    model.add(model.outputs.sum() == 0.1)
    layer, inputs = (
        rb.DisjunctiveProjectionLayer(model),
        [torch.tensor(v).requires_grad_() for v in (x, *given.values())],
    )
    assert torch.autograd.gradcheck(lambda x, a, b: layer(x, A=a, b=b), inputs)


def test_the_check_catches_a_broken_dense_method(monkeypatch):
    new_filter = DenseFirst.new_filter

    def broken(self):
        own = new_filter(self)
        own.polytope.rows.run_weight[0] = 0.5
        return own

    x, given = samples(np.random.default_rng(0), 3, 4, 50)
    expected = rb.project(safety_filter(3, 4), x, **given).y
    monkeypatch.setattr(DenseFirst, "new_filter", broken)
    model = safety_filter(3, 4)
    np.testing.assert_allclose(rb.project(model, x, **given).y, expected, atol=1e-12)
    alone = [rb.project(model, point, A=a, b=b).y for point, a, b in zip(x, *given.values(), strict=True)]
    np.testing.assert_allclose(alone, expected, atol=1e-12)


@kernel
def screened(rows, point, parameters, allowed):
    return screen.passes(rows, point, parameters, allowed)


@pytest.mark.parametrize("size", [5, 8, 19])
def test_the_screen_passes_nothing_that_the_check_fails(size):
    rng, model = np.random.default_rng(0), safety_filter(size, 6)
    model.add([rng.normal(size=size) @ model.outputs == 0.01, model.outputs[::2].sum() >= -0.2])
    x, given = samples(rng, size, 6, 600)
    points = rb.project(model, x, **given).y * (1 + rng.normal(size=x.shape) * 10 ** rng.uniform(-13, -8, (600, 1)))
    features, check = np.hstack([given["A"].reshape(600, -1), given["b"]]), Audit(model.numeric()).check
    rows, sizes = Struct(screen.write_screen(check.checklist)), np.full(size, 0.1)
    quick = np.array(
        [screened(rows, y, f, 1e-10 * np.fmax(abs(y), sizes)) for y, f in zip(points, features, strict=True)]
    )
    full = check.passes(points, features, sizes)
    assert not (quick & ~full).any() and 0.8 * full.sum() < quick.sum() < 500
