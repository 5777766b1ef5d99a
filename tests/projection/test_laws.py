"""Laws that any exact projection obeys."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rulebound as rb
from tests.projection import oracle

law = settings(max_examples=80, deadline=None, derandomize=True, database=None)
seeds, norms = st.integers(0, 2**32), st.sampled_from(["l2", "l1"])


def draw(seed, norm):
    rng = np.random.default_rng(seed)
    problem = oracle.random_problem(rng) if seed % 3 else oracle.random_fleet(rng)
    x = oracle.random_points(rng, problem.n, 8)
    result = rb.project(problem.model(), x, norm=norm)
    assume((result.status == rb.Status.OPTIMAL).all())
    return rng, problem, x, result


def rescaled(formula, rng, unit):
    if formula[0] == "count":
        return *formula[:2], [rescaled(formula[2][k], rng, unit) for k in rng.permutation(len(formula[2]))]
    factor = 10 ** rng.uniform(-7, 7)
    return (
        formula[0],
        formula[1] * factor,
        formula[2] * unit if formula[0] == "abs" else formula[2],
        formula[3] * factor * unit,
    )


@law
@given(seeds, norms)
def test_the_result_is_feasible_and_no_other_result_is_nearer(seed, norm):
    _, problem, x, result = draw(seed, norm)
    assert max(map(problem.breach, result.y)) < 1e-9 * max(1, np.abs(result.y).max())
    across = np.linalg.norm((x[:, None] - result.y) / problem.scale, int(norm[1]), axis=2)
    assert (result.distance <= across.min(1) * (1 + 1e-6) + 1e-9).all()


@law
@given(seeds, norms)
def test_projecting_twice_changes_nothing(seed, norm):
    _, problem, _, result = draw(seed, norm)
    np.testing.assert_allclose(rb.project(problem.model(), result.y, norm=norm).y, result.y, atol=1e-9)


@law
@given(seeds, norms, st.sampled_from([1e-9, 1e-3, 1, 1e8]))
def test_units_row_scales_and_rule_order_change_no_distance(seed, norm, unit):
    rng, problem, x, result = draw(seed, norm)
    unit = 1 if problem.integer.any() else unit
    formulas = rescaled(oracle.all_of(problem.formulas), rng, unit)[2]
    other = dataclasses.replace(problem, lower=problem.lower * unit, upper=problem.upper * unit, formulas=formulas)
    distance = rb.project(other.model(), x * unit, norm=norm).distance
    np.testing.assert_allclose(distance / unit, result.distance, rtol=1e-6, atol=1e-9)


@law
@given(seeds, norms)
def test_a_batch_equals_its_samples(seed, norm):
    _, problem, x, result = draw(seed, norm)
    model = problem.model()
    np.testing.assert_array_equal([rb.project(model, point, norm=norm).y for point in x[::-1]], result.y[::-1])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("kind", ["search", "l1", "dense", "long", "variable", "linear", "rules", "whole", "hull"])
def test_no_zero_is_negative(kind, dtype):
    n, rng = 60 if kind == "long" else 4, np.random.default_rng(0)
    model = rb.DisjunctiveModel(n, integer=range(n) if kind == "whole" else ())
    y, options = model.outputs, {"l1": {"norm": "l1"}, "hull": {"formulation": "cnf"}}.get(kind, {})
    model.set_bounds(lower=[-0.0, *[-9] * (n - 1)], upper=9)
    model.add([y[1:-1] >= 0, -y[-1] == 0])
    if kind == "dense":
        model.add(rng.normal(size=(30, n)) @ y <= 5)
    if kind == "long":
        model.add(y[:-2] <= y[1:-1] + 1)
    if kind in ("variable", "linear"):
        model.add(y.sum() == model.variable("total"))
    if kind in ("rules", "hull"):
        model.add((y[0] + y[1] <= 0) | (y[2] >= 1))
    if kind == "linear":
        model.minimize(model.parameter("c", n) @ y)
    for yhat in (rng.normal(size=(20, n)).astype(dtype), np.full(n, -0.3, dtype)):
        found = (rb.solve(model, c=-yhat) if kind == "linear" else rb.project(model, yhat, **options)).y
        assert (found == 0).any() and not np.signbit(found[found == 0]).any()
