import pickle

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import multistage as ms
from rulebound.problems import hydro
from tests.multistage.small_problems import CASES


def test_a_report_by_hand():
    case = CASES["hydro-thermal"]
    report = ms.evaluate(case.problem(penalty=20), torch.tensor([[[4.0], [0.0]], [[7.0], [1.0]]]), case.tree())
    assert (report.costs.tolist(), report.cost, report.stderr) == ([20, 30], 25, pytest.approx(5))
    assert report.violation_share == pytest.approx(10 / 35)
    assert "not being followed" in str(report)
    assert "not being followed" not in str(ms.evaluate(case.problem(), torch.zeros(2, 2, 1), case.tree()))


@pytest.mark.parametrize("name", ["cascade", "arbitrage", "trading"])
def test_perfect_foresight_matches_each_scenario_s_own_program(name):
    case = CASES[name]
    scenarios = case.tree()[::13][:3]
    expected = [case.optimum(discount=0.9, scenarios=[scenario]) for scenario in scenarios]
    assert ms.perfect_foresight(case.problem(discount=0.9), scenarios) == pytest.approx(expected)


def test_myopic_builds_no_stock():
    case = CASES["air conditioning"]
    assert ms.myopic(case.problem(), case.tree()).tolist() == [30_000, 70_000, 70_000, 110_000]


def test_evaluation_is_deterministic_and_leaves_the_policy_as_it_was(monkeypatch):
    case = CASES["long hydro"]
    problem, policy = case.problem(), nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1).eval())
    report = ms.evaluate(problem, policy, case.tree())
    assert [module.training for module in policy] == [True, True, False]
    monkeypatch.setattr("rulebound.multistage.rollouts.evaluation._MAX_CHUNK", 7)
    np.testing.assert_allclose(ms.evaluate(problem, policy, case.tree()).costs, report.costs, atol=1e-4)
    for mode in ("realized", "target"):
        path = ms.rollout(problem, policy.eval(), case.tree(), policy_state=mode)
        np.testing.assert_allclose(
            ms.evaluate(problem, policy, case.tree(), mode).costs, path.cost.sum(1).detach(), atol=1e-4
        )


@pytest.mark.parametrize("level", [0, 0.5, 0.83, 0.999])
def test_cvar_is_the_minimum_in_rockafellar_and_uryasev_s_formula(level):
    costs = np.random.default_rng(0).integers(0, 9, 40).astype(float)
    expected = min(threshold + np.maximum(costs - threshold, 0).mean() / (1 - level) for threshold in costs)
    assert ms.CVaR(level)(costs) == pytest.approx(expected)
    assert ms.CVaR(level, 0.25)(torch.tensor(costs)).item() == pytest.approx(0.25 * expected + 0.75 * costs.mean())


def test_the_standard_error_of_cvar_is_its_spread():
    batches, risk = np.random.default_rng(0).normal(size=(300, 500)), ms.CVaR(0.9)
    assert np.mean(list(map(risk.stderr, batches))) == pytest.approx(np.std(list(map(risk, batches))), rel=0.15)


def test_a_report_under_risk():
    case = CASES["air conditioning"]
    report = ms.evaluate(case.problem(), torch.zeros(4, 3, 1), case.tree(), risk=ms.CVaR(0.5))
    assert (report.cost, report.mean) == (90_000, 70_000)
    with pytest.raises(rb.ModelError, match=r"\[0, 1\)"):
        ms.CVaR(95)
    with pytest.raises(rb.ModelError, match=r"such as ms\.CVaR"):
        ms.evaluate(case.problem(), torch.zeros(4, 3, 1), case.tree(), risk=0.95)


def test_probabilities_weigh_scenarios_as_repeating_them_does():
    problem = CASES["cascade"].problem()
    policy, scenarios, repeats = ms.TargetPolicy(problem), problem.sample(5, seed=0), np.array([1, 4, 0, 2, 3])
    weighted = ms.evaluate(problem, policy, scenarios, probabilities=repeats / 10, risk=ms.CVaR(0.65, 0.8))
    repeated = ms.evaluate(problem, policy, scenarios.repeat(repeats, 0), risk=ms.CVaR(0.65, 0.8))
    for name in ("cost", "mean", "penalty"):
        assert getattr(weighted, name) == pytest.approx(getattr(repeated, name))
    for wrong in (repeats, [0.5, 0.5], [2, -1, 0, 0, 0]):
        with pytest.raises(rb.ModelError, match="probabilities"):
            ms.evaluate(problem, policy, scenarios, probabilities=wrong)


