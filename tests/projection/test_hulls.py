"""The hulls against known points, the lifted problem written in CVXPY, and finite differences."""

import dataclasses

import cvxpy as cp
import numpy as np
import pytest

import rulebound as rb
from rulebound.projection.hulls import direct
from tests.projection import casefiles, oracle
from tests.projection.test_gradients import check

REGULARISERS = {
    "y_regularization": 0.02,
    "ycopy_regularization": 0.05,
    "gamma_regularization": 0.01,
    "anchor_regularization": 0.03,
}


def options(formulation):
    return {"formulation": formulation} | ({"num_dnf_rules": 2} if formulation == "partial_dnf" else {})


def is_rule(formula):
    return formula[0] == "count" and (formula[1] < len(formula[2]) or any(map(is_rule, formula[2])))


def random_hull_problem(seed, *, bounded=False, generic=False):
    rng = np.random.default_rng(seed)
    while True:
        problem = oracle.random_problem(rng, generic=generic)
        problem.integer[:] = False
        if bounded or seed % 2:
            problem.lower[:], problem.upper[:] = -2, 1.5
        if sum(map(is_rule, problem.formulas)) >= 2 and len(oracle.disjuncts(oracle.all_of(problem.formulas))) < 40:
            return problem, rng


def lifted(problem, x, formulation, norm="l2", anchor=None, **weights):
    """The optimal point and value, or None. Written from the definition, in the outputs' scaled units."""
    rules = [formula for formula in problem.formulas if is_rule(formula)]
    always = [formula for formula in problem.formulas if not is_rule(formula)]
    together = {"cnf": 1, "partial_dnf": 2, "dnf": len(rules)}[formulation]
    scale, u, t = problem.scale, cp.Variable(problem.n), cp.Variable(problem.n)
    objective = cp.sum(t) if norm == "l1" else cp.sum_squares(u - x / scale)
    objective += weights.get("y_regularization", 0) * cp.sum_squares(u)
    constraints = []
    for block in [rules[:together], *([rule] for rule in rules[together:])]:
        pieces = dataclasses.replace(problem, formulas=always + block).pieces()
        pieces = [piece for piece in pieces if problem._l1(*piece, x) < np.inf]
        if not pieces:
            return None
        v, gamma = cp.Variable((len(pieces), problem.n)), cp.Variable(len(pieces), nonneg=True)
        constraints += [cp.sum(v, 0) == u, cp.sum(gamma) == 1]
        if norm == "l1":
            constraints.append(t >= cp.sum(cp.abs(v - cp.outer(gamma, x / scale)), 0))
        for k, (a, low, high) in enumerate(pieces):
            rows, sides = (
                np.vstack([a, -a, np.eye(problem.n), -np.eye(problem.n)]),
                np.r_[high, -low, problem.upper, -problem.lower],
            )
            if np.isfinite(sides).any():
                constraints.append((rows * scale)[np.isfinite(sides)] @ v[k] <= sides[np.isfinite(sides)] * gamma[k])
        if weights:
            middle = cp.outer(gamma, ((problem.lower + problem.upper) / 2 if anchor is None else anchor) / scale)
            objective += weights.get("ycopy_regularization", 0) * cp.sum_squares(v)
            objective += weights.get("gamma_regularization", 0) * cp.sum_squares(gamma)
            objective += weights.get("anchor_regularization", 0) * cp.sum_squares(v - middle)
    program = cp.Problem(cp.Minimize(objective), constraints)
    program.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return None if "infeasible" in program.status else (u.value * scale, program.value)


@pytest.fixture(params=[direct.MAX_DIMENSION, 0], ids=["facets", "lifted"])
def either_method(request, monkeypatch):
    monkeypatch.setattr(direct, "MAX_DIMENSION", request.param)


