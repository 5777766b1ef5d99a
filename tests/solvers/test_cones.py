"""Programs with cones, infinite bounds and Hessians that vary, against CVXPY and finite differences."""

import cvxpy as cp
import numpy as np
import pytest

from rulebound.programs.affine import Affine
from rulebound.programs.cones import EXPONENTIAL, POWER, SECOND_ORDER, Cone
from rulebound.programs.program import Hessian, Program
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.solvers.chain import Chain


def accept(samples, x):
    return np.ones(len(x), bool)


def onto_cone(kind):
    """Project θ[:3] onto the cone, with a sum of at most θ[3]."""
    return Program(
        rows=np.zeros(3, int),
        columns=np.arange(3),
        entries=Affine.of(np.ones(3)),
        lower=np.full(5, -np.inf),
        upper=np.r_[np.full(3, np.inf), 0.0, 0.0],
        shift=Affine.of(np.zeros(5), [(3, 3, 1.0)]),
        cost=Affine.of(np.zeros(3), [(j, j, -1.0) for j in range(3)]),
        integer=np.zeros(3, bool),
        hessian=Hessian(np.arange(3), np.arange(3), Affine.of(np.ones(3))),
        cones=(Cone(kind, 1, np.arange(3), 0.3),),
    )


def assert_gradients(chain, theta, solution, weights):
    steps = 1e-6 * np.eye(theta.shape[1])
    slopes = [((chain.solve(theta + h, accept).x - chain.solve(theta - h, accept).x) * weights).sum(1) for h in steps]
    found = chain.pull_back_to_parameters(theta, solution, weights)
    np.testing.assert_allclose(found, np.transpose(slopes) / 2e-6, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "solver"), [(SECOND_ORDER, None), *((kind, "clarabel") for kind in (SECOND_ORDER, EXPONENTIAL, POWER))]
)
def test_points_and_gradients_inside_on_the_surface_and_at_the_tip(kind, solver):
    rng = np.random.default_rng(0)
    theta = np.c_[rng.normal(size=(12, 3)), rng.uniform(0.2, 2, 12)]
    theta[:3] = [[-2, -1, 0.1, 1], [0.1, -2, -3, 1], [1, 1, 0.2, 1e30]]
    chain = Chain(onto_cone(kind), theta[2], solver=solver)
    solution = chain.solve(theta, accept)
    assert (solution.status == OPTIMAL).all() and not solution.x[:2].any(1).all()
    v, target, room = cp.Variable(3), cp.Parameter(3), cp.Parameter()
    cone = {SECOND_ORDER: cp.SOC(v[0], v[1:]), EXPONENTIAL: cp.ExpCone(*v), POWER: cp.PowCone3D(*v, 0.3)}[kind]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(v - target)), [cone, cp.sum(v) <= room])
    for own, x in zip(theta, solution.x, strict=True):
        target.value, room.value = own[:3], min(own[3], 100)
        problem.solve(cp.SCS, eps=1e-10)
        np.testing.assert_allclose(x, v.value, atol=1e-6)
    assert_gradients(chain, theta, solution, rng.normal(size=(12, 3)))


def test_a_cone_that_no_point_reaches_is_infeasible():
    program = onto_cone(POWER)
    program.entries.base[2] = 0.0
    theta = np.array([[1.0, 1.0, 1.0, -1.0]])
    assert Chain(program, theta[0]).solve(theta, accept).status[0] == INFEASIBLE


@pytest.mark.parametrize("solver", [None, "piqp", "clarabel"])
def test_an_infinite_bound_is_absent(solver):
    theta = np.array([[1, 2, 3, 1e30], [1, 2, 3, 3.0]])
    program = Program(**{**vars(onto_cone(POWER)), "cones": ()})
    chain = Chain(program, theta[0], solver=solver)
    solution = chain.solve(theta, accept)
    np.testing.assert_allclose(solution.x, [[1, 2, 3], [0, 1, 2]], atol=1e-8)
    np.testing.assert_allclose(solution.duals[:, 0], [0, -1], atol=1e-8)
    gradient = chain.pull_back_to_parameters(theta, solution, np.ones((2, 3)))
    np.testing.assert_allclose(gradient, [[1, 1, 1, 0], [0, 0, 0, 1]], atol=1e-8)
