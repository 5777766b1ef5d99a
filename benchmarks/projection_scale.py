"""The exact projection on hard models, on a portfolio against SCIP, and at ten times the size. One thread."""

import importlib
import signal
import sys
import threading
import time
import timeit

import numpy as np
import pyscipopt
import torch
from common import CASES, ROOT, best_time, report
from projection_cases import batch_of, casefiles, compare, forward_backward, load, resident

import rulebound as rb
from rulebound.problems import dispatch

sys.path.append(str(ROOT / "examples"))
portfolio = importlib.import_module("portfolio")
SCIP_SECONDS = 3.0  # For each set of inputs, and the cap on one sample.


def hard_cases():
    slowest = 0.0
    for path in sorted((CASES / "projection" / "hard").glob("*.json")):
        case, start = casefiles.load(path), time.perf_counter()
        result = rb.project(casefiles.build(case), case["inputs"])
        slowest = max(slowest, time.perf_counter() - start)
        for found, status, expected in zip(result.distance, result.status, case["distance"], strict=True):
            assert status == (rb.Status.INFEASIBLE if expected is None else rb.Status.OPTIMAL)
            assert expected is None or abs(found - expected) <= casefiles.tolerance(case, expected)
    report("hard cases: the slowest file, building included", slowest, "s", at_most=5)


def scip_portfolio(x, previous):
    """Seconds to solve, and the weights if it finished. The objective is scaled up to suit SCIP's tolerances."""
    model = pyscipopt.Model()
    model.hideOutput()
    model.setParam("limits/time", SCIP_SECONDS)
    weights, trades, squares = ([model.addVar(ub=ub) for _ in x] for ub in (1, 1, None))
    held = [model.addVar(vtype="B") for _ in x]
    for w, trade, square, z, target, before in zip(weights, trades, squares, held, x, previous, strict=True):
        for row in (w <= z, w >= portfolio.LEAST_WEIGHT * z, trade >= w - before, trade >= before - w):
            model.addCons(row)
        model.addCons(100 * (w - target) ** 2 <= square)
    model.addCons(sum(weights) == 1)
    model.addCons(sum(held) <= portfolio.MOST_HELD)
    model.addCons(sum(trades) <= portfolio.MOST_TURNOVER)
    model.setObjective(sum(squares))
    start = time.perf_counter()
    model.optimize()
    is_done = model.getStatus() == "optimal"
    return time.perf_counter() - start, np.array([model.getVal(w) for w in weights]) if is_done else None


def check_portfolio(distance, weights, x, previous):
    """SCIP's distance is ours, unless its tolerance let it hold a set of assets that the turnover rule forbids."""
    sold = previous[weights < portfolio.LEAST_WEIGHT / 2].sum()
    least_turnover = 2 * sold + 1 - previous.sum()
    excess = distance - np.linalg.norm(weights - x)
    assert abs(excess) < 1e-4 or (excess > 0 and least_turnover > portfolio.MOST_TURNOVER)


def portfolios():
    torch.manual_seed(0)
    net = rb.constrained_model(portfolio.Allocator(), portfolio.make_model(), leak=0.1)
    for name in ("untrained", "trained"):
        with torch.no_grad():
            days = list(portfolio.simulate(net, 200, 5))
            order = torch.randperm(1000)
            x = torch.cat([net.backbone(*day[:2]) for day in days])[order].double().numpy()
            previous = torch.cat([day[1] for day in days])[order].double().numpy()
        result = net.layer.project(x, previous=previous)
        ours = best_time(forward_backward(net.layer, x, {"previous": previous}), 0) / len(x)
        times, capped = [], 0
        while sum(times) < SCIP_SECONDS or len(times) < 3:
            k = len(times)
            seconds, weights = scip_portfolio(x[k], previous[k])
            if weights is not None:
                check_portfolio(result.distance[k], weights, x[k], previous[k])
            times, capped = [*times, seconds], capped + (weights is None)
        proved = (result.status == rb.Status.OPTIMAL).sum()
        stopped = f"{capped} of {len(times)} samples stopped at {SCIP_SECONDS:g} s" * bool(capped)
        note = f"{proved} of {len(x)} proved nearest"
        compare(f"portfolio, {name} network: against SCIP", ours, np.mean(times), 100, "ms", stopped, note)
        if name == "untrained":
            portfolio.train(net, 100)


