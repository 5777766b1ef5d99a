"""Stages whose answers were once wrong, each beside its right value, and the check catching a broken solver."""

import itertools
import json

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound.programs.status import INFEASIBLE
from rulebound.solvers import adapters
from rulebound.solvers.adapters.barrier import BarrierSolver
from rulebound.solvers.adapters.highs import HighsSolver
from rulebound.solvers.adapters.simplex import SimplexSolver
from rulebound.solvers.choose import SOLVERS, choose


def solved(stage, uncertainty=None, **options):
    scenario = np.zeros((1, 1, 0)) if uncertainty is None else uncertainty.reshape(1, 1, -1)
    return ms.rollout(ms.Problem([stage], **options), np.zeros((1, 1, 0)), scenario)


def value(stage, name, uncertainty=None, **options):
    return solved(stage, uncertainty, **options).value(name)[0, 0].numpy()


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_a_limit_that_all_branches_share_holds(unit, solver):
    stage = ms.Stage()
    x, y = stage.variable("x", lower=0, upper=1000 * unit), stage.variable("y", lower=0, upper=10)
    stage.add(((x <= 50 * unit) & (y <= 1)) | ((x <= 50 * unit) & (y >= 4)))
    stage.maximize(x)
    assert value(stage, "x", solver=solver) == pytest.approx(50 * unit, rel=1e-12)
    stage = ms.Stage()
    x = stage.variable("x")
    stage.add((x == 0) | ((x >= 20 * unit) & (x <= 50 * unit)))
    stage.maximize(x)
    assert value(stage, "x", solver=solver) == pytest.approx(50 * unit, rel=1e-12)


def commitment(unit, solver):
    low, high = np.array([120, 80, 10]) * unit, np.array([300, 200, 100]) * unit
    stage = ms.Stage()
    store, demand = stage.state("store", lower=0, upper=100 * unit), stage.uncertainty("demand")
    power, on = stage.variable("power", 3, lower=0), stage.variable("on", 3, lower=0, upper=1, integer=True)
    stage.add([power >= low * on, power <= high * on, store.outgoing == store.incoming + power.sum() - demand])
    stage.minimize(on @ [3000, 1500, 400] + power @ [20, 30, 60] / unit)
    return ms.Problem([stage] * 3, [0], solver=solver)


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_on_off_units_cost_the_same_in_any_unit(unit, solver):
    demands = np.random.default_rng(0).uniform(20, 550, (12, 3, 1))
    expected = ms.perfect_foresight(commitment(1.0, "highs"), demands)
    np.testing.assert_allclose(ms.perfect_foresight(commitment(unit, solver), demands * unit), expected, rtol=1e-9)


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize("big_m", [1e3, 1e6, 1e9, 1e13])
def test_a_huge_big_m_does_not_leak(big_m, solver):
    stage = ms.Stage()
    made, on = stage.variable("made", 2, lower=0), stage.variable("on", 2, lower=0, upper=1, integer=True)
    stage.add([made <= big_m * on, made.sum() >= 3])
    stage.minimize(made @ [1, 4] + on @ [10, 2])
    assert solved(stage, solver=solver).cost.item() == pytest.approx(13, rel=1e-10)


@pytest.mark.parametrize("solver", [None, "piqp", "clarabel", "ipopt"])
@pytest.mark.parametrize("price", [1e6, 1e10, 1e13])
def test_a_steep_price_hides_no_other(price, solver):
    stage = ms.Stage()
    x, y = stage.variable("x"), stage.variable("y", lower=0, upper=4)
    stage.minimize(price * (x - 1) ** 2 + y)
    assert value(stage, "y", solver=solver) == pytest.approx(0, abs=1e-5)
    for limit in (5, 0.5):  # The soft row holds, and then it cannot.
        stage = ms.Stage()
        x, y = stage.variable("x", lower=1), stage.variable("y", lower=0, upper=4)
        stage.add(x <= limit, soft=price / 10)
        stage.minimize((y - 3) ** 2 + x)
        assert value(stage, "y", solver=solver) == pytest.approx(3, abs=1e-5)


