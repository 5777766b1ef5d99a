import copy
import itertools
import pickle

import highspy
import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import rulebound as rb
from rulebound import multistage as ms

SOLVERS = [None, "highs"]


def random_rule(rng, x, w, depth):
    """A rule on `x` and `w`, and the same as alternatives, each a list of rows `(a, b, c)`: `a·x + b·w <= c`."""
    if depth == 0:
        a, b, c = rng.integers(-2, 3, 3) + np.array([0.5, 0, 0]), rng.integers(-1, 2), rng.uniform(-2, 3)
        if rng.random() < 0.2:
            return a @ x + b * w == c, [[(a, b, c), (-a, -b, -c)]]
        return a @ x + b * w <= c, [[(a, b, c)]]
    rules, alternatives = zip(*(random_rule(rng, x, w, depth - 1) for _ in range(rng.integers(2, 4))), strict=True)
    count = int(rng.integers(1, len(rules) + (depth == 1)))
    chosen = [parts for some in itertools.combinations(alternatives, count) for parts in itertools.product(*some)]
    return rb.at_least(count, rules), [list(itertools.chain(*parts)) for parts in chosen]


@pytest.mark.parametrize("seed", range(12))
def test_random_rules_match_enumeration(seed):
    """For odd seeds the bounds follow the incoming state and the uncertainty, so each solve has its own big-M."""
    rng, stage = np.random.default_rng(seed), ms.Stage()
    state, w, u = stage.state("state"), stage.uncertainty("w"), stage.variable("u", 2)
    x, prices = np.array([1, 0, 0]) * state.outgoing + u @ np.eye(3)[1:], rng.normal(size=3)
    reach = 3 + state.incoming + w if seed % 2 else 3
    rule, alternatives = random_rule(rng, x, w, 2)
    stage.add([x <= reach, x >= -3, rule])
    stage.minimize(prices @ x)
    incoming, scenarios, targets = rng.uniform(0, 9, (3, 1)), rng.uniform(0, 2, (3, 1, 1)), rng.normal(size=(3, 1, 1))

    def best(incoming, w, target):
        bounds = [(-3, 3 + (incoming + w) * (seed % 2))] * 3 + [(0, None)]
        optima = []
        for rows in alternatives:
            matrix = [[1, 0, 0, -1], [-1, 0, 0, -1], *([*a, 0] for a, _, _ in rows)]
            result = linprog([*prices, 2], matrix, [target, -target, *(c - b * w for _, b, c in rows)], bounds=bounds)
            optima.append(result.fun if result.success else np.nan)
        return np.fmin.reduce(optima)

    expected = list(map(best, incoming.ravel(), scenarios.ravel(), targets.ravel()))
    for solver in SOLVERS:
        problem = ms.Problem([stage], [0], penalty=2, solver=solver)
        path = ms.rollout(problem, targets, scenarios, initial_state=incoming, on_failure="skip")
        np.testing.assert_allclose(path.objective, expected, atol=1e-7)


def commitment(horizon=3, **options):
    stage = ms.Stage()
    volume, demand = stage.state("volume", lower=0, upper=20), stage.uncertainty("demand")
    hydro, spill, deficit = (stage.variable(name, lower=0) for name in ("hydro", "spill", "deficit"))
    thermal = stage.variable("thermal", 2, lower=0)
    stage.add(volume.outgoing == volume.incoming + 2 - hydro - spill, name="water")
    stage.add(hydro + thermal.sum() + deficit == demand, name="demand")
    stage.add([(thermal[0] == 0) | ((thermal[0] >= 2) & (thermal[0] <= 3)), (thermal[1] == 0) | (thermal[1] >= 4)])
    stage.minimize(thermal @ [5, 8] + 30 * deficit)
    return ms.Problem([stage] * horizon, [9], ms.JointSampler([[[4.3], [7.1], [11.6]]] * horizon), **options)


