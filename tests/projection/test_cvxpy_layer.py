"""`CvxpyLayer`, against CVXPY's own solves, finite differences and cvxpylayers."""

import copy
import itertools
import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound.cvxpy import CvxpyLayer
from tests.projection.test_convex_models import TIGHT, check_gradients, leaf

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
RNG = np.random.default_rng(0)
x, M = cp.Variable(3), cp.Variable((2, 3))
A, b, c, r, T = cp.Parameter((4, 3)), cp.Parameter(4), cp.Parameter(3), cp.Parameter(nonneg=True), cp.Parameter((2, 3))
Q, S, s, g = cp.Parameter((3, 3), PSD=True), cp.Variable((2, 2), symmetric=True), cp.Variable(), cp.Parameter(pos=True)
ROOT = RNG.normal(size=(3, 3))
VALUES = {A: RNG.normal(size=(4, 3)), b: RNG.normal(size=4), c: RNG.normal(size=3), r: 0.7, T: RNG.normal(size=(2, 3))}
VALUES |= {Q: ROOT @ ROOT.T + np.eye(3), g: 1.5}
u = cp.Variable(2, pos=True)
PROBLEMS = {
    "least squares": (cp.Minimize(cp.sum_squares(A @ x - b)), [x >= 0]),
    "lasso": (cp.Minimize(cp.sum_squares(A @ x - b) + r * cp.norm1(x)), []),
    "least deviations": (cp.Minimize(cp.norm1(A @ x - b)), [x >= -0.5]),
    "learned Q": (cp.Minimize(cp.quad_form(x, Q) / 2 + c @ x), [A @ x <= cp.abs(0.1 * np.arange(4)), cp.sum(x) <= r]),
    "risk limit": (cp.Maximize(c @ x), [cp.norm(A @ x) <= r, x <= 1]),
    "norms by row": (cp.Minimize(cp.sum_squares(M - T) + r * cp.sum(cp.norm(M, axis=1))), []),
    "softmax": (cp.Maximize(c @ x + cp.sum(cp.entr(x))), [cp.sum(x) == 1]),
    "logistic": (cp.Minimize(cp.sum(cp.logistic(A @ x - b)) + r * cp.sum_squares(x)), []),
    "power": (cp.Minimize(cp.sum_squares(x - c)), [cp.PowCone3D(x[0], x[1], x[2] + 2, 0.3)]),
    "geometric mean": (cp.Maximize(cp.geo_mean(x) - cp.sum_squares(x - c) / 9), [cp.sum(x) <= r]),
    "symmetric and scalar": (cp.Minimize(cp.sum_squares(S - T[:, :2]) + cp.square(s - r)), [cp.trace(S) == s]),
    "geometric program": (cp.Minimize(1 / (u[0] * u[1])), [u[0] + g * u[1] ** 2 <= 2]),
}


def build(kind):
    problem, gp = cp.Problem(*PROBLEMS[kind]), kind == "geometric program"
    parameters, variables = problem.parameters(), problem.variables()
    return problem, {"parameters": parameters, "variables": variables, "gp": gp}, [VALUES[p] for p in parameters]


@pytest.mark.parametrize("kind", PROBLEMS)
def test_answers_and_gradients(kind):
    problem, arguments, values = build(kind)
    layer = CvxpyLayer(problem, **arguments)
    for parameter, value in zip(arguments["parameters"], values, strict=True):
        parameter.value = value
    problem.solve(gp=arguments["gp"], ignore_dpp=True, **TIGHT)
    for dtype in (torch.float64, torch.float32):
        answers = layer(*(torch.tensor(value, dtype=dtype) for value in values))
        for variable, answer in zip(arguments["variables"], answers, strict=True):
            assert answer.dtype == dtype and answer.shape == variable.shape
            np.testing.assert_allclose(answer, variable.value, atol=2e-5)
    check_gradients(lambda *given: torch.cat([own.flatten() for own in layer(*given)]), *values, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["learned Q", "norms by row", "softmax"])
