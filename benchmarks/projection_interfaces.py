"""The projection's other interfaces and its simplest models, each beside a peer, small and large. One thread."""

import clarabel
import daqp
import numpy as np
import pyscipopt
import torch
from common import best_time, report
from projection import time_daqp
from projection_cases import SMALL, batch_of, casefiles, compare, forward_backward, load
from scipy import sparse
from scipy.optimize import isotonic_regression

import rulebound as rb

BATCH = 256


def building(count):
    """Rules `(y[i] <= a) | (y[i] + y[i + 1] >= b)`, written down in each library; and then made ready to solve."""

    def ours():
        model = rb.DisjunctiveModel(count + 1)
        model.set_bounds(0, 1)
        y = model.outputs
        model.add([(y[i] <= 0.25) | (y[i] + y[i + 1] >= 0.75) for i in range(count)])
        return model

    def peer():
        model = pyscipopt.Model()
        y = [model.addVar(ub=1) for _ in range(count + 1)]
        for i in range(count):
            z = model.addVar(vtype="B")
            model.addConsIndicator(y[i] <= 0.25, z)
            model.addConsIndicator(y[i] + y[i + 1] >= 0.75, z, activeone=False)
        return model

    def prepared():
        model = peer()
        model.hideOutput()
        model.setParam("presolving/maxrounds", 0)  # It then only transforms the problem.
        model.presolve()

    ways = ours, lambda: rb.DisjunctiveProjectionLayer(ours()), peer, prepared
    writing, compiling, peer_writing, peer_preparing = (best_time(way, 0.1 + count / 2000) for way in ways)
    compare(f"writing {count:,} rules: against PySCIPOpt", writing, peer_writing, unit="ms")
    compare(f"with compiling, {count:,} rules: against its writing alone", compiling, peer_writing, unit="ms")
    compare(f"with compiling, {count:,} rules: against it with transforming", compiling, peer_preparing, unit="ms")


def one_sample(name):
    case = load(name)
    model, inputs = casefiles.build(case), batch_of(case, 200)[0]
    ours = best_time(lambda: [rb.project(model, x) for x in inputs], 0.1) / len(inputs)
    peer = time_daqp(case, inputs, {}, rb.project(model, inputs).distance)[0]
    compare(f"project on one NumPy sample, {name}: against DAQP", ours, peer)


def coefficients(size, rows):
    """`A y <= b` with both per sample. DAQP has no backward pass, so forward is compared, and ours with it noted."""
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(size)
    model.add(model.parameter("a", (rows, size)) @ model.outputs <= model.parameter("b", rows))
    x, a, b = rng.normal(size=(256, size)), rng.normal(size=(256, rows, size)), rng.random((256, rows))
    layer, tensors = rb.DisjunctiveProjectionLayer(model), [torch.tensor(v, requires_grad=True) for v in (x, a, b)]
    ours = best_time(lambda: layer(tensors[0], a=tensors[1], b=tensors[2]), 0.1)
    both = best_time(lambda: torch.autograd.grad(layer(tensors[0], a=tensors[1], b=tensors[2]).sum(), tensors), 0.1)
    identity = np.eye(size)
    peer = best_time(lambda: [daqp.solve(identity, -x[k], a[k], b[k]) for k in range(256)], 0.1)
    compare(f"parameters in coefficients, {rows} x {size}: against DAQP", ours / 256, peer / 256)
    report(f"parameters in coefficients, {rows} x {size}: with backward", both / 256 * 1e6, "us")


def beside_torch(name, model, peer, formula, accuracy=1e-9):
    """Forward and backward, on standard normal predictions."""
    x, layer = np.random.default_rng(0).normal(size=(BATCH, model.num_outputs)), rb.DisjunctiveProjectionLayer(model)
    torch.testing.assert_close(layer(torch.tensor(x)), formula(torch.tensor(x)), atol=accuracy, rtol=0)
    ours, theirs = (best_time(forward_backward(function, x, {}), 0.1) / BATCH for function in (layer, formula))
    compare(f"{name} of {model.num_outputs:,} outputs: against {peer}", ours, theirs)


def simplex(size):
    model, counts = rb.DisjunctiveModel(size), torch.arange(1, size + 1)
    model.set_bounds(lower=0)
    model.add(model.outputs.sum() == 1)

    def by_sorting(x):
        return (x - ((x.sort(descending=True)[0].cumsum(1) - 1) / counts).amax(1, keepdim=True)).relu()

    beside_torch("a simplex", model, "torch.sort", by_sorting)