@pytest.mark.parametrize("window", [1, 2, 3])
def test_both_solvers_agree_and_off_is_exactly_zero(window):
    scenarios, targets = commitment().sample(6, seed=0), 2 + 9 * torch.rand(6, 3, 1, dtype=torch.float64)
    own, library = (
        ms.rollout(commitment(solver=solver, penalty=20, discount=0.9), targets, scenarios, window)
        for solver in SOLVERS
    )
    np.testing.assert_allclose(own.objective, library.objective, atol=1e-7)
    for path in (own, library):
        thermal = path.value("thermal")
        assert (thermal == 0).any() and ((thermal == 0) | (thermal >= torch.tensor([2, 4]).double() - 1e-12)).all()
    np.testing.assert_allclose(own.dual("demand"), library.dual("demand"), atol=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("window", [1, 2, 3])
def test_gradients_with_the_integers_fixed_match_finite_differences(solver, window):
    problem = commitment(solver=solver, penalty=20, discount=0.9)
    scenarios, targets = problem.sample(2, seed=1), 2 + 9 * torch.rand(2, 3, 1, dtype=torch.float64)

    def outputs(targets):
        path = ms.rollout(problem, targets, scenarios, window)
        return torch.cat([path.objective, path.cost.ravel(), path.states.ravel(), path.value("thermal").ravel()])

    assert torch.autograd.gradcheck(outputs, targets.requires_grad_(), eps=1e-5, atol=1e-6, fast_mode=True)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("mode", "slope"), [("fixed", 2), ("relaxed", 2 + 500 / 100)])
def test_only_relaxed_gradients_see_a_share_of_the_set_up_cost(solver, mode, slope):
    stage = ms.Stage()
    stock, on = stage.state("stock", lower=0), stage.variable("on", lower=0, upper=1, integer=True)
    stage.add([stock.outgoing >= stock.incoming, stock.outgoing <= stock.incoming + 100 * on])
    stage.minimize(2 * (stock.outgoing - stock.incoming) + 500 * on)
    targets = torch.full((1, 1, 1), 40.0, dtype=torch.float64, requires_grad=True)
    problem = ms.Problem([stage], [0], penalty=50, solver=solver, integer_gradients=mode)
    cost = ms.rollout(problem, targets, np.zeros((1, 1, 0))).cost.sum()
    cost.backward()
    assert (cost.item(), targets.grad.item()) == pytest.approx((580, slope))


