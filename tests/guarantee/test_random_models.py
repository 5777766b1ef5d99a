"""The same random model, as a projection and as a stage, against an oracle. `benchmarks/guarantee.py` runs 20,000."""

import dataclasses

import pytest

from tests.guarantee.random_models import RIGHT, draw, judge, optimum, project, solve_objective, solve_stage


@pytest.mark.parametrize("solve", [project, solve_stage])
@pytest.mark.parametrize("first", range(0, 300, 100))
def test_answers_agree_with_the_oracle(first, solve):
    models = {seed: draw(seed) for seed in range(first, first + 100)}
    verdicts = {seed: judge(model, optimum(model), solve(model)) for seed, model in models.items()}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict != RIGHT} == {}


@pytest.mark.parametrize(("solver", "power"), [("highs", 1), ("piqp", 2), ("clarabel", 2), ("ipopt", 2)])
def test_a_named_library_agrees_too(solver, power):
    models = [model for model in map(draw, range(1000, 1000 + 40 * power**2)) if model.power == power]
    assert {judge(model, optimum(model), solve_stage(model, solver=solver)) for model in models} == {RIGHT}


def test_bounds_that_a_rule_implies_may_cross_by_rounding():
    model = draw(14603)
    assert judge(model, optimum(model), solve_stage(model)) == RIGHT


@pytest.mark.parametrize("power", [1, 2])
def test_an_objective_agrees_with_the_oracle(power):
    models = {seed: dataclasses.replace(draw(seed), power=power) for seed in [*range(power, 200, 2), 863, 887]}
    verdicts = {seed: judge(model, optimum(model), solve_objective(model)) for seed, model in models.items()}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict != RIGHT} == {}
