"""Two ranks under torchrun, on loopback. Run as a script, this file is what each rank does."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms
from rulebound.multistage.rollouts import ranks
from rulebound.problems import hydro
from tests.multistage.small_problems import CASES
from tests.multistage.test_failures import SCENARIOS, tight_problem


def work(rank, folder):
    """What must come out the same whether one process does it or two."""
    case, results = CASES["cascade"], {}
    problem = case.problem()
    for name, risk in [("mean", None), ("tail", ms.CVaR(0.6))]:
        torch.manual_seed(rank)  # The first rank's weights and seed must prevail.
        policy = ms.TargetPolicy(problem, hidden=(8,))
        evaluation = ms.RolloutEvaluation(problem, case.tree(), stride=2)
        history = ms.train(
            *(problem, policy),
            batch_size=7,
            risk=risk,
            optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-5),
            record=[evaluation, lambda log, iteration, policy: iteration == 4 and rank == last_rank()],
            checkpoint=folder / f"{name}{last_rank()}.pt",
        )
        results[name] = [parameter.grad for parameter in policy.parameters()], history.cost, evaluation.costs
    results["costs"] = torch.tensor(ms.evaluate(problem, policy, case.tree()[:1]).costs)
    try:
        ms.evaluate(tight_problem(), torch.zeros(3, 2, 1), SCENARIOS)
    except rb.InfeasibleError as error:
        results["failed"] = error.subproblem.scenario
    return results


def last_rank():
    return int(os.environ.get("WORLD_SIZE", "1")) - 1


def test_two_ranks_reproduce_one_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "GLOO_SOCKET_IFNAME": loopback,
    }
    expected = work(0, tmp_path)
    subprocess.run([sys.executable, *launch, __file__, tmp_path], check=True, env=environment, timeout=1200)
    found = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert found[0].pop("timed") == found[1].pop("timed")
    torch.testing.assert_close(found[0].pop("ddp"), found[1].pop("ddp"))
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-9, atol=1e-9)
    assert len(expected["mean"][1]) == 4 and expected["failed"] == 1 and expected["tail"][0][0].any()


def like_nccl():
    """Make the default group refuse CPU tensors, and every group tensors that are not contiguous."""

    def guarded(collective):
        def call(tensor, *arguments, group=None):
            assert group is not None and (isinstance(tensor, list) or tensor.is_contiguous())
            return collective(tensor, *arguments, group=group)

        return call

    names = "broadcast", "all_reduce", "all_gather_object"
    changes = {name: guarded(getattr(torch.distributed, name)) for name in names}
    ranks.dist = SimpleNamespace(**vars(torch.distributed) | changes | {"get_backend_config": lambda: "cuda:nccl"})


def refuse_different_scenarios(rank):
    problem = hydro.cascade(3)
    policy = hydro.make_policy(problem)
    assert all(buffer.is_contiguous() for buffer in policy.buffers())
    with pytest.raises(rb.ModelError, match="ranks 0 and 1 have different scenarios"):
        ms.evaluate(problem, policy, problem.sample(4, seed=rank))
    with pytest.raises(
        rb.ModelError, match="must have shape"
    ):  # The rank whose scenarios are right is not left waiting.
        ms.evaluate(problem, policy, problem.sample(4, seed=0)[:, rank:])
    problem.sampler = lambda count, generator: np.full((count, 3, 3), 5.0 + rank)
    with pytest.raises(rb.ModelError, match="ranks 0 and 1 have different scenarios"):
        ms.train(problem, policy, num_batches=1)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    like_nccl()
    rank, folder = torch.distributed.get_rank(), Path(sys.argv[1])
    results, problem = work(rank, folder), CASES["cascade"].problem()
    refuse_different_scenarios(rank)
    results["timed"] = ms.train(problem, ms.TargetPolicy(problem), max_seconds=0.2).cost
    wrapped = torch.nn.parallel.DistributedDataParallel(ms.TargetPolicy(problem))
    ms.rollout(problem, wrapped, problem.sample(4, seed=rank)).objective.mean().backward()
    results["ddp"] = wrapped.module.head.weight.grad
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()