def top_k(size):
    """A capped simplex. The peer sorts the kinks with no gradient, and then takes the shift from the free outputs."""
    model, k = rb.DisjunctiveModel(size), size // 5
    model.set_bounds(0, 1)
    model.add(model.outputs.sum() == k)

    def by_sorting(x):
        with torch.no_grad():
            kinks, places = torch.cat([x, x - 1], 1).sort(descending=True)
            heights = (torch.where(places < size, 1, -1).cumsum(1)[:, :-1] * -kinks.diff()).cumsum(1)
            last = (heights < k).sum(1, keepdim=True)
            between = (kinks.gather(1, last) + kinks.gather(1, last + 1)) / 2
            is_full = x - 1 > between
            is_free = (x > between) & ~is_full
        total = (x * is_free).sum(1, keepdim=True) + is_full.sum(1, keepdim=True)
        return (x - (total - k) / is_free.sum(1, keepdim=True)).clamp(0, 1)

    beside_torch("top-k", model, "torch.sort", by_sorting)


def box(size):
    model = rb.DisjunctiveModel(size)
    model.set_bounds(0, 1)
    beside_torch("a box", model, "torch.clamp", lambda x: x.clamp(0, 1))


def halfspace(size):
    model, normal = rb.DisjunctiveModel(size), torch.tensor(np.random.default_rng(1).normal(size=size))
    model.add(normal @ model.outputs <= 1)
    step = normal / (normal @ normal)
    beside_torch("a halfspace", model, "its formula", lambda x: x - (x @ normal - 1).relu()[:, None] * step)


def ball(size):
    model = rb.DisjunctiveModel(size)
    model.add(rb.norm(model.outputs) <= 1)
    beside_torch("a ball", model, "its formula", lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1), 1e-7)


def l1_ball(size):
    model, counts = rb.DisjunctiveModel(size), torch.arange(1, size + 1)
    model.add(abs(model.outputs).sum() <= 3)

    def by_sorting(x):
        shift = ((x.abs().sort(descending=True)[0].cumsum(1) - 3) / counts).amax(1, keepdim=True).relu()
        return x.sign() * (x.abs() - shift).relu()

    beside_torch("an L1 ball", model, "torch.sort", by_sorting)


def order(size):
    """Forward alone, since SciPy has no backward pass, on a noisy trend. It takes one sample a call."""
    model, x = rb.DisjunctiveModel(size), np.random.default_rng(0).normal(np.linspace(0, 5, size), 1, (BATCH, size))
    model.add(np.diff(model.outputs) >= 0)
    ways = lambda: rb.project(model, x).y, lambda: [isotonic_regression(row).x for row in x]
    np.testing.assert_allclose(*(way() for way in ways), atol=1e-12)
    compare(f"an order of {size:,} outputs: against SciPy", *(best_time(way, 0.1) / BATCH for way in ways))


def convex_fit(size):
    """Forward alone, on four noisy ramps. Second differences are ill-conditioned. The peer is set up each time."""
    model, x = rb.DisjunctiveModel(size), np.random.default_rng(0).normal(np.linspace(0, 5, size), 1, (4, size))
    bends = sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size), format="csc")
    model.add(bends @ model.outputs >= 0)
    settings, identity = clarabel.DefaultSettings(), sparse.eye_array(size, format="csc")
    settings.verbose, rows = False, (-bends, np.zeros(size - 2), [clarabel.NonnegativeConeT(size - 2)])

    def theirs():
        return [clarabel.DefaultSolver(identity, -row, *rows, settings).solve().x for row in x]

    ways = lambda: rb.project(model, x).y, theirs
    np.testing.assert_allclose(*(np.linalg.norm(way() - x, axis=1) for way in ways), rtol=1e-4)
    compare(f"a convex fit of {size:,} outputs: against Clarabel", *(best_time(way, 0.1) / len(x) for way in ways))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for count in (50, 5000):
        building(count)
    for name in SMALL:
        one_sample(name)
    for shape in ((4, 3), (40, 30)):
        coefficients(*shape)
    for kind in (simplex, top_k, box, halfspace, ball, l1_ball, order):
        for size in (10, 100, 3000):
            kind(size)
    for size in (10, 100, 2000):
        convex_fit(size)