@pytest.mark.parametrize("name", ["two_splits", "five_rules", "ten_rules", "slanted"])
def test_known_points(cases, name, either_method):
    case = casefiles.load(cases / "projection" / "bench" / f"{name}.json")
    for formulation, points in case["hull"].items():
        np.testing.assert_allclose(
            rb.project(casefiles.build(case), case["inputs"], **options(formulation)).y, points, atol=1e-7
        )


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(
    "weights", [{}, REGULARISERS, *({name: 0.1} for name in REGULARISERS)], ids=lambda w: "+".join(w)
)
def test_random_models_match_cvxpy(weights, seeds=None):
    for seed in seeds or range(6 if len(weights) == 1 else 30):
        problem, rng = random_hull_problem(seed, bounded=bool(weights))
        x, formulation = rng.normal(size=problem.n) * 2, ("cnf", "partial_dnf", "dnf")[seed % 3]
        result, expected = (
            rb.project(problem.model(), x, **options(formulation), **weights),
            lifted(problem, x, formulation, **weights),
        )
        assert result.status == (rb.Status.OPTIMAL if expected else rb.Status.INFEASIBLE), seed
        if expected:
            np.testing.assert_allclose(result.y, expected[0], atol=1e-5, err_msg=str(seed))


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_l1_hulls_match_cvxpy(seeds=range(24)):
    for seed in seeds:
        problem, rng = random_hull_problem(seed, bounded=True, generic=True)
        x, formulation = rng.normal(size=problem.n) * 2, ("cnf", "partial_dnf")[seed % 2]
        result, expected = (
            rb.project(problem.model(), x, norm="l1", **options(formulation)),
            lifted(problem, x, formulation, "l1"),
        )
        assert result.status == (rb.Status.OPTIMAL if expected else rb.Status.INFEASIBLE), seed
        if expected:
            np.testing.assert_allclose(result.y, expected[0], atol=1e-5, err_msg=str(seed))


@pytest.mark.parametrize("count", [{}, {"num_dnf_rules": -1}], ids=str)
def test_a_partial_dnf_expands_all_rules_by_default(count):
    rules = [[([1, 0], 0.2), ([0, 1], 0.2)], [([-1, 0], -0.8), ([0, -1], -0.8)], [([1, 0], 0.1), ([-1, 0], -0.9)]]
    formulas = [("count", 1, [oracle.row(np.array(a, float), "<=", b) for a, b in rule]) for rule in rules]
    problem = oracle.Problem(np.zeros(2), np.ones(2), formulas, np.ones(2), np.zeros(2, bool))
    x, model = np.array([0.05, 0.0]), problem.model()
    expected = lifted(problem, x, "dnf")[0]
    assert np.abs(expected - lifted(problem, x, "cnf")[0]).max() > 0.01
    np.testing.assert_allclose(rb.project(model, x, formulation="partial_dnf", **count).y, expected, atol=1e-6)
    assert rb.formulation_summary(model, formulation="partial_dnf", **count).combinations == 8
    assert model.violation(rb.project(model, x, formulation="partial_dnf", norm="l1", **count).y) == 0


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_an_open_box_has_an_anchor():
    rules = [[([1, 1, 0], -1), ([-1, 0, -1], -2)], [([0, 1, -1], -1), ([0, -1, 1], -1.5)]]
    formulas = [("count", 1, [oracle.row(np.array(a, float), "<=", b) for a, b in rule]) for rule in rules]
    lower, upper = np.array([[-2, -np.inf, -np.inf], [np.inf, 1.5, np.inf]])
    problem, x = oracle.Problem(lower, upper, formulas, np.array([2, 0.5, 3]), np.zeros(3, bool)), np.array([1, -1, 2])
    expected = lifted(problem, x, "cnf", anchor=np.array([0, 1, 0]), anchor_regularization=0.3)[0]
    result = rb.project(problem.model(), x, formulation="cnf", anchor_regularization=0.3)
    np.testing.assert_allclose(result.y, expected, atol=1e-5)
    assert np.abs(expected - x).max() > 0.1


