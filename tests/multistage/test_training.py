import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.small_problems import CASES


def gap(case, problem, policy, **objective):
    """How far above the extensive form's optimum the policy is, over the whole tree."""
    risk = ms.CVaR(objective["level"]) if "level" in objective else None
    cost, optimum = ms.evaluate(problem, policy, case.tree(), risk=risk).cost, case.optimum(**objective)
    assert cost >= optimum - 1e-7 * abs(optimum)
    return (cost - optimum) / abs(optimum)


def test_the_extensive_forms_give_the_published_optima():
    names = "hydro-thermal", "air conditioning", "portfolio"
    assert [CASES[name].optimum() for name in names] == pytest.approx([10, 62_500, 1.514], abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_defaults_come_within_a_percent_of_the_optimum(name):
    problem = CASES[name].problem()
    policy = ms.TargetPolicy(problem)
    ms.train(problem, policy, num_batches={"portfolio": 2000, "cascade": 1000, "production": 600}.get(name, 300))
    assert gap(CASES[name], problem, policy) < 0.01


@pytest.mark.parametrize(
    ("name", "objective"), [("air conditioning", {"discount": 0.6}), ("newsvendor", {"level": 0.7})]
)
def test_discounted_and_risk_averse_optima(name, objective):
    case = CASES[name]
    problem = case.problem(discount=objective.get("discount", 1))
    policy, plain = ms.TargetPolicy(problem), ms.TargetPolicy(problem)
    ms.train(problem, policy, num_batches=400, risk=ms.CVaR(objective.get("level", 0)))
    ms.train(case.problem(), plain, num_batches=100)
    assert gap(case, problem, policy, **objective) < 0.01 < gap(case, problem, plain, **objective)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda p: ms.TargetPolicy(p), {"window": 2}),
        (lambda p: ms.TargetPolicy(p), {"window": 3, "anneal": True}),
        (lambda p: ms.TargetPolicy(p), {"estimator": ms.Pathwise(exact=True)}),
        (lambda p: ms.TargetPolicy(p, hidden=()), {"learning_rate": 0.05}),
        (lambda p: ms.TargetPolicy(p, hidden=(16,), memory="lstm"), {}),
        (lambda p: ms.TargetPolicy(p), {"optimizer": lambda parameters: torch.optim.Adam(parameters, 0.003)}),
    ],
)
def test_every_scheme_and_kind_of_policy_learns(make, options):
    case = CASES["air conditioning"]
    problem = case.problem()
    policy = make(problem)
    assert gap(case, problem, policy) > 0.03
    ms.train(problem, policy, num_batches=150, batch_size=16, **options)
    assert gap(case, problem, policy) < 0.01


def test_any_module_is_a_policy():
    case = CASES["long hydro"]
    problem = case.problem()
    policy = nn.Sequential(nn.Linear(ms.policy_input_dim(problem), 32), nn.ReLU(), nn.Linear(32, 1))
    ms.train(problem, policy, num_batches=300)
    assert gap(case, problem, policy) < 0.02


def test_the_exact_estimator_steps_along_the_objective_s_gradient():
    problem, policy, logs = CASES["cascade"].problem(), nn.Linear(4, 2).double(), []
    before = copy.deepcopy(policy)
    options = {"optimizer": torch.optim.SGD(policy.parameters(), 1e-3), "estimator": ms.Pathwise(exact=True)}
    ms.train(problem, policy, num_batches=1, record=lambda log, *_: logs.append(log), **options)
    path = ms.rollout(problem, before, logs[0].scenarios)
    path.objective.mean().backward()
    torch.testing.assert_close(policy.weight, before.weight - 1e-3 * before.weight.grad)
    np.testing.assert_allclose(logs[0].objectives, path.objective.detach())


def test_training_does_not_depend_on_the_currency():
    def trained(unit):
        torch.manual_seed(0)
        stage = ms.Stage()
        CASES["air conditioning"].kind(stage, 0, 1)
        stage.minimize(rb.Expression(stage.cost) * unit)
        problem = ms.Problem([stage] * 3, [0], ms.JointSampler(CASES["air conditioning"].outcomes))
        return np.array(ms.train(problem, ms.TargetPolicy(problem), num_batches=8).cost) / unit

    np.testing.assert_allclose(trained(2.0**-40), trained(2.0**10), rtol=1e-6)


@pytest.fixture
def small():
    problem = CASES["air conditioning"].problem()
    return problem, ms.TargetPolicy(problem, hidden=(8,))


def test_the_clock_ends_training_and_stretches_the_schedule(small, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) / 100)
    history = ms.train(*small, max_seconds=1)
    assert history.stopped == "max_seconds" and history.seconds[-2] < 1 <= history.seconds[-1]
    assert history.learning_rate[-1] < max(history.learning_rate) / 50


def test_callbacks_see_every_batch_and_sample(small, capsys):
    calls, samples = [], []
    history = ms.train(
        *small,
        window=2,
        num_batches=8,
        batch_size=3,
        anneal=True,
        progress=True,
        record=[lambda log, iteration, policy: iteration == 7, lambda log, *_: calls.append(log.penalty_factor)],
        on_sample=lambda index, stages, log: samples.append(sum(s.cost.sum() for s in stages) - log.costs[index]),
    )
    assert (len(history), history.stopped, calls) == (7, "record", [0.1, 0.1, 1, 1, 10, 10, 30])
    assert samples == pytest.approx([0] * 21, abs=1e-6)
    assert "batch 7" in capsys.readouterr().err


