"""The dense and the sparse method, against Clarabel, the conditions of optimality and finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from rulebound.programs.affine import Affine
from rulebound.programs.status import OPTIMAL, UNKNOWN
from rulebound.solvers.adapters.convex import ConvexSolver
from rulebound.solvers.adapters.convex_libraries import ClarabelSolver
from rulebound.solvers.chain import Chain
from rulebound.solvers.convex.dense import Reduction
from rulebound.solvers.optimality import instance_error
from rulebound.solvers.task import Task
from tests.solvers.convex_programs import KINDS, random_program

SHAPES = [(14, 12, 0.4), (40, 60, 0.1), (60, 20, 0.5)]


def solvers_of(task):
    """The solver as it chooses, and with the sparse method if it chooses the other."""
    chosen, sparse = ConvexSolver(task, {}), ConvexSolver(task, {})
    sparse._dense = None
    return [chosen, sparse] if isinstance(chosen._method(chosen._nominal), Reduction) else [chosen]


def objective(instance, x):
    first, second, values = instance.hessian
    return instance.cost @ x + values @ (x[first] * x[second]) / 2


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_optimal_exact_and_differentiable(kind, seed):
    rng, (n, m, density) = np.random.default_rng(seed), SHAPES[seed % 3]
    task, theta = Task(random_program(kind, rng, n, m, density), np.ones(n + m)), rng.normal(size=(5, n + m))
    program, reference = task.program, ClarabelSolver(task, {}).solve(theta)
    weights, step = rng.normal(size=reference.x.shape), 1e-7 * rng.normal(size=theta.shape)
    for solver in solvers_of(task):
        found = solver.solve(theta)
        assert (found.status == OPTIMAL).all()
        for own, x, duals, held, other in zip(theta, *found[1:4], reference.x, strict=True):
            one = program.at(own)
            levels = np.r_[x, np.bincount(one.rows, one.entries * x[one.columns], one.shape[0])]
            assert np.maximum(one.lower - levels, levels - one.upper).max() < 1e-11 * np.abs(x).max(initial=1)
            assert all(np.linalg.norm(x[cone.members[1:]]) < x[cone.members[0]] + 1e-11 for cone in program.cones)
            assert all(x[j] in (one.lower[j], one.upper[j]) for j in np.flatnonzero(held[:n]))
            assert objective(one, x) < objective(one, other) + 1e-7
            assert instance_error(task.instance(own, x, duals), x, duals) < 1e-7
        bounds, cost, _ = solver.pull_back(theta, found, weights)
        slopes = program.shift.pull_back(bounds, n + m) + program.cost.pull_back(cost, n + m)
        changes = ((solver.solve(theta + step).x - solver.solve(theta - step).x) * weights).sum(1) / 2
        np.testing.assert_allclose((slopes * step).sum(1), changes, rtol=1e-3, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_no_sample_depends_on_its_batch_even_beside_hopeless_ones(kind):
    rng = np.random.default_rng(1)
    task, theta = Task(random_program(kind, rng), np.ones(26)), rng.normal(size=(19, 26))
    theta[2, 14:], theta[5], theta[9, :14] = 1e5, np.nan, 1e150
    for solver in solvers_of(task):
        together = solver.solve(theta)
        assert together.status[5] == UNKNOWN and (kind == "degenerate" or together.status[2] == UNKNOWN)
        for b in sorted(set(range(19)) - {2, 5, 9}):
            alone = solver.solve(theta[b : b + 1])
            assert alone.status[0] == together.status[b] == OPTIMAL
            np.testing.assert_allclose(alone.x[0], together.x[b], atol=1e-10)
            np.testing.assert_array_equal(alone.stiffness[0], together.stiffness[b])


@pytest.mark.parametrize("is_shared", [True, False])
def test_gradients_reach_the_matrix_and_the_hessian(is_shared):
    rng = np.random.default_rng(2)
    program = random_program("coupled", rng)
    entries, (rows, columns, curvature) = program.entries.base, program.hessian
    program = replace(
        program,
        entries=Affine.of(entries, [(e, 26 + e % 3, 0.01 * rng.normal()) for e in np.flatnonzero(program.rows < 8)]),
        hessian=program.hessian._replace(
            entries=Affine.of(curvature.base, [(e, 29 + k % 2, 0.02) for e, k in enumerate(rows + columns)])
        ),
    )
    theta, weights = rng.normal(size=(16, 31)), rng.normal(size=(16, 14))
    theta[1:, 26:] = theta[0, 26:] if is_shared else theta[1:, 26:]
    chain = Chain(program, np.ones(31))
    assert isinstance(chain.first._method(chain.first._extended(theta)), Reduction) == is_shared

    def solve(at):
        return chain.solve(at, lambda samples, x: np.ones(len(x), bool))

    slopes = [((solve(theta + h).x - solve(theta - h).x) * weights).sum(1) / 2e-6 for h in 1e-6 * np.eye(31)]
    np.testing.assert_allclose(
        chain.pull_back_to_parameters(theta, solve(theta), weights), np.transpose(slopes), atol=1e-6
    )
