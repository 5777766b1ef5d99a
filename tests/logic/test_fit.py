import itertools
import pickle

import numpy as np
import pytest
import torch

from rulebound import ModelError, logic
from rulebound.logic.fitting import fit as fitting
from rulebound.logic.fitting import recipes


@pytest.fixture(autouse=True)
def rng():
    return np.random.default_rng(0)


def test_a_planted_rule_is_found_in_any_units_within_the_budget(rng):
    plain = rng.normal(size=(2500, 6))
    labels = (plain[:, 0] > 0.3) ^ (plain[:, 1] > -0.5) & (plain[:, 2] > 0)
    x = plain * [1, 1e-6, 1e7, 1, 1, 0] + [0, 0, -3e7, 0, 0, 5]
    circuit = logic.fit(x[:1500], labels[:1500], max_luts=40, seed=0, progress=False)
    assert circuit.predict(x).dtype == bool and (circuit.predict(x[1500:]) == labels[1500:]).mean() > 0.96
    assert circuit.summary().luts <= 40


@pytest.mark.parametrize(("classes", "luts"), [(2, 3), (2, 9), (3, 25), (7, 60)])
def test_the_budget_holds_on_noise(rng, classes, luts):
    count = logic.fit(rng.normal(size=(200, 9)), rng.integers(classes, size=200), max_luts=luts, seed=0).summary().luts
    assert count == count.comparators + count.logic + count.head <= luts


def test_a_seed_fixes_the_circuit_whatever_the_threads(rng, set_threads, monkeypatch):
    monkeypatch.setattr(fitting, "choose_recipe", lambda *_: fitting.FitRecipe(strength=1, hidden_share=0.2))
    x = rng.integers(256, size=(900, 8), dtype=np.uint8)
    files = []
    for threads, seed in [(1, 3), (3, 3), (1, 4)]:
        set_threads(threads)
        files.append(pickle.dumps(circuit := logic.fit(x, x[:, :6].argmax(1), max_luts=200, seed=seed, progress=False)))
    assert files[0] == files[1] != files[2]
    assert circuit.summary().depth > 1 and (circuit.predict(x) == x[:, :6].argmax(1)).mean() > 0.7


@pytest.mark.parametrize("position_matters", [False, True])
def test_held_out_data_decides_on_shifts(rng, monkeypatch, position_matters):
    """The class is a stroke's direction, or whether its row is odd, which any shift spoils."""
    chosen, choose = [], fitting.choose_recipe
    monkeypatch.setattr(fitting, "choose_recipe", lambda *given: chosen.append(choose(*given)) or chosen[0])
    monkeypatch.setattr(recipes, "_LADDERS", [("strength", [2])])
    images, rows, is_upright = np.zeros((400, 1, 12, 12), np.float32), rng.integers(8, size=400), rng.random(400) < 0.5
    for image, row, column, upright in zip(images, rows, rng.integers(8, size=400), is_upright, strict=True):
        image[
            0,
            row + np.arange(4) * (upright and not position_matters),
            column + np.arange(4) * (not upright or position_matters),
        ] = 1
    if not position_matters:
        images = np.maximum(images, rng.random(images.shape) < 0.04)
    circuit = logic.fit(
        torch.tensor(images), rows % 2 if position_matters else is_upright, max_luts=300, seed=0, progress=False
    )
    assert (chosen[0].strength == 0) == position_matters
    assert isinstance(circuit.predict(torch.tensor(images)), torch.Tensor)


def test_a_time_limit_cuts_the_work_and_still_gives_a_circuit(rng, monkeypatch):
    clock, rounds, step = itertools.count(), [], fitting.LutSearch.step
    monkeypatch.setattr(fitting.time, "monotonic", lambda: len(rounds) + 1e-6 * next(clock))  # A round takes a second.
    monkeypatch.setattr(fitting.LutSearch, "step", lambda *given: rounds.append(step(*given)))
    x = rng.normal(size=(5000, 3))
    circuit = logic.fit(x, x[:, 0] > x[:, 1], max_luts=100, max_seconds=60, seed=0, progress=False)
    assert 40 < len(rounds) <= 63 and (circuit.predict(x) == (x[:, 0] > x[:, 1])).mean() > 0.95


