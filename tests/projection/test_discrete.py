"""The route for tightly coupled models, against enumeration, SciPy's solvers, the search, and the outside cases."""

import itertools

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linear_sum_assignment, milp
from scipy.sparse.csgraph import bellman_ford

import rulebound as rb
from benchmarks import discrete_cases
from rulebound.projection import discrete, discrete_route, discrete_sample
from rulebound.projection.discrete_route import DiscreteRoute
from rulebound.projection.discrete_tools import Tools
from rulebound.projection.recovery import CheckedSearch
from rulebound.solvers.discrete import networks, whole
from rulebound.solvers.discrete.problem import Outcome
from tests.projection import casefiles, oracle

OPTIMAL, FEASIBLE, INFEASIBLE = rb.Status.OPTIMAL, rb.Status.FEASIBLE, rb.Status.INFEASIBLE


@pytest.fixture
def alone(monkeypatch):
    """Small models take the route too, and get no help from the search."""
    monkeypatch.setattr(discrete, "_is_tightly_coupled", lambda model: True)
    monkeypatch.setattr(discrete_route, "_beats_the_rest", lambda model, solver: True)
    monkeypatch.setattr(discrete_sample, "_BLOCK_WORK_BEFORE_SEARCH", 1e6)
    monkeypatch.setattr(discrete_sample, "_DEFAULT_BLOCK_WORK", 1e6)
    monkeypatch.setattr(Tools, "is_searchable", lambda self, solver: solver is None)
    monkeypatch.setattr(Tools, "is_provable", lambda self, solver: False)


def is_taken(result):
    return isinstance(result._projector.solver, DiscreteRoute)


def random_literals(rng):
    """Nested rules on thresholds and whole numbers alone, whose cost in each cell is a constant."""
    n = int(rng.integers(3, 6))
    eye, integer = np.eye(n), rng.random(n) < 0.3

    def formula(depth):
        if not depth or rng.random() < 0.3:
            a = eye[rng.integers(n)] if rng.random() < 0.8 else integer * rng.integers(-2, 3, n)
            return oracle.row(a * rng.choice([1, -3]), rng.choice(["<=", ">=", "=="]), rng.integers(-3, 4) / 2)
        parts = [formula(depth - 1) for _ in range(rng.integers(2, 4))]
        return "count", int(rng.choice([1, 1, 1, 2])), parts

    upper = np.where(integer, 1.0, rng.choice([2, np.inf], n))
    formulas = [("count", 1, [formula(1), formula(1)]) for _ in range(3)]
    return oracle.Problem(np.full(n, -1.0), upper, formulas, rng.uniform(0.3, 3, n), integer)


def check_against_enumeration(make, norm, seed, is_exact):
    rng = np.random.default_rng(seed)
    problem = make(rng)
    if problem.count_pieces() > 300:
        return
    points = oracle.random_points(rng, problem.n, 2)
    result, least = rb.project(problem.model(), points, norm=norm), problem.distances(points, norm)
    assert ((result.status == INFEASIBLE) == (least == np.inf)).all(), seed
    for y, status, distance, bound, truth in zip(
        result.y, result.status, result.distance, result.bound, least, strict=True
    ):
        if truth < np.inf:
            assert status == OPTIMAL or (status == FEASIBLE and not is_exact), seed
            assert problem.breach(y) < 1e-9 and bound <= truth * (1 + 1e-6) + 1e-8, seed
            assert status == FEASIBLE or distance == pytest.approx(truth, 1e-6, 1e-8), seed


@pytest.mark.parametrize(
    ("make", "norm", "is_exact", "has_tree"),
    [
        (random_literals, "l2", True, True),
        (random_literals, "l2", True, False),
        (oracle.random_problem, "l1", True, True),
        (oracle.random_problem, "l1", True, False),
        (oracle.random_problem, "l2", False, True),
        (oracle.random_fleet, "l2", False, True),
        (oracle.random_modes, "l2", False, True),
    ],
)
def test_random_models_agree_with_enumeration(alone, monkeypatch, make, norm, is_exact, has_tree, seeds=range(15)):
    monkeypatch.setattr(whole, "_MOST_DENSE_ROWS", 1000 * has_tree)
    for seed in seeds:
        check_against_enumeration(make, norm, seed, is_exact)