@pytest.mark.parametrize("solver", SOLVERS)
def test_conditions_on_uncertainties_alone_are_exact(solver):
    stage = ms.Stage()
    heat, fan = stage.uncertainty("heat"), stage.variable("fan", lower=0)
    stage.add(
        [rb.implies(heat > 30, fan >= heat / 10), rb.implies(heat == 5, fan >= 1), (fan >= 0.5) | (heat <= np.inf)]
    )
    stage.minimize(fan)
    heats = np.array([30, np.nextafter(30, 31), 5, 5 + 1e-12])[:, None, None]
    np.testing.assert_allclose(ms.myopic(ms.Problem([stage], solver=solver), heats), [0, 3, 1, 0], atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_counting_rules_maxima_uncertain_coefficients_and_soft_constraints(solver):
    stage = ms.Stage()
    x, w = stage.variable("x", 4, lower=0, upper=5), stage.uncertainty("w")
    stage.feature("forecast")
    stage.add(rb.at_most(2, x >= 1))
    stage.add((abs(x[3] - 2) <= 0.5) | (w * x[2] <= 1))
    stage.add(x.sum() >= 30, name="quota", soft=1)
    stage.maximize(x @ [0, 1, 2, 3])
    path = ms.rollout(ms.Problem([stage], solver=solver), np.zeros((2, 1, 0)), [[[0.1, 9]], [[2.0, 9]]])
    below = path.value("x")[0, 0, 0].item()
    assert 1 - 1e-6 < below < 1  # "Not at least 1" is strict.
    np.testing.assert_allclose(path.value("x")[:, 0], [[below, below, 5, 5], [below, 5, 0.5, 5]], atol=1e-9)
    np.testing.assert_allclose(path.breach("quota")[:, 0], 30 - path.value("x").sum((1, 2)))


def test_a_measured_state_far_outside_its_bounds_cuts_nothing_off():
    stage = ms.Stage()
    stock, sold = stage.state("stock", lower=0, upper=10), stage.variable("sold", lower=0)
    stage.add([stock.outgoing == stock.incoming - sold, (sold == 0) | (sold >= 3)])
    stage.maximize(sold)
    costs = ms.myopic(ms.Problem([stage], [1]), np.zeros((3, 1, 0)), initial_state=[[1], [5], [1e6]])
    np.testing.assert_allclose(costs, [0, -5, -1e6], atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("upper", [10, 9e4, 1e9])
def test_a_loose_bound_does_not_let_a_little_pass_for_nothing(solver, upper):
    stage = ms.Stage()
    x = stage.variable("x", lower=0.001, upper=upper)
    stage.add((x == 0) | (x >= 2))
    stage.minimize(x)
    assert ms.myopic(ms.Problem([stage], solver=solver), np.zeros((1, 1, 0))).item() == pytest.approx(2)


def test_a_search_too_long_for_the_kernel_goes_to_highs():
    """No even sum is odd, which bounds alone take thousands of nodes to show."""
    stage = ms.Stage()
    x, rest = stage.variable("x", 20, lower=0, upper=1, integer=True), stage.variable("rest", lower=0)
    stage.add(2 * x.sum() + rest == 21)
    stage.minimize(rest)
    assert ms.myopic(ms.Problem([stage]), np.zeros((2, 1, 0))).tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(10))
def test_general_integers_match_enumeration(seed):
    rng, stage = np.random.default_rng(seed), ms.Stage()
    x, w = stage.variable("x", 4, lower=-2.5, upper=3, integer=True), stage.uncertainty("w", 7)
    matrix = rng.integers(-5, 6, (3, 4))
    stage.add(matrix @ x <= w[:3])
    stage.minimize(w[3:] @ x)
    scenarios, points = rng.normal(size=(30, 1, 7)) * 4, np.array(list(itertools.product(range(-2, 4), repeat=4)))
    allowed = (points @ matrix.T <= scenarios[:, :, :3]).all(2)
    expected = np.fmin.reduce(np.where(allowed, scenarios[:, 0, 3:] @ points.T, np.nan), axis=1)
    path = ms.rollout(ms.Problem([stage]), np.zeros((30, 1, 0)), scenarios, on_failure="skip")
    np.testing.assert_allclose(path.objective, expected, atol=1e-9)


def test_a_batch_equals_its_samples_and_a_copy_equals_the_original():
    problem = commitment()
    scenarios, targets = problem.sample(3, seed=0), 9 * torch.rand(3, 3, 1, dtype=torch.float64)
    whole = ms.rollout(problem, targets, scenarios).states
    for b, other in enumerate([problem, copy.deepcopy(problem), pickle.loads(pickle.dumps(problem))]):
        assert torch.equal(ms.rollout(other, targets[b : b + 1], scenarios[b : b + 1]).states[0], whole[b])
    assert ms.rollout(problem, targets[:0], scenarios[:0]).states.shape == (0, 4, 1)


def test_a_long_horizon_is_calibrated_and_controlled():
    problem = commitment(60)
    assert 30 <= problem.penalty.item() <= 100  # Water is worth the deficit that it averts.
    policy, scenario = ms.TargetPolicy(problem), problem.sample(1, seed=0)
    first, second = ms.Controller(problem, policy), ms.Controller(problem, policy)
    assert set(first.step(scenario[0, 0])) == {"volume", "hydro", "spill", "deficit", "thermal"}
    second.load_state_dict(first.state_dict())
    second.step(scenario[0, 1])
    np.testing.assert_array_equal(second.state, ms.evaluate(problem, policy, scenario).states[0, 2])


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_conflict_names_the_rule(solver, tmp_path):
    stage = ms.Stage()
    x, other, demand = stage.variable("x", lower=0, upper=9), stage.variable("other", lower=0), stage.uncertainty("w")
    stage.add(x == demand, name="demand")
    stage.add((x == 0) | (x >= 2), name="minimum")
    stage.add((other <= 1) | (other == 4), name="innocent")
    with pytest.raises(rb.InfeasibleError, match=r'(?s)scenario 1.*"demand".*"minimum"') as caught:
        ms.myopic(ms.Problem([stage], solver=solver), [[[3.0]], [[1.0]]])
    assert "innocent" not in str(caught.value) and "waived" not in str(caught.value)
    caught.value.subproblem.write(tmp_path / "failed.lp")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(tmp_path / "failed.lp"))
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda s: s.minimize(s["free"] ** 2), {}, "must be linear.*the cost"),
        (lambda s: s.add(rb.exp(s["free"]) <= 2, "growth"), {}, 'must be linear.*"growth"'),
        (lambda s: s.add((s["n"] ** 2 <= 2) | (s["n"] >= 3), "bent"), {}, 'must be linear.*"bent"'),
        (lambda s: None, {"penalty_l2": 1}, "penalty_l2"),
        (lambda s: None, {"solver": "ipopt"}, '"highs"'),
        (lambda s: None, {"integer_gradients": "rounded"}, "'fixed' or 'relaxed'"),
    ],
)
def test_what_cannot_be_solved_is_refused_when_the_problem_is_built(change, options, message):
    stage = ms.Stage()
    stage.state("stock")
    stage.variable("n", lower=0, upper=5, integer=True)
    stage.variable("free", lower=0)
    change(stage)
    with pytest.raises(rb.ModelError, match=message):
        ms.Problem([stage], [0], **options)


