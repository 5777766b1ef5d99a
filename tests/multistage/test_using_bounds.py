"""What a bound is used for: water values, its policy, gaps, cycles, and going on from a file or on several ranks."""

import copy
import io
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound import plots
from rulebound.problems import hydro


def reservoir(sampler=None, stages=2, initial=0, *, target=True, **options):
    stage = ms.Stage()
    volume, rain = stage.state("volume", lower=0, upper=8, target=target), stage.uncertainty("rain")
    water, thermal, spill = (stage.variable(name, lower=0) for name in ("hydro", "thermal", "spill"))
    stage.add([volume.outgoing == volume.incoming + rain - water - spill, water + thermal == 6])
    stage.minimize(rb.maximum(5 * thermal, 9 * thermal - 8))
    start = initial if callable(initial) else [initial]
    return ms.Problem([stage] * stages, start, sampler or ms.JointSampler([[6], [2, 10]]), **options)


def endless():
    stage = ms.Stage()
    level, inflow, demand = stage.state("level", lower=5, upper=15), stage.uncertainty("in"), stage.uncertainty("out")
    water, thermal, spill = (stage.variable(name, lower=0) for name in ("hydro", "thermal", "spill"))
    stage.add([level.outgoing == level.incoming - water - spill + inflow, water + thermal == demand])
    stage.minimize(10 * spill + thermal)
    return ms.Problem([stage], [10], ms.JointSampler([[[0, 7.5], [5, 5], [10, 2.5]]]), discount=0.9, cycle=0)


@pytest.fixture(scope="module")
def cascade():
    problem = hydro.cascade(12)
    return problem, ms.lower_bound(problem, max_seconds=None, max_iterations=40)


def test_water_values_are_those_of_one_more_unit():
    bound = ms.lower_bound(reservoir())
    assert bound.cost_to_go(1, [0, 2, 3, 4]) == pytest.approx([14, 5, 2.5, 0])
    assert bound.marginal_values(1, [0, 2, 3, 4, 8])[:, 0] == pytest.approx([4.5, 2.5, 2.5, 0, 0])
    assert bound.cost_to_go(2, [[1]]) == 0 and bound.cost_to_go(0, {"volume": 0}) == pytest.approx(bound.value)
    assert bound.cost_to_go(1, [-3]) == np.inf and np.isnan(bound.marginal_values(1, [-3]))
    (line,) = plots.water_values(bound, 1).axes[0].lines
    assert np.interp([1, 3, 5], *line.get_data()) == pytest.approx([4.5, 2.5, 0])
    assert plots.bound_curve(bound).axes[0].lines[0].get_ydata()[-1] == bound.value


def test_water_values_are_right_where_no_good_path_goes():
    rains, levels = np.array([0, 3, 7]), np.arange(9)
    bound, values = ms.lower_bound(reservoir(ms.JointSampler([rains] * 8), 8)), np.zeros(9)
    thermal = np.maximum(6 + levels[:, None] - levels[:, None, None] - rains, 0)  # By level, level kept and rain.
    costs = np.where(thermal > 6, np.inf, np.maximum(5 * thermal, 9 * thermal - 8))
    for stage in range(7, -1, -1):
        values = (costs + values[:, None]).min(1).mean(1)
        assert bound.cost_to_go(stage, levels) == pytest.approx(values, rel=1e-4)
        assert bound.marginal_values(stage, levels[:-1] + 0.5)[:, 0] == pytest.approx(-np.diff(values), abs=1e-2)


def test_markov_costs_depend_on_the_node_before():
    bound = ms.lower_bound(reservoir(ms.MarkovSampler([[5, 7], [2, 10]], [[[0.25, 0.75]], [[0.9, 0.1], [0.2, 0.8]]])))
    costs = [bound.cost_to_go(1, [0], node=node).item() for node in (0, 1, None)]
    assert costs == pytest.approx([0.9 * 28, 0.2 * 28, 0.375 * 28])


@pytest.mark.parametrize("options", [{}, {"penalty": 1e-3}, {"target": False}, {"penalty_l2": 1.0}])
def test_the_policy_follows_the_cuts_whatever_the_problems_penalty(options):
    problem = reservoir(ms.JointSampler([[6], [0, 1]]), **options)
    report = ms.evaluate(problem, ms.lower_bound(problem).policy(), [[[6], [0]], [[6], [1]]])
    assert report.cost == pytest.approx(41.5 - 8)


