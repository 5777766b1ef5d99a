import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.smooth_problems import KINDS, PAIRS

LIMITS = {
    "quadratic": lambda u: u.sum() <= 1,
    "conic": lambda u: rb.norm(u) <= 1,
    "nonlinear": lambda u: rb.exp(u).sum() <= 4,
}
SCENARIOS = np.array([[[0.5]], [[9.0]], [[0.2]]])


def tight_problem(name, solver):
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=2), stage.uncertainty("demand")
    make, other = stage.variable("make", 2, lower=-5), stage.variable("other", lower=0)
    stage.add(stock.outgoing == stock.incoming + make.sum() - demand, name="balance")
    stage.add(LIMITS[name](make), name="capacity")
    stage.add(other <= 3, name="innocent")
    stage.minimize((make**2).sum() + other)
    return ms.Problem([stage], [0], solver=solver, penalty=10)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
def test_an_infeasible_stage_names_its_conflict(name, solver):
    with pytest.raises(rb.InfeasibleError) as caught:
        ms.rollout(tight_problem(name, solver), torch.zeros(3, 1, 1), SCENARIOS)
    message = str(caught.value)
    for part in ("stage 0 is infeasible in scenario 1", '"balance"', '"capacity"', "stock >= 0", "failed.mof.json"):
        assert part in message
    assert "innocent" not in message and "stock <= 2" not in message
    assert ("search was local" in message) == (name == "nonlinear")


@pytest.mark.parametrize(("name", "solver"), PAIRS)
def test_a_skipped_sample_leaves_the_others_alone(name, solver):
    problem, gradients = tight_problem(name, solver), []
    for samples in ([0, 1, 2], [0, 2]):
        targets = torch.full((len(samples), 1, 1), 0.1, dtype=torch.float64, requires_grad=True)
        ms.rollout(problem, targets, SCENARIOS[samples], on_failure="skip").cost.nansum().backward()
        gradients.append(targets.grad.ravel().tolist())
    assert gradients[0] == [gradients[1][0], 0, gradients[1][1]]
    assert gradients[1] == pytest.approx([0.6, 0.3], abs=1e-5)


@pytest.mark.parametrize(("name", "solver"), PAIRS)
def test_an_unbounded_stage_names_what_runs_off(name, solver):
    stage = ms.Stage()
    u, sold = stage.variable("u", 2), stage.variable("sold", lower=0)
    stage.add(LIMITS[name](u))
    stage.minimize((u**2).sum() - sold)
    with pytest.raises(rb.SolverError, match=r"(?s)is unbounded.*falls without limit as sold rises\."):
        ms.myopic(ms.Problem([stage], solver=solver), np.zeros((1, 1, 0)))


def test_a_function_that_is_undefined_at_the_start_is_named():
    def problem(**domain):
        stage = ms.Stage()
        u = stage.variable("u", **domain)
        stage.add(rb.log(u - 5) >= 0, name="yield")
        stage.minimize(u)
        return ms.Problem([stage])

    with pytest.raises(rb.SolverError, match=r'(?s)"yield".*no finite value.*start='):
        ms.myopic(problem(), np.zeros((1, 1, 0)))
    assert ms.myopic(problem(start=9), np.zeros((1, 1, 0))).item() == pytest.approx(6)


@pytest.mark.parametrize(
    ("name", "solver", "remedy"),
    [
        ("quadratic", "highs", "quadratic stage.*piqp"),
        ("conic", "piqp", 'conic stage.*"barrier" or "clarabel"'),
        ("nonlinear", "clarabel", 'nonlinear stage.*"barrier" or "ipopt"'),
    ],
)
def test_a_solver_that_cannot_take_the_stage_is_refused_at_once(name, solver, remedy):
    with pytest.raises(rb.ModelError, match=remedy):
        KINDS[name].problem(solver=solver)


def test_a_quadratic_that_is_not_convex_is_kept_from_the_convex_solvers():
    stage = ms.Stage()
    u = stage.variable("u", 2, lower=-1, upper=2)
    stage.minimize(u[0] ** 2 + u[1] ** 2 + 3 * u[0] * u[1])
    with pytest.raises(rb.ModelError, match="nonlinear stage"):
        ms.Problem([stage], solver="piqp")
    assert ms.myopic(ms.Problem([stage]), np.zeros((1, 1, 0))).item() == pytest.approx(-1.25)