def test_a_batch_matches_cvxpylayers(kind):
    theirs = pytest.importorskip("cvxpylayers.torch").CvxpyLayer
    problem, arguments, values = build(kind)
    values[0] = np.stack([values[0], 1.5 * values[0]])
    results = []
    for make in (CvxpyLayer, theirs):
        leaves = list(map(leaf, values))
        (answer,) = make(problem, **arguments)(*leaves, solver_args={})
        results.append([answer, *torch.autograd.grad((answer**3).sum(), leaves)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("has_entropy", [False, True])
def test_dual_variables(sense, has_entropy):
    rows = [M >= 0.01, cp.sum(M, axis=0) == 1, cp.norm(M[0]) <= r, cp.NonNeg(0.9 - M[1, 0])]
    cost = cp.sum_squares(M - T) - (cp.sum(cp.entr(M)) / 9 if has_entropy else 0)
    problem = cp.Problem(cp.Minimize(cost) if sense > 0 else cp.Maximize(-cost), rows)
    layer = CvxpyLayer(problem, [T, r], [*(row.dual_variables[0] for row in rows), M])
    T.value, r.value = np.array([[-1.0, 2, 1], [1, 0, 0.5]]), 1.1
    problem.solve(**TIGHT)
    answers = layer(torch.tensor(T.value).expand(2, 2, 3), torch.tensor(r.value))
    for answer, value in zip(answers, [*(row.dual_value for row in rows), M.value], strict=True):
        np.testing.assert_allclose(answer[1], value, atol=1e-4)
    check_gradients(lambda *both: torch.cat([own.flatten() for own in layer(*both)]), T.value, r.value, tolerance=1e-3)


@pytest.mark.parametrize("is_quadratic", [False, True])
def test_integer_variables(is_quadratic):
    k, z = cp.Variable(2, integer=True), cp.Variable(boolean=True)
    cost = c @ cp.hstack([k, z]) + is_quadratic * cp.sum_squares(ROOT @ cp.hstack([k, z])) / 9
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cost), [cp.abs(k) <= 2.5, cp.sum(k) <= 2 * z]), [c], [k, z])
    points = np.array([p for p in itertools.product(range(-2, 3), range(-2, 3), (0, 1)) if p[0] + p[1] <= 2 * p[2]])
    costs = np.random.default_rng(1).normal(size=(5, 3))
    best = (costs @ points.T + is_quadratic * ((points @ ROOT.T) ** 2).sum(1) / 9).argmin(1)
    np.testing.assert_array_equal(torch.column_stack(layer(torch.tensor(costs))), points[best])


def test_a_copy_and_a_pickle_keep_the_cones():
    problem, arguments, (value,) = build("softmax")
    layer = CvxpyLayer(problem, **arguments)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(other(torch.tensor(value))[0], torch.tensor(value).softmax(0))


def test_what_cannot_be_solved_is_named():
    k, cone = cp.Variable(3, integer=True), cp.SOC(r, x)
    for objective, rows, parameters, variables, message in [
        (cp.lambda_max(S) + r * cp.sum_squares(S), [], [r], [S], "semidefinite cone"),
        (r * r * cp.sum(x), [x >= 0], [r], [x], "must be DPP"),
        (c @ x, [x >= r], [c], [x], "each parameter"),
        (c @ x, [x >= 0], [c], [k], "not a variable"),
        (c @ x, [cone], [c, r], cone.dual_variables, "kind SOC"),
        (c @ k, [cp.norm(k) <= 2], [c], [k], "second-order cones"),
        (c @ k + cp.sum(cp.exp(k)), [], [c], [k], "exponential cone"),
    ]:
        with pytest.raises(rb.ModelError, match=message):
            CvxpyLayer(cp.Problem(cp.Minimize(objective), rows), parameters, variables)
    layer = CvxpyLayer(cp.Problem(cp.Maximize(cp.sum(cp.log(x))), [x <= c]), [c], [x])
    with pytest.raises(rb.InfeasibleError):
        layer(-torch.ones(3))
    with pytest.raises(rb.ModelError, match="a tensor for each"):
        layer()


def test_a_problem_may_have_no_parameters():
    (answer,) = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(x - 1)), [x[0] <= 0]), [], [x])()
    assert answer.tolist() == pytest.approx([0, 1, 1])