def matching(size, is_perfect=True):
    model = rb.DisjunctiveModel(size * size, integer=True)
    model.set_bounds(lower=0)
    y = model.outputs.reshape(size, size)
    model.add([y.sum(axis) == 1 if is_perfect else y.sum(axis) <= 1 for axis in (0, 1)])
    return model


@pytest.mark.parametrize("is_perfect", [True, False])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_matchings_are_those_of_the_hungarian_method(is_perfect, scale):
    x = (0.5 + scale * np.random.default_rng(0).normal(-1, 1, (5, 12, 12))).astype(np.float32)
    result = rb.project(matching(12, is_perfect), x.reshape(5, -1))
    assert is_taken(result) and (result.status == OPTIMAL).all() and result.y.dtype == np.float32
    for y, gains in zip(result.y, x.astype(float) - 0.5, strict=True):
        kept = gains if is_perfect else gains.clip(0)
        assert y @ gains.ravel() == pytest.approx(kept[linear_sum_assignment(kept, maximize=True)].sum(), 1e-12)


@pytest.mark.parametrize("mask", [-1e5, -1e9, -3e38, 1e9, 3e38])
@pytest.mark.parametrize("goal", ["l2", "l1", "cost"])
@pytest.mark.parametrize("kind", ["matching", "knapsack", "large knapsack"])
def test_a_mask_leaves_the_other_choices_optimal(monkeypatch, kind, goal, mask):
    rng, masked = np.random.default_rng(0), [0, 7, 14]
    if kind == "matching":
        a, most = np.r_[np.kron(np.eye(6), np.ones(6)), np.kron(np.ones(6), np.eye(6))], 1
    else:
        a, most = rng.uniform(0.1, 1, (3, 36)), 5
        monkeypatch.setattr(whole, "_MOST_QUICK_ROWS", 400 * (kind == "knapsack"))
    model, x = rb.DisjunctiveModel(36, integer=True), rng.random((3, 36)).astype(np.float32)
    model.set_bounds(0, 1)
    model.add(a @ model.outputs <= most)
    gains, ends = x - 0.5, np.array([[0] * 36, [1] * 36])
    x[:, masked] = mask
    if goal == "l1":  # Past a bound, a further step costs both choices the same.
        gains = x.clip(0, 1) - 0.5
    else:
        ends[:, masked] = mask > 0
    if goal == "cost":
        model.maximize(model.parameter("gain", 36) @ model.outputs)
    result = rb.solve(model, gain=x - 0.5) if goal == "cost" else rb.project(model, x, norm=goal)
    assert is_taken(result) and (result.status == OPTIMAL).all() and (result.y == result.y.clip(*ends)).all()
    for y, gain in zip(result.y, gains.astype(float), strict=True):
        rows, exact = LinearConstraint(a, ub=most), {"mip_rel_gap": 0}
        best = milp(-gain, constraints=rows, integrality=1, bounds=Bounds(*ends), options=exact)
        assert y @ gain == pytest.approx(-best.fun, 1e-7)


@pytest.mark.parametrize("most", [10, None])
def test_a_huge_penalty_that_is_not_paid_changes_nothing(most):
    rng, model = np.random.default_rng(1), rb.DisjunctiveModel(25 * 8)
    model.set_bounds(0, 10)
    y, is_open = model.outputs.reshape(25, 8), model.variable("is_open", 25, lower=0, upper=1, integer=True)
    short = model.variable("short", 8, lower=0, upper=most)
    cost = rng.uniform(5, 10, 25) @ is_open + (rng.uniform(0, 3, (25, 8)) * y).sum()
    model.add([y.sum(0) + short == rng.uniform(1, 8, 8), y.sum(1) <= 11 * is_open])
    model.minimize(cost + model.parameter("penalty") * short.sum())
    result = rb.solve(model, penalty=10.0 ** np.arange(3, 17))
    assert is_taken(result) and (result.status == OPTIMAL).all()
    np.testing.assert_allclose([result.objective, result.bound], 31.398812986, 1e-9)