@pytest.mark.parametrize("solver", [None, "clarabel", "ipopt"])
@pytest.mark.parametrize("conic", [False, True])
@pytest.mark.parametrize("loose", [1e8, 1e12, 1e18])
def test_a_limit_that_never_binds_changes_nothing(loose, conic, solver):
    stage = ms.Stage()
    h, s = stage.variable("h", lower=0, upper=loose), stage.variable("s", lower=0)
    stage.add([h + 2 * s >= 5, h + s <= loose])
    stage.minimize(rb.norm([h, s]) if conic else h**2 + s**2)
    assert solved(stage, solver=solver).cost.item() == pytest.approx(5**0.5 if conic else 5, rel=1e-7)


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize("binary", [False, True])
def test_rows_that_agree_but_for_rounding_are_solved(binary, solver):
    stage = ms.Stage()
    x = stage.variable("x")
    stage.add([x == -222.34033333, 1.01333353535354 * (x + 1714.007) == 1511.55585690236])
    stage.minimize(x + (stage.variable("other", lower=0, upper=1, integer=True) if binary else 0))
    assert value(stage, "x", solver=solver) == pytest.approx(-222.34033333, rel=1e-10)


@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("miss", [1e-8, 1e-5])
def test_rows_that_miss_by_more_are_infeasible(miss, curved):
    stage = ms.Stage()
    x = stage.variable("x", 2, lower=0)
    stage.add([x.sum() >= 1 + miss, x[0] + 2 * x[1] <= 1])
    stage.minimize((x**2).sum() if curved else x.sum())
    with pytest.raises(rb.InfeasibleError):
        solved(stage)


def test_a_ray_without_a_point_is_not_unbounded():
    stage = ms.Stage()
    x, u = stage.variable("x"), stage.variable("u")
    stage.add([x >= 6, x <= 5, rb.sin(x) <= 2, u >= 0])
    stage.minimize(rb.exp(x) - u)
    with pytest.raises(rb.InfeasibleError):
        solved(stage)


@pytest.mark.parametrize("solver", [None, "ipopt"])
@pytest.mark.parametrize(("reach", "start"), list(itertools.product([1e-4, 1.0, 300.0], [None, 0.0])))
def test_a_maximum_is_not_taken_for_a_minimum(reach, start, solver):
    stage = ms.Stage()
    stage.minimize(-(stage.variable("x", lower=-reach, upper=reach, start=start) ** 2))
    assert abs(value(stage, "x", solver=solver)) == pytest.approx(reach, rel=1e-6)
    stage = ms.Stage()
    x = stage.variable("x", 2, lower=-reach, upper=reach, start=start)
    stage.minimize(x[0] * x[1])
    assert solved(stage, solver=solver).cost.item() == pytest.approx(-(reach**2), rel=1e-6)


@pytest.mark.parametrize("in_rule", [False, True])
@pytest.mark.parametrize("weight", [1e-9, 1e-4, 1e6])
def test_a_strict_margin_is_tiny_whatever_the_rows_unit(weight, in_rule):
    stage = ms.Stage()
    y = stage.variable("y", lower=0, upper=10)
    stage.add((weight * y > 0) | (y >= 5) if in_rule else weight * y > 0)
    stage.minimize(y)
    assert 0 < value(stage, "y") < 1e-6


