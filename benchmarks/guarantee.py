"""Random models in any units and precision, each as a projection and as a stage, against an oracle with no solver.

python benchmarks/guarantee.py [count] [first seed]
"""

import collections
import sys

import torch
from common import ROOT, report

sys.path.insert(0, str(ROOT))
from tests.guarantee.random_models import RIGHT, UNANSWERED, WRONG, draw, judge, optimum, project, solve_stage

count, first = (int(sys.argv[k]) if len(sys.argv) > k else default for k, default in ((1, 20_000), (2, 0)))
torch.set_num_threads(1)
tallies = {"Projections": collections.Counter(), "Stages": collections.Counter()}
for seed in range(first, first + count):
    model = draw(seed)
    best = optimum(model)
    for (name, tally), solve in zip(tallies.items(), (project, solve_stage), strict=True):
        verdict = judge(model, best, solve(model))
        tally[verdict] += 1
        if verdict != RIGHT:
            print(f"{name}, seed {seed}: {verdict}", flush=True)
for name, tally in tallies.items():
    report(f"{name}: wrong answers on {count:,} random models", tally[WRONG], "", at_most=0)
    report("  unanswered", 100 * tally[UNANSWERED] / count, "%", at_most=0.1)