def fleet_of(copies, jitter, rng):
    limits = np.tile(dispatch.load().power[:, [0, -1]], (copies, 1)) * rng.uniform(
        1 - jitter, 1 + jitter, (73 * copies, 1)
    )
    model = rb.DisjunctiveModel(len(limits))
    model.set_bounds(0, limits[:, 1])
    model.add(model.outputs.sum() == model.parameter("demand"))
    model.add([(unit == 0) | (unit >= least) for unit, least in zip(model.outputs, limits[:, 0], strict=True)])
    return model, limits[:, 1]


def large_fleets():
    rng = np.random.default_rng(0)
    for copies, jitter in ((1, 0), (10, 0), (10, 0.1), (100, 0.1)):
        model, capacity = fleet_of(copies, jitter, rng)
        layer, count = rb.DisjunctiveProjectionLayer(model), 64 // min(copies, 8)
        demand = {"demand": rng.uniform(0.2, 0.85, count) * capacity.sum()}
        inputs = rng.uniform(-0.2, 1.2, (count, len(capacity))) * capacity, rng.normal(size=(count, len(capacity))) / 10
        assert all((layer.project(x, **demand).status == rb.Status.OPTIMAL).all() for x in inputs)
        seconds = max(best_time(forward_backward(layer, x, demand), 0) / count for x in inputs)
        name = f"dispatch, {len(capacity):,} {'different ' * bool(jitter)}units: worse of spread and near-zero inputs"
        report(name, seconds * 1e3, "ms", at_most=50 if copies == 10 else None)


def growth():
    case = load("obstacles")
    layer = rb.DisjunctiveProjectionLayer(casefiles.build(case))
    small, large = (best_time(forward_backward(layer, *batch_of(case, count)), 0) for count in (512, 5120))
    report("exact projection: time for ten times the batch", large / small, "x", at_most=12)

    def build_and_solve(size):
        model = rb.DisjunctiveModel(size)
        model.add([(x <= 0.25) | (x >= 0.75) for x in model.outputs])
        rb.project(model, np.random.default_rng(0).random((100, size)))

    # `timeit` pauses the garbage collector, whose first full pass would fall between the two sizes.
    seconds = [timeit.timeit(lambda size=size: build_and_solve(size), number=1) for size in (2000, 20_000)]
    report("exact projection: build and solve, ten times the rules", seconds[1] / seconds[0], "x", at_most=20)


def leaks():
    case = load("five_rules")
    call = forward_backward(rb.DisjunctiveProjectionLayer(casefiles.build(case)), *batch_of(case, 4))
    marks = []
    for count in (2000, 100_000):
        for _ in range(count):
            call()
        marks.append(resident("VmRSS"))
    report("exact projection: memory growth over 100,000 calls", marks[1] - marks[0], "MB", at_most=1)


def interrupt():
    model = rb.DisjunctiveModel(16)
    model.set_bounds(0, 14.9)
    y = model.outputs
    model.add([(y[i] + 1 <= y[j]) | (y[j] + 1 <= y[i]) for i in range(16) for j in range(i)])
    x = np.random.default_rng(0).uniform(0, 15, (1000, 16))
    rb.project(model, x[:0], max_nodes=10**12)
    threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    start = time.perf_counter()
    try:
        rb.project(model, x, max_nodes=10**12)
    except KeyboardInterrupt:
        report("exact projection: from Ctrl-C to its exception", time.perf_counter() - start - 0.3, "s", at_most=1)


def refusal():
    model, _ = fleet_of(1, 0, np.random.default_rng(0))
    start = time.perf_counter()
    try:
        rb.DisjunctiveProjectionLayer(model, formulation="dnf")
    except rb.ModelError:
        report("refusing a DNF of 2^73 combinations", time.perf_counter() - start, "s", at_most=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rb.project(rb.DisjunctiveModel(1), [0.0])  # Loads the kernel.
    for measure in (hard_cases, portfolios, large_fleets, growth, leaks, interrupt, refusal):
        measure()