def ordering(rule):
    """Stock costs 0.1 a unit, and nothing bounds an order."""
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0), stage.uncertainty("demand")
    order = stage.variable("order", lower=0)
    stage.add(stock.outgoing == stock.incoming + order - demand)
    stage.add(rule(order, stock, demand), name="lots")
    stage.minimize(order + 0.1 * stock.outgoing)
    return stage


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("unit", [1.0, 1e7])
@pytest.mark.parametrize(
    ("rule", "surplus"),
    [
        (lambda order, stock, unit: (order == 0) | (order >= 7 * unit), 3 + 1),
        (lambda order, stock, unit: (stock.incoming <= 0) | (stock.incoming >= 8 * unit), 0),
    ],
)
def test_a_rule_needs_no_bound(solver, unit, rule, surplus):
    stage, demands = ordering(lambda order, stock, demand: rule(order, stock, unit)), np.array([[[4.0], [2], [1e5]]])
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[[4.0 * unit]]] * 3), penalty=1, solver=solver)
    assert ms.perfect_foresight(problem, unit * demands) / unit - demands.sum() == pytest.approx(
        [0.1 * surplus], abs=1e-4
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_only_the_rules_may_bound_a_stage(solver):
    def best(rule):
        stage = ms.Stage()
        stage.state("s", lower=0, upper=1)
        x, y = stage.variable("x", lower=0), stage.variable("y", lower=0, upper=1)
        stage.add(rule(x, y))
        stage.minimize(-x)
        problem = ms.Problem([stage], [0], penalty=1, solver=solver)
        return -ms.perfect_foresight(problem, np.zeros((1, 1, 0))).item()

    assert best(lambda x, y: (x - y <= 1) | (x + y <= 3)) == pytest.approx(3)
    with pytest.raises(rb.SolverError, match="unbounded"):
        best(lambda x, y: (x == 0) | (x >= 7))


@pytest.mark.parametrize("gradients", ["fixed", "relaxed"])
def test_a_rule_without_a_bound_trains_but_gets_no_cuts(gradients):
    stage = ordering(lambda order, stock, demand: (order == 0) | (order >= 7))
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[[3], [9]]] * 3), integer_gradients=gradients)
    policy = ms.TargetPolicy(problem)
    ms.train(problem, policy, num_batches=3, seed=0)
    orders = ms.rollout(problem, policy, np.full((1, 3, 1), 3.0)).value("order").detach().numpy()
    assert ((orders == 0) | (orders >= 7 - 1e-9)).all()
    with pytest.raises(rb.ModelError, match="cuts need"):
        ms.lower_bound(problem)