def test_l1_dnf_obeys_the_rules_in_a_tie():
    model = rb.DisjunctiveModel(2)
    model.set_bounds(0, 1)
    model.add([model.outputs.sum() >= 0.8, *((x <= 0.25) | (x >= 0.75) for x in model.outputs)])
    for formulation in ("exact", "dnf", "partial_dnf"):
        result = rb.project(model, [[0.5, 0.5], [0.1, 0.1]], norm="l1", **options(formulation))
        np.testing.assert_allclose(result.distance, [0.5, 0.65])
        assert model.violation(result.y).max() < 1e-12


def test_tighter_formulations_are_farther(either_method, seeds=range(40)):
    for seed in seeds:
        problem, rng = random_hull_problem(seed)
        model, x = problem.model(), oracle.random_points(rng, problem.n, 9)
        results = [rb.project(model, x, **options(name)) for name in ("cnf", "partial_dnf", "dnf", "exact")]
        assert all(np.isin(result.status, [rb.Status.OPTIMAL, rb.Status.INFEASIBLE]).all() for result in results), seed
        assert (np.diff([np.nan_to_num(result.distance, nan=1e9) for result in results], axis=0) > -1e-6).all(), seed


@pytest.mark.parametrize("extra", [{}, REGULARISERS, {"norm": "l1"}], ids=["plain", "regularised", "l1"])
def test_gradients_match_differences(extra, either_method, seeds=range(14)):
    for seed in seeds:
        problem, rng = random_hull_problem(seed, bounded=bool(extra), generic=True)
        model, x = problem.model(), rng.normal(size=(2, problem.n)) * 2
        chosen = options(("cnf", "partial_dnf", "dnf")[seed % 3]) | extra
        if rb.project(model, x[0], **chosen).status == rb.Status.OPTIMAL:
            check(rb.DisjunctiveProjectionLayer(model, **chosen), x, 1e-4)


@pytest.mark.parametrize("extra", [{}, REGULARISERS, {"norm": "l1"}], ids=["plain", "regularised", "l1"])
@pytest.mark.parametrize("formulation", ["cnf", "dnf"])
def test_parameters_act_as_constants_and_have_gradients(formulation, extra, count=6):
    def build(p):
        model = rb.DisjunctiveModel(3, scale=[1, 2, 0.5])
        model.set_bounds(0, 1)
        y, p = model.outputs, model.parameter("p", 3) if p is None else p
        model.add([y[0] + 0.9 * y[1] + p[0] * y[2] == 1 + p[1] ** 2 / 2, abs(y - p / 2) @ [1, 1.3, 0.8] <= 1.2])
        model.add(
            [(y[0] == 0) | (y[0] >= p[1]), rb.implies(p[2] > 0.5, (y[1] <= 0.1) | (y[2] >= 2 * p[0] + 0.3 * y[1]))]
        )
        return model

    rng = np.random.default_rng(0)
    x, p = rng.normal(0.5, 0.7, (count, 3)), rng.uniform(0.2, 0.8, (count, 3))
    layer = rb.DisjunctiveProjectionLayer(build(None), formulation=formulation, **extra)
    expected = [rb.project(build(p[k]), x[k], formulation=formulation, **extra).y for k in range(count)]
    np.testing.assert_allclose(layer.project(x, p=p).y, expected, atol=1e-6)
    for k in range(count):
        check(layer, x[k], 1e-4, p=p[k])


def test_an_empty_disjunct_adds_no_direction():
    model = rb.DisjunctiveModel(2)
    y, p = model.outputs, model.parameter("p")
    model.add(((y[0] >= 1) & (y[0] <= p)) | ((y[0] == 0) & (y[1] <= 0)) | ((y[0] == -1) & (y[1] <= 0)))
    np.testing.assert_allclose(
        rb.project(model, [[0, 5], [0, 5]], formulation="cnf", p=[0.5, 2]).y, [[0, 0], [0, 5]], atol=1e-6
    )


