"""How good the trained policies are. Name the parts to run, or run the first four (six minutes).

python benchmarks/multistage_quality.py [small] [risk] [bolivia] [plain] [schemes] [published] [brazil] [optimizers]
"""

import runpy
import sys
from unittest import mock

import torch
from common import CASES, ROOT, report

from rulebound import multistage as ms
from rulebound.multistage.training import soap
from rulebound.problems import hydro

sys.path.insert(0, str(ROOT))
from tests.multistage import small_problems

LOWER_BOUND = 296_205  # For Bolivia, from SDDP.


def gap(case, discount=1.0, level=0.0, **budget):
    """Percent above the extensive form's optimum, over the whole tree."""
    torch.manual_seed(0)
    problem, risk = case.problem(discount=discount), ms.CVaR(level)
    policy = ms.TargetPolicy(problem)
    history = ms.train(problem, policy, risk=risk, **budget)
    cost, optimum = ms.evaluate(problem, policy, case.tree(), risk=risk).cost, case.optimum(discount, level)
    return round(100 * (cost - optimum) / abs(optimum), 4), history.seconds[-1]


def worst_of(title, names, **objective):
    results = {name: gap(small_problems.CASES[name], **objective) for name in names}
    for name, (percent, seconds) in results.items():
        print(f"  {name}: {percent:.3f}% in {seconds:.1f} s")
    gaps, times = zip(*results.values(), strict=True)
    report(f"{title}: worst gap of {len(names)}", max(gaps), "%", at_most=1)
    report("  longest training", max(times), "s", at_most=15)


def small():
    worst_of("Small problems, every default", small_problems.CASES)


def risk():
    worst_of("Discount 0.8", ["cascade", "production"], discount=0.8)
    worst_of("CVaR(0.8)", ["cascade", "production", "arbitrage"], level=0.8, num_batches=1500)


def judged(make, **training):
    """The report on 3,000 fresh stratified paths of Bolivia, and a note on it."""
    torch.manual_seed(0)
    problem = hydro.load(CASES / "hydro" / "bolivia")
    policy = make(problem)
    history = ms.train(problem, policy, **training)
    result = ms.evaluate(problem, policy, problem.sample(3000, seed=1, stratified=True))
    above = f"{result.cost / LOWER_BOUND - 1:.2%} above the bound"
    return result, f"{above}, share {result.violation_share:.3f}, {len(history)} batches in {history.seconds[-1]:.0f} s"


def bolivia():
    result, note = judged(hydro.make_policy, max_seconds=120)
    report("Bolivia DC after 120 s, make_policy", result.cost, "", at_most=296_500, note=note)
    report("  violation share", round(result.violation_share, 6), "", at_most=0.05)


def plain():
    result, note = judged(ms.TargetPolicy, max_seconds=120)
    report("Bolivia DC after 120 s, TargetPolicy", result.cost, "", at_most=299_200, note=note)


def schemes():
    """Every variant sees the same 200 batches of 8 scenarios."""
    for name, options, window in [
        ("MLP, single shooting", {}, 1),
        ("linear, single shooting", {"hidden": ()}, 1),
        ("LSTM, single shooting", {"memory": "lstm"}, 1),
        ("MLP, windows of 4", {}, 4),
        ("MLP, deterministic equivalent", {}, 96),
    ]:
        budget = {"window": window, "num_batches": 200, "batch_size": 8, "seed": 0}
        result, note = judged(lambda problem, options=options: hydro.make_policy(problem, **options), **budget)
        report(f"Bolivia DC, {name}", result.cost, "", note=note)


def outside(name):
    return runpy.run_path(str(CASES / "multistage" / "problems.py"))[name](ms)


def percent_above(case, seed, **budget):
    """Over the whole tree, or else on 20,000 stratified paths."""
    torch.manual_seed(seed)
    policy = ms.TargetPolicy(case.problem)
    ms.train(case.problem, policy, seed=seed, **budget)
    paths, chances = case.tree or (case.problem.sample(20_000, seed=1, stratified=True), None)
    cost = ms.evaluate(case.problem, policy, paths, probabilities=chances).cost
    return round(100 * (cost - case.optimum) / abs(case.optimum), 4)


def published():
    """Problems from SDDP.jl's examples, with every default, on five seeds."""
    continuous = ["asset_management", "hydro_valley", "decision_hazard", "first_steps", "inventory", "infinite_hydro"]
    for name in [*continuous, "all_blacks", "generation_expansion", "vehicle_location"]:
        gaps = [percent_above(outside(name), seed) for seed in range(5)]
        report(f"{name}: worst gap of 5 seeds", max(gaps), "%", at_most=0.5 if name in continuous else 1)


def brazil():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    case = outside("brazil_autoregressive")
    policy = ms.TargetPolicy(case.problem)
    history = ms.train(case.problem, policy, max_seconds=90)
    result = ms.evaluate(case.problem, policy, case.problem.sample(10_000, seed=2))
    note = f"± {result.stderr / 1e6:.1f}; {len(history):,} batches"
    report("Brazil after 90 s on one core", result.cost / 1e6, "million", at_most=217.5, note=note)


def optimizers():
    """Without its rotated bases SOAP is Adam, with the same schedule, clipping and slow mean."""
    for name, side in [("SOAP", soap._MAX_SIDE), ("Adam", 0)]:
        with mock.patch.object(soap, "_MAX_SIDE", side):
            report(f"{name}, asset_management", percent_above(outside("asset_management"), 0), "%")
            report(f"{name}, cascade", gap(small_problems.CASES["cascade"], num_batches=600, seed=0)[0], "%")
            result, note = judged(ms.TargetPolicy, num_batches=150, batch_size=8, seed=0, keep_best=False)
            report(f"{name}, Bolivia DC", result.cost, "", note=note)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, risk, bolivia, plain, schemes, published, brazil, optimizers)}
    for chosen in sys.argv[1:] or ["small", "risk", "bolivia", "plain"]:
        parts[chosen]()
