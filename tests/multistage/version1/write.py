"""What the files in this folder hold. They were written by running this under release 923b8a8."""

from pathlib import Path

import torch

from rulebound import multistage as ms
from rulebound.problems import hydro, inventory

FOLDER = Path(__file__).parent


class OrderUpTo(ms.Policy):
    """A user's policy that holds its problem."""

    def __init__(self, problem):
        super().__init__()
        self.problem, self.risk, self.levels = problem, ms.CVaR(0.5), torch.nn.Parameter(torch.rand(4, 3) * 50)

    def forward(self, inputs, stage, memory):
        return self.levels[stage].expand(len(inputs), 3), memory


def problem_of(name):
    return inventory.load(penalty=100) if name == "inventory" else hydro.cascade(4, penalty=[2000, 1000, 500])


def train(problem, policy, **options):
    return ms.train(problem, policy, seed=0, batch_size=4, risk=ms.CVaR(0.5), **options)


def main():
    torch.manual_seed(0)
    makers = {"target": ms.TargetPolicy, "hydro": hydro.make_policy, "inventory": inventory.make_policy}
    policies = {name: make(problem_of(name), hidden=(3,), memory=None) for name, make in makers.items()}
    policies["own"], costs = OrderUpTo(problem_of("own")), {}
    for name, policy in policies.items():
        problem = problem_of(name)
        file = FOLDER / "checkpoint.pt" if name == "target" else None
        train(problem, policy, num_batches=5, checkpoint=file, record=ms.StopOnStall(77))
        costs[name] = ms.evaluate(problem, policy, problem.sample(3, seed=0)).costs.tolist()
    controller = ms.Controller(problem_of("target"), policies["target"])
    controller.step([20.0, 5.0, 3.0])
    state = controller.state_dict()
    torch.save({"state": state, "next": controller.step([9.0, 9.0, 9.0])["reservoir[1]_out"]}, FOLDER / "controller.pt")
    for policy in policies.values():
        policy.zero_grad()
    torch.save({"policies": policies, "costs": costs}, FOLDER / "whole.pt")
