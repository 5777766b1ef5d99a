import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.small_problems import CASES, hydro_thermal


def hydro_stage():
    stage = ms.Stage()
    hydro_thermal(stage, 0, 1)
    return stage


def solve(stage, uncertainty=()):
    """One stage with no state."""
    return ms.rollout(ms.Problem([stage]), torch.zeros(1, 1, 0), [[list(uncertainty)]])


def test_the_hydro_example_by_hand():
    problem = ms.Problem([hydro_stage()] * 2, [0], ms.JointSampler([[[6]], [[2], [10]]]), penalty=20)
    path = ms.rollout(problem, torch.tensor([[[4.0], [0.0]], [[7.0], [1.0]]]), [[[6], [2]], [[6], [10]]])
    assert path.states[..., 0].tolist() == [[0, 4, 0], [0, 6, 1]]
    assert path.cost.tolist() == [[20, 0], [30, 0]]
    assert path.penalty.tolist() == [[0, 0], [20, 0]]
    assert path.value("hydro").tolist() == [[2, 6], [0, 6]]
    assert path.dual("demand")[:, 0].tolist() == [5, 5]
    assert ms.policy_input_dim(problem) == ms.policy_input_dim(1, 1) == 2


def test_duals_are_derivatives_in_the_right_hand_side():
    stage = ms.Stage()
    x = stage.variable("x", (2, 2))
    stage.add(x[0] >= [1, 2], name="floor")
    stage.add(x[1] <= 3, name="ceiling")
    stage.add(x <= 9, name="slack")
    stage.minimize(x[0] @ [2, 3] - x[1] @ [4, 5])
    path = solve(stage)
    assert path.dual("floor").tolist() == [[[2, 3]]]
    assert path.dual("ceiling").tolist() == [[[-4, -5]]]
    assert path.dual("slack").tolist() == [[[[0, 0], [0, 0]]]]
    with pytest.raises(rb.ModelError, match="no stage has a named comparison called 'flor'; there are: floor"):
        path.dual("flor")


def test_abs_and_maximum_keep_a_stage_linear():
    stage = ms.Stage()
    x, w = stage.variable("x", 2), stage.uncertainty("w")
    stage.add(abs(x[1]) + rb.maximum(x[0], 0) <= 4)
    stage.minimize(3 * abs(x[0] - w) + rb.maximum(-x[1], 0.5 * abs(x[1]) - 9, abs(w) - 20))
    problem = ms.Problem([stage], solver="simplex")
    assert ms.myopic(problem, [[[1.0]], [[-2.0]], [[6.0]], [[-19.0]]]) == pytest.approx([-3, -4, 6, -1])


def test_bounds_may_be_uncertain_and_comparisons_strict():
    stage = ms.Stage()
    wind = stage.uncertainty("wind")
    x, y = stage.variable("x", upper=2 * wind), stage.variable("y")
    stage.add([y < 1, y <= np.inf])
    stage.maximize(x + y)
    path = solve(stage, [3])
    assert path.value("x").item() == 6
    assert 1 - 1e-4 < path.value("y").item() < 1


def test_soft_constraints_are_priced_and_counted():
    stage = ms.Stage()
    x, w = stage.variable("x", 2, lower=0, upper=5), stage.uncertainty("w")
    stage.add(x == w, name="follow", soft=[10, 100])
    stage.add(x[0] <= 1, soft=1)
    report = ms.evaluate(ms.Problem([stage]), torch.zeros(3, 1, 0), [[[1]], [[7]], [[-1]]])
    assert report.costs.tolist() == [0, 224, 110]
    assert report.breaches["follow"].tolist() == [[0], [4], [2]]
    assert report.breach_counts == {"follow": 2, "x[0] <= 1": 1}
    assert '"follow" is breached in 2 scenarios, by up to 4' in str(report)


def test_a_feature_reaches_the_policy_in_its_declared_place():
    stage = ms.Stage()
    level = stage.state("level")
    stage.feature("forecast", 2)
    stage.minimize(stage.uncertainty("price") * level.outgoing)
    path = ms.rollout(ms.Problem([stage], [9], penalty=10), lambda inputs: inputs[:, 1:2], [[[5, 6, 2]]])
    assert (path.states[0, 1].item(), path.cost.item()) == (6, 12)


def test_a_problem_keeps_its_stages_as_they_were():
    stage = hydro_stage()
    problem = ms.Problem([stage] * 2, {"volume": 0}, ms.JointSampler([[0], [0]]))
    stage.minimize(7 * stage["thermal"])
    assert ms.myopic(problem, problem.sample(1)) == [60]
    assert problem.forms[0] is problem.forms[1]


@pytest.mark.parametrize(
    ("name", "values"), [("hydro-thermal", [5]), ("air conditioning", [300]), ("cascade", [380, 140])]
)
def test_the_default_penalty_exceeds_each_state_s_marginal_value(name, values):
    penalty = CASES[name].problem().penalty
    assert np.all(penalty > values) and np.all(penalty < 3 * np.array(values))