def test_a_conflict_speaks_of_the_problem_as_it_was_written():
    held, budget = cp.Variable((2, 2), name="held"), cp.Parameter(name="budget")
    rows = [held >= 0, held[0, 1] + held[1, 1] <= budget, held[0, 1] >= 2]
    with pytest.raises(rb.InfeasibleError, match="budget=1") as error:
        CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(held - 1)), rows), [budget], [held])(torch.tensor(1.0))
    assert '"constraints[1]": held[0, 1] + held[1, 1] <= budget' in str(error.value)


def test_a_sample_on_the_edge_of_a_cone_shares_a_batch_with_others():
    limit = cp.Parameter(3)
    problem = cp.Problem(cp.Maximize(c @ x + cp.sum(cp.entr(x))), [cp.sum(x) == 1, x <= limit])
    layer, scores = CvxpyLayer(problem, [c, limit], [x], on_failure="nan"), leaf([VALUES[c]] * 3)
    (answer,) = layer(scores, torch.tensor([[1.0, 1, 1], [1, 1, 0], [0.2, 0.2, 0.2]]).double())
    expected = torch.stack([scores[0].softmax(0), torch.cat([scores[1, :2].softmax(0), scores.new_zeros(1)])])
    torch.testing.assert_close(answer[:2], expected, atol=1e-7, rtol=0)
    gradients = [torch.autograd.grad(own[:2, 0].sum(), scores)[0] for own in (answer, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)
    assert answer[2].isnan().all()


def test_a_geometric_program_may_have_one_parameter_as_factor_and_exponent():
    u, v, a = cp.Variable(pos=True), cp.Variable(pos=True), cp.Parameter(pos=True)
    layer = CvxpyLayer(cp.Problem(cp.Minimize(a * u + 1 / u + v**a + 1 / v)), [a], [u, v], gp=True)
    given = torch.tensor([2.0, 3.5], dtype=torch.float64, requires_grad=True)
    for found, right in zip(layer(given), (given**-0.5, given ** (-1 / (given + 1))), strict=True):
        torch.testing.assert_close(found, right, atol=1e-6, rtol=0)
        slopes = [torch.autograd.grad(own.sum(), given, retain_graph=True) for own in (found, right)]
        torch.testing.assert_close(*slopes, atol=1e-5, rtol=0)


def test_an_empty_batch_has_duals():
    x, target = cp.Variable(2), cp.Parameter(2)
    floor = x >= 0
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x - target)), [floor])
    assert CvxpyLayer(problem, [target], [floor.dual_variables[0]])(torch.zeros(0, 2))[0].shape == (0, 2)


def test_a_conflict_names_the_cones_that_it_needs():
    x, least = cp.Variable(2), cp.Parameter()
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum(x)), [cp.log_sum_exp(x) <= 0, x >= least]), [least], [x])
    with pytest.raises(rb.InfeasibleError, match="the exponential cones"):
        layer(torch.tensor(0.0))


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize(("attribute", "sign"), [("nonneg", 1), ("pos", 1), ("nonpos", -1), ("neg", -1)])
def test_a_parameter_of_another_sign_than_declared_is_refused(attribute, sign, integer):
    x, weights = cp.Variable(2, integer=integer), cp.Parameter(2, name="weights", **{attribute: True})
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x)), [sign * weights @ cp.abs(x) <= r - 1])
    given, limits = sign * torch.tensor([[1.0, 2.0], [1.0, -1.0]]), torch.tensor([2.0, 0.0])
    with pytest.raises(rb.InfeasibleError, match="the declared sign of weights"):
        CvxpyLayer(problem, [weights, r], [x])(given, limits)
    (answer,) = CvxpyLayer(problem, [weights, r], [x], on_failure="nan")(given, limits)
    assert answer[0].tolist() == pytest.approx([0, 0], abs=1e-6) and answer[1].isnan().all()


@pytest.mark.parametrize("rows", [[], [cp.norm(x) <= 9], [cp.sum(cp.exp(x)) <= 99]])
def test_a_parameter_may_be_zero_and_its_sign_adds_nothing_to_the_gradient(rows):
    weights = cp.Parameter(3, nonneg=True)
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(x - 2) + weights @ x), rows), [weights], [x])
    (answer,) = layer(given := leaf([0.0, 1.0, 0.0]))
    assert answer.tolist() == pytest.approx([2, 1.5, 2], abs=1e-6)
    assert torch.autograd.grad(answer.sum(), given)[0].tolist() == pytest.approx([-0.5] * 3, abs=1e-6)