def moved(formula, factor, shift):
    """The same formula for `y' = factor * y + shift`."""
    if formula[0] == "count":
        return *formula[:2], [moved(part, factor, shift) for part in formula[2]]
    if formula[0] == "abs":
        return "abs", formula[1] / factor, formula[2] * factor + shift, formula[3]
    return "row", formula[1] / factor, formula[2], formula[3] + (formula[1] / factor * shift).sum()


@pytest.mark.parametrize("extra", [{}, {"norm": "l1"}, {"anchor_regularization": 0.1}], ids=str)
def test_a_box_far_from_zero_changes_nothing(extra, either_method):
    for seed in range(10):
        problem, rng = random_hull_problem(seed, bounded=True, generic=True)
        formulas = [moved(formula, 1.0, 1e4) for formula in problem.formulas]
        far = dataclasses.replace(problem, lower=problem.lower + 1e4, upper=problem.upper + 1e4, formulas=formulas)
        x = rng.normal(size=(8, problem.n)) * 2
        expected = rb.project(problem.model(), x, formulation="cnf", **extra).y
        np.testing.assert_allclose(
            rb.project(far.model(), x + 1e4, formulation="cnf", **extra).y - 1e4, expected, atol=1e-7
        )


def test_outputs_of_different_sizes_agree_between_methods(monkeypatch):
    for seed in range(10):
        problem, rng = random_hull_problem(seed, bounded=True, generic=True)
        factor = np.r_[1e4, np.ones(problem.n - 1)]
        formulas = [moved(formula, factor, 0.0) for formula in problem.formulas]
        mixed = dataclasses.replace(
            problem, lower=problem.lower * factor, upper=problem.upper * factor, formulas=formulas
        )
        x, points = rng.normal(size=(8, problem.n)) * factor, []
        for dimension in (5, 0):
            monkeypatch.setattr(direct, "MAX_DIMENSION", dimension)
            points.append(rb.project(mixed.model(), x, formulation="dnf").y / factor)
        np.testing.assert_allclose(*points, atol=1e-5)


@pytest.mark.parametrize("bound", [10, 1e12, 1e20])
def test_huge_bounds_leave_a_small_hull_alone(bound):
    model = rb.DisjunctiveModel(2)
    model.set_bounds(0, bound)
    model.add(rb.all_of(model.outputs >= [1, 2]) | rb.all_of(model.outputs >= [2, 1]))
    np.testing.assert_allclose(rb.project(model, [0, 0], formulation="dnf").y, 1.5)


def test_hard_cases_have_hulls(cases):
    for path in sorted((cases / "projection" / "hard").glob("*.json")):
        case = casefiles.load(path)
        model, x = casefiles.build(case), case["inputs"][:4]
        exact = np.nan_to_num(np.array(case["distance"][:4], float), nan=np.inf)
        slack = 1e-6 * casefiles.unit(case) + 1e-9 * exact
        for formulation in ["cnf", "partial_dnf"] * (path.stem != "on_off_balance"):
            result = rb.project(model, x, **options(formulation))
            assert (result.status == rb.Status.OPTIMAL).all() and (result.distance <= exact + slack).all(), path.name
        result = rb.project(model, x, norm="l1")
        assert (result.status == np.where(exact < np.inf, rb.Status.OPTIMAL, rb.Status.INFEASIBLE)).all(), path.name
        for y, distance, least in zip(result.y[exact < np.inf], result.distance, exact, strict=False):
            assert casefiles.relative_breach(case, y) < 1e-9, path.name
            assert least * (1 - 1e-9) <= distance <= least * case["n"] ** 0.5 * (1 + 1e-9), path.name


def splits(count):
    model = rb.DisjunctiveModel(count)
    model.set_bounds(0, 1)
    model.add([(x <= 0.25) | (x >= 0.75) for x in model.outputs], name="split")
    model.add(model.outputs.sum() >= 0.8, name="total")
    return model


