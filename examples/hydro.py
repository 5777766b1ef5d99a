"""Plan a hydrothermal system, and prove how near the plan is to the best: a built-in cascade, or the case in a folder.

python examples/hydro.py
python examples/hydro.py path/to/bolivia
"""

import argparse
from pathlib import Path

from rulebound import multistage as ms
from rulebound import plots
from rulebound.problems import hydro


def main(folder=None, network="dc", stages=None, output=Path("output"), paths=1000, bound_seconds=10, **budget):
    problem = hydro.load(folder, network, stages or 96) if folder else hydro.cascade(stages or 24)
    policy = hydro.make_policy(problem)
    held_out = ms.RolloutEvaluation(problem, problem.sample(max(paths // 10, 1), seed=1, stratified=True), stride=100)
    history = ms.train(problem, policy, seed=0, record=held_out, **budget)

    # The AC network is not convex, so cuts prove nothing about it.
    bound = None if network == "ac" else ms.lower_bound(problem, max_seconds=bound_seconds)

    scenarios = problem.sample(paths, seed=2, stratified=True)
    report = ms.evaluate(problem, policy, scenarios, bound=bound)
    few = scenarios[:20]  # Perfect foresight solves the whole horizon at once, which is slow.
    costs = {
        "myopic": ms.myopic(problem, few).mean(),
        "policy": report.costs[:20].mean(),
        "perfect foresight": ms.perfect_foresight(problem, few).mean(),
    }
    print(history, bound or "There is no lower bound.", report, f"On the first {len(few)} scenarios:", sep="\n")
    for name, cost in costs.items():
        print(f"  {name:<18} {cost:>10,.0f}")

    if bound:
        by_cuts = ms.evaluate(problem, bound.policy(), scenarios, bound=bound)
        for name, judged in (("trained policy", report), ("cuts' policy", by_cuts)):
            print(f"Proved gap of the {name}: {judged.gap:.3%} ± {judged.gap_stderr:.3%}")

    output.mkdir(exist_ok=True)
    plots.training_curve(history, held_out, file=output / "hydro_training.png")
    plots.state_quantiles(report, file=output / "hydro_volumes.png")
    if bound:
        plots.bound_curve(bound, history, held_out, file=output / "hydro_bound.png")
        plots.water_values(bound, [problem.horizon // 4, problem.horizon // 2], file=output / "hydro_water_values.png")
    print(f"Plots are in {output}/.")
    return costs, report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", help="a case with hydro.json, inflows.csv and its stage files")
    parser.add_argument("--network", default="dc", choices=hydro.NETWORKS)
    parser.add_argument("--stages", type=int)
    parser.add_argument("--paths", type=int, default=1000, help="scenarios to evaluate on")
    parser.add_argument("--seconds", type=float, dest="max_seconds", help="time to train for: 10, or 120 for a folder")
    parser.add_argument("--bound-seconds", type=float, default=10, help="time to raise the lower bound for")
    arguments = parser.parse_args()
    arguments.max_seconds = arguments.max_seconds or (120 if arguments.folder else 10)
    main(**vars(arguments))
