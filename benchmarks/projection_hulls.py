"""The hulls against Moreau, PIQP and cvxpylayers on the same lifted problem, and L1 against a HiGHS MILP.

One thread. Everyone solves the lifted problem after our own reductions, with empty combinations dropped. Moreau and
cvxpylayers are compared forward plus backward, and PIQP forward alone. Each peer solves as many of the inputs as fit
in about half a second, and the faster of its two methods counts. Where the layer would turn a hull into facets, that
route has a row of its own. `--quick` leaves out cvxpylayers.
"""

import os

os.environ["RAYON_NUM_THREADS"] = "1"  # Moreau's threads.

import sys
import time
import timeit
from unittest import mock

import cvxpy as cp
import moreau
import numpy as np
import piqp
import torch
from common import best_time
from cvxpylayers.torch import CvxpyLayer
from moreau.torch import Solver
from projection_cases import LARGE, SMALL, batch_of, big_m, casefiles, compare, forward_backward, load
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

import rulebound as rb
from rulebound.programs.table import EQUAL
from rulebound.projection import formulations
from rulebound.projection.hulls.lifted import Lifter

BATCH, LARGE_BATCH, PEER_SECONDS = 256, 64, 0.5
DENSE = 150  # Variables. Past this, the peers' dense methods are not tried.
REGULARISED = dict.fromkeys(
    ["y_regularization", "ycopy_regularization", "gamma_regularization", "anchor_regularization"], 1e-4
)


def lifted_problem(problem, parameters):
    """P, then A and b with the equalities first, and the number of those. The cost is minus the input, on y.

    The cases' boxes all hold zero, so the lifter shifts nothing.
    """
    lifter = Lifter(problem.model, problem.options)
    for block in problem.blocks:
        lifter.add_block(block)
    covered = set().union(*(block.always for block in problem.blocks))
    lifter.add_rows(problem.model.table, set(problem.model.always.rows) - covered)
    program = lifter.build(set())
    table, size = program.table, len(program.group)
    data = table.at(np.r_[parameters, np.zeros(problem.model.num_outputs)])
    rows = 1 + np.argsort(table.sense[1:] != EQUAL, kind="stable")
    matrix = sparse.csr_array(
        (data[: len(table.column)], table.column.astype(int), table.start), (table.num_rows, size)
    )
    half = sparse.csr_array((program.hessian_value, (program.hessian_row, program.hessian_column)), (size, size))
    hessian = (half + half.T - sparse.diags_array(half.diagonal())).tocsr()
    return hessian, matrix[rows].sorted_indices(), data[len(table.column) :][rows], int((table.sense == EQUAL).sum())


def time_peer(make_call, inputs, expected):
    """Seconds a sample for `make_call(count)(x)` and its backward pass; infinite if it fails or is wrong."""
    count, seconds = 1, 0.0
    while True:
        call, x = make_call(count), torch.tensor(inputs[:count], requires_grad=True)
        for _ in range(1 if seconds > PEER_SECONDS / 8 else 2):
            start = time.perf_counter()
            try:
                y = call(x)
                y.sum().backward()
            except RuntimeError:  # Moreau's active-set backward pass fails on dependent rows.
                return np.inf
            seconds = time.perf_counter() - start
        if not np.abs(y.detach().numpy() - expected[:count]).max() < 1e-2 * np.abs(expected).max():
            return np.inf
        larger = min(len(inputs), int(count * PEER_SECONDS / 2 / seconds))
        if larger < 2 * count:
            return seconds / count
        count = larger


def moreau_call(hessian, matrix, side, equalities, shrink, method):
    def make(count):
        pattern = [torch.tensor(part).long() for m in (hessian, matrix) for part in (m.indptr, m.indices)]
        cones = moreau.Cones(num_zero_cones=equalities, num_nonneg_cones=len(side) - equalities)
        solver = Solver(
            *matrix.shape[::-1], *pattern, cones, moreau.Settings(solver=method, device="cpu", batch_size=count)
        )
        values, sides = (torch.tensor(hessian.data), torch.tensor(matrix.data)), torch.tensor(side).repeat(count, 1)

        def call(x):
            cost = torch.nn.functional.pad(-x / shrink, (0, matrix.shape[1] - x.shape[1]))
            return solver.solve(*values, cost, sides).x[:, : x.shape[1]]

        return call

    return make


def cvxpylayers_call(hessian, matrix, side, equalities, width):
    """Without regularisers, and with its default solver."""
    z, x = cp.Variable(matrix.shape[1]), cp.Parameter(width)
    rows = [matrix[:equalities] @ z == side[:equalities], matrix[equalities:] @ z <= side[equalities:]]
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(z[:width] - x)), rows), [x], [z])
    return lambda count: lambda values: layer(values)[0][:, :width]


def time_piqp(hessian, matrix, side, equalities, shrink, inputs, expected, is_dense):
    """Seconds a sample, set up once and with rows on one variable as bounds; infinite if it is wrong."""
    size, width = matrix.shape[1], inputs.shape[1]
    rows, limits = matrix[equalities:], side[equalities:]
    is_bound = np.diff(rows.indptr) == 1
    single, (lower, upper) = rows[is_bound], np.full((2, size), [[-np.inf], [np.inf]])
    ends, is_upper = limits[is_bound] / single.data, single.data > 0
    np.minimum.at(upper, single.indices[is_upper], ends[is_upper])
    np.maximum.at(lower, single.indices[~is_upper], ends[~is_upper])
    convert = (lambda m: m.toarray(order="F")) if is_dense else sparse.csc_matrix
    p, a, g = map(convert, (hessian, matrix[:equalities], rows[~is_bound]))
    solver, times = piqp.DenseSolver() if is_dense else piqp.SparseSolver(), []
    solver.setup(p, np.zeros(size), a, side[:equalities], g, None, limits[~is_bound], lower, upper)
    for cost, y in zip(np.pad(-inputs / shrink, ((0, 0), (0, size - width))), expected, strict=True):
        start = time.perf_counter()
        solver.update(c=cost)
        solver.solve()
        times.append(time.perf_counter() - start)
        if not np.abs(solver.result.x[:width] - y).max() < 1e-2 * np.abs(expected).max():
            return np.inf
        if sum(times) > PEER_SECONDS:
            break
    return np.mean(times)