def test_a_controller_acts_as_evaluate_does_and_takes_the_cuts_with_it(cascade):
    problem, bound = cascade
    scenarios = problem.sample(3, seed=1) * [[[1]], [[1]], [[1.07]]]
    states = ms.evaluate(problem, bound.policy(), scenarios).states
    for scenario, expected in zip(scenarios, states, strict=True):
        controller = ms.Controller(problem, bound.policy())
        for t, outcome in enumerate(scenario):
            if t == 5:
                torch.save(controller.state_dict(), file := io.BytesIO())
                controller = ms.Controller(problem, ms.lower_bound(problem, max_iterations=1).policy())
                controller.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            controller.step(outcome)
            assert controller.state == pytest.approx(expected[t + 1], abs=1e-7)
    for again in (copy.deepcopy(bound.policy()), pickle.loads(pickle.dumps(bound)).policy()):
        assert ms.evaluate(problem, again, scenarios).states == pytest.approx(states, abs=1e-7)


@pytest.mark.parametrize("solves", [10**6, 0])
def test_the_gap_is_unbiased_and_far_surer_than_the_cost(monkeypatch, solves):
    monkeypatch.setattr("rulebound.multistage.bounds.gap._LINEAR_SOLVES", solves)
    monkeypatch.setattr("rulebound.multistage.bounds.gap._OTHER_SOLVES", solves)
    problem = hydro.cascade(5).with_penalty(1000.0)
    outcomes = np.array([layer.outcomes for layer in problem.graph().layers])
    tree = outcomes[np.arange(5), np.indices([5] * 5).reshape(5, -1).T]
    bound = ms.lower_bound(problem, max_iterations=6)

    def policy(inputs):
        return 0.6 * inputs[:, 3:]

    exact = ms.evaluate(problem, policy, tree).cost / bound.value - 1
    report = ms.evaluate(problem, policy, problem.sample(400, seed=0), bound=bound)
    assert abs(report.gap - exact) < 3 * report.gap_stderr < report.stderr / bound.value * 3


def test_nodes_that_look_alike_leave_the_gap_uncorrected():
    problem = reservoir(ms.MarkovSampler([[6, 6], [2, 10]], [[[0.5, 0.5]], [[1, 0], [0, 1]]]))
    bound = ms.lower_bound(problem)
    report = ms.evaluate(problem, bound.policy(), problem.sample(50, seed=0), bound=bound)
    assert (report.gap, report.gap_stderr) == pytest.approx((report.cost / 10 - 1, report.stderr / 10))


def test_the_cuts_own_gap_has_a_small_error(cascade):
    problem, bound = cascade
    report = ms.evaluate(problem, bound.policy(), problem.sample(200, seed=0), bound=bound)
    assert 0 < report.gap < 0.02 and report.gap_stderr < 0.1 * report.stderr / report.cost


def test_cuts_along_a_policys_paths_are_tight_there():
    problem = reservoir(ms.JointSampler([[8], [0], [0, 1]]), 3, initial=6, penalty=100.0)
    own, guided = (ms.lower_bound(problem, policy, max_iterations=1) for policy in (None, lambda x: 0 * x[:, 1:] + 4))
    assert guided.cost_to_go(1, [10]) == pytest.approx(7.5) and own.cost_to_go(1, [10]) < 7


def test_a_cycle_has_its_published_value_and_no_end():
    problem = endless()
    bound = ms.lower_bound(problem)
    assert bound.stopped == "converged" and 119.166 < bound.value < 119.1667
    assert bound.cost_to_go(1000, [10]) == pytest.approx(bound.value)
    report = ms.evaluate(problem, bound.policy(), problem.sample(20, seed=0), bound=bound)
    short = problem.with_horizon(5)
    assert abs(report.gap) < 1e-5 and abs(ms.evaluate(short, bound.policy(), short.sample(9), bound=bound).gap) < 1e-5
    controller = ms.Controller(problem, bound.policy())
    steps = [controller.step([0, 7.5] if t % 2 else [10, 2.5]) for t in range(2 * problem.horizon)]
    assert controller.stage == 2 * problem.horizon and steps[-1] == pytest.approx(steps[-3])


def test_a_cycle_trains():
    problem = reservoir(ms.JointSampler([[8, 10], [0, 2]]), discount=0.8, cycle=0).with_horizon(20)
    policy, bound, scenarios = ms.TargetPolicy(problem), ms.lower_bound(problem), problem.sample(100, seed=1)
    ms.train(problem, policy, num_batches=60, seed=0)
    assert -1e-6 < ms.evaluate(problem, policy, scenarios, bound=bound).gap < 0.05


