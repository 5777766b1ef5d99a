import copy
import pickle
import signal

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound.solvers.libraries import workers
from tests.multistage.smooth_problems import KINDS, PAIRS


def random_targets(count, horizon, seed=0):
    """Some are within reach and some are not."""
    return torch.tensor(np.random.default_rng(seed).normal(size=(count, horizon, 2)) * 0.6)


def assert_gradient_matches(function, targets, tolerance=2e-5, size=1e-5):
    """`function` gives one number for each sample, so one direction tests them all at once."""
    targets = targets.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(targets).sum(), targets)
    direction = torch.randn_like(targets)
    with torch.no_grad():
        expected = (function(targets + size * direction) - function(targets - size * direction)) / (2 * size)
    assert expected.abs().max() > 0.01
    np.testing.assert_allclose((gradient * direction).sum((1, 2)), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
@pytest.mark.parametrize("prices", [{"penalty": 3.0}, {"penalty": 0.5, "penalty_l2": 2.0, "discount": 0.8}])
def test_a_window_matches_slsqp(name, solver, prices):
    problem = KINDS[name].problem(2, solver=solver, **prices)
    scenarios, targets = problem.sample(1, seed=1), random_targets(1, 2)
    path = ms.rollout(problem, targets, scenarios, window=2)
    optimum, states = KINDS[name].window(scenarios[0], targets[0].numpy(), **prices)
    assert path.objective.item() == pytest.approx(optimum, abs=1e-6)
    np.testing.assert_allclose(path.states[0, 1:], states, atol=2e-5)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
@pytest.mark.parametrize("window", [1, 3, 4])
def test_gradients_match_finite_differences(name, solver, window):
    problem = KINDS[name].problem(solver=solver, penalty=3.0, discount=0.9)
    scenarios = problem.sample(3 if solver else 16, seed=2)
    weights = torch.randn(5, 2, dtype=torch.float64)

    def mixture(targets):
        path = ms.rollout(problem, targets, scenarios, window)
        return path.objective + path.cost.sum(1) + (path.states * weights).sum((1, 2)) + path.value("u").sum((1, 2))

    # Clarabel's points are accurate to the square root of its tolerance, which a short difference would magnify.
    accuracy = (2e-3, 1e-3) if solver == "clarabel" else (2e-4, 1e-4) if solver else ()
    assert_gradient_matches(mixture, random_targets(len(scenarios), 4), *accuracy)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("window", [1, 2, 4])
def test_gradients_reach_a_policy_through_its_feedback(name, window):
    problem = KINDS[name].problem(penalty=1.0, penalty_l2=2.0)
    scenarios, network = problem.sample(4, seed=3), torch.nn.Linear(4, 2).double()

    def objective(weight):
        policy = lambda inputs: inputs @ weight.T + network.bias  # noqa: E731
        return ms.rollout(problem, policy, scenarios, window).objective

    assert torch.autograd.gradcheck(objective, network.weight, eps=1e-5, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
def test_duals_price_the_right_sides(name, solver):
    problem = KINDS[name].problem(1, solver=solver, penalty=3.0)
    scenarios, targets = problem.sample(1, seed=1), np.full((1, 1, 2), 1.5)
    path = ms.rollout(problem, targets, scenarios)
    for row in ("balance", "limit"):
        more, less = (KINDS[name].window(scenarios[0], targets[0], 3.0, shift={row: b})[0] for b in (1e-3, -1e-3))
        assert path.dual(row).item() == pytest.approx((more - less) / 2e-3, abs=1e-3)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
def test_a_batch_equals_its_samples_and_a_copy_equals_the_original(name, solver):
    problem = KINDS[name].problem(2, solver=solver, penalty=3.0)
    scenarios, targets = problem.sample(3, seed=4), random_targets(3, 2)
    whole = ms.rollout(problem, targets, scenarios).states
    problem.sampler = None  # A lambda does not pickle.
    for b, other in enumerate([problem, copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))]):
        assert torch.equal(ms.rollout(other, targets[b : b + 1], scenarios[b : b + 1]).states[0], whole[b])
    assert ms.rollout(problem, targets[:0], scenarios[:0]).states.shape == (0, 3, 2)


@pytest.mark.parametrize("name", KINDS)
def test_the_barrier_method_needs_no_help_on_plain_stages(name, monkeypatch):
    monkeypatch.setattr(
        "rulebound.solvers.libraries.workers.Spread.solve_all", lambda *_: pytest.fail("a library was asked")
    )
    problem = KINDS[name].problem()
    for window in (1, 4):
        assert ms.rollout(problem, random_targets(200, 4), problem.sample(200, seed=0), window).cost.isfinite().all()