def built(case, options, inputs, keywords):
    """The layer, and a note of how long it takes to build once its kernels are loaded."""
    x, given = inputs[:1], {key: values[:1] for key, values in keywords.items()}
    forward_backward(rb.DisjunctiveProjectionLayer(casefiles.build(case), **options), x, given)()
    model, start = casefiles.build(case), time.perf_counter()
    layer = rb.DisjunctiveProjectionLayer(model, **options)
    return layer, f"build {(time.perf_counter() - start) * 1e3:.0f} ms"


def compare_hull(name, options):
    case, is_small = load(name), name in SMALL
    inputs, keywords = batch_of(case, BATCH if is_small else LARGE_BATCH)
    keywords = {key: values[:1].repeat(len(inputs), 0) for key, values in keywords.items()}  # Peers share a matrix.

    def seconds(call):
        return (best_time(call, 0.05) if is_small else timeit.timeit(call, number=1)) / len(inputs)

    with mock.patch.object(formulations, "add_directly", return_value=None):
        layer, build = built(case, options, inputs, keywords)
    results, shrink = [], 1 + options.get("y_regularization", 0)
    both = seconds(forward_backward(layer, inputs, keywords))
    forward = seconds(lambda: results.append(layer.project(inputs, **keywords)))
    y, problem = results[0].y, lifted_problem(results[0].model, keywords["p"][0] if keywords else [])
    tries_dense = problem[1].shape[1] <= DENSE
    methods = ["ipm", "active_set"][: 1 + tries_dense]
    by_moreau = min(time_peer(moreau_call(*problem, shrink, method), inputs, y) for method in methods)
    by_piqp = min(time_piqp(*problem, shrink, inputs, y, is_dense) for is_dense in {False, tries_dense})
    assert max(by_moreau, by_piqp) < np.inf, "a peer failed, or has another answer"
    broken = (casefiles.build(case).violation(y, **keywords) > 1e-6 * casefiles.unit(case)).mean()
    note = f"{build}; {broken:.0%} break a rule"
    if is_small and shrink == 1 and "--quick" not in sys.argv:
        note += f"; cvxpylayers {time_peer(cvxpylayers_call(*problem, case['n']), inputs[:8], y) * 1e6:,.0f} us"
    label = f"{options['formulation']}{', regularised' * (shrink > 1)}, {name}"
    compare(f"{label}, lifted: against Moreau", both, by_moreau, note=note)
    compare(f"{label}, lifted, forward: against PIQP", forward, by_piqp)
    if is_small and shrink == 1:
        layer, build = built(case, options, inputs, keywords)
        result = layer.project(inputs, **keywords)
        assert None not in result.model.facets and np.allclose(result.y, y, atol=1e-6)
        as_facets = seconds(forward_backward(layer, inputs, keywords))
        compare(f"{label}, as facets: against lifted Moreau", as_facets, by_moreau, 20, note=build)


def compare_l1(name):
    case = load(name)
    inputs, keywords = batch_of(case, BATCH)
    layer, n = rb.DisjunctiveProjectionLayer(casefiles.build(case), norm="l1"), case["n"]
    ours = best_time(forward_backward(layer, inputs, keywords), 0.05) / len(inputs)
    times, capped = [], 0
    for k, distance in enumerate(layer.project(inputs, **keywords).distance):
        a, upper, lower, _ = big_m(case, keywords["p"][k] if keywords else ())
        size, outputs = a.shape[1], np.eye(n, a.shape[1])
        rows = np.block([[a, np.zeros((len(a), n))], [outputs, -np.eye(n)], [-outputs, -np.eye(n)]])
        limits = np.r_[lower[size:], np.full(2 * n, -np.inf)], np.r_[upper[size:], inputs[k], -inputs[k]]
        start = time.perf_counter()
        found = milp(
            np.r_[np.zeros(size), np.ones(n)],
            integrality=np.r_[np.zeros(n), np.ones(size - n), np.zeros(n)],
            bounds=Bounds(np.r_[lower[:size], np.zeros(n)], np.r_[upper[:size], np.full(n, np.inf)]),
            constraints=LinearConstraint(sparse.csr_array(rows), *limits),
            options={"time_limit": 1.0},
        )
        times.append(time.perf_counter() - start)
        capped += not found.success
        assert not found.success or abs(found.fun - distance) <= 2e-4 * distance + 1e-5
        if sum(times) > PEER_SECONDS and k:
            break
    stopped = f"{capped} of {len(times)} samples stopped at 1 s" * bool(capped)
    compare(f"exact L1, {name}: against a HiGHS MILP", ours, np.mean(times), 10, capped=stopped)


def main():
    torch.set_num_threads(1)
    for name in SMALL:
        for formulation in ("cnf", "partial_dnf", "dnf"):
            options = {"formulation": formulation} | ({"num_dnf_rules": 2} if formulation == "partial_dnf" else {})
            compare_hull(name, options)
        compare_hull(name, {"formulation": "cnf"} | REGULARISED)
    for name in LARGE:
        compare_hull(name, {"formulation": "cnf"})
        compare_hull(name, {"formulation": "cnf"} | REGULARISED)
    for name in SMALL + LARGE:
        compare_l1(name)


if __name__ == "__main__":
    main()
