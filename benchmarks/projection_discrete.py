"""Discrete projections beside HiGHS, on one thread: the outside field cases, and three generated kinds.

Each sample is one call of `rb.project` with default options, timed as the quicker of two. HiGHS gets the MILP that a
user would write, and is timed for its solve alone. The first ratio is for all samples together.
"""

import time

import discrete_cases
import numpy as np
import torch
from common import CASES, best_time, report

import rulebound as rb

FIELD = CASES / "projection" / "field" / "discrete"
_TIME_LIMIT = 0.1
_verdicts = []


def span(values, digits=".3g"):
    low, high = (format(end, digits) for end in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def measure(case):
    """The seconds to compile, and each sample's seconds and result."""
    model = case.model()
    start = time.perf_counter()
    rb.project(model, case.inputs[:0], **case.keywords(slice(0)))
    compiling, seconds, results = time.perf_counter() - start, [], []
    for b, y in enumerate(case.inputs):
        results.append(rb.project(model, y, **case.keywords(b)))
        seconds.append(best_time(lambda y=y, b=b: rb.project(model, y, **case.keywords(b)), 0.0))
    return model, compiling, np.array(seconds), results


def row(*cells, is_met):
    _verdicts.append(is_met)
    print("| " + " | ".join([*cells, "met" if is_met else "MISSED"]) + " |", flush=True)


def beside_highs(name, case, ratio=None, most_seconds=None):
    _, compiling, seconds, results = measure(case)
    distances, peer = np.array([discrete_cases.by_highs(case, y) for y in case.inputs]).T
    is_right = all(
        r.status == rb.Status.OPTIMAL and abs(r.distance - d) <= 1e-6 * d
        for r, d in zip(results, distances, strict=True)
    )
    total, each = peer.sum() / seconds.sum(), peer / seconds
    target = f"{ratio:.2g}× HiGHS" if ratio else f"{1e3 * most_seconds:.0f} ms"
    is_met = is_right and compiling < 2 and (each.min() >= ratio if ratio else seconds.max() <= most_seconds)
    figures = f"{compiling:.2f}", span(1e3 * seconds), span(1e3 * peer, ".0f"), f"{total:.3g}", span(each)
    row(name, *figures, target, is_met=is_met)


def commitment(name, excess, gap):
    case = discrete_cases.load(FIELD / f"{name}.npz")
    model, compiling, seconds, results = measure(case)
    above = 100 * (np.array([r.distance for r in results]) / case.distance - 1)
    gaps = [100 * (1 - r.bound / r.distance) for r in results]
    untrained = rb.project(
        model, np.random.default_rng(0).normal(0, 0.1, case.inputs.shape), **case.keywords(slice(None))
    )
    limited = best_time(lambda: rb.project(model, case.inputs[0], max_seconds=_TIME_LIMIT, **case.keywords(0)), 0.0)
    is_met = compiling < 2 and seconds.max() <= 0.1 and above.max() <= excess and max(gaps) <= gap
    is_met &= (untrained.status <= rb.Status.FEASIBLE).all() and limited <= 1.2 * _TIME_LIMIT
    target = f"{excess:g}% in 100 ms" + f", gap {gap:g}%" * (gap < np.inf)
    figures = f"{compiling:.2f}", span(1e3 * seconds), span(above, "+.2f"), span(gaps, ".2f"), f"{1e3 * limited:.0f}"
    row(f"`{name}`", *figures, target, is_met=is_met)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    warm = discrete_cases.colouring(rng, 10, 3, 3, 1)
    rb.project(warm.model(), warm.inputs)  # Imports are not part of compiling a model.
    print(
        "| Case | Compile, s | Ours, ms | HiGHS, ms | Ratio | Each sample's ratio | Target for each sample | |\n"
        "|---|--:|--:|--:|--:|--:|---|---|"
    )
    for name, ratio in (("assignment", 10), ("path", 10), ("cover", 20)):
        beside_highs(f"`{name}`", discrete_cases.load(FIELD / f"{name}.npz"), ratio)
    beside_highs("`label_rules` (HiGHS's LP)", discrete_cases.load(FIELD / "label_rules.npz"), most_seconds=0.025)
    beside_highs("colouring, 50 nodes", discrete_cases.colouring(rng, 50, 4, 8, 6), 1 / 1.5)
    beside_highs("facility location, 10 × 30", discrete_cases.facility_location(rng, 10, 30, 8), 1 / 1.5)
    beside_highs("job shop, 6 × 6, L1", discrete_cases.job_shop(rng, 6, 6, 6), 1 / 1.5)
    print("\n| Case | Compile, s | Ours, ms | Over the best known, % | Gap, % | `max_seconds=0.1`, ms | Target | |")
    print("|---|--:|--:|--:|--:|--:|---|---|")
    for size, excess, gap in (("small", 1, np.inf), ("large", 0.3, 1)):
        for form in ("rules", "binary"):
            commitment(f"commitment_{size}_{form}", excess, gap)
    print()
    report("discrete layers: rows above that meet their targets", sum(_verdicts), "rows", at_least=len(_verdicts))
