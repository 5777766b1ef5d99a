"""Object files, linked into C programs, give their layers' answers. Each target's code is generated once, on disk."""

import subprocess

import numpy as np
import pytest

import rulebound as rb
from rulebound.projection.calls import violation
from rulebound.projection.general import ProgramRoute
from rulebound.projection.recovery import CheckedSearch
from tests.projection import casefiles, disguises, oracle
from tests.projection.linked import ARM, HOST, WITHOUT_AVX, run_linked
from tests.projection.test_search import endless_model


def layer_of(model, **options):
    return rb.DisjunctiveProjectionLayer(model, on_failure="nan", **options)


def random_job(seed):
    """A random model, in awkward units half of the time."""
    rng = np.random.default_rng(seed)
    norm = rng.choice(["l2", "l2", "l1"])
    if seed % 2:
        problem = rng.choice([oracle.random_problem, oracle.random_fleet, oracle.random_modes])(rng)
        return layer_of(problem.model(), norm=norm), oracle.random_points(rng, problem.n, 6), {}
    case = disguises.disguise(rng)
    model, points = case.model(), oracle.random_points(rng, case.problem.n, 6) * case.unit + case.offset
    return layer_of(model, norm=norm), points, {f"p{k}": np.full(6, float(side)) for k, side in enumerate(case.sides)}


def filter_job(size, rows):
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(size)
    model.add(model.parameter("A", (rows, size)) @ model.outputs <= model.parameter("b", rows))
    sides = rng.uniform(0.1, 1, (8, rows)) - np.arange(8)[:, None] / 10  # The last samples have no point.
    sides[::3, -1] = np.inf
    return layer_of(model), rng.normal(size=(8, size)), {"A": rng.normal(size=(8, rows, size)), "b": sides}


def functions_job():
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(["u", "v"])
    (u, v), angle, room = model.outputs, model.parameter("angle"), model.parameter("room", 2)
    model.add(rb.cos(angle) * u + rb.sin(angle) * v <= rb.norm(room) + rb.tanh(angle) + rb.atan(angle) ** 3)
    model.add((rb.log(room[0]) >= 0) | (v >= rb.exp(room[1])))
    model.add(rb.implies(angle <= 0.1, u > rb.sqrt(abs(room[0])) / room[1]))
    return layer_of(model), rng.normal(size=(40, 2)), {"angle": rng.normal(size=40), "room": rng.normal(size=(40, 2))}


def retry_jobs():
    """Samples that the first solve leaves open, or gets wrong."""
    tight = rb.DisjunctiveModel(2)
    tight.set_bounds(lower=0)
    tight.add(tight.outputs.sum() <= tight.parameter("room"))
    rooms = np.array([0.3 - (0.1 + 0.2), -1e-12, -1e-3, 1.0, np.nan, -1e200])
    yield layer_of(tight), np.ones((6, 2)), {"room": rooms}
    strict = rb.DisjunctiveModel(1)
    strict.add([strict.outputs[0] > 1, strict.outputs[0] < strict.parameter("top")])
    tops = np.array([2, 2, 2, 1 + 1e-9, 1 + 1e-11, 1])
    yield layer_of(strict), np.array([[1 + 1e-13], [0], [np.inf], [0], [0], [0]]), {"top": tops}
    yield layer_of(endless_model(), max_nodes=5), np.zeros((1, 16)), {}
    roomy = endless_model()
    roomy.set_bounds(upper=100)
    yield layer_of(roomy, max_nodes=5), np.linspace(0, 1, 16)[None], {}
    box = rb.DisjunctiveModel(2)
    box.set_bounds(0, 1)
    box.add((box.outputs.sum() <= 0.25) | (box.outputs[0] >= 0.75))
    yield layer_of(box, formulation="dnf", y_regularization=0.5), np.array([[0.1, 1.9], [3, 0.2]]), {}


def compare(jobs, results, monkeypatch):
    """Returns how many samples differ: ties, and those left `UNKNOWN` since the layer solves them in Python."""
    turned, left, precisely = [], 0, CheckedSearch._search_precisely
    monkeypatch.setattr(CheckedSearch, "_search_precisely", lambda *given: turned.append(1) or precisely(*given))
    for number, ((layer, x, given), (statuses, points)) in enumerate(zip(jobs, results, strict=True)):
        expected = layer.project(x, **given)
        for b in np.flatnonzero(statuses != expected.status):
            turned.clear()
            layer.project(x[b], **{name: value[b] for name, value in given.items()})
            assert statuses[b] == rb.Status.UNKNOWN and turned, (number, b, statuses[b], expected.status[b])
            left += 1
        has_point, scale = statuses <= rb.Status.FEASIBLE, layer.model.units.scale
        assert np.isnan(points[~has_point]).all()
        size = 1e-9 * np.fmax(abs(x / scale), abs(points / scale)).max(axis=1)
        differs = has_point & (abs((points - expected.y) / scale).max(axis=1) > size)
        # Rounding decides a tie, and where a search that met its limit had got to.
        distances = np.linalg.norm((points - x) / scale, int(layer.options.norm[1]), axis=1)
        assert ((abs(distances - expected.distance) <= size) | (statuses == rb.Status.FEASIBLE))[differs].all(), number
        assert (violation(layer.model, points, given) <= 1e-9)[differs].all() if differs.any() else True
        left += (differs & (statuses == rb.Status.OPTIMAL)).sum()
    return left


