import runpy
from pathlib import Path

import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms
from rulebound import plots
from tests.multistage.small_problems import CASES


def example(name):
    return runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")["main"]


def test_hydro(tmp_path):
    costs, report = example("hydro")(stages=12, output=tmp_path, paths=40, bound_seconds=1, num_batches=100)
    assert 0 < report.gap < 0.5
    assert costs["perfect foresight"] < costs["policy"] < 0.9 * costs["myopic"]
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [b"\x89PNG"] * 4


def test_risk_averse_hydro(tmp_path):
    neutral, averse = example("risk_averse_hydro")(tmp_path, months=6, weights=(0, 1), num_batches=120)
    assert averse.cost < neutral.cost and averse.mean > neutral.mean
    assert (tmp_path / "risk_frontier.png").is_file()


def test_battery(tmp_path):
    report, decisions, path = example("battery")(tmp_path, hours=8, test_days=30, num_batches=150)
    assert report.cost < 0 and list(report.breach_counts) == ["half full at midnight"]
    assert all(step["charge"] == 0 or step["discharge"] == 0 for step in decisions)
    assert [step["energy"] for step in decisions] == path.states[0, 1:, 0].tolist()


def test_plots_show_the_numbers():
    case = CASES["cascade"]
    problem = case.problem()
    policy = ms.TargetPolicy(problem)
    history = ms.train(problem, policy, num_batches=3)
    assert plots.training_curve(history).axes[0].lines[0].get_ydata().tolist() == history.cost
    path = ms.rollout(problem, policy, case.tree())
    (axes,) = plots.state_quantiles(path, ["volume[1]"]).axes
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.median(path.states.detach()[..., 1], axis=0))
    with pytest.raises(rb.ModelError, match="no state 'volume'"):
        plots.state_quantiles(path, ["volume"])
