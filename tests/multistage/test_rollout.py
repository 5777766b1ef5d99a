import copy
import gc
import pickle
import weakref

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import rulebound as rb
from rulebound import multistage as ms
from rulebound.solvers.adapters import simplex as simplex_adapter
from rulebound.solvers.simplex import batch as simplex_batch
from tests.multistage.small_problems import CASES


def wiggly_problem(horizon=6, **options):
    """Uncertainty in right-hand sides, coefficients and costs; a free variable; costs on the incoming state."""
    stage = ms.Stage()
    level, w = stage.state("level", 2, lower=0, upper=[5, 7]), stage.uncertainty("w", 3)
    use, buy = stage.variable("use", 2, lower=0, upper=2), stage.variable("buy", 2, lower=0, upper=[1.1, 50])
    total, spill = stage.variable("total"), stage.variable("spill", 2, lower=0)
    stage.add(level.outgoing[0] == (0.8 + 0.1 * w[1]) * level.incoming[0] + w[0] - use[0] - spill[0], name="first")
    stage.add(level.outgoing[1] == level.incoming[1] + 0.6 * use[0] - rb.exp(w[1] / 4) * use[1] - spill[1])
    stage.add(total == use.sum() + buy.sum() + 0.25, name="sum")
    stage.add(total >= 3 + w[2], name="demand")
    stage.minimize((2 + w[2]) * buy[0] + 6 * buy[1] + 0.1 * total + 0.2 * level.incoming[1] + spill @ [0.3, 0.4] + w[0])
    options = options or {"penalty": [9, 11]}
    return ms.Problem([stage] * horizon, [2, 3], lambda count, rng: rng.random((count, horizon, 3)) * 2, **options)


def window_by_cvxpy(state, scenario, targets, penalty, penalty_l2, discount):
    """The optimum of one window of `wiggly_problem`, and the first stage's duals."""
    objective, constraints = 0, []
    for t, (w, target) in enumerate(zip(scenario, targets, strict=True)):
        level, use, buy, spill = (cp.Variable(2, nonneg=True) for _ in range(4))
        total = cp.Variable()
        constraints += [
            total >= 3 + w[2],
            total - cp.sum(use) - cp.sum(buy) == 0.25,
            level[0] == (0.8 + 0.1 * w[1]) * state[0] + w[0] - use[0] - spill[0],
            level[1] == state[1] + 0.6 * use[0] - np.exp(w[1] / 4) * use[1] - spill[1],
            *(level <= [5, 7], use <= 2, buy <= [1.1, 50]),
        ]
        cost = (2 + w[2]) * buy[0] + 6 * buy[1] + 0.1 * total + 0.2 * state[1] + spill @ [0.3, 0.4] + w[0]
        objective += discount**t * (cost + penalty @ cp.abs(level - target) + penalty_l2 @ cp.square(level - target))
        state = level
    optimum = cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")
    return optimum, constraints[0].dual_value, -constraints[1].dual_value


OPTIONS = {
    "simplex": {"penalty": [9, 11], "discount": 0.9},
    "highs": {"penalty": [9, 11], "discount": 0.9, "solver": "highs", "solver_options": {"presolve": "off"}},
    "l2": {"penalty_l2": [3, 4]},
    "l1 and l2": {"penalty": [2, 3], "penalty_l2": 1.5, "discount": 0.9},
}


@pytest.mark.parametrize("window", [1, 4, 6])
@pytest.mark.parametrize("kind", OPTIONS)
def test_each_window_is_solved_as_an_independent_model_solves_it(kind, window):
    problem = wiggly_problem(**OPTIONS[kind])
    scenarios, targets = problem.sample(1, seed=0), 4 * torch.rand(1, 6, 2, dtype=torch.float64)
    path = ms.rollout(problem, targets, scenarios, window)
    assert path.objective.item() == pytest.approx((path.cost + path.penalty).sum().item())
    for first in range(0, 6, window)[-2:]:
        part = slice(first, first + window)
        optimum, demand, total = window_by_cvxpy(
            *(path.states[0, first].numpy(), scenarios[0, part], targets[0, part].numpy()),
            *(problem.penalty, problem.penalty_l2, problem.discount),
        )
        assert (path.cost + path.penalty)[0, part].sum() == pytest.approx(optimum * problem.discount**first, rel=1e-6)
        assert path.dual("demand")[0, first] == pytest.approx(demand, abs=1e-3)
        assert path.dual("sum")[0, first] == pytest.approx(total, abs=1e-3)
    torch.testing.assert_close(path.value("total"), path.value("use").sum(2) + path.value("buy").sum(2) + 0.25)
    torch.testing.assert_close(path.value("level"), path.states[:, 1:])


