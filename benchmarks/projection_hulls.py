"""The hulls against Moreau and cvxpylayers on the same lifted problem, and L1 against a HiGHS MILP.

One thread, forward plus backward, batch 256. The peers get the lifted problem after our own reductions, with empty
combinations dropped. They solve as many of the inputs as fit in about half a second, and the faster of Moreau's two
methods counts. `--quick` leaves out cvxpylayers.
"""

import os

os.environ["RAYON_NUM_THREADS"] = "1"  # Moreau's threads.

import sys
import time
import timeit

import cvxpy as cp
import moreau
import numpy as np
import torch
from common import best_time, report
from cvxpylayers.torch import CvxpyLayer
from moreau.torch import Solver
from projection_cases import LARGE, SMALL, batch_of, big_m, casefiles, forward_backward, load
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

import rulebound as rb
from rulebound.programs.table import EQUAL
from rulebound.projection.hulls.lifted import Lifter

BATCH, PEER_SECONDS = 256, 0.5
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


def compare_hull(name, options, target):
    case = load(name)
    inputs, keywords = batch_of(case, BATCH)
    keywords = {key: values[:1].repeat(BATCH, 0) for key, values in keywords.items()}  # The peer's matrix is shared.
    rb.project(casefiles.build(case), inputs[0], **options, **{key: values[0] for key, values in keywords.items()})
    model, start = casefiles.build(case), time.perf_counter()
    layer = rb.DisjunctiveProjectionLayer(model, **options)
    build = time.perf_counter() - start
    call = forward_backward(layer, inputs, keywords)
    ours = (best_time(call, 0.05) if name in SMALL else timeit.timeit(call, number=1)) / BATCH
    if name in LARGE:  # The peer gets through only a few.
        inputs, keywords = inputs[:16], {key: values[:16] for key, values in keywords.items()}
    result = layer.project(inputs, **keywords)
    problem = lifted_problem(result.model, keywords["p"][0] if keywords else [])
    shrink = 1 + options.get("y_regularization", 0)
    methods = ["ipm", "active_set"] if problem[1].shape[1] <= 150 else ["ipm"]
    peer = min(time_peer(moreau_call(*problem, shrink, method), inputs, result.y) for method in methods)
    broken = (model.violation(result.y, **keywords) > 1e-6 * casefiles.unit(case)).mean()
    note = f"{ours * 1e6:,.1f} against {peer * 1e6:,.0f} us; build {build * 1e3:.0f} ms; {broken:.0%} break a rule"
    if name in SMALL and shrink == 1 and "--quick" not in sys.argv:
        note += f"; cvxpylayers {time_peer(cvxpylayers_call(*problem, case['n']), inputs[:8], result.y) * 1e6:,.0f} us"
    label = f"{options['formulation']}{', regularised' * (shrink > 1)}, {name}: against Moreau"
    report(label, peer / ours, "x", at_least=target, note=note)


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
    note = f"{ours * 1e6:,.1f} against {np.mean(times) * 1e6:,.0f} us" + f"; {capped} capped at 1 s" * bool(capped)
    report(f"exact L1, {name}: against a HiGHS MILP", np.mean(times) / ours, "x", at_least=10, note=note)


def main():
    torch.set_num_threads(1)
    for name in SMALL:
        for formulation in ("cnf", "partial_dnf", "dnf"):
            options = {"formulation": formulation} | ({"num_dnf_rules": 2} if formulation == "partial_dnf" else {})
            compare_hull(name, options, 20)
        compare_hull(name, {"formulation": "cnf"} | REGULARISED, 2)
    for name in LARGE:
        compare_hull(name, {"formulation": "cnf"}, 2)
        compare_hull(name, {"formulation": "cnf"} | REGULARISED, 2)
    for name in SMALL + LARGE:
        compare_l1(name)


if __name__ == "__main__":
    main()
