import numpy as np
import pytest

from rulebound.programs.affine import Affine
from rulebound.programs.program import BASIC, Instance, Readout
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED
from rulebound.solvers.adapters.simplex import SimplexSolver
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.sensitivity import pull_back_to_bounds
from rulebound.solvers.task import Task
from tests.solvers.linear_programs import KINDS, as_family, dual_bound, random_program, verdict


def simplex_for(family, parameters=0):
    """A function that solves by the simplex alone. Its outputs are the variables."""
    n = family.shape[1]
    readout = Readout(np.arange(n), np.arange(n), Affine.of(np.ones(n)), Affine.of(np.zeros(n)))
    solver = SimplexSolver(Task(family, np.zeros(parameters), readout), {})
    return lambda *arguments: solver.solve(*arguments).in_units(solver.task.scaling)


@pytest.mark.parametrize("kind", KINDS)
def test_simplex_and_highs_agree_with_scipy(kind):
    rng, seen, highs = np.random.default_rng(0), set(), Highs()
    for _ in range(120):
        program, plain = random_program(rng, kind)
        status, optimum = verdict(plain)
        simplex = simplex_for(as_family(program))
        results = simplex(np.zeros((1, 0)))
        answer = highs.solve(plain)
        assert results.status[0] == answer.status == status
        seen.add(status)
        if status == OPTIMAL:
            assert program.cost @ results.x[0] == pytest.approx(optimum, abs=1e-7)
            assert dual_bound(plain, answer.duals) == pytest.approx(optimum, abs=1e-6)
            if program is plain:
                assert dual_bound(plain, results.duals[0]) == pytest.approx(optimum, abs=1e-6)
    assert seen == ({OPTIMAL, INFEASIBLE, UNBOUNDED} if kind == "wild" else {OPTIMAL})


@pytest.mark.parametrize(("size", "price"), [(1e-7, 1e7), (1e7, 1e7), (1e7, 1e-7)])
def test_the_units_of_bounds_and_costs_do_not_matter(size, price):
    rng, highs = np.random.default_rng(3), Highs()
    for _ in range(150):
        plain, _ = random_program(rng, "degenerate")
        program = plain._replace(lower=plain.lower * size, upper=plain.upper * size, cost=plain.cost * price)
        simplex = simplex_for(as_family(program))
        results = simplex(np.zeros((1, 0)))
        assert results.status[0] == OPTIMAL
        assert plain.cost @ results.x[0] / size == pytest.approx(plain.cost @ highs.solve(plain).x, abs=1e-7)


@pytest.mark.parametrize("moving", ["shifts", "costs", "entries"])
def test_warm_starts_survive_every_change_and_outcome(moving):
    rng = np.random.default_rng(1)
    for trial in range(24):
        program, _ = random_program(rng, ("plain", "degenerate")[trial % 2])
        size = len({"shifts": program.lower, "costs": program.cost, "entries": program.entries}[moving])
        slopes = [(i, rng.integers(3), rng.integers(-2, 3)) for i in range(size) if rng.random() < 0.3]
        family = as_family(program, **{moving: slopes})
        simplex = simplex_for(family, 3)
        bases = None
        for theta in rng.integers(-2, 3, (8, 3)) / 4:
            results = simplex(theta[None], bases)
            bases = results.start
            status, optimum = verdict(family.at(theta))
            assert results.status[0] == status
            if status == OPTIMAL:
                assert family.at(theta).cost @ results.x[0] == pytest.approx(optimum, abs=1e-7)


def test_jacobian_and_sparse_sensitivity_match_finite_differences():
    rng, highs = np.random.default_rng(2), Highs()
    m, n = 5, 12
    rows, columns = np.nonzero(np.ones((m, n)))
    for _ in range(10):
        lower, upper = np.r_[0.3, -np.ones(n - 1), np.zeros(m)], np.r_[0.3, np.ones(n - 1), np.zeros(m - 1), 9]
        program = Instance(rows, columns, rng.normal(size=m * n), lower, upper, rng.normal(size=n))
        family = as_family(program, shifts=[(0, 0, 1.0), (n, 1, 2.0), (n + 1, 1, -1.0)])
        simplex = simplex_for(family, 2)
        results = simplex(np.zeros((1, 2)), None, 2)
        steps = [highs.solve(family.at(step)).x - highs.solve(family.at(-step)).x for step in 1e-6 * np.eye(2)]
        np.testing.assert_allclose(results.jacobian[0], np.array(steps) / 2e-6, atol=1e-6)
        cotangent = rng.normal(size=n)
        gradient = pull_back_to_bounds(program, highs.solve(program).sides == BASIC, cotangent)
        expected = results.jacobian[0] @ cotangent
        np.testing.assert_allclose([gradient[0], 2 * gradient[n] - gradient[n + 1]], expected, atol=1e-9)


def test_crossed_bounds_are_infeasible():
    program = Instance(*(np.zeros(0, int),) * 2, np.zeros(0), np.ones(1), np.zeros(1), np.ones(1))
    simplex = simplex_for(as_family(program))
    assert simplex(np.zeros((1, 0))).status[0] == INFEASIBLE
    assert Highs().solve(program).status == INFEASIBLE
