"""Convex layers beside PIQP, DAQP, cvxpylayers with Moreau, and qpth, on one thread. Prints two Markdown tables.

python benchmarks/projection_convex.py [name ...]

qpth pins an old NumPy: install it with `pip install --no-deps qpth`. Without it, its rows are left out.
"""

import contextlib
import importlib.util
import io
import itertools
import sys
import time
import warnings

import numpy as np
import torch
from common import CASES, report
from convex_cases import Case
from threadpoolctl import threadpool_limits

import rulebound as rb

BATCH = 64
AGREEMENT = 2e-3  # Of the answers' size. The peers stop at their default tolerances, and do not polish.


def race(runners, rounds=3, seconds=0.1):
    """Each one's least CPU time for a call. They take turns, so that a busy spell hits them all."""
    best = [np.inf] * len(runners)
    for _, (k, run) in itertools.product(range(rounds), enumerate(runners)):
        deadline = time.process_time() + seconds
        while (start := time.process_time()) < deadline:
            run()
            best[k] = min(best[k], time.process_time() - start)
    return best


def training_step(layer, *arrays):
    """A function that runs `layer` forward and backward, to every input, and returns its output."""
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    weights = torch.randn_like(layer(*inputs))

    def step():
        output = layer(*inputs)
        torch.autograd.grad(output, inputs, weights)
        return output.detach().numpy()

    return step


def assert_close(ours, theirs):
    assert np.linalg.norm(ours[: len(theirs)] - theirs) <= AGREEMENT * np.linalg.norm(theirs)


def judged(name, ratio, *, at_least=None, at_most=None):
    with contextlib.redirect_stdout(io.StringIO()):
        report(name, ratio, "x", at_least=at_least, at_most=at_most)
    is_met = ratio >= at_least if at_least else ratio <= at_most
    return f"{ratio:.3g}× ({f'≥ {at_least}' if at_least else f'≤ {at_most}'}{'' if is_met else ', **missed**'})"


def field_row(name):
    case = Case.load(CASES / "projection" / "field" / "convex" / f"{name}.npz").batch(BATCH)
    model, peers, n = case.model(), case.peers(), case.inputs.shape[1]
    layer, arrays = rb.DisjunctiveProjectionLayer(model), [case.inputs, *case.keywords().values()]
    step = training_step(lambda y, *p: layer(y, **dict(zip("p", p, strict=False))), *arrays)
    answers = step()
    np.testing.assert_allclose(np.linalg.norm(answers - case.inputs, axis=1)[: len(case.distance)], case.distance, 1e-6)
    count = int(np.clip(0.1 / min(race([lambda own=own: own(0) for own in peers.values()], 1, 0.01)), 2, 16))
    singles = [(case.inputs[b], case.keywords(b)) for b in range(count)]
    runners = [lambda own=own: np.array([own(b).copy() for b in range(count)]) for own in peers.values()]
    for run in runners:
        assert_close(answers, run())
    rb.project(model, singles[0][0], **singles[0][1])
    ours, alone, *theirs = race([step, lambda: [rb.project(model, y, **own) for y, own in singles], *runners])
    ours, alone, best = ours / BATCH, alone / count, min(theirs) / count

    cvxpy_layer, few = case.cvxpy_layer(), int(np.clip(0.01 / best, 1, 16))  # It takes up to seconds for a sample.
    moreau = training_step(lambda *given: cvxpy_layer(*given)[0][:, :n], *(array[:few] for array in arrays))
    start = time.process_time()
    assert_close(answers, moreau())
    with_moreau = (time.process_time() - start) / few
    cells = [
        name,
        f"{1e3 * ours:.3g}",
        f"{1e3 * best:.3g}, {list(peers)[np.argmin(theirs)]}",
        judged(f"{name}: batch 64 with backward, over a solver", best / ours, at_least=2 if "dense" in name else 5),
        judged(f"{name}: time at batch 1, beside a solver's", alone / best, at_most=1.25),
        judged(f"{name}: over cvxpylayers with Moreau", with_moreau / ours, at_least=10),
    ]
    return f"| {' | '.join(cells)} |"