def test_sampled_initial_states_are_shared_by_all_that_see_the_same_scenarios():
    problem = ms.Problem([hydro_stage()], lambda count, rng: rng.uniform(0, 6, count), ms.JointSampler([[0]]))
    scenarios = problem.sample(50)
    report = ms.evaluate(problem, torch.zeros(50, 1, 1), scenarios)
    assert report.states[:, 0].std() > 1
    np.testing.assert_allclose(report.costs, 5 * (6 - report.states[:, 0, 0]))
    np.testing.assert_allclose(ms.perfect_foresight(problem, scenarios), report.costs)
    assert ms.myopic(problem, scenarios[:2], initial_state=[[1], [2]]).tolist() == [25, 20]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.variable("hydro"), 'already has something named "hydro"'),
        (lambda s: s.variable("x", lower=2, upper=1), '"x" has no value between'),
        (lambda s: s.variable("x", 2, lower=[1, 2, 3]), r'lower of "x" has shape \(3,\)'),
        (lambda s: s.variable("x", (10**5, 10**5)), "past its 1,000,000 scalars"),
        (lambda s: s.add(s["hydro"] <= 1, name="demand"), "has not used"),
        (lambda s: s.add(hydro_stage()["hydro"] <= 1), "belongs to another stage"),
        (lambda s: s.add(s["hydro"] <= s["volume"]), r"\.incoming and \.outgoing"),
        (lambda s: s.add(abs(s["hydro"]) >= 1), "not convex"),
        (lambda s: s.minimize(s["rain"] * abs(s["hydro"])), "move any other factor inside"),
        (lambda s: s.minimize(s.variable("x", 2)), "must be a scalar"),
        (lambda s: s.add(s["hydro"] <= 1, soft=0), "positive, finite price"),
        (lambda s: s.add((s["hydro"] <= 1) | (s["hydro"] >= 2), soft=1), "cannot be soft"),
        (lambda s: s["hydr"], "nothing named 'hydr'"),
        (lambda s: ms.Problem(s, [0]), "must be a list"),
        (lambda s: ms.Problem([s, ms.Stage()], [0]), r"stage 1 has the states \(none\), but stage 0 has \(volume\)"),
        (lambda s: ms.Problem([hydro_stage(), s.feature("f") or s], [0]), r"stage 1 has the uncertainties \(rain, f\)"),
        (lambda s: ms.Problem([s], [0, 1]), "initial_state needs 1 numbers, for volume"),
        (lambda s: ms.Problem([s], {"level": 1}), "must name volume"),
        (lambda s: ms.Problem([s], lambda count, rng: np.zeros((count, 2))), "sampler of initial states"),
        (
            lambda s: ms.Problem([s], [0], ms.JointSampler([[1], [2]])),
            r"sampler's scenarios must have shape \[1, 1, 1\]",
        ),
        (lambda s: ms.Problem([s], [0], np.zeros((3, 1, 1))), "TrajectorySampler"),
        (lambda s: ms.Problem([s], [0]).sample(1), "no sampler for rain"),
        (lambda s: ms.Problem([s], [0]).penalty, "pass sampler= or penalty="),
        (lambda s: ms.Problem([s], [0], penalty=-1), "must not be negative"),
        (lambda s: ms.Problem([s], [0], discount=1.05), "at most 1"),
        (lambda s: ms.Problem([s], [0], solver="gurobi"), "solver must be one of"),
        (lambda s: ms.Problem([s], [0], solver="simplex", penalty_l2=1), "penalty_l2"),
        (lambda s: ms.Problem([s], [0], solver_options={"presolve": "off"}), "name it too"),
        (lambda s: ms.myopic(ms.Problem([s], [0], solver="highs", solver_options={"x": 1}), [[[1]]]), "no option x"),
        (lambda s: ms.myopic(ms.Problem([s], [0], solver="piqp", solver_options={"x": 1}), [[[1]]]), "no option x"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(rb.ModelError, match=message):
        mistake(hydro_stage())


def test_a_newcomer_s_slips_are_named():
    stage = ms.Stage()
    tank, _, _ = stage.state("tank", lower=0, upper=1), stage.uncertainty("use"), stage.uncertainty("price")

    class Table(list):
        columns = ("price", "use")

    problem = ms.Problem([stage], [0], ms.JointSampler([[[1, 2]]]))
    policy, scenarios = ms.TargetPolicy(problem), problem.sample(1)
    for slip, message in [
        (lambda: stage.add(tank >= 2), "incoming or its .outgoing"),
        (lambda: stage.add(tank == 2), "incoming or its .outgoing"),
        (lambda: stage.minimize(2 * tank), "incoming or its .outgoing"),
        (lambda: ms.Problem([stage], [0], ms.TrajectorySampler.from_series(Table([[1, 2]]), 1)), "in that order"),
        (lambda: ms.TargetPolicy(stage), "must be an ms.Problem, but is a Stage"),
        (lambda: ms.myopic(stage, scenarios), "must be an ms.Problem"),
        (lambda: ms.train(policy, problem), "must be an ms.Problem"),
        (lambda: ms.evaluate(policy, problem, scenarios), "must be an ms.Problem"),
        (lambda: ms.evaluate(problem, policy, scenarios, bound=3.0), "what ms.lower_bound returns"),
    ]:
        with pytest.raises(rb.ModelError, match=message):
            slip()
