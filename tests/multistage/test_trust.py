"""Default training keeps its best policy, sees rare events, learns from infeasibility and holds off its usual path."""

import copy
import os
import signal

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound.multistage.model.importance import importance_sampler
from rulebound.multistage.policies.clock import clock_of
from rulebound.multistage.training.soap import Soap
from tests.multistage.small_problems import CASES, Case


def trained(problem, **options):
    policy = ms.TargetPolicy(problem)
    return policy, ms.train(problem, policy, seed=0, **options)


def insurance(chance, is_listed):
    """Ten units are needed with that chance. Bought early they cost 12, and bought late 50 on average."""
    stages = [ms.Stage(), ms.Stage()]
    for stage, price in zip(stages, (1, 5 / chance), strict=True):
        stock, bought = stage.state("stock", lower=0), stage.variable("bought", lower=0)
        stage.add(stock.outgoing == stock.incoming + bought - stage.uncertainty("need"))
        stage.minimize(price * bought + 0.1 * stock.outgoing)
    sampler = ms.JointSampler([[0], [0, 10]], [[1], [1 - chance, chance]])
    return ms.Problem(stages, [0], sampler if is_listed else sampler.stratified)


@pytest.mark.parametrize(("chance", "is_listed"), [(0.005, False), (0.001, False), (0.005, True), (1e-7, True)])
def test_a_rare_costly_outcome_is_insured_against(chance, is_listed):
    policy, _ = trained(problem := insurance(chance, is_listed), num_batches=200 if is_listed else 500)
    report = ms.evaluate(problem, policy, [[[0], [0]], [[0], [10]]], probabilities=[1 - chance, chance])
    assert report.cost == pytest.approx(12 - chance, rel=0.02)


RARE = [[0.9, 0.0999, 0.0001], [0.5, 0.5, 0], [0, 0.999, 0.001]]


@pytest.mark.parametrize("cycle", [None, 1])
@pytest.mark.parametrize(
    "sampler",
    [
        ms.JointSampler([[0, 1, 2]] * 3, RARE),
        ms.IndependentSampler([[[0, 1, 2]]] * 3, [[row] for row in RARE]),
        ms.MarkovSampler([[0, 1, 2]] * 3, [RARE[:1], RARE, RARE]),
        ms.TrajectorySampler([[[0], [1], [1]], [[1], [2], [0]], [[2], [2], [2]]], RARE[0]),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_rare_outcomes_are_drawn_often_and_weigh_what_they_should(sampler, cycle):
    stage = ms.Stage()
    stage.uncertainty("outcome")
    problem = ms.Problem([stage] * 3, [], sampler, discount=0.5, cycle=cycle)
    problem = problem.with_horizon(5) if cycle else problem
    scenarios, weights = importance_sampler(problem.sampler)(200_000, np.random.default_rng(0))
    assert np.mean(scenarios[:, 0] == 2) > 0.02 and weights.max() < np.e
    graph = problem.graph()
    for t in range(problem.horizon):
        layer = graph.layers[problem.position(t)]
        expected = np.bincount(layer.outcomes[:, 0].astype(int), graph.marginal(t) @ layer.chances, 3)
        found = np.bincount(scenarios[:, t, 0].astype(int), weights, 3) / len(weights)
        np.testing.assert_allclose(found, expected, rtol=0.06)


def test_logs_weigh_a_rare_outcome_by_its_chance():
    problem, logs = insurance(1e-4, True), []
    ms.train(problem, ms.TargetPolicy(problem), num_batches=1, batch_size=5000, record=lambda log, *_: logs.append(log))
    assert logs[0].cost == pytest.approx(50, rel=0.05) and logs[0].costs.mean() > 1000


def test_prices_meant_for_rare_outcomes_do_not_stall_training():
    """Stock keeps for a stage. A shortage costs millions, also on the usual days that an untrained policy fails."""
    stage = ms.Stage()
    stock, short = stage.state("stock", lower=0), stage.variable("short", lower=0)
    stage.add(stock.incoming + short >= stage.uncertainty("demand"))
    stage.minimize(stock.outgoing + 1e7 * short)
    chances = [0.5, 0.5 - 1e-6, 1e-6]
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[0], [2, 4, 15], [2, 4, 15]], [[1], chances, chances]))
    _, history = trained(problem, num_batches=700, batch_size=48)
    assert history.held_out_cost == pytest.approx(30, rel=0.02)


