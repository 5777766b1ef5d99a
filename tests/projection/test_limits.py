"""`max_seconds`, `max_gap` and the proved bound, on models that the search takes."""

import threading
import time

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import rulebound as rb
from rulebound._runtime import clock
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.projection.options import Options
from rulebound.solvers.adapters.convex import ConvexSolver
from tests.projection import casefiles


def spaced(count, room):
    """Jobs of length one on one machine. Sorted, they are an isotonic regression."""
    model = rb.DisjunctiveModel(count)
    model.set_bounds(0, room)
    y = model.outputs
    model.add([(y[i] + 1 <= y[j]) | (y[j] + 1 <= y[i]) for i in range(count) for j in range(i)])
    return model


def bounded(model, x, options, features=None):
    projector, x = model.projector(Options(on_failure="nan", **options)), np.array(x, float)
    features = np.zeros((len(x), 0)) if features is None else np.array(features, float)
    found = projector.solve(x, features, UNIFORM[DOUBLE], False, False)
    distances = np.linalg.norm(found.points - x, 1 if options.get("norm") == "l1" else 2, axis=1)
    return found.statuses, distances, projector.solver.lower_bounds(x, features, found)


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("options", [{"max_nodes": 2}, {"max_nodes": 30}, {"max_gap": 0.2}, {"max_seconds": 1e-4}])
def test_a_bound_never_passes_the_least_distance(cases, options, norm):
    for name in ("bench/dense", "bench/dispatch", "bench/obstacles", "hard/on_off_balance"):
        case = casefiles.load(cases / "projection" / f"{name}.json")
        model, x, features = casefiles.build(case), case["inputs"], case.get("parameters")
        least = np.array(case["distance"], float) if norm == "l2" else bounded(model, x, {"norm": norm}, features)[1]
        statuses, distances, bounds = bounded(model, x, options | {"norm": norm}, features)
        assert (bounds <= least * (1 + 1e-6) + 1e-9).all(), name
        np.testing.assert_allclose(distances[statuses == 0], least[statuses == 0], 1e-6, 1e-9)
        if "max_gap" in options:
            assert (bounds >= 0.8 * distances * (1 - 1e-6)).all(), name


def test_a_time_limit_keeps_the_best_point():
    model, x = spaced(11, 12), np.random.default_rng(0).uniform(5.9, 6.1, (2, 11))
    rb.project(model, x[:1], max_seconds=0.05)
    start = time.process_time()
    statuses, distances, bounds = bounded(model, x, {"max_seconds": 0.05})
    assert time.process_time() - start < 2  # The whole search takes minutes.
    assert (statuses == rb.Status.FEASIBLE).all() and (bounds > 0).all() and (bounds < distances).all()


def test_limits_are_checked_and_their_names_are_reserved():
    model = spaced(2, 3)
    for options, message in [
        ({"max_seconds": 0}, "max_seconds must be a number"),
        ({"max_gap": 5}, "from 0 to 1"),
        ({"max_gap": 0.1, "formulation": "cnf"}, "ignored"),
    ]:
        with pytest.raises(rb.ModelError, match=message):
            rb.project(model, [0.0, 0.0], **options)
    with pytest.raises(rb.ModelError, match="cannot name a parameter"):
        model.parameter("max_gap")


def test_compiling_does_not_count_against_the_limit(monkeypatch):
    """Each relaxation seems to compile for an hour."""
    n, hours, real, solve = 12, [], time.perf_counter, ConvexSolver.solve
    model = rb.DisjunctiveModel(n, integer=range(2, n))
    model.set_bounds(-3, 3)
    y, v = model.outputs, model.variable("v", 2, lower=-9, upper=9)
    model.add(v[0] + 2 * v[1] == y[0])
    model.add(np.random.default_rng(0).uniform(size=(5, n)) @ y + v[0] / 9 <= 1)
    unhurried = rb.project(model, np.full(n, 1.3), max_nodes=10**6)

    def compile_and_solve(*arguments):
        with global_compiler_lock, global_compiler_lock:
            hours.append(1)
        return solve(*arguments)

    monkeypatch.setattr(clock._COMPILATIONS, "seconds", clock._COMPILATIONS.seconds)
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 3600 * len(hours))
    monkeypatch.setattr(ConvexSolver, "solve", compile_and_solve)
    result = rb.project(model, np.full(n, 1.3), max_seconds=1800)
    assert len(hours) > 1
    assert result.status == unhurried.status == rb.Status.OPTIMAL
    assert result.distance == pytest.approx(unhurried.distance)


def test_another_threads_compilation_does_not_extend_the_limit(monkeypatch):
    seconds = [0.0]

    def compile_for_an_hour():
        with global_compiler_lock:
            seconds[0] += 3600

    monkeypatch.setattr(time, "perf_counter", lambda: seconds[0])
    start, other = clock.now(), threading.Thread(target=compile_for_an_hour)
    other.start()
    other.join()
    assert clock.now() - start == pytest.approx(3600)
