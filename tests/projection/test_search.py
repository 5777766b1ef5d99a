"""The exact search against known answers, enumeration and closed forms."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound.solvers.search import solver
from tests.conftest import CASES
from tests.projection import casefiles, oracle, search_workout


@pytest.mark.parametrize("folder", ["bench", "hard"])
def test_known_distances(cases, folder):
    paths = sorted((cases / "projection" / folder).glob("*.json"))
    assert paths
    for path in paths:
        case = casefiles.load(path)
        result = rb.project(casefiles.build(case), case["inputs"], **casefiles.keywords(case))
        for k, expected in enumerate(case["distance"]):
            if expected is None:
                assert result.status[k] == rb.Status.INFEASIBLE and np.isnan(result.y[k]).all(), path.name
                continue
            assert result.status[k] == rb.Status.OPTIMAL, path.name
            distance = np.linalg.norm(result.y[k] - case["inputs"][k])
            assert abs(distance - expected) <= casefiles.tolerance(case, expected), path.name
            parameters = case["parameters"][k] if "parameters" in case else ()
            assert casefiles.relative_breach(case, result.y[k], parameters) <= 1e-9, path.name


@pytest.mark.parametrize("plain_nodes", [0, solver.PLAIN_NODES], ids=["priced", "plain"])
@pytest.mark.parametrize(("make", "norm", "count"), search_workout.RANDOM_MODELS)
def test_random_models_match_enumeration(make, norm, count, plain_nodes, monkeypatch):
    monkeypatch.setattr(solver, "PLAIN_NODES", plain_nodes)
    for seed in range(count):
        rng = np.random.default_rng([seed, plain_nodes])
        problem = make(rng)
        assert oracle.disagreement(problem, oracle.random_points(rng, problem.n), norm) is None, seed


def test_no_index_is_out_of_bounds(tmp_path):
    """The kernels are compiled anew, without the optimiser, which would take longer than it saves."""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", search_workout.__name__, CASES]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_search_deeper_than_its_snapshots_gives_the_same_answers(cases, monkeypatch):
    case = casefiles.load(cases / "projection" / "bench" / "obstacles.json")
    monkeypatch.setattr(solver, "_SNAPSHOT_NUMBERS", 600)
    np.testing.assert_allclose(rb.project(casefiles.build(case), case["inputs"]).distance, case["distance"], 1e-7)


def test_sparse_vectors_keep_their_largest_entries():
    model = rb.DisjunctiveModel(300)
    model.add(rb.at_most(12, model.outputs != 0))
    x = np.random.default_rng(0).normal(size=(5, 300))
    result = rb.project(model, x)
    assert (result.status == rb.Status.OPTIMAL).all()
    np.testing.assert_array_equal(result.y, np.where(np.abs(x) >= np.sort(np.abs(x))[:, [-12]], x, 0))


@pytest.mark.parametrize("size", [3, 40, 3000])
def test_simplex_matches_sorting(size, either_route):
    model = rb.DisjunctiveModel(size)
    model.set_bounds(lower=0)
    model.add(model.outputs.sum() == 1)
    x = np.random.default_rng(0).normal(size=(4, size)) * [[1e-3], [1], [1], [1e3]]
    shift = ((np.sort(x)[:, ::-1].cumsum(1) - 1) / np.arange(1, size + 1)).max(1, keepdims=True)
    np.testing.assert_allclose(rb.project(model, x).y, np.maximum(x - shift, 0), atol=1e-11)


def test_whole_numbers_with_a_fixed_total_round_by_remainder():
    model = rb.DisjunctiveModel(60, integer=True)
    model.add(model.outputs.sum() == 100)
    x = np.random.default_rng(1).normal(size=60) * 5
    shifted = x + (100 - x.sum()) / 60
    expected = np.floor(shifted)
    expected[np.argsort(expected - shifted)[: int(100 - expected.sum())]] += 1
    np.testing.assert_array_equal(rb.project(model, x).y, expected)


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_portfolio_of_nearly_equal_holdings_is_proved_nearest(is_equal):
    model = rb.DisjunctiveModel(50)
    model.set_bounds(0, 1)
    w = model.outputs
    model.add([w.sum() == 1, rb.at_most(10, w > 0), *((x == 0) | (x >= 0.02) for x in w)])
    model.add(abs(w - model.parameter("before", 50)).sum() <= 0.5)
    rng = np.random.default_rng(0)
    held = np.full(10, 0.1) if is_equal else np.r_[0.5, 0.3, np.full(8, 0.025)]
    x = rng.dirichlet(np.full(50, 300 if is_equal else 0.1), 40)
    result = rb.project(model, x, before=np.pad(held, (0, 40)), max_nodes=3000)
    assert (result.status == rb.Status.OPTIMAL).all()


def test_many_units_with_two_outputs_match_the_same_units_with_one():
    rng = np.random.default_rng(0)
    least, x = rng.uniform(0.3, 0.6, 80), rng.normal(size=(4, 80)) / 10
    single, double = rb.DisjunctiveModel(80), rb.DisjunctiveModel(160)
    single.add(
        [single.outputs.sum() == 20, *((p == 0) | (p >= low) for p, low in zip(single.outputs, least, strict=True))]
    )
    power, spare = double.outputs.reshape(2, 80)
    double.add(power.sum() == 20)
    double.add([((p == 0) & (s == 0)) | ((p >= low) & (s >= 0)) for p, s, low in zip(power, spare, least, strict=True)])
    result = rb.project(double, np.pad(x, [(0, 0), (0, 80)]), max_nodes=5000)
    assert (result.status == rb.Status.OPTIMAL).all()
    np.testing.assert_allclose(result.distance, rb.project(single, x).distance, 1e-9)


@pytest.mark.parametrize("second_output", [False, True])
def test_a_tie_goes_to_the_earlier_disjunct(second_output):
    for low_first in (True, False):
        model = rb.DisjunctiveModel(2)
        total = model.outputs.sum() if second_output else model.outputs[0]
        options = [total <= 0.25], [total >= 0.75]
        model.add_disjunction(*(options if low_first else options[::-1]))
        result = rb.project(model, [0.5, 0.0])
        assert result.y.sum() == pytest.approx(0.25 if low_first else 0.75)
        assert result.choices.tolist() == [0]


@pytest.mark.parametrize("size", [1e12, 1e30, 1e90])
def test_huge_predictions_still_land_on_the_rules(size):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        problem = oracle.random_problem(rng, generic=True)
        problem.lower[:], problem.upper[:] = -2, 2
        is_feasible = problem.distances(np.zeros((1, problem.n)))[0] < np.inf
        result = rb.project(problem.model(), rng.normal(size=problem.n) * size)
        assert result.status == (rb.Status.OPTIMAL if is_feasible else rb.Status.INFEASIBLE), seed
        assert not is_feasible or problem.breach(result.y) < 1e-9, seed


def test_the_node_limit_never_claims_too_much(cases):
    for name in ("bench/dense", "bench/dispatch", "hard/on_off_balance", "hard/infeasible"):
        case = casefiles.load(cases / "projection" / f"{name}.json")
        model, keywords = casefiles.build(case), casefiles.keywords(case)
        result = rb.project(model, case["inputs"], max_nodes=2, **keywords)
        assert (result.status != rb.Status.OPTIMAL).any() and (result.status != rb.Status.INFEASIBLE).all(), name
        found, optimal = result.status <= rb.Status.FEASIBLE, result.status == rb.Status.OPTIMAL
        assert (model.violation(result.y, **keywords)[found] < 1e-9).all()
        np.testing.assert_allclose(result.distance[optimal], np.array(case["distance"], float)[optimal], 1e-7)


def test_unbounded_whole_numbers_with_no_solution_end_as_unknown():
    model = rb.DisjunctiveModel(2, integer=True)
    model.add(2 * model.outputs[0] - 2 * model.outputs[1] == 1)
    assert rb.project(model, [0.3, 0.1]).status == rb.Status.UNKNOWN


def endless_model():
    """Pigeonhole: 16 jobs of length one in a window of 15.9, which no search finishes."""
    model = rb.DisjunctiveModel(16)
    model.set_bounds(0, 14.9)
    y = model.outputs
    model.add([(y[i] + 1 <= y[j]) | (y[j] + 1 <= y[i]) for i in range(16) for j in range(i)])
    return model


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals go to the main thread")
def test_an_interrupt_ends_a_search_that_would_never_finish():
    model, x = endless_model(), np.random.default_rng(0).uniform(0, 15, (4, 16))
    assert rb.project(model, x[0], max_nodes=10).status == rb.Status.UNKNOWN
    threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        rb.project(model, x, max_nodes=10**15)


def test_results_depend_on_neither_batch_nor_threads(cases):
    threads = torch.get_num_threads()
    for name in ("dense", "dispatch"):
        case = casefiles.load(cases / "projection" / "bench" / f"{name}.json")
        model, x, keywords = casefiles.build(case), np.array(case["inputs"]), casefiles.keywords(case)
        alone = [rb.project(model, x[k], **{key: p[k] for key, p in keywords.items()}).y for k in range(len(x))[::-1]]
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                np.testing.assert_array_equal(rb.project(model, x, **keywords).y, alone[::-1])
        finally:
            torch.set_num_threads(threads)


@pytest.mark.parametrize("size", [1e-4, 1.0, 3e4])
def test_strict_conditions_survive_float32(size):
    model = rb.DisjunctiveModel(4)
    y, limit = model.outputs, 0.3 * size
    model.add([y[0] > limit, y[1] < y[2], ~(y[2] + y[3] >= 0)])
    x = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0)) * size
    x[:, 1:] += torch.tensor([1.0, 1.0, -1.0]) * 50 * size
    out = rb.DisjunctiveProjectionLayer(model)(x)
    for z in (out, out.double()):
        assert ((z[:, 0] > limit) & (z[:, 1] < z[:, 2]) & (z[:, 2] + z[:, 3] < 0)).all()
    assert out[:, 0].min() < limit + 1e-5 * size


def test_float32_rounds_to_the_allowed_side_of_a_bound():
    model = rb.DisjunctiveModel(3, scale=[1, 7, 0.3])
    model.set_bounds(0.7, 1.1)
    y = model.outputs
    model.add([y[0] <= y[2], rb.implies(y[1] > 0.8, y[2] <= 0.9)])
    out = rb.project(model, np.random.default_rng(0).uniform(0, 2, (2000, 3)).astype(np.float32)).y
    assert out.dtype == np.float32
    z = out.astype(float)
    assert ((z >= 0.7) & (z <= 1.1)).all() and ((z[:, 1] <= 0.8) | (z[:, 2] <= 0.9)).all()


def test_conditions_on_parameters_are_exact():
    model = rb.DisjunctiveModel(2)
    heat, y = model.parameter("heat"), model.outputs
    model.add([rb.implies(heat > 30, y[0] >= 0.01 * heat), rb.implies(heat == 30, y.sum() == 2)])
    result = rb.project(model, np.zeros((3, 2)), heat=[np.nextafter(30, 0), 30, np.nextafter(30, 31)])
    np.testing.assert_allclose(result.y, [[0, 0], [1, 1], [0.3, 0]])
    assert result.choices.tolist() == [[0, 0], [0, 1], [1, 0]]


def test_coefficients_that_vanish_or_change_sign():
    model = rb.DisjunctiveModel(3)
    a, b, y = model.parameter("a"), model.parameter("b"), model.outputs
    model.add([a * y[0] <= b, a * (y[1] + y[2]) <= b])
    result = rb.project(model, np.ones((4, 3)), a=[2, -2, 0, 0], b=[1, -4, -1e-16, -1e-14])
    np.testing.assert_allclose(result.y[:3], [[0.5, 0.25, 0.25], [2, 1, 1], [1, 1, 1]])
    assert result.status.tolist() == [0, 0, 0, rb.Status.INFEASIBLE]


def test_l1_counts_an_output_that_lands_on_a_bound_beyond_its_prediction():
    model = rb.DisjunctiveModel(6)
    model.set_bounds(0, 3)
    y, least = model.outputs, np.array([2, 1, 2, 0, 2, 2])
    model.add([abs(np.diff(y)).sum() + y.max() <= 4, least @ y >= 3, rb.at_least(5, y >= least)])
    x, witness = np.array([2.079353, 0.503205, -0.426897, 3.765602, 1.442617, 0.710184]), [2, 1, 1, 2, 2, 2]
    assert model.violation(witness) == 0
    assert rb.project(model, x, norm="l1").distance <= np.abs(x - witness).sum() + 1e-9
