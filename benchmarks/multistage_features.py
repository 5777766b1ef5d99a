"""Every other linear multistage feature, as users call it, on one thread and beside a peer where there is one."""

import io

import numpy as np
import torch
from common import CASES, best_time, report
from multistage_peers import Peers, training_pass, use_one_core

from rulebound import multistage as ms
from rulebound.problems import hydro

BOLIVIA = CASES / "hydro" / "bolivia"


def market(assets, stages=24):
    """Returns enter the coefficients, and fees the costs."""
    stage = ms.Stage()
    held, growth, fee = (
        stage.state("held", assets, lower=0),
        stage.uncertainty("growth", assets),
        stage.uncertainty("fee"),
    )
    buy, sell = stage.variable("buy", assets, lower=0), stage.variable("sell", assets, lower=0)
    stage.add([held.outgoing == growth * held.incoming + buy - sell, buy.sum() <= sell.sum()])
    stage.minimize(0.01 * fee * (buy + sell).sum() - 0.1 * held.outgoing @ np.linspace(1, 1.2, assets))
    return ms.Problem([stage] * stages, np.ones(assets), lambda n, rng: rng.lognormal(0, 0.1, (n, stages, assets + 1)))


def warehouses(nodes, stages=8):
    """A ring of nodes with shortcuts. Every twentieth can store."""
    generator, stage = np.random.default_rng(0), ms.Stage()
    stock, demand = stage.state("stock", nodes // 20, lower=0, upper=30), stage.uncertainty("demand", 10)
    make, lost = stage.variable("make", nodes, lower=0, upper=1.5), stage.variable("lost", nodes, lower=0)
    ring, across = (stage.variable(name, nodes, lower=-3, upper=3) for name in ("ring", "across"))
    supply = make + lost + ring - np.roll(ring, 1) + across - across[generator.permutation(nodes)]
    for i in range(nodes):
        stored = stock.outgoing[i // 20] - stock.incoming[i // 20] if i % 20 == 0 else 0
        stage.add(supply[i] - stored == demand[i % 10])
    stage.minimize(make @ generator.uniform(1, 5, nodes) + 50 * lost.sum() + 0.05 * stock.outgoing.sum())
    return ms.Problem([stage] * stages, np.full(nodes // 20, 5), lambda n, rng: rng.uniform(0.6, 1.4, (n, stages, 10)))


def started(problem, make=ms.TargetPolicy):
    torch.manual_seed(0)
    policy = make(problem)
    ms.train(problem, policy, num_batches=10, batch_size=4)
    return policy


def compare(name, ours, theirs, peer, target=1):
    report(
        f"{name}, against {peer}",
        theirs / ours,
        "×",
        at_least=target,
        note=f"{ours * 1e6:,.1f} and {theirs * 1e6:,.0f} µs",
    )


def rollouts(bolivia, bolivia_policy):
    """Seconds a stage, with policy and backward pass."""
    for name, problem in [
        ("3 reservoirs", hydro.cascade()),
        ("20 assets, random matrix and costs", market(20)),
        ("200 nodes", warehouses(200)),
    ]:
        inputs = problem, started(problem), problem.sample(60, seed=1)
        ours = best_time(lambda inputs=inputs: training_pass(*inputs), 0.2) / 60 / problem.horizon
        compare(f"Stage: {name}", ours, Peers(*inputs).highs(3), "HiGHS forward")
    large = warehouses(1000, stages=4)
    for name, problem, policy, window in [
        ("Stage: 1,000 nodes", large, started(large), 1),
        *((f"Bolivia, window {k}", bolivia, bolivia_policy, k) for k in (4, 24, 96)),
    ]:
        inputs = problem, policy, problem.sample(12, seed=1), window
        with torch.no_grad():
            forward = best_time(lambda inputs=inputs: ms.rollout(*inputs), 0.1) / 12 / problem.horizon
        both = best_time(lambda inputs=inputs: training_pass(*inputs), 0.1) / 12 / problem.horizon
        compare(f"{name}, forward", forward, Peers(*inputs).highs(3), "HiGHS forward")
        report("  with the backward pass", both * 1e6, "µs")
    squared = hydro.cascade(penalty_l2=5)
    inputs = squared, started(squared), squared.sample(60, seed=1)
    ours = best_time(lambda: training_pass(*inputs), 0.2) / 60 / 24
    compare("3 reservoirs, L2 penalty", ours, Peers(*inputs).cvxpylayers(), "cvxpylayers")


def foresight(name, problem, count):
    """The peer starts each scenario from the basis of the one before."""
    scenarios, targets = problem.sample(count, seed=1), torch.zeros(count, problem.horizon, problem.state_size)
    ours = best_time(lambda: ms.perfect_foresight(problem, scenarios), 0.2) / count / problem.horizon
    peers = Peers(problem.with_penalty(0), targets, scenarios, problem.horizon)
    compare(f"perfect_foresight, {name}", ours, peers.highs(count), "HiGHS forward", target=2)


def deployment(name, problem, policy):
    """The baseline calls the same policy, solves with warm HiGHS and reads the solution."""
    scenario, controller = problem.sample(1, seed=1), ms.Controller(problem, policy.eval())
    solves, inputs = Peers(problem, policy, scenario).highs_solves(1), np.zeros((1, ms.policy_input_dim(problem)))

    def ours():
        controller.reset()
        for revealed in scenario[0]:
            controller.step(revealed)

    def theirs():
        for t, solve in enumerate(solves):
            with torch.no_grad():
                given = torch.from_numpy(inputs)
                policy.restrict(policy(given, t)[0], given, t).numpy()
            np.array(solve().getSolution().col_value)

    times = (best_time(run, 0.2) / problem.horizon for run in (ours, theirs))
    compare(f"Controller.step, {name}", *times, "policy and HiGHS", target=2)
    return controller


def restart(controller):
    file = io.BytesIO()
    torch.save(controller.state_dict(), file)
    controller.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def main():
    use_one_core()
    problem, cascade = hydro.load(BOLIVIA), hydro.cascade()
    policy, scenarios = started(problem, hydro.make_policy), problem.sample(500, seed=1)
    rollouts(problem, policy)
    ours = best_time(lambda: ms.evaluate(problem, policy, scenarios), 0.2) / 500 / 96
    compare("evaluate, Bolivia", ours, Peers(problem, policy, scenarios[:3]).highs(), "HiGHS forward")
    foresight("Bolivia", problem, 12)
    foresight("200 nodes", warehouses(200, stages=24), 12)
    foresight("20 assets", market(20), 40)
    foresight("3 reservoirs, 24 stages", cascade, 200)
    foresight("3 reservoirs, 240 stages", hydro.cascade(240), 100)
    deployment("3 reservoirs", cascade, started(cascade))
    controller = deployment("Bolivia", problem, policy)
    report("Saving and loading that controller", 1e3 * best_time(lambda: restart(controller), 0.1), "ms")
    report("Reading Bolivia", 1e3 * best_time(lambda: hydro.load(BOLIVIA), 0.1), "ms")
    report("  and calibrating it", 1e3 * best_time(lambda: hydro.load(BOLIVIA).penalty, 0.1), "ms")
    report("Building a problem with 5,000 rows a stage", 1e3 * best_time(lambda: warehouses(5000), 0.1), "ms")


if __name__ == "__main__":
    main()