def test_replanning_from_a_later_stage_continues_the_path():
    case = CASES["long hydro"]
    problem, rest = case.problem(penalty=20, discount=0.8), case._replace(outcomes=case.outcomes[1:])
    policy, scenarios = ms.TargetPolicy(problem), problem.sample(6, seed=0)
    torch.nn.init.normal_(policy.head.weight, std=0.2)
    whole = ms.rollout(problem, policy, scenarios)
    start, expected = whole.states[:, 1].detach(), whole.cost[:, 1:].sum(1).detach() / 0.8
    for later in (problem, rest := rest.problem(penalty=20, discount=0.8)):
        report = ms.evaluate(later, policy, scenarios[:, 1:], first_stage=1, initial_state=start)
        np.testing.assert_allclose(report.costs, expected)
        path = ms.rollout(later, policy, scenarios[:, 1:], 2, first_stage=1, initial_state=start)
        torch.testing.assert_close(path.targets[:, 0], whole.targets[:, 1])
        assert path.value("hydro").shape == path.dual("demand").shape == (6, 3)
    controller = ms.Controller(rest, policy, first_stage=1)
    assert controller.step(scenarios[0, 1], state=start[0])["volume"] == pytest.approx(whole.states[0, 2].item())
    with pytest.warns(UserWarning, match="made for 4 stages.*first_stage"):
        ms.evaluate(rest, policy, scenarios[:, 1:])
    with pytest.raises(rb.ModelError, match="initial_state="):
        ms.evaluate(problem, policy, scenarios[:, 1:], first_stage=1)
    with pytest.raises(rb.ModelError, match=r"scenarios\[:, 1:\]"):
        ms.evaluate(problem, policy, scenarios, first_stage=1)


def test_an_action_found_within_a_limit_is_returned_and_marked():
    weights, stage = np.random.default_rng(0).integers(1, 100, (6, 50)), ms.Stage()
    count, x = stage.state("count", lower=0), stage.variable("x", 50, lower=0, upper=1, integer=True)
    stage.add(count.outgoing == count.incoming + x.sum())
    stage.minimize(abs(weights @ x - weights.sum(1) // 2).sum())
    problem = ms.Problem([stage], [0], penalty=1, solver="highs", solver_options={"mip_max_nodes": 2})
    scenarios, policy = problem.sample(1), lambda inputs: inputs + 25
    controller = ms.Controller(problem, policy)
    action = controller.step()
    cost = np.abs(weights @ action["x"] - weights.sum(1) // 2).sum()
    assert set(action["x"]) == {0, 1} and action["count"] == action["x"].sum()
    assert controller.status == controller.subproblem.status == rb.Status.FEASIBLE
    path, report = ms.rollout(problem, policy, scenarios), ms.evaluate(problem, policy, scenarios)
    assert path.status.tolist() == report.status.tolist() == [rb.Status.FEASIBLE] and not path.failed.any()
    assert path.cost.item() == report.cost == pytest.approx(cost) and "not proved best" in str(report)
    for function, message in ((ms.myopic, "not proved best"), (ms.perfect_foresight, "no lower bound")):
        with pytest.warns(UserWarning, match=message):
            assert function(problem, scenarios) > 0


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_breaches_are_counted_in_any_unit(unit):
    stage = ms.Stage()
    stock, need = stage.state("stock", lower=0, upper=unit), stage.uncertainty("need")
    stage.add(stock.outgoing >= unit * need, name="enough", soft=1 / unit)
    problem = ms.Problem([stage], [0], ms.JointSampler([[0.3, 2]]), penalty=0)
    assert ms.evaluate(problem, torch.zeros(2, 1, 1), [[[0.3]], [[2]]]).breach_counts == {"enough": 1}


def test_foresight_over_a_long_horizon_starts_from_the_mean_and_ignores_its_batch():
    problem = hydro.cascade(100)
    scenarios = problem.sample(4, seed=0) * [[[0.0]], [[1]], [[1]], [[9]]]
    costs = ms.perfect_foresight(problem, scenarios)
    plain = ms.rollout(problem.with_penalty(0), torch.zeros(4, 100, 3), scenarios, window=100)
    np.testing.assert_allclose(costs, plain.cost.sum(1), rtol=1e-9, atol=1e-6)
    assert ms.perfect_foresight(problem, scenarios[2:3]) == costs[2]
    assert ms.perfect_foresight(pickle.loads(pickle.dumps(problem)), scenarios).tolist() == costs.tolist()