def test_work_goes_on_from_a_file_or_a_bound(tmp_path):
    problem, file = hydro.cascade(12), tmp_path / "cuts.npz"
    first = ms.lower_bound(problem, max_iterations=3, checkpoint=file)
    loaded, states = ms.Bound.load(file, hydro.cascade(12)), [[50, 20, 5]]
    assert (loaded.values, loaded.cuts, loaded.stopped) == (first.values, first.cuts, "max_iterations")
    assert loaded.cost_to_go(4, states) == pytest.approx(first.cost_to_go(4, states))
    for options in ({"start": first}, {"checkpoint": file}):
        second = ms.lower_bound(problem, max_iterations=3, **options)
        assert second.values[:3] == first.values and len(second.values) == 6 and second.value > first.value
    with pytest.raises(rb.ModelError, match="other stages, outcomes or discount"):
        ms.lower_bound(hydro.cascade(12, discount=0.99), checkpoint=file)
    assert ms.Bound.load(file, problem).value == second.value
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(rb.ModelError, match="is damaged"):
        ms.Bound.load(file, problem)


def test_ctrl_c_keeps_the_bound_so_far(tmp_path):
    calls = itertools.count()

    def policy(inputs):
        if next(calls) == 30:
            raise KeyboardInterrupt
        return inputs[:, 3:]

    problem = hydro.cascade(12, penalty=1.0)
    bound = ms.lower_bound(problem, policy, checkpoint=tmp_path / "cuts.npz")
    assert bound.stopped == "interrupt" and len(bound.values) == 4
    assert ms.Bound.load(tmp_path / "cuts.npz", problem).value == bound.value


def test_cuts_hold_from_another_initial_state(tmp_path):
    ms.lower_bound(reservoir()).save(tmp_path / "cuts.npz")
    assert ms.Bound.load(tmp_path / "cuts.npz", reservoir(initial=8)).value == 0


def test_a_seed_fixes_the_result_and_threads_do_no_harm(cascade):
    problem, bound = cascade
    assert ms.lower_bound(problem, max_seconds=None, max_iterations=40).values == bound.values
    states, threads = np.random.default_rng(0).uniform(0, 25, (500, 3)), torch.get_num_threads()
    try:
        costs = [torch.set_num_threads(count) or bound.cost_to_go(3, states) for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert costs[0] == pytest.approx(costs[1], rel=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ms.lower_bound(reservoir(lambda count, _: np.ones((count, 2, 1)))), "does not show them"),
        (lambda _: ms.lower_bound(reservoir(initial=lambda count, _: np.ones(count))), "the problem samples it"),
        (lambda _: ms.lower_bound(reservoir(), risk=ms.CVaR(0.9)), "bound the mean cost"),
        (lambda b: ms.evaluate(b.problem, b.policy(), [[[6], [2]]], bound=b, risk=ms.CVaR(0.9)), "bound the mean cost"),
        (lambda b: ms.evaluate(b.problem, b.policy(), [[[6], [3]]], bound=b), "stage 1 of scenario 0 has an outcome"),
        (lambda b: ms.evaluate(reservoir(discount=0.5), b.policy(), [[[6], [2]]], bound=b), "other stages, outcomes"),
        (lambda b: ms.Controller(hydro.cascade(2), b.policy()), "do not fit"),
        (lambda b: b.cost_to_go(3, [0]), "stage must be a whole number from 0 to 2"),
        (lambda b: b.cost_to_go(1, [[0, 1]]), r"shape \[B, 1\]"),
    ],
)
def test_what_cannot_be_proved_is_refused(call, message):
    with pytest.raises(rb.ModelError, match=message):
        call(ms.lower_bound(reservoir()))


def test_two_ranks_share_their_cuts(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    alone = ms.lower_bound(problem := hydro.cascade(6), max_seconds=None)
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (ms.Bound.load(tmp_path / f"{rank}.npz", problem) for rank in range(2))
    assert first.values == second.values and first.paths[0] == 2
    assert first.stopped == "converged" and first.value == pytest.approx(alone.value, rel=1e-5)


if __name__ == "__main__":
    folder, own = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=own, world_size=2)
    ms.lower_bound(hydro.cascade(6), checkpoint=folder / "shared.npz").save(folder / f"{own}.npz")
    torch.distributed.destroy_process_group()