def test_paths_follow_their_parameters_and_an_objective():
    rng, nodes = np.random.default_rng(0), 30
    tails, heads = np.nonzero(np.triu(rng.random((nodes, nodes)) < 0.25, 1))
    model = rb.DisjunctiveModel(len(tails), integer=True)
    model.set_bounds(0, 1)
    model.add(model.outputs <= model.parameter("is_open", len(tails)))
    model.add((np.eye(nodes)[tails] - np.eye(nodes)[heads]).T @ model.outputs == model.parameter("supply", nodes))
    model.maximize(3 - model.parameter("cost", len(tails)) @ model.outputs)
    costs, is_open = rng.normal(size=(12, len(tails))), rng.random((12, len(tails))) < 0.7
    starts, ends = rng.integers(0, 12, 12), rng.integers(14, nodes, 12)
    result = rb.solve(model, cost=costs, is_open=is_open * 1.0, supply=np.eye(nodes)[starts] - np.eye(nodes)[ends])
    graphs = [
        sparse.csr_array((c[o], (tails[o], heads[o])), (nodes, nodes)) for c, o in zip(costs, is_open, strict=True)
    ]
    lengths = np.array([bellman_ford(graph, indices=a)[b] for graph, a, b in zip(graphs, starts, ends, strict=True)])
    assert is_taken(result) and set(result.status) == {OPTIMAL, INFEASIBLE}
    np.testing.assert_allclose(result.objective, np.where(lengths < np.inf, 3 - lengths, np.nan))
    np.testing.assert_allclose(result.bound, 3 - lengths)


def hierarchy(parents, form):
    model = rb.DisjunctiveModel(len(parents))
    model.set_bounds(0, 1)
    y = model.outputs
    if form == "binaries":
        on = model.variable("on", len(parents), lower=0, upper=1, integer=True)
        model.add([y >= 0.51 * on, y <= 0.49 + 0.51 * on, on[1:] <= on[parents[1:]]])
    elif form == "rules":
        model.add([(own <= 0.49) | (own >= 0.51) for own in y])
        model.add([(y[i] <= 0.49) | (y[parents[i]] >= 0.51) for i in range(1, len(parents))])
    else:
        model.add([rb.implies(y[i] > 0.5, y[parents[i]] > 0.5) for i in range(1, len(parents))])
    return model


