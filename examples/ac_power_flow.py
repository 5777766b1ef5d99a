"""Train a hydrothermal policy on the linear DC grid, judge it under SOC and AC power flow, and fine-tune it on AC.

python examples/ac_power_flow.py path/to/bolivia --seconds 120
"""

import argparse
from pathlib import Path

from rulebound import multistage as ms
from rulebound import plots
from rulebound.problems import hydro

FINE_TUNING_RATE = 1e-3  # A tenth of the default, which would first undo what has been learnt.


def main(folder, stages=96, output=Path("output"), paths=30, **budget):
    problems = {network: hydro.load(folder, network, stages) for network in ("dc", "soc", "ac")}
    policy = hydro.make_policy(problems["dc"])
    ms.train(problems["dc"], policy, seed=0, **budget)
    scenarios = problems["dc"].sample(paths, seed=1, stratified=True)
    reports = {network: ms.evaluate(problem, policy, scenarios) for network, problem in problems.items()}

    history = ms.train(problems["ac"], policy, seed=1, learning_rate=FINE_TUNING_RATE, **budget)
    reports["ac, fine-tuned"] = ms.evaluate(problems["ac"], policy, scenarios)
    for name, report in reports.items():
        print(f"{name:<15} {report}")

    output.mkdir(exist_ok=True)
    plots.training_curve(history, file=output / "ac_fine_tuning.png")
    plots.state_quantiles(reports["ac, fine-tuned"], file=output / "ac_volumes.png")
    print(f"Plots are in {output}/.")
    return reports


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a case with hydro.json, inflows.csv and its three stage files")
    parser.add_argument("--stages", type=int, default=96)
    parser.add_argument("--paths", type=int, default=30, help="scenarios to evaluate on")
    parser.add_argument("--seconds", type=float, default=30, dest="max_seconds", help="time for each training")
    main(**vars(parser.parse_args()))