def test_a_strict_margin_does_not_grow_with_an_offset():
    stage = ms.Stage()
    start, end = stage.variable("time", 2, lower=1.7e9, upper=1.7e9 + 600)
    stage.add(end > start)
    stage.minimize(end - start)
    assert 0 < np.diff(value(stage, "time")).item() < 0.01


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_state_just_past_a_threshold_has_passed_it(unit):
    stage = ms.Stage()
    level, u = stage.state("level", lower=0, upper=10 * unit), stage.variable("u", lower=0, upper=9)
    stage.add([level.outgoing == level.incoming, rb.implies(level.incoming <= 2 * unit, u >= 5)])
    stage.add(rb.implies(level.incoming > 2 * unit, u >= 3))
    stage.minimize(u)
    levels = (2 + np.array([-1e-3, -1e-7, -1e-9, 0, 1e-14, 1e-9, 1e-8, 1e-7, 1e-6, 1e-3]))[:, None] * unit
    problem = ms.Problem([stage], [unit], penalty=1 / unit)
    path = ms.rollout(problem, levels[:, None], np.zeros((10, 1, 0)), initial_state=levels)
    assert path.value("u")[:, 0].tolist() == pytest.approx([5] * 5 + [3] * 5)


def test_a_condition_on_uncertainties_is_judged_as_in_a_projection():
    def least(rule, p):
        stage = ms.Stage()
        y = stage.variable("y", lower=0, upper=10)
        stage.add(rule(stage.uncertainty("p"), y))
        stage.minimize(y)
        return value(stage, "y", p)

    assert least(lambda p, y: (rb.log(p) >= 0) | (y >= 5), torch.tensor([-1.0])) == 5
    assert least(lambda p, y: (y >= 7 + rb.log(p)) | (y >= 9), torch.tensor([-1.0])) == 9
    assert least(lambda p, y: rb.implies(p <= 0.1, y >= 1), torch.tensor([0.1])) == 1
    assert least(lambda p, y: rb.implies(p <= 0.1, y >= 1), torch.tensor([0.1]).double()) == 0


@pytest.mark.parametrize("curved", [False, True])
def test_float32_marginals_are_met_to_within_their_rounding(curved):
    stage = ms.Stage()
    plan = stage.variable("plan", (2, 3), lower=0)
    stage.add([plan.sum(1) == stage.uncertainty("supply", 2), plan.sum(0) == stage.uncertainty("demand", 3)])
    stage.minimize((plan**2).sum() if curved else (plan * np.arange(6.0).reshape(2, 3) ** 2).sum())
    problem = ms.Problem([stage])
    marginals = torch.cat([torch.randn(12, 1, size).softmax(2) for size in (2, 3)], 2)
    plans = ms.rollout(problem, np.zeros((12, 1, 0)), marginals).value("plan")
    torch.testing.assert_close(torch.cat([plans.sum(3), plans.sum(2)], 2), marginals.double(), rtol=5e-7, atol=1e-10)
    marginals[:, :, 0] += 1e-5
    assert ms.rollout(problem, np.zeros((12, 1, 0)), marginals, on_failure="skip").failed.all()


def test_room_that_is_negative_by_rounding_is_none():
    stage = ms.Stage()
    y = stage.variable("y", 3, lower=0)
    stage.add(y.sum() <= stage.uncertainty("room"))
    stage.maximize(y.sum())
    room = np.array([0.3 - (0.1 + 0.2)])
    assert value(stage, "y", room, sampler=ms.JointSampler([[room]])).tolist() == [0, 0, 0]


def one_step(stage, state, uncertainty=(), **options):
    problem, scenario = ms.Problem([stage], state, **options), np.reshape(uncertainty, (1, 1, -1))
    return ms.rollout(problem, np.zeros((1, 1, 1)), scenario)