def spoil(log, iteration, policy):
    if iteration >= 85:
        torch.nn.init.constant_(policy.head.bias, -9.0)


def test_training_ends_with_its_best_policy_also_when_resumed(tmp_path):
    case = CASES["air conditioning"]
    problem, options = case.problem(), {"num_batches": 100, "batch_size": 16}
    whole, history = trained(problem, record=spoil, **options)
    assert history.best_iteration < 85 and history.held_out_cost < history.myopic_cost
    assert ms.evaluate(problem, whole, case.tree()).cost == pytest.approx(62_500, rel=0.01)

    def interrupt(log, iteration, policy):
        if iteration == 90:
            raise KeyboardInterrupt

    torch.manual_seed(0)
    trained(problem, record=[spoil, interrupt], checkpoint=tmp_path / "run.pt", **options)
    for _ in range(2):  # The second time, the run has already ended.
        resumed, again = trained(problem, record=spoil, checkpoint=tmp_path / "run.pt", **options)
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert (again.cost, again.best_iteration) == (history.cost, history.best_iteration)
    last, _ = trained(problem, record=spoil, keep_best=False, **options)
    assert ms.evaluate(problem, last, case.tree()).cost > 65_000


def test_ctrl_c_within_an_update_waits_for_its_end(monkeypatch):
    step, problem = Soap.step, CASES["cascade"].problem()
    whole = copy.deepcopy(policy := ms.TargetPolicy(problem))
    ms.train(problem, whole, num_batches=9, seed=0, record=lambda *_: True)
    monkeypatch.setattr(Soap, "step", lambda *arguments: (os.kill(os.getpid(), signal.SIGINT), step(*arguments)))
    history = ms.train(problem, policy, num_batches=9, seed=0)
    assert (len(history), history.stopped) == (1, "interrupt")
    torch.testing.assert_close(policy.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_policy_that_is_no_better_than_the_myopic_one_is_named():
    with pytest.warns(UserWarning, match="no better than the myopic one"):
        trained(CASES["hydro-thermal"].problem(), num_batches=50, batch_size=8)


def hedged_reserve(m, t, horizon):
    """At most 4 can be made in a stage, so a demand of 6 must find 2 in stock, and holding it costs money."""
    stock, demand = m.state("stock", lower=0, upper=20), m.uncertainty("demand")
    made = m.variable("made", lower=0, upper=4)
    m.add(stock.outgoing == stock.incoming + made - demand)
    m.minimize(made + 0.5 * stock.outgoing)


@pytest.mark.parametrize("options", [{}, {"on_failure": "skip"}])
def test_training_learns_to_stay_where_later_stages_are_feasible(options):
    case = Case(hedged_reserve, [0], [[[0]], [[1], [5]], [[1], [6]]])
    with pytest.raises(rb.InfeasibleError):  # Nothing is repaired outside training.
        ms.evaluate(problem := case.problem(), ms.TargetPolicy(problem), case.tree())
    policy, history = trained(problem, num_batches=400, batch_size=16, **options)
    assert history.infeasible[0] > 0 and not any(history.skipped)
    assert ms.evaluate(problem, policy, case.tree()).cost == pytest.approx(case.optimum(), rel=0.005)


def flood():
    """Only two floods in a row, once in a million years, can fill the lake. Late water is worth the most."""
    stages = [ms.Stage() for _ in range(3)]
    for t, stage in enumerate(stages):
        lake, release = stage.state("lake", lower=0, upper=80), stage.variable("release", lower=0, upper=30)
        stage.add(lake.outgoing == lake.incoming + stage.uncertainty("rain") - release)
        stage.maximize((2 * t - 1) * release)
    return ms.Problem(stages, [50], ms.JointSampler([[10], [5, 50], [5, 50]], [[1], [0.999, 0.001], [0.999, 0.001]]))


def test_a_hard_constraint_holds_on_a_very_rare_path_also_when_resumed(tmp_path):
    problem, options = flood(), {"num_batches": 300, "batch_size": 32}
    policy, _ = trained(problem, **options)
    path = ms.rollout(problem, policy, [[[10], [50], [50]]])
    assert path.states[0, 1, 0].item() == pytest.approx(40, abs=1)

    def interrupt(log, iteration, policy):
        if iteration == 200:
            raise KeyboardInterrupt

    torch.manual_seed(0)
    trained(problem, record=interrupt, checkpoint=tmp_path / "run.pt", **options)
    resumed, _ = trained(problem, checkpoint=tmp_path / "run.pt", **options)
    torch.testing.assert_close(resumed.state_dict(), policy.state_dict(), rtol=0, atol=0)


def test_a_failure_that_training_has_not_mended_is_reported():
    policy = ms.TargetPolicy(problem := flood())
    with pytest.warns(UserWarning, match="cannot finish 0.0001% of"):
        ms.train(problem, policy, num_batches=50, optimizer=torch.optim.SGD(policy.parameters(), 0))


def backorders(m, t, horizon):
    """Only the difference of "held" and "owed" is settled, so most pairs of targets cannot be met."""
    held, owed, order = (m.state(name, lower=0) for name in ("held", "owed", "order"))
    demand, sold = m.uncertainty("demand"), m.variable("sold", lower=0)
    m.add([held.outgoing == held.incoming + order.incoming - sold, owed.outgoing == owed.incoming + demand - sold])
    m.minimize(3 * order.outgoing + held.outgoing + 15 * owed.outgoing)


def test_the_pull_on_targets_that_cannot_be_met_does_not_spoil_the_policy():
    case = Case(backorders, [10, 0, 0], [[[0]]] + [[[0], [400], [800]]] * 4)
    policy, _ = trained(problem := case.problem(), num_batches=500, batch_size=24, keep_best=False)
    assert ms.evaluate(problem, policy, case.tree()).cost == pytest.approx(case.optimum(), rel=0.01)


def rising_prices(m, t, horizon):
    volume, rain = m.state("volume", lower=0, upper=200), m.uncertainty("rain")
    hydro, thermal = m.variable("hydro", lower=0), m.variable("thermal", lower=0)
    m.add([volume.outgoing <= volume.incoming + rain - hydro, hydro + thermal == 150])
    m.minimize(50 * (t + 1) * thermal)


def test_a_policy_stays_good_off_its_usual_path():
    case = Case(rising_prices, [200], [[[0], [50], [100]]] * 3)
    policy, _ = trained(problem := case.problem(), num_batches=1200, batch_size=32)
    cost = ms.evaluate(problem, policy, case.tree(), initial_state=[150]).cost
    assert cost == pytest.approx(case._replace(initial=[150]).optimum(), rel=0.01)


def test_integer_states_start_from_the_myopic_policy_where_that_is_nearly_best():
    stage = ms.Stage()
    built, need = stage.state("built", lower=0, upper=4, integer=True), stage.uncertainty("need")
    stage.add(built.outgoing >= built.incoming)
    stage.minimize(100 * (built.outgoing - built.incoming) + 5000 * rb.maximum(need - built.outgoing, 0))
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[0, 0.5, 1.5, 4]] * 3), discount=0.9)
    with pytest.warns(UserWarning, match="no better than the myopic one"):
        policy, _ = trained(problem, num_batches=500, batch_size=16)
    scenarios = problem.sample(200, seed=1)
    np.testing.assert_allclose(ms.evaluate(problem, policy, scenarios).costs, ms.myopic(problem, scenarios))


@pytest.mark.parametrize("source", ["stages", "uncertainty", "trend"])
def test_the_clock_finds_a_season(source):
    kinds, times = [ms.Stage() for _ in range(7 if source == "stages" else 1)], np.arange(70)
    for stage in kinds:
        CASES["long hydro"].kind(stage, 0, 1)
    rain = {"stages": 0 * times, "uncertainty": np.sin(2 * np.pi * times / 7), "trend": times / 20}[source]
    problem = ms.Problem([kinds[t % len(kinds)] for t in times], [4], ms.JointSampler(np.add.outer(rain, [4, 5])))
    clock = clock_of(problem)
    assert clock.shape == (70, 30)
    assert (np.isclose(clock[7:], clock[:-7]).all(0) & clock.any(0)).sum() == (0 if source == "trend" else 7)