def assert_gradient_matches(parameters, loss, step=1e-6, tolerance=1e-5):
    """Along one random direction."""
    gradients = torch.autograd.grad(loss(), parameters)
    directions, values = [torch.randn_like(parameter) for parameter in parameters], []
    with torch.no_grad():
        for move in (step, -2 * step, step):
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter += move * direction
            values.append(loss().item())
    slope = sum((gradient * direction).sum() for gradient, direction in zip(gradients, directions, strict=True))
    assert abs(slope) > 1e-3
    assert slope.item() == pytest.approx((values[0] - values[1]) / (2 * step), rel=tolerance)


@pytest.mark.parametrize("window", [1, 4, 6])
@pytest.mark.parametrize("kind", OPTIONS)
def test_gradients_match_finite_differences(kind, window):
    problem = wiggly_problem(**OPTIONS[kind])
    policy = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    nn.init.constant_(policy[2].bias, 2.0)
    scenarios = problem.sample(2, seed=0)
    accuracy = (1e-4, 2e-3) if problem.penalty_l2.any() else ()

    def mixture():
        path = ms.rollout(problem, policy, scenarios, window)
        return path.cost.square().sum() + path.states.sin().sum() + path.value("total").sum() + path.value("buy").sum()

    assert_gradient_matches(list(policy.parameters()), mixture, *accuracy)
    assert_gradient_matches(
        list(policy.parameters()), lambda: ms.rollout(problem, policy, scenarios, window).objective.sum(), *accuracy
    )


def test_gradient_of_a_recurrent_risk_averse_policy_matches_finite_differences():
    problem = wiggly_problem()
    policy, scenarios = ms.TargetPolicy(problem, hidden=(8,), memory="lstm"), problem.sample(3, seed=0)
    nn.init.normal_(policy.head.weight, std=0.1)
    policy.expect_risk()
    assert_gradient_matches(list(policy.parameters()), lambda: ms.rollout(problem, policy, scenarios).objective.sum())


def test_highs_rescues_a_solve_that_the_simplex_gives_up(monkeypatch):
    problem, targets = wiggly_problem(), (4 * torch.rand(3, 6, 2, dtype=torch.float64)).requires_grad_()
    scenarios, solve = problem.sample(3, seed=0), simplex_adapter.SimplexSolver.solve

    def outcome():
        path = ms.rollout(problem, targets, scenarios)
        return path.objective, path.value("buy"), torch.autograd.grad(path.objective.sum(), targets)

    def giving_up(*args):
        results = solve(*args)
        for field in results[:6]:
            field[1] = 0
        results.status[1] = 3
        return results

    expected = outcome()
    monkeypatch.setattr(simplex_adapter.SimplexSolver, "solve", giving_up)
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.parametrize("solver", [None, "highs"])
def test_a_sample_does_not_depend_on_its_batch_or_the_threads(solver, monkeypatch):
    problem = CASES["cascade"].problem(solver=solver, penalty=100)  # Equal penalties leave ties to break.
    scenarios, targets = problem.sample(12, seed=0), 40 * torch.rand(12, 4, 2, dtype=torch.float64)
    monkeypatch.setattr(simplex_batch, "_ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr("rulebound.solvers.adapters.highs._THREADED_ENTRIES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    whole = ms.rollout(problem, targets, scenarios).value("spill")
    for b in (11, 4, 0):
        assert torch.equal(ms.rollout(problem, targets[b : b + 1], scenarios[b : b + 1]).value("spill")[0], whole[b])


class Spy(ms.Policy):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, inputs, stage, memory):
        assert memory == (stage or None)
        self.seen.append(inputs[0, -2:].tolist())
        return inputs.new_full((len(inputs), 2), 100.0 + stage), stage + 1