def test_inspection(capsys):
    model = splits(3)
    summary = rb.formulation_summary(model, formulation="partial_dnf", num_dnf_rules=2, rule_ordering=["split[2]"])
    # Six combinations, each with three copies and a weight; each copies six bounds and the total, and has γ >= 0.
    assert (summary.combinations, summary.variables, summary.rows) == (6, 3 + 6 * 4, 7 + 6 * 8 + (8 + 2) + 2 * 4)
    assert rb.formulation_summary(splits(60), formulation="dnf").combinations == 2**60
    rb.print_projection_model(model, formulation="partial_dnf", num_dnf_rules=2, rule_ordering=["split[2]"])
    assert "hull of split[2], split[0] (4 disjuncts" in capsys.readouterr().out
    assert "7 disjuncts" in str(rb.project(model, [0, 0, 0], formulation="dnf").model)
    measured = rb.benchmark_projection(model, [0.5, 0.1, 0.1], formulation="cnf", label="CNF")
    assert measured.status is rb.Status.OPTIMAL and measured.solve_seconds > 0
    assert capsys.readouterr().out.startswith("CNF                  status=OPTIMAL build=")


def test_counting_a_dnf_matches_listing_it():
    for seed in range(100):
        node = oracle.random_problem(np.random.default_rng(seed)).model().numeric().everything
        listed = node.disjuncts()
        assert node.dnf_size() == (len(listed), sum(map(len, listed)))


@pytest.mark.parametrize(
    ("size", "chosen", "message"),
    [
        (40, {"formulation": "dnf"}, '1,099,511,627,776 combinations.*"exact".*"cnf".*"partial_dnf"'),
        (2000, {"formulation": "cnf"}, "coefficients"),
        (3, {"formulation": "partial_dnf", "norm": "l1", "rule_ordering": ["total"]}, "unknown rule 'total'"),
        (3, {"formulation": "partial_dnf", "num_dnf_rules": 4}, "only 3 rules"),
        (3, {"formulation": "partial_dnf", "num_dnf_rules": -2}, "-1 or more"),
        (3, {"formulation": "partial_dnf", "num_dnf_rules": 1, "rule_ordering": ["total"]}, "unknown rule 'total'"),
        (3, {"formulation": "partial_dnf", "num_dnf_rules": 1, "rule_ordering": ["split[0]"] * 2}, "repeats"),
        (3, {"formulation": "cnf", "gamma_regularization": -1e-4}, "0 or more"),
        (3, {"formulation": "cnf", "num_dnf_rules": 1}, "ignored"),
        (3, {"formulation": "dnf", "rule_ordering": ["split[0]"]}, "ignored"),
        (3, {"formulation": "cnf", "max_nodes": 5}, "ignored"),
        (3, {"y_regularization": 1e-4}, "only to the hulls"),
        (3, {"formulation": "cnf", "norm": "l1", "ycopy_regularization": 1e-4}, "only to the hulls"),
    ],
)
def test_wrong_options_are_refused(size, chosen, message):
    with pytest.raises(rb.ModelError, match=message):
        rb.DisjunctiveProjectionLayer(splits(size), **chosen)


def test_models_that_have_no_such_hull_are_refused():
    with pytest.raises(rb.ModelError, match="whole"):
        rb.project(rb.DisjunctiveModel(1, integer=True), [0], formulation="cnf")
    model = rb.DisjunctiveModel(50)
    model.add(rb.at_most(10, model.outputs > 0), name="few")
    for size, rule in [(449, lambda y: rb.at_least(447, y >= 1)), (3000, lambda y: rb.at_least(1500, y != 0))]:
        large = rb.DisjunctiveModel(size)
        large.add(rule(large.outputs))
        with pytest.raises(rb.ModelError, match="the limits are"):
            rb.project(large, np.zeros(size), formulation="dnf")
    with pytest.raises(rb.ModelError, match='"few" has a DNF of 10,272,278,170'):
        rb.project(model, np.zeros(50), formulation="cnf")