@pytest.mark.parametrize("stock", [1e6, 1e9, 1e12])
@pytest.mark.parametrize("kind", ["rule", "quadratic", "uncertain"])
def test_a_small_flow_beside_a_huge_stock_keeps_its_digits(kind, stock):
    stage = ms.Stage()
    store, demand = stage.state("store", lower=0, upper=2 * stock, target=False), stage.uncertainty("demand")
    x, y = stage.variable("x", lower=0, upper=stock), stage.variable("y", lower=0)
    stage.add(store.outgoing == store.incoming - x)
    if kind == "rule":
        stage.add([x >= 0.01, rb.implies(x > 0, y >= 12)])
        stage.minimize(y)
    elif kind == "quadratic":
        stage.add(x + y == 4)
        stage.minimize(3 * x**2 + y**2)
    else:
        stage.add([x + y >= demand, y <= 0.75 * demand])
        stage.minimize(9 * x + y)
    assert one_step(stage, [stock], 4.0).cost.item() == pytest.approx(12, rel=1e-7)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_with_no_sampler_a_scenario_sets_its_own_units(unit):
    """Making costs 1 a unit, and a miss 10 times its square, so the state follows its target at a fixed distance."""
    stage = ms.Stage()
    store, demand = stage.state("store", lower=0), stage.uncertainty("demand")
    made = stage.variable("made", 2, lower=0)
    stage.add(store.outgoing == store.incoming + made.sum() - demand)
    stage.minimize(made @ [1, 1e4] / unit)
    target = torch.full((1, 1, 1), 2 * unit, dtype=torch.float64, requires_grad=True)
    state = ms.rollout(ms.Problem([stage], [0], penalty_l2=10 / unit**2), target, [[[unit]]]).states[0, 1, 0]
    state.backward()
    assert (state.item() / unit, target.grad.item()) == pytest.approx((1.95, 1), rel=1e-6)


def test_a_state_carries_the_rounding_of_float32():
    stage = ms.Stage()
    store = stage.state("store", lower=0, upper=100, target=False)
    stage.add(store.outgoing == store.incoming - stage.uncertainty("taken"))
    taken, problem = torch.tensor([[[99.9], [0.09], [0.01]]]), ms.Problem([stage] * 3, [100])
    assert ms.rollout(problem, np.zeros((1, 3, 1)), taken).states[0, 3].item() == pytest.approx(0, abs=5e-5)
    assert one_step(stage, torch.tensor([0.7]), 0.7).states[0, 1].item() == pytest.approx(0, abs=1e-6)
    with pytest.raises(rb.InfeasibleError):
        one_step(stage, [0.7 - 1e-7], 0.7)


@pytest.mark.parametrize("slope", [1e-9, 1.0])
def test_a_cost_that_falls_for_ever_is_no_optimum(slope):
    stage = ms.Stage()
    x, y = stage.variable("x"), stage.variable("y", lower=1)
    stage.minimize(x**2 - slope * y)
    with pytest.raises(rb.SolverError, match="unbounded"):
        solved(stage)
    stage.minimize(x**2 - slope * rb.log(y))
    with pytest.raises(rb.SolverError, match=r"unbounded|there may be none"):
        solved(stage)


def small_stage(curved):
    stage = ms.Stage()
    x = stage.variable("x", 2, lower=0, upper=5)
    stage.add(x[0] + 2 * x[1] >= 5)
    stage.minimize((x**2).sum() if curved else x.sum())
    return stage, 5.0 if curved else 2.5


@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("fault", ["a broken row", "a false verdict"])
def test_a_broken_solver_is_overruled(fault, curved, monkeypatch):
    kind = BarrierSolver if curved else SimplexSolver
    solve, (stage, optimum) = kind.solve, small_stage(curved)

    def broken(*arguments):
        solution = solve(*arguments)
        solution.x[:] *= 0.999
        solution.outputs[:] *= 0.999
        if fault == "a false verdict":
            solution.status[:] = INFEASIBLE
        return solution

    monkeypatch.setattr(kind, "solve", broken)
    assert solved(stage).cost.item() == pytest.approx(optimum, rel=1e-8)


def test_if_every_solver_is_broken_the_stage_raises(monkeypatch):
    stage, _ = small_stage(curved=False)

    def halving(solve):
        return lambda *arguments: (lambda found: found._replace(x=found.x / 2))(solve(*arguments))

    for kind in choose(ms.Problem([stage]).backend(0, 1).linear.family):
        monkeypatch.setattr(kind, "solve", halving(kind.solve))
    with pytest.raises(rb.SolverError, match="did not pass the check") as caught:
        solved(stage)
    assert not isinstance(caught.value, rb.InfeasibleError)