@pytest.mark.parametrize("solver", ["piqp", "clarabel", "ipopt"])
def test_options_reach_the_solver(solver):
    def run(**options):
        problem = KINDS["quadratic"].problem(1, solver=solver, solver_options=options, penalty=1)
        return ms.myopic(problem, np.zeros((1, 1, 2)))

    with pytest.raises(rb.ModelError, match="no_such_option"):
        run(no_such_option=1)
    with pytest.raises(rb.SolverError, match=r"(?i)was not solved.*max.*iter") as caught:
        run(max_iter=1)
    assert not isinstance(caught.value, rb.InfeasibleError)


@pytest.mark.parametrize("name", KINDS)
def test_a_written_window_reads_back_with_the_same_optimum(name, tmp_path):
    problem = KINDS[name].problem(2, penalty=3.0, penalty_l2=1.0, discount=0.9)
    path = ms.rollout(problem, torch.ones(1, 2, 2), problem.sample(1, seed=0), window=2)
    (subproblem,) = path.subproblems(0)
    subproblem.write(tmp_path / "window.mof.json")
    again = ms.Problem([ms.Stage.from_mathoptformat(tmp_path / "window.mof.json")])
    assert ms.myopic(again, np.zeros((1, 1, 0))).item() == pytest.approx(path.objective.item(), abs=1e-6)
    with pytest.raises(rb.ModelError, match=r"must end in \.mof\.json"):
        subproblem.write(tmp_path / "window.lp")


@pytest.mark.parametrize(("name", "optimum"), [("milp", 0), ("quadratic", 0), ("vector", 0)])
def test_the_formats_examples_are_solved(cases, name, optimum):
    problem = ms.Problem([ms.Stage.from_mathoptformat(cases / "mathoptformat" / f"{name}.mof.json")])
    path = ms.rollout(problem, np.zeros((1, 1, 0)), np.zeros((1, 1, 0)))
    x, y = path.value("x").item(), path.value("y").item()
    assert path.cost.item() == pytest.approx(optimum, abs=1e-9)
    holds = {
        "milp": (x, y) == (0, 1),
        "quadratic": abs(x) + abs(y) < 1e-6,
        "vector": min(x + 2 * y + 5, 3 * x + 4 * y + 6) >= 0,
    }
    assert holds[name]


def test_the_formats_nonlinear_example_is_unbounded_until_it_is_given_bounds(cases):
    stage = ms.Stage.from_mathoptformat(cases / "mathoptformat" / "nlp.mof.json")
    with pytest.raises(rb.SolverError, match="unbounded"):
        ms.myopic(ms.Problem([stage]), np.zeros((1, 1, 0)))
    stage.add([stage["x"] >= 1, stage["y"] >= 2])
    assert ms.myopic(ms.Problem([stage]), np.zeros((1, 1, 0))).item() == pytest.approx(4 + np.sin(1) ** 2)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [("biobjective", "VectorAffineFunction"), ("cpsat", "AllDifferent"), ("complete", "ZeroOne")],
)
def test_the_formats_other_examples_are_refused_by_name(cases, name, culprit):
    with pytest.raises(rb.ModelError, match=f"({culprit}) is not supported"):
        ms.Stage.from_mathoptformat(cases / "mathoptformat" / f"{name}.mof.json")


def test_a_state_at_the_edge_of_what_the_next_stage_allows():
    """The first stage empties the store as far as the second can bear, so round-off must not tip that over."""
    stages = [ms.Stage(), ms.Stage()]
    for stage in stages:
        store, used = stage.state("store", lower=0), stage.variable("used", lower=0.3)
        stage.add(store.outgoing == store.incoming - rb.exp(used))
        stage.minimize(used**2)
    for solver in (None, "ipopt"):
        path = ms.rollout(
            ms.Problem(stages, [5], penalty=9, solver=solver), [[[np.exp(0.3)], [0]]], np.zeros((1, 2, 0))
        )
        np.testing.assert_allclose(path.states.ravel(), [5, np.exp(0.3), 0], atol=1e-8)