def test_record_loss_gets_both_losses_and_can_stop_training(small):
    calls = []

    def record_loss(iteration, policy, loss, tag):
        calls.append((iteration, policy, loss, tag))
        return iteration == 2

    history = ms.train(small[0], policy := nn.Linear(2, 1), num_batches=5, record_loss=record_loss)
    tags = {"metrics/loss": history.cost, "metrics/training_loss": history.objective}
    assert calls == [(k + 1, policy, losses[k], tag) for k in range(2) for tag, losses in tags.items()]
    assert history.stopped == "record" and history.cost != history.objective


def test_evaluation_saving_and_stalling(small, tmp_path):
    problem, policy = small
    scenarios = CASES["air conditioning"].tree()
    evaluation = ms.RolloutEvaluation(problem, scenarios, stride=5)
    best, stall = ms.SaveBest(tmp_path / "best.pt", evaluation), ms.StopOnStall(20, 0.01, evaluation)
    history = ms.train(problem, policy, num_batches=1000, record=[evaluation, best, stall])
    assert history.stopped == "record" and len(history) == stall.iteration + 20
    assert evaluation.iterations == list(range(5, len(history) + 1, 5))
    fresh = ms.TargetPolicy(problem, hidden=(8,))
    fresh.load_state_dict(torch.load(tmp_path / "best.pt", weights_only=True))
    best.restore(policy)
    assert ms.evaluate(problem, fresh, scenarios).cost == ms.evaluate(problem, policy, scenarios).cost
    assert ms.evaluate(problem, fresh, scenarios).cost == best.best == min(evaluation.costs)
    assert len(ms.train(problem, policy, num_batches=1000, record=ms.StopOnStall(25, 0.5))) == 50


def test_an_interrupted_run_resumes_as_if_it_had_never_stopped(small, tmp_path):
    problem, policy = small
    whole, options = copy.deepcopy(policy), {"num_batches": 30, "anneal": True}
    expected = ms.train(problem, whole, seed=3, **options)

    def interrupt(log, iteration, policy):
        if iteration == 13:
            raise KeyboardInterrupt

    history = ms.train(problem, policy, seed=3, record=interrupt, checkpoint=tmp_path / "run.pt", **options)
    assert (len(history), history.stopped) == (13, "interrupt") and policy.head.weight.any()
    fresh = ms.TargetPolicy(problem, hidden=(8,))
    resumed = ms.train(problem, fresh, checkpoint=tmp_path / "run.pt", **options)
    assert resumed.cost == expected.cost and resumed.stopped == "num_batches"
    torch.testing.assert_close(fresh.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(rb.ModelError, match="another kind of policy"):
        ms.train(problem, ms.TargetPolicy(problem), checkpoint=tmp_path / "run.pt")


def test_a_file_that_is_no_checkpoint_is_left_alone(small, tmp_path):
    (tmp_path / "notes").write_text("mine")
    torch.save(small[1].state_dict(), tmp_path / "weights")
    for name, message in [("notes", "cannot be read"), ("weights", "is not a"), ("no/folder", "cannot write")]:
        with pytest.raises(rb.ModelError, match=message):
            ms.train(*small, checkpoint=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "mine"


class Detached(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).detach()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": CASES["air conditioning"].problem(penalty=0)}, "a policy can change nothing"),
        ({"policy": Detached(2, 1)}, "do not depend on its parameters"),
        ({"policy": nn.Identity()}, "nothing to train"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of the policy's parameters"),
        ({"optimizer": torch.optim.SGD, "learning_rate": 1}, "default optimizer"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_seconds": -1}, "max_seconds"),
        ({"anneal": [1, 0]}, "anneal"),
        ({"record": [3]}, "record must be"),
        ({"record_loss": 3}, "record_loss must be"),
    ],
)
def test_wrong_arguments_are_named(small, change, message):
    with pytest.raises(rb.ModelError, match=message):
        ms.train(**{"problem": small[0], "policy": small[1], "num_batches": 1} | change)


def test_training_that_cannot_work_says_so(small):
    with pytest.warns(UserWarning, match='penalty on "stock", 20, is below.*to get 600'):
        ms.train(small[0].with_penalty(20), small[1], num_batches=1)
    saturated = nn.Sequential(nn.Linear(2, 1), nn.Hardtanh(-2e9, -1e9))
    with pytest.warns(UserWarning, match="every gradient was zero"):
        ms.train(small[0], saturated, num_batches=2)


def test_lazy_modules_train_under_autocast(small):
    policy, inputs = nn.LazyLinear(1), torch.ones(1, 2)
    with torch.autocast("cpu"):
        ms.train(small[0], policy, num_batches=12, learning_rate=0.1)
        assert torch.equal(policy(inputs), copy.deepcopy(policy)(inputs))  # Autocast holds no stale weights.