def reservoir(solver, **options):
    stage = ms.Stage()
    volume, rain = stage.state("volume", lower=0, upper=8), stage.uncertainty("rain")
    hydro, thermal, spill = (stage.variable(name, lower=0) for name in ("hydro", "thermal", "spill"))
    balance = volume.outgoing == volume.incoming + rain - hydro - spill
    stage.add([balance, balance, hydro + thermal == 6, 2 * hydro + 2 * thermal == 12, hydro <= 6, thermal <= 6])
    stage.minimize(thermal + thermal**2)
    return ms.Problem([stage] * 3, [0], ms.JointSampler([[[0], [9]]] * 3), solver=solver, **options)


@pytest.mark.parametrize("solver", KINDS["quadratic"].solvers)
def test_degenerate_points_have_usable_gradients_and_prices(solver):
    """Rows repeat, and an empty reservoir without rain has no interior and no unique multipliers."""
    problem = reservoir(solver, penalty=30)
    targets = torch.tensor([[[0.0], [5.0], [0.0]]], dtype=torch.float64, requires_grad=True)
    path = ms.rollout(problem, targets, [[[0.0], [9.0], [0.0]]])
    path.cost.sum().backward()
    np.testing.assert_allclose(path.cost.detach(), [[42, 6, 2]], atol=1e-6)
    assert targets.grad[0, 1].item() == pytest.approx((1 + 2 * 2) - (1 + 2 * 1), abs=1e-5)
    assert targets.grad.abs().max() <= 13  # No water is worth more than the dearest unit of fuel.
    assert 5 <= reservoir(solver).penalty.item() <= 2 * 13 + 0.1


@pytest.mark.parametrize("solver", [None, "clarabel"])
def test_the_tip_of_a_cone(solver):
    """Moving costs 2 a unit and missing the target 1, so nothing moves, and the state follows the incoming one."""
    stage = ms.Stage()
    place, move = stage.state("place", 2), stage.variable("move", 2)
    stage.add(place.outgoing == 0.5 * place.incoming + move)
    stage.minimize(2 * rb.norm(move))
    problem = ms.Problem([stage], [1, 2], penalty=1, solver=solver)
    solved = problem.backend(0, 1).solve(problem.backend(0, 1).window.nominal, None, True)
    np.testing.assert_allclose(solved.states, [[[0.5, 1]]], atol=1e-8)
    incoming, targets = solved.pull_back(np.array([[[1.0, 3.0]]]), np.ones((1, 1)))
    np.testing.assert_allclose(incoming, [[0.5, 1.5]], atol=1e-5)
    np.testing.assert_allclose(targets, 0, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e9])
@pytest.mark.parametrize("money", [1e-6, 1e6])
def test_units_change_nothing(unit, money):
    def problem(unit, money):
        stage = ms.Stage()
        wealth, eaten = stage.state("wealth", lower=0, upper=9 * unit), stage.variable("eaten", lower=0)
        stage.add(wealth.outgoing == 1.1 * wealth.incoming - eaten)
        stage.maximize(money * rb.log(eaten / unit))
        return ms.Problem([stage] * 3, [3 * unit], penalty_l2=money / unit**2)

    def gradient(unit, money):
        targets = torch.ones(1, 3, 1, dtype=torch.float64, requires_grad=True)
        cost = ms.rollout(problem(unit, money), targets * unit, np.zeros((1, 3, 0))).cost.sum()
        return torch.autograd.grad(cost / money, targets)[0]

    best = ms.perfect_foresight(problem(unit, money), np.zeros((1, 3, 0))).item() / money
    assert best == pytest.approx(-6 * np.log(1.1), abs=1e-6)  # Each stage eats a third, with interest.
    np.testing.assert_allclose(gradient(unit, money), gradient(1, 1), atol=1e-6)


def test_soft_constraints_maxima_and_features():
    stage = ms.Stage()
    x, u, w = stage.state("x"), stage.variable("u"), stage.uncertainty("w")
    stage.feature("forecast")
    stage.add(x.outgoing == x.incoming + u)
    stage.add(u**2 >= w, "speed", soft=0.5)
    stage.minimize(rb.maximum(u**2, 3 * abs(u) - 1) + rb.maximum(w, 0) * rb.exp(x.incoming))
    problem = ms.Problem([stage], [0.0], penalty=100)
    path = ms.rollout(problem, [[[1.0]], [[3.0]]], [[[4.0, 7.0]], [[-1.0, 7.0]]])
    np.testing.assert_allclose(path.breach("speed"), [[3], [0]], atol=1e-7)
    np.testing.assert_allclose(path.cost, [[2 + 4 + 1.5], [9]], atol=1e-7)


