import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.small_problems import CASES, hydro_thermal

RESUME = """
import pickle, sys, torch
from rulebound import multistage as ms
problem, rest = pickle.load(open(sys.argv[1] + "/problem", "rb"))
controller = ms.Controller(problem, ms.TargetPolicy(problem, memory="lstm"))
controller.load_state_dict(torch.load(sys.argv[1] + "/state", weights_only=True))
pickle.dump([controller.step(w) for w in rest], open(sys.argv[1] + "/decisions", "wb"))
"""


def hydro(initial=(4,)):
    stage = ms.Stage()
    hydro_thermal(stage, 0, 1)
    return ms.Problem([stage] * 3, initial, ms.JointSampler([[1, 5]] * 3))


class Keep(nn.Module):
    def forward(self, inputs):
        return inputs[:, 1:]


def test_a_controller_restarted_in_a_new_process_decides_as_a_rollout_does(tmp_path):
    stage = ms.Stage()
    CASES["cascade"].kind(stage, 0, 1)
    problem = ms.Problem([stage] * 8, [30, 10], ms.JointSampler(CASES["cascade"].outcomes * 2), penalty=15)
    policy, scenario = ms.TargetPolicy(problem, memory="lstm"), problem.sample(1, seed=1)
    nn.init.normal_(policy.head.weight, std=0.1)
    policy.expect_risk()
    controller = ms.Controller(problem, policy)
    decisions = [controller.step(w) for w in scenario[0, :3]]
    state = controller.state_dict()
    decisions += [controller.step(w) for w in scenario[0, 3:]]
    path = ms.rollout(problem, policy, scenario)
    for name in ("volume", "flow", "spill", "thermal"):
        np.testing.assert_array_equal([step[name] for step in decisions], path.value(name)[0].detach())

    torch.save(state, tmp_path / "state")
    (tmp_path / "problem").write_bytes(pickle.dumps((problem.with_penalty(1000), scenario[0, 3:])))
    subprocess.run([sys.executable, "-c", RESUME, tmp_path], check=True)
    np.testing.assert_equal(pickle.loads((tmp_path / "decisions").read_bytes()), decisions[3:])


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_the_cost_so_far_is_discounted_through_every_round_of_a_cycle(memory):
    stage = ms.Stage()
    hydro_thermal(stage, 0, 1)
    problem = ms.Problem([stage] * 2, [4], ms.JointSampler([[1, 5]] * 2), discount=0.5, cycle=0)
    torch.manual_seed(0)
    policy, scenario = ms.TargetPolicy(problem, memory=memory), problem.sample(1, seed=1)[:, :8]
    nn.init.normal_(policy.head.weight, std=0.01)
    policy.expect_risk()
    controller, volumes, costs = ms.Controller(problem, policy), [], []
    for w in scenario[0]:
        volumes.append(controller.step(w)["volume"])
        costs.append(controller.subproblem.cost[0])
    assert controller.state_dict()["memory"][1].item() == pytest.approx(costs @ 0.5 ** np.arange(8))
    np.testing.assert_allclose(volumes, ms.evaluate(problem, policy, scenario).states[0, 1:, 0], atol=1e-9)


def test_measurements_override_the_plan_and_the_horizon_is_final():
    controller = ms.Controller(hydro(), Keep())
    assert controller.step([2.0]) == {"volume": 4, "hydro": 2, "thermal": 4, "spill": 0}
    assert controller.subproblem.cost == [20]
    assert controller.step({"rain": 1}, state={"volume": 7}, stage=2)["volume"] == 7
    with pytest.raises(rb.ModelError, match="stage 3 is past the horizon"):
        controller.step([2.0])
    controller.reset()
    assert (controller.stage, controller.state) == (0, [4])


def test_a_failed_step_changes_nothing():
    controller = ms.Controller(hydro(), Keep())
    controller.step(1.0)
    with pytest.raises(rb.InfeasibleError, match="stage 2"):
        controller.step([-9.0], state=[1.0], stage=2)
    for wrong in ([1.0, 2.0], [np.nan], {"snow": 1}):
        with pytest.raises(rb.ModelError, match="the uncertainty"):
            controller.step(wrong)
    assert (controller.stage, controller.step([1.0])["volume"]) == (1, 4)


def test_a_sampled_initial_state_must_be_measured():
    controller = ms.Controller(hydro(lambda count, rng: rng.random((count, 1))), Keep())
    with pytest.raises(rb.ModelError, match="needs the measured one"):
        controller.step([1.0])
    assert controller.step([1.0], state=[0.5])["volume"] == 0.5


def test_a_foreign_state_is_refused():
    controller = ms.Controller(hydro(), Keep())
    other = ms.Controller(CASES["backlog"].problem(), Keep()).state_dict()
    for state, message in [({}, "is not a"), (other, "another problem"), (other | {"version": 3}, "format 3")]:
        with pytest.raises(rb.ModelError, match=message):
            controller.load_state_dict(state)
