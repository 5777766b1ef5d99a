"""The search and the interior-point method behind the interface of all solvers, against DAQP."""

import dataclasses

import daqp
import numpy as np
import pytest

from rulebound.programs.affine import Affine
from rulebound.programs.program import Hessian, Program, Rules
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.programs.table import AT_MOST, TableBuilder
from rulebound.programs.tree import Node
from rulebound.solvers.adapters.interior import InteriorSolver
from rulebound.solvers.adapters.search import SearchSolver
from rulebound.solvers.task import Task

N, M = 5, 3


def random_program(rng, hessian):
    """θ is the cost, and then a shift of the rows. The first row is an equality."""
    matrix, (rows, columns) = rng.normal(size=(M, N)) * [[1], [50], [0.02]], np.nonzero(np.ones((M, N)))
    reach = np.r_[np.ones(N), 0, 20, 0.01]
    places = np.nonzero(hessian)
    return matrix, Program(
        rows=rows,
        columns=columns,
        entries=Affine.of(matrix.ravel()),
        lower=-reach,
        upper=reach,
        shift=Affine.of(np.zeros(N + M), [(N + i, N + i, 0.001) for i in range(M)]),
        cost=Affine.of(np.zeros(N), [(j, j, 1.0) for j in range(N)]),
        integer=np.zeros(N, bool),
        hessian=Hessian(*places, Affine.of(hessian[places])),
    )


@pytest.mark.parametrize("kind", [SearchSolver, InteriorSolver])
def test_points_and_duals(kind):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        root = rng.normal(size=(N, N)) * (kind is InteriorSolver)
        hessian = root @ root.T + np.diag(rng.uniform(0.5, 3, N))
        (matrix, program), theta = random_program(rng, hessian), 3 * rng.normal(size=(9, N + M))
        assert kind.takes(program)
        task = Task(program, theta[0])
        solution = kind(task, {}).solve(theta).in_units(task.scaling)
        assert (solution.status == OPTIMAL).all()
        for b, own in enumerate(theta):
            one = program.at(own)
            x, _, _, info = daqp.solve(hessian, one.cost, matrix, one.upper, one.lower, primal_tol=1e-11)
            np.testing.assert_allclose(solution.x[b], x, atol=1e-7)
            np.testing.assert_allclose(solution.duals[b], -info["lam"][N:], rtol=1e-4, atol=1e-6)


def test_the_search_takes_rules_and_pulls_a_gradient_back():
    builder = TableBuilder()
    low, high = builder.add(({0: 1.0, 1: 1.0}, -0.5), AT_MOST), builder.add(({0: -1.0, 1: -1.0}, -0.5), AT_MOST)
    rules = Rules(builder.build(), Node((), 1, [Node([low]), Node([high])]))
    rng = np.random.default_rng(0)
    program = dataclasses.replace(random_program(rng, np.eye(N))[1], rules=rules)
    theta, weights = rng.normal(size=(6, N + M)) / 5, rng.normal(size=(6, N))
    task = Task(program, theta[0])
    solver, (units, objective) = SearchSolver(task, {}), task.scaling
    solution = solver.solve(theta)
    assert not InteriorSolver.takes(program) and (np.abs((solution.x * units[:N])[:, :2].sum(1)) >= 0.5 - 1e-12).all()
    bounds, cost, _ = solver.pull_back(theta, solution, weights)
    steps = 1e-6 * np.eye(N + M)
    slopes = [((solver.solve(theta + h).x - solver.solve(theta - h).x) * weights).sum(1) / 2e-6 for h in steps]
    expected = np.hstack([cost * units[:N] / objective, 0.001 * (bounds / units)[:, N:]])
    np.testing.assert_allclose(expected, np.transpose(slopes), atol=1e-6)
    theta[0, N] = 1e5
    assert solver.solve(theta).status[0] == INFEASIBLE