def test_a_time_that_is_too_short_for_the_budget_gives_a_smaller_circuit_in_time(rng, monkeypatch):
    clock, step = [0.0], fitting.LutSearch.step

    def timed_step(search, progress, samples):
        clock[0] += 1e-6 * search.task.luts * (min(samples, 4000) + 1000)
        step(search, progress, samples)

    monkeypatch.setattr(fitting.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(fitting.LutSearch, "step", timed_step)
    x = rng.normal(size=(4000, 3))
    circuit = logic.fit(x, x[:, 0] > x[:, 1], max_luts=20_000, max_seconds=60, seed=0, progress=False)
    assert 50 < clock[0] < 70 and circuit.summary().luts < 600  # The clock also counts 8 s of probing.
    assert (circuit.predict(x) == (x[:, 0] > x[:, 1])).mean() > 0.95


def test_a_time_limit_that_is_not_reached_changes_nothing(rng):
    x = rng.normal(size=(300, 3))
    one, other = (
        logic.fit(x, x[:, 0] > x[:, 1], max_luts=40, max_seconds=seconds, seed=0, progress=False)
        for seconds in (None, 10**6)
    )
    assert pickle.dumps(one) == pickle.dumps(other)


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a"],
        [-7, 10**12],
        [0.5, 2.5],
        np.array([3, 1], np.uint8),
        np.array(["2020-01-01", "1999-12-31"], "M8[D]"),
        [1, "one"],
        [b"x", b"y"],
    ],
)
def test_labels_of_any_type_come_back_also_from_a_file(tmp_path, labels):
    x = np.arange(40.0)[:, None]
    given = [labels[index >= 20] for index in range(40)] if isinstance(labels, list) else labels.repeat(20)
    logic.fit(x, given, max_luts=20, seed=0, progress=False).save(tmp_path / "model.circuit")
    circuit = logic.Circuit.load(tmp_path / "model.circuit")
    assert list(circuit.predict(x)) == list(given) and circuit.predict(x[0]) == labels[0]


def test_rare_classes_are_kept_and_weights_favour_them(rng):
    labels = np.repeat([0, 1, 2], [570, 29, 1])
    x = rng.normal(size=(600, 1)) + labels[:, None]
    recalls = []
    for weights in (None, "balanced", {1: 30}):
        circuit = logic.fit(x, labels, max_luts=80, seed=0, class_weight=weights, progress=False)
        recalls.append((circuit.predict(x)[labels == 1] == 1).mean())
        assert circuit.labels.tolist() == [0, 1, 2]
    assert recalls[0] < 0.4 and min(recalls[1:]) > 0.55


def test_constraints_hold_on_every_input_though_the_data_is_against_them(rng):
    x = rng.integers(8, size=(1500, 4))
    labels = np.where(x[:, 0] - x[:, 1] + 3 * np.sin(x[:, 0] * x[:, 2]) + 2 * (x[:, 1] == 4) > 0, "yes", "no")
    grid = np.array(list(itertools.product(range(-1, 9), repeat=4)))
    for constrained in (False, True):
        options = {"increasing": [0], "decreasing": [1]} if constrained else {}
        circuit = logic.fit(x, labels, max_luts=100, seed=0, progress=False, **options)
        is_yes = (circuit.predict(grid) == "yes").reshape([10] * 4).astype(int)
        assert (np.diff(is_yes, axis=0).min() == 0) == (np.diff(is_yes, axis=1).max() == 0) == constrained
        assert logic.prove_monotone(circuit, 0).holds == logic.prove_monotone(circuit, 1, True).holds == constrained
        assert (circuit.predict(x) == labels).mean() > 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_luts": 0}, "max_luts"),
        ({"max_luts": 10**9}, "max_luts"),
        ({"labels": np.arange(12) % 6, "max_luts": 9}, "at least"),
        ({"labels": np.zeros(12)}, "one class"),
        ({"labels": np.arange(11)}, "11 labels"),
        ({"labels": [np.nan, *"ab" * 5, "a"]}, "sample 0 is missing"),
        ({"labels": np.eye(12)}, "one label"),
        ({"x": np.full((12, 2), np.nan)}, "finite"),
        ({"x": np.ones((12, 2))}, "nothing to learn"),
        ({"x": np.arange(12)}, r"\[samples, features\]"),
        ({"increasing": [2]}, "no feature 2"),
        ({"increasing": [1], "decreasing": [1]}, "both"),
        ({"increasing": [1], "labels": np.arange(12) % 3}, "two classes"),
        ({"class_weight": {5: 1}}, "not among"),
        ({"max_seconds": 0}, "max_seconds"),
    ],
)
def test_mistakes_get_clear_errors(change, message):
    with pytest.raises(ModelError, match=message):
        logic.fit(**{"x": np.arange(24).reshape(12, 2), "labels": np.arange(12) % 2, "max_luts": 50} | change)


def test_the_estimator_passes_scikit_learns_checks(monkeypatch):
    checks = pytest.importorskip("sklearn.utils.estimator_checks")
    monkeypatch.setattr(recipes, "_LADDERS", [])
    checks.check_estimator(logic.CircuitClassifier(max_luts=60), on_skip=None)
