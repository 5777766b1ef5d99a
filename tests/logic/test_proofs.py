"""Proofs against brute force."""

import itertools

import numpy as np
import pytest
import torch

from rulebound import ModelError, logic
from tests.logic.helpers import random_net

pytest.importorskip("pysat")
GRID = np.array(list(itertools.product(range(5), repeat=4)))


def small_circuit(seed, classes):
    torch.manual_seed(seed)
    encoder = logic.ThermometerEncoder([0, 1.5, 1.5, 2, 3.5])
    net = logic.LogicNet(
        4, [14, (1 + seed % 5) * classes], classes, encoder=encoder, inputs=2 + seed % 5, init="gaussian"
    )
    if seed % 2:  # Mostly rising tables, so that both answers occur.
        for layer in net.layers:
            ones = torch.tensor([entry.bit_count() for entry in range(2**layer.inputs)])
            layer.weight.data = (ones - layer.inputs / 2 + 0.4 * layer.weight.data).clamp(-1, 1)
    return logic.to_circuit(net)


@pytest.mark.parametrize("classes", [1, 2])
def test_monotonicity_agrees_with_brute_force(classes):
    answers = []
    for seed, feature, decreasing in itertools.product(range(20), range(4), [False, True]):
        circuit = small_circuit(seed, classes)
        steps = np.diff(circuit.predict(GRID).reshape([5] * 4), axis=feature)
        proof = logic.prove_monotone(circuit, feature, decreasing)
        assert proof.holds is bool(proof) is not (steps == (1 if decreasing else -1)).any().item()
        answers.append(proof.holds)
        if not proof.holds:
            pair = proof.counterexample
            assert np.sign(pair[1] - pair[0]).tolist() == np.eye(4)[feature].tolist()
            assert circuit.predict(pair).tolist() == ([0, 1] if decreasing else [1, 0])
    assert 10 < sum(answers) < 150


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_robustness_agrees_with_brute_force(classes):
    answers, rng = [], np.random.default_rng(0)
    for seed, radius in itertools.product(range(20), [0, 1, 2, [1, 0, 0, 3]]):
        circuit, x = small_circuit(seed, classes), rng.integers(5, size=4)
        near = GRID[(abs(GRID - x) <= radius).all(1)]
        proof = logic.prove_robust(circuit, x, radius)
        assert proof.holds == (circuit.predict(near) == circuit.predict(x)).all()
        answers.append(proof.holds)
        if not proof.holds:
            assert (abs(proof.counterexample - x) <= radius).all()
            assert circuit.predict(proof.counterexample) != circuit.predict(x)
    assert 20 < sum(answers) < 70


@pytest.mark.parametrize("make", [np.float32, np.float64, torch.tensor])
def test_the_radius_is_inclusive_and_a_threshold_strict(make):
    circuit = logic.to_circuit(logic.LogicNet(1, [1], 1, encoder=logic.ThermometerEncoder([2.5])))
    cases = [
        (2.0, 0.5, True),
        (2.0, 0.5001, False),
        (3.0, 0.5, False),
        (3.0, 0.4999, True),
        (2.5, 0, True),
        (9.0, np.inf, False),
    ]
    assert [logic.prove_robust(circuit, make([x]), radius).holds for x, radius, _ in cases] == [
        case[2] for case in cases
    ]


def test_bits_flip_only_with_a_radius_of_one():
    circuit, x = logic.to_circuit(random_net()), np.zeros(13, bool)
    assert logic.prove_robust(circuit, x, 0.9).holds
    assert set(logic.prove_robust(circuit, x, 1).counterexample) == {0, 1}


def test_a_time_limit_gives_no_answer():
    circuit = small_circuit(4, 2)
    for proof in (
        logic.prove_monotone(circuit, 0, max_seconds=1e-9),
        logic.prove_robust(circuit, GRID[7], 2, max_seconds=1e-9),
    ):
        assert proof.holds is None and proof.counterexample is None and not proof


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: logic.prove_monotone(small_circuit(0, 3), 0), "two classes"),
        (lambda: logic.prove_monotone(small_circuit(0, 2), 4), "no feature 4"),
        (lambda: logic.prove_monotone(random_net(), 0), "to_circuit"),
        (lambda: logic.prove_robust(small_circuit(0, 2), GRID[:2], 1), "one sample"),
        (lambda: logic.prove_robust(small_circuit(0, 2), GRID[0], -1), "at least 0"),
        (lambda: logic.prove_robust(small_circuit(0, 2), GRID[0], [1, 2]), "each of 4"),
    ],
)
def test_mistakes_get_clear_errors(action, message):
    with pytest.raises(ModelError, match=message):
        action()
