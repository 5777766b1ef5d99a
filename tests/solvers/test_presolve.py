import numpy as np
import pytest

from rulebound.programs.presolve import presolve
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED
from rulebound.solvers.libraries.certificates import conflict, descent_direction
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.libraries.piqp import Piqp
from tests.solvers.linear_programs import as_family, dense, dual_bound, random_program, verdict


def test_presolve_keeps_every_member_s_solution_and_duals():
    rng, highs, removed = np.random.default_rng(0), Highs(), np.zeros(2)
    for trial in range(150):
        program, _ = random_program(rng, ("plain", "degenerate", "wild")[trial % 3])
        m, n = program.shape
        free = np.flatnonzero(rng.random(n) < 0.15)
        program.lower[free], program.upper[free] = -np.inf, np.inf
        sizes = {"shifts": (n, n + m), "costs": (0, n), "entries": (0, len(program.entries))}
        slopes = {key: [(i, 0, 0.1) for i in range(*size) if rng.random() < 0.03] for key, size in sizes.items()}
        family, theta = as_family(program, **slopes), rng.normal(size=1)
        reduction, whole = presolve(family, protected=1), family.at(theta)
        removed += np.subtract(family.shape, reduction.family.shape)
        answer, (status, optimum) = highs.solve(reduction.family.at(theta)), verdict(whole)
        assert answer.status == status
        if status == OPTIMAL:
            x = reduction.primal.apply(answer.x[None], np.arange(len(answer.x)))[0]
            activity = np.concatenate([x, dense(whole) @ x])
            assert np.all(activity >= whole.lower - 1e-6) and np.all(activity <= whole.upper + 1e-6)
            assert reduction.family.at(theta).cost @ answer.x + reduction.constant == pytest.approx(optimum, abs=1e-6)
            assert whole.cost @ x == pytest.approx(optimum, abs=1e-6)
            duals = reduction.dual.apply(answer.duals[None], np.arange(len(answer.duals)))[0]
            assert dual_bound(whole, duals) == pytest.approx(optimum, abs=1e-5)
    assert removed.min() > 50


def test_conflicts_are_minimal_and_directions_descend():
    rng, seen = np.random.default_rng(1), []
    for _ in range(40):
        program, _ = random_program(rng, "wild")
        seen.append(verdict(program)[0])
        if seen[-1] == INFEASIBLE:
            needed = conflict(program)
            for dropped in [None, *np.argwhere(needed)[:3]]:
                kept = needed.copy()
                if dropped is not None:
                    kept[tuple(dropped)] = False
                lower, upper = np.where(kept, [program.lower, program.upper], [[-np.inf], [np.inf]])
                assert (verdict(program._replace(lower=lower, upper=upper))[0] == INFEASIBLE) == (dropped is None)
        else:
            direction = descent_direction(program)
            move = np.concatenate([direction, dense(program) @ direction])
            assert (program.cost @ direction < 0) == (seen[-1] == UNBOUNDED)
            assert np.all(move[np.isfinite(program.lower)] > -1e-6) and np.all(move[np.isfinite(program.upper)] < 1e-6)
    assert set(seen) == {OPTIMAL, INFEASIBLE, UNBOUNDED}


def test_piqp_s_answers_and_dual_signs_match_the_linear_solvers():
    rng = np.random.default_rng(2)
    for _ in range(20):
        program, _ = random_program(rng, "plain")
        answer, (_, optimum) = Piqp(program).solve(program), verdict(program)
        assert answer.status == OPTIMAL
        assert program.cost @ answer.x == pytest.approx(optimum, abs=1e-6)
        assert dual_bound(program, answer.duals) == pytest.approx(optimum, abs=1e-5)
