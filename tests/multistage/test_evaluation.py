import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import multistage as ms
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