@pytest.mark.parametrize(
    ("window", "policy_state", "expected"),
    [
        (1, "realized", [[0, 0], [1, 1], [2, 2], [3, 3], [4, 4]]),
        (3, "realized", [[0, 0], [100, 0], [101, 0], [3, 3], [103, 3]]),
        (1, "target", [[0, 0], [100, 1], [101, 2], [102, 3], [103, 4]]),
    ],
)
def test_what_the_policy_is_fed(window, policy_state, expected):
    stage = ms.Stage()
    steered, clock = stage.state("steered"), stage.state("clock", target=False)
    stage.add([steered.outgoing <= steered.incoming + 1, clock.outgoing == clock.incoming + 1])
    problem, spy = ms.Problem([stage] * 5, [0, 0], penalty=2), Spy()
    path = ms.rollout(problem, spy, problem.sample(1), window, policy_state=policy_state)
    assert spy.seen == expected
    assert path.penalty.tolist() == [[2 * 99] * 5]


def test_far_targets_do_not_blur_the_solution():
    problem = CASES["backlog"].problem()
    near, far = (ms.rollout(problem, torch.full((81, 4, 1), size), CASES["backlog"].tree()) for size in (1.0, 1e13))
    torch.testing.assert_close(far.states, near.states, rtol=0, atol=1e-9)


def test_round_off_in_a_state_leaves_the_next_stage_feasible():
    stage = ms.Stage()
    stock, step = stage.state("stock", lower=0), stage.uncertainty("step")
    stage.add(stock.outgoing == stock.incoming - step)
    for size in (1e-6, 1.0, 1e6):
        problem = ms.Problem([stage] * 3, [0.3 * size], penalty=1)
        path = ms.rollout(problem, torch.zeros(1, 3, 1), np.array([[[0.1], [0.2], [0.0]]]) * size)
        assert 0 <= path.states[0, -1] < 1e-9 * size


def test_values_are_nan_where_a_stage_lacks_the_variable():
    case = CASES["portfolio"]
    surplus = ms.rollout(case.problem(), torch.zeros(8, 4, 2), case.tree()).value("surplus")
    assert surplus.isnan().all(0).tolist() == [True, True, True, False]


def test_float32_policies_tensors_and_empty_batches():
    problem, policy = wiggly_problem(), nn.Linear(5, 2)
    scenarios = torch.rand(3, 6, 4, dtype=torch.float32).transpose(0, 2)
    path = ms.rollout(problem, policy, scenarios)
    assert {field.dtype for field in (path.objective, path.cost, path.targets, path.states)} == {torch.float64}
    torch.testing.assert_close(path.states, ms.rollout(problem, policy, scenarios.tolist()).states)
    for empty_policy in (policy, ms.TargetPolicy(problem, memory="lstm")):
        empty = ms.rollout(problem, empty_policy, np.zeros((0, 6, 3)), 4)
        empty.objective.sum().backward()
        assert empty.states.shape == (0, 7, 2) and empty.value("use").shape == (0, 6, 2)


def test_a_used_problem_can_be_copied_and_pickled():
    case = CASES["trading"]
    problem = case.problem(solver="highs")
    policy = ms.TargetPolicy(problem)
    expected = ms.rollout(problem, policy, case.tree()).objective
    for other in (copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))):
        assert torch.equal(ms.rollout(other, policy, case.tree()).objective, expected)