@pytest.mark.parametrize("form", ["rules", "binaries", "strict"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_label_trees_match_dynamic_programming(form, dtype):
    rng = np.random.default_rng(0)
    parents, x = (rng.random(80) * np.arange(80)).astype(int), rng.uniform(-0.1, 1.1, (3, 80)).astype(dtype)
    model, half = hierarchy(parents, form), 0.01 * (form != "strict")
    off, on = ((x.astype(float).clip(*ends) - x) ** 2 for ends in ((0, 0.5 - half), (0.5 + half, 1)))
    for i in range(79, 0, -1):
        on[:, parents[i]] += np.minimum(on[:, i], off[:, i])
        off[:, parents[i]] += off[:, i]
    result = rb.project(model, x)
    assert (
        result._projector.solver.tools.solver_for(np.zeros(0), False)._whole.is_network
        and (result.status == OPTIMAL).all()
    )
    np.testing.assert_allclose(result.distance**2, np.minimum(on, off)[:, 0], 1e-5)
    is_on = result.y.astype(float) > 0.5
    assert (is_on <= is_on[:, parents]).all() and (np.abs(result.y.astype(float) - 0.5) >= half - 1e-16).all()
    if form == "strict":
        barely = np.where(is_on, np.nextafter(dtype(0.5), dtype(1)), dtype(0.1))
        np.testing.assert_array_equal(rb.project(model, barely).y, barely)


def test_more_kinds_match_highs():
    rng = np.random.default_rng(1)
    for case in (
        discrete_cases.colouring(rng, 20, 3, 5, 2),
        discrete_cases.facility_location(rng, 5, 12, 2),
        discrete_cases.job_shop(rng, 7, 3, 1),
        discrete_cases.binary_case(rng.uniform(0.5, 1, (2, 30)), rng.integers(1, 50, (3, 30)), -np.inf, 250),
    ):
        result = rb.project(case.model(), case.inputs, norm=case.norm)
        assert is_taken(result) and (result.status == OPTIMAL).all()
        np.testing.assert_allclose(result.distance, [discrete_cases.by_highs(case, y)[0] for y in case.inputs], 1e-6)


@pytest.mark.parametrize(
    "name", ["assignment", "path", "cover", "label_rules", "commitment_small_rules", "commitment_small_binary"]
)
def test_field_cases(cases, name):
    case = discrete_cases.load(cases / "projection" / "field" / "discrete" / f"{name}.npz")
    model, keywords, is_exact = case.model(), case.keywords(slice(None)), "commitment" not in name
    result = rb.project(model, case.inputs, **keywords)
    assert (result.status <= (OPTIMAL if is_exact else FEASIBLE)).all()
    np.testing.assert_allclose(result.distance, case.distance, 1e-7 if is_exact else 0.01)
    assert (result.bound <= case.distance * (1 + 1e-7)).all() and (result.bound > 0.97 * case.distance).all()
    np.testing.assert_array_equal(rb.project(model, case.inputs[1], **case.keywords(1)).y, result.y[1])
    untrained = np.random.default_rng(0).normal(0, 0.1, case.inputs[:1].shape).astype(np.float32)
    assert rb.project(model, untrained, **case.keywords(slice(1))).status <= FEASIBLE
    again = rb.project(model, result.y, **keywords)
    assert (again.status == OPTIMAL).all() and (again.distance < 1e-11).all()
    if name == "cover":
        for limit in ({"max_nodes": 3}, {"max_gap": 0.02}):
            rough = rb.project(model, case.inputs, **limit)
            assert FEASIBLE in rough.status and (rough.bound <= case.distance * (1 + 1e-9)).all()
        assert (rough.bound >= 0.98 * rough.distance).all()


def fleet(units=4, hours=8):
    """Units with a least output, a ramp limit and a least time on, under demands and a cap with a moving weight."""
    model = rb.DisjunctiveModel(units * hours, scale=np.linspace(0.5, 2, units * hours))
    y = model.outputs.reshape(units, hours)
    model.set_bounds(0, 1)
    model.add(
        [
            y.sum(0) == model.parameter("demand", hours),
            y[0] <= model.parameter("cap"),
            abs(y[:, 1:] - y[:, :-1]) <= 0.45,
        ]
    )
    model.add(y[1, 0] + model.parameter("weight") * y[1, 1] <= 0.9)
    model.add([(own <= 0) | (own >= 0.2) for own in model.outputs])
    model.add([(a >= 0.2) | (b <= 0) | (c >= 0.2) for row in y for a, b, c in zip(row, row[1:], row[2:], strict=False)])
    return model


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_gradients_match_finite_differences(alone, norm):
    rng, model = np.random.default_rng(0), fleet(3, 4)
    values = rng.uniform(0, 1, 12), rng.uniform(1.2, 1.5, 4), np.array(0.55), np.array(1.1)
    inputs = [torch.tensor(value, requires_grad=True) for value in values]

    def project(x, demand, cap, weight):
        result = rb.project(model, x, demand=demand, cap=cap, weight=weight, norm=norm)
        assert is_taken(result)
        return result.y

    assert torch.autograd.gradcheck(project, inputs, atol=1e-6, fast_mode=True)


def test_samples_fail_one_by_one(alone):
    demand = np.array([[1.5] * 8, [4.5] * 8, [0.1] * 8, [1.5] * 8])
    x = np.full((4, 32), 0.3)
    x[3, 5] = np.nan
    result = rb.project(fleet(), x, demand=demand, cap=0.5, weight=1.0)
    assert result.status[0] <= FEASIBLE and result.status[1:].tolist() == [
        INFEASIBLE,
        INFEASIBLE,
        rb.Status.INVALID_INPUT,
    ]
    assert np.isnan(result.y[1:]).all()


def test_a_fleet_with_no_schedule_is_refuted_without_a_long_search(monkeypatch):
    monkeypatch.setattr(discrete_sample.Pursuit, "_search", None)
    result = rb.project(fleet(6, 12), np.full(72, 0.3), demand=np.r_[np.ones(11), 0.1], cap=0.5, weight=1.0)
    assert is_taken(result) and result.status == INFEASIBLE


def test_a_model_that_misses_only_by_its_datas_rounding_is_solved():
    model = rb.DisjunctiveModel(144, integer=True)
    model.set_bounds(0, 1)
    y, share = model.outputs.reshape(12, 12), model.parameter("share", 12)
    model.add([y.sum(0) == 1, 0.1 * y.sum(1) == share])
    shares = np.array([[0.1] * 12, [0.101] * 12], np.float32)
    assert rb.project(model, np.zeros((2, 144), np.float32), share=shares).status.tolist() == [OPTIMAL, INFEASIBLE]


@pytest.mark.parametrize("units", [30, 300])
def test_binaries_and_rules_come_to_the_same(units):
    rng, results = np.random.default_rng(0), []
    least, x = rng.uniform(0.2, 0.6, units), rng.random((2, units))
    for has_binaries in (False, True):
        model = rb.DisjunctiveModel(units)
        model.set_bounds(0, 1)
        y = model.outputs
        model.add(y.sum() == 0.3 * units)
        if has_binaries:
            on = model.variable("on", units, lower=0, upper=1, integer=True)
            model.add([y <= on, y >= least * on])
        else:
            model.add([(own <= 0) | (own >= limit) for own, limit in zip(y, least, strict=True)])
        results.append(rb.project(model, x))
    rules, binaries = results
    assert is_taken(binaries) and not is_taken(rules) and (rules.status == OPTIMAL).all()
    np.testing.assert_allclose(binaries.distance, rules.distance, 1e-6 if units == 30 else 1e-3)
    assert (binaries.bound <= rules.distance * (1 + 1e-9)).all() and (binaries.bound > 0.99 * rules.distance).all()


def test_a_limit_that_leaves_no_time_still_gives_a_first_point():
    rng = np.random.default_rng(0)
    for case in (discrete_cases.colouring(rng, 100, 6, 8, 2), discrete_cases.facility_location(rng, 20, 60, 2)):
        result = rb.project(case.model(), case.inputs, max_seconds=1e-3)
        activity = result.y @ case.a.T
        assert (result.status == FEASIBLE).all() and (result.bound < result.distance).all()
        assert ((case.row_lower <= activity) & (activity <= case.row_upper)).all()


@pytest.mark.parametrize(("spent", "status"), [(0, OPTIMAL), (90, rb.Status.UNKNOWN)])
def test_the_general_route_starts_only_if_it_can_end_in_time(alone, monkeypatch, spent, status):
    def find_nothing(self, samples, budget):
        budget.start -= spent
        return Outcome()

    monkeypatch.setattr(whole, "_MOST_QUICK_ROWS", 0)
    monkeypatch.setattr(whole.WholeSolver, "solve", find_nothing)
    model, keywords = (
        random_commitment(np.random.default_rng(0), True),
        {"demand": np.full(4, 0.8), "before": np.zeros(3)},
    )
    assert rb.project(model, np.zeros(12), norm="l1", max_seconds=100, **keywords).status == status


def test_the_search_keeps_the_models_that_it_is_quick_on(cases):
    for path in (cases / "projection").glob("*/*.json"):
        model = casefiles.build(casefiles.load(path))
        for norm in ("l2", "l1"):
            assert type(model.projector(rb.Options(norm=norm)).solver) is CheckedSearch, path.name


def test_a_broken_solver_is_caught(monkeypatch):
    def wrong(self, cost, lower, upper):
        return np.ones_like(cost), np.ones(len(cost), bool)

    monkeypatch.setattr(networks.NetworkForm, "solve", wrong)
    x = np.random.default_rng(0).random((6, 6))
    best = max(itertools.permutations(range(6)), key=lambda order: x[range(6), order].sum())
    np.testing.assert_array_equal(rb.project(matching(6), x.ravel()).y.reshape(6, 6), np.eye(6)[list(best)])


def random_commitment(rng, has_binaries, units=3, hours=4):
    """The same model for the same seed, with ramps, least times on, a reserve, and a start that varies."""
    most = rng.choice([0.5, 1.0, 1.3], units)
    least, ramp = most * rng.uniform(0.2, 0.6, units), most * rng.uniform(0.3, 1.1, units)
    model = rb.DisjunctiveModel(units * hours)
    model.set_bounds(0, most.repeat(hours))
    y, before = model.outputs.reshape(units, hours), model.parameter("before", units)
    model.add([y.sum(0) == model.parameter("demand", hours), abs(y[:, 0] - before) <= ramp])
    model.add(abs(y[:, 1:] - y[:, :-1]) <= ramp[:, None])
    if has_binaries:
        u = model.variable("u", (units, hours), lower=0, upper=1, integer=True)
        model.add([y <= most[:, None] * u, y >= least[:, None] * u, u[:, 1:-1] - u[:, :-2] <= u[:, 2:]])
        model.add([u[:, -1].sum() >= 2, *(rb.implies(before[i] > 0.1, u[i, 0] >= 1) for i in range(units))])
        return model
    for i, p in enumerate(y):
        on = [own >= least[i] for own in p]
        model.add([(p[t] <= 0) | on[t] for t in range(hours)] + [rb.implies(before[i] > 0.1, on[0])])
        model.add([on[t - 1] | (p[t] <= 0) | on[t + 1] for t in range(1, hours - 1)])
    model.add(rb.at_least(2, y[:, -1] >= least))
    return model


@pytest.mark.parametrize("has_binaries", [False, True])
def test_blocks_bracket_the_searchs_optimum(request, has_binaries, seeds=range(6)):
    rng = np.random.default_rng(seeds[0])
    x, before = rng.uniform(-0.2, 1.2, (4, 12)), rng.choice([0, 0.3], (4, 3))
    keywords = {"demand": rng.uniform(0.6, 1.2, (4, 4)), "before": before}
    exact = [rb.project(random_commitment(np.random.default_rng(seed), False), x, **keywords) for seed in seeds]
    request.getfixturevalue("alone")
    for name in ("_BLOCK_WORK_BEFORE_SEARCH", "_DEFAULT_BLOCK_WORK"):
        request.getfixturevalue("monkeypatch").setattr(discrete_sample, name, 1e7)
    for seed, truth in zip(seeds, exact, strict=True):
        result, has_point = (
            rb.project(random_commitment(np.random.default_rng(seed), has_binaries), x, **keywords),
            truth.status == OPTIMAL,
        )
        assert is_taken(result) and not is_taken(truth) and ((result.status == INFEASIBLE) == ~has_point).all(), seed
        assert (result.bound <= truth.distance * (1 + 1e-8))[has_point].all(), seed
        assert (result.distance >= truth.distance * (1 - 1e-8))[has_point].all(), seed
        assert (result.distance <= truth.distance * 1.1)[has_point].all(), seed