def test_every_function_is_evaluated_and_differentiated():
    pairs = [(getattr(rb, name), getattr(np, name)) for name in ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh")]
    pairs += [(rb.asin, np.arcsin), (rb.acos, np.arccos), (rb.atan, np.arctan)]
    pairs += [(f, f) for f in (lambda x: 1 / x, lambda x: x**1.5, lambda x: x**-3, lambda x: 2**x, lambda x: x**x)]
    pairs += [(lambda x: -rb.norm([x, 1]), lambda x: -np.hypot(x, 1))]
    stage = ms.Stage()
    x = stage.state("x", len(pairs), lower=0.1, upper=0.9)
    stage.minimize(sum(ours(x.outgoing[i]) for i, (ours, _) in enumerate(pairs)))
    problem = ms.Problem([stage], [0.5] * len(pairs), penalty=1000)
    targets = torch.full((1, 1, len(pairs)), 0.4, dtype=torch.float64, requires_grad=True)
    cost = ms.rollout(problem, targets, np.zeros((1, 1, 0))).cost.sum()
    cost.backward()
    assert cost.item() == pytest.approx(sum(theirs(0.4) for _, theirs in pairs))
    slopes = [(theirs(0.4 + 1e-6) - theirs(0.4 - 1e-6)) / 2e-6 for _, theirs in pairs]
    np.testing.assert_allclose(targets.grad.ravel(), slopes, rtol=1e-6)


@pytest.mark.parametrize("solver", [None, "ipopt"])
def test_a_cost_that_is_steep_far_from_its_optimum_is_still_minimised(solver):
    stage = ms.Stage()
    x = stage.variable("x", 2)
    stage.add(x[1] <= 2, name="limit")
    stage.minimize(rb.exp(30 * x[0]) - x[0] + (x[1] - 3) ** 2)
    path = ms.rollout(ms.Problem([stage], solver=solver), np.zeros((1, 1, 0)), np.zeros((1, 1, 0)))
    assert (path.cost.item(), path.dual("limit").item()) == pytest.approx((1 + (1 + np.log(30)) / 30, -2))


def test_a_concave_cost_does_not_stop_at_its_top():
    stage = ms.Stage()
    stage.minimize(-(stage.variable("u", lower=-1, upper=1) ** 2))
    assert ms.myopic(ms.Problem([stage]), np.zeros((1, 1, 0))).item() == pytest.approx(-1)


@pytest.mark.parametrize("window", [1, 4])
def test_training_finds_the_linear_quadratic_regulator(window):
    stage = ms.Stage()
    x, u, w = stage.state("x"), stage.variable("u"), stage.uncertainty("w")
    stage.add(x.outgoing == x.incoming + u + w)
    stage.minimize(x.outgoing**2 + 3 * u**2)
    problem = ms.Problem([stage] * 4, [2.0], ms.JointSampler([[[-1], [1]]] * 4))
    curvature = optimum = 0.0  # The cost to go is `curvature · (x + w)² + optimum`: Riccati's recursion.
    for _ in range(4):
        curvature = 3 * (1 + curvature) / (4 + curvature)
        optimum += curvature
    policy = ms.TargetPolicy(problem)
    ms.train(problem, policy, window, num_batches=250, batch_size=16, seed=0)
    tree = np.array(np.meshgrid(*[[-1.0, 1.0]] * 4)).reshape(4, -1).T[:, :, None]
    assert ms.evaluate(problem, policy, tree).cost == pytest.approx(optimum + 4 * curvature, rel=0.01)


@pytest.mark.parametrize("solver", [None, "ipopt"])
def test_a_controller_resumes_exactly(solver):
    problem = KINDS["nonlinear"].problem(solver=solver)
    policy, scenario = ms.TargetPolicy(problem), problem.sample(1, seed=0)
    first, second = ms.Controller(problem, policy), ms.Controller(problem, policy)
    first.step(scenario[0, 0])
    second.load_state_dict(first.state_dict())
    second.step(scenario[0, 1])
    np.testing.assert_array_equal(second.state, ms.evaluate(problem, policy, scenario).states[0, 2])


@pytest.mark.parametrize(("name", "solver"), [pair for pair in PAIRS if pair[1]][-3:])
def test_workers_give_the_same_answers(name, solver, monkeypatch):
    problem = KINDS[name].problem(2, solver=solver, penalty=3.0)
    scenarios, targets = problem.sample(4, seed=0), random_targets(4, 2)
    monkeypatch.setattr(workers, "thread_count", lambda: 1)
    at_home = ms.rollout(problem, targets, scenarios)
    monkeypatch.setattr(workers, "thread_count", lambda: 2)
    monkeypatch.setattr(workers, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(
        f"rulebound.solvers.libraries.{solver}.{solver.title()}.solve", lambda *_: pytest.fail("solved at home")
    )
    assert torch.equal(ms.rollout(problem, targets, scenarios).states, at_home.states)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="sends a signal")
def test_ctrl_c_inside_ipopt_is_not_taken_for_a_failed_solve():
    problem = KINDS["nonlinear"].problem(30, solver="ipopt", penalty=3.0)
    scenarios, targets = problem.sample(1, seed=0), random_targets(1, 30)
    ms.rollout(problem, targets, scenarios, window=30)
    before = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    ignored = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            for _ in range(1000):
                ms.rollout(problem, targets, scenarios, window=30)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        signal.signal(signal.SIGINT, ignored)