def test_no_gradient_is_silently_lost():
    problem, targets = wiggly_problem(), torch.rand(1, 6, 2, requires_grad=True)
    with pytest.raises(rb.ModelError, match="no gradient in its scenarios"):
        ms.rollout(problem, targets, torch.rand(1, 6, 3, requires_grad=True))
    with pytest.raises(rb.ModelError, match="requires a gradient"):
        ms.rollout(problem, targets, problem.sample(1), initial_state=torch.ones(2, requires_grad=True))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        ms.rollout(problem, forward_ad.make_dual(targets.detach(), torch.ones(1, 6, 2)), problem.sample(1))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(ms.rollout(problem, targets, problem.sample(1)).objective.sum(), targets, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scenarios": np.zeros((2, 5, 3))}, r"shape \[B, 6, 3\].*w\[3\].*not \[2, 5, 3\]"),
        ({"scenarios": np.zeros((6, 3))}, r"shape \[B, 6, 3\]"),
        ({"scenarios": np.full((2, 6, 3), np.nan)}, "NaN"),
        ({"scenarios": np.full((2, 6, 3), np.inf)}, r"infinite at \[0, 0, 0\]"),
        ({"scenarios": np.full((2, 6, 3), 1e5)}, r"exp\(.*not finite"),
        ({"scenarios": np.broadcast_to(0.0, (10**9, 6, 3))}, "work through them in parts"),
        ({"policy": nn.Linear(4, 2)}, "width 5.*policy_input_dim"),
        ({"policy": nn.Linear(5, 3)}, r"targets of shape \[2, 2\].*\[2, 3\]"),
        ({"policy": torch.zeros(2, 6, 3)}, r"targets must have shape \[2, 6, 2\]"),
        ({"policy": torch.full((2, 6, 2), torch.nan)}, r'"level\[0\]" in stage 0 of scenario 0 is nan'),
        ({"policy": None}, "must be an nn.Module"),
        ({"window": 0}, "window must be a whole number"),
        ({"policy_state": "planned"}, "'realized' or 'target'"),
        ({"on_failure": "ignore"}, "'raise' or 'skip'"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    arguments = {"policy": nn.Linear(5, 2), "scenarios": np.ones((2, 6, 3))} | change
    with pytest.raises(rb.ModelError, match=message):
        ms.rollout(wiggly_problem(), **arguments)


@pytest.mark.parametrize("options", [{"penalty": [9, 0], "discount": 0.9}, {"penalty": 1}])
def test_a_window_too_large_for_the_simplex_starts_from_its_stages(options, monkeypatch):
    targets = (4 * torch.rand(3, 6, 2, dtype=torch.float64)).requires_grad_()

    def outcome():
        problem = wiggly_problem(**options)
        path = ms.rollout(problem, targets, problem.sample(3, seed=0), window=4)
        return path.objective, path.dual("demand"), torch.autograd.grad(path.objective.sum(), targets)

    expected = outcome()
    monkeypatch.setattr("rulebound.multistage.backends.linear.MAX_ROWS", 8)
    monkeypatch.setattr(simplex_adapter, "MAX_ROWS", 8)
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.parametrize("huge", [1e9, 1e15, 1e30])
def test_a_huge_bound_in_place_of_none_changes_nothing(huge):
    def costs(limit):
        stage = ms.Stage()
        level, w = stage.state("level", lower=-limit, upper=limit), stage.uncertainty("w")
        x = stage.variable("x", 3, lower=[-limit, 0, 0], upper=limit)
        stage.add([level.outgoing == level.incoming + 0.7 * x[0] - w, x[0] <= x[1] + 0.3, x[2] >= -level.outgoing])
        stage.add(x.sum() <= limit)
        stage.minimize(2 * x[1] + 3 * x[2] - 0.1 * w * x[0])
        problem = ms.Problem([stage] * 4, [0.1], lambda count, rng: rng.random((count, 4, 1)))
        return [bound(problem, problem.sample(20, seed=0)) for bound in (ms.myopic, ms.perfect_foresight)]

    np.testing.assert_allclose(costs(huge), costs(np.inf), atol=1e-8)


def test_a_rollout_that_would_exhaust_memory_is_refused():
    stage = ms.Stage()
    stage.add(stage.variable("x", 300) >= stage.state("level").incoming)
    problem = ms.Problem([stage], [0], penalty=1)
    with pytest.raises(rb.ModelError, match=r"100,000 scenarios would hold about \d+ GB.*ms\.evaluate"):
        ms.rollout(problem, nn.Linear(1, 1), problem.sample(100_000))


def test_nothing_outlives_a_rollout():
    problem, policy = wiggly_problem(), nn.Linear(5, 2)
    gc.disable()  # A reference cycle would keep whole batches until the collector happens to run.
    try:
        path = ms.rollout(problem, policy, problem.sample(2))
        (path.objective.sum() + path.value("use").sum()).backward()
        solved = weakref.ref(path._steps[0].solved)
        del path
        assert solved() is None
    finally:
        gc.enable()
