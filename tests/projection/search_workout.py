"""The models of the search's tests, forward and backward, for a process that checks every index.

The answers are judged in those tests. Here no oracle runs, and torch is not loaded.
"""

import sys
from pathlib import Path

import numpy as np

import rulebound as rb
from rulebound.projection import formulations
from rulebound.solvers.search import solver
from tests.projection import casefiles, oracle

RANDOM_MODELS = [
    (oracle.random_problem, "l2", 250),
    (oracle.random_fleet, "l2", 120),
    (oracle.random_modes, "l2", 120),
    (oracle.random_problem, "l1", 20),
    (oracle.random_fleet, "l1", 6),
]


def parametric_model(scale):
    """Parameters in sides, coefficients, maxima and a condition; and 24 samples, most of which have a point."""
    model = rb.DisjunctiveModel(4, scale=scale)
    model.set_bounds(-2, 2)
    y, t, a, c = model.outputs, model.parameter("t"), model.parameter("a", (2, 4)), model.parameter("c", 4)
    model.add(a[0] @ y == rb.sin(t))
    model.add((a[1] @ y >= t**2) | ((y[0] * rb.exp(t) <= c[0]) & (y[1] == c[1] / 2)))
    model.add((y[2] <= c[2] - 0.3) | (y[2] / (2 + t) >= c[2] + 0.3))
    model.add(rb.implies(t > 0, abs(y - c) @ [1, 2, 1.5, 0.7] + rb.maximum(t * y[0], y[3], 0.1) <= 3 + t))
    rng = np.random.default_rng(0)
    values = {"t": rng.uniform(-1, 1, 24), "a": rng.normal(size=(24, 2, 4)), "c": rng.normal(size=(24, 4)) / 2}
    return model, rng.normal(size=(24, 4)), values


def generic_model(seed, norm):
    """One without ties, and two predictions."""
    rng = np.random.default_rng(seed)
    problem = oracle.random_fleet(rng) if seed % 4 == 0 and norm == "l2" else oracle.random_problem(rng, generic=True)
    return problem.model(), rng.normal(size=(2, problem.n))


def run(model, x, norm="l2", **parameters):
    result = rb.project(model, x, norm=norm, **parameters)
    assert np.isin(result.status, [rb.Status.OPTIMAL, rb.Status.INFEASIBLE]).all()
    batch, found = result.as_batch()
    result._projector.pull_back(batch.predictions, batch.features, found, np.ones(found.points.shape), True)


def main(cases):
    formulations.shortcut_route = lambda *_: None
    for path in [*cases.glob("projection/bench/*.json"), *cases.glob("projection/hard/*.json")]:
        case = casefiles.load(path)
        run(casefiles.build(case), case["inputs"], **casefiles.keywords(case))
    for norm in ("l2", "l1"):
        for seed in range(120):
            run(*generic_model(seed, norm), norm)
        for scale in (1.0, [0.5, 2, 1, 3]):
            model, x, values = parametric_model(scale)
            run(model, x, norm, **values)
    for plain_nodes in (solver.PLAIN_NODES, 0):
        solver.PLAIN_NODES = plain_nodes
        for make, norm, count in RANDOM_MODELS:
            for seed in range(count):
                rng = np.random.default_rng([seed, plain_nodes])
                problem = make(rng)
                run(problem.model(), oracle.random_points(rng, problem.n), norm)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
