"""Time for each kind of stage and window, by default and through the library solver, and AC beside plain Ipopt.

python benchmarks/stages.py
"""

import time

import casadi
import numpy as np
import torch
from common import CASES, best_time, report

import rulebound as rb
from rulebound import multistage as ms
from rulebound.modeling.lowering import to_casadi
from rulebound.problems import hydro, inventory
from rulebound.solvers.libraries import workers

BOLIVIA = CASES / "hydro" / "bolivia"
HORIZON = 12


def vehicle(kind, **options):
    """A point mass in three dimensions that is to follow a gusty course."""
    stage = ms.Stage()
    place, speed = stage.state("place", 3, target=False), stage.state("speed", 3, lower=-4, upper=4)
    push, gust = stage.variable("push", 3, lower=-2, upper=2), stage.uncertainty("gust", 3)
    drag = 0.1 * speed.outgoing * rb.sqrt(1 + (speed.outgoing**2).sum()) if kind == "nonlinear" else 0
    stage.add(place.outgoing == place.incoming + 0.3 * speed.outgoing)
    stage.add(speed.outgoing == speed.incoming + 0.3 * (push + gust - drag))
    if kind == "conic":
        stage.add(rb.norm(push) <= 2)
    stage.minimize((place.outgoing**2).sum() + (rb.norm(push) if kind == "conic" else (push**2).sum()))
    return ms.Problem(
        [stage] * HORIZON, [3, -2, 1, 0, 0, 0], lambda n, rng: rng.normal(size=(n, HORIZON, 3)), **options
    )


def commitment(units, **options):
    stage, sizes = ms.Stage(), np.linspace(10, 30, units)
    volume, rain = stage.state("volume", lower=0, upper=300), stage.uncertainty("rain")
    water, spill, deficit = (stage.variable(name, lower=0) for name in ("water", "spill", "deficit"))
    thermal = stage.variable("thermal", units, lower=0, upper=sizes)
    stage.add(
        [volume.outgoing == volume.incoming + rain - water - spill, water + thermal.sum() + deficit == 14 * units]
    )
    stage.add([(power == 0) | (power >= 0.6 * size) for power, size in zip(thermal, sizes, strict=True)])
    stage.minimize(thermal @ np.linspace(20, 90, units) + 500 * deficit)
    return ms.Problem([stage] * HORIZON, [100], lambda n, rng: rng.uniform(0, 12 * units, (n, HORIZON, 1)), **options)


def seconds_a_stage(problem, policy, count, window):
    """A rollout and its backward pass, for each scenario and stage."""
    scenarios = problem.sample(count, seed=0)

    def run():
        ms.rollout(problem, policy, scenarios, window).objective.sum().backward()

    return best_time(run, 0.2) / (count * problem.horizon)


def compare(name, build, library, count, windows):
    own = build()
    policy, other = ms.TargetPolicy(own), build(solver=library, penalty=own.penalty)
    for window in windows:
        ours, theirs = seconds_a_stage(own, policy, count, window), seconds_a_stage(other, policy, count, window)
        note = f"{ours * 1e6:,.0f} µs a stage, against {theirs * 1e6:,.0f} µs"
        report(f"{name}, window {window}: against {library}", theirs / ours, "×", at_least=2, note=note)


def plain_ipopt(problem, path, scenarios):
    """Seconds for a cold solve of each of the path's stages by Ipopt with its default options, built once."""
    form, n = problem.forms[0], problem.state_size
    x, given = casadi.SX.sym("x", len(form.columns) - n), casadi.SX.sym("given", n + problem.uncertainty_size)
    target, miss = casadi.SX.sym("target", n), casadi.SX.sym("miss", n)
    symbols = [*form.columns[:n], *form.parameters, *form.columns[n:]]
    values = dict(zip(symbols, [*given.nonzeros(), *x.nonzeros()], strict=True))
    cost = to_casadi([form.cost], values) + casadi.dot(casadi.DM(problem.penalty), miss)
    rows = casadi.vertcat(
        to_casadi([row.term for row in form.rows], values), x[:n] - target - miss, target - x[:n] - miss
    )
    nlp = {"x": casadi.vertcat(x, miss), "p": casadi.vertcat(given, target), "f": cost, "g": rows}
    solver = casadi.nlpsol("plain", "ipopt", nlp, {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}})
    data = {"x0": np.append(np.nan_to_num(form.start[n:]), np.zeros(n)), "ubg": 0}
    data |= {"lbx": np.append(form.lower[n:], np.zeros(n)), "ubx": np.append(form.upper[n:], np.full(n, np.inf))}
    data["lbg"] = [0 if row.sense == "==" else -np.inf for row in form.rows] + [-np.inf] * 2 * n
    start = time.perf_counter()
    for t in range(problem.horizon):
        optimum = solver(p=np.concatenate([path.states[0, t], scenarios[0, t], path.targets[0, t]]), **data)["f"]
        assert abs(float(optimum) - (path.cost + path.penalty)[0, t]) < 1e-3 * float(optimum)
    return (time.perf_counter() - start) / problem.horizon


def power_flow():
    dc = hydro.load(BOLIVIA, stages=24)
    policy, scenarios, threads = hydro.make_policy(dc), dc.sample(4, seed=0), torch.get_num_threads()
    cold = None
    for solver, cores in ((None, 1), (None, threads), ("ipopt", 1), ("ipopt", threads)):
        problem = hydro.load(BOLIVIA, "ac", 24, penalty=dc.penalty, solver=solver)
        torch.set_num_threads(cores)
        with torch.no_grad():
            cold = cold or plain_ipopt(problem, ms.rollout(problem, policy, scenarios[:1]), scenarios)
        seconds = (
            best_time(lambda problem=problem: ms.evaluate(problem, policy, scenarios), 0) / scenarios[:, :, 0].size
        )
        name = f"Bolivia AC, {solver or 'default'}, {cores} cores: share of a cold Ipopt solve"
        note = f"{seconds * 1e3:.2f} ms a stage, against {cold * 1e3:.1f} ms"
        report(name, seconds / cold, "", at_most=0.5 if cores > 1 or solver is None else None, note=note)


if __name__ == "__main__":
    workers.WARM_UP_SECONDS = 0  # The libraries get every core from the start.
    power_flow()
    for kind, library in (("quadratic", "piqp"), ("conic", "clarabel"), ("nonlinear", "ipopt")):
        compare(f"{kind} vehicle", lambda kind=kind, **options: vehicle(kind, **options), library, 64, (1, 4, HORIZON))
    compare(
        "Bolivia SOC", lambda **options: hydro.load(BOLIVIA, "soc", HORIZON, **options), "clarabel", 4, (1, HORIZON)
    )
    compare("Bolivia AC", lambda **options: hydro.load(BOLIVIA, "ac", HORIZON, **options), "ipopt", 4, (4, HORIZON))
    compare("integer inventory", lambda **options: inventory.load(True, **options), "highs", 16, (1, 4, 13))
    compare("3 on/off units", lambda **options: commitment(3, **options), "highs", 16, (1, 4))
    compare("20 on/off units", lambda **options: commitment(20, **options), "highs", 16, (1,))