def markowitz(factors, assets=100):
    """The best expected return within a limit on risk: ours and theirs, and their inputs."""
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    rng = np.random.default_rng(0)
    loads, own = rng.normal(size=(10, assets)) * 0.05, rng.uniform(0.05, 0.2, assets)
    root = np.vstack([loads, np.diag(own)]) if factors else np.linalg.cholesky(loads.T @ loads + np.diag(own**2)).T
    model = rb.DisjunctiveModel(assets)
    model.set_bounds(lower=0)
    model.add([model.outputs.sum() == 1, rb.norm(root @ model.outputs) <= model.parameter("risk")])
    model.maximize(model.parameter("mean", assets) @ model.outputs)
    w, mean, risk = cp.Variable(assets), cp.Parameter(assets), cp.Parameter()
    problem = cp.Problem(cp.Maximize(mean @ w), [w >= 0, cp.sum(w) == 1, cp.norm(root @ w) <= risk])
    ours, theirs = rb.OptimizationLayer(model), CvxpyLayer(problem, [mean, risk], [w], solver="MOREAU")
    arrays = rng.normal(0.05, 0.03, (BATCH, assets)), rng.uniform(0.03, 0.06, BATCH)
    return lambda mean, risk: ours(mean=mean, risk=risk), lambda *given: theirs(*given)[0], arrays


def optnet(is_shared, n=50, rows=50):
    """OptNet's layer: Q, G and h are learned, and the cost comes from the layer before."""
    from qpth.qp import QPFunction

    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(n)
    y = model.outputs
    model.add(model.parameter("G", (rows, n)) @ y <= model.parameter("h", rows))
    model.minimize(0.5 * rb.quad_form(y, model.parameter("Q", (n, n))) + model.parameter("c", n) @ y)
    root = rng.normal(size=(n, n) if is_shared else (BATCH, n, n)) / n**0.5
    arrays = root @ root.mT + 0.1 * np.eye(n), rng.normal(size=(BATCH, n)), rng.normal(size=(rows, n)), np.ones(rows)
    layer, none, nudges = rb.OptimizationLayer(model), torch.empty(0, dtype=torch.float64), itertools.count()

    def ours(q, c, g, h):  # As in training, no call has the matrices of the one before.
        return layer(Q=q, c=c, G=g + 1e-12 * next(nudges), h=h)

    return ours, lambda *given: QPFunction(verbose=-1)(*given, none, none), arrays


def layer_row(name, peer, ours, theirs, arrays):
    steps = [training_step(layer, *arrays) for layer in (ours, theirs)]
    assert_close(*(step() for step in steps))
    ours, theirs = (1e3 * seconds / BATCH for seconds in race(steps, rounds=2))
    return (
        f"| {name} | {ours:.3g} | {theirs:.3g}, {peer} | {judged(f'{name}: over {peer}', theirs / ours, at_least=10)} |"
    )


def main(names):
    def is_wanted(name):
        return not names or any(part in name for part in names)

    print("| Case | Ours, ms | Best solver, ms | Batch 64: faster by | Batch 1: our time | Faster than Moreau by |")
    print("|---|--:|--:|--:|--:|--:|")
    for path in sorted((CASES / "projection" / "field" / "convex").glob("*.npz")):
        if is_wanted(path.stem):
            print(field_row(path.stem), flush=True)
    print("\n| Layer | Ours, ms | Peer, ms | Faster by |\n|---|--:|--:|--:|")
    layers = [
        ("Markowitz, full covariance", "Moreau", markowitz, False),
        ("Markowitz, 10 factors", "Moreau", markowitz, True),
    ]
    if importlib.util.find_spec("qpth"):
        layers += [("OptNet, one Q", "qpth", optnet, True), ("OptNet, a Q a sample", "qpth", optnet, False)]
    for name, peer, make, option in layers:
        if is_wanted(name):
            print(layer_row(name, peer, *make(option)), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main(sys.argv[1:])