@pytest.fixture(scope="module")
def jobs():
    filters = [filter_job(*shape) for shape in [(2, 5), (6, 24), (13, 41), (45, 130)]]
    return [*filters, functions_job(), *retry_jobs(), *map(random_job, range(60))]


@pytest.mark.parametrize("machine", [HOST, WITHOUT_AVX, ARM], ids=["host", "without AVX", "aarch64"])
def test_answers_equal_the_layers(jobs, machine, tmp_path, monkeypatch):
    results = run_linked(jobs, tmp_path, machine)
    assert compare(jobs, results, monkeypatch) <= 0.02 * sum(len(x) for _, x, _ in jobs)
    assert [statuses.tolist() for statuses, _ in results[5:9]] == [[0, 0, 2, 0, 4, 4], [0, 0, 4, 0, 0, 2], [3], [1]]
    assert results[5][1][0].tolist() == [0, 0] and results[6][1][0] == 1 + 1e-13


@pytest.mark.parametrize("machine", [HOST, ARM], ids=["host", "aarch64"])
def test_the_bench_cases(cases, machine, tmp_path, monkeypatch):
    loaded = [casefiles.load(path) for path in sorted((cases / "projection" / "bench").glob("*.json"))]
    jobs = [(layer_of(casefiles.build(case)), np.array(case["inputs"]), casefiles.keywords(case)) for case in loaded]
    assert len(jobs) >= 7 and not compare(jobs, run_linked(jobs, tmp_path, machine), monkeypatch)


def test_a_model_that_the_layer_gives_to_another_solver_gets_the_search(tmp_path, monkeypatch):
    rng, model = np.random.default_rng(0), rb.DisjunctiveModel(120)
    model.set_bounds(0, 1)
    model.add(rng.random((30, 120)) @ model.outputs == model.parameter("totals", 30))
    jobs = [(layer_of(model), rng.random((3, 120)), {"totals": rng.uniform(29, 30, (3, 30))})]
    assert isinstance(model.projector(None).solver, ProgramRoute)
    assert not compare(jobs, run_linked(jobs, tmp_path), monkeypatch)


def test_the_file_is_position_independent_and_needs_only_libm(tmp_path):
    run_linked([functions_job()], tmp_path)
    subprocess.run(["gcc", "-shared", "-Wl,-z,text", "m0.o", "-lm", "-o", "m0.so"], cwd=tmp_path, check=True)
    listing = subprocess.run(["nm", "m0.o"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert sorted(name for kind, name in symbols if kind not in "Urtd") == ["m0_init", "m0_project"]
    needed = {name for kind, name in symbols if kind == "U"} - {"memset", "memcpy", "memmove"}
    exported = subprocess.run(["gcc", "-print-file-name=libm.so.6"], check=True, capture_output=True, text=True).stdout
    in_libm = subprocess.run(
        ["nm", "-D", "--defined-only", exported.strip()], check=True, capture_output=True, text=True
    )
    assert needed and needed <= {line.split()[-1].split("@")[0] for line in in_libm.stdout.splitlines()}


def test_the_header_lists_the_parameters_and_keeps_names_as_text(tmp_path):
    model = rb.DisjunctiveModel(["*/ #error", "é\n??/"])
    model.add(model.outputs @ model.parameter("*/ w", (2, 3)) <= model.parameter("limit"))
    given = {"*/ w": np.arange(6.0)[None].reshape(1, 2, 3), "limit": np.array([-1.0])}
    [(_, points)] = run_linked([(layer_of(model), np.ones((1, 2)), given)], tmp_path)
    np.testing.assert_allclose(points, rb.project(model, np.ones((1, 2)), **given).y)
    header = (tmp_path / "m0.h").read_text("ascii")
    assert '[0] to [5] "*\\u002f w", of shape [2, 3]' in header and '[6] "limit"' in header


def test_names_and_repeated_exports(tmp_path):
    layer = functions_job()[0]
    assert layer.to_object(tmp_path / "2 fast.o") == "layer_2_fast" and (tmp_path / "2 fast.h").exists()
    assert layer.to_object(tmp_path / "a.o", "guard") == "guard"
    layer.project(np.ones(2), angle=1, room=[2, 3])
    functions_job()[0].to_object(tmp_path / "b.o", name="guard")
    assert (tmp_path / "a.o").read_bytes() == (tmp_path / "b.o").read_bytes()


def test_what_is_refused_writes_nothing(tmp_path):
    model = rb.DisjunctiveModel(2)
    model.set_bounds(0, 1)
    model.add((model.outputs.sum() <= model.parameter("p")) | (model.outputs[0] >= 0.75))
    for options, arguments, message in [
        ({"formulation": "dnf"}, ("guard.o",), "interior-point"),
        ({"max_seconds": 1.0}, ("guard.o",), "no clock"),
        ({}, ("guard.o", "int main"), "not safe"),
        ({}, ("guard.o", None, "z80-unknown-none"), "LLVM triple"),
        ({}, ("guard.h",), "overwrite"),
        ({}, ("missing/guard.o",), "folder"),
    ]:
        with pytest.raises(rb.ModelError, match=message):
            layer_of(model, **options).to_object(tmp_path / arguments[0], *arguments[1:])
    model = rb.DisjunctiveModel(2)
    model.add(rb.norm(model.outputs) <= 1, name="disc")
    with pytest.raises(rb.ModelError, match=r"nonlinear constraints \(disc\)"):
        layer_of(model).to_object(tmp_path / "guard.o")
    assert not list(tmp_path.iterdir())