def public_stage(file):
    """The stage of a public test program, and the program's arrays."""
    data, stage = np.load(file), ms.Stage()
    x = stage.variable("x", len(data["c"]), lower=data["lb"], upper=data["ub"])
    for row, low, high in zip(data["A"] @ x, data["lo"], data["hi"], strict=True):
        stage.add(row == low if low == high else [row >= low, row <= high])
    stage.minimize(data["c"] @ x + (0.5 * x @ (data["P"] @ x) if data["P"].any() else 0))
    return stage


def test_public_programs(cases):
    answers, wrong = json.loads((cases / "programs" / "answers.json").read_text()), {}
    for name, answer in answers.items():
        if name.startswith("mpc_WHLIPBAL") and not name.endswith("0"):  # These thirty differ only in their state.
            continue
        try:
            found = solved(public_stage(cases / "programs" / f"{name}.npz")).cost.item()
        except rb.InfeasibleError:
            found = None
        tolerance = 1e-5 if name == "parallel_rows" else 1e-6
        right = answer["optimum"]
        if found != (None if right is None else pytest.approx(right, rel=tolerance, abs=tolerance)):
            wrong[name] = found, answer["optimum"]
    assert not wrong


@pytest.mark.parametrize("steered", [False, True])
@pytest.mark.parametrize("miss", [3e-10, -8e-10])
def test_a_target_just_out_of_reach_is_not_met_at_the_cost_of_a_row(steered, miss):
    stage = ms.Stage()
    level, other = stage.state("level", target=steered), stage.state("other")
    stage.uncertainty("w")
    stage.add(level.outgoing == level.incoming)
    stage.add(other.outgoing == rb.exp(stage.variable("push", lower=-1, upper=1)))
    problem = ms.Problem([stage], [1.0, 1.0], penalty=1.0)
    path = ms.rollout(problem, np.array([[[1 + miss, 2.0]]]), np.zeros((1, 1, 1)))
    assert path.value("level").item() == pytest.approx(1.0, abs=2e-10)
    assert path.value("push").item() == pytest.approx(np.log(2), abs=1e-6)


def test_a_solver_that_is_listed_serves_stages(monkeypatch):
    calls = []

    class Counting(HighsSolver):
        name = "counting"

        def solve(self, theta, *others):
            calls.append(len(theta))
            return super().solve(theta, *others)

    monkeypatch.setattr(adapters, "Counting", Counting, raising=False)
    monkeypatch.setitem(SOLVERS, "counting", "rulebound.solvers.adapters:Counting")
    stage = ms.Stage()
    stage.maximize(stage.variable("y", 2, lower=0, upper=3) @ [1, -1])
    stage.add(stage["y"] @ [1, -2] <= 2)
    assert value(stage, "y", solver="counting") == pytest.approx([3, 0.5]) and calls


def test_rounding_is_followed_through_functions_of_uncertainties():
    stage = ms.Stage()
    y = stage.variable("y", 3, lower=0)
    stage.add(y.sum() <= stage.uncertainty("size") * (1 - stage.uncertainty("shares", 5).sum()))
    stage.maximize(y.sum())
    shares = torch.randn(12, 1, 5, generator=torch.Generator().manual_seed(0)).softmax(2)
    assert (shares.double().sum(2) > 1).any()
    problem, targets = ms.Problem([stage]), np.zeros((12, 1, 0))
    scenarios = torch.cat([torch.full((12, 1, 1), 3.0), shares], 2)
    assert ms.rollout(problem, targets, scenarios).value("y").abs().max() < 2e-6
    assert ms.rollout(problem, targets, scenarios * 1.0001, on_failure="skip").failed.all()
